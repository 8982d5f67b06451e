"""Imports that need root, a daemon or PyTorch. systrace-cli/tests/import.rs has the others."""

import json
import time

import pytest
import traces
from harness import SYSTRACE, events, output_of, report, run, select
from traces import BASE_NS


def save(path, trace):
    path.write_text(json.dumps(trace, indent=1))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kernels", [30_000, 18_000], ids=["scratch file", "recording"])
def test_a_full_disk_leaves_nothing_and_keeps_an_earlier_import(tmp_path, small_disk, kernels):
    output_of(SYSTRACE, "import", save(tmp_path / "first.json", traces.msprof()), "-o", small_disk)
    before = contents(small_disk), list(small_disk.iterdir())
    trace = save(tmp_path / "trace.json", traces.rocprof(kernels=kernels))
    result = run(SYSTRACE, "import", trace, "--output", small_disk)
    assert result.returncode == 2 and "free space" in result.stderr
    assert ("scratch file" in result.stderr) == (kernels == 30_000)
    assert (contents(small_disk), list(small_disk.iterdir())) == before


def test_a_large_import_stops_before_the_disk_is_full(tmp_path, small_disk):
    output_of("mount", "-o", "remount,size=200m", small_disk)
    trace = save(tmp_path / "trace.json", traces.rocprof(kernels=70_000))
    result = run(SYSTRACE, "import", trace, "--output", small_disk)
    assert result.returncode == 2 and "less than 256 MiB on the disk" in result.stderr
    assert not list(small_disk.iterdir())


@pytest.mark.parametrize("slowdown", [1.02, 1.5])
def test_the_traces_of_ranks_are_held_against_each_other(tmp_path, slowdown):
    for rank in range(4):
        trace = traces.kineto(rank, slowdown if rank == 2 else 1, base_ns=BASE_NS + rank)
        output_of(SYSTRACE, "import", save(tmp_path / "trace.json", trace), "-o", tmp_path / "out")
    found = report(tmp_path / "out")
    assert "GOODPUT" not in output_of(SYSTRACE, "report", tmp_path / "out")
    assert [rank["rank"] for rank in found["ranks"]] == [0, 1, 2, 3] and len(found["jobs"]) == 1
    verdict = [
        (it["cause"], it["ranks"], round(it["lost_ms_per_step"], 2)) for it in found["findings"]
    ]
    assert verdict == [("device", [2], 0.2)] * (slowdown == 1.5)
    assert ("device" in found["checked"]) == (slowdown != 1.5)
    # Its devices are idle for half the time, which is not healthy.
    assert found["status"] == ("degraded" if slowdown == 1.5 else "unknown")
    assert ("idle for 54%" in " ".join(found["unseen"])) == (slowdown != 1.5)
    assert not any("take it out" in it["advice"] for it in found["findings"])


@pytest.mark.parametrize("flags", [[], ["--parallel=pp=2"]])
def test_a_heavy_stage_in_traces_is_no_slow_device(tmp_path, flags):
    for rank in range(4):
        trace = traces.kineto(rank, 1 + rank // 2, base_ns=BASE_NS + rank, collective="SendRecv")
        output_of(SYSTRACE, "import", save(tmp_path / "trace.json", trace), "-o", tmp_path / "out")
    found = report(tmp_path / "out", *flags)
    assert [(it["cause"], it["ranks"]) for it in found["findings"]] == [("imbalance", [2, 3])]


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
