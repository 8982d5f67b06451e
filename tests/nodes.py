"""A cluster on one host: nodes with networks of their own, a store over TLS, and a watcher."""

import contextlib
import ctypes
import json
import os
import re
import sys

from harness import SYSTRACE, enter_private_network, get, output_of, wait_for
from stores import BUCKET, Store

HUB, URL = "10.77.0.1", f"s3://{BUCKET}/cluster"
CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def private_network():
    """This thread, and all that it starts meanwhile, can reach only the nodes' switch."""
    own = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        enter_private_network()
        ip("link add switch type bridge", f"addr add {HUB}/24 dev switch", "link set switch up")
        yield
    finally:
        assert ctypes.CDLL(None).setns(own, CLONE_NEWNET) == 0
        os.close(own)


def ip(*commands, before=()):
    output_of(*before, "ip", "-batch", "-", input="\n".join(commands))


class Node:
    def __init__(self, rig, number, store):
        self.rig, self.number, self.store, self.name = rig, number, store, f"n{number}"
        holder = rig.start("sh", "-c", "echo; read line", preexec_fn=enter_private_network)
        holder.answer()
        self.inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        pair = f"link add {self.name} type veth peer name eth0 netns {holder.pid}"
        ip(pair, f"link set {self.name} master switch up")
        ip(f"addr add 10.77.0.{10 + number}/24 dev eth0", "link set eth0 up", before=self.inside)
        self.output = rig.folder / "outputs" / self.name
        self.shipper_log = rig.folder / f"shipper-{self.name}.log"

    def start_rank(self, size, orders):
        seat = {"RANK": str(self.number), "WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "eth0"}
        env = seat | {"MASTER_ADDR": "10.77.0.10", "MASTER_PORT": "29500"}
        script = os.path.join(os.path.dirname(__file__), "workloads/networked.py")
        self.rank = self.rig.start(*self.inside, sys.executable, script, orders, env=env)

    def start_daemon(self):
        flags = ["--pid", self.rank.pid, f"--host={self.name}"]
        self.daemon = self.rig.daemon(*flags, output=self.output, before=self.inside)

    def start_shipper(self):
        command = [*self.inside, SYSTRACE, "ship", self.output, URL]
        with self.shipper_log.open("w") as log:
            self.shipper = self.rig.start(*command, env=self.store.env, stderr=log)

    def unplug(self):
        ip(f"link set {self.name} nomaster")

    def plug_in(self):
        ip(f"link set {self.name} master switch")


class Watcher:
    """Its program appends each finding to a file."""

    def __init__(self, rig, *sources, env=None):
        self.rig, self.sources, self.env = rig, sources, env
        self.folder = rig.folder / f"watcher{len(rig.processes)}"
        self.folder.mkdir()
        self.log, self.inbox, self.program = (self.folder / it for it in ("log", "inbox", "hook"))
        self.inbox.touch()
        self.program.write_text(f"#!/bin/sh\ncat >> {self.inbox}\n")
        self.program.chmod(0o755)
        self.start()

    def start(self):
        flags = ["--metrics=127.0.0.1:0", "--on-finding", self.program, "--state", self.folder]
        starts = self.messages().count("watching")
        with self.log.open("a") as log:
            command = [SYSTRACE, "watch", *self.sources, *flags]
            self.process = self.rig.start(*command, env=self.env, stderr=log)
        wait_for(lambda: self.messages().count("watching") > starts, "the watcher")
        self.port = int(re.findall(r"metrics at http://127.0.0.1:(\d+)", self.messages())[-1])

    def kill(self):
        wait_for(lambda: self.series("undelivered_findings 0"), "the program to end")
        self.process.kill()
        self.process.wait()

    def messages(self):
        return self.log.read_text() if self.log.exists() else ""

    def series(self, pattern):
        return re.findall(rf"^systrace_watch_{pattern}", get(self.port, "/metrics") or "", re.M)

    def findings(self, **fields):
        lines = self.inbox.read_text().split("\n")[:-1]
        return [it for it in map(json.loads, lines) if fields.items() <= it.items()]

    def finding(self, **fields):
        return wait_for(lambda: self.findings(**fields), f"a finding with {fields}")[0]


class Cluster:
    """A running job with one rank on each node. Make it inside `private_network`."""

    def __init__(self, rig, size=4):
        self.store, self.orders = Store(rig, tls_address=HUB), rig.folder / "orders"
        self.orders.touch()
        self.nodes = [Node(rig, number, self.store) for number in range(size)]
        for node in self.nodes:
            node.start_rank(size, self.orders)
        for node in self.nodes:
            node.rank.answer()
            node.start_daemon()
        for node in self.nodes:
            node.daemon.wait_until_tracing()
            node.start_shipper()

    def order(self, text=""):
        draft = self.orders.with_suffix(".new")
        draft.write_text(text)
        draft.replace(self.orders)

    def steps(self):
        (job,) = json.loads(self.nodes[0].daemon.switch("top", "--json"))["jobs"] or [None]
        return job and job["ranks"][0]["step"] or 0

    def train(self, steps):
        goal = self.steps() + steps
        wait_for(lambda: self.steps() >= goal, "steps")
