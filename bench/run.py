#!/usr/bin/env python3
"""Times `lever run` until its prompt, against a cold boot of the same guest.

Usage: bench/run.py LEVER
"""

import os
import pty
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runner import LIMIT_SECONDS, cold_boot
from sealing import seal

ROUNDS = 3
SHELL = (["--", "bash"], b"/workspace#")
CLAUDE: tuple[list[str], bytes] = ([], b"bypass")


def run(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True, timeout=LIMIT_SECONDS)


def until_prompt(lever: str, arguments: list[str], prompt: bytes) -> float:
    ours, theirs = pty.openpty()
    started, screen = time.monotonic(), b""
    command = [lever, "run", "--accel", "tcg", *arguments]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True) as process:
        while prompt not in screen:
            if process.poll() is not None or time.monotonic() - started > LIMIT_SECONDS:
                process.kill()
                sys.exit(f"no prompt in: {screen!r}")
            if select.select([ours], [], [], 0.1)[0]:
                screen += os.read(ours, 65536)
        seconds = time.monotonic() - started
        process.terminate()
    os.close(ours)
    os.close(theirs)
    return seconds


def make_repository(path: Path, files: int) -> None:
    for number in range(files):
        file = path / str(number // 100) / f"{number}.js"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"export const value = {number};\n" * 20)
    identity = "-c user.name=bench -c user.email=bench@localhost -c gc.auto=0"
    run("sh", "-ec", f'cd "$0"; git init -q; git add .; git {identity} commit -qm files', str(path))


def one_round(lever: str, work: Path) -> dict[str, float]:
    os.chdir(work / "cold")
    try:
        seconds = {"a cold boot": cold_boot(lever)}
    finally:
        run(lever, "destroy")
    for name, files, agent in [("a shell", 100, SHELL), ("a shell", 10_000, SHELL), ("Claude Code", 100, CLAUDE)]:
        os.chdir(work / str(files))
        try:
            seconds[f"a new jail, {files} files, {name}"] = until_prompt(lever, *agent)
            if files == 100:
                seconds[f"a running jail, {name}"] = until_prompt(lever, *agent)
        finally:
            run(lever, "destroy", "--force")
    return seconds


def main() -> None:
    lever = os.path.abspath(sys.argv[1])
    built = subprocess.run([lever, "image", "build"], check=True, stdout=subprocess.PIPE, text=True)
    cache = Path(built.stdout.strip()).parent.parent
    seal()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        os.environ.update(XDG_STATE_HOME=f"{name}/state", ANTHROPIC_API_KEY="sk-fake-0123456789", TERM="xterm")
        # A cached snapshot may hold another build of lever-agent, which each jail would then replace.
        os.environ["XDG_CACHE_HOME"] = f"{name}/cache"
        (work / "cache/lever").mkdir(parents=True)
        for kind in ("images", "ready-images"):
            (work / "cache/lever" / kind).symlink_to(cache / kind)
        os.environ["ANTHROPIC_BASE_URL"] = "http://127.0.0.1:9"
        run(lever, "init", f"{name}/cold")
        (work / "cold/lever.yaml").write_text("name: cold\nbackend: qemu\ntree: workspace\naccel: tcg\n")
        for files in (100, 10_000):
            make_repository(work / str(files), files)
        # The first jail takes the boot snapshot.
        os.chdir(work / "100")
        run("sh", "-c", '"$0" run --accel tcg -- true; "$0" destroy', lever)
        rounds = [one_round(lever, work) for _ in range(ROUNDS)]
    for label in rounds[0]:
        seconds = statistics.median(own[label] for own in rounds)
        ratio = statistics.median(own[label] / own["a cold boot"] for own in rounds)
        print(f"{label:40} {seconds:6.1f} s, {ratio:.2f} cold boots")


if __name__ == "__main__":
    main()
