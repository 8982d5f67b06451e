"""Whether the daemon can be left on, and killed at any moment."""

import contextlib
import statistics
import sys
from pathlib import Path

from rig import row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import endurance  # noqa: E402
import harness  # noqa: E402

PROCESSES, LAPS = 2000, 100


def soak(folder: Path, minutes: float) -> None:
    folder.mkdir()
    readings, found = endurance.soak(harness.Rig(folder), 60 * minutes, PROCESSES, LAPS)
    thirds = [readings[LAPS // 3 : 2 * LAPS // 3], readings[2 * LAPS // 3 :]]
    for index, name in enumerate(["Megabytes of heap", "Descriptors"]):
        middle, last = (statistics.median(it[index] for it in third) for third in thirds)
        row(
            f"{name}, in the second and last third of {minutes:g} minutes",
            f"{middle:.0f}, {last:.0f}",
        )
    row("CPU time", f"{readings[-1][2] / 60 / minutes:.1%} of a core")
    row("Events lost meanwhile", str(found["lost_events"]))


def harass(folder: Path, rounds: int, seed: int) -> None:
    folder.mkdir()
    with contextlib.closing(harness.Rig(folder)) as rig:
        traced, untraced, attached = endurance.harass(rig, rounds, seed)
    verdict = "bit-identical" if traced == untraced else "DIFFERENT"
    row(
        f"{len(traced[0]):,} losses under {rounds:,} daemons, of which {attached:,} attached",
        verdict,
    )
