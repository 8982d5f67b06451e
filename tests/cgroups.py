"""Version 1 cgroups for a test's own processes."""

import contextlib
import os
import tempfile
from pathlib import Path

from harness import wait_for


class Cgroup:
    def __init__(self, controller):
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        own = [path for _, controllers, path in lines if controller in controllers.split(",")]
        assert own, f"these tests need the {controller} controller of cgroup version 1"
        parent = f"/sys/fs/cgroup/{controller}{own[0]}"
        self.folder = Path(tempfile.mkdtemp(prefix="systrace-test-", dir=parent))
        self.name = os.path.join(own[0], self.folder.name)

    def set(self, name, value):
        (self.folder / name).write_text(str(value))
        return self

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
