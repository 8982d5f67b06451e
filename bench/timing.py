"""How soon the daemon has something to show, and how true the edges of a span are."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rig import RANKS, Daemon, Job, evict_symbol_tables, row

ATTACHES = 3


def measure(folders: Iterator[Path]) -> None:
    with contextlib.closing(Job("transformer")) as job:
        start_and_stop(job, folders, "")
        start_and_stop(job, folders, ", `--classic-uprobes`", "--classic-uprobes")
        first_stack(job, next(folders))
    exit_after_the_job(next(folders))
    span_edges(next(folders))


def exit_after_the_job(folder: Path) -> None:
    with contextlib.closing(Job("transformer")) as job:
        daemon = Daemon(job.pid, folder, "--classic-uprobes")
        job.train(20)
    ended = time.monotonic()
    daemon.process.wait()
    row(
        "A job's end to the daemon's exit, `--classic-uprobes`", f"{time.monotonic() - ended:.2f} s"
    )


def first_stack(job: Job, folder: Path) -> None:
    evict_symbol_tables()
    job.begin(120)
    daemon = Daemon(job.pid, folder)
    while not any(
        frame["function"] and "libtorch_cpu" in frame.get("module", "")
        for stack in daemon.stacks()
        for frame in stack
    ):
        time.sleep(0.1)
    seconds = (time.time_ns() - daemon.started_ns) / 1e9
    job.step_times()
    daemon.stop()
    row("Start to a readable stack with names from `libtorch_cpu.so`", f"{seconds:.2f} s", "5 s")


def span_edges(folder: Path) -> None:
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "bench/calls.py"], stdin=pipe, stdout=pipe) as job:
        assert job.stdout
        job.stdout.readline()
        daemon = Daemon(job.pid, folder, "--py-func=__main__@work")
        calls = json.loads(job.communicate(b"\n")[0])
        daemon.stop()
    spans = [event for event in daemon.events() if event["role"] == "python"]
    spans.sort(key=lambda span: span["start_ns"])
    pairs = list(zip(spans, calls, strict=True))
    starts = statistics.median(abs(span["start_ns"] - first) for span, (first, _) in pairs)
    ends = statistics.median(abs(span["end_ns"] - last) for span, (_, last) in pairs)
    result = f"{starts / 1e3:.0f} µs at the start, {ends / 1e3:.0f} µs at the end"
    row("Median error of an exact Python span", result, "50 µs")


def start_and_stop(job: Job, folders: Iterator[Path], label: str, *flags: str) -> None:
    first, complete, detached = [], [], []
    for _ in range(ATTACHES):
        evict_symbol_tables()
        job.begin(60)
        daemon = Daemon(job.pid, next(folders), *flags)
        job.step_times()
        job.train(2)
        job.begin(40)
        complete_s, detached_s = daemon.stop()
        job.step_times()
        events = daemon.events()
        seen_ns = [
            min(
                event["start_ns"]
                for event in events
                if event["rank"] == rank
                and event["role"] in ("data", "forward", "backward", "optimizer")
            )
            for rank in range(RANKS)
        ]
        first.append((max(seen_ns) - daemon.started_ns) / 1e9)
        complete.append(complete_s)
        detached.append(detached_s)
    row(f"Start to a probed call on every rank{label}", f"{max(first):.2f} s", "2 s")
    row(f"Stop to a complete recording{label}", f"{max(complete):.2f} s", "2 s")
    row(f"Stop to the last probe detached{label}", f"{max(detached):.2f} s")
