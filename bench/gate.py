#!/usr/bin/env python3
"""Compares the gate's time with a cold boot of the same guest. Usage: bench/gate.py PATH_TO_LEVER"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from sealing import seal

LIMIT_SECONDS = 1800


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


def main() -> None:
    lever = str(Path(sys.argv[1]).resolve())
    subprocess.run([lever, "image", "build"], check=True, stdout=subprocess.DEVNULL)
    seal()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["XDG_DATA_HOME"] = directory
        _, warm = timed(lever, "acceptance", "--only", "hypervisor")
        gate, run = timed(lever, "acceptance")
        subprocess.run([lever, "init", "--name", "bench"], check=True, stdout=subprocess.DEVNULL)
        with open("lever.yaml", "a") as config:
            print("accel:", warm["subject"]["accel"], file=config)
        try:
            boot = cold_boot(lever)
            again, applied = timed(lever, "apply")
        finally:
            subprocess.run([lever, "destroy"], capture_output=True, timeout=LIMIT_SECONDS)
    print(f"cold boot ({run['subject']['accel']})  {boot:6.1f} s")
    print(f"lever acceptance {gate:6.1f} s, {gate / boot:.2f} times a cold boot, {run['guest_calls']} guest calls")
    print(f"unchanged apply  {again:6.1f} s, guest calls: {applied['guest_calls']}, committed: {applied['committed']}")


main()
