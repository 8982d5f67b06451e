"""Brief forms of the benchmark's long runs."""

import endurance
import pytest

pytestmark = pytest.mark.slow


def test_losses_are_the_same_to_the_bit_while_daemons_come_and_go(rig):
    traced, untraced, attached = endurance.harass(rig, rounds=6, seed=1)
    assert traced == untraced and len(set(traced[0])) > 20 and attached >= 4


def test_descriptors_do_not_pile_up_as_jobs_and_processes_come_and_go(rig):
    readings, found = endurance.soak(rig, seconds=0, processes=400, laps=4)
    descriptors = [count for _, count, _ in readings]
    # A hundred processes came and went in each lap.
    assert descriptors[-1] <= descriptors[0] + 20
    assert not [text for text in found["unseen"] if "open files" in text]
