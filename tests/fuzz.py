"""Seeded mutations of what the programs read. Each must get a result or a refusal, and soon."""

import json
import random
import shutil
import socket
import struct
import subprocess
import zlib

import traces
import zstandard
from harness import PATIENCE_S, SYSTRACE, run

EDGES = [0, 1, 2, 7, 19, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
ODDITIES = [
    *EDGES,
    -1,
    -(2**63),
    2**80,
    1e308,
    1e-9,
    "",
    "x",
    "1e999",
    "\x1b[2J",
    None,
    [],
    {},
    True,
]
CAPPED = ["prlimit", f"--as={1 << 30}", SYSTRACE]
READINGS = [
    ["report", "--html=page.html"],
    ["report", "--json", "--compare", "0:9", "9:"],
    ["stacks"],
    ["memory"],
    *(["export", f"--format={name}", "--output=file"] for name in ("perfetto", "jsonl", "pprof")),
    *(["export", f"--format={name}", "--output=folder"] for name in ("parquet", "systrace")),
]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def fields(data):
    """Each key with its number or its bytes. Raises an IndexError unless it is a message."""
    position, found = 0, []

    def number():
        nonlocal position
        value = shift = 0
        while data[position] & 128:
            value, shift, position = (
                value | (data[position] & 127) << shift,
                shift + 7,
                position + 1,
            )
        position += 1
        return value | data[position - 1] << shift

    while position < len(data):
        key = number()
        value = number() if key & 7 == 0 else None
        if value is None:
            length = number() if key & 7 == 2 else {1: 8, 5: 4}.get(key & 7, len(data))
            value, position = data[position : position + length], position + length
        if position > len(data) or key < 8:
            raise IndexError
        found.append((key, value))
    return found


def mutate_message(chance, data):
    """Changes, drops or repeats one field, at some depth. Each sort of field is as likely."""
    try:
        found = fields(data)
        key = chance.choice(sorted({key for key, _ in found}))
    except IndexError:
        return chance.choice([b"", b"\x1b[2J/../<b>", data * 3])
    index = chance.choice([index for index, field in enumerate(found) if field[0] == key])
    value = found[index][1]
    if chance.random() < 0.1:
        found[index : index + 1] = chance.choice([0, 2]) * [found[index]]
    elif isinstance(value, int):
        found[index] = key, chance.choice([*EDGES, value + 1, value // 2]) % 2**64
    else:
        found[index] = (
            key,
            mutate_message(chance, value) if key & 7 == 2 else chance.randbytes(len(value)),
        )

    def encode(key, value):
        if isinstance(value, int):
            return varint(key) + varint(value)
        return varint(key) + (varint(len(value)) if key & 7 == 2 else b"") + value

    return b"".join(encode(*field) for field in found)


def mutate_segment(chance, path):
    """Its checksums stay right."""
    data, position, frames = path.read_bytes(), 12, []
    while position < len(data) and (length := struct.unpack_from("<I", data, position)[0]):
        frames.append(data[position + 8 : position + 8 + length])
        position += 8 + length
    for _ in range(chance.choice([1, 4, 30])):
        index = chance.choice([0, 1, *4 * [chance.randrange(len(frames))]]) % len(frames)
        frames[index] = zstandard.compress(
            mutate_message(chance, zstandard.decompress(frames[index]))
        )
    framed = (struct.pack("<II", len(frame), zlib.crc32(frame)) + frame for frame in frames)
    path.write_bytes(data[:12] + b"".join(framed) + data[position:])


def mutate_json(chance, value):
    if isinstance(value, dict | list) and value and chance.random() < 0.93:
        copy, key = (
            value.copy(),
            chance.choice(list(value if isinstance(value, dict) else range(len(value)))),
        )
        copy[key] = mutate_json(chance, value[key])
        return copy
    return chance.choice(ODDITIES)


def mutate_text(chance, value):
    for _ in range(chance.choice([1, 3])):
        value = mutate_json(chance, value)
    text = json.dumps(value).encode()
    cut = chance.randrange(len(text))
    return text if chance.random() < 0.8 else text[:cut] + chance.randbytes(1) + text[cut + 2 :]


def crash(folder, *words):
    """What went wrong, if anything did."""
    try:
        result = run(*CAPPED, *words, cwd=folder, errors="replace", timeout=30)
    except subprocess.TimeoutExpired:
        return f"{words} took too long"
    is_sound = result.returncode in (0, 2) and "\x1b" not in result.stdout + result.stderr
    return None if is_sound else f"{words} gave {result.returncode}: {result.stderr[:300]}"


def recording(seed, original, folder):
    """Half of the time there are two copies, which are then joined."""
    chance, copy = random.Random(seed), folder / "recording"
    shutil.rmtree(copy, ignore_errors=True)
    for name in chance.choice(["a", "ab"]):
        shutil.copytree(original, copy / name, ignore=shutil.ignore_patterns("*.sock"))
    words = READINGS[seed % len(READINGS)]
    for pattern in ("ledger-*.seg", "events-*.seg"):
        mutate_segment(chance, chance.choice(sorted(copy.rglob(pattern))))
    return crash(folder, *words, copy)


def trace(seed, folder):
    chance, output = random.Random(seed), folder / "imported"
    shutil.rmtree(output, ignore_errors=True)
    original = chance.choice([traces.kineto, traces.msprof, traces.rocprof])()
    (folder / "trace.json").write_bytes(mutate_text(chance, original))
    imported = crash(folder, "import", "trace.json", "--output", output)
    return imported or crash(folder, *READINGS[seed % len(READINGS)], output)


def request(seed, ours, theirs):
    """Sends one to either socket of a daemon, and returns its answer."""
    chance = random.Random(seed)
    settings = {"duration": "1", "pid": "1", "min_dur_ns": "5", "args": "-e cs --timeout 5"}
    settings = dict(chance.sample(sorted(settings.items()), 2))
    settings = {
        key: chance.choice([value, str(chance.choice(ODDITIES))]) for key, value in settings.items()
    }
    name = chance.choice(["HBM", "Mutex", "CacheMiss", "MSPTI", "gc", "pthread"])
    path, message = chance.choice(
        [
            (ours, {"command": "enable", "collector": name, "settings": settings}),
            (theirs, {"action": "enable", "path": name, "params": settings}),
        ]
    )
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(PATIENCE_S)
        client.connect(str(path))
        client.sendall(chance.choice([mutate_text(chance, message), json.dumps(message).encode()]))
        client.shutdown(socket.SHUT_WR)
        return client.recv(1 << 16)
