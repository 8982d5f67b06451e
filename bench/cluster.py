"""How long a report takes on the simulated recordings of a large job, and in how much memory."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from rig import BINARIES, row

SIZES, STEPS = (1024, 10_240), 1000


def measure(folders: Iterator[Path]) -> None:
    seconds = []
    for ranks in SIZES:
        folder = next(folders)
        simulate = [str(BINARIES / "examples/cluster"), str(folder), str(ranks), str(STEPS)]
        culprit = int(subprocess.check_output(simulate))
        timed = [
            "/usr/bin/time",
            "--format=%e %M",
            f"{BINARIES}/systrace",
            "report",
            "--json",
            str(folder),
        ]
        result = subprocess.run(timed, capture_output=True, text=True, check=True)
        shutil.rmtree(folder)
        blamed = [finding["ranks"] for finding in json.loads(result.stdout)["findings"]]
        elapsed_s, kilobytes = map(float, result.stderr.split()[-2:])
        seconds.append(elapsed_s)
        verdict = "found" if blamed == [[culprit]] else "NOT FOUND"
        figures = f"{verdict} in {elapsed_s:.1f} s, {kilobytes / 1e3:.0f} MB"
        limit = "10 s, 1 GB" if ranks == SIZES[-1] else ""
        row(f"The culprit among {ranks:,} ranks by {STEPS:,} steps", figures, limit)
    row("Ten times the ranks", f"{seconds[1] / seconds[0]:.1f} times the time", "12")
