"""`--discover`, always confined to a cgroup that the test has made."""

import grp
import json
import os
import re
import shutil
import signal
import stat
from pathlib import Path

import pytest
from harness import DAEMON, SYSTRACE, TESTS, events, output_of, report, run, select, wait_for

NOBODY = 65534


def ranks_by_recording(service):
    return sorted(
        [(rank["rank"], rank["pid"]) for rank in report(folder)["ranks"]]
        for folder in service.recordings()
    )


def recorders(service):
    lists = Path(f"/proc/{service.process.pid}/task").glob("*/children")
    return [int(pid) for threads in lists for pid in threads.read_text().split()]


@pytest.mark.slow
def test_a_real_job_is_found_and_followed_through_an_elastic_restart(rig, node):
    service = rig.discover(node)
    job = rig.torchrun("elastic.py", rig.folder / "stop", flags=["--max-restarts=1"], cgroup=node)

    def training(other_than=()):
        jobs = json.loads(service.switch("top", "--json"))["jobs"]
        ranks = [r for job in jobs for r in job["ranks"] if r["pid"] not in other_than]
        pids = [rank["pid"] for rank in ranks if (rank["step"] or 0) > 5]
        return len(pids) == 2 and pids

    first = wait_for(training, "steps")
    os.kill(first[1], signal.SIGKILL)
    second = wait_for(lambda: training(first), "steps after the restart")
    (rig.folder / "stop1").touch()
    assert job.finish() == 0
    wait_for(lambda: not recorders(service), "the recorder to end with its job")
    service.stop(signal.SIGTERM)

    found = report(service.output)
    assert len(found["jobs"]) == 1 and found["jobs"][0]["finished"]
    seats = sorted((rank["restarts"], rank["rank"], rank["pid"]) for rank in found["ranks"])
    assert seats == [(0, 0, first[0]), (0, 1, first[1]), (1, 0, second[0]), (1, 1, second[1])]
    deaths = [finding for finding in found["findings"] if finding["cause"] == "rank_exit"]
    assert [death["ranks"] for death in deaths] == [[1]]


def test_ranks_are_grouped_into_jobs_and_labelled(rig, node, launch):
    early = launch(rank=0, port=1, env={"SLURM_JOB_ID": "812"})
    service = rig.discover(node, "--label=team=vision")
    assert "(1 so far)" in service.messages()
    late, other, namesake = launch(rank=1, port=1), launch(rank=1, port=2), launch(rank=1, port=2)
    service.wait_until_traced(early, late, other, namesake)
    assert service.pids() == {early.pid, late.pid, other.pid, namesake.pid}
    service.switch("disable", "gc")
    assert service.collector("gc")["state"] in ("off", "detaching")
    service.stop()

    expected = [[(0, early.pid), (1, late.pid)], [(1, other.pid)], [(1, namesake.pid)]]
    assert ranks_by_recording(service) == sorted(expected)
    labels = [job["labels"] for job in report(service.output)["jobs"]]
    assert labels.count({"team": "vision", "uid": "0"}) == 2
    assert {"team": "vision", "uid": "0", "slurm_job": "812"} in labels


def programs_on_switches(pid):
    links = output_of("sh", "-c", f"cat /proc/{pid}/fdinfo/* || true")
    return len(re.findall(r"tp_name:\s+sched_switch\b", links))


def test_jobs_share_one_set_of_programs_on_the_scheduler(rig, node, launch):
    jobs = [launch(port=1)]
    service = rig.discover(node)
    for_one = programs_on_switches(service.process.pid)
    jobs += [launch(port=2), launch(port=3)]
    service.wait_until_traced(*jobs)
    assert programs_on_switches(service.process.pid) == for_one > 0
    assert not any(map(programs_on_switches, recorders(service)))
    for job in jobs:
        job.ask("train 20")
        job.finish()
    wait_for(lambda: not programs_on_switches(service.process.pid), "the programs to go")
    for folder in service.recordings():
        sleeps = select(events(folder), role="off_cpu")
        assert len({it["pid"] for it in sleeps}) == 1
        assert [it for it in sleeps if it["end_ns"] and not it["estimated"]]
        assert select(events(folder), role="run_queue")


def test_a_job_cannot_pose_as_another_slurm_job(rig, node, launch, puppet_program, public_folder):
    program = shutil.copytree(puppet_program.parent, public_folder / "job") / "puppet"
    program.parent.chmod(0o755)
    claim, jobs = {"SLURM_JOB_ID": "812"}, []
    # They also claim to be ranks of one job.
    for rank, path in enumerate(["slurm/job_7/job_812", "slurm/job_8", "other"]):
        (node.folder / path).mkdir(parents=True)

        def enter(path=path):
            (node.folder / path / "cgroup.procs").write_text("0")
            os.setuid(NOBODY)

        jobs.append(launch(rank=rank, env=claim, program=program, preexec_fn=enter))
    service = rig.discover(node)
    service.stop()
    found = [report(folder) for folder in service.recordings()]
    labels = {it["ranks"][0]["pid"]: it["jobs"][0]["labels"].get("slurm_job") for it in found}
    assert [labels[job.pid] for job in jobs] == ["7", "8", None]


def test_only_training_that_the_rules_admit_is_traced(
    rig, node, launch, puppet_program, public_folder
):
    program = shutil.copytree(puppet_program.parent, public_folder / "job") / "puppet"
    program.parent.chmod(0o755)
    (node.folder / "batch").mkdir()
    rules = ["--exclude-command=--serve", f"--exclude-user={NOBODY}", "--command=pup*et"]
    service = rig.discover(node, *rules, f"--exclude-cgroup={node.name}/batch")
    launch("--serve", port=2)
    launch(port=3, program=program, preexec_fn=lambda: (node.enter(), os.setuid(NOBODY)))
    launch(port=4, preexec_fn=lambda: (node.folder / "batch/cgroup.procs").write_text("0"))
    launch(port=5, preexec_fn=None)
    launch(port=6, program=shutil.copy(program, program.with_name("other")))
    rig.start("sh", "-c", "read puppet", env={"RANK": "0"}, preexec_fn=node.enter)
    # Processes are looked at in the order of their starts.
    wanted = launch()
    service.wait_until_traced(wanted)
    assert service.pids() == {wanted.pid} and len(service.recordings()) == 1


def test_jobs_beyond_the_limit_are_counted_and_take_their_turn(rig, node, launch):
    first, second = launch(port=1), launch(port=2)
    service = rig.discover(node, "--max-jobs=1")
    assert json.loads(service.switch("top", "--json"))["untraced_jobs"] == 1
    assert "--max-jobs" in service.messages() and service.pids() == {first.pid}
    first.finish()
    service.wait_until_traced(second)


def test_a_reload_applies_a_good_file_and_keeps_the_old_settings_for_a_bad_one(rig, node, launch):
    config = rig.folder / "config.toml"
    config.write_text('exclude-command = ["second"]\n')
    second, first = launch("second", port=2), launch("first")
    service = rig.discover(node, "--config", config)

    def reload(text, message):
        config.write_bytes(text.encode())
        before = service.messages().count(message)
        service.process.send_signal(signal.SIGHUP)
        wait_for(lambda: service.messages().count(message) > before, message)

    reload("# New\nmax-age = 'for ever'\n", "config.toml, line 2")
    assert "The old settings stay" in service.messages() and service.pids() == {first.pid}
    reload('\ufeffexclude-command = ["first"] \r\n\r\ndisable = ["gc"]\r\n', "reloaded")
    service.wait_until_traced(second)
    wait_for(lambda: service.pids() == {second.pid}, "the other job to be let go")
    assert service.collector("gc")["state"] == "off"


def test_jobs_are_picked_up_again_after_a_kill(rig, node, launch):
    job = launch()
    service = rig.discover(node)
    (recorder,) = recorders(service)
    os.kill(recorder, signal.SIGKILL)
    wait_for(lambda: "It is tried again" in service.messages(), "the failure")
    service.wait_until_traced(job)
    service.stop(signal.SIGKILL)
    finished = lambda: [each["finished"] for each in report(service.output)["jobs"]]  # noqa: E731
    wait_for(lambda: finished() == [False, True], "the orphan to seal its recording")

    service = rig.discover(node, output=service.output)
    job.ask("train 5")
    service.stop()
    assert len(select(events(service.recordings()[-1]), role="step", rank=0)) == 4
    assert job.finish() == 0


def test_recordings_are_for_root_and_one_group(rig, node, launch, public_folder):
    taken = {group.gr_gid for group in grp.getgrall()}
    gid = next(number for number in range(700, 999) if number not in taken)
    (public_folder / "group").write_text(f"systrace:x:{gid}:\n")
    script = f'umask 0; mount --bind {public_folder}/group /etc/group; exec "$@"'
    job, output = launch(), public_folder / "out"
    before = ["unshare", "--mount", "sh", "-ec", script, "-"]
    service = rig.discover(node, output=output, before=before)
    service.wait_until_traced(job)
    for path in [output, *output.rglob("*")]:
        found = path.lstat()
        assert (found.st_uid, found.st_gid, found.st_mode & stat.S_IRWXO) == (0, gid, 0), path

    reader = shutil.copy(SYSTRACE, public_folder)
    member, stranger = ({"user": NOBODY, "group": NOBODY, "extra_groups": it} for it in ([gid], []))
    for words in (["report", output], ["status", "--socket", output]):
        assert run(reader, *words, **member).returncode == 0
        assert run(reader, *words, **stranger).returncode == 2
    assert "only root" in run(reader, "disable", "gc", "--socket", output, **member).stderr


def test_the_units_capabilities_give_another_users_frames_their_lines(
    rig, node, launch, puppet_program, public_folder
):
    unit = (TESTS.parent / "deploy/systemd/systrace.service").read_text()
    names = re.search(r"^CapabilityBoundingSet=(.*)", unit, re.MULTILINE)[1].lower().split()
    kept = ",".join(name.replace("cap_", "+") for name in names)
    program = shutil.copytree(puppet_program.parent, public_folder / "job") / "puppet"
    program.parent.chmod(0o755)
    job = launch(program=program, preexec_fn=lambda: (node.enter(), os.setuid(NOBODY)))
    before = ["setpriv", "--no-new-privs", f"--bounding-set=-all,{kept}"]
    service = rig.discover(node, before=before)
    service.blocked_sample(0, pid=job.pid)
    service.stop()
    assert "puppet.cpp" in output_of(SYSTRACE, "stacks", service.output, "--full")


def test_a_kernel_without_btf_takes_it_from_a_file(rig, node, launch):
    btf = shutil.copyfile("/sys/kernel/btf/vmlinux", rig.folder / "vmlinux.btf")
    hidden = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        'mount -t tmpfs none /sys/kernel/btf; exec "$@"',
        "-",
    ]
    refused = run(*hidden, DAEMON, "--discover", "--cgroup", node.folder, "-o", rig.folder / "none")
    assert refused.returncode == 1 and "--btf" in refused.stderr
    job = launch()
    service = rig.discover(node, before=hidden, env={"SYSTRACE_BTF": str(btf)})
    job.ask("train 4")
    service.stop()
    assert report(service.output)["ranks"][0]["steps"] == 3
