"""Runs the function that each line of input names, and answers in JSON. Any Python 3.7 can run it.

A function that is to be seen at one place answers from there, and waits for a byte of input.
"""

import ctypes
import functools
import gc
import json
import os
import random
import struct
import sys
import threading
import time
import traceback

now = time.time_ns
Callback = ctypes.CFUNCTYPE(None)
chain = ctypes.CDLL(sys.argv[1]) if len(sys.argv) > 1 else None


def answer(value):
    print(json.dumps(value), flush=True)


def here():
    """The caller's stack, innermost first, as `traceback` has it."""
    return [
        [frame.f_code.co_filename, getattr(frame.f_code, "co_qualname", frame.f_code.co_name), line]
        for frame, line in traceback.walk_stack(sys._getframe(1))
    ]


def wait():
    return len([answer(here()), os.read(0, 1)])


def collect_and_wait():
    return len([answer(here()), gc.collect(), os.read(0, 1)])


class Model:
    def __init__(self, then):
        self.results = list(self.batches(then))

    def batches(self, then):
        yield [
            self.forward(
                then,
            )
            for _ in range(1)
        ]

    def forward(self, then):
        def called_from_c():
            return then()

        chain.call_back(Callback(called_from_c))


def nested():
    Model(collect_and_wait)


def nested_on_a_thread():
    thread = threading.Thread(target=Model, args=[wait])
    thread.start()
    thread.join()


def deep(depth):
    sys.setrecursionlimit(5000)
    return deep(depth - 1) if depth else wait()


def generated():
    chain.call_generated(Callback(wait))


def in_handler():
    chain.wait_in_handler(100)
    depth = ctypes.c_int.in_dll(chain, "depth").value
    return list((ctypes.c_void_p * depth).in_dll(chain, "return_addresses"))


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def nap(seconds):
    time.sleep(seconds)


def many_naps():
    for _ in range(500):
        time.sleep(0.002)


def load(path):
    global runtime
    runtime = ctypes.CDLL(path)


def allocate_on_ascend(*sizes):
    """Frees the first block. Returns their addresses, and the stack."""
    blocks = []
    for size in sizes:
        blocks.append(ctypes.c_void_p())
        assert runtime.aclrtMalloc(ctypes.byref(blocks[-1]), ctypes.c_long(size), 0) == 0
    assert runtime.aclrtFree(blocks[0]) == 0
    return [block.value for block in blocks], here()[1:]


def run_kernels(count):
    """Once the bridge has asked the stand-in device for them."""
    device = ctypes.CDLL("./libdevice.so")
    while not device.is_observed():
        time.sleep(0.05)
    device.flood(ctypes.c_long(count))


def share_time():
    """When each of three functions began and ended."""
    times = {}
    for function, arguments in [(nap, [1]), (many_naps, []), (spin, [1])]:
        start = now()
        function(*arguments)
        times[function.__name__] = [start, now()]
    return times


# Calls to be timed. Each logs its thread and the times before, in and after it.
log = []


def timed(function, *arguments):
    inside, before = [], now()
    try:
        function(inside, *arguments)
    finally:
        log.append([threading.get_native_id(), before, inside[0], inside[-1], now()])


def work(inside, then=int):
    inside.append(now())
    try:
        then()
    finally:
        inside.append(now())


def wrapping(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def hiding(function):
    return lambda *arguments: function(*arguments)


class Trainer:
    @staticmethod
    @hiding
    @wrapping
    def step(inside):
        inside.append(now())

    @staticmethod
    @hiding
    @wrapping
    def other(inside):
        inside.append(now())

    def batches(self):
        time.sleep(0.3)
        yield


def make_step(loss):
    def step(inside):
        loss([]), loss([])
        inside.append(now())

    return step


made_step = make_step(lambda inside: None)


def call(count):
    for _ in range(count):
        timed(work)


def recurse(depth):
    if depth:
        timed(work, lambda: recurse(depth - 1))


def call_awkwardly():
    """Other references to a code object, amid calls that return, raise and keep their frames."""
    kept = []
    for _ in range(20):
        recurse(4)
        timed(work, traceback.extract_stack)
        timed(work, lambda: kept.append(sys._getframe(1)))
        kept.append(work.__code__)
        hasattr(work, "__code__")
        try:
            timed(work, lambda: 1 / 0)
        except ZeroDivisionError as error:
            kept.append(error)
        time.sleep(0.002)
        timed(work)
        del kept[::2]
    kept.clear()


def call_on_threads(count):
    naps = functools.partial(timed, work, lambda: time.sleep(0.001))
    threads = [threading.Thread(target=lambda: [naps() for _ in range(count)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def call_decorated():
    for _ in range(10):
        Trainer.other([])
        timed(Trainer.step)


def replace_work():
    """Frees the code of `work`, and calls other functions that may get its address."""
    global work
    work = None
    gc.collect()
    for number in range(200):
        scope = {}
        exec("def f(inside, then=int):" + "\n then()" * (number % 20 + 1), scope)
        for _ in range(20):
            scope["f"]([])


def take_log():
    return [log.pop(0) for _ in range(len(log))]


def collections():
    """Generation, collected, uncollectable, and the times of the two callbacks, for each."""
    seen = []

    def note(phase, info):
        if phase == "start":
            seen.append(now())
        else:
            counts = [info[name] for name in ("generation", "collected", "uncollectable")]
            seen[-1] = [*counts, seen[-1], now()]

    def make_cycles():
        for _ in range(30000):
            cycle = []
            cycle.append(cycle)

    gc.callbacks.append(note)
    gc.enable()
    make_cycles()
    thread = threading.Thread(target=make_cycles)
    thread.start()
    thread.join()
    for generation in (0, 1, 2):
        gc.collect(generation)
    gc.disable()
    gc.callbacks.remove(note)
    return seen


def corrupt(seed):
    """Has native code overwrite a piece of the interpreter for a while, and then put it right."""
    scramble = random.Random(seed)
    frame, code = sys._getframe(), corrupt.__code__
    ctypes.pythonapi.PyThreadState_Get.restype = ctypes.c_void_p
    thread = ctypes.pythonapi.PyThreadState_Get()
    # From 3.11 a frame object points to the real frame.
    real_frame = ctypes.c_void_p.from_address(id(frame) + 24).value
    objects = [code, code.co_name, code.co_filename, code.co_linetable, sys.modules, globals()]
    places = [thread, real_frame, *map(id, objects)]
    for address in places:
        words = [0, 1, 2**63, 2**64 - 1, scramble.getrandbits(47), address, *places]
        garbage = struct.pack("8Q", *(scramble.choice(words) for _ in range(8)))
        offset = 8 * scramble.randrange(2)
        # PyDLL keeps the GIL, so nothing else touches the interpreter meanwhile.
        overwrite = ctypes.PyDLL(sys.argv[1]).overwrite_for_a_while
        overwrite(ctypes.c_void_p(address + offset), garbage, len(garbage))


def oddly_named():
    name = "evil\x1b[2J;<b>\n\udcff训"
    names = {"co_name": name, "co_qualname": name} if sys.version_info >= (3, 11) else {}
    code = (lambda: wait()).__code__.replace(**{"co_name": name, **names}, co_filename=name)
    type(wait)(code, globals())()


def die_in_new_code():
    def never_seen_before():
        gc.collect()
        os.kill(os.getpid(), 9)

    never_seen_before()


gc.disable()
answer(os.getpid())
# The daemon reads a frame's names a moment later, so its code must outlive its line.
orders = []
for line in iter(sys.stdin.buffer.raw.readline, b""):
    orders.append(compile(line.strip(), "<string>", "eval"))
    answer(eval(orders[-1]))
