"""One scenario on this kernel, and in QEMU on Linux 5.10 for both architectures and on 6.12."""

import io
import json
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
    build_chain,
    build_puppet,
    events,
    functions,
    is_in_order,
    output_of,
    python_frames,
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
export PATH=/bin LD_LIBRARY_PATH=/lib:$(echo /lib/*-linux-gnu):$(echo /usr/lib/*-linux-gnu)
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
programs="/systrace-daemon /usr/bin/python3.9"
cd /job && sh -e /scenario.sh $programs && sh -e /kernel.sh $programs $TRACER
echo "status $? on $(uname -rm)"
cat *.log
echo BEGIN; tar c -f - *out *answers | gzip | xxd -p; echo END
poweroff -f
"""


def check_scenario(folder):
    recorded = events(folder / "out")
    answers = (folder / "answers").read_text().splitlines()[1:]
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

    reductions = [span["args"] | span for span in select(recorded, role="collective")]
    facts = ["seq", "bytes", "stream", "group_size", "group_rank", "end", "estimated"]
    expected = [[seq, size, 0x57, 1, 0, "returned", False] for seq, size in enumerate([40, 80])]
    assert [[span[fact] for fact in facts] for span in reductions] == expected
    (buffer,) = select(recorded, kind="alloc", name="cuMemAlloc_v2")
    names = [name and name.partition("(")[0] for name in functions(buffer["stack"])]
    assert is_in_order(["all_reduce", "reduce_twice", "main"], names) and not buffer["args"]

    assert select(recorded, role="off_cpu", step=2) and select(recorded, role="run_queue")
    assert report(folder / "out")["lost_events"] == 0


def check_python(folder):
    recorded = events(folder / "python-out")
    traceback = json.loads((folder / "python-answers").read_text().splitlines()[2])
    blocked = select(recorded, kind="sample", name="blocked")
    stacks = [[s for s in blocked if python_frames(s.get("stack", [])) == traceback][-1]]
    stacks += select(recorded, role="gc")
    assert len(stacks) == 2
    for event in stacks:
        assert python_frames(event["stack"]) == traceback
        assert not [name for name in event["args"] if name.startswith("stack_")]
        names = [name and name.rpartition(".")[2] for name in functions(event["stack"])]
        assert is_in_order(["called_from_c", "middle", "call_back", "forward", "Py_RunMain"], names)
    assert stacks[0]["stack"][0]["lang"] == "kernel"

    running = select(recorded, kind="sample", name="running")
    assert any("spin" in functions(s["stack"]) and "stack_cut" not in s["args"] for s in running)
    spans = select(recorded, name="__main__@spin")
    assert [span["estimated"] for span in spans] == [False]


def check_waits(folder, has_swap):
    recorded = events(folder / "kernel-out")
    helper = json.loads((folder / "kernel-answers").read_text().splitlines()[1])[0]
    for role, function in [("gil_wait", "hog_the_gil"), ("lock_wait", "hold")]:
        waits = [wait["args"] for wait in select(recorded, role=role)]
        stacks = [w.get("holder_stack", []) for w in waits if w.get("holder_tid") == helper]
        assert any(function in functions(stack) for stack in stacks)
    (read,) = [call for call in select(recorded, name="read") if call["args"]["bytes"] == 77]
    assert read["args"].items() >= {"path": "/job/fifo", "blocked": True, "returned": 1}.items()
    assert select(recorded, role="paging", name="compaction") and select(recorded, name="cpu_ns")
    assert any("throttled" in wait["args"] for wait in select(recorded, role="run_queue"))

    is_inside = lambda call: read["start_ns"] < call["start_ns"] + 1000 < read["end_ns"]  # noqa: E731
    calls = [
        select(recorded, name=name, tid=read["tid"]) for name in ("vfs_read", "rw_verify_area")
    ]
    (outer,), (inner,) = (filter(is_inside, each) for each in calls)
    if has_swap:
        assert (
            outer["start_ns"] <= inner["start_ns"] + 1000 < inner["end_ns"] + 1e6 < outer["end_ns"]
        )
        faults = select(recorded, name="major fault")
        assert any("swap_in" in f["args"] and "swap_in" in functions(f["stack"]) for f in faults)
    else:
        assert (outer["kind"], inner["args"]["detail"]) == ("instant", "<-vfs_read")


def build_jobs(folder, compiler):
    for script in ("scripted.py", "stalls.py"):
        shutil.copy(TESTS / "workloads" / script, folder)
    build_chain(folder, compiler.replace("g++", "gcc"))
    return build_puppet(folder, compiler)


def test_on_this_kernel(tmp_path):
    build_jobs(tmp_path, "g++")
    output_of("sh", "-e", SCENARIO, DAEMON, "/usr/bin/python3", cwd=tmp_path)
    check_scenario(tmp_path)
    check_python(tmp_path)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "version"), [("x86_64", "5.10"), ("aarch64", "5.10"), ("x86_64", "6.12")]
)
def test_in_qemu(architecture, version, tmp_path):
    compiler, machine, console = MACHINES[architecture]
    # Only this one has a function graph in an instance, and a disk driver that is built in.
    is_recent = version == "6.12"
    tracer = "function_graph" if is_recent else "function"
    (tmp_path / "swap").write_bytes(bytes(64 << 20) * is_recent)
    disk = [
        "-drive",
        f"file={tmp_path}/swap,if=none,id=a,format=raw",
        "-device",
        "nvme,drive=a,serial=1",
    ]
    parts = Path(os.environ["SYSTRACE_CACHE"]) / "vm" / architecture
    root = tmp_path / "root"
    shutil.copytree(parts / "python", root, symlinks=True)
    for name in ("bin", "dev", "job", "proc", "sys"):
        (root / name).mkdir()
    shutil.copy(parts / "busybox", root / "bin")
    shutil.copy(SCENARIO, root)
    shutil.copy(TESTS / "workloads/kernel.sh", root)
    for program in (
        shutil.copy(parts / "systrace-daemon", root),
        build_jobs(root / "job", compiler),
        *(root / "job").glob("lib*"),
        root / "usr/bin/python3.9",
    ):
        copy_libraries(program, compiler, root)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    output_of("sh", "-c", "find . | cpio --quiet -o -H newc >../initramfs", cwd=root)

    # An x86 kernel patches its own code for each probe, which emulated CPUs had best take in turns.
    accelerator = "tcg,thread=single" if architecture == "x86_64" else "tcg"
    screen = run(
        *("timeout", "400"),
        *(f"qemu-system-{architecture}", *machine, "-accel", accelerator, "-m", "1G", "-smp", "2"),
        *("-nic", "none", "-nographic", "-no-reboot", *disk * is_recent),
        *("-kernel", parts / f"vmlinuz-{version}", "-initrd", tmp_path / "initramfs"),
        *("-append", f"console={console} loglevel=3 oops=panic panic=-1 TRACER={tracer}"),
        input="",
        errors="replace",
        timeout=None,
    ).stdout
    assert re.search(rf"status 0 on {version}\.\S+ {architecture}", screen), screen
    archive = bytes.fromhex(screen.partition("BEGIN\n")[2].partition("\nEND\n")[0])
    with tarfile.open(fileobj=io.BytesIO(archive)) as results:
        results.extractall(tmp_path, filter="data")
    check_scenario(tmp_path)
    check_python(tmp_path)
    check_waits(tmp_path, has_swap=is_recent)
