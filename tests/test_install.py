"""`cargo install` from a git URL, with nothing but cargo."""

import shutil

import pytest
from harness import BINARIES, TESTS, output_of


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_installed_binaries_run_without_the_checkout(rig, puppet, public_folder):
    repository = public_folder / "repository"
    git = [
        "git",
        "-c",
        "safe.directory=*",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
    ]
    listed = output_of(
        *git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=TESTS.parent
    )
    for name in listed.split("\0"):
        if (TESTS.parent / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(TESTS.parent / name, repository / name)
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        output_of(*git, *arguments, cwd=repository)

    # A folder of its own, since the build would replace the binaries that other tests use.
    target = BINARIES.parent / "install"
    # Root would leave files in cargo's folders that their owner cannot delete.
    owner = BINARIES.stat()
    output_of("chown", "-R", f"{owner.st_uid}:{owner.st_gid}", public_folder)
    output_of(
        *(
            "cargo",
            "install",
            "--locked",
            "--git",
            repository.as_uri(),
            "systrace-daemon",
            "systrace-cli",
        ),
        *("--root", public_folder, "--target-dir", target),
        user=owner.st_uid,
        group=owner.st_gid,
        cwd=public_folder,
        timeout=1700,
    )
    shutil.rmtree(repository)

    daemon = rig.trace(puppet, program=public_folder / "bin/systrace-daemon", cwd="/")
    puppet.ask("train 4")
    daemon.stop()
    assert '"steps": 3' in output_of(
        public_folder / "bin/systrace", "report", "--json", daemon.output, cwd="/"
    )
