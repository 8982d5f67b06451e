"""What tracing adds to a training step, beside what other tools add."""

from collections.abc import Callable, Iterator
from pathlib import Path

import peers
from rig import SAMPLE_RATE, SETTLING_S, Daemon, GuardedDaemon, Job, Tracer, row
from twins import HALF_BUDGET, slowdown_by, step_seconds, twins


def measure(folders: Iterator[Path]) -> None:
    same_probes = peers.SameProbes(next(folders))
    tracers: dict[str, Callable[[Job], Tracer]] = {
        "systrace": lambda job: GuardedDaemon(job.pid, next(folders), HALF_BUDGET),
        "systrace, with a full recording": lambda job: Daemon(job.pid, next(folders)),
        "Empty probes at the same places": same_probes.empty,
        "bpftrace on the same probes, without sampling": same_probes.bpftrace,
        "A `PyEval_SetProfile` hook in C": peers.hook(next(folders)),
        "py-spy": lambda job: peers.PySpy(job, next(folders), SAMPLE_RATE),
        "`py-spy --native`": lambda job: peers.PySpy(job, next(folders), SAMPLE_RATE, "--native"),
        "torch.profiler": lambda job: peers.Inside(job, "profiler"),
        "torch.profiler with stacks": lambda job: peers.Inside(job, "profiler with_stack"),
        "Untraced against untraced": peers.Nothing,
    }
    with twins("transformer") as jobs:
        step_ms = 1e3 * step_seconds(jobs[0])
        row("A step", f"{step_ms:.1f} ms")
        for label, trace in tracers.items():
            settling_s = SETTLING_S if label == "systrace" else 1
            mean, margin = slowdown_by(trace, jobs, settling_s=settling_s)
            result = f"{mean:+.2%} ± {margin:.2%}, {mean * step_ms:.2f} ms"
            row(label, result, "0.2 ms" if label == "systrace" else "")
