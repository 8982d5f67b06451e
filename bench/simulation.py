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
# By the number of ranks: how often each family gets each fault, and as many healthy runs.
REPEATS = {8: 6, 64: 2, 1024: 1}
STEPS = 300
# A fault that costs a smaller share of a step need not be found.
LEAST_COST = 0.05


@dataclass
class Outcome:
    truth: dict[str, Any]
    findings: list[dict[str, Any]]

    @property
    def matters(self) -> bool:
        cost_ms = self.truth["cost_ms"]
        return cost_ms is not None and cost_ms >= LEAST_COST * self.truth["step_ms"]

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
    return Outcome(json.loads(truth), json.loads(report)["findings"])


def trials(ranks: int, seed: int, folders: Iterator[Path]) -> Iterator[dict[str, Any]]:
    chance = random.Random(f"{seed} {ranks}")
    for family, kind, _ in itertools.product(FAMILIES, FAULTS, range(REPEATS[ranks])):
        faults: list[tuple[str, float] | None] = [None]
        if (family, kind) != ("gloo", "device"):
            faults.append((kind, chance.uniform(0.05, 0.6)))
        for fault in faults:
            job = {"family": family, "ranks": ranks, "steps": STEPS, "seed": chance.getrandbits(31)}
            yield job | {"output": str(next(folders)), "fault": fault}


def count(results: list[bool]) -> str:
    return f"{sum(results)}/{len(results)}"


def measure(seed: int, folders: Iterator[Path]) -> None:
    # Each rank of a simulated job has a file open.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print("| Ranks | Rank and cause | Cost within 20% | An innocent rank named | False alarms |")
    print("|---|---|---|---|---|")
    for ranks in REPEATS:
        with ThreadPoolExecutor(2) as pool:
            outcomes = list(pool.map(run, trials(ranks, seed, folders)))
        faulty = [it for it in outcomes if it.truth["fault"]]
        cells = [
            [it.is_found for it in faulty if it.matters],
            [it.has_its_cost for it in faulty if it.matters and it.is_found],
            [it.names_an_innocent for it in faulty],
            [bool(it.findings) for it in outcomes if not it.truth["fault"]],
        ]
        print(f"| {ranks:,} | {' | '.join(map(count, cells))} |", flush=True)
