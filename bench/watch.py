"""How soon `systrace watch` names a culprit, what shipping costs, and how far it scales."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rig import BINARIES, row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import harness  # noqa: E402
import nodes  # noqa: E402

TRIALS = 3
# After so many steps, a recording is brief again and a slowdown counts as a new one.
REST_STEPS = 700
COUNTED_S = 40
# The simulated rank turns slow at two fifths of the steps. Four steps make a frame.
RANKS, STEPS, STEPS_PER_FRAME, REPLAYED_STEPS = 10_240, 1000, 4, range(340, 460)


def real_nodes(folder: Path) -> None:
    folder.mkdir()
    rig = harness.Rig(folder)
    try:
        with nodes.private_network():
            job = nodes.Cluster(rig)
            watcher = nodes.Watcher(rig, nodes.URL, env=job.store.env)
            job.train(REST_STEPS)
            before = len(job.store.objects("cluster"))
            time.sleep(COUNTED_S)
            rate = (len(job.store.objects("cluster")) - before) / COUNTED_S / len(job.nodes)
            row("Uploads of a steady node with one rank", f"{rate:.2f} a second")
            for order, cause, target in [("slow", "compute", "30 s"), ("hang", "hang", "15 s")]:
                seconds = []
                for rank in range(TRIALS):
                    began = time.monotonic()
                    job.order(f"{order} {rank}")
                    watcher.finding(cause=cause, ranks=[rank])
                    seconds.append(f"{time.monotonic() - began:.1f}")
                    job.order()
                    job.train(REST_STEPS)
                row(f"From `{order}` to the program's input", f"{', '.join(seconds)} s", target)
            began = time.monotonic()
            job.nodes[1].unplug()
            watcher.finding(kind="silent_node")
            row("From cutting a node off to its finding", f"{time.monotonic() - began:.1f} s")
            harness.wait_for(lambda: watcher.findings(action="drain_node"), "drain_node", 180)
            row("And to `drain_node`", f"{time.monotonic() - began:.1f} s")
            for other in watcher.findings():
                is_planted = other["kind"] == "silent_node" or other["stack"] and other["ranks"]
                if not is_planted:
                    row(f"Also said: {other['headline']}", other["summary"])
            row("Findings in all", str(len(watcher.findings())), str(2 * TRIALS + 2))
    finally:
        rig.close()


def frames(ledger: bytes) -> list[bytes]:
    ends = [12]
    while ends[-1] < len(ledger):
        ends.append(ends[-1] + 8 + int.from_bytes(ledger[ends[-1] : ends[-1] + 4], "little"))
    return [ledger[start:end] for start, end in zip([0, *ends[1:]], ends[1:], strict=False)]


def simulated(folder: Path) -> None:
    """The ledgers are cut short, and then get a step a second back."""
    simulate = [str(BINARIES / "examples/cluster"), str(folder), str(RANKS), str(STEPS)]
    culprit = int(subprocess.check_output(simulate))
    ledgers = {path: frames(path.read_bytes()) for path in folder.glob("*/ledger-000001.seg")}
    first, last = (it // STEPS_PER_FRAME for it in (REPLAYED_STEPS.start, REPLAYED_STEPS.stop))
    for path, its in ledgers.items():
        path.write_bytes(b"".join(its[:first]))
    rig, cpus = harness.Rig(folder), os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(cpus)])
        watcher = nodes.Watcher(rig, folder, "--since=100y")
        os.sched_setaffinity(0, cpus - {min(cpus)})
        rounds: list[float] = []
        began, found_s = time.monotonic(), None
        while (seconds := time.monotonic() - began) < len(REPLAYED_STEPS):
            while first < min(last, (REPLAYED_STEPS.start + seconds) / STEPS_PER_FRAME):
                for path, its in ledgers.items():
                    with path.open("ab") as file:
                        file.write(its[first])
                first += 1
            rounds += map(float, watcher.series(r"round_seconds (\S+)"))
            found_s = found_s or (seconds if watcher.findings(ranks=[culprit]) else None)
            time.sleep(0.2)
        process = Path(f"/proc/{watcher.process.pid}")
        kilobytes = int((process / "status").read_text().split("VmHWM:")[1].split()[0])
        onset_s = 2 * STEPS / 5 - REPLAYED_STEPS.start
        found = f"{found_s - onset_s:.0f} s after it began" if found_s else "NOT FOUND"
        row(f"A straggler among {RANKS:,} ranks at a step a second, on one core", found)
        row("Findings in all", str(len(watcher.findings())), "1")
        row(
            "The longest round, and peak memory",
            f"{max(rounds):.1f} s, {kilobytes / 1e3:.0f} MB",
            "1 GB",
        )
    finally:
        os.sched_setaffinity(0, cpus)
        rig.close()
        shutil.rmtree(folder)


def measure(folders: Iterator[Path]) -> None:
    simulated(next(folders))
    real_nodes(next(folders))
