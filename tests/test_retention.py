"""The service's disk: its limits, and what happens when it fills or stalls."""

import contextlib
import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
from harness import TESTS, events, output_of, report, select, wait_for

ONLY_STAGES = "--disable=sched,stacks,memory,paging"


def lost_events(service):
    return json.loads(service.switch("top", "--json"))["lost_events"]


def test_all_recordings_share_the_cap_and_steps_outlast_events(rig, node, launch):
    def size():
        with contextlib.suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in service.output.rglob("*.seg"))

    jobs = [launch(port=1), launch(port=2)]
    service = rig.discover(node, "--max-disk=512KiB", ONLY_STAGES)
    for job in jobs:
        job.ask("range oldest")
        job.ask("train 6")

    def are_all_pruned():
        for job in jobs:
            job.ask("ranges 3000")
        return all((folder / "pruned").exists() for folder in service.recordings())

    wait_for(are_all_pruned, "deletions")
    service.wait_until_traced(*jobs)
    wait_for(lambda: 0 < (size() or 0) <= 512 << 10, "the recordings to fit")
    service.stop()
    found = report(service.output)
    assert [rank["steps"] for rank in found["ranks"]] == [5, 5]
    assert any("--max-disk" in sentence for sentence in found["unseen"])
    assert not select(events(service.output), name="oldest")


def test_old_recordings_go_and_nothing_else_does(rig, node):
    output, sample = rig.folder / "out", TESTS / "recordings/v1"
    old, shared, linked = (output / f"2020010{day}T000000Z-n1" for day in (1, 2, 3))
    elsewhere = shutil.copytree(sample, rig.folder / "elsewhere")
    for folder in (old, shared, output / "my-copy"):
        shutil.copytree(sample, folder)
    linked.symlink_to(elsewhere)
    (shared / "pid-1").symlink_to(next(elsewhere.glob("pid-*")))
    (shared / "notes.txt").write_text("mine")
    (shared / "ledger-000099.seg").write_text("a namesake")
    listing = lambda folder: sorted(path.relative_to(folder) for path in folder.rglob("*"))  # noqa: E731

    service = rig.discover(node, "--max-age=1s", output=output)
    wait_for(lambda: not old.exists() and len(list(shared.iterdir())) == 3, "deletions")
    assert {path.name for path in shared.iterdir()} == {"pid-1", "notes.txt", "ledger-000099.seg"}
    assert listing(elsewhere) == listing(output / "my-copy") == listing(sample)
    assert linked.is_symlink()
    wait_for(lambda: f"of {old.name}: older than max-age (1s)" in service.messages(), "the log")


def test_a_full_disk_costs_counted_loss_and_recording_resumes(rig, node, launch, small_disk):
    job = launch()
    service = rig.discover(node, ONLY_STAGES, output=small_disk / "out")
    with contextlib.suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(2 << 20))
    late = launch(port=2)
    produced = []
    wait_for(lambda: produced.append(job.ask("ranges 3000")) or lost_events(service), "a loss")
    wait_for(lambda: "It is tried again" in service.messages(), "the other job's failure")
    (small_disk / "filler").unlink()
    service.wait_until_traced(job, late)
    service.stop()
    recorded = events(service.recordings()[0])
    lost = sum(loss["args"]["count"] for loss in select(recorded, kind="loss"))
    assert lost and len(select(recorded, name="counted")) + lost >= 3000 * len(produced)


@pytest.fixture
def disk_that_can_stall(tmp_path):
    image, folder = tmp_path / "image", tmp_path / "mounted"
    output_of("mkfs.ext4", "-q", image, "32M")
    output_of("mount", "--mkdir", "-o", "loop", image, folder)
    yield folder
    output_of("umount", "--lazy", folder)


def test_a_stalled_disk_holds_up_neither_the_job_nor_the_service(
    rig, node, launch, disk_that_can_stall
):
    job = launch()
    service = rig.discover(
        node, ONLY_STAGES, "--ring-size=64KiB", output=disk_that_can_stall / "out"
    )
    output_of("fsfreeze", "--freeze", disk_that_can_stall)
    try:
        for _ in range(20):
            job.ask("ranges 5000")
            assert service.control("top", "--json").returncode == 0
    finally:
        output_of("fsfreeze", "--unfreeze", disk_that_can_stall)
    wait_for(lambda: lost_events(service), "the loss to be counted")
    service.wait_until_traced(job)
    service.stop()
    recorded = events(service.output)
    lost = sum(loss["args"]["count"] for loss in select(recorded, kind="loss"))
    assert lost and len(select(recorded, name="counted")) + lost >= 100_000


def test_a_process_that_is_stuck_on_its_memory_hides_no_other_job(
    rig, node, launch, disk_that_can_stall
):
    config, script = rig.folder / "config.toml", TESTS / "workloads/locked_memory.py"
    config.write_text('exclude-command = ["nothing"]')
    stuck = rig.start(sys.executable, script, disk_that_can_stall / "file", preexec_fn=node.enter)
    stuck.stdout.readline()
    output_of("fsfreeze", "--freeze", disk_that_can_stall)
    try:
        print(file=stuck.stdin, flush=True)
        wait_for(lambda: "State:\tD" in Path(f"/proc/{stuck.pid}/status").read_text(), "the lock")
        service = rig.discover(node, "--config", config)
        assert f"pid {stuck.pid} is stuck" in service.messages()
        service.wait_until_traced(launch())
        service.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "reloaded" in service.messages(), "the reload")
        service.wait_until_traced(launch(port=2))
        assert service.messages().count(f"pid {stuck.pid} is stuck") == 1
        service.stop()
    finally:
        output_of("fsfreeze", "--unfreeze", disk_that_can_stall)
