"""Steps and stages of jobs that have no DDP."""

import json
import shutil

import pytest
from harness import SYSTRACE, assert_steps_match, events, output_of, report, select


@pytest.mark.slow
def test_a_plain_job_with_two_optimizers_and_accumulation(rig):
    job = rig.python("plain.py")
    job.answer()
    daemon = rig.trace(job)
    log = json.loads(job.ask())
    assert job.finish() == 0
    daemon.wait()

    recorded = events(daemon.output)
    steps = select(recorded, role="step")
    assert_steps_match(steps, log["edges"])
    for step in steps:
        stages = [
            (span["role"], span["estimated"])
            for span in select(recorded, step=step["step"])
            if span["role"] in ("data", "forward", "backward", "optimizer")
        ]
        micro_batch = [("data", False), ("forward", True), ("backward", False)]
        assert stages == 2 * micro_batch + 2 * [("optimizer", False)]
    assert select(recorded, role="optimizer")[0]["step"] is None

    (early,), (late,) = select(recorded, name="early"), select(recorded, name="late")
    edges = [early["start_ns"], late["start_ns"], early["end_ns"], late["end_ns"]]
    times = log["crossing"]
    assert all(times[index] <= edge <= times[index + 1] for index, edge in enumerate(edges))
    (rank,) = report(daemon.output)["ranks"]
    assert (rank["rank"], rank["pid"], rank["steps"]) == (None, job.pid, len(steps))


def test_a_process_without_steps_gets_a_ledger_per_second(rig):
    daemon = rig.trace(rig.start("sleep", "600"), "--duration=1500ms")
    daemon.wait()
    summary = report(daemon.output)
    (rank,) = summary["ranks"]
    assert (rank["steps"], rank["step_ms_mean"], rank["ledger_per"]) == (0, None, "second")
    assert round(sum(rank["ledger_ms"].values())) == 1000
    assert any("no framework" in sentence for sentence in summary["unseen"])


def test_a_collector_that_is_off_is_named_and_its_columns_are_left_out(rig, puppet):
    daemon = rig.trace(puppet, "--disable=sched")
    puppet.ask("train 4")
    daemon.stop()
    summary = report(daemon.output)
    assert set(summary["ranks"][0]["ledger_ms"]) == {"data", "unexplained"}
    assert any("`sched` was turned off" in sentence for sentence in summary["unseen"])
    assert not select(events(daemon.output), role="off_cpu")


def test_a_library_without_a_needed_function_is_named(rig, puppet):
    daemon = rig.trace(puppet)
    daemon.stop()
    reason = "libtorch_cpu.so: it has no function _ZN4c10d16ProcessGroupGloo7enqueueE*"
    assert reason in daemon.messages()
    assert any(reason in sentence for sentence in report(daemon.output)["unseen"])


def test_text_from_the_job_stays_text(rig, puppet_program):
    program = shutil.copytree(puppet_program.parent, rig.folder / "bad\udcff") / "\x1b[2J\udcff"
    (program.parent / "puppet").rename(program)
    job = rig.start(program)
    job.ask()
    daemon = rig.trace(job)
    job.ask('range "\\\x1b]0;\udcff 训练')
    job.ask("range " + "é" * 200)
    daemon.stop()
    names = [span["name"] for span in select(events(daemon.output), role="range")]
    assert names == ['"\\\x1b]0;\ufffd 训练', "é" * 127 + "…"]
    assert output_of(SYSTRACE, "report", daemon.output).startswith("\\u{1b}[2J\ufffd ")


def test_a_users_catalog_file_adds_a_probe_and_a_launcher(rig, puppet_program):
    catalog = rig.folder / "mine.toml"
    catalog.write_text("""
        [[launcher]]
        rank = "MY_RANK"

        [[group]]
        collector = "pools"
        sees = "pool growth"
        libraries = ["puppet"]

        [[group.probe]]
        action = "call"
        symbols = ["_Z9grow_pool*"]
        role = "range"
        name = "grow"
    """)
    job = rig.start(puppet_program, env={"MY_RANK": "9", "RANK": "1"})
    job.ask(f"load {puppet_program.parent}/libamdhip64.so")
    daemon = rig.trace(job, "--catalog", catalog)
    job.ask("allocate 8")
    daemon.stop()
    assert len(select(events(daemon.output), name="grow", rank=9)) == 1
