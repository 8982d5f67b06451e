"""The export, as Perfetto's own schema and its own UI read it."""

import os
import pty
import signal

import perfetto_ui
import pytest
from harness import SYSTRACE, WORKLOADS, events, output_of, run, select, wait_for
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

PROBLEMS = "SELECT name, value FROM stats WHERE value > 0 AND severity IN ('error', 'data_loss')"
SLICES = """
    SELECT process.pid, slice.category, slice.name, slice.ts, slice.dur
    FROM slice
    LEFT JOIN thread_track ON thread_track.id = slice.track_id
    LEFT JOIN process_track ON process_track.id = slice.track_id
    LEFT JOIN thread ON thread.utid = thread_track.utid
    JOIN process ON process.upid = coalesce(thread.upid, process_track.upid)
"""
SAMPLES = """
    WITH RECURSIVE walk(id, site) AS (
        SELECT id, callsite_id FROM perf_sample
        UNION SELECT walk.id, parent_id FROM walk JOIN stack_profile_callsite c ON c.id = site
    )
    SELECT tid, ts, frame.name FROM walk
    JOIN perf_sample USING (id)
    JOIN thread USING (utid)
    JOIN stack_profile_callsite root ON root.id = site AND root.parent_id IS NULL
    JOIN stack_profile_frame frame ON frame.id = root.frame_id
"""
STACKS = "SELECT DISTINCT string_value FROM args WHERE key = 'debug.stack' LIMIT 500"


def export(folder, trace):
    output_of(SYSTRACE, "export", folder, "--output", trace)
    return trace


def without_waits(slices):
    """The samples of one wait share an instant in Perfetto, and have a line each in JSON."""
    return sorted(
        row for row in slices if row[1:3] != ("sample", "blocked") and row[1] != "counter"
    )


def as_slice(event):
    name = f"step {event['step']}" if event["role"] == "step" else event["name"]
    unended = -1 if event["args"].get("end") == "open" else 0
    length = event["end_ns"] - event["start_ns"] if event["end_ns"] else unended
    return event["pid"], event["role"] or event["kind"], name, event["start_ns"], length


def test_every_field_is_one_that_perfetto_defines(ddp, tmp_path):
    trace = Trace.FromString(export(ddp.daemon.output, tmp_path / "t").read_bytes())
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size
    names = {
        name.name: name.iid
        for packet in trace.packet
        for name in packet.interned_data.debug_annotation_names
    }

    def count(event):
        args = {it.name_iid: it.int_value for it in event.debug_annotations}
        # A collective has a count too, of its elements.
        return args.get(names["count"], 1) if event.type == event.TYPE_INSTANT else 1

    begun = [p.track_event for p in trace.packet if p.track_event.HasField("name_iid")]
    readings = [p for p in trace.packet if p.track_event.HasField("double_counter_value")]
    assert sum(map(count, begun)) + len(readings) == len(ddp.events)


@pytest.mark.slow
def test_the_ui_shows_every_span_of_a_ddp_job(ddp, tmp_path):
    with perfetto_ui.opened(export(ddp.daemon.output, tmp_path / "job.pftrace")) as page:
        assert perfetto_ui.query(page, PROBLEMS) == []
        slices = perfetto_ui.query(page, SLICES)
        names = dict(perfetto_ui.query(page, "SELECT pid, name FROM process"))
        samples = perfetto_ui.query(page, SAMPLES)
        stacks = {stack for (stack,) in perfetto_ui.query(page, STACKS)}
    assert without_waits(slices) == without_waits(map(as_slice, ddp.events))
    running = [s for s in select(ddp.events, kind="sample", name="running") if "stack" in s]
    assert sorted(row[:2] for row in samples) == sorted((s["tid"], s["start_ns"]) for s in running)
    assert {"_start"} <= {root for *_, root in samples}
    assert any(f"main ({WORKLOADS}/ddp.py:" in stack for stack in stacks)
    for rank in (0, 1):
        pid = ddp.logs[rank][0]["pid"]
        assert names[pid].startswith(f"rank {rank}: ddp.py")
        assert {category for owner, category, *_ in slices if owner == pid} >= {
            *("step", "data", "forward", "backward", "optimizer", "range"),
            *("collective", "peer_wait", "off_cpu", "run_queue", "sample", "gc"),
        }


@pytest.mark.slow
def test_the_ui_shows_a_hang_a_loss_and_an_allocation(rig, puppet, puppet_program):
    puppet.ask(f"load {puppet_program.parent}/libamdhip64.so")
    daemon = rig.trace(puppet, "--ring-size=4KiB")
    with daemon.frozen():
        puppet.ask("ranges 100")
    wait_for(lambda: select(events(daemon.output), kind="loss"), "the loss")
    daemon.repeat_until_seen(lambda: puppet.ask("allocate 64"), kind="alloc")
    puppet.ask("hang <b>stuck</b>")
    daemon.stop(signal.SIGTERM)

    with perfetto_ui.opened(export(daemon.output, rig.folder / "job.pftrace")) as page:
        assert perfetto_ui.query(page, PROBLEMS) == []
        slices = perfetto_ui.query(page, SLICES)
    recorded = events(daemon.output)
    expected = [as_slice(event) for event in recorded if event["kind"] != "loss"]
    assert without_waits(row for row in slices if row[1] != "loss") == without_waits(expected)
    assert len([row for row in slices if row[1] == "loss"]) == len(select(recorded, kind="loss"))
    assert [row[4] for row in slices if row[2] == "<b>stuck</b>"] == [-1]


@pytest.mark.slow
def test_the_ui_shows_who_holds_the_gil_and_the_kernels_events(rig, stalling):
    job = stalling()
    daemon = rig.trace(
        job, "--enable=gil-handover,ftrace,counters", "--set=events=sys_enter_getpid"
    )
    daemon.repeat_until_seen(lambda: job.evaluate("hand_over(3)"), name="sys_getpid")
    helper = job.evaluate("train(gil) and helper.native_id")
    daemon.stop()

    on_track = (
        "SELECT DISTINCT s.name FROM slice s JOIN track t ON t.id = track_id WHERE t.name LIKE"
    )
    with perfetto_ui.opened(export(daemon.output, rig.folder / "job.pftrace")) as page:
        assert perfetto_ui.query(page, PROBLEMS) == []
        turns = {int(name.split()[-1]) for (name,) in perfetto_ui.query(page, f"{on_track} 'GIL'")}
        assert turns == {job.pid, helper}
        assert perfetto_ui.query(page, f"{on_track} '% kernel'") == [("sys_getpid",)]
        stacks = perfetto_ui.query(page, STACKS.replace("debug.stack", "debug.holder_stack"))
    assert any("hog_the_gil" in stack for (stack,) in stacks)


def test_progress_is_drawn_on_a_terminal_only(ddp, tmp_path):
    command = [SYSTRACE, "export", ddp.daemon.output, "--output", tmp_path / "t"]
    assert run(*command).stderr == ""
    screen, terminal = pty.openpty()
    run(*command, capture_output=False, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    assert b"reading" in os.read(screen, 4096)
    os.close(screen)
