"""What is dropped is counted, and is never mistaken for a hang or a slow step."""

import os
import signal

import pytest
from harness import events, report, select, wait_for

ONLY_STAGES = "--disable=sched,stacks,memory,paging"


def lost(recorded, **fields):
    return sum(loss["args"]["count"] for loss in select(recorded, kind="loss", **fields))


@pytest.mark.parametrize("exits_meanwhile", [False, True])
def test_recorded_plus_lost_equals_produced(rig, puppet, exits_meanwhile):
    daemon = rig.trace(puppet, "--ring-size=4KiB")
    puppet.ask("ranges 1000")
    with daemon.frozen():
        puppet.ask("ranges 5000")
        if exits_meanwhile:
            assert puppet.finish() == 0
    if not exits_meanwhile:
        puppet.ask("ranges 1000")
        assert puppet.finish() == 0
    daemon.wait()

    recorded = events(daemon.output)
    counted = select(recorded, name="counted")
    assert lost(recorded, name="stages", rank=3) > 4900
    assert len(counted) + lost(recorded, name="stages") == (6000 if exits_meanwhile else 7000)
    assert {span["args"]["end"] for span in counted} <= {"returned", "lost"}
    assert report(daemon.output)["lost_events"] == lost(recorded)
    assert "--ring-size" in daemon.messages()


def test_no_step_spans_a_loss(rig, puppet):
    daemon = rig.trace(puppet, "--ring-size=64KiB")
    times = puppet.ask("train 10").split()
    with daemon.frozen():
        times += puppet.ask("train 300").split()
    wait_for(lambda: lost(events(daemon.output)), "the loss")
    times += puppet.ask("train 10").split()
    daemon.stop()

    edges = list(zip(map(int, times[::2]), map(int, times[1::2]), strict=True))
    iterations = []
    steps = select(events(daemon.output), role="step")
    for step in steps:
        (index,) = [n for n, edge in enumerate(edges) if edge[0] <= step["start_ns"] <= edge[1]]
        assert edges[index + 1][0] <= step["end_ns"] <= edges[index + 1][1]
        iterations.append(index)
    assert iterations[:9] == list(range(9)) and iterations[-9:] == list(range(310, 319))
    assert steps[-9]["args"]["after_loss"]


def test_a_thread_that_got_stuck_during_a_loss_shows_again(rig, puppet):
    daemon = rig.trace(puppet, "--ring-size=4KiB")
    with daemon.frozen():
        puppet.ask("ranges 100")
        puppet.ask("hang unseen")

    def stuck():
        return [span for span in events(daemon.output) if span["args"].get("end") == "open"]

    wait_for(lambda: lost(events(daemon.output)), "the loss")
    assert [span["role"] for span in wait_for(stuck, "the blocked thread")] == ["off_cpu"]


def test_a_child_is_followed_although_its_fork_was_dropped(rig, puppet):
    daemon = rig.trace(puppet, "--ring-size=4KiB")
    with daemon.frozen():
        for _ in range(200):
            puppet.ask("range filling")
        child = int(puppet.ask("fork"))
    daemon.repeat_until_seen(lambda: puppet.ask("range late"), name="late", pid=child, rank=3)


def test_the_disk_cap_deletes_the_oldest_events_and_counts_them(rig, puppet):
    daemon = rig.trace(puppet, "--max-disk=128KiB", ONLY_STAGES, "--ring-size=64MiB")
    puppet.ask("train 5")
    for _ in range(16):
        puppet.ask("ranges 4000")
        wait_for(lambda: report(daemon.output), "a readable recording")
    puppet.ask("range last")
    daemon.stop()

    assert sum(path.stat().st_size for path in daemon.output.rglob("*.seg")) <= 128 << 10
    recorded = events(daemon.output)
    assert select(recorded, name="last") and not select(recorded, role="optimizer")
    stages_of_training = 5 * len(["data", "forward", "backward", "optimizer"])
    kept = len(select(recorded, role="range"))
    assert kept + lost(recorded) == stages_of_training + 16 * 4000 + 1
    assert len(select(recorded, role="step")) == 4


@pytest.mark.parametrize("room_returns", [True, False])
def test_a_disk_that_fills_costs_a_counted_loss_and_one_message(
    rig, puppet, small_disk, room_returns
):
    daemon = rig.trace(puppet, ONLY_STAGES, output=small_disk / "out")
    puppet.ask("range before")
    wait_for(lambda: select(events(daemon.output), name="before"), "the first flush")
    with (small_disk / "filler").open("wb", buffering=0) as filler:
        filler.write(bytes(2 << 20))
    produced = 0
    while "No space left" not in daemon.messages():
        puppet.ask("ranges 2000")
        produced += 2000
    assert lost(events(daemon.output)) > 0
    if room_returns:
        os.unlink(small_disk / "filler")
        puppet.ask("range after")
    daemon.stop(signal.SIGTERM)

    assert daemon.messages().count("No space left") == 1
    recorded = events(daemon.output)
    assert select(recorded, name="before") and lost(recorded) > 0
    # A range that the last good flush caught in flight shows without its end, which is lost.
    whole = [span for span in select(recorded, name="counted") if span["end_ns"]]
    assert len(whole) + lost(recorded) == produced
    assert len(select(recorded, name="after")) == room_returns
