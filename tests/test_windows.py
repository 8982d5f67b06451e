"""What is recorded only on request: handovers, pthread and file calls, ftrace and counters."""

import itertools
import os
import signal

import pytest
from harness import SYSTRACE, events, length, longest, output_of, report, select, wait_for

MIB = 1 << 20


def in_a_window(rig, job, expression, *request):
    daemon = rig.trace(job, "--ring-size=64MiB")
    daemon.answer = daemon.switch("enable", *request, "duration=0")
    job.evaluate(expression)
    daemon.switch("disable", request[0])
    daemon.stop()
    return daemon


def test_the_gil_has_one_holder_at_a_time_or_the_build_is_refused(rig, stalling, python):
    job = stalling(python.program)
    if python.is_stripped:
        daemon = rig.trace(job)
        result = daemon.control("enable", "gil-handover")
        assert "no function take_gil, and is stripped" in result.stderr and result.returncode == 2
        assert daemon.collector("gil-handover")["state"] == "off"
        return
    if python.is_free_threaded:
        job = stalling(python.program, "-Xgil=1")
    daemon = in_a_window(rig, job, "hand_over(100), gil()", "gil-handover")

    recorded = events(daemon.output)
    turns = [span for span in select(recorded, name="GIL", role="api") if span["end_ns"]]
    assert len(select(turns, tid=job.pid)) > 100
    assert all(one["end_ns"] <= other["start_ns"] for one, other in itertools.pairwise(turns))
    hog = longest(select(turns, tid=job.evaluate("helper.native_id")))[0]
    wait = longest(select(recorded, role="gil_wait", tid=job.pid))[0]
    assert hog["start_ns"] < wait["start_ns"] < hog["end_ns"] and length(hog) >= 200e6


@pytest.mark.parametrize("shortest_ns", [0, 50_000_000])
def test_pthread_calls_are_kept_from_a_length_on(rig, stalling, shortest_ns):
    job = stalling()
    locks = [("pthread_mutex_lock", "pthread_mutex_unlock"), ("sem_wait", "sem_post", 1)]
    locks += [("pthread_rwlock_wrlock", "pthread_rwlock_unlock")]
    locks += [("pthread_spin_lock", "pthread_spin_unlock", 1)]
    expression = f"[pthread_lock(*lock) for lock in {locks}]"
    daemon = in_a_window(rig, job, expression, "pthread", f"min_dur_ns={shortest_ns}")

    spans = [span for span in select(events(daemon.output), role="api") if span["end_ns"]]
    long = {span["name"] for span in select(spans, tid=job.pid) if length(span) >= 50e6}
    assert long >= {lock[0] for lock in locks}
    assert (min(map(length, spans)) < 50e6) == (shortest_ns == 0)


def test_every_file_call_is_recorded_with_totals_for_its_file(rig, stalling):
    job, path = stalling(), rig.folder / "new\x1b[2J"
    name = repr(str(path))
    reads = f"[os.pread(fd, 100, 0) for fd in [os.open({name}, 0)] for _ in range(50)] and 0"
    expression = f"make_file({name}, MIB), {reads}, os.path.exists('/no/such/file'), idle()"
    daemon = in_a_window(rig, job, expression, "io-calls")

    calls = select(events(daemon.output), role="io", tid=job.pid)
    its = [call for call in calls if call["args"].get("path") == str(path)]
    assert [call["args"]["returned"] for call in select(its, name="pread64")] == 50 * [100]
    (sync,) = select(its, name="fsync")
    assert sync["args"]["blocked"] and sync["stack"]
    (missing,) = [call for call in calls if call["args"].get("path") == "/no/such/file"]
    assert missing["args"]["returned"] == -2
    (rank,) = report(daemon.output)["ranks"]
    (file,) = [file for file in rank["files"] if file["path"] == str(path)]
    assert (file["calls"], file["bytes_read"], file["bytes_written"]) == (len(its), 5000, MIB)
    text = output_of(SYSTRACE, "report", daemon.output)
    assert "Files of rank 0" in text and "\x1b" not in text


def tracefs(command):
    """Runs it in a mount that no one else sees."""
    script = f"mount -t tracefs none /mnt && cd /mnt && {command}"
    return output_of("unshare", "--mount", "sh", "-c", script)


def instances_of(daemon):
    return [name for name in tracefs("ls instances").split() if f"-{daemon.process.pid}-" in name]


def test_ftrace_puts_the_jobs_kernel_events_on_its_timeline(rig, stalling):
    job = stalling()
    hosts_own = tracefs("cat set_event current_tracer trace_clock")
    daemon = rig.trace(job)
    daemon.switch("enable", "ftrace", "events=syscalls:sys_enter_getp*id", "duration=0")
    daemon.repeat_until_seen(lambda: job.evaluate("os.getpid()"), name="sys_getpid")
    before_ns, _, after_ns = job.evaluate("time.time_ns(), hand_over(25), time.time_ns()")
    assert instances_of(daemon)
    daemon.switch("disable", "ftrace")
    wait_for(lambda: daemon.collector("ftrace")["state"] == "off", "the window to close")
    assert not instances_of(daemon) and daemon.collector("ftrace")["events"] > 25
    daemon.stop()

    calls = select(events(daemon.output), name="sys_getpid")
    assert {call["tid"] for call in calls} == {job.pid}
    assert len([call for call in calls if before_ns - 2000 < call["start_ns"] < after_ns]) == 25
    assert tracefs("cat set_event current_tracer trace_clock") == hosts_own


def test_ftrace_keeps_to_its_cpus_and_its_job(rig, stalling):
    job, other = stalling(), stalling()
    settings = ["events=sys_enter_getpid", "cpu_list=1"]
    daemon = rig.trace(job, "--enable=ftrace", *(f"--set={setting}" for setting in settings))
    for each in (job, other):
        each.evaluate("os.sched_setaffinity(0, [1])")
    daemon.repeat_until_seen(lambda: job.evaluate("os.getpid()"), name="sys_getpid")
    other.evaluate("os.getpid()")
    since_ns = job.evaluate("os.sched_setaffinity(0, [0]) or time.time_ns()")
    job.evaluate("os.getpid()")
    daemon.stop()
    calls = select(events(daemon.output), name="sys_getpid")
    assert {(call["tid"], call["args"]["cpu"]) for call in calls} == {(job.pid, 1)}
    assert all(call["start_ns"] < since_ns for call in calls)


def test_what_ftrace_has_no_room_for_is_counted(rig, stalling):
    job = stalling()
    daemon = rig.trace(job)
    daemon.switch("enable", "ftrace", "events=sys_enter_getpid", "buffer_size_kb=4", "duration=0")
    first = daemon.repeat_until_seen(lambda: job.evaluate("os.getpid()"), name="sys_getpid")
    with daemon.frozen():
        since_ns, _ = job.evaluate("time.time_ns(), hand_over(20_000)")
    daemon.stop()
    recorded = events(daemon.output)
    kept = [call for call in select(recorded, name="sys_getpid") if call["start_ns"] > since_ns]
    lost = sum(loss["args"]["count"] for loss in select(recorded, kind="loss", name="ftrace"))
    assert first and lost > 0 and len(kept) + lost >= 20_000


def test_a_killed_daemon_leaves_no_instance(rig, puppet):
    daemon = rig.trace(puppet, "--enable=ftrace", "--set=events=sched_process_exec")
    assert instances_of(daemon)
    os.killpg(daemon.process.pid, signal.SIGKILL)
    wait_for(lambda: not instances_of(daemon), "the instance to go")


def test_classic_uprobes_make_no_tracefs_events(rig, puppet):
    """Most kernels crash if an event with several probes is removed while it is in use."""
    daemon = rig.trace(puppet, "--classic-uprobes")
    daemon.repeat_until_seen(lambda: puppet.ask("train 3"), role="step")
    assert "systrace" not in tracefs("cat uprobe_events")
    daemon.stop(signal.SIGKILL)


def test_an_instance_whose_cleaner_is_killed_too_stops_and_goes_at_the_next_start(rig, puppet):
    flags = ["--enable=ftrace", "--set=events=sched_process_exec"]
    living, crashed = rig.trace(puppet, *flags), rig.trace(puppet, *flags)
    (instance,) = instances_of(crashed)
    wait_for(lambda: tracefs(f"cat instances/{instance}/tracing_on") == "1\n", "tracing")
    cleaner = output_of("pgrep", "--parent", crashed.process.pid, "--full", "tracefs-cleaner")
    os.kill(int(cleaner), signal.SIGKILL)
    crashed.stop(signal.SIGKILL)
    assert tracefs(f"cat instances/{instance}/tracing_on") == "0\n"
    rig.trace(puppet).stop()
    assert instances_of(living) and not instances_of(crashed)
    living.stop()
    assert not instances_of(living)


def test_counters_go_to_the_steps_of_their_window(rig, stalling):
    job = stalling()
    daemon = rig.trace(job)
    job.evaluate("train(off_cpu, spin, 0.01)")
    answer = daemon.switch("enable", "counters", "duration=0")
    wait_for(lambda: job.evaluate("0") or select(events(daemon.output), name="cpu_ns"), "a count")
    touch = "lambda: spin(0.1) or mmap.mmap(-1, 4096 * 300).write(bytes(4096 * 300))"
    job.evaluate(f"train(off_cpu, {touch}, steps=8), time.sleep(0.1)")
    daemon.stop()

    steps = [step["args"] for step in select(events(daemon.output), role="step")]
    assert "cpu_ns" not in steps[0]
    for name, each in [("cpu_ns", 0.1e9), ("page_faults", 300)]:
        assert sum(step.get(name, 0) for step in steps[-8:]) > 0.8 * 8 * each
    (rank,) = report(daemon.output)["ranks"]
    assert ("cycles" in rank["totals"]) != ("no PMU" in answer)
    assert any("no PMU" in line for line in report(daemon.output)["unseen"]) == ("no PMU" in answer)
