"""TorchScript's frames, on this PyTorch and on the oldest that Ascend nodes have."""

import sys

import pytest
from harness import CACHE, WORKLOADS, events, functions, line_with, python_frames, select, wait_for
from marks import slow

SCRIPT = WORKLOADS / "torchscript.py"
PYTHONS = {"current": sys.executable, "2.1": CACHE / "vendors/old-torch/bin/python"}


def place(function, text):
    return [str(SCRIPT), function, line_with(SCRIPT.name, text)]


def scripted_frames(stack):
    """Those that stand just inside the interpreter."""
    end = next(at for at, name in enumerate(functions(stack)) if "StateImpl::run" in (name or ""))
    start = max(at for at in range(end) if stack[at]["lang"] == "native")
    return python_frames(stack[start:end])


@pytest.fixture(params=["current", slow("2.1")])
def job(request, rig):
    job = rig.start(PYTHONS[request.param], SCRIPT)
    job.answer()
    return job


def test_a_blocked_thread_has_the_frames_that_pytorch_gives(rig, job):
    expected = job.evaluate("block()")
    assert len(expected) == 2
    daemon = rig.trace(job)

    def has_all(stack):
        frames = python_frames(stack)
        return expected[0] in frames and place("pause", "stdin.readline()") in frames

    stack = daemon.blocked_sample(0, has_all, tid=job.pid)["stack"]
    assert scripted_frames(stack) == expected
    names = [frame[1].rpartition(".")[2] for frame in python_frames(stack)]
    assert (names[0], names[-3:]) == ("pause", ["block", "<module>", "<module>"])


def test_each_sample_has_the_line_of_its_own_operator(rig, job):
    daemon = rig.trace(job, "--sample-rate=199")
    outer = place("forward", "call of the block")
    expected = {
        "at::_ops::cumprod::": [
            place("multiply", "line that multiplies"),
            place("forward", "call that multiplies"),
        ],
        "at::_ops::sort::": [
            place("order", "line that sorts"),
            place("forward", "call that sorts"),
        ],
    }

    def stacks_in(operator):
        samples = select(events(daemon.output), kind="sample", name="running")
        is_sound = lambda sample: not [key for key in sample["args"] if "stack_" in key]  # noqa: E731
        stacks = [sample["stack"] for sample in samples if is_sound(sample)]
        return [it for it in stacks if any(operator in (name or "") for name in functions(it))]

    def has_enough():
        job.evaluate("compute(1)")
        return all(len(stacks_in(operator)) >= 20 for operator in expected)

    wait_for(has_enough, "samples of both operators")
    daemon.stop()

    for operator, lines in expected.items():
        for stack in stacks_in(operator):
            assert scripted_frames(stack) == [*lines, outer]
            assert place("compute", "call of the model") in python_frames(stack)
