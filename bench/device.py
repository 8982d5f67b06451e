"""How fast traces are imported, and what the bridge can carry."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rig import BINARIES, StandInDaemon, row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import harness  # noqa: E402
import stand_ins  # noqa: E402

TRACE_BYTES = 2_000_000_000
KERNELS_PER_SECOND, FLOOD_S = 50_000, 20
KERNEL = "void at::native::vectorized_elementwise_kernel<4, at::native::Functor%d<float>>(int)"
# An operator, its launch, its kernel and their arrow, as Kineto lays them out.
KINETO = """
  {{
    "ph": "X", "cat": "cpu_op", "name": "aten::add", "pid": 542, "tid": 542,
    "ts": {at}.485, "dur": 7.32,
    "args": {{
      "External id": {n},"Record function id": 0, "Ev Idx": {n}
    }}
  }},
  {{
    "ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 542, "tid": 542,
    "ts": {at}.942, "dur": 3.619,
    "args": {{
      "External id": {n}, "cbid": 211, "correlation": {n}
    }}
  }},
  {{
    "ph": "X", "cat": "kernel", "name": "{kernel}", "pid": 2, "tid": 7,
    "ts": {later}.405, "dur": 3.679,
    "args": {{
      "External id": {n}, "queued": 0, "device": 2, "context": 1, "stream": 7, "correlation": {n},
      "registers per thread": 32, "shared memory": 0, "grid": [40, 1, 1], "block": [128, 1, 1]
    }}
  }},
  {{
    "ph": "f", "id": {n}, "pid": 2, "tid": 7, "ts": {later}.405,
    "cat": "ac2g", "name": "ac2g", "bp": "e"
  }},"""
ROCPROF = (
    '{{"size":184,"kind":11,"operation":2,"thread_id":908,"correlation_id":{{"internal":{n},'
    '"external":0}},"start_timestamp":{at}000,"end_timestamp":{later}840,"dispatch_info":{{'
    '"size":72,"agent_id":{{"handle":37946}},"queue_id":{{"handle":16}},"kernel_id":8,'
    '"dispatch_id":{n},"private_segment_size":0,"group_segment_size":0,"workgroup_size":{{"x":512,'
    '"y":1,"z":1}},"grid_size":{{"x":512,"y":1,"z":1}}}},"stream_id":{{"handle":0}}}},'
)
FORMATS = {
    "Kineto": ('{"traceEvents": [', KINETO, '], "baseTimeNanoseconds": 1767189312000000000}'),
    "rocprofv3": (
        '{"rocprofiler-sdk-tool":[{"kernel_symbols":[{"kernel_id":8,"kernel_name":"add"}],'
        '"buffer_records":{"kernel_dispatch":[',
        ROCPROF,
        "]}}]}",
    ),
}


def measure(folders: Iterator[Path]) -> None:
    for tool in FORMATS:
        imports(tool, next(folders))
    bridge(next(folders))


def imports(tool: str, folder: Path) -> None:
    folder.mkdir()
    trace, (start, record, end), count, size = folder / "trace.json", FORMATS[tool], 0, 0
    with trace.open("w") as file:
        file.write(start)
        while size < TRACE_BYTES:
            count += 1
            at = 3_743_411_230_047 + 10 * count
            text = record.format(n=count, at=at, later=at + 5, kernel=KERNEL % (count % 300))
            size += len(text)
            file.write(text if size < TRACE_BYTES else text[:-1] + end)
    command = ["time", "-f%e %M", f"{BINARIES}/systrace", "import", str(trace), f"-o{folder}/out"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"imported {count} kernels" in result.stdout, result.stdout
    seconds, kilobytes = map(float, result.stderr.split())
    trace.unlink()
    figures = f"{size / seconds / 1e6:.0f} MB/s, {kilobytes * 1024 / 1e6:.0f} MB"
    row(f"Importing 2 GB of {tool}'s JSON, with {count:,} kernels", figures, "200 MB")


def bridge(folder: Path) -> None:
    folder.mkdir()
    rig = harness.Rig(folder)
    try:
        env = stand_ins.bridged(stand_ins.build(folder), "cuda", harness.BRIDGE)
        job = rig.python("accelerated.py", "cuda", folder, env=env)
        job.answer()
        job.evaluate("load()")
        daemon = StandInDaemon(job.pid, folder / "out")
        time.sleep(1)
        before = daemon.cpu_seconds(), bridges_seconds(job.pid)
        count = job.evaluate(f"flood({KERNELS_PER_SECOND}, {FLOOD_S})")
        time.sleep(0.5)
        shares = [
            (now - then) / FLOOD_S
            for now, then in zip(
                (daemon.cpu_seconds(), bridges_seconds(job.pid)), before, strict=True
            )
        ]
        daemon.stop()
    finally:
        rig.close()
    found = json.loads(harness.output_of(harness.SYSTRACE, "report", daemon.output, "--json"))
    missing = count - found["ranks"][0]["device_activity"]["kernels"]["count"]
    flood = f"{KERNELS_PER_SECOND:,} kernels and as many launches a second, for {FLOOD_S} s"
    row(flood, f"{found['lost_events']} records lost, {missing} kernels missing", "0")
    row(
        "The bridge's thread meanwhile, and the daemon",
        "{:.1%} and {:.1%} of a core".format(*shares),
    )
    row("Recording, per kernel with its launch", f"{daemon.recorded_bytes() / count:.0f} bytes")


def bridges_seconds(pid: int) -> float:
    threads = [Path(f"/proc/{pid}/task/{tid}") for tid in os.listdir(f"/proc/{pid}/task")]
    (its,) = [it for it in threads if (it / "comm").read_text().strip() == "systrace-bridge"]
    return int((its / "schedstat").read_text().split()[0]) / 1e9
