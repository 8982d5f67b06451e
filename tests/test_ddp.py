"""A real 2-rank torchrun job, compared with its own log."""

import pytest
from harness import SYSTRACE, assert_steps_match, events, output_of, report, select

# Where each stage lies among the times that the job logs in an iteration.
STAGES = {"data": 0, "range": 1, "forward": 2, "backward": 3, "optimizer": 4}
LAST_STEPS = 25


def logged_steps(ddp, rank):
    """Each recorded step of the rank with the iteration that it ends in. Both end together."""
    steps = select(ddp.events, role="step", rank=rank)
    return list(zip(steps, ddp.logs[rank][-len(steps) :], strict=True))


@pytest.mark.parametrize("rank", [0, 1])
def test_steps_match_the_log_one_for_one(ddp, rank):
    steps = select(ddp.events, role="step", rank=rank)
    assert len(steps) >= LAST_STEPS - 2
    assert_steps_match(steps, [entry["times"][-2:] for entry in ddp.logs[rank][-len(steps) - 1 :]])


def test_an_iteration_has_the_same_step_on_both_ranks(ddp):
    numbered = [(step, entry) for rank in (0, 1) for step, entry in logged_steps(ddp, rank)]
    assert len({entry["iteration"] - step["step"] for step, entry in numbered}) == 1
    assert min(step["step"] for step, _ in numbered) == 0


@pytest.mark.parametrize("rank", [0, 1])
def test_each_stage_lies_between_the_logged_times(ddp, rank):
    for step, entry in logged_steps(ddp, rank):
        in_step = select(ddp.events, pid=entry["pid"], step=step["step"])
        for role, index in STAGES.items():
            named = {"name": "straggle"} if role == "range" else {}
            (span,) = select(in_step, role=role, **named)
            before, after = entry["times"][index : index + 2]
            assert before <= span["start_ns"] <= span["end_ns"] <= after
            assert (span["estimated"], span["args"]["end"]) == (False, "returned")


@pytest.mark.parametrize("rank", [0, 1])
def test_all_reduces_and_the_wait_for_them_lie_inside_backward(ddp, rank):
    counts = set()
    for step, _ in logged_steps(ddp, rank):
        in_step = select(ddp.events, rank=rank, step=step["step"])
        (backward,) = select(in_step, role="backward")
        (wait,) = select(in_step, role="peer_wait", name="wait for gradients")
        all_reduces = select(in_step, role="collective", name="all_reduce")
        for span in [wait, *all_reduces]:
            assert backward["start_ns"] < span["start_ns"] < span["end_ns"] < backward["end_ns"]
        assert len(select(in_step, role="collective", name="broadcast")) == 1
        assert len(select(in_step, role="peer_wait", name="wait for peers")) == 1
        counts.add(len(all_reduces))
    # 2 MiB of gradients in buckets of 1 MiB.
    assert counts == {2}


def test_a_sleep_is_off_cpu_and_then_in_the_run_queue(ddp):
    pid = ddp.logs[1][0]["pid"]
    off_cpu = select(ddp.events, tid=pid, role="off_cpu")
    woken_at = {span["start_ns"] for span in select(ddp.events, tid=pid, role="run_queue")}
    queued = []
    for sleep in select(ddp.events, tid=pid, name="straggle"):
        later = [span for span in off_cpu if span["start_ns"] > sleep["start_ns"]]
        assert later[0]["start_ns"] < sleep["end_ns"]
        queued.append(later[0]["end_ns"] in woken_at)
    # Some kernels leave out a scheduler event now and then.
    assert sum(queued) > len(queued) / 2
    assert len({span["tid"] for span in select(ddp.events, pid=pid, role="off_cpu")}) > 2


def test_workers_carry_their_rank_and_the_launcher_has_none(ddp):
    ranks = [(rank["rank"], rank["pid"]) for rank in report(ddp.daemon.output)["ranks"]]
    assert ranks == [(rank, ddp.logs[rank][0]["pid"]) for rank in (0, 1)]
    for rank, pid in ranks:
        decoded = select(ddp.events, name="decode", rank=rank)
        assert len({span["pid"] for span in decoded} - {pid}) == 1
        assert decoded[-1]["step"] is not None
    assert {event["rank"] for event in select(ddp.events, pid=ddp.launcher)} == {None}


def test_the_ledger_adds_up_and_shows_who_waits(ddp):
    summary = report(ddp.daemon.output)
    assert summary["lost_events"] == 0
    for rank in summary["ranks"]:
        steps = logged_steps(ddp, rank["rank"])
        total_ms = (steps[-1][0]["end_ns"] - steps[0][0]["start_ns"]) / 1e6
        assert rank["steps"] == len(steps)
        assert rank["step_ms_mean"] == pytest.approx(total_ms / len(steps))
        assert sum(rank["ledger_ms"].values()) == pytest.approx(rank["step_ms_mean"])
        waits = [
            span["end_ns"] - span["start_ns"]
            for step, _ in steps
            for span in select(ddp.events, rank=rank["rank"], role="peer_wait", step=step["step"])
        ]
        assert rank["ledger_ms"]["peer_wait"] == pytest.approx(sum(waits) / 1e6 / len(steps))
    waiter, straggler = (rank["ledger_ms"] for rank in summary["ranks"])
    assert waiter["peer_wait"] > straggler["peer_wait"]
    # Its sleep is neither running nor anything else that the ledger knows.
    assert straggler["sleep"] > 50 > waiter.get("sleep", 0)


def test_running_is_the_time_that_no_wait_took(ddp):
    pid = ddp.logs[1][0]["pid"]
    # Waits for the GIL, locks and files claim only their sleeps, which `off_cpu` covers.
    roles = {"off_cpu", "run_queue", "data", "peer_wait", "gc"}
    waits = [span for span in select(ddp.events, tid=pid) if span["role"] in roles]
    # A wait whose end the kernel left out is placed after the ledger may have passed it.
    inexact = {span["step"] for span in waits if span["estimated"] or not span["end_ns"]}
    # Reclaim claims time on the CPU too.
    inexact |= {span["step"] for span in select(ddp.events, tid=pid, role="paging")}
    waits = [span for span in waits if span["end_ns"]]
    steps = [step for step, _ in logged_steps(ddp, 1)]
    steps = [step for step in steps if not {step["step"], step["step"] - 1} & inexact]
    assert steps
    for step in steps:
        free_ns, reached = 0, step["start_ns"]
        for span in waits:
            free_ns += max(0, min(span["start_ns"], step["end_ns"]) - reached)
            reached = max(reached, span["end_ns"])
        free_ns += max(0, step["end_ns"] - reached)
        assert step["args"]["running_ms"] == pytest.approx(free_ns / 1e6)


def test_a_job_that_ended_leaves_nothing_open(ddp):
    spans = select(ddp.events, kind="span")
    assert "open" not in {span["args"]["end"] for span in spans}
    calls = [span for span in spans if span["role"] not in ("off_cpu", "run_queue")]
    assert {span["args"]["end"] for span in calls} <= {"returned", "exited"}


def test_the_text_report_has_a_line_for_each_rank(ddp):
    lines = [line.split() for line in output_of(SYSTRACE, "report", ddp.daemon.output).splitlines()]
    for rank in report(ddp.daemon.output)["ranks"]:
        start = [str(rank[key]) for key in ("rank", "pid", "steps")] + [
            f"{rank['step_ms_mean']:.1f}"
        ]
        assert start in [line[:4] for line in lines]
    assert f"systrace report {ddp.daemon.output}" in ddp.daemon.messages()


def test_filters_keep_exactly_the_chosen_ranks_and_steps(ddp):
    expected = [event for event in ddp.events if event["rank"] == 1 and event["step"] in (3, 4)]
    assert events(ddp.daemon.output, "--ranks=1-3", "--steps=3:5") == expected
