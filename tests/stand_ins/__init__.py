"""Builds the stand-in libraries: the real file names and signatures, and no frame pointers."""

import subprocess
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


def compile_command(compiler):
    # As distributions build: functions then start with a landing pad, or sign their return address.
    hardening = "-mbranch-protection=standard" if "aarch64" in compiler else "-fcf-protection"
    return [compiler, "-O2", "-g", "-std=c++17", "-fomit-frame-pointer", hardening]


def build(folder, names=LIBRARIES, compiler="g++"):
    """Builds `names` in `folder`, with the libraries that they need."""
    builds = {}

    def start(name):
        source, *others = LIBRARIES[name]
        needed = [start(other) for other in others if other in LIBRARIES]
        flags = [f"-l:{other}" if other in LIBRARIES else other for other in others]
        linking = ["-shared", "-fPIC", f"-L{folder}", "-Wl,--no-as-needed,-rpath,$ORIGIN"]
        command = [*compile_command(compiler), FOLDER / source, *linking, *flags]

        def run():
            for other in needed:
                other.result()
            subprocess.run([*command, "-o", folder / name], check=True)

        if name not in builds:
            builds[name] = pool.submit(run)
        return builds[name]

    with ThreadPoolExecutor(2) as pool:
        for started in [start(name) for name in names]:
            started.result()
    return folder
