"""Each fault gives one message that names the cause, and no panic."""

import shutil

import pytest
from harness import DAEMON, SYSTRACE, events, report, run, select

NOBODY = 65534
NO_BTF = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none /sys/kernel/btf; exec "$@"', "-"]


def assert_one_message(result, status, *words):
    (message,) = result.stderr.splitlines()
    assert result.returncode == status
    assert message.startswith("error: " if status else "warning: ")
    assert all(word in message for word in words), message


@pytest.fixture
def trace(puppet, tmp_path):
    def trace(*arguments, before=(), program=DAEMON, **options):
        return run(*before, program, "--pid", puppet.pid, *arguments, cwd=tmp_path, **options)

    return trace


def test_no_such_pid(tmp_path):
    assert_one_message(
        run(DAEMON, "--pid", 2**22 + 1, cwd=tmp_path), 1, "no process has pid 4194305"
    )
    assert not list(tmp_path.iterdir())


def test_no_such_command(tmp_path):
    assert_one_message(
        run(DAEMON, "--", "no-such-job", cwd=tmp_path), 127, "cannot start no-such-job"
    )
    assert not list((tmp_path / "systrace-out").iterdir())


def test_no_privilege(trace, public_folder):
    program = shutil.copy(DAEMON, public_folder)
    assert_one_message(trace(program=program, user=NOBODY), 1, "needs root", "sudo")
    assert_one_message(trace(before=["unshare", "--user", "--map-root-user"]), 1, "does not permit")


def test_no_btf(trace):
    assert_one_message(trace(before=NO_BTF), 1, "BTF", "CONFIG_DEBUG_INFO_BTF", "--btf")
    assert_one_message(trace("--btf", DAEMON), 1, "not valid")


def test_an_unknown_collector(trace):
    assert_one_message(trace("--disable=shed"), 1, "`shed`", "sched")


def test_an_output_that_is_a_file_or_read_only_or_full(trace, small_disk):
    with (small_disk / "filler").open("wb", buffering=0) as filler:
        filler.write(bytes(2 << 20))
    assert_one_message(
        trace("--output", small_disk), 1, str(small_disk), "No space left", "--output"
    )
    assert [path.name for path in small_disk.iterdir()] == ["filler"]
    assert_one_message(trace("--output", small_disk / "filler/out"), 1, "Not a directory")
    run("mount", "-o", "remount,ro", small_disk, check=True)
    assert_one_message(trace("--output", small_disk), 1, "Read-only")


def test_check_says_what_works_and_the_remedy_for_what_does_not(tmp_path):
    result = run(DAEMON, "--check", cwd=tmp_path)
    assert result.returncode == 0 and not list(tmp_path.iterdir())
    assert {"kernel", "BTF", "eBPF", "uprobes", "sched"} <= {
        line.split()[1] for line in result.stdout.splitlines()
    }
    result = run(*NO_BTF, DAEMON, "--check", cwd=tmp_path)
    (failure,) = [line for line in result.stdout.splitlines() if line.startswith("FAIL")]
    assert result.returncode == 1 and "CONFIG_DEBUG_INFO_BTF" in failure


@pytest.fixture
def copy(ddp, tmp_path):
    return shutil.copytree(ddp.daemon.output, tmp_path / "copy")


def read_both_ways(folder):
    yield run(SYSTRACE, "report", folder)
    yield run(SYSTRACE, "export", folder, "--output", folder.parent / "job.pftrace")


def test_truncated_events_cost_only_their_tail(ddp, copy):
    segment = max(copy.rglob("events-*.seg"), key=lambda path: path.stat().st_size)
    segment.write_bytes(segment.read_bytes()[: segment.stat().st_size * 2 // 3])
    for result in read_both_ways(copy):
        assert_one_message(result, 0, str(segment), "truncated")
    kept, spans = events(copy), select(ddp.events, kind="span")
    ended = [event for event in kept if event["end_ns"]]
    assert len(spans) / 2 < len(ended) < len(spans)
    assert set(map(repr, ended)) <= set(map(repr, ddp.events))
    assert {span["args"]["end"] for span in select(kept, kind="span", end_ns=None)} == {"lost"}


def test_a_truncated_ledger_is_made_good_from_the_events(ddp, copy):
    (ledger,) = copy.rglob("ledger-*.seg")
    ledger.write_bytes(ledger.read_bytes()[:-1][: ledger.stat().st_size // 2])
    assert report(copy)["ranks"] == report(ddp.daemon.output)["ranks"]
    assert select(events(copy), role="step") == select(ddp.events, role="step")


def test_a_foreign_or_newer_recording(copy, tmp_path):
    segments = list(copy.rglob("*.seg"))
    for contents, words in [
        (b"SYSTRACE\x63\0\0\0", ["version 99", "upgrade"]),
        (b'{"traceEvents": []}', ["not a systrace segment"]),
        (b"SYS", ["truncated"]),
    ]:
        for segment in segments:
            segment.write_bytes(contents)
        for result in read_both_ways(copy):
            assert_one_message(result, 2, *words)
    for segment in segments:
        segment.unlink()
    assert_one_message(run(SYSTRACE, "report", copy), 2, "holds no systrace recording", "--output")
    assert_one_message(run(SYSTRACE, "report", copy / "absent"), 2, "No such file")
    assert not (tmp_path / "job.pftrace").exists()


def test_a_failed_export_leaves_the_earlier_one(ddp, small_disk):
    earlier = small_disk / "job.jsonl"
    earlier.write_bytes(bytes(900 << 10))
    export = [SYSTRACE, "export", ddp.daemon.output, "--output", earlier]
    assert_one_message(run(*export), 2, "No space left")
    assert_one_message(run(*export, "--ranks=7"), 2, "nothing matches")
    assert [path.stat().st_size for path in small_disk.iterdir()] == [900 << 10]
