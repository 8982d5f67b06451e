"""Post-mortems of real processes, and the warnings that come before."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from faults import line_to_blame
from harness import WORKLOADS, free_port, get, report, wait_for
from marks import slow


def post_mortem(rig, trouble, *flags, python=sys.executable, before=()):
    job = rig.start(*before, python, WORKLOADS / "troubles.py", trouble, env={"RANK": "0"})
    job.answer()
    daemon = rig.trace(job, *flags)
    job.tell()
    daemon.wait()
    (finding,) = report(daemon.output)["findings"]
    assert finding["stack"][0]["line"] == line_to_blame(trouble, "troubles.py"), finding
    return finding, daemon


def started(rig, mishap, *flags, **options):
    job = rig.torchrun("mishaps.py", mishap, **options)
    job.answer()
    daemon = rig.trace(job, *flags)
    assert job.ask() == "onset"
    return job, daemon


def died(rig, mishap, **options):
    _, daemon = started(rig, mishap, **options)
    daemon.wait()
    finding = report(daemon.output)["findings"][0]
    assert finding["ranks"] == [1], finding
    return finding


@pytest.mark.parametrize("trouble", ["uncaught", "printed", "handled"])
def test_an_exception_has_its_type_and_traceback_but_not_its_message(rig, python, trouble):
    finding, daemon = post_mortem(rig, trouble, python=python.program)
    assert finding["kind"] == "exception" and "raised KeyError" in finding["summary"]
    assert [frame["function"] for frame in finding["stack"][:2]] == ["look_up", trouble]
    assert "secret" not in json.dumps(finding) + daemon.messages()


def test_the_message_is_kept_if_the_user_asks(rig):
    finding, _ = post_mortem(rig, "uncaught", "--exception-messages")
    assert 'KeyError ("a secret")' in finding["summary"]


@pytest.mark.parametrize(
    ("trouble", "kind", "words"),
    [
        ("exits", "exit", "status 3"),
        ("faults", "fatal_signal", "SIGSEGV"),
        ("throws", "cxx_exception", "std::length_error"),
        ("opens", "exhausted", "ran out of file descriptors"),
    ],
)
def test_other_endings_have_their_line(rig, trouble, kind, words):
    finding, _ = post_mortem(rig, trouble)
    assert finding["kind"] == kind and words in finding["summary"]


def test_shared_memory_that_is_full_is_told_from_a_disk(rig):
    mount = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"'
    finding, _ = post_mortem(rig, "fills", before=["unshare", "--mount", "sh", "-c", mount, "sh"])
    assert "ran out of shared memory, and" in finding["summary"]


@pytest.mark.parametrize("mishap", [slow("raises"), "worker_raises"])
def test_the_first_exception_is_the_cause_and_the_other_ranks_end_a_consequence(rig, mishap):
    finding = died(rig, mishap)
    assert finding["stack"][0]["line"] == line_to_blame(mishap, "mishaps.py")
    assert ("its worker" in finding["summary"]) == (mishap == "worker_raises")
    assert finding["evidence"][-1].startswith("a consequence: rank 0")


@pytest.mark.slow
def test_a_rank_that_finishes_early_is_to_blame_for_the_others_errors(rig):
    assert died(rig, "leaves")["kind"] == "early_exit"


@pytest.mark.parametrize("is_peer_traced", [True, slow(False)])
def test_a_rank_that_loses_its_peer_in_an_unrecorded_collective_is_not_blamed(rig, is_peer_traced):
    job = rig.torchrun("mishaps.py", "leaves")
    job.answer()
    rank_0 = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[0]
    pid = job.pid if is_peer_traced else rank_0
    daemon = rig.daemon("--pid", pid, "--disable=collectives").wait_until_tracing()
    job.tell()
    daemon.wait()
    finding = report(daemon.output)["findings"][0]
    expected = ("early_exit", [1]) if is_peer_traced else ("exception", [])
    assert (finding["kind"], finding["ranks"]) == expected, finding


def died_with_collectives_turned_off(rig, how):
    job = rig.torchrun("mishaps.py", how)
    job.answer()
    daemon = rig.trace(job)
    daemon.switch("disable", "collectives")
    job.tell()
    daemon.wait()
    return report(daemon.output)["findings"][0]


@pytest.mark.parametrize("how", ["raises", "fails_in_collective", "leaves"])
@pytest.mark.slow
def test_the_rank_that_ends_first_is_named_after_collectives_were_turned_off(rig, how):
    finding = died_with_collectives_turned_off(rig, how)
    assert finding["ranks"] == [1], finding


def test_the_rank_that_gloo_aborts_for_an_unrecorded_mismatch_is_not_blamed(rig):
    finding = died_with_collectives_turned_off(rig, "type_mismatch")
    assert (finding["kind"], finding["ranks"]) == ("mismatch", []), finding
    assert "rank 0 received a larger tensor" in finding["summary"]


@pytest.mark.slow
def test_the_oom_killer_comes_with_the_cgroup_its_limit_and_the_holder(rig, cgroup):
    limited = cgroup("memory").limit_memory(2 << 30)
    finding = died(rig, "worker_grows", cgroup=limited)
    assert finding["kind"] == "out_of_memory" and limited.name in finding["summary"]
    assert "the limit is 2.0 GiB" in finding["evidence"][0]
    assert "seen: a worker of rank 1" in finding["evidence"][1]


@pytest.mark.parametrize("how", [signal.SIGHUP, slow(signal.SIGTERM)])
def test_a_signal_to_the_launcher_has_its_sender_and_blames_no_rank(rig, how):
    job, daemon = started(rig, "nothing")
    job.send_signal(how)
    daemon.wait()
    finding = report(daemon.output)["findings"][-1]
    assert (finding["kind"], finding["ranks"]) == ("job_stopped", [])
    assert how.name in finding["summary"] and f"(pid {os.getpid()})" in finding["summary"]


@pytest.mark.slow
def test_descriptors_that_run_out_are_warned_of_everywhere_and_then_end_the_job(rig):
    port = free_port()
    _, daemon = started(rig, "descriptors", f"--metrics=127.0.0.1:{port}")
    series = 'systrace_warning_seconds_left{rank="1",resource="descriptors"'
    wait_for(lambda: series in get(port, "/metrics"), "the metric")
    assert "WARNING  it will run out of file descriptors" in daemon.switch("top")
    (warning,) = wait_for(lambda: report(daemon.output)["warnings"], "the warning")
    assert (warning["ranks"], warning["limit"]) == ([1], 2048)
    assert 0 < warning["seconds_left"] < 120
    wait_for(lambda: "HUNG" in daemon.messages() or daemon.process.poll() is not None, "the end")
    assert daemon.messages().count("warning: mishaps.py it will run out") == 1


@pytest.mark.slow
def test_the_line_of_a_leak_is_found_unasked(rig):
    _, daemon = started(rig, "leaks")

    def lines():
        leaks = [it for it in report(daemon.output)["findings"] if it["cause"] == "leak"]
        return [(it["ranks"], it["stack"][0]["line"]) for it in leaks if it["stack"]]

    assert wait_for(lines, "the leak's line") == [([1], line_to_blame("leaks", "mishaps.py"))]
