"""Fills fuzz/corpus/ with real inputs from this machine.

The arguments are ELF files. The Python that runs this gives its own objects and line tables.
"""

from __future__ import annotations

import argparse
import ctypes
import re
import shutil
import struct
import sys
import sysconfig
import types
from pathlib import Path

FOLDER = Path(__file__).parent
POINTER_TAG = 0x7A7A7A7A << 32
MINOR = sys.version_info.minor
SOURCE = """
import functools
class Base:
    @staticmethod
    @functools.wraps(len)
    def other(): pass
    @classmethod
    def method(cls): return [line for line in "ab"]
class C(Base): pass
def decorate(wrapped): return lambda: wrapped()
@decorate
def function():
    def inner(): yield "名"
"""


def save(target: str, name: str, contents: bytes) -> None:
    (FOLDER / "corpus" / target).mkdir(parents=True, exist_ok=True)
    (FOLDER / "corpus" / target / name).write_bytes(contents)


def offset(name: str) -> int:
    layout = (FOLDER.parent / f"systrace-daemon/catalog/python/3.{MINOR}.toml").read_text()
    return int(re.findall(rf"{name} = (\d+)", layout)[0])


def word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def snapshot() -> bytes:
    """A module's objects, with their pointers rewritten as `fuzz::python_objects` reads them."""
    module = types.ModuleType("m")
    exec(SOURCE, vars(module))
    del vars(module)["__builtins__"]
    modules, kept = {"m": module}, []
    blocks: dict[int, int] = {}

    def visit(it: object) -> None:
        if id(it) in blocks:
            return
        kept.append(it)
        blocks[id(it)] = 416 if isinstance(it, type) else sys.getsizeof(it)
        inner: list[object] = [type(it)]
        if isinstance(it, type):
            blocks[word(id(it) + offset("type_name"))] = 16
            if it.__module__ == "m":
                own = word(id(it) + offset("type_dict"))
                inner += [it.__mro__, ctypes.cast(own, ctypes.py_object).value]
        elif isinstance(it, dict):
            blocks[id(it)], blocks[word(id(it) + offset("dict_keys"))] = 48, sys.getsizeof(it) - 64
            inner += [*it, *it.values()]
        elif isinstance(it, tuple):
            inner += it
        elif isinstance(it, types.CodeType):
            fields = ["code_name", "code_full_name", "code_file", "code_constants", "code_lines"]
            inner += [ctypes.cast(word(id(it) + offset(f)), ctypes.py_object).value for f in fields]
        elif it is module:
            inner.append(vars(it))
        else:
            fields = ["__code__", "__closure__", "__func__", "cell_contents"]
            inner += [getattr(it, field) for field in fields if hasattr(it, field)]
        for each in inner:
            visit(each)

    visit(modules)
    # After the four words of the header comes an interpreter that has only its modules.
    words, places = [MINOR, 0, 0, offset("code_bytecode") + 2, id(modules)], {}
    words += [0] * (offset("interpreter_modules") // 8)
    words[1], words[4 + offset("interpreter_modules") // 8] = POINTER_TAG | 32, id(modules)
    for address, size in blocks.items():
        places[address] = POINTER_TAG | 8 * len(words)
        words += [word(address + at) for at in range(0, size, 8)]
    return struct.pack(f"<{len(words)}Q", *[places.get(each, each) for each in words])


for path in map(Path, sys.argv[1:]):
    for target in ("elf", "eh_frame", "usdt"):
        save(target, path.name, path.read_bytes())
if not sysconfig.get_config_var("Py_GIL_DISABLED"):
    save("python_objects", f"3.{MINOR}", snapshot())
for function in (argparse.ArgumentParser.add_argument, shutil.copytree, snapshot):
    code = function.__code__
    table = code.co_linetable if MINOR >= 10 else code.co_lnotab
    save(
        "python_lines", f"3.{MINOR}-{code.co_name}", struct.pack("<i", code.co_firstlineno) + table
    )
