"""Drives one vendor's runtime through ctypes. Each line of input is evaluated, and answered.

The arguments are the vendor, and the folder with its stand-in libraries.
"""

import contextlib
import ctypes
import json
import os
import queue
import random
import socket
import sys
import threading
import time
from ctypes import byref, c_char_p, c_float, c_int, c_long, c_void_p

VENDOR, FOLDER = sys.argv[1:]
STREAM = c_void_p(0x57)
MIB = 1 << 20


class UniqueId(ctypes.Structure):
    _fields_ = [("words", c_long * 16)]


def library(name):
    return ctypes.CDLL(os.path.join(FOLDER, name), ctypes.RTLD_GLOBAL)


def ints(*values):
    return (c_int * 8)(*values)


class Gpu:
    """What HIP and CUDA have alike."""

    float32, bfloat16 = 7, 9

    def call(self, name, *arguments):
        return getattr(self.runtime, self.prefix + name)(*arguments)

    def use(self, device):
        return self.call("SetDevice", device)

    def synchronize(self):
        return self.call("StreamSynchronize", STREAM)

    def copy(self, size, kind, blocking=False):
        return self.call("Memcpy" if blocking else "MemcpyAsync", 1, 2, c_long(size), kind, STREAM)

    def record_event(self):
        return self.call("EventRecord", None, STREAM)

    def find_kernel(self, name):
        handle = c_void_p()
        self.find(byref(handle), None, name.encode())
        return handle

    def launch(self, handle):
        return self.launch_by_handle(handle, 1, 1, 1, 64, 1, 1, 0, STREAM, None, None)

    def connect(self, number, ranks, rank):
        comm = c_void_p()
        unique = UniqueId((c_long * 16)(number))
        assert self.collectives.ncclCommInitRank(byref(comm), ranks, unique, rank) == 0
        return comm

    def collective(self, name, *arguments):
        return getattr(self.collectives, "nccl" + name)(*arguments)


class Rocm(Gpu):
    prefix = "hip"

    def __init__(self):
        if "ROCP_TOOL_LIBRARIES" in os.environ:
            library("librocprofiler-sdk.so.1").load_tools()
        hip = self.runtime = library("libamdhip64.so")
        self.collectives, self.markers = library("librccl.so.1"), library("libroctx64.so.4")
        self.find, self.launch_by_handle = hip.hipModuleGetFunction, hip.hipModuleLaunchKernel
        # The space, how to allocate, with what after the size, and how to free.
        self.ways = [
            ("device", hip.hipMalloc, [], hip.hipFree),
            ("device", hip.hipMallocAsync, [STREAM], hip.hipFreeAsync),
            ("device", hip.hipMallocManaged, [1], hip.hipFree),
            ("device", hip.hipMemCreate, [ints(1, 0, 1, 2), 0], hip.hipMemRelease),
            ("pinned", hip.hipHostMalloc, [0], hip.hipHostFree),
        ]


class Cuda(Gpu):
    prefix = "cuda"

    def __init__(self):
        driver, cuda = library("libcuda.so.1"), library("libcudart.so.13")
        self.runtime = cuda
        driver.cuInit(0)
        self.collectives, self.markers = library("libnccl.so.2"), library("libnvToolsExt.so.1")
        self.find, self.launch_by_handle = driver.cuModuleGetFunction, driver.cuLaunchKernel
        self.ways = [
            ("device", cuda.cudaMalloc, [], cuda.cudaFree),
            ("device", cuda.cudaMallocAsync, [STREAM], cuda.cudaFreeAsync),
            ("device", cuda.cudaMallocManaged, [1], cuda.cudaFree),
            ("device", driver.cuMemAlloc_v2, [], driver.cuMemFree_v2),
            ("device", driver.cuMemCreate, [ints(1, 0, 1, 2), 0], driver.cuMemRelease),
            ("pinned", cuda.cudaHostAlloc, [0], cuda.cudaFreeHost),
        ]


class Ascend:
    float32, bfloat16 = 4, 11

    def __init__(self):
        hal, acl = library("libascend_hal.so"), library("libascendcl.so")
        self.runtime, self.hal, self.queue = acl, hal, library("libtorch_npu.so")
        self.collectives, self.markers = library("libhccl.so"), library("libms_tools_ext.so")
        self.use = acl.aclrtSetDevice
        self.ways = [
            ("device", acl.aclrtMallocAlign32, [0], acl.aclrtFree),
            ("device", acl.aclrtMalloc, [0], acl.aclrtFree),
            ("device", acl.aclrtMallocCached, [0], acl.aclrtFree),
            ("device", acl.aclrtMemPoolMallocAsync, [None, STREAM], acl.aclrtMemPoolFreeAsync),
            ("device", acl.aclrtMallocPhysical, [ints(0, 0, 0, 2, 1), 0], acl.aclrtFreePhysical),
            ("device", hal.halMemAlloc, [c_long(45 << 56 | 1 << 10 | 2)], hal.halMemFree),
            ("device", hal.halMemCreate, [ints(1, 2, 45), 0], hal.halMemRelease),
            ("pinned", hal.halMemAlloc, [c_long(7 << 56 | 2 << 10)], hal.halMemFree),
            ("pinned", acl.aclrtMallocHost, [], acl.aclrtFreeHost),
        ]

    def synchronize(self):
        return self.runtime.aclrtSynchronizeStream(STREAM)

    def copy(self, size, kind, blocking=False):
        copy = self.runtime.aclrtMemcpy if blocking else self.runtime.aclrtMemcpyAsync
        return copy(1, c_long(1 << 40), 2, c_long(size), kind, STREAM)

    def record_event(self):
        return self.runtime.aclrtRecordEvent(None, STREAM)

    def find_kernel(self, name):
        handle = c_void_p()
        self.runtime.aclrtBinaryGetFunction(None, name.encode(), byref(handle))
        return handle

    def launch(self, handle):
        return self.runtime.aclrtLaunchKernel(handle, 8, None, 0, STREAM)

    def connect(self, number, ranks, rank):
        comm, root = c_void_p(), b"127.0.0.1".ljust(72, b"\0") + str(number).encode()
        root = ctypes.create_string_buffer(root, 4108)
        assert self.collectives.HcclCommInitRootInfo(ranks, root, rank, byref(comm)) == 0
        return comm

    def collective(self, name, *arguments):
        return getattr(self.collectives, "Hccl" + name)(*arguments)


def load():
    global vendor
    vendor = {"ascend": Ascend, "cuda": Cuda, "rocm": Rocm}[VENDOR]()


def allocate(size, way=0):
    """Returns the status and the address."""
    _, function, rest, _ = vendor.ways[way]
    address = c_void_p()
    return function(byref(address), c_long(size), *rest), address.value


def free(address, way=0):
    return vendor.ways[way][3](c_void_p(address), STREAM)


def churn(threads, rounds):
    """Each thread frees what others allocated. Returns the blocks that are left."""
    shared, kept = queue.SimpleQueue(), []

    def work(seed):
        chance = random.Random(seed)
        vendor.use(2)
        for _ in range(rounds):
            way, size = chance.randrange(len(vendor.ways)), chance.randrange(1, 1000)
            status, address = allocate(size, way)
            assert status == 0
            if chance.random() < 0.05:
                kept.append([vendor.ways[way][0], address, size])
            else:
                shared.put((address, way))
                assert free(*shared.get()) == 0

    workers = [threading.Thread(target=work, args=(seed,)) for seed in range(threads)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return kept


framework = library("libc10_cuda.so")
framework.new_tensor.restype = framework.begin_range.restype = c_void_p


class Tensor:
    def __init__(self, size):
        self.address = framework.new_tensor(c_long(size), 2, vendor.ways[0][1])

    def __del__(self):
        framework.delete_tensor(c_void_p(self.address))


@contextlib.contextmanager
def stage(name):
    handle = framework.begin_range(name.encode())
    yield
    framework.end_range(c_void_p(handle))


def within(name, action):
    with stage(name):
        return action()


def end_step():
    with stage("Optimizer.step#SGD.step"):
        pass


history, cache, weights = [], [], []


def train(steps):
    """One line leaks. Others hold more, warm up, vary, or happen to be the one that needs room."""
    weights.extend(Tensor(MIB) for _ in range(0 if weights else 64))
    for step in range(steps):
        with stage("DistributedDataParallel.forward"):
            history.append(Tensor(1000))  # The line that leaks.
            if step < 5:
                cache.append(Tensor(MIB))
            batch = [Tensor(MIB) for _ in range(1 + step * 7 % 5)]
            activations = [Tensor(MIB // 2) for _ in range(6)]  # The line that grows the pool.
        del activations
        end_step()
    return len(batch)


def all_reduce(comm, count, dtype, value=None):
    buffer = None if value is None else byref(value)
    return vendor.collective("AllReduce", buffer, buffer, c_long(count), dtype, 0, comm, STREAM)


def train_together(comms, steps, lag_s=0, marks_steps=True):
    """Steps are all alike, so that only their times tell them apart. Returns the last sum."""
    value = c_float()
    for _ in range(steps):
        time.sleep(lag_s)
        value.value = 1 + int(os.environ["RANK"])
        all_reduce(comms[0], 1000, vendor.float32, value)
        all_reduce(comms[0], 1000, vendor.float32)
        all_reduce(comms[1], 64, vendor.bfloat16)
        vendor.synchronize()
        if marks_steps:
            end_step()
    return value.value


def prepare(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(20_000))  # blame: host


def call(name, *numbers, of="libdevice.so"):
    """Calls one of a stand-in's own functions, which no vendor has."""
    function = getattr(library(of), name)
    function.restype = c_long
    return function(*[c_long(each) if isinstance(each, int) else each for each in numbers])


def call_profiler(name, *numbers):
    return call(name, *numbers, of=os.environ["STAND_IN_PROFILER"])


def give_work(comm, steps):
    """Each step has a kernel, three copies and a collective. Returns what a profiler has seen."""
    for _ in range(steps):
        call("occupy_stream", STREAM, 2000)
        for size in (1000, 1001, 1002):
            call("upload", STREAM, size)
        all_reduce(comm, 1000, vendor.float32)
        vendor.synchronize()
        end_step()
    return call("observed_count"), call("observed_ns")


def flood(per_second, seconds):
    began = time.monotonic()
    for tick in range(100 * seconds):
        call("flood", per_second // 100)
        time.sleep(max(0, began + (tick + 1) / 100 - time.monotonic()))
    return call("observed_count")


def fork_and_exit():
    """The child ends as C programs do, by way of its exit handlers."""
    if not (child := os.fork()):
        ctypes.CDLL(None).exit(7)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run_ahead(comm, steps, onset, kernel_s, host_s=0, device_s=0):
    """From step `onset`, the host or the device takes longer. Each step ends with a wait."""
    device = library("libdevice.so")
    for step in range(steps):
        prepare(host_s * (step >= onset))
        kernel_us = 1e6 * (kernel_s + device_s * (step >= onset))
        device.occupy_stream(STREAM, c_long(int(0.85 * kernel_us)))
        all_reduce(comm, 1000, vendor.float32)
        # The optimizer's update.
        device.occupy_stream(STREAM, c_long(int(0.15 * kernel_us)))
        vendor.synchronize()
        end_step()


def replay(steps):
    """A step is captured as one graph, after an eager one that stands for the warm-up."""
    end_step()
    for _ in range(steps):
        call("occupy_stream", STREAM, 2000)
        vendor.call("GraphLaunch", c_void_p(0x6A), STREAM)
        vendor.synchronize()


def fill_the_queue(comm, steps, onset, host_s=0, kernel_us=3000):
    """The host never waits but in launches. From step `onset`, the arguments apply."""
    device = library("libdevice.so")
    device.set_queue_depth(c_long(24))
    for step in range(steps):
        prepare(host_s * (step >= onset))
        for _ in range(20):
            device.occupy_stream(STREAM, c_long(kernel_us if step >= onset else 3000))
            vendor.runtime.launch_scale(STREAM)
        all_reduce(comm, 1000, vendor.float32)
        end_step()
    return vendor.synchronize()


def work_between_steps(steps, syncs):
    """Unless it `syncs`, the host works while its device does."""
    device = library("libdevice.so")
    device.set_queue_depth(c_long(24))
    for _ in range(steps):
        prepare(0.015)
        with stage("DistributedDataParallel.forward"):
            for _ in range(20):
                device.occupy_stream(STREAM, c_long(3000))
                vendor.runtime.launch_scale(STREAM)
        end_step()
        if syncs:
            vendor.synchronize()
    return vendor.synchronize()


def wait_for_each_kernel(steps):
    """As a job does whose launches block."""
    for _ in range(steps):
        with stage("DistributedDataParallel.forward"):
            for _ in range(4):
                prepare(0.005)
                library("libdevice.so").occupy_stream(STREAM, c_long(5000))
                vendor.synchronize()
        end_step()


def launch_slowly(steps):
    """Its launches take a fifth of the host's time, and its device keeps up."""
    device = library("libdevice.so")
    device.set_queue_depth(c_long(1))
    for _ in range(steps):
        with stage("DistributedDataParallel.forward"):
            prepare(0.032)
            device.occupy_stream(STREAM, c_long(8000))
            vendor.runtime.launch_scale(STREAM)
        end_step()


def ask_server(*address):
    with socket.create_connection(address) as connection:
        connection.send(b"?")
        return connection.recv(1)[0]


def start_backward_thread():
    """It has no name, and waits for the device in each backward."""
    global backward, serve
    tasks, done, callback = queue.SimpleQueue(), queue.SimpleQueue(), ctypes.CFUNCTYPE(None)

    @callback
    def serve():
        while tasks.get():
            call("occupy_stream", STREAM, 20_000)
            done.put(vendor.synchronize())

    def backward():
        framework.run_backward(callback(lambda: tasks.put(True) or done.get()))

    framework.start_backward_thread(serve)


def wait_for_the_device():
    library("libdevice.so").hold_stream(STREAM)
    print(flush=True)
    return vendor.synchronize()  # The line that waits.


def mark(function, *arguments):
    """Calls one of the markers' functions, which may return a range's id."""
    function = getattr(vendor.markers, function)
    function.restype = c_long
    texts = [c_char_p(each.encode()) if isinstance(each, str) else each for each in arguments]
    return function(*texts, None)


print(flush=True)
# The daemon reads a frame's names a moment later, so its code must outlive its line.
orders = []
for line in iter(sys.stdin.buffer.raw.readline, b""):
    orders.append(compile(line.strip(), "<string>", "eval"))
    print(json.dumps(eval(orders[-1]), default=str), flush=True)
