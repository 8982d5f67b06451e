"""The other tools that the benchmark measures, each as something to start and stop."""

import contextlib
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from probes import Bpftrace, EmptyProbes, trapping
from rig import Daemon, Job, Tracer, children, stream

# What systrace's `sched` collector hooks, as far as an idle program can tell whose event it is.
SCHEDULER = """
tracepoint:sched:sched_switch /pid == {pid}/ {{ printf("%d %llu\\n", tid, nsecs); }}
tracepoint:sched:sched_wakeup /pid == {pid}/ {{ printf("%d %llu\\n", args->pid, nsecs); }}
"""


class Nothing:
    def __init__(self, job: Job) -> None:
        pass

    def stop(self) -> None:
        pass


class PySpy:
    def __init__(self, job: Job, output: Path, rate: int, *flags: str) -> None:
        (rank,) = children(job.pid)
        program = Path(sys.executable).with_name("py-spy")
        options = [*flags, f"--rate={rate}", f"--pid={rank}", f"--output={output}"]
        self.process = subprocess.Popen(
            [program, "record", *options], stdout=subprocess.PIPE, text=True
        )
        stream(self.process.stdout).readline()

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT)
        self.process.communicate()


class Inside:
    """One that the job starts itself. What it does on stopping is not counted."""

    def __init__(self, job: Job, order: str) -> None:
        self.job = job
        job.obey(order)

    def stop(self) -> None:
        self.job.obey("stop")


def hook(library: Path) -> Callable[[Job], Tracer]:
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "bench/hook.c", "-o", library], check=True)
    return lambda job: Inside(job, f"hook {library}")


class SameProbes:
    """Tracers at the places where the daemon puts its probes."""

    def __init__(self, folder: Path) -> None:
        with contextlib.closing(Job("tiny", 1)) as job:
            daemon = Daemon(job.pid, folder)
            self.library, self.places = trapping(children(job.pid)[0], "libtorch_cpu.so")
            daemon.stop()

    def empty(self, job: Job) -> Tracer:
        (rank,) = children(job.pid)
        return EmptyProbes(rank, self.library, self.places)

    def bpftrace(self, job: Job) -> Tracer:
        (rank,) = children(job.pid)
        action = 'printf("%d %llu\\n", tid, nsecs);'
        return Bpftrace(rank, self.library, self.places, action, SCHEDULER.format(pid=rank))
