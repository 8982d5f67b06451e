"""Two users under one service. Each sees their own job, and no name of the other's."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import SYSTRACE, get, output_of, run, wait_for

# The reader would find other tests' daemons too.
pytestmark = pytest.mark.alone
ALICE, BOB, CAROL = 61_001, 61_002, 61_003
SCRIPTS = {ALICE: "alices_model", BOB: "bobs_secret"}
# The system's Python can be run by any user.
PYTHON = "/usr/bin/python3"
ASK = """
import contextlib, socket, sys
client = socket.socket(socket.AF_UNIX)
client.connect("\\0" + sys.argv[1])
with contextlib.suppress(BrokenPipeError):
    client.sendall(sys.argv[2].encode() + b"\\n")
reply, descriptors, *_ = socket.recv_fds(client, 1 << 20, 1)
rest = b"" if reply.endswith(b"\\n") else client.recv(1 << 20)
print(len(descriptors), (reply + rest).decode().strip())
"""
SCRAPE = """
import http.client, sys
client = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
client.request("GET", "/metrics")
print(client.getresponse().read().decode())
"""


def as_user(uid):
    return {"user": uid, "group": uid, "extra_groups": [], "cwd": "/"}


@pytest.fixture
def host(rig, node, launch, puppet_program, public_folder):
    """Starts the service with its flags. Both jobs are Slurm's, and share one CPU."""
    folder = shutil.copytree(puppet_program.parent, public_folder / "job")
    folder.chmod(0o755)
    reader, cpu = shutil.copy(SYSTRACE, public_folder), min(os.sched_getaffinity(0))

    def start_job(uid, slurm_id):
        cgroup = node.folder / f"slurm/job_{slurm_id}"
        cgroup.mkdir(parents=True)

        def enter():
            (cgroup / "cgroup.procs").write_text("0")
            os.sched_setaffinity(0, [cpu])
            os.nice(10)
            os.setuid(uid)

        program = shutil.copy(folder / "puppet", folder / SCRIPTS[uid])
        return launch(port=slurm_id, program=program, preexec_fn=enter)

    def start(*flags):
        jobs = {ALICE: start_job(ALICE, 7), BOB: start_job(BOB, 8)}
        service = rig.discover(node, "--metrics=127.0.0.1:0", *flags, output=public_folder / "out")
        service.wait_until_traced(*jobs.values())

        def systrace(uid, *words):
            return run(reader, *words, **as_user(uid))

        def output(uid, *words):
            return output_of(reader, *words, **as_user(uid))

        return SimpleNamespace(
            service=service, jobs=jobs, run=systrace, output=output, cpu=cpu, start_job=start_job
        )

    return start


def test_an_owner_needs_no_sudo_and_no_path_and_learns_no_name_of_anothers(
    rig, host, public_folder
):
    host = host()
    hog = shutil.copy("/bin/sh", public_folder / "bobs_hog")
    hog = rig.start(hog, "-c", "while :; do :; done", **as_user(BOB))
    os.sched_setaffinity(hog.pid, [host.cpu])
    export = ["export", "--format=jsonl", "--output=-"]

    def has_waited_for_the_hog(uid):
        host.jobs[uid].ask("train 20")
        return f'"neighbour_pid":{hog.pid}' in host.output(uid, *export)

    wait_for(lambda: all(map(has_waited_for_the_hog, SCRIPTS)), "waits for the CPU")
    hog.kill()
    assert "bobs_hog" in host.output(BOB, *export)
    for words in (["top"], ["report"], ["stacks"], ["dump"], ["jobs"], export):
        for uid, other in [(ALICE, "bobs_"), (BOB, "alices_")]:
            text = host.output(uid, *words)
            assert str(host.jobs[uid].pid) in text or SCRIPTS[uid] in text, words
            assert other not in text, words
    assert "another user's process" in host.output(ALICE, *export)
    assert SCRIPTS[ALICE] in host.output(ALICE, "dump", "--pid", host.jobs[ALICE].pid)
    assert json.loads(host.output(ALICE, "status", "--json"))["pids"] == [host.jobs[ALICE].pid]
    assert [it["id"] for it in json.loads(host.output(BOB, "jobs", "--json"))["jobs"]] == ["8"]
    assert "no job of yours" in host.run(CAROL, "report").stderr
    for words in (["report", "--job=8"], ["top", "--job=8"], ["dump", "-p", host.jobs[BOB].pid]):
        result = host.run(ALICE, *words)
        assert result.returncode == 2 and "bobs_" not in result.stderr, words
    assert SCRIPTS[BOB] in host.output(0, "report", "--job=8")
    assert SCRIPTS[BOB] not in output_of(SYSTRACE, "report", host.service.output, "--job=7")

    host.jobs[ALICE].finish()
    wait_for(lambda: "ended" in host.output(ALICE, "jobs"), "the recording to end")
    assert "has ended" in host.run(ALICE, "dump").stderr
    latest = host.start_job(ALICE, 9)
    host.service.wait_until_traced(latest)
    pids = [
        json.loads(host.output(ALICE, "report", "--json", *it))["ranks"][0]["pid"]
        for it in ([], ["--job=7"])
    ]
    assert pids == [latest.pid, host.jobs[ALICE].pid]


def test_files_the_socket_and_the_metrics_keep_one_user_from_anothers_job(host):
    host = host()
    service = host.service
    assert run("ls", service.output, **as_user(ALICE)).returncode != 0
    pattern = rf"@(systrace-control/{service.process.pid}-\d+)"
    address = re.search(pattern, Path("/proc/net/unix").read_text())[1]
    hers, his = (
        json.loads(host.output(it, "jobs", "--json"))["jobs"][0]["recording"] for it in SCRIPTS
    )

    def ask(command, path):
        request = json.dumps({"command": command, "path": path})
        return output_of(PYTHON, "-c", ASK, address, request, **as_user(ALICE)).strip()

    ledger = "ledger-000001.seg"
    assert ask("open", f"{hers}/{ledger}").startswith("1 ") and ledger in ask("list", hers)
    for path in (his, f"{hers}/../{his}", f"{service.output}/{his}", ""):
        assert ask("open", f"{path}/{ledger}") == ask("list", path) == '0 "not_found"', path

    become = ["setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups"]
    request = [PYTHON, "-c", ASK, address, json.dumps({"command": "jobs"})]
    assert "another user's" in run("unshare", "--pid", "--fork", *become, *request).stdout

    port = int(re.search(r"127.0.0.1:(\d+)/metrics", service.messages())[1])
    for job in host.jobs.values():
        job.ask("train 5")
    wait_for(lambda: all(it in get(port, "/metrics") for it in SCRIPTS.values()), "both jobs")
    for uid, expected in [(ALICE, {SCRIPTS[ALICE], "job 8"}), (CAROL, {"job 7", "job 8"})]:
        text = output_of(PYTHON, "-c", SCRAPE, port, **as_user(uid))
        assert set(re.findall('script="(.*?)"', text)) == expected


def test_an_owner_opens_windows_on_their_own_job_within_the_limits(host):
    host = host("--user-windows=IO-Calls, tensors", "--max-user-window=10min")

    def state(uid):
        collectors = json.loads(host.output(uid, "status", "--json"))["collectors"]
        return next(it["state"] for it in collectors if it["name"] == "io-calls")

    assert "is on for 10m" in host.output(ALICE, "enable", "io-calls", "duration=600")
    host.output(BOB, "disable", "io-calls")
    assert (state(ALICE), state(BOB)) == ("on", "off")
    for uid, words, reason in [
        (ALICE, ["enable", "io-calls", "duration=601"], "up to 10m"),
        (ALICE, ["enable", "io-calls", "Duration=0"], "up to 10m"),
        (ALICE, ["enable", "api"], "choose one of io-calls, tensors"),
        (ALICE, ["disable", "sched"], "only root"),
        (ALICE, ["enable", "tensors", "--job=8"], "no job `8`"),
        (ALICE, ["enable", "tensors", f"pid={host.jobs[BOB].pid}"], "follows no process"),
        (CAROL, ["enable", "tensors"], "no job of yours"),
        (0, ["enable", "ftrace", "events=sched:*"], "names other users' processes"),
    ]:
        result = host.run(uid, *words)
        assert result.returncode == 2 and reason in result.stderr, result.stderr


def test_what_was_recorded_without_user_access_stays_closed(rig, node, host):
    host = host("--no-user-access")
    assert host.run(ALICE, "report").returncode == host.run(ALICE, "top").returncode == 2
    host.service.stop()
    rig.discover(node, output=host.service.output)
    assert len(host.service.recordings()) == 4
    assert len(json.loads(host.output(ALICE, "jobs", "--json"))["jobs"]) == 1
