"""The catalog on the vendors' real libraries. With no device, their calls can only fail."""

import fnmatch
import itertools
import os
import re
import sysconfig
from pathlib import Path

import pytest
import tomli
from harness import CACHE, TESTS, events, output_of, python_frames, report, select

CATALOG = TESTS.parent / "systrace-daemon/catalog"
VENDORS = CACHE / "vendors"
PACKAGES = Path(sysconfig.get_path("purelib"))
LIBRARIES = {
    "HIP 5.2": Path("/usr/lib/x86_64-linux-gnu/libamdhip64.so.5"),
    "HSA 5.2": Path("/usr/lib/x86_64-linux-gnu/libhsa-runtime64.so.1"),
    "HIP 6.3": VENDORS / "conda/lib/libamdhip64.so.6",
    "HSA 6.3": VENDORS / "conda/lib/libhsa-runtime64.so.1",
    "cudart": PACKAGES / "nvidia/cu13/lib/libcudart.so.13",
    "CUDA driver": VENDORS / "conda/targets/x86_64-linux/lib/stubs/libcuda.so",
    "NCCL": PACKAGES / "nvidia/nccl/lib/libnccl.so.2",
    "c10_cuda": PACKAGES / "torch/lib/libc10_cuda.so",
    "torch_npu": VENDORS / "npu/torch_npu/lib/libtorch_npu.so",
}
BREAKPOINT = b"\xcc"
STREAM, HUGE = 0x57, 1 << 50


def libraries(*names):
    is_slow = lambda name: not LIBRARIES[name].is_relative_to(PACKAGES)  # noqa: E731
    each = [pytest.param(name, marks=[pytest.mark.slow] * is_slow(name)) for name in names]
    return pytest.mark.parametrize("library", each)


def probes_for(file_name):
    files = [tomli.loads(path.read_text()) for path in CATALOG.glob("*.toml")]
    return [
        probe
        for file in files
        for group in file.get("group", [])
        if any(fnmatch.fnmatch(file_name, pattern) for pattern in group.get("libraries", []))
        for probe in group["probe"]
    ]


def exports(path):
    lines = output_of("nm", "--dynamic", "--defined-only", path).splitlines()
    return {line[19:].partition("@")[0]: int(line[:16], 16) for line in lines if line[17] in "TW"}


def traps(job, path, addresses):
    """Whether each of the file's addresses holds a breakpoint in the job."""
    segments = re.findall(r"LOAD +(\w+) (\w+) \w+ (\w+) \w+ R E", output_of("readelf", "-lW", path))
    ((offset, address, _),) = [[int(number, 16) for number in each] for each in segments]
    maps = Path(f"/proc/{job.pid}/maps").read_text()
    code = re.search(rf"(\w+)-\w+ r-xp (\w+) .* {re.escape(str(path.resolve()))}\n", maps)
    bias = int(code[1], 16) - int(code[2], 16) + offset - address
    with open(f"/proc/{job.pid}/mem", "rb", buffering=0) as memory:
        return [os.pread(memory.fileno(), 1, bias + each) == BREAKPOINT for each in addresses]


@pytest.fixture
def job(rig, library):
    job = rig.python("runtime.py")
    job.answer()
    job.evaluate(f"{'map_as_code' if library == 'torch_npu' else 'load'}('{LIBRARIES[library]}')")
    if library == "HIP 6.3":
        # HIP 6 fills in each of its two dispatch tables at the first call through it.
        job.evaluate("call('hipGetDeviceCount', ...)")
        job.evaluate("call('__hipPushCallConfiguration', 1, 1, 1, 1, 0, 0)")
    return job


def record(rig, job, calls):
    """Makes each call, and returns the status of each, and what was recorded."""
    daemon = rig.trace(job, "--enable=api")
    statuses = {name: job.evaluate(f"call('{name}', {rest})") for name, rest in calls.items()}
    daemon.stop()
    assert report(daemon.output)["lost_events"] == 0
    assert all(statuses.values()), "these tests are for a machine without a device"
    return statuses, events(daemon.output)


def check_failures(statuses, recorded, expected):
    """`expected` has the one record of each call: its role or kind, and some of its fields."""
    assert not select(recorded, kind="alloc") + select(recorded, kind="free")
    for name, (sort, fields) in expected.items():
        (event,) = [
            event | event["args"]
            for event in recorded
            if name in (event["name"], event["args"].get("call"))
            and sort == (event["role"] or event["kind"])
        ]
        assert (fields | {"status": statuses[name]}).items() <= event.items()
        assert sort == "api" or python_frames(event["stack"])[0][1] == "call"


# What the catalog has for other versions, or for RCCL.
HIP_7 = "hipDrvLaunchKernelEx hipLaunchKernelExC hipLibraryGetKernel hipMemcpyBatchAsync"
ABSENT = {
    "HIP 5.2": f"""hipExtModuleLaunchKernel hipHccModuleLaunchKernel hipGetFuncBySymbol
        hipModuleLaunchCooperativeKernel hipGraphLaunch_spt hipMemcpy2DAsync_spt {HIP_7}""",
    "HIP 6.3": HIP_7,
    "HSA 5.2": """hsa_amd_vmem_handle_create hsa_amd_vmem_handle_release
        hsa_amd_memory_async_copy_on_engine""",
    "NCCL": "ncclAllReduceWithBias ncclAllToAll ncclAllToAllv ncclAlltoAllv",
}


@libraries(*[name for name in LIBRARIES if name != "c10_cuda"])
def test_each_symbol_of_the_catalog_is_probed(rig, job, library):
    path = LIBRARIES[library]
    exported = exports(path)
    patterns = {pattern for probe in probes_for(path.name) for pattern in probe["symbols"]}
    matches = {pattern: fnmatch.filter(exported, pattern) for pattern in patterns}
    absent = {pattern for pattern in patterns if not matches[pattern]}
    assert absent == set(ABSENT.get(library, "").split())
    names = [name for each in matches.values() for name in each]
    addresses = [exported[name] for name in names]

    daemon = rig.trace(job, "--enable=api")
    assert not [n for n, it in zip(names, traps(job, path, addresses), strict=True) if not it]
    daemon.stop()
    assert not any(traps(job, path, addresses))
    assert not [line for line in report(daemon.output)["unseen"] if path.stem in line]


@libraries("c10_cuda")
def test_pytorchs_usdt_probes_are_probed(rig, job, library):
    notes = output_of("readelf", "--notes", LIBRARIES[library])
    sites = re.findall(r"Name: (malloc|free)\s+Location: (\w+)", notes)
    assert {name for name, _ in sites} == {"malloc", "free"}
    rig.trace(job, "--enable=tensors")
    assert all(traps(job, LIBRARIES[library], [int(address, 16) for _, address in sites]))


@libraries("HIP 5.2", "HIP 6.3", "cudart")
def test_a_runtimes_failures_have_their_arguments(rig, job, library):
    prefix, pinned = ("cuda", "HostAlloc") if library == "cudart" else ("hip", "HostMalloc")
    device, copy = {"space": "device"}, {"bytes": 4096, "direction": "device_to_host"}
    table = {
        "Malloc": (f"..., {HUGE}", "instant", device | {"size": HUGE}),
        "MallocAsync": ("..., 11, 0", "instant", device | {"size": 11}),
        "MallocManaged": ("..., 12, 1", "instant", device | {"size": 12}),
        "MallocPitch": ("..., ..., 13, 2", "instant", device | {"size": 26}),
        pinned: ("..., 14, 0", "instant", {"space": "pinned", "size": 14}),
        "Free": ("0x1000", "instant", {}),
        "DeviceSynchronize": ("", "device_wait", {}),
        "StreamSynchronize": (f"{STREAM}", "device_wait", {"stream": STREAM}),
        "Memcpy": ("..., 0x1000, 4096, 2", "device_wait", copy),
        "MemcpyAsync": (f"..., 0x1000, 4096, 2, {STREAM}", "api", copy | {"stream": STREAM}),
        "LaunchKernel": (f"..., 1, 1, 1, 1, 0, 0, {STREAM}", "api", {"stream": STREAM}),
    }
    if prefix == "hip":
        properties = [0, 1, 6, 0, 1] if library == "HIP 5.2" else [1, 0, 1, 6]
        table["MemCreate"] = (f"..., 15, {properties}, 0", "instant", device | {"device": 6})
    results = record(rig, job, {prefix + name: row[0] for name, row in table.items()})
    check_failures(*results, {prefix + name: row[1:] for name, row in table.items()})


OTHERS = {
    "HSA": {
        "hsa_amd_memory_pool_allocate": ("1, 21, 0, ...", "instant", {"size": 21}),
        "hsa_memory_allocate": ("1, 22, ...", "instant", {"size": 22}),
        "hsa_amd_memory_pool_free": ("0x1000", "instant", {}),
        "hsa_amd_memory_async_copy": ("0, 1, 0, 2, 23, 0, 0, 1", "api", {"bytes": 23}),
    },
    "CUDA": {
        "cuMemAlloc_v2": ("..., 31", "instant", {"size": 31, "space": "device"}),
        "cuMemHostAlloc": ("..., 32, 0", "instant", {"size": 32, "space": "pinned"}),
        "cuMemCreate": ("..., 33, [1, 0, 1, 6], 0", "instant", {"space": "device", "device": 6}),
        "cuMemFree_v2": ("0x1000", "instant", {}),
        "cuStreamSynchronize": (f"{STREAM}", "device_wait", {"stream": STREAM}),
        "cuLaunchKernel": (f"..., 1, 1, 1, 1, 1, 1, 0, {STREAM}, 0, 0", "api", {"stream": STREAM}),
    },
    "NCCL": {
        "ncclAllReduce": (
            f"0, 0, 41, 9, 2, 0, {STREAM}",
            "collective",
            {"bytes": 82, "dtype": "bfloat16", "reduction": "max", "stream": STREAM},
        ),
        "ncclAllGather": (f"0, 0, 42, 7, 0, {STREAM}", "collective", {"bytes": 168}),
        "ncclReduce": (f"0, 0, 43, 0, 0, 5, 0, {STREAM}", "collective", {"root": 5, "bytes": 43}),
        "ncclBcast": (f"0, 44, 4, 6, 0, {STREAM}", "collective", {"root": 6, "bytes": 352}),
        "ncclSend": (f"0, 45, 1, 3, 0, {STREAM}", "collective", {"peer": 3, "stream": STREAM}),
    },
}


@libraries("HSA 5.2", "HSA 6.3", "CUDA driver", "NCCL")
def test_the_other_layers_failures_have_their_arguments(rig, job, library):
    table = OTHERS[library.split()[0]]
    statuses, recorded = record(rig, job, {name: row[0] for name, row in table.items()})
    check_failures(statuses, recorded, {name: row[1:] for name, row in table.items()})
    # ncclBcast calls ncclBroadcast.
    assert len(select(recorded, role="collective")) == (len(table) if library == "NCCL" else 0)


# For each key of the catalog's, what a parameter that it reads must be called.
WORDS = {
    "output": r"\*\s*\*|handle|comm",
    "address": "ptr|handle",
    "device": "device|prop",
    "communicator": "comm",
    "dtype": "type",
    "peer": "rank|info",
    "bytes": "count|width|height",
    "direction": "kind",
    "reduction": "op",
    "group_rank": "rank",
    "group_size": "nranks|num",
    "kernel": "func",
} | {word: word for word in ("size", "count", "stream", "root")}


@pytest.mark.slow
def test_ascends_arguments_are_where_its_headers_have_them():
    headers = (VENDORS / "npu/torch_npu/include/third_party").rglob("*.h")
    text = "".join(path.read_text(errors="replace") for path in headers)
    declared = re.findall(r"(?:aclError|HcclResult)\s+(\w+)\s*\(([^)]*)\)\s*;", text)
    parameters = {name: [each.lower() for each in rest.split(",")] for name, rest in declared}
    probes = probes_for("libascendcl.so") + probes_for("libhccl.so")
    assert len(probes) > 40
    for probe in probes:
        fields = [(key, at) for key, at in (probe | probe.get("args", {})).items() if key in WORDS]
        for name, (key, at) in itertools.product(probe["symbols"], fields):
            for index in re.findall(r"arg(\d+)", at):
                assert re.search(WORDS[key], parameters[name][int(index)]), (name, key)
        assert set(probe["symbols"]) <= set(parameters)
