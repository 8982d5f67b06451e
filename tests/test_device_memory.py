"""Allocations on the stand-in runtimes, and what `systrace memory` and the exports make of them."""

import json
import pickle
import re
import signal
import sys

import pytest
from harness import (
    SYSTRACE,
    events,
    functions,
    is_in_order,
    line_with,
    memory_report,
    output_of,
    python_frames,
    report,
    run,
    select,
)
from marks import both_kinds_of_uprobes
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

MIB = 1 << 20
LEAKS = line_with("accelerated.py", "The line that leaks")
GROWS_THE_POOL = line_with("accelerated.py", "The line that grows the pool")
every_vendor = pytest.mark.parametrize("vendor", ["ascend", "cuda", "rocm"])


def replay(recorded):
    """What is live at the end, going by the events' times alone."""
    live = {}
    for event in sorted(recorded, key=lambda event: event["start_ns"]):
        if event["kind"] == "alloc":
            assert live.setdefault(event["address"], event) is event
        elif event["kind"] == "free":
            assert live.pop(event["address"])["size"] == event["size"]
    return live.values()


def failed_calls(recorded):
    """The only other instant that these jobs may have is for idling a second."""
    return [event for event in select(recorded, kind="instant") if event["name"] != "long wait"]


@every_vendor
@both_kinds_of_uprobes
def test_live_bytes_are_the_programs_own_count(rig, accelerated, vendor, flags):
    job = accelerated(vendor, is_loaded=False)
    daemon = rig.trace(job, "--ring-size=256MiB", *flags)
    job.evaluate("load()")
    # The last library to be probed has no allocator, so a collective that fails shows that all are.
    daemon.repeat_until_seen(lambda: job.evaluate("all_reduce(None, 1, 0)"), role="collective")
    kept = job.evaluate("churn(16, 150)")
    assert job.finish() == 0
    daemon.wait()

    recorded = events(daemon.output)
    is_scratch = lambda event: event["args"].get("owner") == "runtime" and event["size"] > 1000  # noqa: E731
    scratch = [event for event in select(recorded, kind="alloc") if is_scratch(event)]
    assert len(scratch) == (vendor == "ascend")
    live = [event for event in replay(recorded) if event not in scratch]
    assert sorted([event["space"], event["address"], event["size"]] for event in live) == sorted(
        kept
    )

    allocations, frees = select(recorded, kind="alloc"), select(recorded, kind="free")
    assert len(allocations) - len(scratch) == 16 * 150 == len(frees) + len(kept)
    assert len({event["address"] for event in allocations}) < len(allocations) / 4
    assert len({event["tid"] for event in allocations}) == 16
    assert {(e["space"], e["device"]) for e in allocations} == {("device", 2), ("pinned", None)}
    assert all("churn.<locals>.work" in functions(event["stack"]) for event in allocations + frees)
    assert not failed_calls(recorded) and report(daemon.output)["lost_events"] == 0

    (process,) = memory_report(daemon.output)["processes"]
    for pool in process["pools"]:
        own = sum(size for space, _, size in kept if space == pool["space"])
        own += sum(event["size"] for event in scratch if event["space"] == pool["space"])
        assert pool["live_bytes"] == own == sum(holder["bytes"] for holder in pool["holders"])
    assert not process["doubts"]


@every_vendor
def test_a_failure_has_its_status_its_stack_and_the_state_then(rig, accelerated, vendor):
    job = accelerated(vendor)
    _, older = job.evaluate("allocate(100)")
    daemon = rig.trace(job)
    job.evaluate("vendor.use(2)")
    _, address = job.evaluate("allocate(4096)")
    status, _ = job.evaluate("allocate(1 << 40)")
    assert job.evaluate(f"free({older}), free({address}), free(None)") == [0, 0, 0]
    refusal = job.evaluate("free(0x1234)")
    daemon.stop()

    recorded = events(daemon.output)
    failure, failed_free = failed_calls(recorded)
    assert (failure["size"], failure["args"]["status"]) == (1 << 40, status) and status != 0
    assert failure["name"] in ("aclrtMallocAlign32", "cudaMalloc", "hipMalloc")
    assert python_frames(failure["stack"])[0][1] == "allocate"
    assert failed_free["args"]["status"] == refusal != 0
    frees = [(event["address"], event["size"]) for event in select(recorded, kind="free")]
    assert frees == [(older, None), (address, 4096)]

    (process,) = memory_report(daemon.output)["processes"]
    (failure,) = process["failures"]
    assert failure["live_bytes"] == {"device 2 memory": 4096} and failure["status"] == status
    assert [holder["bytes"] for holder in failure["holders"]] == [4096]
    (pool,) = process["pools"]
    assert (pool["live_bytes"], pool["peak_bytes"], process["doubts"]) == (0, 4096, [])
    assert process["resident"]["bytes"] > MIB
    assert "FAILED" in output_of(SYSTRACE, "memory", daemon.output)


def test_the_hal_flag_gives_device_owner_and_space(rig, accelerated):
    job = accelerated("ascend")
    daemon = rig.trace(job)
    job.evaluate("vendor.use(3), allocate(100)")
    for flag in (45 << 56 | 1 << 10 | 517, 99 << 56 | 6 << 10, 5 << 10):
        job.evaluate(f"vendor.hal.halMemAlloc(byref(at := c_void_p()), 64, c_long({flag}))")
    job.evaluate("vendor.hal.halMemFree(at)")
    daemon.stop()

    recorded = events(daemon.output)
    described = [
        (event["name"], event["size"], event["space"], event["device"], event["args"])
        for event in select(recorded, kind="alloc")
    ]
    assert described == [
        ("halMemAlloc", 1 << 16, "device", 3, {"owner": "runtime"}),
        ("aclrtMallocAlign32", 100, "device", 3, {"owner": "application", "driver_bytes": 160}),
        ("halMemAlloc", 64, "device", 517, {"owner": "GE"}),
        ("halMemAlloc", 64, "pinned", None, {"owner": 99}),
    ]
    # The last was a mere reservation of addresses.
    assert not select(recorded, kind="free")


def test_an_hsa_pool_is_known_once_hip_has_used_it(rig, accelerated):
    job = accelerated("rocm")
    daemon = rig.trace(job)
    direct = "vendor.runtime.hsa_amd_memory_pool_allocate(7, 64, 0, byref(c_void_p()))"
    job.evaluate(f"{direct}, allocate(32, way=4), {direct}")
    daemon.stop()
    allocations = select(events(daemon.output), kind="alloc")
    described = [(event["space"], event["args"]) for event in allocations]
    assert described == [("device", {"space_guessed": True}), ("pinned", {}), ("pinned", {})]


def test_an_exception_passes_through_an_export_that_jumps(rig, accelerated):
    job = accelerated("rocm")
    daemon = rig.trace(job)
    assert job.evaluate("vendor.runtime.malloc_throws() & 1") == 1
    job.evaluate("allocate(64)")
    daemon.stop()
    recorded = events(daemon.output)
    assert select(recorded, kind="instant", size=6666)[0]["args"]["status"] == "exception"
    assert "allocate" in functions(select(recorded, kind="alloc", size=64)[0]["stack"])


@every_vendor
def test_stacks_are_whole_below_nested_probed_calls(rig, accelerated, vendor):
    job = accelerated(vendor)
    daemon = rig.trace(job)
    job.evaluate("all_reduce(vendor.connect(1, 1, 0), 8, vendor.float32)")
    since_ns = job.evaluate("time.time_ns()")
    job.ask("wait_for_the_device()")
    is_waiting = lambda stack: "wait_for_the_device" in functions(stack)  # noqa: E731
    sample = daemon.blocked_sample(since_ns, is_waiting, tid=job.pid)
    # Killing the daemon now leaves a probed call to return on its own.
    daemon.stop(signal.SIGKILL)
    assert job.resume() == 0 and job.finish() == 0

    recorded = events(daemon.output)
    (buffer,) = select(recorded, kind="alloc", size=3 * MIB)
    reduce = "all_reduce" if vendor == "ascend" else "ncclAllReduce_impl"
    for event, inner in [(buffer, reduce), (sample, "device::synchronize")]:
        assert not [name for name in event["args"] if name.startswith("stack_")]
        names = [name and name.partition("(")[0] for name in functions(event["stack"])]
        assert is_in_order([inner, "ffi_call", "<module>", "Py_RunMain", "_start"], names)
    (wait,) = select(recorded, role="device_wait")
    assert wait["args"]["end"] == "open"
    lines = [line for _, _, line in python_frames(wait["stack"])]
    assert line_with("accelerated.py", "The line that waits") in lines


def record_training(rig, job, *flags):
    job.evaluate("vendor.use(2), end_step()")
    daemon = rig.trace(job, *flags)
    job.evaluate("vendor.use(2), end_step(), train(60), end_step()")
    daemon.stop()
    return daemon.output


@both_kinds_of_uprobes
def test_with_tensors_the_line_that_leaks_ranks_first(rig, accelerated, flags):
    job = accelerated("cuda")
    folder = record_training(rig, job, "--enable=tensors", "--ring-size=256MiB", *flags)
    assert job.evaluate("framework.semaphores()") == 0

    (process,) = memory_report(folder)["processes"]
    (leak,) = [growing for growing in process["growing"] if growing["verdict"] == "leak"]
    assert leak is process["growing"][0] and leak["line"].startswith("Tensor.__init__")
    assert python_frames(leak["stack"])[1][2] == LEAKS
    assert (leak["pool"], leak["stage"], leak["bytes"]) == ("device 2 tensors", "forward", 60_000)
    assert leak["growth_bytes"] == pytest.approx(1000, rel=0.05)
    tensors = next(pool for pool in process["pools"] if pool["tensors"])
    assert tensors["peak_bytes"] == sum(holder["bytes"] for holder in tensors["peak_holders"])
    # A batch of five is made while the last, of three, is still held.
    assert [holder["bytes"] // MIB for holder in tensors["peak_holders"]] == [64, 8, 5, 0]
    assert tensors["live_bytes"] == (64 + 5) * MIB + 60_000

    (first, *_) = select(events(folder), kind="alloc", size=1000)
    assert (first["device"], first["args"]["stream"], first["step"]) == (2, 5, 0)
    assert re.search(r"^LEAK .* per step, in 60 of ", output_of(SYSTRACE, "memory", folder), re.M)


def test_some_steps_begin_with_what_earlier_ones_left(rig, accelerated):
    folder = record_training(rig, accelerated("cuda"), "--enable=tensors", "--ring-size=256MiB")
    (process,) = memory_report(folder, "--steps=20:40")["processes"]
    (leak,) = [growing for growing in process["growing"] if growing["verdict"] == "leak"]
    assert (leak["bytes"], leak["growth_bytes"], leak["rises"]) == (40_000, 1000, 20)
    tensors = next(pool for pool in process["pools"] if pool["tensors"])
    assert tensors["holders"][0]["bytes"] == 64 * MIB and 20 <= tensors["peak_step"] < 40
    assert tensors["peak_bytes"] == sum(holder["bytes"] for holder in tensors["peak_holders"])
    assert not process["doubts"]


@every_vendor
def test_without_tensors_a_stack_only_grew_the_pool(rig, accelerated, vendor):
    result = memory_report(record_training(rig, accelerated(vendor)))
    (growing, *_) = result["processes"][0]["growing"]
    assert growing["verdict"] == "pool_growth"
    assert python_frames(growing["stack"])[2][2] == GROWS_THE_POOL
    assert any("--enable tensors" in sentence for sentence in result["unseen"])


def test_lost_events_turn_a_leak_into_a_doubt(rig, accelerated):
    job = accelerated("cuda")
    daemon = rig.trace(job, "--enable=tensors", "--ring-size=4MiB")
    job.evaluate("end_step(), train(6)")
    with daemon.frozen():
        job.evaluate("sum(Tensor(1).address > 0 for _ in range(20_000))")
    daemon.repeat_until_seen(lambda: None, kind="loss", name="tensors")
    job.evaluate("train(6), end_step()")
    daemon.stop()

    (process,) = memory_report(daemon.output)["processes"]
    assert {growing["verdict"] for growing in process["growing"]} == {"doubtful"}
    assert "A lost free looks like a leak" in process["doubts"][0]
    text = output_of(SYSTRACE, "memory", daemon.output)
    assert "DOUBT" in text and "LEAK" not in text


@pytest.mark.slow
def test_real_pytorch_leaks_a_host_tensor(rig):
    job = rig.python("leaky.py")
    job.answer()
    daemon = rig.trace(job, "--enable=tensors", "--ring-size=256MiB")
    assert "can't allocate memory" in job.ask()
    daemon.stop()

    (process,) = memory_report(daemon.output)["processes"]
    leak = process["growing"][0]
    assert (leak["verdict"], leak["pool"]) == ("leak", "host tensors")
    assert leak["line"].endswith(f"leaky.py:{line_with('leaky.py', 'The line that leaks')})")
    assert (leak["bytes"], leak["stage"], leak["stage_estimated"]) == (30 * 4096, "forward", True)
    assert len(process["growing"]) == 1
    (failure,) = process["failures"]
    assert (failure["size"], failure["status"]) == (1 << 50, "exception")
    recorded = events(daemon.output)
    stages = {event["args"].get("stage") for event in select(recorded, kind="alloc")}
    assert {"forward", "backward"} <= stages
    (nvtx,) = select(recorded, name="thirty steps", role="range")
    assert nvtx["args"]["end"] == "returned"


@pytest.mark.slow
def test_pytorchs_own_tools_read_the_snapshot(rig, accelerated, tmp_path):
    job = accelerated("cuda")
    daemon = rig.trace(job, "--enable=tensors")
    job.evaluate("vendor.use(2), end_step(), train(10), allocate(1 << 40)")
    daemon.stop()
    path = tmp_path / "snapshot.pickle"
    notes = run(SYSTRACE, "export", daemon.output, "--format=torch-memory", "-o", path).stderr
    assert "device 2 is the device 2 tensors of rank 0" in notes

    snapshot = pickle.loads(path.read_bytes())
    blocks = [s["blocks"][0] for s in snapshot["segments"] if s["device"] == 2]
    assert sum(block["size"] for block in blocks) == (64 + 5) * MIB + 10_000
    leaked = next(block for block in blocks if block["size"] == 1000)
    assert ("train", LEAKS) in [(frame["name"], frame["line"]) for frame in leaked["frames"]]

    script = """if True:
        import json, pickle, sys
        from torch.cuda import _memory_viz as viz
        snapshot = pickle.load(open(sys.argv[1], "rb"))
        pages = viz.trace_plot(snapshot), viz.segment_plot(snapshot)
        print(json.dumps([viz.segsum(snapshot), viz.trace(snapshot), viz.memory(snapshot, str)]))
    """
    stats, trace, stacks = json.loads(output_of(sys.executable, "-c", script, path))
    assert f"segments: {len(snapshot['segments'])}" in stats
    assert "raise OutOfMemoryError # 1.0TiB requested" in trace
    assert f"accelerated.py:{LEAKS}:train" in stacks


def test_heap_profiles_and_counter_tracks_end_at_the_live_bytes(rig, accelerated, tmp_path):
    folder = record_training(rig, accelerated("rocm"))
    (pool,) = memory_report(folder)["processes"][0]["pools"]

    output_of(SYSTRACE, "export", folder, "--heap", "-o", tmp_path / "heap.svg")
    assert f"device 2 memory ({pool['live_bytes']:,} bytes" in (
        tmp_path / "heap.svg"
    ).read_text().replace("\xa0", " ")

    output_of(SYSTRACE, "export", folder, "-o", tmp_path / "trace")
    packets = Trace.FromString((tmp_path / "trace").read_bytes()).packet
    tracks = {p.track_descriptor.name: p.track_descriptor.uuid for p in packets}

    def readings(name):
        its = [p.track_event for p in packets if p.track_event.track_uuid == tracks[name]]
        return [reading.double_counter_value for reading in its]

    assert readings("device 2 memory")[-1] == pool["live_bytes"]
    resident = [reading["value"] for reading in select(events(folder), name="resident memory")]
    assert readings("resident memory") == resident and min(resident) > 1 << 20


@pytest.mark.slow
def test_pprof_reads_the_heap_profile(rig, accelerated, tmp_path):
    folder = record_training(rig, accelerated("cuda"), "--enable=tensors")
    path = tmp_path / "heap.pprof"
    assert "one `pool` at a time" in run(SYSTRACE, "export", folder, "--heap", "-o", path).stderr
    top = ["go", "tool", "pprof", "-top", "-unit=B", "-lines", "-cum", "-nodefraction=0"]
    table = output_of(*top, "-tagfocus=pool=tensors", path)
    assert "Type: inuse_space" in table
    assert re.search(rf" 60000B .* train .*accelerated.py:{LEAKS}$", table, re.M)
