"""Cgroups of either version for a test's own processes, below the one that the tests run in."""

import contextlib
import os
import tempfile
from pathlib import Path

from harness import wait_for

MOUNTS = Path("/sys/fs/cgroup")
# In version 2, a cgroup that sets limits for its children may hold no process, so those move here.
LEAF = "systrace-tests"


def own_paths():
    """By controller. That of version 2 has the empty name."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return {name: path for _, names, path in lines for name in names.split(",")}


def enable(folder, controller):
    """Lets the children of a version 2 cgroup use a controller."""
    offered = (folder / "cgroup.controllers").read_text().split()
    assert controller in offered, f"these tests need the {controller} controller in {folder}"

    def is_enabled():
        # Only the root has no type, and it may hold processes.
        if (folder / "cgroup.type").exists():
            (folder / LEAF).mkdir(exist_ok=True)
            for pid in (folder / "cgroup.procs").read_text().split():
                with contextlib.suppress(ProcessLookupError):
                    (folder / LEAF / "cgroup.procs").write_text(pid)
        # It is busy if one of those had just forked.
        with contextlib.suppress(OSError):
            return (folder / "cgroup.subtree_control").write_text(f"+{controller}")

    wait_for(is_enabled, f"the {controller} controller in {folder}")


def whole_disk(path):
    """The numbers of the disk that holds a file. A partition takes no limits."""
    number = path.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    assert device.exists(), f"these tests need {path} to be on a block device: set TMPDIR"
    disk = device.parent if (device / "partition").exists() else device
    return (disk / "dev").read_text().strip()


class Cgroup:
    def __init__(self, controller):
        """`controller` is named as in version 1."""
        self.is_v2 = (MOUNTS / "cgroup.controllers").exists()
        if self.is_v2:
            own = own_paths()[""].removesuffix(LEAF)
            parent = Path(f"{MOUNTS}{own}")
            # That one only groups processes, which any version 2 cgroup does.
            if controller != "pids":
                enable(parent, "io" if controller == "blkio" else controller)
        else:
            own = own_paths()[controller]
            parent = f"{MOUNTS}/{controller}{own}"
        self.folder = Path(tempfile.mkdtemp(prefix="systrace-test-", dir=parent))
        self.name = os.path.join(own, self.folder.name)

    def set(self, name, value):
        (self.folder / name).write_text(str(value))
        return self

    def limit_cpu(self, percent):
        return self.set("cpu.max" if self.is_v2 else "cpu.cfs_quota_us", 1000 * percent)

    def limit_memory(self, size):
        """With no swap to fall back on."""
        no_swap = "memory.swap.max" if self.is_v2 else "memory.swappiness"
        if (self.folder / no_swap).exists():
            self.set(no_swap, 0)
        return self.set("memory.max" if self.is_v2 else "memory.limit_in_bytes", size)

    def limit_reads(self, path, bytes_per_second):
        if self.is_v2:
            return self.set("io.max", f"{whole_disk(path)} rbps={bytes_per_second}")
        return self.set("blkio.throttle.read_bps_device", f"{whole_disk(path)} {bytes_per_second}")

    def add(self, process):
        return self.set("cgroup.procs", process.pid)

    def enter(self):
        """For `preexec_fn`."""
        self.set("cgroup.procs", 0)

    def remove(self):
        def is_removed():
            with contextlib.suppress(OSError):
                for folder, _, _ in os.walk(self.folder, topdown=False):
                    os.rmdir(folder)
            return not self.folder.exists()

        wait_for(is_removed, "a cgroup to empty")
