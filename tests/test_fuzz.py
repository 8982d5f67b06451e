"""Mutated input gets a result or a refusal. `SYSTRACE_FUZZ=100` tries a hundred times as much."""

import os

import fuzz

SEEDS = range(90 * int(os.environ.get("SYSTRACE_FUZZ", "1")))


def test_recordings(ddp, tmp_path):
    (original,) = ddp.daemon.recordings()
    crashes = {seed: fuzz.recording(seed, original, tmp_path) for seed in SEEDS}
    assert not {seed: crash for seed, crash in crashes.items() if crash}


def test_vendors_traces(tmp_path):
    crashes = {seed: fuzz.trace(seed, tmp_path) for seed in SEEDS}
    assert not {seed: crash for seed, crash in crashes.items() if crash}


def test_control_requests(rig, puppet, public_folder):
    ours = public_folder / "ours.sock"
    daemon = rig.trace(puppet, "--socket", ours, "--compat-socket", public_folder)
    theirs = public_folder / f"sysTrace_{daemon.process.pid}.sock"
    answers = [fuzz.request(seed, ours, theirs) for seed in SEEDS]
    assert all(answer.startswith((b"ACK_", b'{"error"', b'{"done"')) for answer in answers)
    daemon.stop()
    assert "panicked" not in daemon.messages()
