"""Naming Python functions, and what becomes of those that get no watchpoint."""

import sys
import time

import pytest
from harness import (
    DAEMON,
    TESTS,
    assert_steps_match,
    events,
    python_frames,
    report,
    run,
    select,
    wait_for,
)


def unseen(daemon):
    return "\n".join(report(daemon.output)["unseen"])


def test_a_list_is_served_in_order_and_the_rest_is_estimated(rig, scripted):
    listing = rig.folder / "PyFuncList"
    lines = ["# mine", "GC", "__main__@work ", "", "__main__@work", "__main__@spin"]
    # This takes the last watchpoint.
    lines += ["__main__@collections"]
    lines += ["__main__@nap", "__main__@Trainer@batches", "__main__@typo", "absent@f", "os@getpid"]
    listing.write_text("\ufeff" + "\r\n".join(lines))
    job = scripted()
    daemon = rig.trace(job, "--py-func-list", listing)
    job.evaluate("call(3), spin(0.01)")
    start_ns = time.time_ns()
    job.evaluate("nap(0.3), list(Trainer().batches())")
    end_ns = time.time_ns()
    job.evaluate("spin(0.1)")
    daemon.stop()

    spans = select(events(daemon.output), role="python")
    assert [(span["name"].partition("@")[2], span["estimated"]) for span in spans] == [
        *3 * [("work", False)],
        *[("spin", False), ("nap", True), ("Trainer@batches", True), ("spin", False)],
    ]
    period_ns = 1e9 / 49
    for span in select(spans, estimated=True):
        assert (
            start_ns - period_ns
            < span["start_ns"]
            < span["end_ns"]
            <= spans[-1]["start_ns"] + period_ns
        )
        assert span["start_ns"] < end_ns and span["args"]["call"] == 1
        assert python_frames(span["stack"])[0][:2] == ["<string>", "<module>"]

    for text in (unseen(daemon), daemon.messages()):
        assert "__main__@nap: its spans are estimates from samples, as all 3 watchpoints" in text
        assert "batches: its spans are estimates from samples, as it is a generator" in text
        assert "__main__ has no typo" in text and "the module absent is not imported" in text
        assert "os.getpid cannot be timed: it is not a function written in Python" in text
    assert daemon.messages().count("never matched") == 3


def test_a_call_in_flight_shows_as_open_with_its_caller(rig, scripted):
    job = scripted()
    job.evaluate("deep(0)")
    daemon = rig.trace(job, "--py-func=__main__@deep")
    daemon.blocked_sample(0)
    job.resume()
    since_ns = time.time_ns()
    job.evaluate("deep(1)")
    daemon.blocked_sample(since_ns, lambda stack: len(python_frames(stack)) == 5)
    daemon.stop()

    spans = select(events(daemon.output), role="python")
    ends = [(span["args"]["end"], span["estimated"]) for span in spans]
    assert ends == [("returned", True), ("open", False), ("open", False)]
    assert [len(python_frames(span["stack"])) for span in spans] == [2, 2, 3]


def test_a_function_is_followed_into_later_code_and_into_a_child(rig, scripted):
    job = scripted()
    daemon = rig.trace(job, "--py-func=__main__@later")
    for number in (1, 2):
        job.evaluate(f"exec('def later(): return {number}', globals())")
        since_ns = time.time_ns()

        def is_timed(since_ns=since_ns):
            job.evaluate("later()")
            return [
                s for s in select(events(daemon.output), role="python") if s["start_ns"] > since_ns
            ]

        wait_for(is_timed, "a span of the new function")
    child = job.evaluate("os.fork() or [(later(), nap(0.01)) for _ in iter(int, 1)]")
    wait_for(lambda: select(events(daemon.output), role="python", pid=child, estimated=False), "it")
    daemon.stop()
    assert "never matched" not in daemon.messages() and "later" not in unseen(daemon)


def test_one_debug_register_is_left_for_a_debugger(rig, scripted):
    job = scripted()
    entries = [f"--py-func=__main__@{name}" for name in ("work", "spin", "nap", "wait")]
    first = rig.trace(job, *entries)
    second = rig.trace(job, *entries)
    job.evaluate("call(5)")
    seen = job.evaluate("collections()")
    first.stop()
    second.stop()
    assert len(select(events(first.output), role="python", estimated=False)) == 5
    assert len(select(events(second.output), role="gc")) == len(seen)
    assert "another tool holds the debug registers" in unseen(second)


def test_built_in_entries_give_stages_where_there_are_no_native_ranges(rig):
    job = rig.start(sys.executable, TESTS / "stand_ins/megatron_job.py")
    job.answer()
    daemon = rig.trace(job)
    job.ask()
    daemon.stop()
    recorded = events(daemon.output)
    assert len(select(recorded, role="step")) == 4
    for step in range(4):
        assert len(select(recorded, role="forward", step=step, estimated=False)) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--py-func=train_step"], "Write module@function or module@Class@method"),
        (["--py-func-list=/nonexistent"], "cannot use the function list /nonexistent"),
        ([f"--py-func-list={TESTS}/requirements.txt"], "line 1: `-r"),
        (["--py-func=a@b", "--disable=python"], "Leave out one of the two"),
    ],
)
def test_a_bad_entry_is_refused_before_anything_is_recorded(tmp_path, flags, message):
    result = run(DAEMON, "--output", tmp_path / "out", *flags, "--", "true")
    assert result.returncode in (1, 2) and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_function_from_a_factory_is_not_taken_for_a_wrapper(rig, scripted):
    job = scripted()
    daemon = rig.trace(job, "--py-step=__main__@made_step")
    job.evaluate("[timed(made_step) for _ in range(5)]")
    log = job.evaluate("take_log()")
    daemon.stop()
    edges = [(last, after) for *_, last, after in log]
    assert_steps_match(select(events(daemon.output), role="step"), edges)
