"""The pprof and flame graph exports, as other programs read them."""

import collections
import re
import xml.etree.ElementTree as ElementTree

import perfetto_ui
import pytest
from harness import SYSTRACE, output_of, run, select

SVG = "{http://www.w3.org/2000/svg}"


def export(ddp, path, *flags):
    output_of(SYSTRACE, "export", ddp.daemon.output, "--output", path, *flags)
    return path


def milliseconds(samples):
    return sum(sample["args"]["period_ns"] for sample in samples) / 1e6


def boxes(svg):
    """The milliseconds of the boxes with each name."""
    totals = collections.Counter()
    for title in ElementTree.parse(svg).iter(f"{SVG}title"):
        name, amount = re.fullmatch(r"(.*) \(([\d,]+) ms, .*%\)", title.text).groups()
        totals[name.replace("\xa0", " ")] += int(amount.replace(",", ""))
    return totals


def test_a_flame_graph_adds_up_the_samples(ddp, tmp_path):
    samples = select(ddp.events, kind="sample")
    pids = [log[0]["pid"] for log in ddp.logs]
    wall = boxes(export(ddp, tmp_path / "wall.svg"))
    for rank, pid in enumerate(pids):
        assert wall[f"rank {rank}"] == pytest.approx(
            milliseconds(select(samples, pid=pid)), rel=0.03
        )
    assert any(re.fullmatch(r"main \(.*ddp\.py:\d+\)", name) for name in wall)

    cpu = boxes(export(ddp, tmp_path / "cpu.svg", "--time=cpu", "--merge-ranks"))
    running = [sample for sample in select(samples, name="running") if sample["pid"] in pids]
    assert cpu["ranks"] == pytest.approx(milliseconds(running), rel=0.03)
    assert "rank 0" not in cpu and "(blocked)" not in cpu and "(blocked)" in wall


@pytest.mark.slow
def test_a_flame_graph_zooms_in_a_browser(ddp, tmp_path):
    with perfetto_ui.browser_page() as page:
        page.goto(export(ddp, tmp_path / "wall.svg").as_uri())
        box = page.locator("#frames g", has_text=re.compile(r"^rank\s1 ")).locator("rect")
        assert box.get_attribute("width") != "100.0%"
        box.click(force=True)
        assert float(box.get_attribute("width").rstrip("%")) == 100


@pytest.mark.slow
@pytest.mark.parametrize("time", ["wall", "cpu"])
def test_pprof_reads_the_profile(ddp, tmp_path, time):
    profile = export(ddp, tmp_path / "job.pprof", f"--time={time}", "--steps=2:20")
    pid = ddp.logs[1][0]["pid"]
    samples = [s for s in select(ddp.events, kind="sample", pid=pid) if s["step"] in range(2, 20)]
    samples = [s for s in samples if time == "wall" or s["name"] == "running"]
    by_line = collections.Counter(
        frame["line"]
        for sample in samples
        for frame in sample.get("stack", [])
        if (frame["function"], frame["lang"]) == ("main", "python") and "ddp.py" in frame["file"]
    )

    flags = [
        "-top",
        "-lines",
        "-nodefraction=0",
        "-sample_index=samples",
        "-tagfocus=process=^rank 1$",
    ]
    table = output_of("go", "tool", "pprof", *flags, profile)
    rows = re.findall(r"(\d+) +[\d.]+% +main \S+/ddp\.py:(\d+)", table)
    assert {int(line): int(count) for count, line in rows} == by_line and by_line
    assert f"Showing nodes accounting for {len(samples)}," in table


def test_profile_options_need_a_profile_and_a_profile_needs_samples(ddp, rig, puppet):
    result = run(SYSTRACE, "export", ddp.daemon.output, "--output=-", "--time=cpu")
    assert result.returncode == 2 and "Add --format pprof" in result.stderr
    daemon = rig.trace(puppet, "--disable=stacks")
    daemon.stop()
    for command in (["stacks"], ["export", "--output", rig.folder / "empty.svg"]):
        result = run(SYSTRACE, *command, daemon.output)
        assert result.returncode == 2 and "the `stacks` collector on" in result.stderr
    assert not (rig.folder / "empty.svg").exists()
