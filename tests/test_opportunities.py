"""Each known mistake is found in a real job, and is gone once the advice is followed."""

import os

import mistakes
import pytest
from faults import line_to_blame
from harness import report, wait_for
from machines import Host
from marks import slow

pytestmark = pytest.mark.alone
QUICK = ["socket", "threads", "no_loader"]
WITHOUT_A_LINE = ["many_workers", "threads", "confined", "quota", "page_faults"]
WITHOUT_A_LINE += ["anomalies", "checks", "collects", "accumulates"]
WORDS = {
    "socket": "a socket to 127.0.0.1:",
    "pipe": "a pipe",
    "child": "a child process",
    "sleep": "a sleep",
    "slow_storage": "shard",
}


@pytest.mark.parametrize("mistake", [it if it in QUICK else slow(it) for it in mistakes.FIXES])
def test_following_the_advice_removes_the_mistake(rig, mistake):
    before, after = mistakes.record(rig, mistake)
    found = before.opportunity(mistake)
    assert found and WORDS.get(mistake, "") in found["summary"], before.report["opportunities"]
    assert after.opportunity(mistake) is None
    if mistake not in WITHOUT_A_LINE:
        assert found["stack"][0]["line"] == line_to_blame(mistake, "wasteful.py")
    if mistakes.FIXES[mistake] == "no_waiting":
        ledger = before.report["ranks"][0]["ledger_ms"]
        assert ledger[mistake] > 3 * ledger["unexplained"]
    if mistake in ("recompiles", "evaluates", "no_loader"):
        assert not [it for it in before.report["findings"] if it["cause"] in ("compute", "leak")]


@pytest.mark.parametrize("syncs", [False, True])
def test_work_costs_only_while_the_device_is_idle(rig, accelerated, syncs):
    job = accelerated("cuda")
    daemon = rig.trace(job)
    job.evaluate(f"work_between_steps(60, syncs={syncs})")
    assert fixes(daemon) == ({"fewer_syncs", "less_host_work"} if syncs else set())


def fixes(daemon):
    daemon.stop()
    return {it["fix"] for it in report(daemon.output)["opportunities"]}


@pytest.mark.parametrize("value", ["1", "0"])
def test_blocking_launches_are_named_while_their_variable_is_on(rig, accelerated, value):
    job = accelerated("cuda", CUDA_LAUNCH_BLOCKING=value)
    daemon = rig.trace(job)
    job.evaluate("wait_for_each_kernel(60)")
    assert ("no_launch_blocking" in fixes(daemon)) == (value == "1")


@pytest.mark.slow
@pytest.mark.parametrize("is_far", [True, False])
def test_a_rank_is_told_to_move_to_the_cpus_of_its_device(rig, runtimes, accelerated, is_far):
    host, job = Host(rig.folder / "root", "nvidia", runtimes), accelerated("cuda")
    cpus = os.sched_getaffinity(job.pid)
    host.write("sys/bus/pci/devices/0000:1b:00.0/local_cpulist", max(cpus) + is_far)
    host.use(1, job)
    daemon = rig.trace(job, host.flag, **host.options)
    wait_for(lambda: any(it["devices"] for it in report(daemon.output)["ranks"]), "its device")
    job.evaluate("launch_slowly(120)")
    assert ("local_numa_node" in fixes(daemon)) == is_far
