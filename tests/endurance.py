"""Long runs, which the tests make briefly and the benchmark at length."""

import contextlib
import itertools
import random
import signal
import time
from pathlib import Path

import cgroups
import stand_ins
from harness import PATIENCE_S, build_puppet, report, wait_for

WINDOWS = ["api", "tensors", "gil-handover", "pthread", "io-calls", "counters"]
DESCRIPTORS, THREADS = 1024, 500
CROWD = (
    "[threading.Thread(target=lambda: [time.sleep(1) for _ in iter(int, 1)], daemon=True).start()"
    f" for _ in range({THREADS})] and None"
)
SHORT_LIVED = "[os.system('/bin/true') for _ in range({})], [end_step() for _ in range(10)]"


def losses(folder):
    return [path.read_text().split() for path in sorted(folder.glob("losses?"))]


def harass(rig, rounds, seed):
    """Returns the ranks' losses while daemons come and go, those of a run without, and how many
    of the daemons had got as far as tracing."""
    chance, (traced, untraced) = (
        random.Random(seed),
        (rig.folder / "traced", rig.folder / "untraced"),
    )
    traced.mkdir(), untraced.mkdir()
    job, attached = rig.torchrun("steady.py", traced, 0), 0
    wait_for(lambda: len(losses(traced)) == 2 and all(losses(traced)), "steps")
    for number in range(rounds):
        windows = [f"--enable={name}" for name in WINDOWS if chance.random() < 0.4]
        daemon = rig.daemon(
            "--pid", job.pid, "--max-disk=1MiB", "--py-func=torch@nn@Dropout@forward", *windows
        )
        # A third are ended while they load or attach.
        if number % 3:
            daemon.wait_until_tracing()
        time.sleep(chance.uniform(0, 0.8))
        daemon.process.send_signal(chance.choice([signal.SIGKILL, signal.SIGINT]))
        daemon.process.communicate()
        attached += "tracing " in daemon.messages()
        assert job.poll() is None, f"the job ended in round {number}"
    (traced / "finish").touch()
    assert job.finish() == 0
    steps = len(losses(traced)[0])
    assert rig.torchrun("steady.py", untraced, steps).wait(PATIENCE_S + steps / 10) == 0
    return losses(traced), losses(untraced), attached


def taken(pids):
    """The megabytes of heap, the descriptors and the CPU seconds of some processes."""
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    kilobytes = sum(int(text.partition("RssAnon:")[2].split()[0]) for text in statuses)
    descriptors = sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids)
    cpu_s = sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
    return kilobytes * 1024 / 1e6, descriptors, cpu_s


def soak(rig, seconds, processes, laps):
    """A service has a job with many threads and short-lived children. Other jobs come and go.

    Returns what it and that job's recorder have taken after each lap, and the report on that job.
    """
    node, puppet = cgroups.Cgroup("pids"), build_puppet(rig.folder)
    with contextlib.ExitStack() as stack:
        stack.callback(node.remove)
        stack.callback(rig.close)
        service = rig.discover(node, before=["prlimit", f"--nofile={DESCRIPTORS}"])
        seat = {"env": {"RANK": "0", "MASTER_PORT": "1"}, "preexec_fn": node.enter}
        job = rig.python(
            "accelerated.py", "cuda", stand_ins.build(rig.folder, ["libc10_cuda.so"]), **seat
        )
        job.answer()
        job.evaluate(CROWD)
        wait_for(lambda: job.pid in service.pids(), "the job to be found")
        (recording,) = service.recordings()
        own = service.process.pid
        family = [own, *map(int, Path(f"/proc/{own}/task/{own}/children").read_text().split())]
        began, ports, readings = time.monotonic(), itertools.count(2), []
        for lap in range(1, laps + 1):
            job.evaluate(SHORT_LIVED.format(processes // laps))
            seat["env"] = {"RANK": "0", "MASTER_PORT": str(next(ports))}
            brief = rig.start(puppet, **seat)
            brief.ask()
            wait_for(lambda pid=brief.pid: pid in service.pids(), "a job to be found")
            brief.ask("train 20")
            brief.kill() if lap % 2 else brief.stdin.close()
            brief.wait()
            wait_for(lambda: service.pids() == {job.pid}, "the dead to be forgotten")
            time.sleep(max(0.5, began + seconds * lap / laps - time.monotonic()))
            readings.append(taken(family))
        service.stop()
    found = report(recording)
    assert found["ranks"][0]["steps"] >= 10 * (laps - 1)
    return readings, found
