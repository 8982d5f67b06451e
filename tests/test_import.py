"""`systrace import`, on small traces of each vendor and on a real one of torch.profiler."""

import gzip
import json
import time

import pytest
import traces
from harness import SYSTRACE, events, output_of, report, run, select
from traces import BASE_NS, BOOT_NS


def save(path, trace):
    path.write_text(json.dumps(trace, indent=1))
    return path


def imported(folder, trace, *flags, name="trace.json"):
    said = output_of(
        SYSTRACE, "import", save(folder / name, trace), "--output", folder / "out", *flags
    )
    return said, events(folder / "out")


def brief(event):
    return event["name"], event["start_ns"], event["end_ns"] - event["start_ns"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_linked(recorded, work):
    (launch,) = [
        span
        for span in select(recorded, role="api")
        if span["args"]["correlation"] == work["args"]["correlation"]
    ]
    assert launch["start_ns"] + work["args"]["queued_ns"] == work["start_ns"]
    return launch


def test_kineto(tmp_path):
    said, recorded = imported(tmp_path, traces.kineto(rank=2))
    assert "3 kernels, 3 copies and 3 collectives (9 with their launches)" in said
    kernels = select(recorded, role="kernel", rank=2, pid=40, tid=None)
    starts = [BASE_NS + 7_000_020_125 + 1_000_000 * step for step in range(3)]
    assert list(map(brief, kernels)) == [('gemm<"a">', start, 400_500) for start in starts]
    assert [kernel["step"] for kernel in kernels] == [10, 11, 12]
    assert kernels[0]["args"].items() >= {"device": 2, "stream": 7, "imported": "kineto"}.items()
    assert assert_linked(recorded, kernels[1])["tid"] == 41
    assert len(select(recorded, role="api")) == 9

    found = report(tmp_path / "out")
    activity = found["ranks"][0]["device_activity"]
    assert activity["busy_ms"] == pytest.approx(3 * 0.4555)
    assert activity["idle_ms"] == pytest.approx(2.94 - 3 * 0.4555)
    assert activity["collectives"]["bytes_per_second"] == pytest.approx(10_000 / 50e-6)
    assert activity["top_kernels"] == [{"name": 'gemm<"a">', "count": 3, "ms": 1.2015}]
    assert not found["findings"] and any("only imported" in it for it in found["unseen"])
    assert "200.0 MB/s" in output_of(SYSTRACE, "report", tmp_path / "out")


def test_msprof(tmp_path):
    said, recorded = imported(tmp_path, traces.msprof(), "--rank=5")
    assert "1 tasks that only wait" in said
    work = [select(recorded, role=role, rank=5) for role in ("kernel", "copy", "collective")]
    (kernel,), (copy,), (collective,) = work
    assert brief(kernel) == ("MatMul", BASE_NS + 20_491, 188_148)
    assert brief(assert_linked(recorded, kernel)) == ("Node@launch", BASE_NS + 10_003, 2000)
    assert brief(assert_linked(recorded, copy)) == ("launch", BASE_NS + 30_007, 0)
    assert (brief(collective)[2], collective["args"]["bytes"]) == (20_000, 400)


def assert_is_the_rocprof_run(recorded):
    (kernel,), (copy,) = (select(recorded, role=role, pid=40) for role in ("kernel", "copy"))
    assert brief(kernel) == ("gemm(int, int)", BOOT_NS + 100, 2841)
    assert brief(copy) == ("MEMORY_COPY_HOST_TO_DEVICE", BOOT_NS + 3000, 77)
    assert (kernel["args"]["device"], kernel["args"]["stream"], copy["args"]["device"]) == (2, 7, 2)
    assert assert_linked(recorded, kernel)["name"] == "hipLaunchKernel"
    (counter,) = select(recorded, kind="counter", name="SQ_WAVES", start_ns=kernel["start_ns"])
    assert (counter["value"], counter["args"]["correlation"]) == (128, 1)


def test_rocprofv3_json(tmp_path):
    assert_is_the_rocprof_run(imported(tmp_path, traces.rocprof())[1])
    assert any("dates are not real" in it for it in report(tmp_path / "out")["unseen"])


@pytest.mark.parametrize("is_untidy", [False, True])
def test_rocprofv3_csv_comes_as_one_whichever_file_is_named(tmp_path, is_untidy):
    for name, text in traces.ROCPROF_CSV.items():
        untidy = "\ufeff\r\n" + text.replace("\n", "  \r\n \r\n").replace(",7,", ", 7 ,")
        (tmp_path / f"40_{name}.csv").write_bytes((untidy if is_untidy else text).encode())
    for name in traces.ROCPROF_CSV:
        output_of(SYSTRACE, "import", tmp_path / f"40_{name}.csv", "--output", tmp_path / "out")
        assert_is_the_rocprof_run(events(tmp_path / "out"))


def test_gzip_a_bom_and_quoted_numbers_read_like_the_clean_file(tmp_path):
    _, clean = imported(tmp_path, traces.kineto())
    trace = traces.kineto()
    for event in trace["traceEvents"][:-1]:
        event.update({key: str(event[key]) for key in ("ts", "dur", "pid", "tid")})
        event["args"] = {key: str(value) for key, value in event["args"].items()}
    text = "\ufeff \r\n" + json.dumps(trace, indent=1).replace("\n", "\r\n") + "\r\n\r\n"
    (tmp_path / "trace.gz").write_bytes(gzip.compress(text.encode()))
    said = output_of(SYSTRACE, "import", tmp_path / "trace.gz", "--output", tmp_path / "out")
    assert "replaces an earlier import" in said and events(tmp_path / "out") == clean


GOOD = json.dumps(traces.kineto()).encode()
KERNELS = traces.ROCPROF_CSV["kernel_trace"].encode()
BAD = {
    "it is empty": [b"", b" \r\n", gzip.compress(b"")],
    "truncated": [
        GOOD[:900],
        GOOD[:-1],
        GOOD[:-5],
        gzip.compress(GOOD)[:-9],
        KERNELS[:-20],
        KERNELS[:-4],
    ],
    "corrupt": [gzip.compress(GOOD)[:-8] + bytes(8)],
    "not a trace that can be imported": [
        b'{"name": "package", "version": [1]}',
        b"[1, 2]",
        b"[]",
        b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 2}]}',
        b"a,b\n1,2\n",
        bytes(range(256)),
    ],
    "is not a number": [
        GOOD.replace(b'"dur": 400.5', b'"dur": "long"'),
        GOOD.replace(b'"dur": 400.5', b'"dur": -1'),
        KERNELS.replace(b",7,", b",seven,"),
    ],
    "lacks `ts` or `dur`": [GOOD.replace(b'"dur": 400.5,', b"")],
    "clock base is missing": [GOOD.replace(b"baseTimeNanoseconds", b"other")],
    "after the year 2262": [GOOD.replace(b"7000020.125", b"9e15")],
    "limit of 128 levels": [b'{"a": ' + b"[" * 1000],
    "limit of 4 MiB": [
        GOOD.replace(b"gemm", b"x" * (5 << 20)),
        KERNELS + b'"' + b"x\n" * (3 << 20),
    ],
    "more follows": [GOOD + GOOD],
    "holds no kernel": [json.dumps({"rocprofiler-sdk-tool": [{}]}).encode()],
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_is_refused_by_its_cause_and_leaves_nothing(tmp_path, cause):
    imported(tmp_path, traces.msprof())
    before = contents(tmp_path / "out"), sorted((tmp_path / "out").iterdir())
    for content in BAD[cause]:
        (tmp_path / "bad").write_bytes(content)
        for output in ("out", "new/out"):
            result = run(SYSTRACE, "import", tmp_path / "bad", "--output", tmp_path / output)
            assert result.returncode == 2 and cause in result.stderr, (content[:80], result.stderr)
    assert before == (contents(tmp_path / "out"), sorted((tmp_path / "out").iterdir()))
    assert not (tmp_path / "new").exists()


def test_a_full_disk_leaves_nothing(tmp_path, small_disk):
    trace = save(tmp_path / "trace.json", traces.rocprof(kernels=30_000))
    result = run(SYSTRACE, "import", trace, "--output", small_disk)
    assert result.returncode == 2 and "free space" in result.stderr
    assert not list(small_disk.iterdir())


@pytest.mark.parametrize("slowdown", [1.02, 1.5])
def test_the_traces_of_ranks_are_held_against_each_other(tmp_path, slowdown):
    for rank in range(4):
        trace = traces.kineto(rank, slowdown if rank == 2 else 1, base_ns=BASE_NS + rank)
        imported(tmp_path, trace, name=f"{rank}.json")
    found = report(tmp_path / "out")
    assert [rank["rank"] for rank in found["ranks"]] == [0, 1, 2, 3] and len(found["jobs"]) == 1
    verdict = [
        (it["cause"], it["ranks"], round(it["lost_ms_per_step"], 2)) for it in found["findings"]
    ]
    assert verdict == [("device", [2], 0.2)] * (slowdown == 1.5)
    assert ("device" in found["checked"]) == (slowdown != 1.5)


def test_times_from_the_boot_join_the_recording_and_its_steps(rig, accelerated):
    job = accelerated("rocm", rank=3)
    daemon = rig.trace(job)
    job.evaluate("end_step(), end_step()")
    start_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    job.evaluate("end_step()")
    daemon.stop()
    (folder,) = daemon.recordings()
    trace = save(rig.folder / "trace.json", traces.rocprof(pid=1, start_ns=start_ns))
    assert "stands alone" in output_of(SYSTRACE, "import", trace, "--output", folder)
    said = output_of(SYSTRACE, "import", trace, "--output", folder, "--rank=3")
    assert f"joins rank 3, pid {job.pid}" in said
    for named in (folder, daemon.output):
        (kernel,) = select(events(named), role="kernel", pid=job.pid, rank=3, step=1)
        (step,) = select(events(named), role="step", step=1)
        assert step["start_ns"] < kernel["start_ns"] < step["end_ns"]


def test_a_real_profile_lines_up_with_what_the_daemon_saw_and_alters_none_of_it(rig):
    trace = rig.folder / "trace.json.gz"
    job = rig.python("profiled.py", trace, env={"RANK": "1"})
    job.answer()
    daemon = rig.trace(job)
    job.tell()
    assert job.finish() == 0
    daemon.wait()
    files, before, verdict = contents(daemon.output), events(daemon.output), report(daemon.output)

    assert "joins rank 1" in output_of(SYSTRACE, "import", trace, "--output", daemon.output)
    after = events(daemon.output)
    assert files.items() <= contents(daemon.output).items()
    assert [event for event in after if "imported" not in event["args"]] == before
    assert report(daemon.output) == verdict
    for number in range(1, 6):
        both = select(after, name=f"batch {number}", pid=job.pid, tid=job.pid, step=number - 1)
        ours, theirs = sorted(both, key=lambda span: "imported" in span["args"])
        middle_ns = (theirs["start_ns"] + theirs["end_ns"]) // 2
        assert ours["start_ns"] < middle_ns < ours["end_ns"]
