"""Hosts that run ahead of their devices, and wait only by spinning in a full launch queue."""

import pytest
from faults import line_to_blame
from harness import report

pytestmark = pytest.mark.alone


def record(rig, accelerated, fault):
    """The report on two ranks, of which rank 1 has the fault from step 30."""
    jobs = [accelerated("cuda", rank) for rank in (0, 1)]
    daemon = rig.trace(jobs[0], "--pid", jobs[1].pid)
    for rank, job in enumerate(jobs):
        communicator = f"vendor.connect({jobs[0].pid}, 2, {rank})"
        job.tell(f"fill_the_queue({communicator}, 60, 30, {fault if rank else ''})")
    for job in jobs:
        job.answer()
    daemon.stop()
    found = report(daemon.output)
    # Two ranks that spin leave no CPU free, so whatever else runs is truly a neighbour.
    return found, [it for it in found["findings"] if it["cause"] != "cpu_contention"]


def test_a_pause_that_the_queue_hides_is_no_finding(rig, accelerated):
    found, findings = record(rig, accelerated, "host_s=0.01")
    assert findings == []
    for rank in found["ranks"]:
        assert rank["ledger_ms"]["device_wait"] > 2 * rank["ledger_ms"]["running"]
    assert any("waits in launches are estimated" in line for line in found["unseen"])


def test_a_host_that_outlasts_its_queue_is_named_and_not_the_one_that_spins(rig, accelerated):
    _, (finding,) = record(rig, accelerated, "host_s=0.12")
    assert (finding["cause"], finding["ranks"], finding["waiting_ranks"]) == ("compute", [1], [0])
    assert finding["stack"][0]["line"] == line_to_blame("host", "accelerated.py")


def test_a_slow_device_is_put_down_to_no_host_code(rig, accelerated):
    _, (finding,) = record(rig, accelerated, "kernel_us=5000")
    assert finding["ranks"] in ([], [1]) and finding["stack"] == []
    assert "device" in " ".join(finding["evidence"])
