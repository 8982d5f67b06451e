"""Starting jobs and daemons, and keeping the results."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TIMEOUT_S = 120


class Job:
    def __init__(self, log: Path, environment: dict[str, str]) -> None:
        answers, its_end = os.pipe()
        self.answers, self.log = open(answers), log  # noqa: SIM115
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-B", "-m", f"{__package__}.job", str(its_end)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                text=True,
                pass_fds=[its_end],
                env=os.environ | environment,
            )
        os.close(its_end)

    def tell(self, *request: object) -> None:
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def answer(self) -> Any:
        if not (line := self.answers.readline()):
            raise RuntimeError(f"the job has ended. See {self.log}")
        return json.loads(line)

    def ask(self, *request: object) -> Any:
        self.tell(*request)
        return self.answer()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass
class Recording:
    systrace: Path
    folder: Path

    def read(self, *command: str) -> str:
        words = [str(self.systrace), command[0], str(self.folder), *command[1:]]
        return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout

    def report(self) -> Any:
        return json.loads(self.read("report", "--json"))

    def events(self) -> list[dict[str, Any]]:
        lines = self.read("export", "--format=jsonl", "--output=-").splitlines()
        return [json.loads(line) for line in lines]


@dataclass
class Row:
    claim: str
    # None for a figure that is only measured.
    holds: bool | None
    figures: str

    def __str__(self) -> str:
        result = {True: "ok", False: "**FAILED**", None: ""}[self.holds]
        return f"| {result} | {self.claim} | {self.figures.replace('|', '/')} |"


@dataclass
class Session:
    binaries: Path
    folder: Path
    rows: list[Row] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)

    def job(self, **environment: str) -> Job:
        self.jobs.append(Job(self.folder / f"job{len(self.jobs)}.log", environment))
        return self.jobs[-1]

    def bridged_job(self) -> Job:
        bridge = str(self.binaries / "libsystrace_bridge.so")
        if Path("/dev/davinci_manager").exists():
            return self.job(LD_PRELOAD=f"libmspti.so {bridge}")
        return self.job(CUDA_INJECTION64_PATH=bridge, ROCP_TOOL_LIBRARIES=bridge)

    def recording(self, name: str) -> Recording:
        return Recording(self.binaries / "systrace", self.folder / name)

    @contextlib.contextmanager
    def trace(self, name: str, jobs: list[Job], *options: str) -> Iterator[Recording]:
        recording, log = self.recording(name), self.folder / f"{name}.log"
        pids = [f"--pid={job.process.pid}" for job in jobs]
        command = [str(self.binaries / "systrace-daemon"), f"--output={recording.folder}"]
        with log.open("w") as output:
            daemon = subprocess.Popen([*command, *pids, *options], stderr=output)
        try:
            while "tracing " not in log.read_text():
                if daemon.poll() is not None:
                    raise RuntimeError(f"the daemon has not started. See {log}")
                time.sleep(0.05)
            yield recording
        finally:
            daemon.send_signal(signal.SIGINT)
            daemon.wait(TIMEOUT_S)

    def note(self, claim: str, holds: bool | None, figures: str = "") -> None:
        self.rows.append(Row(claim, holds, figures))
        print(self.rows[-1], flush=True)

    def compare(self, claim: str, ours: float, theirs: float, unit: str, within: float) -> None:
        figures = f"{ours:.1f} against {theirs:.1f} {unit}"
        self.note(f"{claim}, within {within:.0%}", abs(ours - theirs) <= within * theirs, figures)

    def expect(self, claim: str, recording: Recording, says: str = "", **fields: object) -> None:
        """That the first finding has those `fields`, and `says` so somewhere."""
        first: Any = next(iter(recording.report()["findings"]), {})
        holds = fields.items() <= first.items() and says in json.dumps(first)
        self.note(claim, holds, first.get("summary", "no finding"))

    def expect_health(self, claim: str, report: Any) -> None:
        found = [it["summary"] for it in report["findings"] + report["warnings"]]
        self.note(claim, report["status"] == "healthy" and not found, "; ".join(found))
