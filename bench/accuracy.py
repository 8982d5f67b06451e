"""How often the report names the right rank, cause, line and cost. See README.md."""

import collections
import dataclasses
import itertools
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import faults  # noqa: E402
import harness  # noqa: E402
import stand_ins  # noqa: E402

SLOWDOWNS = [1.2, 1.3, 1.5, 2.0]
HEALTHY_RUNS = 100
# A straggler that is too slight for the ledger to show, but has many steps.
SLIGHT: dict[str, Any] = {"slowdown": 1.04, "steps": 1000, "onset": 200}
TOLERANCE = 0.2
Run = dict[str, Any]
# After this many steps the recording is brief.
SETTLING_STEPS = 450


def plan(rounds: int, seed: int) -> list[tuple[str, Any]]:
    """Each round has every fault once. A quarter of them begin before the attach."""
    chance, trials = random.Random(seed), []
    kinds = itertools.cycle([None, "checkpoint"] * 12 + ["bridged"])
    all_healthy = list(itertools.islice(kinds, HEALTHY_RUNS))
    for number in range(rounds):
        healthy = all_healthy[number::rounds]
        for index, fault in enumerate([*faults.CAUSES, *healthy]):
            is_early = chance.random() < 0.25 and faults.CAUSES.get(fault) != "rank_exit"
            trial = faults.Trial(
                fault,
                rank=chance.randrange(2),
                onset=0 if is_early else chance.randrange(15, 50),
                slowdown=SLOWDOWNS[(number + index) % len(SLOWDOWNS)],
                has_worker=chance.random() < 0.5,
                seed=chance.randrange(1 << 30),
            )
            trial = dataclasses.replace(trial, **SLIGHT) if fault == "slight" else trial
            trials.append((chance.choice(faults.MODELS), trial))
    return trials


def settled(trials: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Each fault begins once the job has long been steady. Few healthy runs are kept."""
    healthy = [it for it in trials if it[1].fault not in faults.CAUSES][::20]
    late = []
    for model, trial in [it for it in trials if it[1].fault in faults.CAUSES] + healthy:
        onset, steps = trial.onset + SETTLING_STEPS, trial.steps + SETTLING_STEPS
        late.append((model, dataclasses.replace(trial, onset=onset, steps=steps)))
    return late


def record(trials: list[tuple[str, Any]], kept: Path) -> Iterator[Run]:
    """A job serves one trial after another, each with a daemon of its own."""
    waiting = list(trials)
    with tempfile.TemporaryDirectory(dir=kept) as scratch:
        runtimes = stand_ins.build(Path(tempfile.mkdtemp(dir=scratch)))
        while waiting:
            rig, model = harness.Rig(Path(tempfile.mkdtemp(dir=scratch))), waiting[0][0]
            try:
                training = faults.Training(rig, model)
                for trial in [trial for its, trial in waiting if its == model]:
                    waiting.remove((model, trial))
                    if trial.fault in faults.ON_STAND_INS:
                        truth = faults.record_on_stand_ins(rig, runtimes, trial)
                    else:
                        truth = training.record(trial)
                    name = f"{len(trials) - len(waiting):03}-{trial.fault}"
                    truth.recording = str(shutil.move(truth.recording, kept / name))
                    yield {"model": model} | vars(trial) | dataclasses.asdict(truth)
                    if trial.fault in faults.FATAL:
                        break
            finally:
                rig.close()


def judge(run: Run) -> dict[str, bool]:
    """Has only the checks that apply to the run."""
    findings = harness.report(run["recording"])["findings"]
    if not run["cause"]:
        return {"right": not findings}
    first = findings[0] if findings else {"cause": None, "ranks": [], "stack": []}
    checks = {
        "right": (first["cause"], first["ranks"]) == (run["cause"], run["ranks"]),
        "fair": all(rank in run["ranks"] for finding in findings for rank in finding["ranks"]),
    }
    if run["line"]:
        checks["line"] = [frame["line"] for frame in first["stack"][:1]] == [run["line"]]
    if run["lost_ms"]:
        error_ms = (first.get("lost_ms_per_step") or 0) - run["lost_ms"]
        name = "growth" if run["fault"] in faults.UNTIMED else "time"
        checks[name] = abs(error_ms) <= TOLERANCE * run["lost_ms"]
    return checks


def latency(folder: Path) -> None:
    """How soon the daemon logs that steps have doubled."""
    folder.mkdir()
    rig = harness.Rig(folder)
    try:
        training = faults.Training(rig, faults.MODELS[0])
        for fault in ("compute", "gc", "data", "fsync", "lock"):
            training.control(faults.Trial(None))
            daemon = rig.trace(training.job)
            training.begin(faults.Trial(fault, onset=100, steps=200, slowdown=2.0))
            harness.wait_for((folder / "begun").exists, "the fault")
            began = time.monotonic() - 2 * training.step_s
            harness.wait_for(lambda it=daemon: "finding:" in it.messages(), "a finding")
            seconds = time.monotonic() - began
            print(f"| Steps that double, to a live finding: {fault} | {seconds:.1f} s | 3 s |")
            training.job.answer()
            daemon.stop()
    finally:
        rig.close()


def measure(trials: list[tuple[str, Any]], kept: Path) -> None:
    """If `kept` has the recordings of an earlier run, those are judged again."""
    kept.mkdir(parents=True, exist_ok=True)
    log = kept / "runs.jsonl"
    if not log.exists():
        with log.open("w", buffering=1) as file:
            for run in record(trials, kept):
                print(json.dumps(run), file=file)

    results = collections.defaultdict(list)
    for run in map(json.loads, log.read_text().splitlines()):
        checks = judge(run)
        results[run["fault"] if run["cause"] else "No finding when healthy"].append(checks)
        results["All faults"] += [checks] if run["cause"] else []
        if missed := [name for name, is_met in checks.items() if not is_met]:
            print(f"missed {', '.join(missed)}: {json.dumps(run)}", file=sys.stderr)

    titles = ["Fault", "Rank and cause", "No waiting rank blamed", "Line"]
    titles += ["Within 20% of the job's clock", "Within 20% of the steps' growth"]
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name in [*faults.CAUSES, "All faults", "No finding when healthy"]:
        outcomes = [
            [checks[check] for checks in results[name] if check in checks]
            for check in ("right", "fair", "line", "time", "growth")
        ]
        cells = [f"{sum(each)}/{len(each)}" if each else "" for each in outcomes]
        print(f"| {name} | {' | '.join(cells)} |")
