"""Fills the current directory with a git repository, and an index for each of npm, pip, Cargo and apt.

Each holds the file `payload`, which must already be here. Any static web server can serve them.
"""

import base64
import hashlib
import json
import shutil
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
    # Lever reads the page of is-number to learn where the files are.
    for name in ("shop", "is-number"):
        Path("npm", name).write_text(json.dumps(listing))


def make_index() -> None:
    wheel = Path("shop-1.0-py3-none-any.whl")
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write("payload", "shop/payload")
        archive.writestr("shop-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: shop\nVersion: 1.0\n")
        archive.writestr("shop-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("shop-1.0.dist-info/RECORD", "")
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    # Lever reads the page of six to learn where the files are.
    for name in ("shop", "six"):
        Path("simple", name).mkdir(parents=True)
        Path("simple", name, "index.html").write_text(f'<a href="{ORIGIN}/{wheel}#sha256={digest}">{wheel}</a>')


def make_crate() -> None:
    Path("Cargo.toml").write_text('[package]\nname = "shop"\nversion = "1.0.0"\n[lib]\npath = "payload"\n')
    with tarfile.open("shop.crate", "w:gz") as archive:
        for name in ("Cargo.toml", "payload"):
            archive.add(name, f"shop-1.0.0/{name}")
    digest = hashlib.sha256(Path("shop.crate").read_bytes()).hexdigest()
    release = {"name": "shop", "vers": "1.0.0", "deps": [], "cksum": digest, "features": {}}
    Path("cargo/sh/op").mkdir(parents=True)
    Path("cargo/sh/op/shop").write_text(json.dumps(release))
    Path("cargo/config.json").write_text(json.dumps({"dl": ORIGIN + "/{crate}.crate"}))


def make_debian_archive() -> None:
    control = "Package: shop\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: payload\n"
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    packages = Path(f"apt/dists/stable/main/binary-{architecture}/Packages")
    for directory in (Path("deb/DEBIAN"), Path("deb/opt"), packages.parent):
        directory.mkdir(parents=True)
    Path("deb/DEBIAN/control").write_text(control)
    shutil.copy("payload", "deb/opt")
    subprocess.run(["dpkg-deb", "--root-owner-group", "-Znone", "--build", "deb", "apt/shop.deb"], check=True)
    deb = Path("apt/shop.deb").read_bytes()
    packages.write_text(f"{control}Filename: shop.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n")
    listing = packages.read_bytes()
    Path("apt/dists/stable/Release").write_text(
        f"Origin: Debian\nCodename: stable\nDate: Sat, 01 Jan 2000 00:00:00 UTC\nArchitectures: {architecture}\n"
        f"Components: main\nSHA256:\n {hashlib.sha256(listing).hexdigest()} {len(listing)} "
        f"{packages.relative_to('apt/dists/stable')}\n"
    )


make_repository()
make_registry()
make_index()
make_crate()
make_debian_archive()
