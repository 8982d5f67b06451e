"""How large the HTML report of a very large job is, and how soon a browser has it."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rig import BINARIES, row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from perfetto_ui import browser_page  # noqa: E402


def measure(folders: Iterator[Path]) -> None:
    wide, long = next(folders), next(folders)
    quiet = subprocess.DEVNULL
    subprocess.run([BINARIES / "examples/cluster", wide, "10240", "1000"], stdout=quiet, check=True)
    trial = {"family": "gloo", "ranks": 2, "steps": 1_000_000, "seed": 1, "output": str(long)}
    subprocess.run([BINARIES / "examples/simulate", json.dumps(trial)], stdout=quiet, check=True)
    for folder, title in [
        (wide, "10,240 ranks by 1,000 steps"),
        (long, "2 ranks by a million steps"),
    ]:
        file = folder.with_suffix(".html")
        subprocess.run(
            [BINARIES / "systrace", "report", folder, "--html", file], stdout=quiet, check=True
        )
        with browser_page() as page:
            began = time.monotonic()
            page.goto(file.as_uri())
            page.click(".chart")
            assert "step" in page.inner_text(".panel")
            seconds = time.monotonic() - began
        figures = f"{file.stat().st_size / 1e6:.1f} MB, open and clicked in {seconds:.1f} s"
        row(f"The page of {title}", figures, "10 MB, 2 s")
