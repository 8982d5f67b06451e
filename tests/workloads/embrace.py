"""After a line of input, two threads each hold one pthread mutex and wait for the other."""

import ctypes
import threading

libc, both_hold_one = ctypes.CDLL(None), threading.Barrier(2)
mutexes = [ctypes.create_string_buffer(64) for _ in range(2)]


def take(first, second):
    libc.pthread_mutex_lock(first)
    both_hold_one.wait()
    libc.pthread_mutex_lock(second)


input("\n")
threading.Thread(target=take, args=mutexes[::-1], daemon=True).start()
take(*mutexes)
