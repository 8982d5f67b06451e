"""Checks systrace against PyTorch on a real device. It takes about a minute.

sudo systrace-daemon --enable api,tensors --output check -- python demo/check_device.py run
python demo/check_device.py judge check
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

Event = dict[str, Any]
MIB = 1 << 20
# Sizes that nothing else asks for, and that the caching allocators do not round.
TENSOR, PINNED, COPIED, REDUCED, TOO_MUCH = 346 * MIB, 32 * MIB, 12_345, 4_936, 1 << 44
ROUNDS = 3
# What the daemon may need to probe a library that has just been loaded.
SETTLE_S = 5


def run() -> None:
    import torch
    import torch.distributed as dist

    with contextlib.suppress(ImportError):
        __import__("torch_npu")
    if not torch.accelerator.is_available():
        sys.exit("PyTorch finds no device. Run this where a training job would run")
    device = torch.device(str(torch.accelerator.current_accelerator()), 0)
    torch.ones(1, device=device)
    time.sleep(SETTLE_S)
    torch.accelerator.set_device_index(0)

    kept = [torch.empty(TENSOR, dtype=torch.uint8, device=device).fill_(1)]
    kept.append(torch.empty(PINNED, dtype=torch.uint8, pin_memory=True))
    torch.empty(COPIED, dtype=torch.uint8).to(device)
    with contextlib.suppress(RuntimeError):
        torch.empty(TOO_MUCH, dtype=torch.uint8, device=device)
    with tempfile.TemporaryDirectory() as folder:
        backend = "hccl" if device.type == "npu" else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        for _ in range(ROUNDS):
            dist.all_reduce(torch.ones(REDUCED // 4, device=device))
        torch.accelerator.synchronize()
        dist.destroy_process_group()
    del kept
    torch.accelerator.empty_cache()
    time.sleep(1)


def verdicts(events: list[Event]) -> dict[str, bool]:
    def found(**fields: object) -> list[Event]:
        return [event for event in flat if fields.items() <= event.items()]

    flat = [event["args"] | event for event in events]
    blocks = [event for event in found(kind="alloc", size=TENSOR) if "tensor" not in event]
    stack = [frame for block in blocks for frame in block.get("stack", [])]
    reductions = found(role="collective", name="all_reduce", bytes=REDUCED, estimated=False)
    return {
        "a block is counted once, on its device": [block["device"] for block in blocks] == [0],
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


def judge(folder: Path) -> bool:
    export = ["systrace", "export", str(folder), "--format=jsonl", "--output=-"]
    lines = subprocess.run(export, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    results = verdicts([json.loads(line) for line in lines])
    for claim, holds in results.items():
        print("ok    " if holds else "FAILED", claim)
    return all(results.values())


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["run"]:
            run()
        case ["judge", folder]:
            sys.exit(not judge(Path(folder)))
        case _:
            sys.exit(__doc__)
