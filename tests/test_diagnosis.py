"""One clear case of each cause, on real jobs. bench/accuracy.py has the subtle ones."""

import json
import os
import pty
import re
import select as readiness
import signal
import sys

import faults
import pytest
from faults import Trial
from harness import SYSTRACE, WORKLOADS, Rig, events, output_of, report, run, select, wait_for
from marks import slow
from perfetto_ui import browser_page

pytestmark = pytest.mark.alone
SLOW = ["gc-full", "gil", "lock", "data", "data-worker", "fsync", "neighbour", "compute", "moving"]
QUICK = ["data", "compute"]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("training"))
    try:
        yield faults.Training(rig, "transformer")
    finally:
        rig.close()


@pytest.fixture(scope="module")
def collecting(training):
    """The truth of a job whose rank 1 collects garbage from step 20, and its daemon."""
    return training.record(Trial("gc-full", onset=20, steps=90)), training.daemon


def assert_found(truth, status="degraded"):
    found = report(truth.recording)
    first = found["findings"][0]
    assert (found["status"], first["cause"], first["ranks"]) == (status, truth.cause, truth.ranks)
    assert all(set(finding["ranks"]) <= set(truth.ranks) for finding in found["findings"])
    if truth.line:
        assert first["stack"][0]["line"] == truth.line
    assert first["summary"] and first["advice"]
    return first


def logged(daemon):
    return [line for line in daemon.messages().splitlines() if line.startswith("finding: ")]


@pytest.mark.parametrize("fault", [it if it in QUICK else slow(it) for it in SLOW[1:]])
def test_a_slow_rank_is_named_with_its_cause_and_line(training, fault):
    rank = SLOW.index(fault) % 2
    onset = 0 if fault in ("lock", "compute") else 10
    truth = training.record(Trial(fault, rank=rank, onset=onset, steps=40))
    finding = assert_found(truth)
    assert finding["shape"] == ("moving" if fault == "moving" else "fixed")
    assert finding["waiting_ranks"] == ([] if fault == "moving" else [1 - rank])


def test_the_time_lost_is_what_the_job_measured_and_is_logged_once(collecting):
    truth, daemon = collecting
    finding = assert_found(truth)
    assert finding["lost_ms_per_step"] == pytest.approx(truth.lost_ms, rel=0.2)
    assert abs(finding["since_step"] - 20) <= 3
    (line,) = [line for line in logged(daemon) if "Python GC" in line]
    assert "rank 1" in line and f"faulty.py:{truth.line}" in line


@pytest.mark.slow
def test_a_leak_has_its_rate_its_line_and_its_deadline(training):
    leak = assert_found(training.record(Trial("leak", onset=5, steps=70)))["leak"]
    assert leak["pool"] == "host tensors"
    assert leak["bytes_per_step"] == pytest.approx(1 << 20, rel=0.3)
    assert leak["seconds_until_full"] > 0


@pytest.mark.slow
def test_checkpoints_are_no_finding(training):
    truth = training.record(Trial("checkpoint", onset=10, steps=200))
    found = report(truth.recording)
    assert select(events(truth.recording), role="io", name="fsync"), "it saved no checkpoint"
    assert {"io", "compute", "gc", "leak"} <= set(found["checked"])
    # Another process on this machine may truly have been a neighbour, but must then be named.
    for finding in found["findings"]:
        assert finding["cause"] == "cpu_contention"
        neighbour = int(re.search(r"pid (\d+)\) had the CPU", finding["evidence"][0])[1])
        assert neighbour not in [rank["pid"] for rank in found["ranks"]]
    assert found["status"] == ("degraded" if found["findings"] else "healthy")


@pytest.mark.parametrize("fault", ["host", "device"])
def test_a_straggler_on_an_asynchronous_runtime(rig, runtimes, fault):
    truth = faults.record_on_stand_ins(rig, runtimes, Trial(fault, onset=15, steps=45))
    evidence = " ".join(assert_found(truth)["evidence"])
    assert ("device timing is needed" in evidence) == (fault == "device")
    assert "collective" in evidence


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "onset"), [("sleep", 10), ("deadlock", 0)])
def test_a_hang_is_logged_with_the_rank_that_never_came(rig, fault, onset):
    training = faults.Training(rig, "convnet")
    finding = assert_found(training.record(Trial(fault, rank=0, onset=onset)), "hung")
    assert "never entered the collective" in finding["summary"]
    assert finding["waiting_ranks"] == [1]
    assert ("lock cycle" in finding["evidence"][0]) == (fault == "deadlock")
    (line,) = [line for line in logged(training.daemon) if "HUNG" in line]
    assert "rank 0" in line


@pytest.mark.slow
def test_a_killed_rank_is_named_before_those_that_follow(rig):
    training = faults.Training(rig, "convnet")
    finding = assert_found(training.record(Trial("kill", onset=10)), "failed")
    assert "signal 9" in finding["summary"]
    assert sum("FAILED" in line for line in logged(training.daemon)) == 1


@pytest.mark.slow
def test_a_cycle_of_mutexes_is_followed_through_their_owners(rig):
    job = rig.python("embrace.py", env={"RANK": "0"})
    job.answer()
    daemon = rig.trace(job)
    job.tell()
    wait_for(lambda: logged(daemon), "the hang to be logged")
    daemon.stop()
    (finding,) = report(daemon.output)["findings"]
    assert finding["evidence"][0].startswith(f"a lock cycle: thread {job.pid} ")
    assert finding["evidence"][0].count("waits for") == 2


def test_check_since_and_steps(collecting):
    folder = collecting[0].recording
    assert run(SYSTRACE, "report", folder).returncode == 0
    failed = run(SYSTRACE, "report", folder, "--check")
    assert failed.returncode == 1 and "CULPRIT  rank 1" in failed.stdout
    too_few = run(SYSTRACE, "report", folder, "--check", "--steps=:5")
    assert too_few.returncode == 1 and "NO VERDICT" in too_few.stdout
    assert run(SYSTRACE, "report", folder, "--check", "--steps=:10").returncode == 0

    def steps(*flags):
        return report(folder, *flags)["ranks"][0]["steps"]

    assert steps("--steps=10:20") == 10
    assert 0 < steps("--since=2s") < steps("--since=2020-01-01 00:00:00") == steps()
    for flags, remedy in [
        (["--since=2999-01-01T00:00:00Z"], "Give an earlier time"),
        (["--since=yesterday"], "write a length like 10m"),
        (["--steps=900:"], "there is no whole step in 900:"),
        (["--html", folder / "missing/page.html"], "Give --html a writable place"),
    ]:
        result = run(SYSTRACE, "report", folder, *flags)
        assert result.returncode == 2 and remedy in result.stderr


def test_two_ranges_of_steps_are_compared(collecting):
    command = [SYSTRACE, "report", collecting[0].recording, "--compare", "0:15", "25:85"]
    found = json.loads(output_of(*command, "--json"))
    rank = found["ranks"][1]
    assert (rank["baseline"]["steps"], rank["steps"]) == (15, 60)
    assert found["findings"][0]["cause"] == "gc"
    change = rank["ledger_ms"]["gc"] - rank["baseline"]["ledger_ms"]["gc"]
    assert f"{change:+.1f}" in output_of(*command).partition("The change")[2]


def test_top_marks_the_culprit_and_gives_the_terminal_back(training):
    training.control(Trial(None))
    daemon = training.rig.trace(training.job)
    training.begin(Trial("lock", rank=0, onset=0, steps=30))
    training.job.answer()

    def standings():
        jobs = json.loads(daemon.switch("top", "--json"))["jobs"]
        return [rank["standing"] for job in jobs for rank in job["ranks"]]

    wait_for(lambda: standings() == ["culprit", "waiting"], "the culprit to be marked")
    assert "CULPRIT     0" in daemon.switch("top")
    ours, theirs = pty.openpty()
    top = training.rig.start(
        SYSTRACE, "top", "--socket", daemon.output, stdin=theirs, stdout=theirs
    )
    screen = bytearray()

    def shows(text):
        while readiness.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    wait_for(lambda: shows(b"q quits"), "top to draw")
    os.write(ours, b"q")
    assert top.wait(60) == 0 and shows(b"peer_wait") and shows(b"\x1b[?1049l")
    top.stdin = open(ours)  # noqa: SIM115  The rig closes it.
    os.close(theirs)
    daemon.stop()


@pytest.mark.slow
def test_the_page_works_offline_in_chromium(collecting, tmp_path):
    truth, page_file = collecting[0], tmp_path / "report.html"
    output_of(SYSTRACE, "report", truth.recording, "--html", page_file)
    with browser_page() as page:
        trouble = []
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda it: it.url == page_file.as_uri() or trouble.append(it.url))
        page.goto(page_file.as_uri())
        assert page.inner_text("h1").startswith("SLOW since step")
        assert f"faulty.py:{truth.line}" in page.inner_text(".finding summary")
        assert page.locator(".heat .culprit").all_inner_texts() == ["rank 1"]
        hottest = page.locator(".cells .s8").evaluate_all("cells => cells.map(it => it.title)")
        assert hottest and all(it.startswith("rank 1") and "gc" in it for it in hottest)
        widths = [bar.bounding_box()["width"] for bar in page.locator(".bar .gc").all()]
        assert widths[1] > 10 * widths[0]
        assert page.locator(".memory path").count() >= 2

        box = (
            page.frame_locator("iframe")
            .first.locator("g", has_text="gc_full")
            .locator("rect")
            .first
        )
        # Not by position: Chromium learns only later where a frame is that it has scrolled to.
        box.dispatch_event("click")
        wait_for(lambda: float(box.get_attribute("width").rstrip("%")) == 100, "the zoom")
        assert trouble == []


@pytest.mark.slow
def test_text_from_the_job_stays_text(rig, tmp_path):
    name = "<img src=x onerror=alert(1)>\"'&\x1b[2J.py"
    script = tmp_path / name
    script.write_text((WORKLOADS / "embrace.py").read_text())
    job = rig.start(sys.executable, script, env={"RANK": "0"})
    job.answer()
    daemon = rig.trace(job)
    job.tell()
    wait_for(lambda: logged(daemon), "the hang to be logged")
    texts = [daemon.switch("top"), daemon.messages()]
    daemon.stop(signal.SIGTERM)
    texts.append(output_of(SYSTRACE, "report", daemon.output, "--html", tmp_path / "page.html"))
    assert all("onerror" in text and "\x1b" not in text for text in texts)
    with browser_page() as page:
        page.goto((tmp_path / "page.html").as_uri())
        assert "<img src=x" in page.inner_text(".finding")
        assert len(page.frames) == 2
        assert all(frame.locator("img").count() == 0 for frame in page.frames)
