#!/usr/bin/env python3
"""Times `lever acceptance` against an earlier release, and against a cold boot of the same guest.

Usage: bench/runner.py LEVER RELEASED_LEVER
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from sealing import seal

LIMIT_SECONDS = 3600


def timed(lever: str, *arguments: str) -> tuple[float, Any]:
    started = time.monotonic()
    ran = subprocess.run([lever, *arguments, "--format", "json"], capture_output=True, timeout=LIMIT_SECONDS)
    if ran.returncode != 0:
        sys.exit(ran.stderr.decode())
    return time.monotonic() - started, json.loads(ran.stdout)


def cold_boot(lever: str) -> float:
    """Returns the seconds from QEMU's launch to the guest's first answer, when Lever prints "Provisioning"."""
    marks: dict[str, float] = {}
    with subprocess.Popen([lever, "apply"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as apply:
        for line in apply.stderr or []:
            marks[line.partition(" ")[0]] = time.monotonic()
    if apply.returncode != 0:
        sys.exit("lever apply failed")
    return marks["Provisioning"] - marks["Booting"]


def verdicts(run: Any) -> dict[tuple[str, str], str]:
    return {(case["scenario"], case["posture"]): case["verdict"] for case in run["results"]}


def compare_with_release(lever: str, released: str) -> None:
    before, old = timed(released, "acceptance", "--all")
    only = [f"--only={scenario}" for scenario in sorted({scenario for scenario, _ in verdicts(old)})]
    same, new = timed(lever, "acceptance", *only)
    default, _ = timed(lever, "acceptance")
    now = verdicts(new)
    differing = [case for case, verdict in verdicts(old).items() if now.get(case) != verdict]
    print(f"the release's --all    {before:6.1f} s, {len(only)} scenarios")
    print(f"the same scenarios now {same:6.1f} s, {same / before:.2f} times that, {len(differing)} verdicts differ")
    print(f"lever acceptance       {default:6.1f} s, {default / before:.2f} times that", flush=True)
    if differing:
        sys.exit(f"these verdicts differ: {differing}")


def compare_with_boot(lever: str) -> None:
    quick, run = timed(lever, "acceptance", "--quick")
    accel = run["subject"]["accel"]
    subprocess.run([lever, "init", "--name", "bench"], check=True, stdout=subprocess.DEVNULL)
    with open("lever.yaml", "a") as config:
        print("accel:", accel, file=config)
    try:
        boot = cold_boot(lever)
        again, applied = timed(lever, "apply")
    finally:
        subprocess.run([lever, "destroy"], capture_output=True, timeout=LIMIT_SECONDS)
    print(f"cold boot ({accel})        {boot:6.1f} s")
    print(f"--quick                {quick:6.1f} s, {quick / boot:.2f} times a cold boot")
    print(f"unchanged apply        {again:6.1f} s, guest calls: {applied['guest_calls']}")


def main() -> None:
    lever, released = (str(Path(program).resolve()) for program in sys.argv[1:])
    image = subprocess.run([lever, "image", "build", "--only=guest"], check=True, stdout=subprocess.PIPE, text=True).stdout
    images = Path(image.strip()).parent
    seal()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["XDG_DATA_HOME"] = directory
        # A cached snapshot may hold another build of lever-agent, which each lab would then replace.
        # So each program takes a new snapshot, before the timed runs.
        os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
        Path("cache/lever").mkdir(parents=True)
        Path("cache/lever/images").symlink_to(images)
        for program in (released, lever):
            timed(program, "acceptance", "--only", "hypervisor")
        compare_with_release(lever, released)
        compare_with_boot(lever)


if __name__ == "__main__":
    main()
