"""Allocations, on Debian's real HIP runtime and on the stand-in."""

import shutil

import pytest
from harness import events, line_with, report, select

CALL_LINE = line_with("puppet.cpp", "that tests look for")


def assert_called_from_grow_pool(event):
    caller = event["stack"][0]
    assert caller["function"].startswith("grow_pool")
    assert (caller["lang"], caller["line"]) == ("native", CALL_LINE)
    assert caller["file"].endswith("puppet.cpp") and caller["module"].endswith("/puppet")


@pytest.mark.slow
def test_hip_malloc_in_the_real_runtime_loaded_after_the_attach(rig, puppet):
    daemon = rig.trace(puppet)
    assert puppet.ask("load libamdhip64.so.5") == ""
    daemon.repeat_until_seen(lambda: puppet.ask("allocate 1"), name="hipMalloc")
    # No device has this much, so it fails on every machine.
    status, _ = puppet.ask(f"allocate {1 << 50}").split()
    assert puppet.finish() == 0
    daemon.wait()

    (failure,) = select(events(daemon.output), name="hipMalloc", size=1 << 50)
    assert (failure["kind"], failure["args"]["status"]) == ("instant", int(status))
    assert_called_from_grow_pool(failure)
    assert any("neither recorded nor counted" in line for line in report(daemon.output)["unseen"])


def test_callers_are_named_after_their_files_and_their_process_are_gone(rig, puppet_program):
    folder = shutil.copytree(puppet_program.parent, rig.folder / "doomed")
    job = rig.start(folder / "puppet")
    job.ask(f"load {folder}/libamdhip64.so")
    shutil.rmtree(folder)
    daemon = rig.trace(job)
    with daemon.frozen():
        _, address = map(int, job.ask("allocate 4096").split())
        assert job.finish() == 0
    daemon.wait()

    recorded = events(daemon.output)
    (allocation,) = select(recorded, kind="alloc", address=address, size=4096, space="device")
    (release,) = select(recorded, kind="free", address=address)
    assert allocation["start_ns"] < release["start_ns"]
    assert_called_from_grow_pool(allocation)
