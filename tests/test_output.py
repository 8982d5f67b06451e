"""What reaches the output folder, and what happens when that folder goes."""

import shutil

from harness import SYSTRACE, events, output_of, select

SIGNATURE = "5ec4e7" * 10


def test_a_deleted_output_folder_ends_the_daemon_with_an_error(rig, puppet):
    daemon = rig.trace(puppet)
    with daemon.frozen():
        shutil.rmtree(daemon.output)
    daemon.wait(1)
    assert "was deleted while it was being written" in daemon.messages()
    assert "recorded " not in daemon.messages()
    assert puppet.finish() == 0


def test_a_moved_recording_is_named_by_its_new_place(rig, puppet):
    daemon, moved = rig.trace(puppet), rig.folder / "moved"
    daemon.output.rename(moved)
    puppet.ask("range afterwards")
    daemon.stop()
    assert f"recorded {moved}/" in daemon.messages()
    assert select(events(moved), name="afterwards")


def test_a_signed_url_in_a_range_reaches_no_output(rig, puppet):
    daemon, page = rig.trace(puppet), rig.folder / "page.html"
    puppet.ask(f"range https://bucket/shard.tar?X-Amz-Expires=60&X-Amz-Signature={SIGNATURE}")
    daemon.stop()
    recorded = events(daemon.output)
    assert select(recorded, name="https://bucket/shard.tar?REDACTED")
    output_of(SYSTRACE, "report", daemon.output, "--html", page)
    assert SIGNATURE not in f"{recorded}{daemon.messages()}{page.read_text()}"
