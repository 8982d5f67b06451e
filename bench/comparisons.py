"""How often `systrace compare` passes like runs, and finds a regression of 3% at its line."""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rig import row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import faults  # noqa: E402
import harness  # noqa: E402
import mistakes  # noqa: E402

# Each job gives a run with the regression and one without. 11 make 110 ordered pairs.
JOBS, STEPS = 11, 2500


def compare(before: Any, after: Any) -> Any:
    folders = [before.recording, after.recording]
    return json.loads(harness.output_of(harness.SYSTRACE, "compare", *folders, "--json"))


def measure(folders: Iterator[Path]) -> None:
    jobs = []
    for folder in itertools.islice(folders, JOBS):
        folder.mkdir()
        jobs.append(mistakes.record(harness.Rig(folder), "regresses", STEPS))
    pairs, line = (
        list(itertools.permutations(jobs, 2)),
        faults.line_to_blame("regresses", "wasteful.py"),
    )
    passed = sum(compare(one[1], other[1])["outcome"] != "slower" for one, other in pairs)
    row("Pairs of like runs that pass", f"{passed}/{len(pairs)}", "95%")
    changes = [compare(one[1], other[0]) for one, other in pairs]
    lines = [
        it["lines"][0]["stack"][0]["line"]
        for it in changes
        if it["lines"] and it["outcome"] == "slower"
    ]
    row("A regression of 3% found, with its line", f"{lines.count(line)}/{len(pairs)}", "All")
