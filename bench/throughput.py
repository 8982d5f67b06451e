"""What one event costs its thread, and how many a second can be recorded and exported."""

import contextlib
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from probes import EmptyProbes, trapping
from rig import BINARIES, Daemon, StandInDaemon, Tracer, interval, row, stream

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import harness  # noqa: E402

ROUNDS, RANGES = 15, 10_000
# A round trip makes three or four spans, as the scheduler chooses.
TRIPS_PER_SECOND, SECONDS = 100_000, 20
FORMATS = ["perfetto", "jsonl", "parquet"]


def handlers(folders: Iterator[Path]) -> None:
    (folder := next(folders)).mkdir()
    with contextlib.closing(harness.Rig(folder)) as rig:
        job = rig.start(harness.build_puppet(folder))
        job.ask()
        daemon = StandInDaemon(job.pid, next(folders))
        probes = (job.pid, *trapping(job.pid, "libtorch_cpu.so"))
        daemon.stop()
        arms: dict[str, Callable[[], Tracer]] = {
            "empty": lambda: EmptyProbes(*probes),
            "systrace": lambda: StandInDaemon(job.pid, next(folders)),
        }
        order, ratios, empty_us = random.Random(1), [], []
        for _ in range(ROUNDS):
            seconds = {}
            for name in order.sample(list(arms), len(arms)):
                tracer = arms[name]()
                job.ask(f"ranges {RANGES}")
                began = time.perf_counter()
                job.ask(f"ranges {RANGES}")
                seconds[name] = time.perf_counter() - began
                tracer.stop()
            ratios.append(seconds["systrace"] / seconds["empty"])
            empty_us.append(1e6 * seconds["empty"] / RANGES)
    row("A range's three probes, empty", "{:.1f} ± {:.1f} µs".format(*interval(empty_us)))
    row("With systrace's handlers", "{:.2f} ± {:.2f} times that".format(*interval(ratios)), "1.25")


def record(program: Path, folder: Path, seconds: int) -> tuple[float, float]:
    """Returns the seconds that the job took, and those of the daemon's CPU time."""
    pipe = subprocess.PIPE
    with subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True) as job:
        daemon = Daemon(job.pid, folder)
        before_s = daemon.cpu_seconds()
        print(seconds * TRIPS_PER_SECOND, TRIPS_PER_SECOND, file=stream(job.stdin), flush=True)
        taken_s = float(stream(job.stdout).readline())
        cpu_s = daemon.cpu_seconds() - before_s
        daemon.stop()
    return taken_s, cpu_s


def count_events(folder: Path) -> int:
    export = [f"{BINARIES}/systrace", "export", str(folder), "--format=jsonl", "--output=-"]
    with subprocess.Popen(export, stdout=subprocess.PIPE) as lines:
        return int(subprocess.check_output(["wc", "--lines"], stdin=lines.stdout))


def export(folder: Path, form: str, scratch: Path) -> tuple[float, float]:
    """Its seconds and megabytes. A single file goes nowhere, so that no disk is measured."""
    output = scratch if form == "parquet" else "-"
    command = [BINARIES / "systrace", "export", folder, f"--format={form}", f"--output={output}"]
    timed = ["/usr/bin/time", "--format=%e %M", *map(str, command)]
    said = subprocess.run(timed, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    seconds, kilobytes = said.stderr.split()[-2:]
    return float(seconds), int(kilobytes) * 1024 / 1e6


def measure(folders: Iterator[Path]) -> None:
    handlers(folders)
    program, short, long = next(folders), next(folders), next(folders)
    subprocess.run(["cc", "-O2", "bench/flood.c", "-o", program], check=True)
    record(program, short, SECONDS // 4)
    taken_s, cpu_s = record(program, long, SECONDS)
    count, lost = count_events(long), harness.report(long)["lost_events"]
    result = f"{count / taken_s:,.0f} a second, {lost:,} lost, with {cpu_s / taken_s:.0%} of a core"
    row(f"Events recorded for {taken_s:.0f} s", result, "300,000")
    for form in FORMATS:
        seconds, megabytes = export(long, form, next(folders))
        _, for_a_quarter = export(short, form, next(folders))
        result = f"{count / seconds / 1e6:.1f} million a second, in {megabytes:.0f} MB"
        result += f" ({for_a_quarter:.0f} MB for a quarter as many)"
        row(f"Those {count / 1e6:.1f} million exported as `{form}`", result, "2 million")
