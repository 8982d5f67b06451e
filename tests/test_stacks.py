"""Native unwinding, sampling, and targets that make both hard."""

import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from harness import (
    SYSTRACE,
    WORKLOADS,
    events,
    functions,
    is_in_order,
    output_of,
    python_frames,
    report,
    select,
    wait_for,
)

CHAIN = (WORKLOADS / "chain.c").read_text().splitlines()
THROUGH_C = ["inlined", "middle", "call_back"]


def is_in_c(stack):
    return any(frame.get("module", "").endswith("libchain.so") for frame in stack)


def assert_has_files_and_lines(stack):
    frames = [frame for frame in stack if frame.get("function") in THROUGH_C]
    assert [CHAIN[frame["line"] - 1].strip() for frame in frames] == [
        "callback();  // the call back",
        "inlined(callback);",
        "middle(callback);",
    ]
    assert {frame["file"] for frame in frames} == {str(WORKLOADS / "chain.c")}


def split_debug_file(chain, library, debug):
    output_of("objcopy", "--only-keep-debug", "--compress-debug-sections=zlib", chain, debug)
    output_of("objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", chain, library)


def symbol_server(daemon):
    """Its folder in /proc."""
    lists = Path(f"/proc/{daemon.process.pid}/task").glob("*/children")
    children = [Path("/proc", pid) for each in lists for pid in each.read_text().split()]
    (server,) = [it for it in children if b"--symbol-server" in (it / "cmdline").read_bytes()]
    return server


def status_of(process):
    lines = (line.partition(":") for line in (process / "status").read_text().splitlines())
    return {name: value.split() for name, _, value in lines}


def file_offsets(pid, addresses):
    places = []
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, _, offset, *_, path = line.split()
        start, end = (int(bound, 16) for bound in span.split("-"))
        places.append((range(start, end), int(offset, 16) - start, path))
    return [(path, at + shift) for at in addresses for span, shift, path in places if at in span]


def test_native_frames_equal_backtrace_through_a_signal_handler(rig, scripted):
    job = scripted()
    daemon = rig.trace(job)
    job.tell("in_handler()")
    stack = daemon.blocked_sample(0, lambda stack: "trace_and_wait" in functions(stack))["stack"]
    expected = file_offsets(job.pid, job.resume())
    daemon.stop()

    inner = functions(stack).index("trace_and_wait")
    native = [(f["module"], f["offset"]) for f in stack[inner + 1 :] if f["lang"] == "native"]
    # Inlined functions share their caller's address. The first of backtrace()'s is its own call.
    physical = [
        place for index, place in enumerate(native) if place not in native[index - 1 : index]
    ]
    assert physical == expected[1:] and len(physical) > 15


def test_inlined_functions_and_lines_come_from_debug_information(rig, scripted):
    job = scripted()
    daemon = rig.trace(job)
    job.evaluate("nested()")
    assert_has_files_and_lines(daemon.blocked_sample(0, is_in_c)["stack"])


@pytest.mark.parametrize("without", ["", "-setuid,-setgid,-setpcap,-kill"])
def test_the_symbol_server_has_no_privilege_and_inherits_nothing(rig, scripted, without):
    job = scripted()
    limited = ["setpriv", "--groups=4", *([f"--bounding-set={without}"] if without else [])]
    with (rig.folder / "inherited").open("w") as inherited:
        daemon = rig.trace(job, before=limited, env={"TOKEN": "x"}, pass_fds=[inherited.fileno()])
    job.evaluate("nested()")
    assert_has_files_and_lines(daemon.blocked_sample(0, is_in_c)["stack"])

    server = symbol_server(daemon)
    status = status_of(server)
    assert {status[f"Cap{it}"][0] for it in ("Inh", "Prm", "Eff", "Amb")} == {16 * "0"}
    assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])
    assert (server / "environ").read_bytes() == b"" and (server / "cwd").readlink() == Path("/")
    held = [str(link.readlink()) for link in (server / "fd").iterdir()]
    assert not [it for it in held if it.startswith(str(rig.folder)) or "bpf" in it]
    assert ("Give the daemon CAP_SETUID" in daemon.messages()) == bool(without)
    if not without:
        assert status["Uid"] == status["Gid"] == 4 * ["65534"] and not status["Groups"]
        assert status["CapBnd"] == [16 * "0"]


@pytest.mark.parametrize("owner", [0, 1234])
@pytest.mark.parametrize("is_split", [False, True])
def test_files_that_only_their_owner_can_read_have_lines(rig, scripted, chain, owner, is_split):
    folder = rig.folder / "private"
    folder.mkdir(0o700)
    library = Path(shutil.copy(chain, folder))
    if is_split:
        split_debug_file(chain, library, folder / "libchain.debug")
    for file in folder.iterdir():
        os.chown(file, owner, owner)
        file.chmod(0o600)
    job = scripted(library=library)
    daemon = rig.trace(job)
    job.evaluate("nested()")
    assert_has_files_and_lines(daemon.blocked_sample(0, is_in_c)["stack"])


def test_a_symbol_server_that_dies_is_replaced_with_a_warning(rig, scripted):
    job = scripted()
    daemon = rig.trace(job)
    daemon.blocked_sample(0)
    os.kill(int(symbol_server(daemon).name), signal.SIGKILL)
    job.evaluate("nested()")
    stack = daemon.blocked_sample(0, is_in_c)["stack"]
    assert is_in_order(["middle", "call_back"], functions(stack))
    assert "lack file and line, as the symbol server failed" in daemon.messages()


def test_generated_code_leaves_a_gap_that_is_marked(rig, scripted):
    job = scripted()
    daemon = rig.trace(job)
    traceback = job.evaluate("generated()")
    sample = daemon.blocked_sample(0, is_in_c)
    assert sample["args"]["stack_guessed"] and "stack_cut" not in sample["args"]
    assert is_in_order(["wait", None, "call_generated", "generated"], functions(sample["stack"]))
    assert python_frames(sample["stack"]) == traceback


def test_a_stack_that_is_too_deep_says_so(rig, scripted):
    job = scripted()
    daemon = rig.trace(job)
    traceback = job.evaluate("deep(2000)")
    sample = daemon.blocked_sample(time.time_ns())
    assert sample["args"]["stack_cut"]
    assert python_frames(sample["stack"]) == traceback[:1024]


def test_many_short_sleeps_weigh_as_much_as_their_time(rig, scripted):
    job = scripted()
    daemon = rig.trace(job, "--sample-rate=499")
    times = job.evaluate("share_time()")
    daemon.stop()

    recorded = select(events(daemon.output), tid=job.pid)
    for name, state in [("nap", "blocked"), ("many_naps", "blocked"), ("spin", "running")]:
        # The scheduler's account of that time, so that a busy machine changes both alike.
        waits = [
            e for e in recorded if e["role"] == "off_cpu" and e["start_ns"] in range(*times[name])
        ]
        true_ns = (
            sum(wait["end_ns"] - wait["start_ns"] for wait in waits) if state == "blocked" else 1e9
        )
        samples = select(recorded, kind="sample", name=state)
        inside = [sample for sample in samples if name in functions(sample.get("stack", []))]
        assert 0.5 < sum(sample["args"]["period_ns"] for sample in inside) / true_ns < 1.5, name


def test_threads_that_were_blocked_at_the_attach_are_shown_and_alike_ranks_grouped(rig, scripted):
    jobs = [scripted(env={"RANK": str(rank)}) for rank in range(4)]
    for rank, job in enumerate(jobs):
        traceback = job.evaluate("deep(2)" if rank == 1 else "nested_on_a_thread()")
    daemon = rig.trace(jobs[0], *(f"--pid={job.pid}" for job in jobs[1:]))
    for job in jobs:
        daemon.blocked_sample(0, pid=job.pid)
    daemon.stop()

    groups = json.loads(output_of(SYSTRACE, "stacks", daemon.output, "--json"))["groups"]
    ranks = [sorted(thread["rank"] for thread in group["threads"]) for group in groups]
    assert ranks == [[1], [0, 2, 3], [0, 2, 3]]
    assert all(python_frames(thread["stack"]) == traceback for thread in groups[2]["threads"])
    paragraphs = output_of(SYSTRACE, "stacks", daemon.output).split("\n\n")
    assert paragraphs[0].startswith("rank 1: main thread") and "blocked" in paragraphs[0]
    assert paragraphs[1].startswith("ranks 0,2-3: main thread (3 of them), blocked")
    file, function, line = traceback[0]
    assert f"    {function} ({file}:{line})\n" in paragraphs[2] and "call_back" not in paragraphs[2]
    assert "call_back" in output_of(SYSTRACE, "stacks", daemon.output, "--full", "--ranks=2")


def names_at_the_collection(daemon):
    """The job is Debian's Python, since a collection has native frames only in a stripped one."""
    (collection,) = select(events(daemon.output), role="gc")
    assert is_in_order(["PyEval_EvalCode", "Py_RunMain", "_start"], functions(collection["stack"]))
    return [name for _, name, _ in python_frames(collection["stack"])]


def test_a_stack_that_was_read_before_a_kill_keeps_its_names(rig, scripted):
    job = scripted("/usr/bin/python3")
    daemon = rig.trace(job)
    job.tell("setattr(os, 'kill', lambda *_: os.read(0, 1)), die_in_new_code()")
    wait_for(
        lambda: [it for it in select(events(daemon.output), role="gc") if it.get("stack")],
        "the collection's stack",
    )
    job.kill()
    daemon.wait()
    inner = ["die_in_new_code.<locals>.never_seen_before", "die_in_new_code"]
    assert names_at_the_collection(daemon) == [*inner, "<module>", "<module>"]


def test_a_stack_that_is_read_after_a_kill_names_only_code_that_was_known(rig, scripted):
    job = scripted("/usr/bin/python3")
    daemon = rig.trace(job)
    daemon.blocked_sample(0, python_frames)
    with daemon.frozen():
        job.tell("die_in_new_code()")
        assert job.wait() == -signal.SIGKILL
    daemon.wait()
    assert names_at_the_collection(daemon) == [None, None, None, "<module>"]


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_a_library_keeps_its_names_when_its_file_goes(rig, scripted, chain, fate):
    library = Path(shutil.copy(chain, rig.folder))
    job = scripted(library=library)
    library.unlink()
    if fate == "replaced":
        shutil.copy("/bin/true", library)
    daemon = rig.trace(job)
    job.evaluate("nested()")
    assert_has_files_and_lines(daemon.blocked_sample(0, is_in_c)["stack"])


@pytest.mark.parametrize("is_split", [False, True])
def test_a_job_in_a_container(rig, chain, is_split):
    """Its files are on overlayfs, at paths where the host has none, and it is its own pid 1."""
    for name in ("lower", "upper", "work"):
        (rig.folder / name).mkdir()
    for file in (chain, WORKLOADS / "scripted.py", "/usr/bin/python3"):
        shutil.copy(file, rig.folder / "lower")
    if is_split:
        split_debug_file(chain, rig.folder / "lower/libchain.so", rig.folder / "lower/chain.debug")
    script = """
        mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work /mnt
        PYTHONHOME=/usr exec /mnt/python3 /mnt/scripted.py /mnt/libchain.so
    """
    unshare = ["unshare", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child"]
    job = rig.start(*unshare, "sh", "-ec", script, cwd=rig.folder)
    assert job.answer() == "1"
    daemon = rig.trace(job, "--py-func=__main__@work")
    job.evaluate("call(10)")
    traceback = job.evaluate("nested()")
    sample = daemon.blocked_sample(time.time_ns(), is_in_c)
    daemon.stop()

    recorded = events(daemon.output)
    (collection,) = select(recorded, role="gc")
    for stack in (sample["stack"], collection["stack"]):
        assert python_frames(stack) == traceback and traceback[0][0] == "/mnt/scripted.py"
        assert_has_files_and_lines(stack)
    assert len(select(recorded, role="python", estimated=False)) == 10


def test_corrupt_interpreter_memory_costs_only_names(rig, scripted):
    job = scripted()
    daemon = rig.trace(job, "--sample-rate=999", "--py-func=__main__@missing")
    for seed in range(15):
        job.evaluate(f"corrupt({seed})")
    traceback = job.evaluate("nested()")
    assert python_frames(daemon.blocked_sample(time.time_ns(), is_in_c)["stack"]) == traceback
    daemon.stop()
    samples = select(events(daemon.output), kind="sample")
    inside = [
        s["stack"] for s in samples if "overwrite_for_a_while" in functions(s.get("stack", []))
    ]
    assert any([None, None, None] in python_frames(stack) for stack in inside)


def sections(library):
    """The offset and size of each section, by name."""
    rows = [
        row.partition("]")[2].split() for row in output_of("readelf", "-SW", library).split("\n")
    ]
    return {row[0]: (int(row[3], 16), int(row[4], 16)) for row in rows[5:] if len(row) > 5}


@pytest.mark.parametrize("seed", range(4))
def test_a_malformed_library_costs_only_its_own_frames(rig, scripted, chain, seed):
    """The loader reads none of these parts, so the library still runs."""
    scramble, content = random.Random(seed), bytearray(chain.read_bytes())
    parts = [place for name, place in sections(chain).items() if name.startswith(".debug")]
    parts += [sections(chain)[name] for name in (".eh_frame", ".eh_frame_hdr", ".symtab")][:seed]
    headers = int.from_bytes(content[40:48], "little")
    for start, size in [*parts, (headers, len(content) - headers)][seed % 2 :]:
        for _ in range(size // 8):
            content[start + scramble.randrange(size)] = scramble.choice([0, 0xFF, 0x7F, 1])
    library = rig.folder / "libchain.so"
    library.write_bytes(content)
    job = scripted(library=library)
    daemon = rig.trace(job)
    traceback = job.evaluate("nested()")
    stack = daemon.blocked_sample(time.time_ns(), is_in_c)["stack"]
    assert python_frames(stack) == traceback
    assert is_in_order(["ffi_call", "Py_RunMain", "_start"], functions(stack))
    daemon.stop()


@pytest.mark.parametrize("cause", ["not a regular file", "is private", "of another build"])
def test_a_debug_file_that_cannot_be_used_costs_only_lines(rig, scripted, chain, cause):
    library, debug = rig.folder / "libchain.so", rig.folder / "libchain.debug"
    shutil.copy(chain, debug)
    output_of("objcopy", "--strip-debug", f"--add-gnu-debuglink={debug}", chain, library)
    if cause == "not a regular file":
        debug.unlink()
        os.mkfifo(debug)
    elif cause == "is private":
        os.chown(debug, 1234, 1234)
        debug.chmod(0o600)
    else:
        shutil.copy("/bin/true", debug)
    job = scripted(library=library)
    daemon = rig.trace(job)
    job.evaluate("nested()")
    stack = daemon.blocked_sample(0, is_in_c)["stack"]
    daemon.stop()
    in_c = [frame for frame in stack if is_in_c([frame])]
    assert functions(in_c)[-2:] == ["middle", "call_back"] and not any(f.get("line") for f in in_c)
    assert cause in daemon.messages() and report(daemon.output)["lost_events"] == 0


def test_odd_names_stay_text(rig, scripted):
    job = scripted()
    daemon = rig.trace(job)
    job.evaluate("oddly_named()")
    name = "evil\x1b[2J;<b>\n\ufffd训"
    daemon.blocked_sample(0, lambda stack: [name, name] in [f[:2] for f in python_frames(stack)])
    daemon.stop()
    for command in (["stacks"], ["export", "--format=flamegraph", "--output=-"]):
        text = output_of(SYSTRACE, *command, daemon.output)
        assert "\x1b" not in text and "evil\\u{1b}[2J" in text
    assert "<b>" not in text


@pytest.mark.parametrize("before", [[], ["setpriv", "--bounding-set=-kill"]])
def test_the_symbol_server_goes_with_a_daemon_that_is_killed(rig, scripted, before):
    job = scripted(sys.executable)
    daemon = rig.trace(job, before=before)
    daemon.blocked_sample(0)
    server = symbol_server(daemon)
    daemon.stop(signal.SIGKILL)

    def is_gone():
        try:
            return status_of(server)["State"][0] == "Z"
        except OSError:
            return True

    wait_for(is_gone, "the symbol server to exit")
    assert len(job.evaluate("collections()")) > 4
