"""One real job that two daemons record: its verdict, its copy in a store, and its tables."""

import json
import re
import shutil
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import faults
import pytest
from harness import (
    PATIENCE_S,
    SYSTRACE,
    TESTS,
    WORKLOADS,
    Rig,
    events,
    free_port,
    memory_report,
    output_of,
    report,
    run,
    select,
    wait_for,
)
from stores import BUCKET, Relay, Store, environment

pytestmark = [pytest.mark.alone, pytest.mark.slow]
MANUAL = (TESTS.parent / "docs/cluster.md").read_text()
NOBODY = ["setpriv", "--reuid=65534", "--regid=0", "--clear-groups"]
ENGINE = """
import json, sys
if sys.argv[1] == "spark":
    from pyspark.sql import SparkSession
    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    for key in ("spark.driver.host", "spark.driver.bindAddress"):
        builder = builder.config(key, "127.0.0.1")
    spark = builder.config("spark.sql.shuffle.partitions", "1").getOrCreate()
setup, *queries = json.load(sys.stdin)
exec(setup)
rows = lambda result: result.collect() if sys.argv[1] == "spark" else result.fetchall()
print(json.dumps([[list(row) for row in rows(sql(query))] for query in queries], default=float))
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """Rank 1 collects garbage. Its daemon attaches later, and has a clock that is 5 s ahead."""
    rig = Rig(tmp_path_factory.mktemp("nodes"))
    skew = rig.folder / "skew.so"
    output_of("gcc", "-shared", "-fPIC", WORKLOADS / "skew.c", "-o", skew)
    try:
        training = faults.Training(rig, "convnet")
        launcher = training.job.pid
        pids = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
        pids.sort(key=lambda pid: b"\0RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes())
        first = rig.daemon("--pid", pids[0], "--host=n0", output=rig.folder / "n0")
        first.wait_until_tracing()
        training.control(faults.Trial(None))
        env = {"LD_PRELOAD": str(skew)}
        second = rig.daemon("--pid", pids[1], "--host=n1", output=rig.folder / "n1", env=env)
        second.wait_until_tracing()
        training.begin(faults.Trial("gc-full", rank=1, onset=30, steps=100, slowdown=2.5))
        training.job.answer()
        first.switch("enable", "tensors", "duration=0")
        training.begin(faults.Trial(None, steps=1))
        training.job.answer()
        first.stop()
        second.stop()
    finally:
        rig.close()
    folders = [first.output, second.output]
    found = report(*folders)
    return SimpleNamespace(root=rig.folder, folders=folders, report=found)


def test_two_daemons_give_one_verdict_on_one_clock(nodes):
    found = nodes.report
    finding = found["findings"][0]
    assert (finding["cause"], finding["ranks"], finding["waiting_ranks"]) == ("gc", [1], [0])
    assert finding["culprits"][0]["host"] == found["jobs"][finding["job"]]["host"] == "n1"
    assert finding["stack"][0]["line"] == faults.line_to_blame("gc-full")
    ((first, second),) = [cluster["nodes"] for cluster in found["clusters"]]
    assert (first["clock_offset_ms"], second["basis"]) == (0, "collectives")
    assert second["clock_offset_ms"] == pytest.approx(5000, abs=1)
    assert found["clusters"][0]["late_ranks"] == [1]
    assert report(nodes.root)["findings"] == found["findings"]
    assert "2 of 2 ranks  SLOW" in output_of(SYSTRACE, "report", *nodes.folders)

    # The two ranks make the same number of steps after the second attach.
    steps = [select(events(nodes.root), role="step", rank=rank) for rank in (0, 1)]
    assert steps[0][0]["step"] == 0 < steps[1][0]["step"]
    own = select(events(nodes.folders[1]), role="step")
    for theirs, joined, alone in zip(*map(reversed, [*steps, own]), strict=False):
        assert joined["step"] == theirs["step"]
        assert joined["start_ns"] == pytest.approx(alone["start_ns"] - 5_000_000_000, abs=1e6)


def test_one_node_alone_does_not_blame_its_waiting_rank(nodes):
    found = report(nodes.folders[0])
    # On a busy host it does lack a CPU.
    own = [finding for finding in found["findings"] if finding["cause"] != "cpu_contention"]
    assert not found["clusters"] and all(not finding["ranks"] for finding in own)
    result = run(SYSTRACE, "report", *nodes.folders, "--parallel=tp=4")
    assert result.returncode == 2 and "do not fit" in result.stderr


@pytest.mark.parametrize("engine", ["duckdb", "spark"])
def test_the_documented_queries_agree_with_the_report(nodes, tmp_path, engine):
    for _ in range(2):
        output_of(SYSTRACE, "export", nodes.root, "--format=parquet", "-o", tmp_path / "tables")
    (setup,) = [it for it in re.findall("```python\n(.*?)```", MANUAL, re.S) if engine in it]
    script = json.dumps([setup, *re.findall("```sql\n(.*?)```", MANUAL, re.S)])
    env = environment(1) | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    answer = output_of(sys.executable, "-c", ENGINE, engine, input=script, cwd=tmp_path, env=env)
    ranks, collections, lines, memory = json.loads(answer.splitlines()[-1])

    finding = nodes.report["findings"][0]
    assert [row[1] for row in ranks] == [1, 0] and ranks[0][0] == ranks[1][0]
    for (_, _, *figures), rank in zip(ranks, nodes.report["ranks"][::-1], strict=True):
        ledger = rank["ledger_ms"]
        expected = [rank["steps"], rank["step_ms_mean"], ledger["peer_wait"], ledger["gc"]]
        assert figures == pytest.approx(expected)
    assert collections[0][:3] == [1, finding["stack"][0]["file"], finding["stack"][0]["line"]]
    assert finding["stack"][0]["line"] in [line for _, line, _ in lines]
    (pool,) = [
        it for it in memory_report(nodes.folders[0])["processes"][0]["pools"] if it["tensors"]
    ]
    assert memory == [[0, "host", True, pool["live_bytes"]]]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("store"))
    try:
        yield Store(rig)
    finally:
        rig.close()


def test_a_store_gives_what_the_folders_do_and_only_what_is_needed_is_fetched(
    nodes, store, public_folder
):
    url, program = f"s3://{BUCKET}/both", shutil.copy(SYSTRACE, public_folder)
    for folder in nodes.folders:
        copy = shutil.copytree(folder, public_folder / folder.name)
        output_of(*NOBODY, program, "ship", copy, url, "--once", env=store.env)
    assert "shipped 0 " in output_of(SYSTRACE, "ship", folder, url, "--once", env=store.env)

    def read(command, *flags, url=url):
        relay = Relay(store.port)
        remote = output_of(SYSTRACE, command, url, *flags, env=relay.env)
        relay.listener.close()
        fetched = {found[1] for it in relay.requests if (found := re.search("/pid-(\\d+)", it))}
        return remote, output_of(SYSTRACE, command, *nodes.folders, *flags), fetched

    remote, local, _ = read("report", "--json", url=f"{url}/2*")
    assert all(json.loads(remote)[key] == json.loads(local)[key] for key in ("findings", "ranks"))
    remote, local, fetched = read("report", "--steps=20:27")
    assert remote == local and fetched == {str(it["pid"]) for it in nodes.report["ranks"]}
    remote, local, _ = read("stacks")
    assert remote == local
    remote, local, fetched = read("export", "--format=jsonl", "--output=-", "--ranks=1")
    assert remote == local and fetched == {str(nodes.report["ranks"][1]["pid"])}


def test_killing_the_uploader_or_the_store_midway_loses_and_doubles_nothing(rig, puppet, store):
    daemon, url = rig.trace(puppet, "--max-disk=2MiB"), f"s3://{BUCKET}/live"

    def fill_a_segment():
        count = len(list(daemon.output.rglob("*.seg")))
        ranges = (f"range {time.time_ns()}-{number}" for number in range(10**9))
        grow = lambda: [puppet.ask(next(ranges)) for _ in range(500)]  # noqa: E731
        wait_for(lambda: grow() and len(list(daemon.output.rglob("*.seg"))) > count, "a segment")

    fill_a_segment()
    relay = Relay(store.port, allowance=1)
    shipper = rig.start(SYSTRACE, "ship", daemon.output, url, env=relay.env)
    assert relay.has_stalled.wait(PATIENCE_S)
    shipper.kill()
    relay.listener.close()

    log = rig.folder / "ship.log"
    with log.open("w") as stderr:
        command = [SYSTRACE, "ship", daemon.output, url, "--every=0.2"]
        shipper = rig.start(*command, env=store.env, stderr=stderr)
    puppet.ask("range while it is written")
    export = [SYSTRACE, "export", url, "--format=jsonl", "--output=-"]
    wait_for(lambda: "while it is written" in run(*export, env=store.env).stdout, "an open segment")
    store.kill()
    fill_a_segment()
    wait_for(lambda: "no good answer" in log.read_text(), "the outage to show")
    store.start()
    wait_for(lambda: "caught up" in log.read_text(), "shipping to resume")
    daemon.stop()
    shipper.send_signal(signal.SIGTERM)
    assert shipper.wait(PATIENCE_S) == 0, log.read_text()
    store.assert_has_copy("live", daemon.output)


def test_a_plain_copy_of_an_open_segment_is_read_and_then_continued(nodes, store, tmp_path):
    """That is what the shipper of format version 1 left."""
    url, copy = f"s3://{BUCKET}/plain", shutil.copytree(nodes.folders[0], tmp_path / "out")
    output_of(SYSTRACE, "ship", copy, url, "--once", env=store.env)
    key, whole = next(it for it in store.objects("plain").items() if "/ledger-" in it[0])
    end = 12
    while end < len(whole) // 2:
        end += 8 + int.from_bytes(whole[end : end + 4], "little")
    store.put(f"plain/{key}", whole[:end])

    def steps():
        found = json.loads(output_of(SYSTRACE, "report", url, "--json", env=store.env))
        return found["ranks"][0]["steps"]

    assert 0 < steps() < report(copy)["ranks"][0]["steps"]
    assert "shipped 1 " in output_of(SYSTRACE, "ship", copy, url, "--once", env=store.env)
    assert steps() == report(copy)["ranks"][0]["steps"]
    assert store.assert_has_copy("plain", copy) == 0


@pytest.mark.parametrize(
    "bucket, changes, cause",
    [
        (BUCKET, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "does not accept the credentials"),
        (BUCKET, {"AWS_ACCESS_KEY_ID": "stranger"}, "does not accept the credentials"),
        ("absent", {}, "has no bucket `absent`"),
        (BUCKET, {"AWS_ENDPOINT_URL": "127.0.0.1"}, "is no endpoint"),
        ("", {}, "names no bucket"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(nodes, store, bucket, changes, cause):
    for command in (["report"], ["watch"], ["ship", nodes.folders[0]]):
        result = run(SYSTRACE, *command, f"s3://{bucket}/both", env=store.env | changes)
        assert result.returncode == 2 and cause in result.stderr, result.stderr
        assert len(result.stderr.splitlines()) == 1


def test_without_keys_no_metadata_service_is_asked():
    relay = Relay(free_port())
    own = relay.env["AWS_ENDPOINT_URL"]
    env = relay.env | {"AWS_METADATA_ENDPOINT": own, "AWS_SECRET_ACCESS_KEY": ""}
    result = run(SYSTRACE, "report", f"s3://{BUCKET}", env=env)
    relay.listener.close()
    assert result.returncode == 2 and "needs credentials" in result.stderr
