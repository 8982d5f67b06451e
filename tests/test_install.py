"""`cargo install` from a git URL, with nothing but cargo."""

import os
import shutil

import pytest
from harness import BINARIES, TESTS, output_of

GIT = ["git", "-c", "safe.directory=*", "-c", "user.name=test", "-c", "user.email=test@example.com"]


def snapshot(repository):
    """Commits what git would take of the checkout, and returns its URL."""
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in output_of(*GIT, *listing, cwd=TESTS.parent).split("\0"):
        if (TESTS.parent / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(TESTS.parent / name, repository / name)
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        output_of(*GIT, *arguments, cwd=repository)
    return repository.as_uri()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_installed_binaries_run_without_the_checkout(rig, puppet, public_folder):
    url = snapshot(public_folder / "repository")
    install = ["cargo", "install", "--locked", "--git", url, "systrace-daemon", "systrace-cli"]
    # A target folder of its own, since the build would replace the binaries that other tests use.
    target = ["--target-dir", BINARIES.parent / "install"]
    # Root would leave files in cargo's folders that their owner cannot delete.
    user, group = BINARIES.stat().st_uid, BINARIES.stat().st_gid
    output_of("chown", "-R", f"{user}:{group}", public_folder)
    # The other tests run optimised programs, which take three times as long to build.
    env = os.environ | {"CARGO_PROFILE_RELEASE_OPT_LEVEL": "0", "CARGO_PROFILE_RELEASE_LTO": "off"}
    as_owner = {"user": user, "group": group, "env": env, "cwd": public_folder / "repository"}
    # Cargo takes its own git checkouts never to change, and would link what an earlier run built.
    output_of("cargo", "clean", "--locked", "--release", "--workspace", *target, **as_owner)
    as_owner["cwd"] = public_folder
    output_of(*install, "--root", public_folder, *target, timeout=1700, **as_owner)
    shutil.rmtree(public_folder / "repository")

    daemon = rig.trace(puppet, program=public_folder / "bin/systrace-daemon", cwd="/")
    puppet.ask("train 4")
    daemon.stop()
    summary = output_of(public_folder / "bin/systrace", "report", "--json", daemon.output, cwd="/")
    assert '"steps": 3' in summary
