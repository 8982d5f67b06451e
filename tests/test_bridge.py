"""The bridge, loaded by stand-ins of the vendors' profiling libraries."""

import os
import signal
from pathlib import Path

import faults
import perfetto_ui
import pytest
from faults import Trial
from harness import BRIDGE, SYSTRACE, TESTS, events, output_of, report, select, wait_for
from stand_ins import PACKAGES

VENDORS = pytest.mark.parametrize("vendor", ["ascend", "cuda", "rocm"])
KERNEL = "kernels::multiply(float*)"
ARROWS = """
    SELECT launch.category, work.category, track.name, count(*) FROM flow
    JOIN slice launch ON launch.id = slice_out
    JOIN slice work ON work.id = slice_in
    JOIN track ON track.id = work.track_id
    GROUP BY 1, 2, 3
"""


def wait_until(job, is_observed):
    wait_for(lambda: job.evaluate("call('is_observed')") == is_observed, "the bridge")


def wait_for_kernels(job, daemon):
    """Then all of the vendor's interface is switched on."""
    launch = lambda: job.evaluate("call('flood', 1)")  # noqa: E731
    wait_until(job, True)
    daemon.repeat_until_seen(launch, role="api")


def on_device(recorded):
    spans = select(recorded, kind="span", tid=None)
    return [span for span in spans if span["role"] in ("kernel", "copy", "collective")]


@VENDORS
def test_work_arrives_whole_with_its_launch_and_step_up_to_the_exit(rig, accelerated, vendor):
    job = accelerated(vendor, has_bridge=True)
    daemon = rig.trace(job)
    wait_for_kernels(job, daemon)
    count, total_ns = job.evaluate("give_work(vendor.connect(1, 1, 0), 6)")
    assert job.finish() == 0
    daemon.wait()

    recorded = events(daemon.output)
    work = on_device(recorded)
    assert (len(work), sum(it["end_ns"] - it["start_ns"] for it in work)) == (count, total_ns)
    work = work[-30:]
    assert [it["role"] for it in work] == 6 * ["kernel", "copy", "copy", "copy", "collective"]
    assert [it["step"] for it in work] == [step for step in (None, *range(5)) for _ in range(5)]
    assert {it["name"] for it in work[::5]} == {KERNEL}
    assert [it["args"]["bytes"] for it in work[1:4]] == [1000, 1001, 1002]
    assert work[1]["name"] == "copy host_to_device" and work[0]["args"]["stream"] == 7

    launches = {it["args"]["correlation"]: it for it in select(recorded, role="api", tid=job.pid)}
    waits = select(recorded, role="device_wait")
    for index, each in enumerate(work):
        launch = launches[each["args"]["correlation"]]
        assert launch["name"].endswith("LaunchKernel") and each["args"]["device"] == 3
        assert launch["start_ns"] + each["args"]["queued_ns"] == each["start_ns"]
        # The host's own wait shows that both are on one clock.
        assert launch["start_ns"] < waits[index // 5]["start_ns"]
        assert each["end_ns"] < waits[index // 5]["end_ns"] + 50_000

    found = report(daemon.output)
    (rank,) = found["ranks"]
    activity = rank["device_activity"]
    assert activity["top_kernels"][0]["name"] == KERNEL and rank["totals"]["kernels"] == 1
    assert activity["busy_ms"] == pytest.approx(total_ns / 1e6, abs=0.01)
    assert activity["busy_ms"] + activity["idle_ms"] == pytest.approx(activity["span_ms"])
    assert (activity["collectives"]["bytes"], found["lost_events"]) == (6 * 4000, 0)
    assert not [sentence for sentence in found["unseen"] if "what devices do" in sentence]


@VENDORS
def test_it_records_only_while_a_daemon_asks(rig, accelerated, vendor):
    job = accelerated(vendor, has_bridge=True)
    opened = set(os.listdir(f"/proc/{job.pid}/fd"))
    daemon = rig.trace(job, "--disable=device")
    daemon.repeat_until_seen(lambda: job.evaluate("end_step()"), role="step")
    assert job.evaluate("call_profiler('profiler_calls')") == 0

    daemon.switch("enable", "device")
    wait_for_kernels(job, daemon)
    assert job.evaluate("fork_and_exit()") == 7
    daemon.stop(signal.SIGKILL)
    wait_until(job, False)

    daemon = rig.trace(job)
    wait_for_kernels(job, daemon)
    assert {kernel["name"] for kernel in on_device(events(daemon.output))} == {KERNEL}
    assert set(os.listdir(f"/proc/{job.pid}/fd")) == opened and job.finish() == 0


@pytest.mark.parametrize(
    ("vendor", "is_first"), [("ascend", True), ("cuda", True), ("cuda", False)]
)
def test_it_steps_aside_for_another_profiler(rig, accelerated, vendor, is_first):
    job = accelerated(vendor, has_bridge=True)
    take = lambda: job.evaluate("call_profiler('take_the_interface')") == 0  # noqa: E731
    assert not is_first or take()
    daemon = rig.trace(job)
    if not is_first:
        wait_for_kernels(job, daemon)
        wait_for(take, "the interface")
    wait_for(lambda: "another profiler" in daemon.messages(), "the bridge to say so")
    daemon.stop()
    assert any("another profiler" in sentence for sentence in report(daemon.output)["unseen"])
    # What is switched on is then the other's, and is left alone.
    assert job.evaluate("call('is_observed')") == (not is_first) and job.finish() == 0


@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_what_the_vendor_or_the_ring_drops_is_counted(rig, accelerated, vendor):
    job = accelerated(vendor, has_bridge=True)
    daemon = rig.trace(job, "--ring-size=256KiB")
    wait_for_kernels(job, daemon)
    before = job.evaluate("call('observed_count')")
    since = job.evaluate("time.time_ns()")
    with daemon.frozen():
        job.evaluate("call_profiler('drop_records', 11)")
        count = job.evaluate("flood(20_000, 1)") - before
    launch = lambda: job.evaluate("call('upload', STREAM, 4)")  # noqa: E731
    daemon.repeat_until_seen(launch, role="copy")
    daemon.stop()
    recorded = [it for it in events(daemon.output) if it["start_ns"] > since - 50_000]
    lost = sum(loss["args"]["count"] for loss in select(recorded, kind="loss", name="device"))
    kernels = select(recorded, role="kernel")
    last = before + count
    launches = [it for it in select(recorded, role="api") if it["args"]["correlation"] <= last]
    # Each try of the copy that came too soon lost two more.
    extra = len(kernels) + len(launches) + lost - 2 * count - 11
    tries = job.evaluate("call('observed_count')") - last
    assert lost > 1000 and 0 <= extra < 2 * tries
    assert any("device's activity were lost" in it for it in report(daemon.output)["unseen"])


@pytest.mark.parametrize(("fault", "onset"), [("kernels", 15), ("kernels", 0), ("bridged", 0)])
def test_slower_kernels_are_found_although_no_host_shows_them(rig, runtimes, fault, onset):
    trial = Trial(fault, onset=onset, steps=45)
    found = report(faults.record_on_stand_ins(rig, runtimes, trial, vendor="rocm").recording)
    slow = [finding for finding in found["findings"] if finding["cause"] == "device"]
    assert ("device" in found["checked"]) == (fault == "bridged") == (not slow)
    for finding in slow:
        assert (finding["ranks"], finding["waiting_ranks"]) == ([1], [0])
        assert KERNEL.split("(")[0] in finding["evidence"][0]


@pytest.mark.slow
def test_perfetto_draws_arrows_from_launches_to_streams(rig, accelerated, tmp_path):
    job = accelerated("ascend", has_bridge=True)
    daemon = rig.trace(job)
    wait_until(job, True)
    job.evaluate("give_work(vendor.connect(1, 1, 0), 4)")
    job.finish()
    daemon.wait()
    output_of(SYSTRACE, "export", daemon.output, "--output", tmp_path / "job.pftrace")
    with perfetto_ui.opened(tmp_path / "job.pftrace") as page:
        arrows = perfetto_ui.query(page, ARROWS)
    counts = {"collective": 4, "copy": 12, "kernel": 4}
    assert sorted(map(list, arrows)) == [
        ["api", it, "Device 3 stream 7", n] for it, n in counts.items()
    ]


def test_amds_counters_are_read_on_the_gpu_in_use_while_a_window_is_open(rig, accelerated):
    job = accelerated("rocm", has_bridge=True, SYSTRACE_DEVICE_COUNTERS="1")
    daemon = rig.trace(job)
    assert not job.evaluate("call_profiler('is_counting')")
    daemon.switch("enable", "device-counters", "duration=0")

    def values(name):
        return [it["value"] for it in select(events(daemon.output), name=f"device 3 {name}")]

    wait_for(lambda: len(values("tensor activity")) >= 4, "four readings")
    daemon.stop()
    # The stand-in's counters fall after three readings, and are started anew.
    assert "a counter was reset" in daemon.messages()
    for name, percent in {"SM activity": 80, "SM occupancy": 25, "tensor activity": 40}.items():
        assert values(name)[:4] == [0, percent, percent, 0]
    wait_for(lambda: not job.evaluate("call_profiler('is_counting')"), "the counters to stop")


def test_amds_counters_are_not_set_up_unless_the_job_asks(rig, accelerated):
    job = accelerated("rocm", has_bridge=True)
    daemon = rig.trace(job, "--enable=device-counters")
    wait_for(lambda: "SYSTRACE_DEVICE_COUNTERS=1" in daemon.messages(), "the reason")
    daemon.stop()
    assert any("SYSTRACE_DEVICE_COUNTERS=1" in it for it in report(daemon.output)["unseen"])
    assert job.evaluate("call_profiler('counting_contexts')") == 0


def test_it_exports_only_its_entries_and_asks_only_for_functions_that_cupti_has():
    def exports(library):
        lines = output_of("nm", "--dynamic", "--defined-only", library).splitlines()
        return {line.split()[-1].partition("@")[0] for line in lines}

    assert exports(BRIDGE) == {"InitializeInjection", "rocprofiler_configure"}
    source = Path(TESTS.parent, "systrace-bridge/src/cupti.rs").read_text()
    wanted = {part.partition('"')[0] for part in source.split(' = c"')[1:]}
    assert len(wanted) > 10 and wanted <= exports(PACKAGES / "nvidia/cu13/lib/libcupti.so.13")
