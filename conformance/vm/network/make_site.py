"""Fills the current directory with a git repository, an npm registry and a Python index.

Each holds the file `payload`, which must already be here. Any static web server can serve them.
"""

import base64
import hashlib
import json
import subprocess
import tarfile
import zipfile
from pathlib import Path

ORIGIN = "http://shop.example"


def make_repository() -> None:
    commit = "git -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -qm payload"
    script = f"git init -q; git add payload; {commit}; git gc -q; git update-server-info; mv .git shop.git"
    subprocess.run(["sh", "-ec", script], check=True)


def make_registry() -> None:
    package = {"name": "shop", "version": "1.0.0"}
    Path("package.json").write_text(json.dumps(package))
    with tarfile.open("shop.tgz", "w:gz") as archive:
        for name in ("package.json", "payload"):
            archive.add(name, f"package/{name}")
    digest = base64.b64encode(hashlib.sha512(Path("shop.tgz").read_bytes()).digest()).decode()
    release = {**package, "dist": {"tarball": f"{ORIGIN}/shop.tgz", "integrity": f"sha512-{digest}"}}
    listing = {"name": "shop", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    Path("npm").mkdir()
    Path("npm/shop").write_text(json.dumps(listing))


def make_index() -> None:
    wheel = Path("shop-1.0-py3-none-any.whl")
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write("payload", "shop/payload")
        archive.writestr("shop-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: shop\nVersion: 1.0\n")
        archive.writestr("shop-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("shop-1.0.dist-info/RECORD", "")
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    Path("simple/shop").mkdir(parents=True)
    Path("simple/shop/index.html").write_text(f'<a href="{ORIGIN}/{wheel}#sha256={digest}">{wheel}</a>')


make_repository()
make_registry()
make_index()
