"""How often the report is right on simulated jobs of many ranks."""

import itertools
import json
import random
import resource
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rig import BINARIES

FAMILIES = ["gloo", "ddp", "fsdp", "hsdp", "tensor", "pipeline", "experts"]
FAULTS = ["gc", "data", "io", "compute", "cpu_contention", "device"]
# By the number of ranks: how many runs have a fault, a slight fault, and none.
RUNS = {8: (410, 123, 1050), 64: (164, 41, 210), 1024: (41, 7, 21)}
STEPS, SLIGHT_STEPS = 300, 1000
# A fault that costs a smaller share of a step need not be found.
LEAST_COST, LEAST_SLIGHT_COST = 0.05, 0.02


@dataclass
class Outcome:
    trial: dict[str, Any]
    truth: dict[str, Any]
    findings: list[dict[str, Any]]

    @property
    def cost(self) -> float:
        return float(self.truth["cost_ms"] / self.truth["step_ms"])

    @property
    def is_blind(self) -> bool:
        """The fault is in a device whose kernels are not timed."""
        return self.truth["fault"]["kind"] == "device" and not self.truth["times_kernels"]

    @property
    def is_found(self) -> bool:
        fault = self.truth["fault"]
        first = [(finding["cause"], finding["ranks"]) for finding in self.findings[:1]]
        return first == [(fault["kind"], [fault["rank"]])]

    @property
    def names_an_innocent(self) -> bool:
        named = {rank for finding in self.findings for rank in finding["ranks"]}
        return bool(named - {self.truth["fault"]["rank"]})

    @property
    def has_its_cost(self) -> bool:
        return bool(abs(self.findings[0]["lost_ms_per_step"] / self.truth["cost_ms"] - 1) <= 0.2)


def run(trial: dict[str, Any]) -> Outcome:
    truth = subprocess.check_output([BINARIES / "examples/simulate", json.dumps(trial)])
    report = subprocess.check_output([BINARIES / "systrace", "report", "--json", trial["output"]])
    shutil.rmtree(trial["output"])
    return Outcome(trial, json.loads(truth), json.loads(report)["findings"])


def trials(ranks: int, seed: int, folders: Iterator[Path]) -> list[list[dict[str, Any]]]:
    """Those with a fault, with a slight fault, and with none."""
    chance = random.Random(f"{seed} {ranks}")

    def trial(family: str, steps: int, fault: dict[str, Any] | None) -> dict[str, Any]:
        job = {"family": family, "ranks": ranks, "steps": steps, "seed": chance.getrandbits(31)}
        return job | {"output": str(next(folders)), "fault": fault}

    pairs = [it for it in itertools.product(FAMILIES, FAULTS) if it != ("gloo", "device")]
    chance.shuffle(pairs)

    def faulty(count: int, steps: int, least: float, most: float) -> list[dict[str, Any]]:
        return [
            trial(family, steps, {"kind": kind, "cost": chance.uniform(least, most)})
            for family, kind in itertools.islice(itertools.cycle(pairs), count)
        ]

    faults, slight, healthy = RUNS[ranks]
    return [
        faulty(faults, STEPS, LEAST_COST, 0.5),
        faulty(slight, SLIGHT_STEPS, LEAST_SLIGHT_COST, 0.03),
        [trial(it, STEPS, None) for it in itertools.islice(itertools.cycle(FAMILIES), healthy)],
    ]


def count(results: list[bool]) -> str:
    return f"{sum(results)}/{len(results)}"


def allow_many_files() -> None:
    """Each rank of a simulated job has a file open."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def measure(seed: int, folders: Iterator[Path]) -> None:
    allow_many_files()
    titles = ["Ranks", "Rank and cause", "The same, for a device that is not timed"]
    titles += ["Cost within 20%", "An innocent rank named", "2 to 3% seen", "False alarms"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for ranks in RUNS:
        with ThreadPoolExecutor(2) as pool:
            faulty, slight, healthy = (
                list(pool.map(run, it)) for it in trials(ranks, seed, folders)
            )
        costly = [it for it in faulty if it.cost >= LEAST_COST]
        cells = [
            [it.is_found for it in costly if not it.is_blind],
            [it.is_found for it in costly if it.is_blind],
            [it.has_its_cost for it in costly if it.is_found],
            [it.names_an_innocent for it in faulty + slight],
            [it.is_found for it in slight if it.cost >= LEAST_SLIGHT_COST],
            [bool(it.findings) for it in healthy],
        ]
        print(f"| {ranks:,} | {' | '.join(map(count, cells))} |", flush=True)
