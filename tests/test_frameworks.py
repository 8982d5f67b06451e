"""Steps, stages and verdicts on the frameworks that users run, as far as each runs on CPUs."""

import collections
import json
import subprocess

import pytest
from faults import line_to_blame
from harness import enter_private_network, events, report, select, wait_for
from marks import slow

pytestmark = pytest.mark.alone
STEPS, ONSET = 70, 35


def record(rig, name):
    """Returns the recording, and when the job itself says that each rank's steps ended."""
    if name == "lightning":
        jobs = [rig.python("frameworks.py", name, rig.folder, preexec_fn=enter_private_network)]
    elif name == "loss_scaler":
        jobs = [rig.python("frameworks.py", name, rig.folder, rank) for rank in (0, 1)]
    else:
        jobs = [rig.torchrun("frameworks.py", name, rig.folder)]

    def is_ready():
        assert all(job.poll() is None for job in jobs)
        return all((rig.folder / f"ready{rank}").exists() for rank in (0, 1))

    wait_for(is_ready, "the first steps", timeout_s=400)
    daemon = rig.daemon(*(f"--pid={job.pid}" for job in jobs)).wait_until_tracing()
    (rig.folder / "go").touch()
    for job in jobs:
        job.communicate(timeout=200)
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, name)
    daemon.wait()
    return daemon.output, [json.loads((rig.folder / f"ends{it}").read_text()) for it in (0, 1)]


def check_steps(recorded, ends_ns, stages):
    """Each of the job's steps ends one recorded step, which has `stages` this many times."""
    for rank, its_ends_ns in enumerate(ends_ns):
        steps = select(recorded, role="step", rank=rank)
        steps = [step for step in steps if step["end_ns"] <= its_ends_ns[-1]]
        # The first step has no known start, and a compiled or skipped update hides one more.
        assert STEPS - 3 <= len(steps) < STEPS
        before_ns = its_ends_ns[-len(steps) - 1 :]
        assert all(
            start < step["end_ns"] <= end
            for step, start, end in zip(steps, before_ns, before_ns[1:], strict=False)
        )
        counts = collections.Counter(
            span["role"]
            for span in select(recorded, rank=rank, step=steps[-2]["step"], kind="span")
        )
        assert {role: counts[role] for role in stages} == stages
        assert counts["collective"] > 0 and counts["peer_wait"] > 0


def own_findings(found):
    # Two ranks leave no CPU free, so whatever else runs on the machine is truly a neighbour.
    return [it for it in found["findings"] if it["cause"] != "cpu_contention"]


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        slow("trainer", {"data": 2, "forward": 2, "backward": 2, "optimizer": 1}),
        slow("lightning", {"data": 1, "forward": 1, "backward": 1, "optimizer": 1}),
        slow("deepspeed", {"data": 2, "backward": 2, "optimizer": 1}),
        slow("fsdp2", {"forward": 1, "backward": 1, "optimizer": 1}),
        slow("tensor_parallel", {"forward": 1, "backward": 1, "optimizer": 1}),
        slow("compiled", {"backward": 1}),
        ("loss_scaler", {"forward": 1, "backward": 1}),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_straggler_is_named_at_its_line(rig, name, stages):
    folder, ends_ns = record(rig, name)
    found = report(folder)
    assert [(rank["rank"], rank["restarts"]) for rank in found["ranks"]] == [(0, 0), (1, 0)]
    check_steps(events(folder), ends_ns, stages)
    (finding,) = own_findings(found)
    assert (finding["cause"], finding["ranks"], finding["waiting_ranks"]) == ("compute", [1], [0])
    assert finding["stack"][0]["line"] == line_to_blame("audit", "frameworks.py")
    assert abs(finding["since_step"] - ONSET) <= 4


@pytest.mark.slow
def test_a_heavy_stage_of_a_pipeline_is_uneven_work(rig):
    folder, ends_ns = record(rig, "pipelining")
    recorded = events(folder)
    check_steps(recorded, ends_ns, {"backward": 4, "optimizer": 1})
    for rank in (0, 1):
        transfers = select(recorded, rank=rank, role="collective", step=10)
        names = collections.Counter((it["name"], it["args"]["peer"]) for it in transfers)
        assert names == {("send", 1 - rank): 4, ("recv", 1 - rank): 4}
    given = report(folder, "--parallel=pp=2")
    for found in (report(folder), given):
        (finding,) = own_findings(found)
        assert (finding["cause"], finding["ranks"]) == ("imbalance", [1])
        assert finding["waiting_ranks"] == [0] and "move layers" in finding["advice"]
