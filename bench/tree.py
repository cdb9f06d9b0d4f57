#!/usr/bin/env python3
"""Times work on 10,000 small files, in the shared tree and on the guest's own disk.

Usage: bench/tree.py PATH_TO_LEVER
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from sealing import seal

DIRECTORIES, FILES_IN_EACH = 100, 100
LIMIT_SECONDS = 3600

# The first `git status` only refreshes the index. The script prints a line for each measurement,
# with a name and a time in nanoseconds.
WORK = r"""
timed() { name=$1; shift; start=$(date +%s%N); "$@" >/dev/null; echo "$name $(($(date +%s%N) - start))"; }
git() { ~/kit/ld-* --library-path ~/kit ~/kit/git "$@"; }
mkdir "$1/project"; cd "$1/project"
timed untar tar -xf ~/kit/files.tar
tar -xf ~/kit/git.tar
[ -z "$(git status --porcelain)" ]
timed 'git status' git status --porcelain
timed 'grep -r' grep -r needle src
rm -rf .git
timed 'rm -rf' rm -rf src
"""


def make_kit(kit: Path) -> None:
    """Packs the host's git and its libraries, because the guest has no git and no network."""
    kit.mkdir()
    git = shutil.which("git") or sys.exit("this needs git")
    for path in [git, *re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", git], text=True))]:
        shutil.copy(path, kit)
    with tarfile.open(kit / "files.tar", "w") as archive:
        for number in range(DIRECTORIES * FILES_IN_EACH):
            text = f"needle {number}\n".encode() + b"line of source\n" * 40
            entry = tarfile.TarInfo(f"src/{number // FILES_IN_EACH}/{number}.txt")
            entry.size, entry.mtime = len(text), 1_700_000_000
            archive.addfile(entry, io.BytesIO(text))
    commit = "git -c gc.auto=0 -c user.name=bench -c user.email=bench@localhost commit -qm files"
    script = f'tar -xf "$1/files.tar"; git init -q; git add .; {commit}; git gc -q; tar -cf "$1/git.tar" .git'
    with tempfile.TemporaryDirectory() as repository:
        subprocess.run(["sh", "-ec", script, "sh", kit.resolve()], cwd=repository, check=True)


def run(lever: str, *arguments: str) -> str:
    return subprocess.check_output([lever, *arguments], text=True, timeout=LIMIT_SECONDS)


def seconds_in(lever: str, place: str) -> dict[str, float]:
    lines = run(lever, "exec", "--", "sh", "-ec", WORK, "sh", place).splitlines()
    return {name: int(nanoseconds) / 1e9 for name, nanoseconds in (line.rsplit(" ", 1) for line in lines)}


def main() -> None:
    lever = str(Path(sys.argv[1]).resolve())
    run(lever, "image", "build", "--only=guest")
    seal()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["XDG_DATA_HOME"] = directory
        run(lever, "init", "--name", "bench")
        accel = "kvm" if "a test kernel ran" in subprocess.run([lever, "doctor"], capture_output=True, text=True).stdout else "tcg"
        with open("lever.yaml", "a") as config:
            print("accel:", accel, file=config)
        make_kit(Path("workspace/kit"))
        try:
            run(lever, "apply")
            run(lever, "exec", "--", "cp", "-r", "kit", "/home/lever")
            disk, tree = seconds_in(lever, "/home/lever"), seconds_in(lever, "/lever")
        finally:
            run(lever, "destroy")
    print(f"{DIRECTORIES * FILES_IN_EACH:,} files ({accel})    disk     tree   ratio")
    for name in disk:
        print(f"{name:<18} {disk[name]:7.2f} s {tree[name]:6.2f} s {tree[name] / disk[name]:6.1f}")


main()
