"""Collectives, waits, ranges, launches and copies, on the stand-in runtimes."""

import os
import runpy
import shutil
import sys

import pytest
from harness import BINARIES, DAEMON, TESTS, events, python_frames, report, run, select, wait_for

every_vendor = pytest.mark.parametrize("vendor", ["ascend", "cuda", "rocm"])
STREAM = 0x57


def together(jobs, expression):
    """`expression` can use `rank`."""
    for rank, job in enumerate(jobs):
        job.tell(f"(rank := {rank}, {expression})[1]")
    return [job.answer() for job in jobs]


def connect(jobs):
    together(jobs, "comms := [vendor.connect(number, 2, rank) for number in (11, 12)]")


def trace_both(rig, jobs, *flags):
    return rig.trace(jobs[0], "--pid", jobs[1].pid, *flags)


def collectives_of(recorded, rank):
    return [span["args"] | span for span in select(recorded, role="collective", rank=rank)]


def identities(spans):
    return [(span["group"], span["seq"], span["name"], span["bytes"]) for span in spans]


@every_vendor
def test_collectives_have_the_same_group_and_number_on_every_rank(rig, accelerated, vendor):
    jobs = [accelerated(vendor, rank) for rank in (0, 1)]
    # A daemon each, as on two hosts.
    daemons = [rig.trace(job) for job in jobs]
    connect(jobs)
    assert together(jobs, "train_together(comms, 5, lag_s=0.05 * rank)") == ["3.0", "3.0"]
    status = jobs[0].evaluate("all_reduce(None, 1, vendor.float32)")
    together(jobs, "vendor.collective(['Send', 'Recv'][rank], None, 9, 0, 1 - rank, comms[0], 0)")
    for daemon in daemons:
        daemon.stop()

    first, second = (collectives_of(events(d.output), rank) for rank, d in enumerate(daemons))
    (refused,) = [span for span in first if "status" in span]
    assert refused["status"] == status != 0 and "seq" not in refused
    first.remove(refused)
    assert identities(first[:-1]) == identities(second[:-1])
    assert [span["seq"] for span in first[:6]] == [0, 1, 0, 2, 3, 1]
    assert first[0]["group"] != first[2]["group"]
    assert not any(span["estimated"] for span in first + second)
    expected = {"dtype": "float32", "count": 1000, "bytes": 4000, "reduction": "sum"}
    expected |= {"name": "all_reduce", "stream": STREAM, "group_rank": 1, "group_size": 2}
    assert expected.items() <= second[0].items()
    assert (second[2]["dtype"], second[2]["bytes"]) == ("bfloat16", 128)
    assert "train_together" in [name for _, name, _ in python_frames(first[0]["stack"])]
    group = first[0]["group"]
    assert identities([first[-1], second[-1]]) == [(group, 0, "send", 9), (group, 0, "recv", 9)]

    # The rank that is on time waits for the other, in the device.
    waits = select(events(daemons[0].output), role="device_wait")
    for wait, late in zip(waits, second[::3], strict=False):
        assert wait["end_ns"] > late["start_ns"] and wait["args"]["stream"] == STREAM
    assert len(waits) == 5
    (ledger,) = [rank["ledger_ms"] for rank in report(daemons[0].output)["ranks"]]
    assert ledger["device_wait"] > 0


def test_an_nccl_that_is_linked_into_pytorch_is_probed(rig, accelerated, runtimes):
    shutil.copy(runtimes / "libnccl.so.2", rig.folder / "libtorch_cuda.so")
    job = accelerated("cuda")
    daemon = rig.trace(job)
    job.evaluate(f"setattr(vendor, 'collectives', ctypes.CDLL('{rig.folder}/libtorch_cuda.so'))")
    reduce = lambda: job.evaluate("all_reduce(vendor.connect(1, 1, 0), 5, vendor.float32)")  # noqa: E731
    assert daemon.repeat_until_seen(reduce, role="collective")[0]["args"]["bytes"] == 20


def test_the_waits_of_a_backward_thread_without_a_name_count_in_the_step(rig, accelerated):
    job = accelerated("cuda")
    daemon = rig.trace(job)
    job.evaluate("start_backward_thread()")

    def has_waited():
        job.evaluate("[(backward(), end_step()) for _ in range(10)]")
        return any(rank["ledger_ms"].get("device_wait") for rank in report(daemon.output)["ranks"])

    wait_for(has_waited, "a wait in the ledger")


def test_splits_are_named_alike_and_a_call_inside_another_is_not_counted(rig, accelerated):
    jobs = [accelerated("rocm", rank) for rank in (0, 1)]
    daemon = trace_both(rig, jobs)
    connect(jobs)
    split = "vendor.collective('CommSplit', comms[0], 5, rank, byref(child := c_void_p()), None)"
    for _ in range(2):
        together(jobs, f"({split}, vendor.collective('AllToAll', 0, 0, 3, 7, child, 0))")
    daemon.stop()
    first, second = (collectives_of(events(daemon.output), rank) for rank in (0, 1))
    assert identities(first) == identities(second)
    assert [identity[1:] for identity in identities(first)] == 2 * [(0, "all_to_all", 12)]
    assert first[0]["group"] != first[1]["group"] and not first[0]["estimated"]


@pytest.mark.parametrize("marks_steps", [True, False], ids=["steps", "no steps"])
def test_after_a_late_attach_collectives_are_lined_up_as_estimates(rig, accelerated, marks_steps):
    jobs = [accelerated("cuda", rank) for rank in (0, 1)]
    connect(jobs)
    # One rank has enqueued a call that the other has yet to, and uses its communicators in turn.
    jobs[0].evaluate("all_reduce(comms[0], 1000, vendor.float32)")
    daemon = trace_both(rig, jobs)
    jobs[1].evaluate("all_reduce(comms[0], 1000, vendor.float32)")
    together(jobs, f"train_together(comms, 8, lag_s=0.05 * rank, marks_steps={marks_steps})")
    daemon.stop()

    first, second = (collectives_of(events(daemon.output), rank) for rank in (0, 1))
    assert identities(first) == identities(second[1:]) and second[0]["seq"] == 0
    assert len({span["group"] for span in first}) == 2
    assert all(span["estimated"] for span in first + second)
    assert any("they are estimates" in line for line in report(daemon.output)["unseen"])


def test_after_a_late_attach_two_hosts_are_lined_up(rig, accelerated, tmp_path):
    jobs = [accelerated("cuda", rank) for rank in (0, 1)]
    connect(jobs)
    daemons = []
    for job in jobs:
        daemons.append(rig.trace(job, output=tmp_path / "hosts"))
        together(jobs, "train_together(comms, 6, lag_s=0.1)")
    for daemon in daemons:
        daemon.stop()
    first, second = (collectives_of(events(tmp_path / "hosts"), rank) for rank in (0, 1))
    assert len(second) == 18 and identities(first[18:]) == identities(second)


def test_after_a_loss_collectives_are_estimates(rig, accelerated):
    jobs = [accelerated("ascend", rank) for rank in (0, 1)]
    daemon = trace_both(rig, jobs, "--ring-size=1MiB")
    connect(jobs)
    together(jobs, "train_together(comms, 2)")
    wait_for(lambda: len(select(events(daemon.output), role="collective")) == 12, "two steps")
    with daemon.frozen():
        jobs[0].evaluate("sum(mark('mstxMarkA', 'filler') > 0 for _ in range(5000))")
        together(jobs, "train_together(comms, 2)")
    daemon.repeat_until_seen(lambda: None, kind="loss", rank=1)
    together(jobs, "train_together(comms, 4, lag_s=0.05)")
    daemon.stop()

    first, second = (collectives_of(events(daemon.output), rank) for rank in (0, 1))
    assert identities(first[-12:]) == identities(second[-12:])
    assert [span["estimated"] for span in first[:6] + first[-12:]] == 6 * [False] + 12 * [True]
    assert first[-1]["group"] == first[2]["group"]


@pytest.mark.parametrize(
    ("vendor", "prefix", "stop"),
    [("rocm", "roctx", "Stop"), ("cuda", "nvtx", "End"), ("ascend", "mstx", "End")],
)
def test_a_vendors_ranges_and_marks(rig, accelerated, vendor, prefix, stop):
    job = accelerated(vendor)
    daemon = rig.trace(job)
    first, second = (job.evaluate(f"mark('{prefix}RangeStartA', '{name}')") for name in "ab")
    job.evaluate(f"mark('{prefix}Range{stop}', {first}), mark('{prefix}MarkA', 'here')")
    job.evaluate(f"mark('{prefix}Range{stop}', {second})")
    if vendor != "ascend":
        push, pop = f"mark('{prefix}RangePushA', %r)", f"mark('{prefix}RangePop')"
        job.evaluate(", ".join([pop, push % "outer", push % "inner", pop]))
    daemon.stop()

    recorded = events(daemon.output)
    a, b, *nested = select(recorded, role="range")
    (here,) = select(recorded, kind="instant", name="here")
    assert (a["name"], b["name"]) == ("a", "b")
    assert b["start_ns"] < a["end_ns"] < here["start_ns"] < b["end_ns"]
    expected = [] if vendor == "ascend" else [("outer", "open"), ("inner", "returned")]
    assert [(span["name"], span["args"]["end"]) for span in nested] == expected


@every_vendor
def test_launches_and_copies_are_recorded_only_in_their_window(rig, accelerated, vendor):
    job = accelerated(vendor)
    job.evaluate("(older := vendor.find_kernel('older'))")
    quiet, daemon = rig.trace(job), rig.trace(job, "--enable=api")
    long_name = "k" * 300
    for name in ("_ZN2at4fillEPfi", long_name):
        job.evaluate(f"vendor.launch(vendor.find_kernel(kept := '{name}'))")
        wait_for(lambda: select(events(daemon.output), role="api"), "a launch")
    job.evaluate("vendor.launch(older), vendor.copy(4096, 1), vendor.copy(8, 2, blocking=True)")
    job.evaluate("vendor.record_event()")
    quiet.stop()
    daemon.stop()

    named, long, older, copy, blocking = select(events(daemon.output), role="api")
    assert named["args"] == {"kernel": "at::fill(float*, int)", "stream": STREAM, "end": "returned"}
    assert long["args"]["kernel"] in (long_name, "k" * 255 + "…")
    assert "kernel" not in older["args"] and older["args"]["launched_from"].startswith("libffi")
    assert (copy["args"]["bytes"], copy["args"]["direction"]) == (4096, "host_to_device")
    assert (blocking["args"]["bytes"], blocking["args"]["direction"]) == (8, "device_to_host")
    assert not select(events(quiet.output), role="api")
    for folder in (quiet.output, daemon.output):
        (wait,) = select(events(folder), role="device_wait")
        assert (wait["name"], wait["args"]["bytes"]) == (blocking["name"], 8)


@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
@pytest.mark.parametrize("is_late", [True, False], ids=["late", "early"])
def test_a_compiled_kernel_is_named_from_its_symbols(rig, accelerated, vendor, is_late):
    job = accelerated(vendor)
    if is_late:
        job.evaluate("vendor.runtime.launch_scale(STREAM)")
    daemon = rig.trace(job, "--enable=api")
    job.evaluate("vendor.runtime.launch_scale(STREAM)")
    daemon.stop()
    (launch,) = select(events(daemon.output), role="api")
    assert launch["name"].endswith("LaunchKernel")
    assert (launch["args"]["kernel"], launch["args"]["stream"]) == (
        "kernels::scale(float*)",
        STREAM,
    )


@every_vendor
def test_any_function_can_be_selected_by_pattern(rig, accelerated, vendor):
    job = accelerated(vendor)
    daemon = rig.trace(job, "--api=*Record*, *SetDevice", "--api=acl*Align32,*Malloc,hipNothing")
    job.evaluate("vendor.record_event(), vendor.use(1), allocate(64)")
    daemon.stop()

    recorded = events(daemon.output)
    expected = {
        "ascend": ["aclrtRecordEvent", "aclrtSetDevice", "aclrtMallocAlign32"],
        "cuda": ["cudaEventRecord", "cudaSetDevice", "cudaMalloc"],
        "rocm": ["hipEventRecord", "hipSetDevice", "hipMalloc"],
    }
    assert [span["name"] for span in select(recorded, role="api")] == expected[vendor]
    assert select(recorded, kind="alloc", size=64, device=1)
    assert "hipNothing never matched" in daemon.messages()
    assert "*Record* never matched" not in daemon.messages()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api=hip.*"], "with * for any text"),
        (["--api=hip*", "--disable=api"], "Leave out one of the two"),
        (["--budget=1"], "such as 1%, or off"),
        (["--set=events=a"], "no collector in --enable takes"),
        (["--enable=ftrace"], "say what to trace"),
    ],
)
def test_a_wrong_window_is_refused(flags, message):
    result = run(DAEMON, *flags, "--", "true")
    assert result.returncode != 0 and message in result.stderr


def test_what_acl_thread_launches_belongs_to_the_step_that_asked_for_it(rig, accelerated):
    job = accelerated("ascend")
    daemon = rig.trace(job, "--enable=api")
    job.evaluate("(comm := vendor.connect(1, 1, 0)), end_step()")
    for step in range(4):
        job.evaluate(f"vendor.queue.run_operator(b'aclnnAdd{step}', 2)")
        job.evaluate("vendor.queue.run_all_reduce(comm), end_step()")
        # The thread stays a whole step behind.
        job.evaluate(f"vendor.queue.let_run({2 if step else 0})")
    job.evaluate("vendor.queue.let_run(2), end_step()")
    daemon.stop()

    recorded = events(daemon.output)
    launches = select(recorded, name="aclrtLaunchKernel")
    expected = [(f"aclnnAdd{step}", step) for step in range(4) for _ in range(2)]
    assert [(span["args"]["op"], span["step"]) for span in launches] == expected
    assert all(span["tid"] != job.pid and span["args"]["step_estimated"] for span in launches)
    assert [span["step"] for span in select(recorded, role="collective")] == [0, 1, 2, 3]
    assert select(recorded, name="aclnnAdd2", tid=job.pid, step=2)


def test_the_check_for_real_devices_tells_a_good_recording_from_a_poor_one(rig, accelerated):
    check = runpy.run_path(TESTS.parent / "device_check/calls.py")
    job = accelerated("rocm")
    full = rig.trace(job, "--enable=api,tensors")
    poor = rig.trace(job, "--disable=memory,sync,collectives")
    actions = """(vendor.use(0), free(allocate({TENSOR})[1]), allocate({PINNED}, way=4),
        allocate({TOO_MUCH}), Tensor({TENSOR}), vendor.copy({COPIED}, 1), vendor.synchronize(),
        vendor.runtime.launch_scale(STREAM), comm := vendor.connect(1, 1, 0),
        [all_reduce(comm, {REDUCED} // 4, vendor.float32) for _ in range({ROUNDS})])"""
    job.evaluate(actions.format_map(check).replace("\n", " "))
    full.stop()
    poor.stop()
    holding = [
        [claim for claim, holds in check["verdicts"](events(daemon.output)).items() if holds]
        for daemon in (full, poor)
    ]
    assert holding == [list(check["verdicts"]([])), ["nothing is lost"]]


def test_steps_go_on_when_they_are_captured_as_a_graph(rig, accelerated):
    job = accelerated("cuda")
    daemon = rig.trace(job)
    job.evaluate("replay(12)")
    daemon.stop()
    recorded = events(daemon.output)
    launches, steps = select(recorded, role="graph"), select(recorded, role="step")
    # Only its second launch shows that the graph is a whole step.
    assert [step["end_ns"] for step in steps] == [launch["end_ns"] for launch in launches[1:]]
    assert len(launches) == 12


def test_the_check_says_when_there_is_no_device(tmp_path):
    command = [sys.executable, "-B", "-m", "device_check", "--output", tmp_path]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "SYSTRACE_BIN": str(BINARIES)}
    result = run(*command, cwd=TESTS.parent, env=os.environ | hidden)
    assert result.returncode == 1 and "finds no device. Give --python" in result.stderr
