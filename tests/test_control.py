"""Switching collectors while the daemon runs: by request, by the clock and by the guard."""

import json
import os
import signal
import socket
import stat
from pathlib import Path

import pytest
from harness import DAEMON, SYSTRACE, events, memory_report, report, run, select, wait_for
from marks import both_kinds_of_uprobes

NOBODY = 65534


def changes(recorded):
    marks = [mark for mark in select(recorded, kind="instant") if "by" in mark["args"]]
    return [(mark["name"].removeprefix("systrace: "), mark["args"]["by"]) for mark in marks]


def exchange(daemon, request):
    with socket.socket(socket.AF_UNIX) as client:
        folder = os.open(daemon.output, os.O_PATH)
        client.connect(f"/proc/self/fd/{folder}/control.sock")
        os.close(folder)
        client.sendall(request)
        client.shutdown(socket.SHUT_WR)
        return json.loads(client.makefile().readline())


def test_a_window_opens_states_its_cost_and_closes_on_time(rig, accelerated):
    job = accelerated("cuda")
    daemon = rig.trace(job)
    job.evaluate("vendor.copy(1, 1)")
    assert "cost: each call" in daemon.switch("enable", "api", "duration=2")
    job.evaluate("vendor.copy(2, 1)")
    wait_for(lambda: daemon.collector("api")["state"] == "off", "the window to close")
    job.evaluate("vendor.copy(3, 1), vendor.copy(4, 1, blocking=True)")
    api = daemon.collector("api")
    assert api["events"] >= 2 and api["lost"] == 0 and api["note"].startswith("it cost")
    assert "gil-handover" in daemon.switch("status")
    daemon.stop()

    recorded = events(daemon.output)
    assert [span["args"]["bytes"] for span in select(recorded, role="api")] == [2]
    assert [span["args"]["bytes"] for span in select(recorded, role="device_wait")] == [4]
    assert changes(recorded) == [("api on", "user"), ("api off", "timer")]
    assert any(line.startswith("`api` was on from") for line in report(daemon.output)["unseen"])
    assert not (daemon.output / "control.sock").exists()


@pytest.mark.parametrize(
    ("collector", "action", "fields"),
    [
        ("stages", "end_step()", {"role": "optimizer"}),
        ("sched", "time.sleep(0.01)", {"role": "off_cpu"}),
        ("stacks", "spin(0.1)", {"kind": "sample"}),
        ("gc", "__import__('gc').collect()", {"role": "gc"}),
        ("gil", "gil()", {"role": "gil_wait"}),
        ("locks", "python_lock()", {"role": "lock_wait"}),
        ("io", "make_file('new', 1)", {"role": "io"}),
    ],
)
def test_a_default_collector_records_only_while_it_is_on(rig, stalling, collector, action, fields):
    job = stalling()
    daemon = rig.trace(job, "--disable", collector)
    job.evaluate(action)
    times = [job.evaluate("time.time_ns()")]
    daemon.switch("enable", collector)
    daemon.repeat_until_seen(lambda: job.evaluate(action), **fields)
    daemon.switch("disable", collector)
    # It answers once the tracker has caught up.
    daemon.switch("enable", "paging" if collector != "sched" else "memory")
    times.append(job.evaluate("time.time_ns()"))
    job.evaluate(action)
    daemon.stop()

    recorded = select(events(daemon.output), **fields)
    assert all(times[0] < event["start_ns"] < times[1] + 30e6 for event in recorded)
    assert not [event for event in recorded if event["args"].get("end") == "open"]
    assert not [line for line in report(daemon.output)["unseen"] if "was turned off" in line]


def test_a_default_collector_outlasts_the_time_that_it_is_asked_for(rig, puppet):
    daemon = rig.trace(puppet)
    assert "whatever the budget, for 100ms" in daemon.switch("enable", "sched", "duration=0.1")
    wait_for(lambda: daemon.collector("sched")["seconds_left"] is None, "its time to pass")
    assert daemon.collector("sched")["state"] == "on"


def test_letter_case_matters_only_between_a_plugin_and_a_collector(rig, puppet):
    daemon = rig.trace(puppet, "--disable=GC")
    assert daemon.collector("gc")["state"] == "off"
    assert "`api` is on for 10m" in daemon.switch("enable", "API", "Duration=10MIN")
    for name, collector in [("Memory", "paging"), ("MEMORY", "memory"), ("cpu", "sched")]:
        assert f"`{collector}` is off" in daemon.switch("disable", name)


def test_a_leak_is_found_in_a_window_that_closed_long_before_the_end(rig, accelerated):
    job = accelerated("cuda")
    daemon = rig.trace(job, "--ring-size=64MiB")
    job.evaluate("vendor.use(2), train(6)")
    daemon.switch("enable", "tensors", "duration=0")
    job.evaluate("train(10)")
    daemon.switch("disable", "tensors")
    job.evaluate("train(30)")
    daemon.stop()
    (process,) = memory_report(daemon.output)["processes"]
    assert ("leak", 10_000) in [(each["verdict"], each["bytes"]) for each in process["growing"]]


def breakpoints(job):
    """The job's code, where that is not as in its files."""
    count = 0
    with open(f"/proc/{job.pid}/mem", "rb", buffering=0) as memory:
        for fields in map(str.split, Path(f"/proc/{job.pid}/maps").read_text().splitlines()):
            if fields[1] == "r-xp" and fields[-1].startswith("/"):
                start, end = (int(number, 16) for number in fields[0].split("-"))
                code = Path(fields[-1]).read_bytes()[int(fields[2], 16) :][: end - start]
                count += os.pread(memory.fileno(), len(code), start).count(0xCC) - code.count(0xCC)
    return count


@both_kinds_of_uprobes
def test_twenty_cycles_leak_nothing_and_record_each_call_once(rig, accelerated, flags):
    job = accelerated("cuda")
    daemon = rig.trace(job, *flags)
    windows = {"api": [], "io-calls": [], "counters": [], "ftrace": ["events=sched_process_exec"]}

    def cycle(size):
        for name, settings in windows.items():
            daemon.switch("enable", name, "duration=0", *settings)
        job.evaluate(f"vendor.copy({size}, 1)")
        for name in windows:
            daemon.switch("disable", name)

    def holdings():
        wait_for(lambda: "detaching" not in daemon.switch("status"), "the probes to go")
        links = [each.resolve().name for each in Path(f"/proc/{daemon.process.pid}/fd").iterdir()]
        return sum(link.startswith(("anon_inode", "trace")) for link in links), breakpoints(job)

    cycle(0)
    before = holdings()
    for size in range(1, 21):
        cycle(size)
    assert holdings() == before
    daemon.stop()
    copies = select(events(daemon.output), role="api")
    assert [span["args"]["bytes"] for span in copies] == list(range(21))
    assert breakpoints(job) == 0


@pytest.mark.slow
def test_a_storm_trips_the_guard_and_the_recording_says_so(rig, stalling):
    job = stalling()
    daemon = rig.trace(job, "--enable=gc", "--ring-size=256MiB")

    def is_shed():
        job.evaluate("storm(0.5)")
        return daemon.collector("sched")["state"] == "shed"

    wait_for(is_shed, "the guard")
    assert "the budget is 1%" in daemon.collector("sched")["note"]
    since_ns = job.evaluate("time.time_ns()")
    job.evaluate("storm(0.5)")
    until_ns = job.evaluate("time.time_ns()")
    wait_for(lambda: daemon.collector("sched")["state"] == "on", "the guard to try again")
    daemon.stop()

    (rank,) = (result := report(daemon.output))["ranks"]
    assert any("`sched` was off" in line and "raise --budget" in line for line in result["unseen"])
    assert not any("`gc` was" in line for line in result["unseen"])
    recorded = events(daemon.output, f"--steps={rank['steps'] - 1}:")
    assert [step for step in select(recorded, role="step") if step["end_ns"] > since_ns]
    assert not [s for s in select(recorded, role="off_cpu") if since_ns < s["start_ns"] < until_ns]
    assert ("sched on", "guard") in changes(recorded)


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (b"enable api\n", "that is no request"),
        (b"\xff\x00\n", "that is no request"),
        (b"", "that is no request"),
        (b'{"command": "status", "more": 1}\n', "unknown field"),
        (b"[" * 10_000 + b"\n", "that is no request"),
        (b" " * 20_000 + b"\n", "too long"),
        (b'{"command": "enable", "collector": "x\\u001b"}\n', "there is no collector"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_malformed_request_is_refused(rig, puppet, request_, reason):
    daemon = rig.trace(puppet)
    assert reason in exchange(daemon, request_)["error"]
    saved_on_windows = b' {"command": "status"} \r\n'
    assert exchange(daemon, saved_on_windows)["status"]["pid"] == daemon.process.pid


def test_wrong_settings_are_refused_and_reach_no_shell(rig, puppet):
    daemon = rig.trace(puppet)
    for words, reason in [
        (["api", "duration=soon"], "write seconds"),
        (["api", "duration=1e18"], "write seconds"),
        (["api", "min_dur_ns=1"], "It takes duration, pid"),
        (["api", "pid=1"], "follows no process 1"),
        (["api", "duration"], "like duration=10"),
        (["ftrace", f"events=$(touch {rig.folder}/ran)"], "write names"),
        (["ftrace", "func=schedule:traceoff"], "write names"),
        (["ftrace", "events=no_such_event"], "no event no_such_event"),
        (["ftrace", "events=sched:*", "cpu_list=9000"], "no CPU 9000"),
    ]:
        result = daemon.control("enable", *words)
        assert result.returncode == 2 and reason in result.stderr
    daemon.stop()
    assert not (rig.folder / "ran").exists() and not changes(events(daemon.output))


def test_its_owner_may_look_and_only_root_may_switch(rig, puppet, public_folder):
    reader = public_folder / "systrace"
    reader.write_bytes(SYSTRACE.read_bytes())
    reader.chmod(0o755)
    # Its own network has no other daemon's socket.
    sudo = {"SUDO_UID": str(NOBODY), "SUDO_GID": str(NOBODY)}
    daemon = rig.trace(puppet, output=public_folder / "out", env=sudo, before=["unshare", "--net"])
    path = daemon.output / "control.sock"
    assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode)) == (NOBODY, 0o600)

    def ask(uid, *words):
        user = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        return run("nsenter", "--net", "--target", daemon.process.pid, *user, reader, *words)

    assert f"daemon {daemon.process.pid} " in ask(NOBODY, "status").stdout
    assert "only root" in ask(NOBODY, "enable", "api").stderr
    assert "another user's" in ask(NOBODY - 1, "status").stderr
    assert "with sudo" in ask(NOBODY - 1, "status", "--socket", path).stderr
    assert "is on for 10s" in ask(0, "enable", "api").stdout
    assert "no daemon is running" in run("unshare", "--net", SYSTRACE, "status").stderr


def test_a_dead_daemons_socket_is_taken_over_and_a_live_ones_is_not(rig, puppet):
    output = rig.folder / ("long" * 30)
    rig.trace(puppet, output=output).stop(signal.SIGKILL)
    assert "No daemon is running there" in run(SYSTRACE, "status", "--socket", output).stderr
    first, second = rig.trace(puppet, output=output), rig.trace(puppet, output=output)
    assert "another daemon listens there" in second.messages()
    second.stop()
    assert json.loads(first.switch("status", "--json"))["pid"] == first.process.pid
    (rig.folder / "file").write_text("kept")
    result = run(DAEMON, "--pid", puppet.pid, "--output", output, "--socket", rig.folder / "file")
    assert "something else is there" in result.stderr
    assert (rig.folder / "file").read_text() == "kept"
