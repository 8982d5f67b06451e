"""What tracing costs, and how often it is right. README.md explains the methods."""

import argparse
import itertools
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accuracy
import allocations
import burdens
import bystander
import cluster
import comparisons
import device
import footprint
import incidents
import page
import savings
import service
import simulated_hangs
import simulation
import steps
import sturdiness
import throughput
import timing
import watch

LONG_RUNS = ["soak", "harass", "huge-cluster"]


def main() -> None:
    def trials() -> list[tuple[str, Any]]:
        return accuracy.plan(arguments.repeats, arguments.seed)

    parts: dict[str, Callable[[], None]] = {
        "steps": lambda: steps.measure(folders),
        "incidents": lambda: incidents.measure(folders),
        "footprint": lambda: footprint.measure(folders),
        "burdens": lambda: burdens.measure(folders),
        "throughput": lambda: throughput.measure(folders),
        "timing": lambda: timing.measure(folders),
        "bystander": lambda: bystander.measure(folders),
        "allocations": lambda: allocations.measure(folders),
        "service": lambda: service.measure(folders),
        "device": lambda: device.measure(folders),
        "cluster": lambda: cluster.measure(folders),
        "watch": lambda: watch.measure(folders),
        "huge-cluster": lambda: cluster.measure_huge(next(folders)),
        "accuracy": lambda: accuracy.measure(trials(), arguments.keep or next(folders)),
        "settled": lambda: accuracy.measure(
            accuracy.settled(trials()), arguments.keep or next(folders)
        ),
        "latency": lambda: accuracy.latency(next(folders)),
        "savings": lambda: savings.measure(folders),
        "compare": lambda: comparisons.measure(folders),
        "page": lambda: page.measure(folders),
        "simulation": lambda: simulation.measure(arguments.seed, folders),
        "hangs": lambda: simulated_hangs.measure(arguments.seed, folders),
        "soak": lambda: sturdiness.soak(next(folders), arguments.minutes),
        "harass": lambda: sturdiness.harass(next(folders), arguments.daemons, arguments.seed),
    }
    parser = argparse.ArgumentParser(prog="cargo xtask bench --", description=__doc__)
    parser.add_argument("--only", choices=parts, help="run one part")
    parser.add_argument("--minutes", type=float, default=30, help="for `soak`")
    parser.add_argument("--daemons", type=int, default=1000, help="for `harass`")
    parser.add_argument("--seed", type=int, default=1, help="for the parts that use chance")
    parser.add_argument("--repeats", type=int, default=2, help="how often it has each fault")
    parser.add_argument("--keep", type=Path, help="where it keeps, or finds, its recordings")
    arguments = parser.parse_args()

    print(f"Linux {platform.release()}, {platform.machine()}, {os.cpu_count()} CPUs\n")
    if arguments.only not in ("accuracy", "settled", "simulation", "hangs"):
        print("| Measure | Result | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in itertools.count())
        for name, measure in parts.items():
            if name == arguments.only or not arguments.only and name not in LONG_RUNS:
                measure()


if __name__ == "__main__":
    main()
