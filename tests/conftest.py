import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import cgroups
import pytest
import pythons
import stand_ins
from harness import (
    BRIDGE,
    DAEMON,
    WORKLOADS,
    Rig,
    build_chain,
    build_puppet,
    events,
    output_of,
    wait_for,
)


def pytest_sessionstart():
    if os.geteuid() != 0 or not DAEMON.exists():
        pytest.exit("these tests need root and a release build: run `cargo xtask test`", 1)
    # The daemon would run jobs as that user, who cannot enter the tests' folders.
    os.environ.pop("SUDO_UID", None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    result = yield
    if result.skipped:
        result.outcome, result.longrepr = "failed", f"a skip is a failure: {result.longrepr}"
    return result


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.close()


@pytest.fixture(scope="session")
def puppet_program(tmp_path_factory):
    return build_puppet(tmp_path_factory.mktemp("puppet"))


@pytest.fixture
def puppet(rig, puppet_program):
    """A running job on the stand-in libraries, as rank 3."""
    job = rig.start(puppet_program, env={"RANK": "3"})
    job.ask()
    return job


@pytest.fixture(scope="session")
def runtimes(tmp_path_factory):
    return stand_ins.build(tmp_path_factory.mktemp("runtimes"))


@pytest.fixture
def accelerated(rig, runtimes):
    """Starts accelerated.py on a vendor's stand-ins, and returns once it waits for a line."""

    def start(vendor, rank=0, is_loaded=True, has_bridge=False, **env):
        env |= stand_ins.bridged(runtimes, vendor, BRIDGE) if has_bridge else {}
        options = {"env": env | {"RANK": str(rank)}, "cwd": rig.folder}
        job = rig.python("accelerated.py", vendor, runtimes, **options)
        job.answer()
        if is_loaded:
            job.evaluate("load()")
        return job

    return start


@pytest.fixture
def stalling(rig, runtimes):
    """Starts stalls.py, and returns once it waits for a line."""

    def start(python=sys.executable, *flags, **options):
        command = [python, *flags, WORKLOADS / "stalls.py", runtimes]
        job = rig.start(*command, env={"RANK": "0"}, cwd=rig.folder, **options)
        job.answer()
        return job

    return start


@pytest.fixture
def cgroup(rig):
    """Makes one for a controller, below this process's own."""
    made = []
    yield lambda controller: made.append(cgroups.Cgroup(controller)) or made[-1]
    rig.close()
    for each in made:
        each.remove()


@pytest.fixture
def node(cgroup):
    """All that a test's service may discover."""
    return cgroup("pids")


@pytest.fixture
def launch(rig, node, puppet_program):
    """Starts a puppet on `node`, as a rank of the job with that port."""

    def start(*arguments, rank=0, port=1, env=None, program=puppet_program, **options):
        seat = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "n1", "MASTER_PORT": str(port)}
        options = {"env": seat | (env or {}), "preexec_fn": node.enter} | options
        job = rig.start(program, *arguments, **options)
        job.ask()
        return job

    return start


@pytest.fixture(scope="session")
def chain(tmp_path_factory):
    return build_chain(tmp_path_factory.mktemp("chain"))


@pytest.fixture
def scripted(rig, chain):
    """Starts scripted.py, and returns once it waits for its first line."""

    def start(python=sys.executable, library=chain, **options):
        job = rig.start(python, WORKLOADS / "scripted.py", library, **options)
        job.answer()
        return job

    return start


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(name, marks=[] if name in pythons.QUICK else pytest.mark.slow)
        for name in pythons.SUPPORTED
    ],
)
def python(request, tmp_path_factory):
    return pythons.prepare(request.param, tmp_path_factory.mktemp("python"))


@pytest.fixture
def public_folder():
    """A folder that an unprivileged user can reach, unlike pytest's own."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    output_of("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder)
    yield folder
    output_of("umount", "--lazy", folder)


@pytest.fixture(scope="session")
def ddp(tmp_path_factory):
    """The recording of a torchrun job that was attached to while it trained, and the job's logs."""
    rig = Rig(tmp_path_factory.mktemp("ddp"))
    try:
        job = rig.torchrun("ddp.py", rig.folder)
        logs = [rig.folder / f"rank{rank}.jsonl" for rank in (0, 1)]
        wait_for(
            lambda: all(log.exists() and log.read_text().count("\n") > 3 for log in logs), "steps"
        )
        daemon = rig.trace(job)
        (rig.folder / "finish").touch()
        assert job.finish() == 0
        daemon.wait()
    finally:
        rig.close()
    logs = [[json.loads(line) for line in log.read_text().splitlines()] for log in logs]
    return SimpleNamespace(launcher=job.pid, daemon=daemon, logs=logs, events=events(daemon.output))
