"""Booting other kernels in QEMU, from a folder that becomes their root."""

import io
import os
import re
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import CACHE, output_of, run

MACHINES = {
    "x86_64": ("g++", ["-cpu", "max"], "ttyS0"),
    "aarch64": (
        "aarch64-linux-gnu-g++",
        ["-machine", "virt", "-cpu", "max,pauth-impdef=on"],
        "ttyAMA0",
    ),
}


def parts_of(architecture):
    return CACHE / "vm" / architecture


def copy_libraries(program, compiler, root):
    """Copies the loader and the libraries that `program` needs from the compiler's own."""
    headers = output_of("readelf", "--dynamic", "--program-headers", program)
    loader = re.findall(r"interpreter: /(.*)\]", headers)
    for path in loader + [f"lib/{name}" for name in re.findall(r"NEEDED.*\[(.*)\]", headers)]:
        found = Path(output_of(compiler, f"-print-file-name={Path(path).name}").strip())
        is_there = (root / path).exists() or (root / "job" / found.name).exists()
        if found.is_absolute() and not is_there:
            (root / path).parent.mkdir(exist_ok=True)
            copy_libraries(shutil.copy(found, root / path), compiler, root)


def boot(architecture, version, root, parameters, devices=()):
    """The guest prints `status 0 on $(uname -rm)`, and between BEGIN and END a tarball in hex.

    That is unpacked beside `root`. Returns all that it printed.
    """
    _, machine, console = MACHINES[architecture]
    output_of("sh", "-c", "find . | cpio --quiet -o -H newc >../initramfs", cwd=root)
    # A kernel patches its own code for probes and quotas. An emulated CPU with a thread of its own
    # can go on running the code from before the patch.
    accelerator = "tcg,thread=single"
    screen = run(
        *("timeout", "900"),
        *(f"qemu-system-{architecture}", *machine, "-accel", accelerator, "-m", "1G", "-smp", "2"),
        *("-nic", "none", "-nographic", "-no-reboot", *devices),
        *("-kernel", parts_of(architecture) / version / "vmlinuz"),
        *("-initrd", root.parent / "initramfs"),
        *("-append", f"console={console} loglevel=3 oops=panic panic=-1 {parameters}"),
        input="",
        errors="replace",
        timeout=None,
    ).stdout
    assert re.search(rf"status 0 on {version}\.\S+ {architecture}", screen), screen
    archive = bytes.fromhex(screen.partition("BEGIN\n")[2].partition("\nEND\n")[0])
    with tarfile.open(fileobj=io.BytesIO(archive)) as results:
        results.extractall(root.parent, filter="data")
    return screen


def pool():
    """A guest keeps about one core busy."""
    return ThreadPoolExecutor(os.cpu_count())
