"""Following processes, and telling which rank each is."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DAEMON, SYSTRACE, events, output_of, report, run, select, wait_for

NOBODY = 65534


def ranks(daemon):
    return [(rank["rank"], rank["pid"]) for rank in report(daemon.output)["ranks"]]


def test_threads_forks_and_execs_are_followed(rig, puppet):
    daemon = rig.trace(puppet)
    tid = int(puppet.ask("thread range threaded"))
    child = int(puppet.ask("fork"))
    daemon.repeat_until_seen(lambda: puppet.ask("range forked"), name="forked", pid=child, rank=3)
    puppet.ask("exec")
    daemon.repeat_until_seen(lambda: puppet.ask("range execed"), name="execed", pid=child, rank=3)
    puppet.ask("ranges 10")
    assert puppet.finish() == 0
    daemon.wait()

    recorded = events(daemon.output)
    assert select(recorded, name="threaded", tid=tid) and select(recorded, role="off_cpu", tid=tid)
    assert len(select(recorded, name="counted")) == 10
    assert ranks(daemon) == [(3, puppet.pid)]


def test_several_pids_and_two_daemons_side_by_side(rig, puppet, puppet_program):
    other = rig.start(puppet_program, env={"RANK": "4"})
    other.ask()
    both, one = rig.trace(puppet, "--pid", other.pid), rig.trace(puppet)
    for job in (puppet, other):
        job.ask("ranges 10")
        assert job.finish() == 0
    for daemon, expected in [(both, [3, 4]), (one, [3])]:
        daemon.wait()
        assert [span["rank"] for span in select(events(daemon.output), name="counted")] == sorted(
            10 * expected
        )


def test_a_rank_set_after_start_under_a_rewritten_title(rig):
    script = """
import os, setproctitle
setproctitle.setproctitle("ray::Trainer --token hunter2")
print(flush=True), input()
os.environ.update(RANK="5", WORLD_SIZE="8")
input()
"""
    job = rig.start(sys.executable, "-c", script, env={"HF_TOKEN": "hunter2"})
    job.answer()
    daemon = rig.trace(job)
    job.tell()
    wait_for(lambda: ranks(daemon) == [(5, job.pid)], "the rank")
    daemon.stop()
    summary = report(daemon.output)
    assert summary["ranks"][0]["name"] == "ray::Trainer"
    assert "only 1 of the job's 8 ranks are in this recording" in summary["unseen"]
    assert {event["rank"] for event in events(daemon.output)} == {5}


def test_a_rank_survives_a_title_that_overwrites_the_environment(rig):
    script = (
        "import setproctitle; setproctitle.setproctitle('x' * 4000); print(flush=True); input()"
    )
    job = rig.start(sys.executable, "-c", script, env={"SLURM_PROCID": "6"})
    job.answer()
    assert b"SLURM_PROCID" not in Path(f"/proc/{job.pid}/environ").read_bytes()
    daemon = rig.trace(job)
    daemon.stop()
    assert ranks(daemon) == [(6, job.pid)]


@pytest.mark.slow
def test_spawned_ranks_are_read_from_their_frames(rig):
    job = rig.python("spawn.py", rig.folder / "finish")
    daemon = rig.trace(job)
    expected = sorted(tuple(map(int, job.answer().split())) for _ in range(2))
    wait_for(
        lambda: [rank["steps"] > 3 for rank in report(daemon.output)["ranks"]] == [True, True],
        "steps",
    )
    (rig.folder / "finish").touch()
    assert job.finish() == 0
    daemon.wait()
    assert ranks(daemon) == expected
    assert not any(rank["rank_guessed"] for rank in report(daemon.output)["ranks"])


def in_pid_namespace(rig, script, *arguments):
    """Runs a shell script as pid 1 of a namespace, where `$1` is the daemon and `$2` its output."""
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    output = rig.folder / "out"
    stdout = output_of(
        *unshare, "bash", "-euc", script, "-", DAEMON, output, *arguments, cwd=rig.folder
    )
    return stdout, events(output)


def test_a_stranger_that_gets_a_targets_pid_is_not_traced(rig, puppet_program):
    script = """
        mkfifo first keep
        RANK=0 "$3" <first >answers & old=$!
        exec 3>first
        cat keep 3>&- & other=$!
        exec 4>keep
        echo >&3; until [ -s answers ]; do sleep 0.05; done
        "$1" --pid $old --pid $other --output "$2" 2>log 3>&- 4>&- & daemon=$!
        until grep -qs ^tracing log; do sleep 0.05; done
        kill -STOP $daemon
        echo "range old" >&3; exec 3>&-; wait $old
        echo $old $(date +%s%N)
        echo $((old - 1)) >/proc/sys/kernel/ns_last_pid
        RANK=2 "$3" <<<"range new" >/dev/null & [ $! = $old ]
        wait $!
        kill -CONT $daemon
        exec 4>&-; wait $daemon
    """
    stdout, recorded = in_pid_namespace(rig, script, puppet_program)
    pid, exited_ns = map(int, stdout.split())
    assert [span["name"] for span in select(recorded, pid=pid, role="range")] == ["old"]
    assert all(event["start_ns"] < exited_ns for event in select(recorded, pid=pid))


def test_two_ranks_that_have_the_same_pid_in_turn_stay_apart(rig, puppet_program):
    (rig.folder / "launch").write_text("""
        # The daemon's threads take pids too.
        until grep -qs ^tracing log; do sleep 0.05; done
        for rank in 0 1; do
            mkfifo orders$rank
            echo 9999 >/proc/sys/kernel/ns_last_pid
            RANK=$rank "$1" <orders$rank >/dev/null &
            until "$2" export out -f jsonl -o - --ranks $rank 2>&1 | grep "by $rank" >&2; do
                echo "range by $rank"
            done >orders$rank
            wait
        done
    """)
    script = '"$1" --output "$2" -- bash -e launch "$3" "$4" 2>log'
    _, recorded = in_pid_namespace(rig, script, puppet_program, SYSTRACE)
    seen = {(span["pid"], span["rank"], span["name"]) for span in select(recorded, role="range")}
    assert seen == {(10000, 0, "by 0"), (10000, 1, "by 1")}


def test_a_job_in_a_pid_namespace_of_its_own(rig, puppet_program):
    job = rig.start(
        "unshare",
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
        "env",
        "RANK=2",
        puppet_program,
    )
    job.ask()
    daemon = rig.trace(job)
    job.ask("train 3")
    assert job.finish() == 0
    daemon.wait()
    assert len(select(events(daemon.output), role="step", rank=2)) == 2


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 9", 9), ("kill -USR1 $$", 138)]
)
def test_a_command_gives_its_streams_and_status(rig, script, status):
    result = run(
        DAEMON, "--output", rig.folder / "out", "--", "sh", "-c", f"cat; {script}", input="echoed"
    )
    assert (result.returncode, result.stdout) == (status, "echoed")


def test_a_command_is_traced_and_outlives_the_duration(rig, puppet_program):
    daemon = rig.daemon("--duration=3s", "--", puppet_program).wait_until_tracing()
    wait_for(lambda: "systrace report" in daemon.messages(), "the duration to end")
    assert report(daemon.output)["jobs"][0]["finished"]
    assert daemon.process.ask("throw") == "backward failed"
    daemon.process.tell("exit 5")
    daemon.wait(5)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_command_outlives_the_daemon(rig, puppet_program, how):
    daemon = rig.daemon("--", puppet_program).wait_until_tracing()
    daemon.repeat_until_seen(lambda: daemon.process.ask("range traced"), name="traced")
    daemon.process.send_signal(how)
    daemon.wait(-how if how == signal.SIGKILL else 128 + how)
    assert daemon.process.ask("throw") == "backward failed"


def test_under_slurm_a_signalled_job_gets_its_time_and_gives_its_status(rig):
    script = "trap '' USR1 TERM; echo; read status; exit $status"
    daemon = rig.daemon("--", "sh", "-c", script, env={"SLURM_JOB_ID": "7"}).wait_until_tracing()
    daemon.process.answer()
    for how in (signal.SIGUSR1, signal.SIGTERM):
        os.killpg(daemon.process.pid, how)
    wait_for(lambda: "waiting for the job" in daemon.messages(), "the recording to end")
    daemon.process.tell("6")
    daemon.wait(6)


def test_under_sudo_the_job_and_the_recording_are_the_callers(public_folder):
    """Real sudo, in a mount namespace whose own sudoers lets `nobody` run this one daemon."""
    daemon, reader = (shutil.copy(program, public_folder) for program in (DAEMON, SYSTRACE))
    (public_folder / "sudoers").write_text(
        f"Defaults secure_path=/usr/bin\nnobody ALL=NOPASSWD: {daemon}\n"
    )
    (public_folder / "sudoers").chmod(0o440)
    job = public_folder / "only-on-my-path"
    job.write_text(
        '#!/bin/sh\necho "$(id -u) $(ulimit -n) $MINE $LD_LIBRARY_PATH ${SUDO_UID-unset}"\n'
    )
    job.chmod(0o755)
    script = f"""
        mount --bind sudoers /etc/sudoers
        ulimit -Sn 777
        exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups \\
            env -i PATH={public_folder}:/usr/bin MINE=kept LD_LIBRARY_PATH=/my/libs \\
            sudo {daemon} --output new/out -- only-on-my-path
    """
    stdout = output_of(
        "unshare", "--mount", "sh", "-ec", script, cwd=public_folder, stdin=subprocess.DEVNULL
    )
    assert stdout == f"{NOBODY} 777 kept /my/libs unset\n"
    made = [public_folder / "new", *(public_folder / "new").rglob("*")]
    assert {path.stat().st_uid for path in made} == {NOBODY}
    assert not any(path.stat().st_mode & os.R_OK for path in made if path.is_file())
    output_of(reader, "report", public_folder / "new/out", user=NOBODY)
