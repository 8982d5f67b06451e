"""How long a report takes on the simulated recordings of a large job, and in how much memory."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from rig import BINARIES, row

STEPS = 1000


def report_on(ranks: int, folder: Path, limit: str = "") -> float:
    simulate = [str(BINARIES / "examples/cluster"), str(folder), str(ranks), str(STEPS)]
    culprit = int(subprocess.check_output(simulate))
    timed = ["/usr/bin/time", "--format=%e %M", f"{BINARIES}/systrace", "report", "--json"]
    result = subprocess.run([*timed, str(folder)], capture_output=True, text=True, check=True)
    shutil.rmtree(folder)
    blamed = [finding["ranks"] for finding in json.loads(result.stdout)["findings"]]
    elapsed_s, kilobytes = map(float, result.stderr.split()[-2:])
    verdict = "found" if blamed == [[culprit]] else "NOT FOUND"
    figures = f"{verdict} in {elapsed_s:.1f} s, {kilobytes / 1e3:.0f} MB"
    row(f"The culprit among {ranks:,} ranks by {STEPS:,} steps", figures, limit)
    return elapsed_s


def measure(folders: Iterator[Path]) -> None:
    small_s = report_on(1024, next(folders))
    large_s = report_on(10_240, next(folders), "10 s, 1 GB")
    row("Ten times the ranks", f"{large_s / small_s:.1f} times the time", "12")


def measure_huge(folder: Path) -> None:
    report_on(100_032, folder, "90 s, 4 GB")
