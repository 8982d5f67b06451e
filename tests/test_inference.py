"""Jobs that are not one training loop: servers, reinforcement learning and Ray."""

import json
import time

import pytest
from faults import line_to_blame
from harness import SYSTRACE, enter_private_network, events, output_of, report, select, wait_for
from marks import slow

pytestmark = pytest.mark.alone
# Longer than a job may go without a step before it is examined.
STALL_S = 13


@pytest.fixture
def job(rig):
    started = rig.python("serving.py")
    started.answer()
    return started


def by_role(daemon, role):
    return [rank for rank in report(daemon.output)["ranks"] if rank["role"] == role]


def until_timed(daemon, job, work):
    wait_for(lambda: job.ask(work) and by_role(daemon, "inference"), "the model to be watched")


def faults(daemon):
    """The machine's speed wavers, and the test's own reports take a CPU."""
    findings = report(daemon.output)["findings"]
    return [it for it in findings if it["cause"] in ("hang", "rank_exit")]


def test_a_server_has_iterations_that_leave_out_its_waits_for_requests(rig, job):
    daemon = rig.trace(job)
    until_timed(daemon, job, "serve(1)")
    since_ns = int(job.ask("time.time_ns()"))
    count = int(job.ask("serve(2, pause_s=0.2)"))
    job.ask(f"time.sleep({STALL_S})")
    daemon.stop()

    recorded = [it for it in events(daemon.output) if it["start_ns"] > since_ns]
    steps, calls = select(recorded, role="step"), select(recorded, name="Policy.forward")
    assert [step["end_ns"] for step in steps] == [call["end_ns"] for call in calls]
    assert len(steps) == count
    assert all(b["start_ns"] - a["end_ns"] > 0.19e9 for a, b in zip(steps, steps[1:], strict=False))
    found = report(daemon.output)
    assert not faults(daemon) and "HUNG" not in daemon.messages()
    assert found["goodput"]["by_activity"]["idle"] > STALL_S
    assert found["ranks"][0]["ledger_ms"]["running"] > 0
    assert "1 rank for inference" in output_of(SYSTRACE, "report", daemon.output)


def test_batches_that_grow_slower_are_a_finding(rig, job):
    daemon = rig.trace(job)
    until_timed(daemon, job, "generate(1)")
    job.ask("generate(3), generate(5, rows=2560)")
    daemon.stop()
    first = report(daemon.output)["findings"][0]
    assert (first["cause"], first["culprits"][0]["pid"]) == ("compute", job.pid)


@pytest.mark.parametrize(("trouble", "cause"), [slow("sticks", "hang"), ("raises", "rank_exit")])
def test_a_call_that_never_ends_or_raises_is_explained(rig, job, trouble, cause):
    daemon = rig.trace(job)
    until_timed(daemon, job, "generate(1)")
    job.tell(f"generate(1, {trouble!r})")
    (finding,) = wait_for(lambda: faults(daemon), "the finding")
    assert finding["cause"] == cause
    assert finding["stack"][0]["line"] == line_to_blame(trouble, "serving.py")


def test_a_trainer_that_is_attached_to_in_an_evaluation_gets_its_own_steps(rig, job):
    daemon = rig.trace(job)
    until_timed(daemon, job, "generate(1)")
    job.ask("train(21)")
    daemon.stop()
    (rank,) = report(daemon.output)["ranks"]
    assert (rank["role"], rank["steps"]) == ("training", 20)


def test_a_model_that_is_called_too_often_is_left_alone(rig, job):
    daemon = rig.trace(job)
    wait_for(lambda: job.ask("generate(1, rows=1)") and "too often" in unseen(daemon), "that")
    since_ns = int(job.ask("time.sleep(1) or time.time_ns()"))
    job.ask("generate(1, rows=1)")
    daemon.stop()
    assert all(it["start_ns"] < since_ns for it in select(events(daemon.output), role="forward"))


def unseen(daemon):
    return " ".join(report(daemon.output)["unseen"])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_long_rollout_is_no_hang_and_a_stuck_worker_is_the_culprit(rig, job, method):
    daemon = rig.trace(job)
    worker = int(job.ask(f"start_rollout_worker({method!r})"))
    until_timed(daemon, job, "learn(10, 0.1)")
    job.ask(f"learn(1, {STALL_S + 2})")
    assert "HUNG" not in daemon.messages()
    roles = {rank["pid"]: rank["role"] for rank in report(daemon.output)["ranks"]}
    assert roles == {job.pid: "training", worker: "inference"}

    job.tell("learn(1, 1, 'sticks')")
    findings = wait_for(lambda: len(found := faults(daemon)) == 2 and found, "both roles to hang")
    for finding in findings:
        assert [culprit["pid"] for culprit in finding["culprits"]] == [worker]
        assert finding["stack"][0]["line"] == line_to_blame("sticks", "serving.py")


@pytest.mark.slow
def test_a_long_rollout_is_no_hang_of_trainers_on_several_nodes(rig):
    launch = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    jobs = [rig.python("serving.py", env=launch | {"RANK": str(rank)}) for rank in (0, 1)]
    daemons = [job.answer() and rig.trace(job) for job in jobs]
    for job in jobs:
        job.ask("start_rollout_worker('fork')")
    for job in jobs:
        job.tell("learn(30, 0.05)")
    for job in jobs:
        job.answer()
        job.tell("learn(1, 1000)")
    time.sleep(STALL_S + 2)
    for daemon in daemons:
        daemon.stop()
    found = report(*(daemon.output for daemon in daemons))
    assert len(found["clusters"]) == 1 and found["status"] not in ("hung", "failed")
    assert "as in a rollout" in " ".join(found["unseen"])


def test_a_rollout_worker_that_its_job_dismisses_has_not_failed(rig, job):
    daemon = rig.trace(job)
    job.ask("start_rollout_worker('fork')")
    until_timed(daemon, job, "learn(10, 0.1)")
    assert job.finish() == 0
    daemon.wait()
    assert not faults(daemon)


@pytest.mark.slow
def test_rays_trainers_are_one_job_that_may_wait_for_other_nodes(rig, node, public_folder):
    service = rig.discover(node)
    stop, prepare = rig.folder / "stop", lambda: (enter_private_network(), node.enter())
    env = {"HOME": str(rig.folder), "RAY_USAGE_STATS_ENABLED": "0"}
    job = rig.python("on_ray.py", stop, public_folder, env=env, preexec_fn=prepare)

    def stepping():
        jobs = json.loads(service.switch("top", "--json"))["jobs"]
        ranks = [[it["rank"] for it in job["ranks"] if (it["step"] or 0) > 9] for job in jobs]
        return [None] in ranks and [0, 1] in ranks

    wait_for(stepping, "both roles to step")
    stop.with_suffix(".away").touch()
    time.sleep(STALL_S + 2)
    service.stop()
    stop.touch()
    job.finish()
    (recording,) = service.recordings()
    found = report(recording)
    assert found["status"] != "hung" and "or on another node" in " ".join(found["unseen"])
    roles = [(rank["rank"], rank["role"]) for rank in found["ranks"]]
    assert sorted(roles, key=str) == [(0, "training"), (1, "training"), (None, "inference")]
