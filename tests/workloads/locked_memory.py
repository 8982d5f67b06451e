"""Holds its own mmap_lock for as long as the file system of the given file is frozen."""

import ctypes
import mmap
import sys
import threading
import time
from pathlib import Path

libc = ctypes.CDLL(None)
with open(sys.argv[1], "w+b") as file:
    file.truncate(mmap.PAGESIZE)
    memory = mmap.mmap(file.fileno(), mmap.PAGESIZE)
page = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
print("mapped", flush=True)
input()

# The fault waits for the file system. mlock then takes the lock, and waits for the fault.
writer = threading.Thread(target=libc.memset, args=(page, 1, 1))
writer.start()
while "State:\tD" not in Path(f"/proc/self/task/{writer.native_id}/status").read_text():
    time.sleep(0.01)
libc.mlock(page, mmap.PAGESIZE)
