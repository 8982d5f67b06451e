"""Starting jobs and daemons, and reading what they record."""

import contextlib
import ctypes
import fcntl
import http.client
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import jsonschema
import stand_ins

TESTS = Path(__file__).parent
WORKLOADS = TESTS / "workloads"
BINARIES = Path(os.environ.get("SYSTRACE_BIN", TESTS.parent / "target/release"))
DAEMON, SYSTRACE = BINARIES / "systrace-daemon", BINARIES / "systrace"
BRIDGE = BINARIES / "libsystrace_bridge.so"
CACHE = Path(os.environ.get("SYSTRACE_CACHE", ""))
# Only a bound on how long a failure takes. No test measures speed.
PATIENCE_S = 120
# Below the ephemeral ports, and apart for each of pytest's workers.
FIRST_PORT = 20_000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
UNUSED_PORTS = iter(range(FIRST_PORT, FIRST_PORT + 500))


def wait_for(condition, what, timeout_s=PATIENCE_S):
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def run(*command, **options):
    options = {"capture_output": True, "text": True, "timeout": PATIENCE_S} | options
    return subprocess.run([str(word) for word in command], **options)


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def free_port():
    """Never the same twice, nor one that the kernel may give to a connection before it is bound."""
    for port in UNUSED_PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def get(port, path):
    """The body of a good answer from loopback, or else None."""
    client = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
    with contextlib.closing(client), contextlib.suppress(ConnectionError):
        client.request("GET", path)
        answer = client.getresponse()
        return answer.read().decode() if answer.status == 200 else None


def checked_json(command, *arguments, status=0):
    """What a command prints with --json, once that has met its published schema."""
    result = run(SYSTRACE, command, *arguments, "--json")
    assert result.returncode == status, result.stderr
    schema = json.loads((TESTS.parent / f"docs/reference/{command}.schema.json").read_text())
    jsonschema.Draft202012Validator(schema).validate(printed := json.loads(result.stdout))
    return printed


def report(*arguments):
    return checked_json("report", *arguments)


def memory_report(folder, *filters):
    return checked_json("memory", folder, "--top=100", *filters)


def line_with(workload, text):
    lines = (WORKLOADS / workload).read_text().splitlines()
    return next(number for number, line in enumerate(lines, start=1) if text in line)


def events(folder, *filters):
    lines = output_of(SYSTRACE, "export", folder, "--format=jsonl", "--output=-", *filters)
    return [json.loads(line) for line in lines.split("\n")[:-1]]


def select(records, **fields):
    chosen = [record for record in records if fields.items() <= record.items()]
    return sorted(chosen, key=lambda record: record["start_ns"])


def length(span):
    return span["end_ns"] - span["start_ns"]


def longest(spans):
    """Those that have an end, the longest first. A thread may be in a wait as a recording stops."""
    return sorted((span for span in spans if span["end_ns"]), key=length, reverse=True)


def assert_steps_match(steps, edges):
    """`edges` are the job's own times before and after each step's end, one more than steps."""
    assert len(steps) == len(edges) - 1
    for step, opening, closing in zip(steps, edges, edges[1:], strict=False):
        assert opening[0] <= step["start_ns"] <= opening[1]
        assert closing[0] <= step["end_ns"] <= closing[1]
    assert [step["step"] - steps[0]["step"] for step in steps] == list(range(len(steps)))


def python_frames(stack):
    """As scripted.py's `here` gives them."""
    frames = [frame for frame in stack if frame["lang"] == "python"]
    return [[frame["file"], frame["function"], frame["line"]] for frame in frames]


def functions(stack):
    return [frame["function"] for frame in stack]


def is_in_order(wanted, names):
    remaining = iter(names)
    return all(name in remaining for name in wanted)


def build_chain(folder, compiler="gcc"):
    flags = ["-O2", "-g", "-fomit-frame-pointer", "-shared", "-fPIC"]
    output_of(compiler, *flags, WORKLOADS / "chain.c", "-o", folder / "libchain.so")
    return folder / "libchain.so"


def build_puppet(folder, compiler="g++"):
    """Builds the puppet and the stand-in libraries in `folder`, and returns the program."""
    stand_ins.build(folder, ["libtorch_cpu.so", "libamdhip64.so", "libnccl.so.2"], compiler)
    compile_ = stand_ins.compile_command(compiler)
    linking = [f"-L{folder}", "-ltorch_cpu", "-ldl", "-pthread", "-Wl,-rpath,$ORIGIN"]
    output_of(*compile_, WORKLOADS / "puppet.cpp", "-o", folder / "puppet", *linking)
    return folder / "puppet"


def enter_private_network():
    """torchrun's store listens on every address, so it gets a network with only a loopback."""
    clone_newnet, siocsifflags, iff_up = 0x40000000, 0x8914, 1
    assert ctypes.CDLL(None).unshare(clone_newnet) == 0
    with socket.socket() as handle:
        fcntl.ioctl(handle, siocsifflags, struct.pack("16sH22x", b"lo", iff_up))


class Process(subprocess.Popen):
    def ask(self, line=""):
        self.tell(line)
        return self.answer()

    def tell(self, line=""):
        self.stdin.write(line + "\n")
        self.stdin.flush()

    def answer(self):
        line = self.stdout.readline()
        assert line, "the process closed its output"
        return line.strip()

    def evaluate(self, expression):
        return json.loads(self.ask(expression))

    def resume(self):
        """Lets a function of scripted.py that waits for a byte go on, and returns its result."""
        return self.evaluate("")

    def finish(self):
        self.stdin.close()
        return self.wait(PATIENCE_S)


class Daemon:
    def __init__(self, process, output, log):
        self.process, self.output, self.log = process, output, log

    def messages(self):
        return self.log.read_text()

    def wait_until_tracing(self):
        def is_tracing():
            has_exited = self.process.poll() is not None
            found = any(line.startswith("tracing ") for line in self.messages().splitlines())
            assert found or not has_exited, self.messages()
            return found

        wait_for(is_tracing, "the daemon to attach")
        return self

    def wait(self, status=0):
        assert self.process.wait(PATIENCE_S) == status, self.messages()

    def stop(self, how=signal.SIGINT):
        self.process.send_signal(how)
        self.wait(-how if how == signal.SIGKILL else 0)

    def control(self, *words):
        return run(SYSTRACE, *words, "--socket", self.output)

    def switch(self, *words):
        result = self.control(*words)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def wait_until_traced(self, *puppets):
        """Until a service's recorders have probes in them."""
        name = f"probed at {time.time_ns()}"

        def are_traced():
            for puppet in puppets:
                puppet.ask(f"range {name}")
            lines = run(SYSTRACE, "export", self.output, "--format=jsonl", "--output=-").stdout
            seen = {json.loads(line)["pid"] for line in lines.split("\n") if name in line}
            return seen >= {puppet.pid for puppet in puppets}

        wait_for(are_traced, "the jobs to be traced")

    def recordings(self):
        return sorted(self.output.glob("2*Z-*"))

    def pids(self):
        return set(json.loads(self.switch("status", "--json"))["pids"])

    def collector(self, name):
        collectors = json.loads(self.switch("status", "--json"))["collectors"]
        return next(collector for collector in collectors if collector["name"] == name)

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        yield
        self.process.send_signal(signal.SIGCONT)

    def blocked_sample(self, since_ns, is_it=bool, **fields):
        """A sample from after `since_ns` of a thread that stays where it is."""

        def latest():
            samples = select(events(self.output), kind="sample", name="blocked", **fields)
            found = [s for s in samples if s["start_ns"] > since_ns and is_it(s.get("stack", []))]
            return found and found[-1]

        return wait_for(latest, "a sample of a blocked thread")

    def repeat_until_seen(self, action, **fields):
        """What a process loads or starts is probed a moment later, so this keeps trying."""

        def attempt():
            action()
            return select(events(self.output), **fields)

        return wait_for(attempt, f"an event with {fields}")


class Rig:
    """Owns the processes of a test. Each leads a process group, which is killed at the end."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self, *command, env=None, **options):
        quiet = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = Process(
            [str(word) for word in command],
            env=os.environ | quiet | (env or {}),
            text=True,
            errors="surrogateescape",
            start_new_session=True,
            **(pipes | options),
        )
        self.processes.append(process)
        return process

    def python(self, script, *arguments, **options):
        return self.start(sys.executable, WORKLOADS / script, *arguments, **options)

    def torchrun(self, script, *arguments, flags=(), cgroup=None, env=None):
        def prepare():
            enter_private_network()
            if cgroup:
                cgroup.enter()

        launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command = [sys.executable, *launch, *flags, WORKLOADS / script, *arguments]
        return self.start(*command, preexec_fn=prepare, env=env)

    def daemon(self, *arguments, output=None, before=(), program=DAEMON, **options):
        number = len(self.processes)
        output, log = output or self.folder / f"out{number}", self.folder / f"daemon{number}.log"
        with log.open("w") as stderr:
            command = [*before, program, "--output", output, *arguments]
            return Daemon(self.start(*command, stderr=stderr, **options), output, log)

    def trace(self, job, *arguments, **options):
        return self.daemon("--pid", job.pid, *arguments, **options).wait_until_tracing()

    def discover(self, cgroup, *arguments, **options):
        """A service that is confined to `cgroup`."""
        confined = ["--discover", "--cgroup", cgroup.folder]
        return self.daemon(*confined, *arguments, **options).wait_until_tracing()

    def close(self):
        # torchrun passes SIGTERM on to its ranks, which lead groups of their own.
        for how in (signal.SIGTERM, signal.SIGKILL):
            for process in self.processes:
                if process.poll() is None:
                    os.killpg(process.pid, how)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(5)
        for process in self.processes:
            with contextlib.suppress(OSError):
                process.stdin.close()
