"""How soon the service traces a new job, and what it costs a node that has none."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rig import Daemon, row, stream

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import cgroups  # noqa: E402

STARTS = 5
IDLE_S = 60
# As on a busy node. The young are looked at on every tick, so they are left to age first.
BYSTANDERS, YOUTH_S = 300, 31
CPUS = 320
PER_CPU_ARRAY = "6"
JOB = """
import ctypes, importlib.util, os, time
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
ctypes.CDLL(f"{folder}/lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
ctypes.CDLL(f"{folder}/lib/libtorch_cpu.so")
print(time.time_ns(), flush=True)
import torch
input()
"""


def measure(folders: Iterator[Path]) -> None:
    node = cgroups.Cgroup("pids")
    sleep = ["sleep", "1000"]
    others = [subprocess.Popen(sleep, preexec_fn=node.enter) for _ in range(BYSTANDERS)]
    service = Daemon(None, next(folders), "--discover", f"--cgroup={node.folder}")
    try:
        time.sleep(YOUTH_S)
        before = service.cpu_seconds()
        time.sleep(IDLE_S)
        share = (service.cpu_seconds() - before) / IDLE_S
        row(f"Idle, beside {BYSTANDERS} processes: CPU", f"{share:.3%} of a core", "0.1%")
        row("Idle: peak memory", f"{service.peak_megabytes():.0f} MB", "30 MB")
        worst = max(delay(service, node) for _ in range(STARTS))
        row("From loading `libtorch_cpu.so` to its probes", f"{worst:.2f} s", "2 s")
    finally:
        service.process.terminate()
        service.process.communicate()
        for process in others:
            process.terminate()
            process.wait()
        node.remove()
    buffers(next(folders))


def delay(service: Daemon, node: cgroups.Cgroup) -> float:
    pipe, command = subprocess.PIPE, [sys.executable, "-c", JOB]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, preexec_fn=node.enter) as job:
        assert job.stdout
        loaded_ns = int(job.stdout.readline())
        service.expect("tracing ")
        seconds = (time.time_ns() - loaded_ns) / 1e9
        job.communicate(b"\n")
    while not stream(service.process.stderr).readline().startswith("recorded "):
        pass
    return seconds


def buffers(folder: Path) -> None:
    """The daemon is told that there are that many CPUs, and sizes its maps for them."""
    possible = folder.with_name("possible")
    possible.write_text(f"0-{CPUS - 1}\n")
    script = f'mount --bind {possible} /sys/devices/system/cpu/possible; exec "$@"'
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        daemon = Daemon(job.pid, folder, before=("unshare", "--mount", "sh", "-ec", script, "-"))
        charges = {}
        for path in Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir():
            try:
                facts = dict(re.findall(r"(\w+):\s+(\d+)", path.read_text()))
            except FileNotFoundError:
                continue  # A file that the daemon has closed since. Its maps stay open.
            if "map_type" in facts:
                # The kernel knows the true number.
                scale = CPUS / (os.cpu_count() or 1) if facts["map_type"] == PER_CPU_ARRAY else 1
                charges[facts["map_id"]] = int(facts["memlock"]) * scale
        maps, own = sum(charges.values()) / 1e6, daemon.peak_megabytes()
        daemon.stop()
    row(
        f"A recorder's maps for {CPUS} CPUs, and its own memory",
        f"{maps:.0f} + {own:.0f} MB",
        "250 MB",
    )
