"""Recording real jobs with known faults, for the tests of diagnosis and its benchmark."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import stand_ins
from harness import BRIDGE, WORKLOADS, wait_for

MODELS = ["transformer", "convnet"]
CAUSES = {
    "gc": "gc",
    "gc-full": "gc",
    "gil": "gil",
    "lock": "lock",
    "data": "data",
    "data-worker": "data",
    "fsync": "io",
    "neighbour": "cpu_contention",
    "compute": "compute",
    "slight": "compute",
    "batch": "compute",
    "moving": "compute",
    "host": "compute",
    "device": "device",
    "kernels": "device",
    "leak": "leak",
    "sleep": "hang",
    "spin": "hang",
    "deadlock": "hang",
    "kill": "rank_exit",
    "crash": "rank_exit",
}
FATAL = {fault for fault, cause in CAUSES.items() if cause in ("hang", "rank_exit")}
# The job has no clock for these, so their cost is the growth of its steps.
UNTIMED = {"gil", "neighbour", "batch"}
# `bridged` is a healthy run there.
ON_STAND_INS = {"host", "device", "kernels", "bridged"}
CONTROL_STEPS = 20
WARM_UP_STEPS = 5


@dataclass
class Trial:
    """`fault` is None or `checkpoint` for a healthy run. With `onset` 0 it precedes the attach."""

    fault: str | None
    rank: int = 1
    onset: int = 30
    steps: int = 120
    slowdown: float = 2.0
    has_worker: bool = False
    seed: int = 0


@dataclass
class Truth:
    recording: Path
    cause: str | None
    ranks: list[int]
    line: int | None
    lost_ms: float | None = None
    growth_ms: float | None = None


def line_to_blame(fault, workload="faulty.py"):
    for number, line in enumerate((WORKLOADS / workload).read_text().splitlines(), start=1):
        if fault in line.partition("# blame: ")[2].partition("  #")[0].split(", "):
            return number
    return None


def mean_ms(seconds):
    return 1e3 * statistics.fmean(seconds)


class Training:
    """A running torchrun job, which takes one trial after another until one is fatal."""

    def __init__(self, rig, model, *flags):
        self.rig, self.job, self.flags = rig, rig.torchrun("faulty.py", model), flags
        self.step_s = 0
        self.control(Trial(None))

    def begin(self, trial):
        plan = vars(trial) | {"folder": str(self.rig.folder), "step_s": self.step_s}
        (self.rig.folder / "begun").unlink(missing_ok=True)
        self.job.tell(json.dumps(plan | {"lost_s": (trial.slowdown - 1) * self.step_s}))

    def control(self, trial):
        self.begin(Trial(None, steps=CONTROL_STEPS, has_worker=trial.has_worker))
        steps = json.loads(self.job.answer())[0]
        self.step_s = statistics.median(length for length, _ in steps)
        return statistics.median(held for _, held in steps)

    def record(self, trial):
        fault, rig = trial.fault, self.rig
        trial.has_worker = fault == "data-worker" or (trial.has_worker and fault != "data")
        usual_held_s = self.control(trial)
        if fault == "neighbour":
            share = min(1, 2 * (trial.slowdown - 1) / trial.slowdown)
            neighbour = rig.python("neighbour.py", share, rig.folder / "crowded")
        flags = ["--enable=tensors"] if fault == "leak" else []
        if trial.onset == 0:
            self.begin(trial)
            wait_for(lambda: fault in FATAL or (rig.folder / "begun").exists(), "the fault")
        daemon = self.daemon = rig.trace(self.job, *self.flags, *flags)
        if trial.onset > 0:
            self.begin(trial)

        cause = CAUSES.get(fault)
        ranks = [0, 1] if fault == "moving" else [trial.rank] if cause else []
        truth = Truth(daemon.output, cause, ranks, line_to_blame(fault))
        if cause == "rank_exit":
            daemon.wait()
            return truth
        if cause == "hang":
            wait_for(lambda: "HUNG" in daemon.messages(), "the daemon to log the hang")
            daemon.stop()
            return truth
        every_step = list(zip(*json.loads(self.job.answer()), strict=True))
        earlier, steps = every_step[WARM_UP_STEPS : trial.onset], every_step[trial.onset :]
        daemon.stop()
        if fault == "neighbour":
            neighbour.kill()
        if cause not in (None, "leak"):
            usual_ms = mean_ms(step[0][0] for step in earlier) if earlier else 1e3 * self.step_s
            truth.growth_ms = mean_ms(step[0][0] for step in steps) - usual_ms
            held = [max(step[rank][1] for rank in ranks) - usual_held_s for step in steps]
            truth.lost_ms = truth.growth_ms if fault in UNTIMED else mean_ms(held)
        return truth


def record_on_stand_ins(rig, runtimes, trial, *flags, vendor="cuda", prepare=None, **options):
    """Two ranks on an asynchronous runtime. A `host` is slow or a `device` is, and with `kernels`
    the bridge times the latter's."""
    kernel_s = 0.03
    lost_s = (trial.slowdown - 1) * kernel_s
    has_bridge = trial.fault in ("kernels", "bridged")
    env = stand_ins.bridged(runtimes, vendor, BRIDGE) if has_bridge else {}
    jobs = []
    for rank in (0, 1):
        seat = {"env": env | {"RANK": str(rank), "WORLD_SIZE": "2"}, "cwd": rig.folder}
        jobs.append(rig.python("accelerated.py", vendor, runtimes, **seat))
        jobs[-1].answer()
        jobs[-1].evaluate("load()")
    if prepare:
        prepare(jobs)
    daemon = rig.trace(jobs[0], "--pid", jobs[1].pid, *flags, **options)
    if has_bridge:
        wait_for(lambda: all(job.evaluate("call('is_observed')") for job in jobs), "the bridges")
    delays = {"host": "host_s", "device": "device_s", "kernels": "device_s"}
    for rank, job in enumerate(jobs):
        is_slow = trial.fault in delays and rank == trial.rank
        delay = f", {delays[trial.fault]}={lost_s}" if is_slow else ""
        communicator = f"vendor.connect({jobs[0].pid}, 2, {rank})"
        job.tell(f"run_ahead({communicator}, {trial.steps}, {trial.onset}, {kernel_s}{delay})")
    for job in jobs:
        job.answer()
    daemon.stop()
    for job in jobs:
        job.finish()
    cause = CAUSES.get(trial.fault)
    line = line_to_blame(trial.fault, "accelerated.py")
    return Truth(daemon.output, cause, [trial.rank] if cause else [], line, 1e3 * lost_s)
