"""Steps that stall in known ways. Each line of input is evaluated, and answered.

Steps need an argument: the folder with the stand-in libraries. A stall returns the seconds that
it was held up for, by its own clock.
"""

import concurrent.futures
import contextlib
import ctypes
import json
import mmap
import os
import queue
import select
import socket
import sys
import threading
import time

for folder in sys.argv[1:]:
    framework = ctypes.CDLL(os.path.join(folder, "libc10_cuda.so"))
    framework.begin_range.restype = ctypes.c_void_p
libc, libc_with_the_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
STALL_S, MIB = 0.1, 1 << 20
chores = queue.SimpleQueue()
helper = threading.Thread(target=lambda: [chore() for chore in iter(chores.get, None)], daemon=True)
helper.start()


def end_step():
    framework.end_range(ctypes.c_void_p(framework.begin_range(b"Optimizer.step#SGD.step")))


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def train(stall, *arguments, steps=4):
    """Returns the mean milliseconds of the stall."""
    end_step()
    seconds = 0
    for _ in range(steps):
        seconds += stall(*arguments)
        end_step()
    return 1000 * seconds / steps


def off_cpu(action, *arguments):
    began = time.perf_counter() - time.thread_time()
    action(*arguments)
    return time.perf_counter() - time.thread_time() - began


def hog_the_gil():
    libc_with_the_gil.usleep(int(2e6 * STALL_S))  # The line that hogs.


def gil():
    chores.put(hog_the_gil)
    return off_cpu(libc.usleep, int(1e6 * STALL_S)) - STALL_S


def contend(take, let_go):
    is_taken = threading.Event()

    def hold():
        take()
        is_taken.set()
        time.sleep(STALL_S)
        let_go()  # The line that lets go.

    chores.put(hold)
    is_taken.wait()
    seconds = off_cpu(take)
    let_go()
    return seconds


def python_lock():
    lock = threading.Lock()
    return contend(lambda: lock.acquire(), lock.release)


def pthread_lock(take, let_go, initial=0):
    lock = (ctypes.c_long * 8)(initial)
    return contend(lambda: getattr(libc, take)(lock), lambda: getattr(libc, let_go)(lock))


def hang_on_a_mutex():
    lock, is_taken = (ctypes.c_long * 8)(), threading.Event()
    chores.put(lambda: (libc.pthread_mutex_lock(lock), is_taken.set()))
    is_taken.wait()
    print(flush=True)
    libc.pthread_mutex_lock(lock)


def idle():
    """Workers of several kinds wait for work, and this thread for them and for a socket."""
    jobs, event = queue.Queue(), threading.Event()
    workers = [threading.Thread(target=target) for target in (jobs.get, event.wait)]
    near, far = socket.socketpair()
    with concurrent.futures.ThreadPoolExecutor(1) as pool, near, far:
        for worker in workers:
            worker.start()
        pool.submit(time.sleep, 0.01).result()
        chores.put(lambda: (time.sleep(0.02), far.send(b"x")))
        os.read(near.fileno(), 1)
    jobs.put(1)
    event.set()
    for worker in workers:
        worker.join()
    return 0


def make_file(name, size):
    with open(name, "wb") as file:
        file.write(os.urandom(size))
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def uncached(name):
    with open(name, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        yield file


def read_file(name):
    with uncached(name) as file:
        return off_cpu(file.read, MIB)


def read_in_a_worker(name):
    if (child := os.fork()) == 0:
        time.sleep(0.3)
        read_file(name)
        time.sleep(0.3)
        os._exit(0)
    return os.waitpid(child, 0)[1]


def read_mapping(name):
    with uncached(name) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        return off_cpu(lambda: sum(pages[at] for at in range(0, len(pages), 4096)))


def read_fifo(name):
    def feed():
        time.sleep(STALL_S)
        with open(name, "w") as fifo:
            time.sleep(STALL_S)
            fifo.write("x")

    chores.put(feed)
    with open(name, "rb", buffering=0) as fifo:
        return fifo.read(77) and 0


def reclaim(cgroup):
    """Fills the page cache from a file's holes, and has the kernel empty it on this thread."""
    with open("holes", "w+b", buffering=0) as file:
        file.truncate(512 * MIB)
        # Without readahead the pages are small, and take longer to reclaim.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        while file.read(MIB):
            pass
    is_v2 = os.path.exists(f"{cgroup}/memory.high")
    with open(f"{cgroup}/memory.{'high' if is_v2 else 'force_empty'}", "wb", 0) as control:
        began = time.perf_counter()
        control.write(b"16M")
        stall = time.perf_counter() - began
        if is_v2:
            control.write(b"max")
    return stall


def swap_in(cgroup):
    global swapped
    swapped = bytearray(b"x" * 4 * MIB)
    for _ in range(4):
        with contextlib.suppress(OSError), open(f"{cgroup}/memory.reclaim", "wb", 0) as control:
            control.write(b"32M")
        time.sleep(0.2)
    return sum(swapped[::4096])


def storm(seconds):
    """Two threads hand two locks back and forth. Steps go on meanwhile."""
    ping, pong, end = threading.Lock(), threading.Lock(), time.monotonic() + seconds
    ping.acquire(), pong.acquire()
    is_over = False

    def answer():
        while ping.acquire() and not is_over:
            pong.release()

    chores.put(answer)
    while time.monotonic() < end:
        for _ in range(2000):
            ping.release(), pong.acquire()
        end_step()
    is_over = True
    ping.release()


def until_told(stall):
    """Steps until there is more input."""
    while not select.select([sys.stdin], [], [], 0)[0]:
        stall()
        end_step()


def work():
    spin(0.02)
    time.sleep(0.002)


def read_forever(name):
    while True:
        read_file(name)
        time.sleep(0.05)  # The line that naps.


def deadlock():
    """The helper waits first, while this thread still steps."""
    first, second = ((ctypes.c_long * 8)() for _ in range(2))
    libc.pthread_mutex_lock(first)
    chores.put(lambda: (libc.pthread_mutex_lock(second), libc.pthread_mutex_lock(first)))
    train(off_cpu, work, steps=20)
    libc.pthread_mutex_lock(second)


def hand_over(count):
    """Each call lets go of the GIL, and takes it again."""
    return [libc.getpid() for _ in range(count)][0]


print(flush=True)
# The daemon reads a frame's names a moment later, so its code must outlive its line.
orders = []
for line in iter(sys.stdin.buffer.raw.readline, b""):
    orders.append(compile(line.strip(), "<string>", "eval"))
    print(json.dumps(eval(orders[-1]), default=str), flush=True)
