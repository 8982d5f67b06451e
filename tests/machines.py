"""A made-up host for --driver-root: stand-ins of NVML and DCMI, and files like amdgpu's."""

import time

import stand_ins

LIBRARIES = {"nvidia": "libnvidia-ml.so.1", "ascend": "libdcmi.so", "amd": "libkfd.so"}
AMD_FILES = {
    "product_name": "Stand-in <b>\x1b",
    "gpu_busy_percent": 97,
    "mem_info_vram_total": 64 << 30,
    "mem_info_vram_used": 3 << 30,
    "ras/umc_err_count": "ue: 2\nce: 99",
    "ras/gfx_err_count": "ue: 0\nce: 99",
    "hwmon/hwmon4/power1_input": 350_500_000,
    "hwmon/hwmon4/power1_cap": 750_000_000,
    "hwmon/hwmon4/temp2_input": 60_000,
    "hwmon/hwmon4/freq1_input": 1_800_000_000,
    "hwmon/hwmon4/freq2_input": 1_600_000_000,
}


class Host:
    """One with two devices."""

    def __init__(self, root, vendor, runtimes):
        self.root, self.vendor = root, vendor
        library = stand_ins.build(runtimes, [LIBRARIES[vendor]]) / LIBRARIES[vendor]
        self.options = {"env": {"STAND_IN_STATE": str(root)}}
        self.flag = f"--driver-root={root}"
        self.write("dev/kmsg", "")
        if vendor != "amd":
            (root / "usr/lib64").mkdir(parents=True)
            (root / "usr/lib64" / library.name).symlink_to(library)
            return
        self.options["env"]["LD_PRELOAD"] = str(library)
        self.write("dev/kfd", "")
        self.write("sys/module/amdgpu/version", "1.2.3")
        self.write("sys/class/kfd/kfd/topology/nodes/0/gpu_id", 0)
        for number in (0, 1):
            # In the order of their names, the second would come first.
            node = f"sys/class/kfd/kfd/topology/nodes/{9 + number}"
            self.write(f"{node}/gpu_id", 500 + number)
            self.write(f"{node}/properties", f"simd_count 4\ndrm_render_minor {128 + number}")
            files = AMD_FILES | {
                "uevent": f"DRIVER=amdgpu\nPCI_SLOT_NAME=0000:1{'ab'[number]}:00.0"
            }
            for name, value in files.items():
                self.write(f"sys/class/drm/renderD{128 + number}/device/{name}", value)

    def write(self, name, value):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(f"{value}\n")

    def log(self, line, seconds=None):
        """Adds a line to its kernel's log, by default with the present time."""
        seconds = time.clock_gettime(time.CLOCK_MONOTONIC_RAW) if seconds is None else seconds
        with (self.root / "dev/kmsg").open("a") as log:
            print(f"3,1,{int(seconds * 1e6)},-;{line}", file=log)

    def use(self, device, job):
        self.write(f"user{device}", job.pid)
        self.write(f"sys/class/kfd/kfd/proc/{job.pid}/vram_{500 + device}", 2 << 30)
        self.write(f"sys/class/kfd/kfd/proc/{job.pid}/vram_{501 - device}", 0)

    def fall_ill(self, job):
        """Device 1 does. Returns the name of what its driver reports."""
        self.write("hot1", 1)
        self.write("alarm", 79)
        with (self.root / "events501").open("a") as stream:
            stream.write(f"1 1:another job\n2 4:1\n1 {job.pid:x}:python\n")
        return {"nvidia": "Xid 79", "ascend": "error 0x4f", "amd": "memory fault"}[self.vendor]
