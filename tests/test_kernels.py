"""One scenario on this kernel, and on Linux 5.10 for x86-64 and for aarch64 in QEMU."""

import io
import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from harness import (
    DAEMON,
    TESTS,
    assert_steps_match,
    build_puppet,
    events,
    output_of,
    report,
    run,
    select,
)

SCENARIO = TESTS / "workloads/scenario.sh"
MACHINES = {
    "x86_64": ("g++", ["-cpu", "max"], "ttyS0"),
    "aarch64": (
        "aarch64-linux-gnu-g++",
        ["-machine", "virt", "-cpu", "max,pauth-impdef=on"],
        "ttyAMA0",
    ),
}
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin LD_LIBRARY_PATH=/lib
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
cd /job && sh -e /scenario.sh /systrace-daemon
echo "status $? on $(uname -rm)"
cat daemon.log
echo BEGIN; tar c -f - out answers | gzip | xxd -p; echo END
poweroff -f
"""


def check_scenario(folder):
    recorded = events(folder / "out")
    answers = (folder / "answers").read_text().splitlines()
    times = [int(time) for time in answers[1].split()]
    assert_steps_match(
        select(recorded, role="step", rank=4), list(zip(times[::2], times[1::2], strict=True))
    )
    assert answers[2] == "backward failed"
    ends = [(span["args"]["end"], span["estimated"]) for span in select(recorded, role="backward")]
    assert ends == 6 * [("returned", False)] + [("unwound", False), ("returned", True)]
    assert select(recorded, name="on a thread", tid=int(answers[3]))

    address = int(answers[4].split()[1])
    (allocation,) = select(recorded, kind="alloc", size=4096, address=address)
    assert allocation["stack"][0]["function"].startswith("grow_pool")
    assert select(recorded, kind="free", address=address)
    (failure,) = select(recorded, kind="instant", size=1 << 40)
    assert failure["args"]["status"] == 2

    assert select(recorded, role="off_cpu", step=2) and select(recorded, role="run_queue")
    assert report(folder / "out")["lost_events"] == 0


def test_on_this_kernel(tmp_path):
    build_puppet(tmp_path)
    output_of("sh", "-e", SCENARIO, DAEMON, cwd=tmp_path)
    check_scenario(tmp_path)


def copy_libraries(program, compiler, root):
    """Copies the loader and the libraries that `program` needs from the compiler's own."""
    headers = output_of("readelf", "--dynamic", "--program-headers", program)
    loader = re.findall(r"interpreter: /(.*)\]", headers)
    for path in loader + [f"lib/{name}" for name in re.findall(r"NEEDED.*\[(.*)\]", headers)]:
        found = Path(output_of(compiler, f"-print-file-name={Path(path).name}").strip())
        if found.is_absolute() and not (root / path).exists():
            (root / path).parent.mkdir(exist_ok=True)
            copy_libraries(shutil.copy(found, root / path), compiler, root)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MACHINES)
def test_on_linux_5_10(architecture, tmp_path):
    compiler, machine, console = MACHINES[architecture]
    parts = Path(os.environ["SYSTRACE_CACHE"]) / "vm" / architecture
    root = tmp_path / "root"
    for name in ("bin", "dev", "job", "proc", "sys"):
        (root / name).mkdir(parents=True)
    shutil.copy(parts / "busybox", root / "bin")
    shutil.copy(SCENARIO, root)
    for program in (
        shutil.copy(parts / "systrace-daemon", root),
        build_puppet(root / "job", compiler),
    ):
        copy_libraries(program, compiler, root)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    output_of("sh", "-c", "find . | cpio --quiet -o -H newc >../initramfs", cwd=root)

    screen = run(
        *(f"qemu-system-{architecture}", *machine, "-accel", "tcg", "-m", "1G", "-smp", "2"),
        *("-nic", "none", "-nographic", "-no-reboot"),
        *("-kernel", parts / "vmlinuz", "-initrd", tmp_path / "initramfs"),
        *("-append", f"console={console} loglevel=1 panic=-1"),
        input="",
        errors="replace",
        timeout=500,
    ).stdout
    assert re.search(rf"status 0 on 5\.10\.\S+ {architecture}", screen), screen
    archive = bytes.fromhex(screen.partition("BEGIN\n")[2].partition("\nEND\n")[0])
    with tarfile.open(fileobj=io.BytesIO(archive)) as results:
        results.extractall(tmp_path, filter="data")
    check_scenario(tmp_path)
