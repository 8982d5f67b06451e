"""The checks. Each group starts the jobs that it needs, and ends them."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

from . import calls
from .calls import MIB
from .session import TIMEOUT_S, Job, Recording, Session

# What the daemon may need to probe a library that has just been loaded.
SETTLE_S = 2
STEPS = 120
HANG_S = 16
OVERHEAD_ROUNDS = 5


def ready(job: Job, rows: int = 0) -> int:
    job.ask("start")
    built: int = job.ask("build", rows)
    return built


def allocations(session: Session) -> None:
    plain, expandable = session.job(), session.job(PYTORCH_ALLOC_CONF="expandable_segments:True")
    with session.trace("calls", [plain], "--enable=api,tensors") as recording:
        plain.ask("start")
        time.sleep(SETTLE_S)
        plain.ask("make_calls", str(session.folder / "store"))
    for claim, holds in calls.verdicts(recording.events()).items():
        session.note(claim, holds)
    expandable.ask("start")
    for name, job in [("blocks", plain), ("expandable segments", expandable)]:
        with session.trace(name.replace(" ", "-"), [job]) as recording:
            grown = job.ask("reserve")
        pools = json.loads(recording.read("memory", "--json"))["processes"][0]["pools"]
        live = sum(pool["live_bytes"] for pool in pools if pool["space"] == "device")
        session.compare(f"{name} add up to PyTorch's reserve", live / MIB, grown / MIB, "MiB", 0.01)


def waits(session: Session) -> None:
    job = session.job()
    model = job.ask("start")["model"]
    job.ask("build")
    with session.trace("synchronising", [job], "--enable=device-counters") as recording:
        own = job.ask("train", STEPS, ["sync"])
    (rank,) = (report := recording.report())["ranks"]
    session.expect_health("a job that waits in each step is healthy", report)
    session.note("its steps are counted", rank["steps"] == STEPS - 1, f"{rank['steps']} whole ones")
    session.compare("its step", rank["step_ms_mean"], own["step_ms"], "ms", 0.02)
    in_syncs = rank["ledger_ms"]["device_wait"] - rank["totals"].get("launch_wait_ns", 0) / 1e6
    session.compare("its wait for the device", in_syncs, own["wait_ms"], "ms", 0.05)
    telemetry(session, rank["devices"], model, own["reserved"])

    with session.trace("ahead", [job]) as recording:
        ahead = job.ask("train", 2 * STEPS)
    (rank,) = (report := recording.report())["ranks"]
    session.expect_health("a job that runs ahead of its device is healthy", report)
    waiting = ahead["step_ms"] - (own["step_ms"] - own["wait_ms"])
    session.compare("its wait in launches", rank["ledger_ms"]["device_wait"], waiting, "ms", 0.25)

    with session.trace("graph", [job]) as recording:
        job.ask("replay", STEPS)
    steps = recording.report()["ranks"][0]["steps"]
    session.note("a captured graph gives steps", STEPS - 3 <= steps <= STEPS + 3, f"{steps}")


def telemetry(session: Session, devices: list[Any], model: str, reserved: int) -> None:
    gauges = devices[0]["gauges"] if devices else {}
    most = {name: gauge["max"] for name, gauge in gauges.items()}
    named = [device["model"] for device in devices]
    session.note("telemetry has its one device", len(named) == 1, f"{named} for {model}")
    busy, held = most.get("utilisation", 0), most.get("process_memory", 0)
    session.note("that is busy", busy >= 50, f"{busy:.0f}%")
    figures = f"{held / MIB:.0f} against {reserved / MIB:.0f} MiB, without the context"
    session.note("and holds the job's memory", reserved <= held <= reserved + 2048 * MIB, figures)
    if "sm_activity" in most:
        figures = f"SMs {most['sm_activity']:.0f}%, tensor cores {most['tensor_activity']:.0f}%"
        session.note("hardware counters show the work", most["tensor_activity"] > 1, figures)


def slowdowns(session: Session) -> None:
    job, neighbour = session.job(), session.job()
    ready(job)
    with session.trace("more-kernels", [job]) as recording:
        job.ask("train", 2 * STEPS, [], "kernels")
    session.expect("more work on the device is found", recording, cause="device")
    with session.trace("sleep", [job]) as recording:
        job.ask("train", STEPS, [], "sleep")
    session.expect("a sleep on the host is found, at its line", recording, says="indulge")
    with session.trace("shared", [job]) as recording:
        job.tell("train", 3 * STEPS)
        time.sleep(6)
        ready(neighbour, 64)
        neighbour.tell("train", 100 * STEPS)
        job.answer()
        # The neighbour may have taken until now to start.
        job.ask("train", STEPS // 2)
    session.expect("another job on the device is found", recording, says="is shared")


def advice(session: Session) -> None:
    job, blocking = session.job(), session.job(CUDA_LAUNCH_BLOCKING="1", ASCEND_LAUNCH_BLOCKING="1")
    rows = ready(job)

    def check(fix: str, wasteful: Job, habits: list[str], mended: list[str]) -> None:
        with session.trace(fix, [wasteful]) as recording:
            before = wasteful.ask("train", STEPS, habits)["step_ms"]
        gain = before - job.ask("train", STEPS // 2, mended)["step_ms"]
        found = [it for it in recording.report()["opportunities"] if it["fix"] == fix]
        promised = sum(it["lost_ms_per_step"] for it in found)
        session.compare(f"what `{fix}` promises is gained", promised, gain, "ms", 0.25)

    check("fewer_syncs", job, ["sync", "host_work"], ["host_work"])
    check("no_empty_cache", job, ["empty_cache"], [])
    ready(blocking, rows)
    check("no_launch_blocking", blocking, [], [])


def bridge(session: Session) -> None:
    job = session.bridged_job()
    rows = ready(job)
    with session.trace("bridge", [job]) as recording:
        time.sleep(0.5)
        job.ask("train", STEPS)
        time.sleep(0.5)
    totals = (report := recording.report())["ranks"][0]["totals"]
    session.expect_health("a job with the bridge is healthy", report)
    events = recording.events()
    kernels = [it for it in events if it["role"] == "kernel"]
    threads = {it["tid"] for it in events if it["kind"] == "sample"}
    launches = {it["args"].get("correlation") for it in events if it["tid"] in threads}
    launched = sum(it["args"].get("correlation") in launches - {None} for it in kernels[::97])
    figures = f"{launched} of {len(kernels[::97])}"
    session.note("kernels have their launches", 0 < launched == len(kernels[::97]), figures)

    with session.trace("bridge-more-kernels", [job]) as recording:
        job.ask("train", STEPS, [], "kernels")
    session.expect("a new kernel is named", recording, says="is new", cause="compute")
    overhead(session, job, "with the bridge")
    job.ask("build", rows)
    with session.trace("beside-profiler", [job]):
        job.ask("train", 20)
        own = job.ask("profile", 10, str(session.folder / "trace.json"))
    count, ms = totals.get("kernels", 0), totals.get("kernel_ns", 0) / 1e6
    session.compare("kernels in a step, against torch.profiler", count, own["count"], "", 0.01)
    session.compare("their time", ms, own["ms"], "ms", 0.05)


def imports(session: Session) -> None:
    job, trace = session.job(), session.folder / "alone.json"
    ready(job)
    own, recording = job.ask("profile", 10, str(trace)), session.recording("import")
    command = [str(recording.systrace), "import", str(trace), f"--output={recording.folder}"]
    subprocess.run(command, check=True, capture_output=True)
    ms = recording.report()["ranks"][0]["device_activity"]["kernels"]["ms"]
    session.compare("an import has torch.profiler's kernels", ms, 10 * own["ms"], "ms", 0.01)


def deaths(session: Session) -> None:
    jobs = {"too_much": session.job(), "bad_index": session.job()}
    kinds = {"too_much": "device_out_of_memory", "bad_index": "kernel_error"}
    for fault, job in jobs.items():
        ready(job, 16)
        with session.trace(fault, [job]) as recording:
            time.sleep(SETTLE_S)
            job.tell("train", STEPS, [], fault)
            job.process.wait(TIMEOUT_S)
            time.sleep(1)
        session.expect(f"a death of `{kinds[fault]}`", recording, "indulge", kind=kinds[fault])


def collectives(session: Session) -> None:
    def pair() -> list[Job]:
        # NCCL lets two ranks share a device only if it takes them to be on different hosts.
        shared = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "WORLD_SIZE": "2"}
        return [session.job(RANK=f"{it}", NCCL_HOSTID=f"host{it}", **shared) for it in (0, 1)]

    def ask_all(ranks: list[Job], *request: object) -> None:
        for rank in ranks:
            rank.tell(*request)
        for rank in ranks:
            rank.answer()

    def connect(ranks: list[Job], store: str) -> None:
        ask_all(ranks, "start")
        ask_all(ranks, "connect", str(session.folder / store), 2)
        ask_all(ranks, "build", 16, True)

    def train(name: str, ranks: list[Job], steps: int, fault: str) -> Recording:
        with session.trace(name, ranks) as recording:
            ranks[0].tell("train", steps, ["reduce"])
            ranks[1].tell("train", steps, ["reduce"], fault)
            if fault in ("skip", "stop"):
                time.sleep(HANG_S)
            else:
                ranks[0].answer(), ranks[1].answer()
        return recording

    first, second = pair(), pair()
    connect(first, "first-store")
    session.expect_health("two ranks are healthy", train("pair", first, STEPS // 2, "").report())
    session.expect("a late rank is named", train("late", first, STEPS, "sleep"), ranks=[1])
    recording = train("stuck", first, 20, "stop")
    session.expect("a stuck rank is named", recording, "indulge", cause="hang", ranks=[1])
    for rank in first:
        rank.close()
    connect(second, "second-store")
    recording = train("skipped", second, 20, "skip")
    session.expect("a skipped collective", recording, kind="missing_collective", ranks=[1])


def cost(session: Session) -> None:
    job = session.job()
    ready(job)
    overhead(session, job, "by default")


def overhead(session: Session, job: Job, how: str) -> None:
    """A device that sets the pace hides what the host pays, so the steps are made tiny."""
    job.ask("build", 1)
    extras, usual = [], []
    for number in range(OVERHEAD_ROUNDS):
        before = job.ask("train", STEPS)["step_ms"]
        with session.trace(f"overhead-{how.split()[-1]}-{number}", [job]):
            job.ask("train", STEPS // 2)
            traced = job.ask("train", STEPS)["step_ms"]
        usual.append((before + job.ask("train", STEPS)["step_ms"]) / 2)
        extras.append(traced - usual[-1])
    mean, error = statistics.mean(extras), statistics.stdev(extras) / len(extras) ** 0.5
    figures = f"{mean:.2f} ± {error:.2f} ms on a step of {statistics.mean(usual):.1f} ms"
    session.note(f"what tracing costs the host {how}", None, figures)


GROUPS: list[Callable[[Session], None]] = [
    allocations,
    waits,
    slowdowns,
    advice,
    bridge,
    imports,
    deaths,
    collectives,
    cost,
]
WITHOUT_EBPF = [imports]
