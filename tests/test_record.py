"""`systrace record`, and what the reader shows on a terminal while it works."""

import os
import pty
import signal

from harness import SYSTRACE, TESTS, run, wait_for

RECORD = [SYSTRACE, "record", "--output=out", "--"]


def test_it_has_the_jobs_status_and_reports_only_on_this_run(tmp_path):
    def record(script):
        return run(*RECORD, "sh", "-c", script, cwd=tmp_path)

    assert record("exit 7").returncode == 7
    result = record("echo own output")
    assert result.returncode == 0 and result.stdout.startswith("own output\n")
    assert "1 rank  NO VERDICT" in result.stdout and "FAILED" not in result.stdout
    result = run(*RECORD, "no-such-program", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (127, "") and "cannot start" in result.stderr


def test_a_job_that_is_told_to_stop_still_gets_its_verdict(rig, puppet_program):
    with (log := rig.folder / "log").open("w") as stderr:
        recorder = rig.start(*RECORD, puppet_program, cwd=rig.folder, stderr=stderr)
    wait_for(lambda: "tracing" in log.read_text(), "the daemon")
    recorder.ask("train 4")
    os.killpg(recorder.pid, signal.SIGTERM)
    assert "puppet  1 rank" in recorder.stdout.read() and recorder.wait() == 128 + signal.SIGTERM


def test_a_running_job_gets_its_verdict_on_ctrl_c_and_runs_on(rig, puppet):
    with (log := rig.folder / "log").open("w") as stderr:
        recorder = rig.start(SYSTRACE, "record", "-p", puppet.pid, cwd=rig.folder, stderr=stderr)
    wait_for(lambda: "tracing" in log.read_text(), "the daemon")
    puppet.ask("train 4")
    os.killpg(recorder.pid, signal.SIGINT)
    assert "puppet  1 rank" in recorder.stdout.read() and recorder.wait() == 0
    timed = run(SYSTRACE, "record", "-p", puppet.pid, "--duration=0.5s", cwd=rig.folder)
    assert "puppet  1 rank" in timed.stdout and puppet.poll() is None
    for flag, remedy in [
        ("--budget=much", "write a percentage"),
        ("--enable=nothing", "`nothing`"),
    ]:
        assert remedy in run(SYSTRACE, "record", "-p", puppet.pid, flag, cwd=rig.folder).stderr


def test_progress_is_shown_only_on_a_terminal(tmp_path):
    trace = TESTS.parent / "systrace-cli/tests/traces/kineto.json"
    for words, word in [
        (["import", trace, "-o", tmp_path], b"reading"),
        (["report", tmp_path], b"judging"),
    ]:
        screen, terminal = pty.openpty()
        options = {"capture_output": False, "stderr": terminal, "env": {"TERM": "xterm"}}
        assert run(SYSTRACE, *words, **options).returncode == 0
        os.close(terminal)
        assert word in os.read(screen, 1 << 16)
        os.close(screen)
        assert run(SYSTRACE, *words).stderr == ""
