"""Runs each command of the tutorial and the how-to guides, and follows the manual's links."""

import os
import re
import shutil
import sys

import pytest
from harness import BINARIES, PATIENCE_S, TESTS, enter_private_network, report, run, wait_for

DOCS = TESTS.parent / "docs"
GUIDES = {"tutorial": (DOCS / "tutorial.md").read_text()} | {
    section.partition("\n")[0]: section
    for section in (DOCS / "how-to.md").read_text().split("\n## ")[1:]
}
# What differs from run to run: figures with their units, the host, and what is left out.
VARYING = r"((?:\s*-?\d[\d.:,-]*(?: of the)?)+(?: (?:[KMG]iB|s|min|h)\b)?|\bnode7\b|…)"


def commands(guide):
    """Each with the lines that are shown of its output."""
    text = "".join(re.findall("```console\n(.*?)```", guide, re.S))
    return [part.splitlines() for part in re.split(r"^\$ ", text, flags=re.M)[1:]]


def missing(shown, output):
    def pattern(line):
        return ".*".join(map(re.escape, re.split(VARYING, line)[::2]))

    return [line for line in shown if not re.search(f"^{pattern(line)}$", output, re.M)]


@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.parametrize("name", GUIDES)
def test_a_guide_does_what_it_says(rig, name):
    shutil.copytree(TESTS.parent / "demo", rig.folder / "demo")
    path = f"{BINARIES}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    env = {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": "29500"}
    options = {"cwd": rig.folder, "preexec_fn": enter_private_network}
    assert commands(GUIDES[name])
    for command, *shown in commands(GUIDES[name]):
        if command.endswith("&"):
            job = rig.start(*command.split()[:-1], env=env, **options)
            wait_for(lambda: "step 40" in job.answer(), "the job to train")  # noqa: B023
            continue
        is_live = "$!" in command
        words = (command.replace("$!", str(job.pid)) if is_live else command).split()

        def attempt(words=words):
            result = run(*words, env=os.environ | env, timeout=2 * PATIENCE_S, **options)
            assert (result.returncode != 0) == ("crash" in words), result.stderr
            return result.stdout + result.stderr

        if is_live:
            wait_for(lambda: not missing(shown, attempt()), f"the output of {command}")  # noqa: B023
        else:
            assert not missing(shown, output := attempt()), output
    if name == "Memory grows":
        leak = report(rig.folder / "leak")["findings"][0]["leak"]
        assert leak["bytes_per_step"] == pytest.approx(1 << 20, rel=0.25)


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall("^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    places = ["*.md", "docs/**/*.md", "*/README.md", "*/catalog/README.md"]
    pages = [page for place in places for page in TESTS.parent.glob(place)]
    broken = []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or anchor and anchor not in anchors(target):
                broken.append(f"{page}: {path}#{anchor}")
    assert len(pages) > 20 and not broken
