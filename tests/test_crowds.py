"""Jobs with so many ranges, threads or workers that the daemon cannot follow each closely."""

import json
import time

import pytest
from harness import (
    SYSTRACE,
    assert_steps_match,
    events,
    line_with,
    python_frames,
    report,
    run,
    select,
    wait_for,
)

pytestmark = pytest.mark.alone


@pytest.fixture
def job(rig):
    job = rig.python("crowded.py", env={"RANK": "0"})
    job.answer()
    job.evaluate("train(2)")
    return job


def has_line(stack, text):
    line = line_with("crowded.py", text)
    return any("crowded" in (file or "") and its == line for file, _, its in python_frames(stack))


def last_stack(daemon, tid):
    """An export of a crowd's samples grows faster than a test can parse it."""
    text = run(SYSTRACE, "stacks", daemon.output, "--json").stdout
    threads = (
        [it for group in json.loads(text)["groups"] for it in group["threads"]] if text else []
    )
    return next((it["stack"] for it in threads if it["tid"] == tid), [])


def has_steps_and_ranges(job, daemon):
    since_ns = job.evaluate("train(40, ranges=500)")[0][0]
    late = [it for it in events(daemon.output) if it["start_ns"] > since_ns]
    return bool(select(late, role="step")), bool(select(late, name="layer"))


def test_steps_go_on_exactly_when_the_guard_has_shed_ranges(rig, job):
    daemon = rig.trace(job)
    wait_for(lambda: has_steps_and_ranges(job, daemon) == (True, False), "the guard")
    edges = job.evaluate("train(12, ranges=500, load_s=0.01)")
    daemon.switch("enable", "stages")
    since_ns = job.evaluate("train(3, ranges=1)")[0][0]
    daemon.stop()

    recorded = events(daemon.output)
    is_between = lambda it: edges[0][0] < it["start_ns"] < edges[-1][0]  # noqa: E731
    steps = list(filter(is_between, select(recorded, role="step")))
    assert_steps_match(steps, edges)
    assert all(step["args"]["data_ms"] > 0 for step in steps)
    assert not list(filter(is_between, select(recorded, name="layer")))
    assert len([it for it in select(recorded, name="layer") if it["start_ns"] > since_ns]) == 2
    assert any("`stages` was without the ranges" in it for it in report(daemon.output)["unseen"])


def test_ranges_come_back_if_python_functions_are_turned_off(rig, job):
    daemon = rig.trace(job)
    wait_for(lambda: has_steps_and_ranges(job, daemon) == (True, False), "the guard")
    daemon.switch("disable", "python")
    wait_for(lambda: has_steps_and_ranges(job, daemon) == (True, True), "the ranges")


def test_ranges_come_back_when_the_optimizers_function_no_longer_runs(rig, job):
    daemon = rig.trace(job)
    wait_for(lambda: has_steps_and_ranges(job, daemon) == (True, False), "the guard")
    job.evaluate("skip_the_wrapper()")
    wait_for(lambda: has_steps_and_ranges(job, daemon) == (True, True), "the ranges")


def test_ranges_stay_where_no_watchpoint_can_take_their_place(rig, job):
    daemon = rig.trace(job, "--no-watchpoints")

    def has_tried():
        job.evaluate("train(10, ranges=500)")
        unseen = " ".join(report(daemon.output)["unseen"])
        return "despite the budget" in unseen.partition("`stages` was without the ranges")[2]

    wait_for(has_tried, "the guard")
    edges = job.evaluate("train(5)")
    daemon.stop()
    steps = select(events(daemon.output), role="step")
    assert_steps_match([it for it in steps if it["start_ns"] > edges[0][0]], edges)


def test_a_thread_that_gets_stuck_in_a_crowd_is_read_where_it_is(rig, job):
    tid = job.evaluate("start_threads(300)")
    daemon = rig.trace(job)
    wait_for(lambda: python_frames(last_stack(daemon, tid)), "a sample of the thread")
    job.evaluate("is_stuck.set()")
    wait_for(lambda: has_line(last_stack(daemon, tid), "where it is stuck"), "its new place")


@pytest.mark.slow
def test_workers_that_take_turns_have_samples_for_all_their_time(rig, job):
    daemon = rig.trace(job)
    since_ns = time.time_ns()
    job.evaluate("train(80, load_s=2, workers=40)")
    daemon.stop()

    recorded = [it for it in events(daemon.output) if it["start_ns"] > since_ns]
    samples = select(recorded, kind="sample", name="blocked")
    loading = [it for it in samples if has_line(it.get("stack", []), "line that loads")]
    assert len({it["pid"] for it in loading}) == 40 and {it["rank"] for it in loading} == {0}
    seconds = sum(it["args"]["period_ns"] for it in loading) / 1e9
    assert seconds == pytest.approx(80 * 2, rel=0.25)


@pytest.mark.slow
def test_after_short_lived_workers_new_ones_get_their_probes_late(rig, job):
    daemon = rig.trace(job)
    job.evaluate("train(40, load_s=1, workers=40)")
    since_ns = job.evaluate("time.time_ns()")
    job.evaluate("train(32, load_s=0.5, workers=1)")
    daemon.stop()
    loads = [it for it in select(events(daemon.output), name="load") if it["start_ns"] > since_ns]
    assert loads and loads[0]["start_ns"] > since_ns + 9e9
