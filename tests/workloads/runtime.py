"""Calls a vendor's real library. Each line of input is evaluated, and answered."""

import ctypes
import json
import mmap
import sys
from ctypes import c_int, c_long

kept = []


def load(path):
    global library
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def map_as_code(path):
    """For a library that cannot be loaded, since it needs others that are not to be had."""
    with open(path, "rb") as file:
        protection = mmap.PROT_READ | mmap.PROT_EXEC
        kept.append(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, protection))


def call(name, *arguments):
    """`...` stands for a place that the function may write to, and a list for a struct of ints."""

    def convert(each):
        is_number = isinstance(each, int)
        return c_long(each) if is_number else (c_int * 64)(*[] if each is ... else each)

    return getattr(library, name)(*map(convert, arguments))


print(flush=True)
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
