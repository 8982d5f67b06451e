"""Runs the checks, and writes their table. `cargo xtask device-check` calls this as root."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

from .checks import GROUPS, WITHOUT_EBPF
from .session import Session

GROUP_TIMEOUT_S = 180


def give_up(*_: object) -> None:
    raise TimeoutError(f"it has not ended in {GROUP_TIMEOUT_S} s")


def main() -> int:
    names = [group.__name__ for group in GROUPS]
    parser = argparse.ArgumentParser(prog="cargo xtask device-check --")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--output", type=Path, default=Path("systrace-out"), metavar="DIR")
    options, began = parser.parse_args(), time.monotonic()
    folder = options.output.absolute() / time.strftime("device-check-%Y%m%dT%H%M%S")
    folder.mkdir(parents=True)
    session = Session(Path(os.environ["SYSTRACE_BIN"]), folder)

    job = session.job()
    try:
        facts = job.ask("start")
    except RuntimeError:
        facts = None
    job.close()
    if not facts:
        cause = (
            f"cannot run PyTorch 2.9 or later (see {job.log})"
            if facts is None
            else "finds no device"
        )
        sys.exit(f"error: {sys.executable} {cause}. Give --python the Python of your training jobs")
    title = (
        f"{facts['devices']} × {facts['model']}, PyTorch {facts['torch']}, "
        f"Python {platform.python_version()}, Linux {platform.release()}\n\n"
        "| Result | Check | Figures |\n|---|---|---|"
    )
    print(title)
    command = [str(session.binaries / "systrace-daemon"), "--check", f"--output={folder}"]
    check = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    failures = [line[4:].strip() for line in check.stdout.splitlines() if line.startswith("FAIL")]
    session.note("eBPF loads, and probes fire", check.returncode == 0, "; ".join(failures))

    signal.signal(signal.SIGALRM, give_up)
    for group in (it for it in GROUPS if it.__name__ in options.only):
        if check.returncode != 0 and group not in WITHOUT_EBPF:
            session.note(f"`{group.__name__}` needs eBPF, and is left out", None)
            continue
        signal.alarm(GROUP_TIMEOUT_S)
        try:
            group(session)
        except Exception as error:
            session.note(f"`{group.__name__}` runs to its end", False, repr(error))
        finally:
            signal.alarm(0)
            for job in session.jobs:
                job.close()

    table = folder / "table.md"
    table.write_text("\n".join([title, *map(str, session.rows), ""]))
    print(f"\nThat took {time.monotonic() - began:.0f} s. Attach {table} to a bug report.")
    return any(row.holds is False for row in session.rows)


sys.exit(main())
