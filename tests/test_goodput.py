"""Where a job's wall time goes, why one step was slow, and how two runs compare."""

import os
import signal

import mistakes
import pytest
from faults import line_to_blame
from harness import SYSTRACE, Rig, checked_json, output_of, report, run, wait_for
from perfetto_ui import browser_page

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module")
def saving(tmp_path_factory):
    """A run that saves in every 50th step, and one that does not."""
    return mistakes.record(Rig(tmp_path_factory.mktemp("saving")), "saves", steps=200)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("trainer", "rarer_evaluation"),
        ("lightning", "rarer_evaluation"),
        ("rollouts", "faster_generation"),
    ],
)
def test_goodput_is_what_the_jobs_own_clock_says(rig, name, fix):
    job = rig.python("trainers.py", name, cwd=rig.folder)
    job.answer()
    daemon = rig.trace(job)
    truth = job.evaluate("")
    daemon.stop()
    found = report(daemon.output)
    seconds, by_activity = found["goodput"]["seconds"], found["goodput"]["by_activity"]
    errors = {it: 100 * (by_activity[it] - own) / seconds for it, own in truth.items()}
    print(f"{name}: {truth} of {seconds:.1f} s, and points off: {errors}")
    # Samples place the edges of many short pauses less well.
    assert errors and all(
        abs(points) <= (4 if name == "rollouts" else 2) for points in errors.values()
    )
    assert sum(by_activity.values()) == pytest.approx(seconds)
    assert found["opportunities"][0]["fix"] == fix
    assert [it for it in found["findings"] if it["cause"] != "cpu_contention"] == []


def test_every_report_has_goodput_stages_and_lines(saving):
    found, (rank,) = saving[0].report, saving[0].report["ranks"]
    assert output_of(SYSTRACE, "report", saving[0].recording).split("\n")[1].startswith("GOODPUT")
    assert found["goodput"]["by_activity"]["checkpoint"] > 0
    assert saving[1].report["goodput"]["by_activity"]["checkpoint"] == 0
    assert sum(found["stages_ms"].values()) == pytest.approx(rank["step_ms_mean"])
    assert (
        found["stages_ms"]["backward"] > found["stages_ms"]["forward"] > found["stages_ms"]["other"]
    )
    assert all(it["stack"][0]["file"].endswith("wasteful.py") for it in found["top_lines"])
    assert rank["paused_steps"] >= 4


def test_a_slow_step_is_explained_with_its_line(saving):
    def step(number):
        return report(saving[0].recording, "--step", number)["step"]

    found = max(map(step, range(72, 78)), key=lambda it: it["ms"])
    assert found["headline"].startswith("SLOW in step") and "for checkpoint" in found["summary"]
    assert found["top_lines"][0]["stack"][0]["line"] == line_to_blame("saves", "wasteful.py")
    result = run(SYSTRACE, "report", saving[0].recording, "--step=9999")
    assert result.returncode == 2 and "no whole step" in result.stderr


@pytest.mark.slow
def test_the_page_leads_from_a_step_to_its_lines(saving, tmp_path):
    output_of(SYSTRACE, "report", saving[0].recording, "--html", tmp_path / "page.html")
    with browser_page() as page:
        trouble = []
        page.on("pageerror", trouble.append)
        page.goto((tmp_path / "page.html").as_uri())
        assert "checkpoint" in page.inner_text(".goodput")
        assert "blocking on checkpoints" in page.inner_text(".opportunities")
        assert page.locator(".chart circle").count() == 4
        assert "after_step (wasteful.py" in page.locator(".slow").first.text_content()
        page.click(".chart")
        assert page.inner_text(".panel").startswith("rank 0, step 9")
        page.click(".heat .label[data-lines]")
        assert "running" in page.inner_text(".panel") and "wasteful.py" in page.inner_text(".panel")
        assert trouble == []


def test_compare_finds_a_regression_at_its_line(rig):
    slower, faster = (it.recording for it in mistakes.record(rig, "host_work", steps=200))
    graph = rig.folder / "change.svg"
    found = checked_json("compare", faster, slower, "--check", "--flamegraph", graph, status=1)
    assert found["outcome"] == "slower"
    assert found["lines"][0]["stack"][0]["line"] == line_to_blame("host_work", "wasteful.py")
    assert "spin (wasteful.py)" in graph.read_text()
    assert output_of(SYSTRACE, "compare", slower, faster, "--check").startswith("FASTER")
    assert output_of(SYSTRACE, "compare", slower, slower, "--check").startswith("NO CHANGE")


@pytest.mark.slow
def test_goodput_goes_on_across_a_restart(rig):
    job = rig.torchrun("elastic.py", rig.folder / "stop", flags=["--max-restarts=1"])
    daemon = rig.trace(job)

    def stepping(restarts):
        ranks = report(daemon.output)["ranks"]
        return [it for it in ranks if it["restarts"] == restarts and it["steps"] > 50]

    os.kill(wait_for(lambda: stepping(0), "steps")[0]["pid"], signal.SIGKILL)
    wait_for(lambda: stepping(1), "steps after the restart")
    daemon.stop()
    found = report(daemon.output)
    goodput = found["goodput"]["by_activity"]
    first_ranks = [it for it in found["ranks"] if it["rank"] == 0]
    assert goodput["restart"] > 0 and goodput["startup"] > 0
    stepped_s = sum(it["steps"] * it["step_ms_mean"] for it in first_ranks) / 1e3
    assert goodput["training"] + goodput["stalled"] == pytest.approx(stepped_s, rel=0.2)
