"""Builds the stand-in libraries: the real file names and signatures, and no frame pointers."""

import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
DEVICE = "libdevice.so"
# Each library's source, and then what it links with or is compiled with. Those come first.
LIBRARIES = {
    DEVICE: ["device.cpp"],
    "libtorch_cpu.so": ["torch.cpp"],
    "libc10_cuda.so": ["c10_cuda.cpp", "libtorch_cpu.so"],
    "libhsa-runtime64.so.1": ["hsa.cpp", DEVICE],
    "libamdhip64.so": ["hip.cpp", DEVICE, "libhsa-runtime64.so.1"],
    "librccl.so.1": ["nccl.cpp", DEVICE, "libamdhip64.so", '-DALLOCATOR="hipMalloc"'],
    "libroctx64.so.4": ["markers.cpp"],
    "libcuda.so.1": ["cuda_driver.cpp", DEVICE],
    "libcudart.so.13": ["cudart.cpp", DEVICE, "libcuda.so.1"],
    "libnccl.so.2": ["nccl.cpp", DEVICE, "libcuda.so.1", '-DALLOCATOR="cuMemAlloc_v2"'],
    "libnvToolsExt.so.1": ["markers.cpp"],
    "libascend_hal.so": ["hal.cpp", DEVICE],
    "libacl_rt_impl.so": ["acl_impl.cpp", DEVICE, "libascend_hal.so"],
    "libascendcl.so": ["acl.cpp", "libacl_rt_impl.so"],
    "libhccl.so": ["hccl.cpp", DEVICE, "libascend_hal.so"],
    "libnnopbase.so": ["nnopbase.cpp", "libascendcl.so"],
    "libtorch_npu.so": ["torch_npu.cpp", "libnnopbase.so", "libhccl.so"],
    "libms_tools_ext.so": ["markers.cpp"],
}
PACKAGES = Path(sysconfig.get_path("purelib"))
CONDA = Path(os.environ.get("SYSTRACE_CACHE", ""), "vendors/conda/targets/x86_64-linux")
CUDA_HEADERS = [f"-I{PACKAGES}/{it}/include" for it in ("nvidia/cu13", "triton/backends/nvidia")]
# For profilers and telemetry. Where a package has the vendor's headers, they are built with those.
TOOLS = {
    "libcupti.so.13": ["cupti.cpp", DEVICE, *CUDA_HEADERS],
    "librocprofiler-sdk.so.1": [
        "rocprofiler.cpp",
        DEVICE,
        f"-I{PACKAGES}/triton/backends/amd/include",
    ],
    "libmspti.so": ["mspti.cpp", DEVICE],
    "libnvidia-ml.so.1": ["nvml.cpp", f"-I{CONDA}/include", "-Wno-deprecated-declarations"],
    "libdcmi.so": ["dcmi.cpp"],
    "libkfd.so": ["kfd.cpp", f"-I{FOLDER}/include"],
}
# The catalog takes the first for NCCL and the second for the CUDA driver.
OPAQUE = {
    name: ["opaque.cpp", DEVICE, "-Wl,-Bsymbolic"] for name in ("libnccl-0.so", "libcuda.so.0")
}
PROFILERS = {"ascend": "libmspti.so", "cuda": "libcupti.so.13", "rocm": "librocprofiler-sdk.so.1"}


def compile_command(compiler):
    # As distributions build: functions then start with a landing pad, or sign their return address.
    hardening = "-mbranch-protection=standard" if "aarch64" in compiler else "-fcf-protection"
    return [compiler, "-O2", "-g", "-std=c++17", "-fomit-frame-pointer", hardening]


def build(folder, names=LIBRARIES, compiler="g++"):
    """Builds `names` in `folder`, with the libraries that they need."""
    builds = {}

    def start(name):
        source, *others = (LIBRARIES | TOOLS | OPAQUE)[name]
        needed = [start(other) for other in others if other in LIBRARIES]
        flags = [f"-l:{other}" if other in LIBRARIES else other for other in others]
        linking = ["-shared", "-fPIC", f"-L{folder}", "-Wl,--no-as-needed,-rpath,$ORIGIN"]
        command = [*compile_command(compiler), FOLDER / source, *linking, *flags]

        def run():
            for other in needed:
                other.result()
            if not (folder / name).exists():
                subprocess.run([*command, "-o", folder / name], check=True)

        if name not in builds:
            builds[name] = pool.submit(run)
        return builds[name]

    with ThreadPoolExecutor(2) as pool:
        for started in [start(name) for name in names]:
            started.result()
    return folder


def bridged(folder, vendor, bridge):
    """The environment in which a vendor's stand-ins in `folder` load `bridge`."""
    profiler = build(folder, [PROFILERS[vendor]]) / PROFILERS[vendor]
    loader = {
        "ascend": {"LD_PRELOAD": f"{profiler} {bridge}"},
        "cuda": {"CUDA_INJECTION64_PATH": str(bridge)},
        "rocm": {"ROCP_TOOL_LIBRARIES": str(bridge)},
    }
    return loader[vendor] | {"LD_LIBRARY_PATH": str(folder), "STAND_IN_PROFILER": profiler.name}
