"""Gets stuck or dies in the way that the argument names, after a line of input."""

import atexit
import contextlib
import ctypes
import multiprocessing
import os
import queue
import resource
import socket
import sys
import threading
import time
import traceback

lock, cxx = threading.Lock(), ctypes.CDLL("libstdc++.so.6")


def pipe():
    os.write(1, b"x" * (1 << 20))  # blame: pipe


def peer():
    with socket.create_connection(("127.0.0.1", int(sys.argv[2])), timeout=600) as connection:
        connection.recv(1)  # blame: peer


def fifo():
    os.mkfifo("fifo")
    os.open("fifo", os.O_RDONLY)  # blame: fifo


def polls():
    while not os.path.exists("never.done"):
        time.sleep(0.1)  # blame: polls


def debugger():
    breakpoint()
    time.sleep(600)


def sleeps():
    time.sleep(600)  # blame: sleeps


def hold():
    with lock:
        time.sleep(600)


def held_lock():
    threading.Thread(target=hold, daemon=True).start()
    while not lock.locked():
        time.sleep(0.01)
    lock.acquire()  # blame: held_lock


def produce(work):
    context = multiprocessing.get_context("fork")
    batches = context.Queue()
    context.Process(target=work, daemon=True).start()
    batches.get()


def take_lock():
    lock.acquire()  # blame: forked_lock


def forked_lock():
    with lock:
        produce(take_lock)


def stuck_worker():
    produce(sleeps)


def stuck_thread():
    threading.Thread(target=sleeps, daemon=True).start()
    queue.Queue().get()


def multiplies():
    # The other troubles also run on Pythons that have no packages.
    import numpy  # noqa: PLC0415

    matrix = numpy.ones((2000, 2000))
    print("at work", flush=True)
    while True:
        matrix @ matrix


def writes():
    print("at work", flush=True)
    while True:
        with open("scratch", "wb") as file:
            file.write(bytes(1 << 22))


def look_up():
    return {}["a secret"]  # blame: uncaught, printed, handled


def uncaught():
    look_up()


def printed():
    try:
        look_up()
    except KeyError:
        traceback.print_exc()
    os._exit(1)


def handled():
    try:
        look_up()
    except KeyError:
        sys.exit(1)


def exits():
    with contextlib.suppress(KeyError):
        look_up()
    sys.exit(3)  # blame: exits


def faults():
    ctypes.string_at(0)  # blame: faults


def throws():
    cxx._ZSt20__throw_length_errorPKc(b"a secret")  # blame: throws


def opens():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    while True:
        os.open("/", os.O_RDONLY)  # blame: opens


def fills():
    # PyTorch takes as long over its exit.
    atexit.register(time.sleep, 1.5)
    with open("/dev/shm/filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))  # blame: fills


print("ready", flush=True)
input()
globals()[sys.argv[1]]()
