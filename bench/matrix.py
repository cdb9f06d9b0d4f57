#!/usr/bin/env python3
"""Times `lever matrix` on 100 and on 1,000 made-up results. Usage: bench/matrix.py PATH_TO_LEVER"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path

FIXTURE = Path(__file__).parent.parent / "conformance/report/fixtures/after-upgrade.json"
COPIES_OF_EACH_CASE = 8
REPEATS = 3
SHAPES: dict[str, Callable[[int], int]] = {
    "ten versions": lambda number: number % 10,
    "a version for each result": lambda number: number,
}


def write_history(data: Path, count: int, version_of: Callable[[int], int]) -> None:
    folder = data / "lever/history/acceptance/fixture"
    folder.mkdir(parents=True)
    run = json.loads(FIXTURE.read_text())
    run["results"] = [
        {**case, "scenario": f"{case['scenario']}-{copy}"}
        for copy in range(COPIES_OF_EACH_CASE)
        for case in run["results"]
    ]
    for number in range(count):
        run["subject"].update(backend="fixture", backend_version=str(version_of(number)), stand_in=False)
        run["started_at"] = (datetime(2026, 1, 1) + timedelta(hours=number)).isoformat() + "Z"
        (folder / f"{number}.json").write_text(json.dumps(run))


def best_time(lever: Path, count: int, version_of: Callable[[int], int]) -> float:
    with tempfile.TemporaryDirectory() as data:
        write_history(Path(data), count, version_of)
        times = []
        for _ in range(REPEATS):
            started = time.perf_counter()
            shown = subprocess.run([lever, "matrix"], env={"XDG_DATA_HOME": data}, capture_output=True, check=True)
            times.append(time.perf_counter() - started)
            if b"== fixture" not in shown.stdout or b"left out" in shown.stdout:
                sys.exit("lever did not read the results")
        return min(times)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for shape, version_of in SHAPES.items():
        few, many = (best_time(Path(sys.argv[1]).resolve(), count, version_of) for count in (100, 1000))
        print(f"{shape}: 100 results {few:.2f} s, 1,000 results {many:.2f} s, ratio {many / few:.1f}")


if __name__ == "__main__":
    main()
