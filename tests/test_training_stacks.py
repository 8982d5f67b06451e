"""Stacks and Python spans of real PyTorch."""

import importlib.util
import os
from pathlib import Path

import pytest
from harness import (
    assert_steps_match,
    events,
    functions,
    is_in_order,
    output_of,
    python_frames,
    report,
    select,
)
from marks import slow


def start(rig, *arguments, **options):
    job = rig.python("models.py", *arguments, **options)
    job.evaluate("3")
    return job


def reaches_the_root(sample):
    stack = sample.get("stack", [])
    return stack and "stack_cut" not in sample["args"] and stack[-1]["function"] == "_start"


@pytest.mark.parametrize("model", ["mixed", slow("nested")])
def test_samples_unwind_to_the_root(rig, model):
    job = start(rig, model)
    daemon = rig.trace(job, "--sample-rate=199")
    # It was blocked from before the attach, and before the daemon had found its Python.
    daemon.blocked_sample(0, python_frames, tid=job.pid)
    first_ns = job.evaluate("1")[0][0]
    samples = []
    while len(samples) < 500:
        last_ns = job.evaluate("40")[-1][0]
        recorded = select(events(daemon.output), kind="sample", tid=job.pid, name="running")
        samples = [sample for sample in recorded if first_ns < sample["start_ns"] < last_ns]
    daemon.stop()

    whole = [sample for sample in samples if reaches_the_root(sample)]
    assert len(whole) >= 0.99 * len(samples)
    assert all(python_frames(sample["stack"])[-1][1] == "<module>" for sample in whole)
    stacks = [[name or "" for name in functions(sample["stack"])] for sample in whole]
    backward = ["THPEngine_run_backward", "Tensor.backward", "train_step", "Py_RunMain"]
    assert any(is_in_order(backward, [name.split("(")[0] for name in stack]) for stack in stacks)
    if model == "nested":
        assert max(stack.count("Sequential.forward") for stack in stacks) > 50
        assert max(map(len, stacks)) > 512


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        slow("compiled", []),
        ("eager", ["--py-step=__main__@train_step"]),
        slow("compiled-step", ["--py-step=__main__@step"]),
    ],
)
def test_steps_with_accumulation_and_two_optimizers(rig, variant, flags):
    job = start(rig, "mixed", variant)
    daemon = rig.trace(job, *flags)
    edges = job.evaluate("12")
    assert job.finish() == 0
    daemon.wait()

    recorded = events(daemon.output)
    assert_steps_match(select(recorded, role="step"), edges)
    calls = select(recorded, role="python", estimated=False)
    assert [call["args"]["call"] for call in calls] == list(range(1, 13 if flags else 1))


@pytest.mark.slow
def test_the_built_in_functions_give_the_steps_of_a_stripped_pytorch(rig):
    library = Path(importlib.util.find_spec("torch").origin).parent / "lib/libtorch_cpu.so"
    stripped = rig.folder / library.name
    output_of("strip", library, "-o", stripped)
    search = {"LD_PRELOAD": str(stripped), "LD_LIBRARY_PATH": str(library.parent)}
    search["LD_LIBRARY_PATH"] += "".join(
        f":{folder}" for folder in library.parents[2].glob("nvidia/*/lib")
    )
    job = start(rig, "mixed", env=search)
    daemon = rig.trace(job)
    edges = job.evaluate("12")
    assert job.finish() == 0
    daemon.wait()
    os.unlink(stripped)

    assert "is stripped of its local symbols" in daemon.messages()
    recorded = events(daemon.output)
    steps = select(recorded, role="step")
    assert_steps_match(steps, edges)
    for step in steps:
        spans = select(recorded, step=step["step"], estimated=False, kind="span")
        stages = [s["role"] for s in spans if s["role"] in ("data", "backward", "optimizer")]
        assert stages == 2 * ["data", "backward"] + 2 * ["optimizer"]
    assert report(daemon.output)["ranks"][0]["ledger_ms"]["data"] > 0
