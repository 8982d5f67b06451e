"""Stalls of known length, and who gets the blame."""

import os
import signal
import sys

import pytest
from harness import (
    SYSTRACE,
    events,
    functions,
    line_with,
    longest,
    output_of,
    python_frames,
    report,
    select,
    wait_for,
)

pytestmark = pytest.mark.alone
MIB = 1 << 20
STALLS = {"gil", "lock", "io", "paging"}


def record(rig, job, expression):
    """Returns what the expression does, the rank's report and the events."""
    daemon = rig.trace(job, "--ring-size=64MiB")
    # The first stacks through a library take a while to name.
    daemon.blocked_sample(0, python_frames, tid=job.pid)
    result = job.evaluate(expression)
    daemon.stop()
    (rank,) = report(daemon.output)["ranks"]
    return result, rank, events(daemon.output)


def assert_owns(rank, column, stall_ms):
    ledger = rank["ledger_ms"]
    assert sum(ledger.values()) == pytest.approx(rank["step_ms_mean"]) and stall_ms > 20
    # Whatever else the machine does is in the job's own figure, and in this column.
    noise_ms = 0 if column == "run_queue" else ledger["run_queue"]
    assert 0.9 * stall_ms - noise_ms <= ledger[column] <= 1.1 * stall_ms, ledger
    return ledger


def stalls(recorded, job, role):
    """One for each step that `train` makes."""
    found = longest(select(recorded, role=role, tid=job.pid))[:4]
    assert len(found) == 4
    return found


def test_a_wait_for_the_gil_names_the_line_that_holds_it(rig, stalling, python):
    job = stalling(python.program)
    stall_ms, rank, recorded = record(rig, job, "train(gil)")
    if python.is_free_threaded:
        assert rank["ledger_ms"]["gil"] == 0 and not select(recorded, role="gil_wait")
        return
    assert_owns(rank, "gil", stall_ms)
    for wait in stalls(recorded, job, "gil_wait"):
        assert wait["args"]["holder_tid"] == job.evaluate("helper.native_id")
        holder = python_frames(wait["args"]["holder_stack"])
        assert holder[0][1:] == ["hog_the_gil", line_with("stalls.py", "The line that hogs")]
        assert functions(wait["stack"])[:2] == ["off_cpu", "gil"]


def check_lock(rig, job, expression, names):
    stall_ms, rank, recorded = record(rig, job, expression)
    assert_owns(rank, "lock", stall_ms)
    for wait in stalls(recorded, job, "lock_wait"):
        assert wait["name"] in names and "contend" in functions(wait["stack"])
        assert wait["args"]["holder_tid"] == job.evaluate("helper.native_id")
        lines = [line for *_, line in python_frames(wait["args"]["holder_stack"])]
        assert line_with("stalls.py", "The line that lets go") in lines


def test_a_wait_for_a_python_lock_names_its_holder(rig, stalling, python):
    # A stripped build does not show whose semaphore it is.
    check_lock(rig, stalling(python.program), "train(python_lock)", ["Python lock", "semaphore"])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("mutex", "'pthread_mutex_lock', 'pthread_mutex_unlock'"),
        ("rwlock", "'pthread_rwlock_wrlock', 'pthread_rwlock_unlock'"),
        ("semaphore", "'sem_wait', 'sem_post', 1"),
    ],
)
def test_a_wait_for_a_pthread_lock_names_its_holder(rig, stalling, name, arguments):
    check_lock(rig, stalling(), f"train(pthread_lock, {arguments})", [name])


def test_a_deadlock_is_an_open_wait_with_the_owner(rig, stalling):
    job = stalling()
    helper = job.evaluate("helper.native_id")
    daemon = rig.trace(job)
    job.ask("hang_on_a_mutex()")

    def open_wait():
        waits = select(events(daemon.output), role="lock_wait", name="mutex")
        return [wait for wait in waits if wait["args"]["end"] == "open" and "stack" in wait]

    (wait,) = wait_for(open_wait, "the wait")
    assert wait["args"]["holder_tid"] == helper and "hang_on_a_mutex" in functions(wait["stack"])


def test_idle_workers_and_sockets_are_neither_contention_nor_file_io(rig, stalling, python):
    job = stalling(python.program)
    job.evaluate("idle()")
    _, _, recorded = record(rig, job, "train(idle)")
    waits = select(recorded, role="lock_wait") + select(recorded, role="io")
    # Threads do meet on the locks inside queues and conditions, but none of those is held long.
    parked = {"wait", "_worker", "join", "_wait_for_tstate_lock", "<lambda>", "<listcomp>", "idle"}
    innermost = [(frames := python_frames(wait["stack"])) and frames[0][1] for wait in waits]
    found = [(wait["name"], at) for wait, at in zip(waits, innermost, strict=True) if at]
    assert not [at for name, at in found if name != "mutex" and at.split(".")[-1] in parked]


def test_a_wait_for_a_cpu_names_the_neighbour(rig, stalling, cgroup):
    def pin():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    job = stalling(preexec_fn=pin)
    neighbour = rig.start("sh", "-c", "while :; do :; done", preexec_fn=pin)
    its_cgroup = cgroup("cpu").add(neighbour)
    stall_ms, rank, recorded = record(rig, job, "train(off_cpu, spin, 0.1)")
    assert_owns(rank, "run_queue", stall_ms)
    waits = [span["args"] for span in select(recorded, role="run_queue", tid=job.pid)]
    named = [wait for wait in waits if wait.get("neighbour_pid") == neighbour.pid]
    assert len(named) > len([wait for wait in waits if "neighbour_pid" in wait]) / 2
    expected = {"neighbour_tid": neighbour.pid, "neighbour_cgroup": its_cgroup.name}
    expected |= {"neighbour_thread": "sh", "neighbour_process": "sh"}
    assert all(expected.items() <= wait.items() for wait in named)
    assert 0 < rank["totals"]["interrupt_ns"] < 1e6 * rank["ledger_ms"]["running"]


def test_a_cgroup_that_throttles_is_named_as_such(rig, stalling, cgroup):
    job = stalling()
    cgroup("cpu").limit_cpu(25).add(job)
    stall_ms, rank, recorded = record(rig, job, "train(off_cpu, spin, 0.06)")
    assert_owns(rank, "run_queue", stall_ms)
    assert all(wait["args"]["throttled"] for wait in stalls(recorded, job, "run_queue"))


@pytest.fixture
def on_a_slow_disk(rig, stalling, cgroup):
    """A job, and its file of 1 MiB."""
    job, path = stalling(), rig.folder / "data \x1b.bin"
    job.evaluate(f"make_file({path.name!r}, MIB), idle()")
    cgroup("blkio").limit_reads(path, 5 * MIB).add(job)
    return job, path


def test_a_read_that_blocks_has_its_path_and_size(rig, on_a_slow_disk):
    job, path = on_a_slow_disk
    stall_ms, rank, recorded = record(rig, job, f"train(read_file, {path.name!r})")
    assert_owns(rank, "io", stall_ms)
    reads = select(recorded, role="io", name="read")
    assert [(read["args"]["path"], read["args"]["bytes"]) for read in reads] == 4 * [
        (str(path), MIB)
    ]
    assert all("read_file" in functions(read["stack"]) for read in reads)
    assert rank["totals"]["io_bytes"] == MIB


def test_a_workers_reads_count_for_its_rank(rig, on_a_slow_disk):
    job, path = on_a_slow_disk
    _, rank, recorded = record(rig, job, f"train(read_in_a_worker, {path.name!r}, steps=2)")
    reads = select(recorded, role="io", name="read", rank=0)
    assert len({read["pid"] for read in reads} - {job.pid}) == 2
    assert rank["totals"]["io_bytes"] == MIB


def test_opens_and_syncs_that_block_have_their_paths(rig, stalling):
    job = stalling()
    os.mkfifo(rig.folder / "fifo")
    _, _, recorded = record(rig, job, "read_fifo('fifo'), make_file('new', MIB)")
    calls = {(span["name"], span["args"]["path"]) for span in select(recorded, role="io")}
    folder = rig.folder
    assert {("openat", "fifo"), ("read", f"{folder}/fifo"), ("fsync", f"{folder}/new")} <= calls


def test_major_faults_have_their_file(rig, on_a_slow_disk):
    job, path = on_a_slow_disk
    # The mapping is looked up a moment after the fault, so one is kept.
    expression = f"train(read_mapping, {path.name!r})"
    stall_ms, rank, recorded = record(rig, job, expression)
    assert_owns(rank, "paging", stall_ms)
    faults = select(recorded, role="paging", name="major fault")
    assert {fault["args"].get("path", str(path)) for fault in faults} == {str(path)}
    assert faults and all("read_mapping" in functions(fault["stack"]) for fault in faults)
    minor = [reading["value"] for reading in select(recorded, name="minor faults")]
    assert minor == sorted(minor) and minor[0] > 0


def test_reclaim_is_paging(rig, stalling, cgroup):
    job = stalling()
    folder = cgroup("memory").add(job).folder
    stall_ms, rank, recorded = record(rig, job, f"train(reclaim, '{folder}', steps=2)")
    assert_owns(rank, "paging", stall_ms)
    assert python_frames(select(recorded, name="reclaim")[-1]["stack"])[0][1] == "reclaim"


@pytest.mark.parametrize(
    ("expression", "exit", "sentence"),
    [
        ("os._exit(3)", (3, None, False), "rank 0 exited with status 3"),
        ("os.abort()", (None, signal.SIGABRT, False), "rank 0 was ended by signal 6"),
        ("b'x' * (1 << 30)", (None, signal.SIGKILL, True), "for want of memory"),
    ],
)
def test_a_ranks_end_is_recorded(rig, stalling, cgroup, expression, exit, sentence):
    job = stalling(sys.executable)
    cgroup("memory").limit_memory(64 * MIB).add(job)
    daemon = rig.trace(job)
    job.tell(expression)
    daemon.wait()
    (rank,) = report(daemon.output)["ranks"]
    assert rank["exit"] == dict(zip(["status", "signal", "oom_killed"], exit, strict=True))
    assert sentence in output_of(SYSTRACE, "report", daemon.output)
    assert select(events(daemon.output), name="exit")[0]["args"]["oom_killed"] == exit[2]


def test_a_healthy_job_has_every_column_and_little_unexplained(rig):
    job = rig.python("models.py", "mixed")
    job.evaluate("3")
    _, rank, _ = record(rig, job, "40")
    assert set(rank["ledger_ms"]) >= STALLS | {"gc", "run_queue", "data", "running"}
    assert rank["ledger_ms"]["unexplained"] < 0.03 * rank["step_ms_mean"]
