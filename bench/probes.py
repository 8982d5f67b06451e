"""Probes without systrace, at the places where it puts its own."""

import ctypes
import functools
import mmap
import os
import platform
import re
import signal
import struct
import subprocess
from pathlib import Path

from rig import stream

BY_MACHINE = {"x86_64": (0xCC, 298, 321), "aarch64": (0xA0, 241, 280)}
BREAKPOINT, PERF_EVENT_OPEN, BPF = BY_MACHINE[platform.machine()]
PROG_LOAD, RAW_TRACEPOINT_OPEN, RAW_TRACEPOINT_PROGRAM = 5, 17, 17
RETURN_ZERO = bytes.fromhex("b700000000000000 9500000000000000")
PAGE = 4096
# bpftrace finds tracepoints there. The mount is its own, and ends with it.
MOUNT = 'mountpoint -q /sys/kernel/tracing || mount -t tracefs none /sys/kernel/tracing; exec "$@"'
WITH_TRACEFS = ["unshare", "--mount", "sh", "-ec", MOUNT, "-"]


def trapping(pid: int, name: str) -> tuple[Path, list[int]]:
    """The process's library of that name, and the offsets in it that trap now."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    code = re.search(rf"(\w+)-(\w+) r-xp (\w+) .* (/.*{re.escape(name)})$", maps, re.MULTILINE)
    assert code
    start, end, offset = (int(number, 16) for number in code.groups()[:3])
    library, places = Path(code[4]), []
    with (
        Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory,
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as original,
    ):
        memory.seek(start)
        for page in range(offset, offset + end - start, PAGE):
            now, was = memory.read(PAGE), original[page : page + PAGE]
            pairs = zip(now, was, strict=False) if now != was else []
            places += [page + at for at, (new, old) in enumerate(pairs) if new == BREAKPOINT != old]
    return library, places


class EmptyProbes:
    """Probes that run no program."""

    def __init__(self, pid: int, library: Path, places: list[int]) -> None:
        kind = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
        path = ctypes.create_string_buffer(bytes(library))
        self.events = []
        for place in places:
            attributes = struct.pack("II48xQQ", kind, 72, ctypes.addressof(path), place)
            event = ctypes.CDLL(None).syscall(PERF_EVENT_OPEN, attributes, pid, -1, -1, 0)
            assert event >= 0, "cannot open a uprobe"
            self.events.append(event)

    def stop(self) -> None:
        for event in self.events:
            os.close(event)


class EmptyPrograms(EmptyProbes):
    """A program that returns at once, on each of some tracepoints."""

    def __init__(self, *tracepoints: str) -> None:
        def bpf(command: int, layout: str, *fields: int | bytes) -> int:
            buffers = {it: ctypes.create_string_buffer(it) for it in fields if type(it) is bytes}
            words = [it if isinstance(it, int) else ctypes.addressof(buffers[it]) for it in fields]
            attributes = struct.pack(layout, *words)
            descriptor: int = ctypes.CDLL(None).syscall(BPF, command, attributes, len(attributes))
            assert descriptor >= 0, "cannot attach an empty program"
            return descriptor

        program = bpf(PROG_LOAD, "IIQQ", RAW_TRACEPOINT_PROGRAM, 2, RETURN_ZERO, b"GPL")
        self.events = [bpf(RAW_TRACEPOINT_OPEN, "QI", it.encode(), program) for it in tracepoints]
        os.close(program)


class Bpftrace(EmptyProbes):
    """Runs `action` at the `places` where functions start, and has empty probes at the others.

    Debian's bpftrace cannot probe inside a function.
    """

    def __init__(
        self, pid: int, library: Path, places: list[int], action: str, more: str = ""
    ) -> None:
        entries = sorted(starts_of_functions(library) & set(places))
        probes = ", ".join(f"uprobe:{library}:{place:#x}" for place in entries)
        # An interval's probe is the last that it attaches.
        program = f'interval:ms:100 /!@said/ {{ @said = 1; system("echo >&2"); }} {more}'
        program += f"{probes} {{ {action} }}"
        self.process = subprocess.Popen(
            [*WITH_TRACEFS, "bpftrace", "--unsafe", "-q", "-p", str(pid), "-e", program],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        # It complains of a limit that kernels since 5.11 do not apply.
        said = next(line for line in stream(self.process.stderr) if "RLIMIT_MEMLOCK" not in line)
        assert said == "\n", f"bpftrace said: {said}"
        super().__init__(pid, library, [place for place in places if place not in entries])

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT)
        self.process.communicate()
        super().stop()


@functools.cache
def starts_of_functions(library: Path) -> set[int]:
    """In these libraries, the address of code is its offset in the file."""
    symbols = subprocess.check_output(["nm", "--defined-only", "--no-sort", library], text=True)
    return {int(line.split()[0], 16) for line in symbols.splitlines()}
