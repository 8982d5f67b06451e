"""Calls of known sizes, and what a recording of them must hold."""

from typing import Any

Event = dict[str, Any]
MIB = 1 << 20
# Sizes that nothing else asks for, and that the caching allocators do not round.
TENSOR, PINNED, COPIED, REDUCED, TOO_MUCH = 346 * MIB, 32 * MIB, 12_345, 4_936, 1 << 44
ROUNDS = 3


def verdicts(events: list[Event]) -> dict[str, bool]:
    def found(**fields: object) -> list[Event]:
        return [event for event in flat if fields.items() <= event.items()]

    flat = [event["args"] | event for event in events]
    blocks = [event for event in found(kind="alloc", size=TENSOR) if "tensor" not in event]
    stack = [frame for block in blocks for frame in block.get("stack", [])]
    reductions = found(role="collective", name="all_reduce", bytes=REDUCED, estimated=False)
    return {
        "a block is counted once": [block["device"] for block in blocks] in ([0], [None]),
        "its stack is whole, with Python in it": any(frame["lang"] == "python" for frame in stack)
        and not any("stack_cut" in block for block in blocks),
        "its free is seen": any(
            "tensor" not in free for free in found(kind="free", size=TENSOR, space="device")
        ),
        "pinned memory is counted once": len(found(kind="alloc", size=PINNED, space="pinned")) == 1,
        "a failed allocation is seen": bool(found(kind="instant", size=TOO_MUCH)),
        "a device tensor is seen, or this is Ascend": bool(found(size=TENSOR, tensor=True))
        or any(block["name"].startswith("acl") for block in blocks),
        "a wait for the device is seen": bool(found(role="device_wait", estimated=False)),
        "a copy has its size and direction": bool(found(bytes=COPIED, direction="host_to_device")),
        "a launch has its kernel's name": any(
            "kernel" in launch or "op" in launch for launch in found(role="api")
        ),
        "collectives are numbered": len({event["seq"] for event in reductions}) == ROUNDS,
        "nothing is lost": not found(kind="loss"),
    }
