"""What the collectors for hangs and deaths add to a healthy step."""

from collections.abc import Iterator
from pathlib import Path

from rig import Daemon, row
from steps import between_twins, in_words


def measure(rounds: int, folders: Iterator[Path]) -> None:
    """Everything else is off, so that its cost and its noise are not there to subtract."""
    others = "sched,stacks,python,gc,gil,locks,io,paging,stages,collectives,sync,memory"
    for size, title in [("tiny", "A healthy step"), ("raising", "With caught exceptions")]:
        step_s, added = between_twins(
            size, rounds, {"on": lambda job: Daemon(job.pid, next(folders), f"--disable={others}")}
        )
        row(f"{title}, on {1e3 * step_s:.1f} ms steps", in_words(added["on"]), "0.02%")
