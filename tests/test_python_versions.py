"""Stacks, function spans and garbage collections on every build of CPython."""

import time

import pytest
import pythons
from harness import (
    TESTS,
    events,
    functions,
    is_in_order,
    output_of,
    python_frames,
    report,
    select,
)

EVAL_LOOP = "_PyEval_EvalFrameDefault"


def waits_in(name):
    return lambda stack: functions(stack)[0] and python_frames(stack)[0][1] == name


def test_stacks_equal_the_programs_own(rig, scripted, python):
    job = scripted(python.program)
    daemon = rig.trace(job)

    traceback = job.evaluate("nested()")
    sample = daemon.blocked_sample(time.time_ns(), waits_in("collect_and_wait"), tid=job.pid)
    job.resume()
    on_a_thread = job.evaluate("nested_on_a_thread()")
    threads_sample = daemon.blocked_sample(0, lambda stack: python_frames(stack) == on_a_thread)
    job.resume()
    deep = job.evaluate("deep(600)")
    deep_sample = daemon.blocked_sample(time.time_ns(), waits_in("wait"), tid=job.pid)
    job.resume()
    job.evaluate("spin(0.3)")
    assert job.finish() == 0
    daemon.wait()

    # One stack is read by the daemon from outside, and one by eBPF as the collection begins.
    recorded = events(daemon.output)
    collection = select(recorded, role="gc")[0]
    assert python_frames(collection["stack"]) == traceback
    assert collection["args"].get("stack_python_only", False) != python.is_stripped
    for event in (sample, collection) if python.is_stripped else (sample,):
        assert python_frames(event["stack"]) == traceback
        assert not [name for name in event["args"] if name.startswith("stack_")]
        names = [name.rpartition(".")[2] if name else None for name in functions(event["stack"])]
        through_c = ["called_from_c", "inlined", "middle", "call_back", "forward", "nested"]
        assert is_in_order(["collect_and_wait", *through_c, "__libc_start_main"], names) or (
            is_in_order(["collect_and_wait", *through_c, "__libc_start_main_impl"], names)
        )
        # Python frames stand just inside the native call that runs them.
        languages = [frame["lang"] for frame in event["stack"]]
        for index in range(1, len(languages)):
            if languages[index - 1 : index + 1] == ["python", "native"]:
                assert (event["stack"][index]["function"] or EVAL_LOOP).startswith(EVAL_LOOP)
    assert sample["stack"][0]["lang"] == "kernel"
    assert threads_sample["tid"] != job.pid and "stack_cut" not in threads_sample["args"]
    assert python_frames(deep_sample["stack"]) == deep and len(deep) > 600

    running = [python_frames(s["stack"]) for s in select(recorded, kind="sample", name="running")]
    lines = {frames[0][2] for frames in running if frames and frames[0][1] == "spin"}
    source = (TESTS / "workloads/scripted.py").read_text().splitlines()
    assert "while time.thread_time() < end:" in {source[line - 1].strip() for line in lines if line}


def counts(span):
    return [span["args"][name] for name in ("generation", "collected", "uncollectable")]


def test_collections_match_the_callbacks(rig, scripted, python):
    job = scripted(python.program)
    daemon = rig.trace(job)
    seen = job.evaluate("collections()")
    daemon.stop()

    spans = select(events(daemon.output), role="gc")
    assert [counts(span) for span in spans] == [row[:3] for row in seen]
    assert len({span["tid"] for span in spans}) == 2 and len(spans) > 4
    for span, (*_, started, stopped), following in zip(spans, seen, seen[1:], strict=False):
        if python.is_stripped or python.minor >= 13:
            assert span["start_ns"] <= started <= stopped <= span["end_ns"] <= following[3]
        else:
            assert started <= span["start_ns"] <= span["end_ns"] <= stopped
        assert not span["estimated"]
        assert python_frames(span["stack"])[0][1].endswith(("make_cycles", "collections"))
    assert report(daemon.output)["ranks"][0]["ledger_ms"]["gc"] > 0


def test_collections_are_probed_where_there_are_no_watchpoints(rig, scripted, python):
    job = scripted(python.program)
    daemon = rig.trace(job, "--no-watchpoints")
    seen = job.evaluate("collections()")
    daemon.stop()

    spans = select(events(daemon.output), role="gc")
    if python.is_stripped:
        assert not spans and "gc" not in report(daemon.output)["ranks"][0]["ledger_ms"]
        assert "cannot see garbage collections" in daemon.messages()
        return
    assert [counts(span) for span in spans] == [row[:3] for row in seen]
    assert all(python_frames(span["stack"]) for span in spans)


def assert_each_is_a_call(spans, log):
    """Each span begins just before one logged call of its thread, and ends just after it."""
    remaining = list(log)
    for span in spans:
        (call,) = [
            [tid, before, first, last, after]
            for tid, before, first, last, after in remaining
            if tid == span["tid"] and before <= span["start_ns"] <= first
        ]
        assert call[3] <= span["end_ns"] <= call[4]
        remaining.remove(call)


def test_exact_spans_are_calls(rig, scripted, python):
    job = scripted(python.program)
    entries = ["__main__@work", "__main__@Trainer@step"]
    daemon = rig.trace(job, *(f"--py-func={entry}" for entry in entries))
    logs, times = {}, {}
    for phase in ("call(1000)", "call_awkwardly()", "call_on_threads(50)", "call_decorated()"):
        start = time.time_ns()
        job.evaluate(phase)
        logs[phase], times[phase] = job.evaluate("take_log()"), range(start, time.time_ns())
    last_call_ns = time.time_ns()
    job.evaluate("replace_work()")
    daemon.stop()

    spans = select(events(daemon.output), role="python")
    exact = [span for span in spans if not span["estimated"]]
    if python.is_free_threaded:
        assert not exact and select(spans, name="__main__@work")
        assert "estimates from samples" in " ".join(report(daemon.output)["unseen"])
        return
    during = {phase: [s for s in exact if s["start_ns"] in times[phase]] for phase in times}
    for phase, log in logs.items():
        assert_each_is_a_call(during[phase], log)
    assert [span["args"]["call"] for span in during["call(1000)"]] == list(range(1, 1001))
    for span in during["call(1000)"]:
        assert [name for _, name, _ in python_frames(span["stack"])[:2]] == ["timed", "call"]
    assert len(during["call_on_threads(50)"]) == 200
    assert [span["name"] for span in during["call_decorated()"]] == 10 * entries[1:]
    assert not [span for span in spans if span["start_ns"] > last_call_ns]

    # Of eight calls a round, one keeps its frame and one raises. Those are at least estimated.
    awkward = [span for span in spans if span["start_ns"] in times["call_awkwardly()"]]
    assert len(awkward) == len(logs["call_awkwardly()"]) == 160
    raised = [span for span in during["call_awkwardly()"] if span["args"]["end"] == "unwound"]
    assert len(raised) == (20 if python.minor >= 12 else 0)
    assert len(during["call_awkwardly()"]) == 120 + len(raised)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.7", "3.15"])
def test_an_unknown_version_is_refused_by_name(rig, scripted, version):
    job = scripted(pythons.home(version) / "bin/python")
    daemon = rig.trace(job, "--py-func=__main__@work")
    job.evaluate("nested()")
    sample = daemon.blocked_sample(time.time_ns(), tid=job.pid)
    daemon.stop()

    assert is_in_order(["middle", "call_back"], functions(sample["stack"]))
    assert not python_frames(sample["stack"])
    refusal = f"Python {version} is not supported"
    assert refusal in daemon.messages() and refusal in " ".join(report(daemon.output)["unseen"])
    assert "__main__@work never matched" in daemon.messages()


@pytest.mark.slow
@pytest.mark.parametrize("version", pythons.VERSIONS)
def test_the_data_file_matches_the_headers_on_both_architectures(version, tmp_path):
    headers = pythons.home(version) / "include" / f"python{version}"
    flags = ["-w", f"-I{headers}", f"-I{headers}/internal", f"-I{headers}/internal/mimalloc"]
    source, program = TESTS.parent / "xtask/python_layout.c", tmp_path / "layout"
    committed = (TESTS.parent / f"systrace-daemon/catalog/python/{version}.toml").read_text()
    for compiler, emulator in [("gcc", []), ("aarch64-linux-gnu-gcc", ["qemu-aarch64"])]:
        output_of(compiler, *flags, "-static", source, "-o", program)
        assert output_of(*emulator, program) == committed
