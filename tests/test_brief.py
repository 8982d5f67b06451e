"""What a recording keeps of a job that steps steadily."""

from statistics import median

import pytest
from harness import (
    SYSTRACE,
    events,
    length,
    line_with,
    longest,
    python_frames,
    report,
    run,
    select,
    wait_for,
)

# Another test's load would now and then be a finding, for which the recording is full.
pytestmark = pytest.mark.alone


def brief_stretches(recorded):
    """The events of each. The daemon's threads take a moment to follow a change."""
    marks = [it for it in select(recorded, kind="instant") if "detail " in it["name"]]
    ends = [it["start_ns"] for it in marks[1:]] + [max(it["start_ns"] for it in recorded)]
    return [
        [it for it in recorded if mark["start_ns"] + 5e8 < it["start_ns"] < end_ns - 5e8]
        for mark, end_ns in zip(marks, ends, strict=False)
        if mark["name"] == "systrace: detail brief"
    ]


def wait_until_brief(daemon, steps):
    def stretch():
        found = brief_stretches(recorded) if (recorded := events(daemon.output)) else []
        return next((it for it in found if len(select(it, role="step")) >= steps), None)

    return wait_for(stretch, "a brief stretch")


def test_a_steady_job_keeps_its_ledger_lines_and_file_waits_and_loses_short_waits(rig, stalling):
    job = stalling()
    job.evaluate("make_file('data', MIB)")
    job.evaluate("chores.put(lambda: read_forever('data'))")
    helper = job.evaluate("helper.native_id")
    daemon = rig.trace(job)
    job.tell("until_told(work)")
    brief = wait_until_brief(daemon, steps=100)

    steps = [it["args"] for it in select(brief, role="step")]
    assert median(it.get("running_ms", 0) for it in steps) > 15
    assert median(it.get("unexplained_ms", 0) + it.get("run_queue_ms", 0) for it in steps) > 1
    assert all(length(it) >= 1e7 for it in longest(select(brief, role="off_cpu")))
    assert not select(brief, role="off_cpu", tid=helper)
    assert longest(select(brief, role="io", tid=helper))

    running = select(brief, name="running", tid=job.pid)
    lines_only = [it for it in running if "stack_python_only" in it["args"]]
    assert len(lines_only) > len(running) / 2
    assert any(python_frames(it["stack"])[0][1] == "spin" for it in lines_only)

    daemon.switch("enable", "sched")
    since_ns = max(it["start_ns"] for it in events(daemon.output))

    def naps():
        sleeps = longest(select(events(daemon.output), role="off_cpu", tid=helper))
        return [it for it in sleeps if it["start_ns"] > since_ns]

    wait_for(naps, "the helper's sleeps")
    daemon.stop()
    times = range(brief[0]["start_ns"], since_ns)
    blocked = select(events(daemon.output), name="blocked", tid=helper)
    stacks = [python_frames(it.get("stack", [])) for it in blocked if it["start_ns"] in times]
    assert line_with("stalls.py", "line that naps") in [it[0][2] for it in stacks if it]
    export = run(SYSTRACE, "export", daemon.output, "--output", rig.folder / "job.pftrace")
    assert "short waits and most native frames were not recorded" in export.stderr


@pytest.mark.slow
def test_a_deadlock_that_begins_out_of_focus_is_followed_to_both_threads(rig, stalling):
    job = stalling()
    daemon = rig.trace(job)
    job.tell("until_told(work)")
    wait_until_brief(daemon, steps=1)
    job.tell("deadlock()")
    wait_for(lambda: "HUNG" in daemon.messages(), "the hang to be logged")
    daemon.stop()
    (hang,) = (it for it in report(daemon.output)["findings"] if it["cause"] == "hang")
    assert hang["evidence"][0].startswith(f"a lock cycle: thread {job.pid} ")


@pytest.mark.parametrize(
    ("stall", "kept"), [("python_lock", ["sched", "locks"]), ("__import__('gc').collect", ["gc"])]
)
def test_the_guard_keeps_the_collectors_that_explain_the_steps(rig, stalling, stall, kept):
    job = stalling()
    job.tell(f"until_told({stall})")
    daemon = rig.trace(job, "--budget=0.01%")

    def changes():
        return {it["name"] for it in select(events(daemon.output), kind="instant")}

    wait_for(lambda: f"systrace: {kept[0]} over_budget" in changes(), "the guard")
    daemon.stop()
    assert not changes() & {f"systrace: {name} off" for name in kept}
