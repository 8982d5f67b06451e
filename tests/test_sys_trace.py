"""What users of openEuler sysTrace rely on: its files, commands, socket and function list."""

import csv
import itertools
import json
import os
import shutil
import socket
import sys

import pytest
from harness import DAEMON, SYSTRACE, events, output_of, run, select, wait_for
from sys_trace import ask, decode, lines, send

LOADER = "torch.utils.data.dataloader@_BaseDataLoaderIter@__next__"
BACKWARD = "torch@autograd@backward"
NOBODY = 65534


def export(daemon, folder, *flags):
    """Returns what it says is left out."""
    result = run(SYSTRACE, "export", daemon.output, "--format=systrace", "-o", folder, *flags)
    assert result.returncode == 0, result.stderr
    said = [line.removeprefix("warning: ") for line in result.stderr.splitlines()]
    assert (folder / "left-out.txt").read_text().splitlines() == said
    return result.stderr


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


@pytest.mark.parametrize("rank", [0, 1])
def test_a_timeline_has_the_jobs_own_times(ddp, tmp_path, rank):
    said = export(ddp.daemon, tmp_path)
    export(ddp.daemon, tmp_path, "--json")
    log = ddp.logs[rank]
    stem = tmp_path / "timeline" / f"{socket.gethostname()}--0000{rank}--{log[0]['pid']}"
    timeline = decode("Pytorch", stem.with_name(f"{stem.name}.timeline"))
    assert (timeline.rank, timeline.comm) == (rank, "ddp.py")
    for name, edge in [(LOADER, 0), (BACKWARD, 3)]:
        stages = [it for it in timeline.pytorch_stages if it.stage_type == name]
        assert [it.stage_id for it in stages] == list(range(1, len(stages) + 1))
        assert len(stages) >= 25
        for stage, entry in zip(reversed(stages), reversed(log), strict=False):
            before_us, after_us = (ns // 1000 for ns in entry["times"][edge : edge + 2])
            assert before_us <= stage.start_us <= stage.end_us <= after_us

    fields = ["start_us", "end_us", "stage_id", "stage_type"]
    as_json = lines(stem.with_name(f"{stem.name}.json"))
    assert [[line[field] for field in fields] for line in as_json] == [
        [getattr(stage, field) for field in fields] for stage in timeline.pytorch_stages
    ]
    assert {line["rank"] for line in as_json} == {rank}
    assert all(f"no {name}/" in said for name in ("hbm", "mspti", "Mutex"))
    assert not (tmp_path / "hbm").exists()


def test_each_sleep_is_one_time_off_the_cpu(ddp, tmp_path):
    export(ddp.daemon, tmp_path, "--ranks=1")
    export(ddp.daemon, tmp_path, "--ranks=1", "--json")
    pid = ddp.logs[1][0]["pid"]
    path = only(tmp_path, "osprobe/*.pb")
    assert path.name == f"osprobe_trace_rank1_{pid}.pb"
    entries = decode("OSprobe", path).OSprobe_entries
    own = [it for it in entries if (it.key, it.OS_event_type, it.rank) == (pid, 4, 1)]
    for entry in ddp.logs[1][-20:]:
        before_us, after_us = (ns // 1000 for ns in entry["times"][1:3])
        inside = [it for it in own if before_us <= it.start_us <= it.start_us + it.dur <= after_us]
        assert max(it.dur for it in inside) >= 55_000
    assert all(one.rundelay <= other.rundelay for one, other in itertools.pairwise(own))
    waits = [it for it in select(ddp.events, role="run_queue", tid=pid) if not it["estimated"]]
    assert own[-1].rundelay == sum(it["end_ns"] - it["start_ns"] for it in waits if it["end_ns"])

    as_json = [it for line in lines(path.with_suffix(".json")) for it in line["os_entries"]]
    keys = ["key", "start", "dur", "delay", "type", "rank", "comm", "ncomm", "npid"]
    assert [[it[key] for key in keys] for it in as_json] == [
        [getattr(it, field.name) for field in it.DESCRIPTOR.fields] for it in entries
    ]


def test_device_memory_has_its_batch_its_stage_and_native_frames(rig, accelerated):
    job = accelerated("ascend", rank=5)
    # The first allocation also makes a context.
    job.evaluate("allocate(1)")
    daemon = rig.trace(job)
    for _ in range(3):
        job.evaluate("within('enumerate(DataLoader)#_Iter.__next__', int)")
    _, address = job.evaluate("within('DistributedDataParallel.forward', lambda: allocate(4096))")
    job.evaluate(f"free({address}), allocate(64, way=-1), allocate(1 << 60)")
    daemon.stop()

    said = export(daemon, rig.folder / "dump")
    export(daemon, rig.folder / "dump", "--json")
    path = rig.folder / f"dump/hbm/hbm_trace_rank5_{job.pid}.pb"
    memory = decode("ProcMem", path)
    (alloc,), (free,) = memory.mem_alloc_stacks, memory.mem_free_stacks
    assert (memory.pid, alloc.alloc_ptr, alloc.mem_size) == (5, address, 4096)
    assert (alloc.stage_id, alloc.stage_type) == (3, 2)
    assert (free.alloc_ptr, free.stage_id, free.stage_type) == (address, 3, 0)
    frames = [{"so": it.so_name, "off": hex(it.address)} for it in alloc.stack_frames]
    assert 2 < len(frames) <= 32 and any("libffi" in frame["so"] for frame in frames)
    block = {"ptr": hex(address), "sid": 3}
    assert lines(path.with_suffix(".json")) == [
        {"pid": 5, "alloc": [block | {"sz": 4096, "st": 2, "stack": frames}], "free": []},
        {"pid": 5, "alloc": [], "free": [block]},
    ]
    assert "failed allocations, left out: 1" in said and "of host memory" in said


@pytest.mark.parametrize("has_bridge", [True, False])
def test_collectives_get_device_rows_only_where_the_device_was_timed(rig, accelerated, has_bridge):
    job = accelerated("ascend", rank=2, has_bridge=has_bridge)
    daemon = rig.trace(job, "--host=node-7")
    if has_bridge:
        wait_for(lambda: job.evaluate("call('is_observed')"), "the bridge")
        daemon.repeat_until_seen(lambda: job.evaluate("call('flood', 1)"), role="api")
    before_ns, _, after_ns = job.evaluate(
        "time.time_ns(), give_work(vendor.connect(1, 1, 0), 4), time.time_ns()"
    )
    assert job.finish() == 0
    daemon.wait()

    said = export(daemon, rig.folder / "dump")
    with (rig.folder / "dump/mspti/hccl_activity-node_7-.2.csv").open() as file:
        rows = list(csv.DictReader(file))
    sources = "01" if has_bridge else "0"
    assert [(row["Id"], row["SourceKind"], row["Flag"]) for row in rows] == list(
        itertools.product("1234", sources, ["16", "32"])
    )
    for row in rows:
        operation, _, dtype, count = row["Name"].split("!")
        assert (operation, dtype, count) == ("comm:HcclAllReduce", "float32", "1000")
        place = [job.pid, job.pid] if row["SourceKind"] == "0" else [3, 7]
        assert [int(value) for value in list(row.values())[6:]] == 2 * place
        assert before_ns < int(row["Timestamp"]) < after_ns
    assert ("collectives with no device rows" in said) != has_bridge


def test_its_commands_record_file_calls_locks_and_the_gil(rig, stalling):
    job, path = stalling(), rig.folder / 'a "file"'
    daemon = rig.trace(job, "--ring-size=64MiB")
    for words in [("IO",), ("GIL", f"pid={job.pid}"), ("Mutex", "min_dur_ns=50000000")]:
        assert "until it is disabled" in daemon.switch("enable", *words)
    before_ns, *_, after_ns = job.evaluate(
        f"time.time_ns(), make_file({str(path)!r}, 100), os.stat({str(path)!r}), gil(), "
        "pthread_lock('pthread_mutex_lock', 'pthread_mutex_unlock'), time.time_ns()"
    )
    for plugin in ("IO", "GIL", "Mutex"):
        daemon.switch("disable", plugin)
    daemon.stop()
    dump = rig.folder / "dump"
    said = export(daemon, dump)
    export(daemon, dump, "--json")

    entries = decode("IO", dump / f"io/io_trace_rank0_{job.pid}.pb").IO_entries
    its = [it for it in entries if it.file_name == bytes(path)]
    assert {10, 2, 12, 11} == {it.io_type for it in its}
    assert all(before_ns < 1000 * it.start_us < after_ns for it in its)
    as_json = [it for line in lines(only(dump, "io/*.json")) for it in line["io_entries"]]
    assert {it["type"] for it in as_json if it["file"] == str(path)} == {1, 10, 9}
    assert "file calls that sysTrace has no type for" in said

    calls = json.loads((dump / f"Mutex/Mutex_{job.pid}_rank_0.json").read_text())["traceEvents"]
    (call,) = [it for it in calls if it["name"] == "pthread_mutex_lock"]
    assert (call["ph"], call["pid"], call["tid"]) == ("X", "0", f"Mutex_{job.pid}")
    assert before_ns < 1000 * call["ts"] < after_ns and 50e3 <= call["dur"] < 60e6

    marks = json.loads((dump / f"GIL/GIL_{job.pid}_rank_0.json").read_text())
    own = [mark for mark in marks if mark["tid"] == f"GIL_{job.pid}"]
    assert [mark["ph"] for mark in own] == len(own) // 2 * ["B", "E"]
    assert [mark["ts"] for mark in own] == sorted(mark["ts"] for mark in own)
    assert {mark["name"] for mark in own} == {"take_gil", "drop_gil"}
    # The hog keeps it for a tenth of a second after the wait has begun.
    pairs = zip(own[::2], own[1::2], strict=True)
    assert max(end["ts"] - begin["ts"] for begin, end in pairs) > 50e3


def test_each_plugin_switches_its_collectors(rig, stalling):
    job = stalling()
    daemon = rig.trace(job)
    perf = f"args=-p {job.pid} -e branch-misses,minor-faults,r6013 --timeout 600000"
    for (plugin, *settings), collectors in [
        (["HBM", "duration=600"], ["memory"]),
        (["MSPTI", "event=marker,kernel,api"], ["collectives", "device", "api"]),
        (["CPU"], ["sched"]),
        (["Memory"], ["paging"]),
        (["CacheMiss", perf], ["counters"]),
        (["Ftrace", "cpu_list=0", "events=sched/sched_switch", "event_stack_trace=0"], ["ftrace"]),
        (["Trace", "args=record -e sched:sched_switch sleep 600"], ["ftrace"]),
    ]:
        for words, states in [
            (["disable", plugin], {"off", "detaching"}),
            (["enable", plugin, *settings], {"on"}),
            (["disable", plugin], {"off", "detaching"}),
        ]:
            daemon.switch(*words)
            assert {daemon.collector(name)["state"] for name in collectors} <= states, words

    daemon.switch("enable", "CacheMiss", perf)
    daemon.repeat_until_seen(lambda: job.evaluate("len(bytearray(1 << 26))"), name="minor_faults")
    marker = rig.folder / "ran"
    for plugin, args, name in [
        ("CacheMiss", f"-e cycles; touch {marker}", "`touch`"),
        ("CacheMiss", "-e cycles,nonsense", "`nonsense`"),
        ("Trace", f"record -e sched -o {marker}", "`-o`"),
        ("Trace", f"record -e $(touch${{IFS}}{marker})", "$(touch"),
    ]:
        result = daemon.control("enable", plugin, f"args={args}")
        assert result.returncode == 2 and name in result.stderr
    assert not marker.exists()


def test_its_socket_is_opt_in_answers_in_its_words_and_serves_only_root(rig, puppet, public_folder):
    plain = rig.trace(puppet)
    assert f"sysTrace_{plain.process.pid}.sock" not in output_of("cat", "/proc/net/unix")
    plain.stop()

    daemon = rig.trace(puppet, "--compat-socket", public_folder)
    path = public_folder / f"sysTrace_{daemon.process.pid}.sock"
    assert ask(path, "enable", "IO", duration="600") == "ACK_OK"
    assert 500 < daemon.collector("io-calls")["seconds_left"] <= 600
    assert ask(path, "enable", "Mutex", min_dur_ns="soon") == "ACK_FAIL"
    assert "min_dur_ns=soon" in daemon.messages()
    assert ask(path, "enable", "Nothing") == "ACK_NOT_FOUND"
    assert ask(path, "restart", "IO") == "ACK_UNKNOWN_ACTION"
    for payload in (b"set L1=true", b"[]", b'{"path": "' + 1013 * b"x"):
        assert send(path, payload) == "ACK_JSON_ERR"

    # Then only the daemon's own check is left.
    path.chmod(0o666)
    os.seteuid(NOBODY)
    try:
        with socket.socket(socket.AF_UNIX) as stranger:
            stranger.connect(str(path))
            assert stranger.recv(255) == b"ACK_FAIL"
    finally:
        os.seteuid(0)
    assert ask(path, "disable", "IO") == "ACK_OK"
    assert daemon.collector("io-calls")["state"] != "on"
    daemon.stop()
    assert not path.exists()


def with_function_list(folder, content):
    """The start of a command that runs with an /etc of its own."""
    (folder / "etc/systrace/config").mkdir(parents=True, exist_ok=True)
    (folder / "etc/systrace/config/PyFuncList").write_bytes(content)
    shutil.copy("/etc/ld.so.cache", folder / "etc")
    script = f'mount --bind {folder}/etc /etc && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh"]


def test_its_function_list_and_its_folder_need_no_flag(rig):
    source = (
        "import gc, sys\ndef work(): gc.collect()\nfor _ in sys.stdin: print(work(), flush=True)"
    )
    job = rig.start(sys.executable, "-c", source, env={"RANK": "4"})
    job.ask()
    listed = "\ufeff# Mine\r\n\r\nGC\r\n__main__@work  \r\n__main__@work\r\n".encode()
    dump, log = rig.folder / "dump", rig.folder / "log"
    env = {"SYSTRACE_DUMP_PATH": str(dump)}
    command = [*with_function_list(rig.folder, listed), DAEMON, "--budget=off", "--pid", job.pid]
    with log.open("w") as stderr:
        daemon = rig.start(*command, env=env, stderr=stderr)
    wait_for(lambda: "tracing " in log.read_text(), "the daemon to attach")
    for _ in range(3):
        job.ask()
    # Frames are named while the job lives.
    wait_for(lambda: len(select(events(dump), role="gc")) == 3, "the collections")
    assert job.finish() == 0 and daemon.wait() == 0
    assert len(select(events(dump), role="python", name="__main__@work")) == 3

    output_of(SYSTRACE, "export", dump, "--format=systrace", env=os.environ | env)
    stages = decode("Pytorch", only(dump, "timeline/*--00004--*.timeline")).pytorch_stages
    calls = [stage for stage in stages if stage.stage_type == "__main__@work"]
    assert [call.stage_id for call in calls] == [1, 2, 3]
    assert list(calls[0].stack_frames) == ["<module>@<string>:3"]
    for call in calls:
        (inside,) = [it for it in stages if call.start_us < it.start_us < call.end_us]
        assert inside.stage_type == "GC" and inside.HasField("gc_debug")
        assert inside.stack_frames[0] == "work@<string>:2"

    result = run(*with_function_list(rig.folder, b"GC\n\nwork\n"), DAEMON, "--pid", os.getpid())
    assert result.returncode == 1 and "PyFuncList: line 3: `work`" in result.stderr


def test_a_failed_export_leaves_nothing_and_says_why(ddp, tmp_path, small_disk):
    (small_disk / "filler").write_bytes(bytes((1 << 20) - 8192))
    for flags, cause in [
        (["--format=systrace", "-o", small_disk], "No space"),
        (["--format=systrace", "-o", tmp_path / "dump", "--ranks=9"], "nothing matches"),
        (["--format=systrace", "-o", "-"], "a folder"),
        (["--format=systrace"], "--output"),
        (["--json", "-o", tmp_path / "dump/job.jsonl"], "--format systrace"),
    ]:
        result = run(SYSTRACE, "export", ddp.daemon.output, *flags)
        assert result.returncode == 2 and cause in result.stderr
    assert os.listdir(small_disk) == ["filler"] and not os.listdir(tmp_path / "dump")
