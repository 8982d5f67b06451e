"""Hangs of real jobs, from the daemon, from `systrace dump` and from a Flight Recorder's dumps."""

import ctypes
import json
import os
import pickle
import re
import signal
import socket

import pytest
from faults import line_to_blame
from harness import SYSTRACE, output_of, report, run, wait_for
from marks import slow
from perfetto_ui import browser_page

PTRACE_ATTACH = 16


def dump(job, **options):
    return json.loads(output_of(SYSTRACE, "dump", "--pid", job.pid, "--json", **options))


def stuck(rig, trouble, *arguments):
    job = rig.python("troubles.py", trouble, *arguments, cwd=rig.folder)
    job.answer()
    job.tell()
    return job


def dumped(job, kind):
    """The job may take a moment to get where it is stuck."""

    def attempt():
        return [it for it in dump(job)["findings"] if it["kind"] == kind]

    return wait_for(attempt, f"a hang of the kind {kind}", 30)[0]


@pytest.mark.parametrize(
    "kind",
    [
        "missing_collective",
        "size_mismatch",
        slow("extra_collective"),
        slow("type_mismatch"),
        slow("wrong_group"),
        slow("wrong_order"),
        slow("skipped_backward"),
        slow("out_of_data"),
    ],
)
def test_the_rank_that_departs_is_named_with_the_line_where_it_did(rig, kind):
    job = rig.torchrun("mishaps.py", kind)
    job.answer()
    daemon = rig.trace(job)
    job.tell()
    wait_for(lambda: "HUNG" in daemon.messages() or job.poll() is not None, "the job to stop")
    daemon.stop()
    finding = report(daemon.output)["findings"][0]
    assert (finding["kind"], finding["ranks"]) == (kind, [1]), finding
    assert finding["stack"][0]["line"] == line_to_blame(kind, "mishaps.py")
    assert finding["evidence"][0].startswith("the ranks first differ at collective")


@pytest.mark.parametrize("kind", ["missing_collective", slow("wrong_order"), slow("wrong_group")])
def test_a_mismatch_is_found_also_in_a_step_whose_collectives_were_not_recorded(rig, kind):
    job = rig.torchrun("mishaps.py", kind, 250)
    job.answer()
    daemon = rig.trace(job, "--budget=0.1%")
    job.tell()
    wait_for(lambda: "HUNG" in daemon.messages() or job.poll() is not None, "the job to stop")
    daemon.stop()
    found = report(daemon.output)
    assert any(re.match("`collectives` was .*off from.* s in every", it) for it in found["unseen"])
    finding = found["findings"][0]
    assert finding["kind"] in (kind, "mismatch") and finding["ranks"] == [1], finding


def test_a_job_that_was_hung_before_the_attach_is_dumped_and_nothing_is_left(rig, tmp_path):
    job, scratch = rig.torchrun("mishaps.py", "sleeps"), tmp_path / "scratch"
    job.answer()
    assert job.ask() == "onset"
    scratch.mkdir()
    finding = dumped(job, "stuck")
    assert (finding["ranks"], finding["waiting_ranks"]) == ([1], [0])
    assert finding["stack"][0]["line"] == line_to_blame("sleeps", "mishaps.py")
    # Only the Flight Recorder in rank 0's memory can tell that.
    assert any("pending collective was called" in it for it in finding["evidence"])
    place = {"cwd": scratch, "env": os.environ | {"TMPDIR": str(scratch)}}
    text = output_of(SYSTRACE, "dump", "--pid", job.pid, **place)
    assert "CULPRIT  rank 1" in text and "rank 0: main thread" in text
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_the_page_has_a_hangs_ranks_side_by_side(rig):
    job, file = rig.torchrun("mishaps.py", "sleeps"), rig.folder / "page.html"
    job.answer()
    daemon = rig.trace(job)
    job.tell()
    wait_for(lambda: "HUNG" in daemon.messages(), "the hang to be logged")
    daemon.stop()
    output_of(SYSTRACE, "report", daemon.output, "--html", file)
    with browser_page() as page:
        page.goto(file.as_uri())
        sides = page.locator(".sides > div").all_inner_texts()
        assert sorted(it[:6] for it in sides) == ["rank 0", "rank 1"]
        assert "stalled" in page.inner_text(".goodput")


@pytest.mark.slow
def test_a_long_evaluation_on_one_rank_is_no_hang(rig):
    job = rig.torchrun("mishaps.py", "evaluates")
    job.answer()
    daemon = rig.trace(job)
    assert job.ask() == "onset"
    assert dump(job)["status"] != "hung"
    assert job.answer() == "evaluated"
    daemon.stop()
    assert "HUNG" not in daemon.messages()


@pytest.mark.parametrize(
    ("trouble", "kind", "words", "blamed"),
    [
        ("pipe", "pipe", f"standard output, a pipe that .* \\(pid {os.getpid()}\\)", "pipe"),
        ("fifo", "blocked_io", "fifo, under the mount /", "fifo"),
        ("polls", "polling", "polling for .*never.done", "polls"),
        ("debugger", "debugger", "in a Python debugger", None),
        ("held_lock", "lock", "may be thread .* at hold", "held_lock"),
        ("forked_lock", "forked_lock", "its worker .* held when it was forked", "forked_lock"),
        ("stuck_worker", "worker", "for its worker", "sleeps"),
        ("stuck_thread", "worker", "for its thread", "sleeps"),
    ],
    ids=lambda it: it.partition(" ")[0] if it else "",
)
def test_what_a_rank_is_stuck_in(rig, trouble, kind, words, blamed):
    finding = dumped(stuck(rig, trouble), kind)
    assert re.search(words, " ".join([finding["summary"], *finding["evidence"]]))
    if blamed:
        assert finding["stack"][0]["line"] == line_to_blame(blamed, "troubles.py")


def test_a_socket_has_its_peer(rig):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert f"127.0.0.1:{port}" in dumped(stuck(rig, "peer", port), "socket")["summary"]


def test_a_debugger_from_outside_is_named(rig):
    job = stuck(rig, "sleeps")
    assert ctypes.CDLL(None).ptrace(PTRACE_ATTACH, job.pid, None, None) == 0
    try:
        assert f"(pid {os.getpid()})" in dumped(job, "debugger")["summary"]
    finally:
        job.kill()


@pytest.mark.slow
def test_a_stop_signal_has_its_sender(rig):
    job = rig.torchrun("mishaps.py", "nothing")
    job.answer()
    daemon = rig.trace(job)
    assert job.ask() == "onset"
    ranks = wait_for(lambda: report(daemon.output)["ranks"][1:], "rank 1")
    os.kill(ranks[0]["pid"], signal.SIGSTOP)
    wait_for(lambda: "HUNG" in daemon.messages(), "the hang to be logged")
    daemon.stop()
    os.kill(ranks[0]["pid"], signal.SIGCONT)
    finding = report(daemon.output)["findings"][0]
    assert (finding["kind"], finding["ranks"]) == ("suspended", [1])
    assert "SIGSTOP) from" in finding["summary"] and f"(pid {os.getpid()})" in finding["summary"]


@pytest.mark.parametrize("work", ["writes", "multiplies"])
def test_a_job_at_work_is_not_called_stuck(rig, work):
    job = stuck(rig, work)
    job.answer()
    text = output_of(SYSTRACE, "dump", "--pid", job.pid)
    assert "NOT SEEN TO BE STUCK" in text and f"{work} (" in text


def test_dump_passes_on_why_it_cannot_attach():
    result = run(SYSTRACE, "dump", "--pid", 1 << 23)
    assert result.returncode == 2 and str(1 << 23) in result.stderr


WRITES_DUMPS = """
import os, sys, time, torch, torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json
dist.init_process_group("gloo")
rank = dist.get_rank()
dist.all_reduce(torch.ones(4))
if rank != 1:
    dist.all_reduce(torch.ones(4), async_op=True)
time.sleep(1)
names = [f"pickle/trace_{rank}", f"json/trace_{rank}.json"]
for name, dump in zip(names, [_dump_fr_trace, _dump_fr_trace_json]):
    with open(os.path.join(sys.argv[1], name), "wb") as file:
        file.write(dump())
os.write(1, b"written\\n")
time.sleep(600)
"""


def test_pytorchs_own_dumps_are_imported_and_a_damaged_one_is_refused_by_name(rig, tmp_path):
    (tmp_path / "job.py").write_text(WRITES_DUMPS)
    for form in ("pickle", "json"):
        (tmp_path / form).mkdir()
        (tmp_path / form / "vocabulary_2.pkl").write_bytes(pickle.dumps({"a": 1}))
    job = rig.torchrun(tmp_path / "job.py", tmp_path, flags=["--nproc-per-node=3"])
    assert [job.answer() for _ in range(3)] == ["written"] * 3
    for form in ("pickle", "json"):
        output_of(SYSTRACE, "import", tmp_path / form, "-o", tmp_path / f"{form}-out")
        (finding,) = report(tmp_path / f"{form}-out")["findings"]
        assert (finding["ranks"], finding["waiting_ranks"]) == ([1], [0, 2])

        damaged = sorted((tmp_path / form).iterdir())[2]
        for content in (damaged.read_bytes()[:-9], b"", b"\0" * 99):
            damaged.write_bytes(content)
            result = run(SYSTRACE, "import", tmp_path / form, "-o", tmp_path / "refused")
            assert result.returncode == 2 and str(damaged) in result.stderr
            assert not (tmp_path / "refused").exists()
