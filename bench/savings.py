"""How near a report's predicted savings are to what following its advice gains."""

import sys
from collections.abc import Iterator
from pathlib import Path

from rig import row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import harness  # noqa: E402
import mistakes  # noqa: E402

TOLERANCE = 0.25


def measure(folders: Iterator[Path]) -> None:
    near = []
    for name in mistakes.FIXES:
        (folder := next(folders)).mkdir()
        before, after = mistakes.record(harness.Rig(folder), name)
        found, gained_ms = before.opportunity(name), before.step_ms - after.step_ms
        predicted_ms = found["lost_ms_per_step"] if found else 0
        is_bound = bool(found and found["headline"].startswith("up to"))
        near += [] if is_bound else [abs(predicted_ms - gained_ms) <= TOLERANCE * gained_ms]
        figures = f"{'up to ' * is_bound}{predicted_ms:.1f} ms predicted, {gained_ms:.1f} ms gained"
        row(f"{name}, on {before.step_ms:.1f} ms steps", figures)
    row("Predictions within 25%", f"{sum(near)}/{len(near)}", "All")
