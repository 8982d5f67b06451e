"""A job behaves the same traced, untraced, and when the daemon is killed under it."""

import signal
import subprocess
import time

import pytest
import stand_ins
from harness import Rig, events, report, select, wait_for
from marks import both_kinds_of_uprobes


def run_rough(rig, at_start=lambda job: None, midway=lambda: None):
    job = rig.python("rough.py", stderr=subprocess.STDOUT)
    lines = []
    actions = [lambda: at_start(job), midway]
    for line in job.stdout:
        lines.append(line)
        if line == "paused\n":
            actions.pop(0)()
            job.tell()
    return lines, job.finish()


@pytest.fixture(scope="module")
def untraced(tmp_path_factory):
    lines, status = run_rough(Rig(tmp_path_factory.mktemp("untraced")))
    assert status == 7 and lines.count("caught bad gradient\n") == lines.count("caught True\n") == 3
    return lines, status


@both_kinds_of_uprobes
def test_tracing_changes_nothing(rig, untraced, flags):
    daemons = []
    assert run_rough(rig, lambda job: daemons.append(rig.trace(job, *flags))) == untraced
    daemons[0].wait()
    recorded = events(daemons[0].output)
    ends = [span["args"]["end"] for span in select(recorded, role="backward")]
    assert ends == 3 * (5 * ["returned"] + ["unwound"])
    assert [span["args"]["end"] for span in select(recorded, name="lingering")] == ["exited"]
    assert len(select(recorded, name="forking")) == 3


@pytest.mark.slow
def test_killing_the_daemon_inside_a_probed_call_changes_nothing(rig, untraced):
    daemons = []

    def kill():
        def shows_the_pause():
            return select(events(daemons[0].output), role="backward", end_ns=None, step=9)

        wait_for(shows_the_pause, "the call in flight")
        daemons[0].stop(signal.SIGKILL)

    assert run_rough(rig, lambda job: daemons.append(rig.trace(job)), kill) == untraced
    recorded = events(daemons[0].output)
    in_flight = {span["name"] for span in recorded if span["args"].get("end") == "open"}
    assert in_flight - {"off CPU", "run queue"} == {"lingering", "doomed", "backward"}
    summary = report(daemons[0].output)
    assert summary["ranks"][0]["steps"] == 9
    assert any("unfinished" in sentence for sentence in summary["unseen"])


def test_a_killed_daemon_loses_at_most_the_last_second(rig, puppet):
    daemon = rig.trace(puppet)
    ends = []
    while not ends or ends[-1] - ends[0] < 2e9:
        ends += map(int, puppet.ask("train 20").split()[1::2])
    killed_ns = time.time_ns()
    daemon.stop(signal.SIGKILL)
    due = [end for end in ends[1:] if end < killed_ns - 1e9]
    assert len(select(events(daemon.output), role="step")) >= len(due) > 0


def test_the_code_is_as_it_was_after_a_kill_and_others_are_never_touched(
    rig, puppet, puppet_program
):
    def has_breakpoints(job):
        with open(f"/proc/{job.pid}/maps") as maps, open(f"/proc/{job.pid}/mem", "rb") as memory:
            code = next(line.split() for line in maps if "r-x" in line and "libtorch_cpu" in line)
            start, end = (int(address, 16) for address in code[0].split("-"))
            memory.seek(start)
            on_disk = (puppet_program.parent / "libtorch_cpu.so").read_bytes()[int(code[2], 16) :]
            return memory.read(end - start) != on_disk[: end - start]

    bystander = rig.start(puppet_program)
    bystander.ask()
    daemon = rig.trace(puppet)
    assert has_breakpoints(puppet) and not has_breakpoints(bystander)
    daemon.stop(signal.SIGKILL)
    wait_for(lambda: not has_breakpoints(puppet), "the kernel to take the probes out")
    assert puppet.ask("throw") == "backward failed"


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_helper_detaches_classic_uprobes_only_from_a_job_that_has_ended(rig, puppet, has_ended):
    daemon = rig.trace(puppet, "--classic-uprobes", env={"SYSTRACE_LOG": "systrace=info"})
    if has_ended:
        puppet.finish()
        daemon.wait()
    else:
        daemon.stop()
    assert ("detached in the background" in daemon.messages()) == has_ended


@pytest.fixture(scope="module")
def opaque_folder(tmp_path_factory):
    return stand_ins.build(tmp_path_factory.mktemp("opaque"), stand_ins.OPAQUE)


def load_opaque(accelerated, path):
    job = accelerated("cuda", is_loaded=False)
    job.evaluate(f"(opaque := ctypes.CDLL('{path}'))")
    return job


@both_kinds_of_uprobes
@pytest.mark.parametrize("name", stand_ins.OPAQUE)
def test_exceptions_pass_through_exports_whose_targets_are_unknown(
    rig, accelerated, opaque_folder, name, flags
):
    job = load_opaque(accelerated, opaque_folder / name)
    daemon = rig.trace(job, *flags)
    assert job.evaluate("opaque.count_exceptions()") == 4
    daemon.stop()
    assert job.finish() == 0

    recorded, unseen = events(daemon.output), " ".join(report(daemon.output)["unseen"])
    if "nccl" in name:
        (call,) = select(recorded, role="collective")
        assert (call["args"]["count"], call["args"]["seq"]) == (6666, 0)
        assert "calls of ncclAllReduce have no duration or status" in unseen
    else:
        assert [event["address"] for event in select(recorded, kind="free")] == [6666]
        assert not select(recorded, kind="alloc") + select(recorded, role="device_wait")
        assert "calls of cuMemAllocHost_v2, cuMemAlloc_v2 are not seen" in unseen
        assert "waits in the CUDA driver not recorded" in unseen


def test_an_export_is_followed_once_its_target_is_set_and_when_that_moves(
    rig, accelerated, opaque_folder
):
    job = load_opaque(accelerated, opaque_folder / "libcuda.so.0")
    daemon = rig.trace(job)

    def allocate():
        job.evaluate("opaque.cuMemAlloc_v2(byref(c_void_p()), 77)")

    job.evaluate("opaque.choose_allocator(True)")
    daemon.repeat_until_seen(allocate, kind="alloc", size=77)
    job.evaluate("opaque.choose_allocator(False)")
    daemon.repeat_until_seen(allocate, kind="instant", size=77)
    daemon.stop()
    unseen = " ".join(report(daemon.output)["unseen"])
    assert "calls of cuMemAllocHost_v2 are not seen" in unseen
