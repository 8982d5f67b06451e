"""Recording a job that makes a known mistake, and then the same job as the advice would have it."""

import os
from dataclasses import dataclass

import cgroups
from harness import report

# By the workload's name for a mistake, the fix that the report must give.
FIXES = {
    "worker_starts": "persistent_workers",
    "few_workers": "more_workers",
    "costly_batches": "cheaper_batches",
    "slow_storage": "faster_storage",
    "many_workers": "fewer_workers",
    "threads": "fewer_threads",
    "confined": "wider_affinity",
    "quota": "higher_cpu_quota",
    "recompiles": "stable_graphs",
    "anomalies": "no_anomaly_detection",
    "checks": "no_distributed_debug",
    "saves": "rarer_checkpoints",
    "evaluates": "rarer_evaluation",
    "no_loader": "rarer_evaluation",
    "logs": "rarer_logging",
    "collects": "aligned_gc",
    "accumulates": "no_sync",
    "page_faults": "keep_freed_memory",
    "socket": "no_waiting",
    "pipe": "no_waiting",
    "child": "no_waiting",
    "sleep": "no_waiting",
    "host_work": "less_host_work",
}
ON_TWO_RANKS = ["confined", "collects", "accumulates"]
STEPS = 300


@dataclass
class Run:
    recording: os.PathLike
    report: dict
    step_ms: float

    def opportunity(self, mistake):
        return next(
            (it for it in self.report["opportunities"] if it["fix"] == FIXES[mistake]), None
        )


def record(rig, mistake, steps=STEPS):
    """Returns the run with the mistake, and the one without."""
    if mistake == "checks":
        return [record_with_checks(rig, level, steps) for level in ("DETAIL", "OFF")]
    if mistake in ON_TWO_RANKS:
        job = rig.torchrun("wasteful.py", mistake, steps)
    else:
        job = rig.python("wasteful.py", mistake, steps, env={"RANK": "0"}, cwd=rig.folder)
    (rig.folder / "shard").write_bytes(bytes(1 << 16))
    controller = {"quota": "cpu", "slow_storage": "blkio"}.get(mistake)
    limits, runs = controller and cgroups.Cgroup(controller).add(job), []
    try:
        for is_fixed in (False, True):
            job.answer()
            if mistake == "quota":
                limits.limit_cpu(200 if is_fixed else 60)
            if mistake == "slow_storage":
                limits.limit_reads(rig.folder, 4 << 20)
            runs.append(record_run(rig, job))
            job.tell()
        assert job.finish() == 0
    finally:
        rig.close()
        if limits:
            limits.remove()
    return runs


def record_with_checks(rig, level, steps):
    """PyTorch reads that variable only as it starts."""
    job = rig.torchrun("wasteful.py", "checks", steps, env={"TORCH_DISTRIBUTED_DEBUG": level})
    try:
        job.answer()
        return record_run(rig, job)
    finally:
        job.terminate()
        job.wait()


def record_run(rig, job):
    daemon = rig.trace(job)
    step_ms = float(job.ask())
    daemon.stop()
    return Run(daemon.output, report(daemon.output), step_ms)
