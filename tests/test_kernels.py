"""One scenario on this kernel, and in QEMU: 5.10 for both architectures, 6.1 and 6.12."""

import json
import shutil

import pytest
import stand_ins
import virtual
from harness import (
    BRIDGE,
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
    select,
)

SCENARIO = TESTS / "workloads/scenario.sh"
GUESTS = [("aarch64", "5.10"), ("x86_64", "5.10"), ("x86_64", "6.1"), ("x86_64", "6.12")]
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
    assert is_in_order(["ncclAllReduce_impl", "reduce_twice", "main"], names) and not buffer["args"]

    assert select(recorded, role="off_cpu", step=2) and select(recorded, role="run_queue")
    assert report(folder / "out")["lost_events"] == 0


def check_python(folder):
    recorded = events(folder / "python-out")
    traceback = json.loads((folder / "python-answers").read_text().splitlines()[4])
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

    addresses, caller = json.loads((folder / "python-answers").read_text().splitlines()[3])
    scratch, *blocks = select(recorded, kind="alloc", space="device")
    assert (scratch["name"], scratch["size"]) == ("halMemAlloc", 1 << 16)
    expected = list(zip([1000, 4096, 3 << 20], addresses, strict=True))
    assert [(block["size"], block["address"]) for block in blocks] == expected
    for block in blocks:
        assert block["name"] == "aclrtMalloc" and python_frames(block["stack"])[1:] == caller
        assert "libffi" in block["stack"][0]["module"]
        assert is_in_order(["allocate_on_ascend", "Py_RunMain"], functions(block["stack"]))
    assert [free["address"] for free in select(recorded, kind="free")] == addresses[:1]

    kernels = select(recorded, role="kernel", name="kernels::multiply(float*)")
    assert [kernel["end_ns"] - kernel["start_ns"] for kernel in kernels] == 300 * [1000]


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


def build_jobs(folder, compiler, bridge):
    shutil.copy(bridge, folder)
    for script in ("scripted.py", "stalls.py"):
        shutil.copy(TESTS / "workloads" / script, folder)
    build_chain(folder, compiler.replace("g++", "gcc"))
    stand_ins.build(folder, ["libascendcl.so", "libmspti.so"], compiler)
    return build_puppet(folder, compiler)


def test_on_this_kernel(tmp_path):
    build_jobs(tmp_path, "g++", BRIDGE)
    output_of("sh", "-e", SCENARIO, DAEMON, "/usr/bin/python3", cwd=tmp_path)
    check_scenario(tmp_path)
    check_python(tmp_path)


def run_guest(architecture, version, folder):
    compiler, parts = virtual.MACHINES[architecture][0], virtual.parts_of(architecture)
    # Only this one has a function graph in an instance.
    is_recent = version == "6.12"
    (folder / "swap").write_bytes(bytes(64 << 20) * is_recent)
    disk = ["-drive", f"file={folder}/swap,if=none,id=a,format=raw"]
    disk += ["-device", "nvme,drive=a,serial=1"]
    root = shutil.copytree(parts / "userland", folder / "root", symlinks=True)
    for name in ("dev", "job", "proc", "sys"):
        (root / name).mkdir()
    shutil.copy(SCENARIO, root)
    shutil.copy(TESTS / "workloads/kernel.sh", root)
    for program in (
        shutil.copy(parts / "systrace-daemon", root),
        build_jobs(root / "job", compiler, parts / BRIDGE.name),
        *(root / "job").glob("lib*"),
        root / "usr/bin/python3.9",
    ):
        virtual.copy_libraries(program, compiler, root)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    tracer = "function_graph" if is_recent else "function"
    virtual.boot(architecture, version, root, f"TRACER={tracer}", disk * is_recent)
    return folder


@pytest.fixture(scope="module")
def guests(request, tmp_path_factory):
    """The folders of those that are to be tested, which run side by side."""
    chosen = [item for item in request.session.items if "guests" in item.fixturenames]
    with virtual.pool() as pool:
        yield {
            guest: pool.submit(run_guest, *guest, tmp_path_factory.mktemp("guest"))
            for guest in (item.callspec.params["guest"] for item in chosen)
        }


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.timeout(1000)
@pytest.mark.parametrize("guest", GUESTS, ids="-".join)
def test_in_qemu(guest, guests):
    folder = guests[guest].result()
    check_scenario(folder)
    check_python(folder)
    check_waits(folder, has_swap=guest[1] == "6.12")
