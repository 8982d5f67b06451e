"""How often the report names the culprit of a simulated hang."""

import itertools
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from simulation import FAMILIES, Outcome, allow_many_files, count, run

KINDS = ["missing", "extra", "size", "order", "host"]
# When the daemons attach, and whether PyTorch's Flight Recorder is on.
VIEWS = {
    "From the start": ("at_the_start", True),
    "Attached midway": ("midway", True),
    "Attached when hung": ("when_hung", True),
    "Midway, with no Flight Recorder": ("midway", False),
}
# By the number of ranks: how many times each pair of a family and a kind is run in each view.
ROUNDS = {8: 10, 64: 3, 1024: 1}
STEPS = 10


def blamed(outcome: Outcome) -> list[int]:
    return [rank for it in outcome.findings if it["cause"] == "hang" for rank in it["ranks"]]


def culprit(outcome: Outcome) -> int:
    return int(outcome.truth["hang"]["rank"])


def outcomes(
    ranks: int,
    pairs: list[tuple[str, str]],
    view: tuple[str, bool],
    chance: random.Random,
    folders: Iterator[Path],
) -> list[Outcome]:
    trials: list[dict[str, Any]] = [
        {"family": family, "ranks": ranks, "steps": STEPS, "seed": chance.getrandbits(31)}
        | {"hang": {"kind": kind, "attach": view[0], "has_flight_recorder": view[1]}}
        | {"output": str(next(folders))}
        for family, kind in pairs
    ]
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, trials))


def measure(seed: int, folders: Iterator[Path]) -> None:
    allow_many_files()
    titles = ["Ranks", *VIEWS, "A kernel that never ends", "An innocent rank named"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for ranks, rounds in ROUNDS.items():
        chance = random.Random(f"{seed} {ranks}")
        pairs = list(itertools.product(FAMILIES, KINDS)) * rounds
        by_view = [outcomes(ranks, pairs, view, chance, folders) for view in VIEWS.values()]
        pairs = [(family, "device") for family in FAMILIES if family != "gloo"] * rounds
        of_devices = outcomes(ranks, pairs, VIEWS["Attached midway"], chance, folders)
        cells = [[blamed(it) == [culprit(it)] for it in view] for view in by_view]
        cells.append([it.findings[0]["kind"] in ("all_waiting", "device") for it in of_devices])
        everything = itertools.chain(*by_view, of_devices)
        wrong = [bool(set(blamed(it)) - {culprit(it)}) for it in everything]
        print(f"| {ranks:,} | {' | '.join(map(count, [*cells, wrong]))} |", flush=True)
