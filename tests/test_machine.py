"""Faults of devices, networks and hosts: real lost packets, and made-up drivers and logs."""

import socket
import struct
import time

import faults
import pytest
from faults import Trial
from harness import free_port, get, output_of, report, wait_for
from machines import Host

pytestmark = pytest.mark.alone
DROP = """add table ip lossy; add chain ip lossy in { type filter hook input priority 0; };
    add rule ip lossy in numgen random mod 100 < 5 drop"""


@pytest.fixture
def host(rig, runtimes):
    return Host(rig.folder / "root", "ascend", runtimes)


def first(daemon, listed, **fields):
    def found():
        return [it for it in report(daemon.output)[listed] if fields.items() <= it.items()]

    return wait_for(found, f"{listed} with {fields}")[0]


def trace(rig, host, job, *flags):
    host.use(1, job)
    daemon = rig.trace(job, host.flag, *flags, **host.options)
    wait_for(lambda: any(it["devices"] for it in report(daemon.output)["ranks"]), "its device")
    return daemon


def test_a_fault_that_has_cost_nothing_is_a_warning_unless_it_is_another_jobs(rig, host, puppet):
    host.log("NVRM: Xid (PCI:0000:1b:00): 48, pid='<unknown>', from before the job", seconds=0)
    port = free_port()
    daemon = trace(rig, host, puppet, f"--metrics=127.0.0.1:{port}")
    host.log("NVRM: Xid (PCI:0000:1a:00): 79, pid=1, GPU has fallen off the bus.")
    host.log("NVRM: Xid (PCI:0000:1b:00): 13, pid=1, name=other, Graphics Exception")
    host.log("NVRM: Xid (PCI:0000:1b:00): 119, pid=1, name=a_secret, Timeout after 6s")
    warning = first(daemon, "warnings")
    wanted = 'action="drain_node",fault="Xid 119",part="device 1 (0000:1b:00.0)"'
    wait_for(lambda: wanted in (get(port, "/metrics") or ""), "the metric")
    daemon.stop()

    found = report(daemon.output)
    assert (len(found["warnings"]), found["findings"]) == (1, []) and "secret" not in str(found)
    assert (warning["ranks"], warning["action"]) == ([3], "drain_node")
    assert warning["nodes"] == [found["ranks"][0]["host"]] and "seconds_left" not in warning
    assert "warning: " in daemon.messages() and "Xid 119" in daemon.messages()


def test_ascends_codes_lines_and_lost_devices_are_told_apart(rig, host, puppet):
    # A port that has been down since before the attach is no news.
    host.write("alarm", 0x81078603)
    daemon = trace(rig, host, puppet)
    lost = "[ascend] [ERROR] [drv_soft_fault] [f 1] <kworker:9,9> Heartbeat lost! (device_id={}; "
    host.log(lost.format(8))
    host.log(lost.format(9))
    host.write("alarm", 0x80E20207)
    host.write("lost0", 1)
    host.write("lost1", 1)
    wait_for(lambda: len(report(daemon.output)["warnings"]) == 3, "the warnings")
    host.write("silent", 1)
    wait_for(lambda: "not ready" in str(report(daemon.output)["warnings"]), "its silence")
    daemon.stop()
    warnings = report(daemon.output)["warnings"]
    assert {part["part"] for it in warnings for part in it["parts"]} == {"device 1 (0000:1b:00.0)"}
    assert {it["parts"][0]["fault"]: it["action"] for it in warnings} == {
        "heartbeat lost": "drain_node",
        "device lost": "drain_node",
        "not ready": "drain_node",
        "error 0x80e20207": "none",
    }


@pytest.mark.parametrize("is_reset", [True, False])
def test_a_death_names_the_peer_that_reset_its_connection(rig, accelerated, is_reset):
    job = accelerated("ascend")
    daemon = rig.trace(job)
    job.evaluate("[end_step() for _ in range(9)]")

    def hang_up(server, at_once):
        with server.accept()[0] as connection:
            connection.recv(1)
            connection.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", at_once, 0)
            )

    # This connection is not the job's.
    other = socket.create_server(("127.0.0.3", 0))
    with other, socket.create_connection(other.getsockname()) as client:
        client.send(b"?")
        hang_up(other, True)
    with socket.create_server(("127.0.0.2", 0)) as server:
        job.tell(f"ask_server{server.getsockname()}")
        hang_up(server, is_reset)
    daemon.wait()
    found = report(daemon.output)
    (finding,) = found["findings"]
    resets = [line.split(", ")[1] for line in finding["evidence"] if "was reset" in line]
    assert resets == ["the connection to 127.0.0.2"] * is_reset
    assert finding["kind"] == "exception" and not found["warnings"]


@pytest.mark.parametrize(
    ("xid", "kind", "action"),
    [(31, "kernel_error", "fix_code"), (95, "machine_fault", "drain_node")],
)
def test_a_death_is_put_down_to_the_kernel_or_the_device(rig, host, accelerated, xid, kind, action):
    job = accelerated("ascend")
    daemon = trace(rig, host, job)
    job.evaluate("[end_step() for _ in range(9)]")
    host.log(f"NVRM: Xid (PCI:0000:1b:00): {xid}, pid={job.pid}, name=python")
    job.tell("time.sleep(1) or 1 / 0")
    daemon.wait()
    found = report(daemon.output)
    (finding,) = found["findings"]
    assert (finding["kind"], finding["action"], finding["ranks"]) == (kind, action, [0])
    assert f"Xid {xid}" in finding["summary"] and "ZeroDivisionError" in finding["evidence"][0]
    assert bool(finding["stack"]) == (kind == "kernel_error") and not found["warnings"]


@pytest.mark.slow
def test_a_lost_device_is_the_culprit_of_a_hang_in_which_all_ranks_wait(rig, host, accelerated):
    jobs = [accelerated("ascend", rank) for rank in (0, 1)]
    host.use(0, jobs[0])
    daemon = trace(rig, host, jobs[1], "--pid", jobs[0].pid)
    for rank, job in enumerate(jobs):
        job.tell(f"train_together([vendor.connect({jobs[0].pid}, 2, {rank})] * 2, 9)")
    for job in jobs:
        job.answer()
        job.ask("wait_for_the_device()")
    host.log("NVRM: GPU 0000:1b:00.0: GPU has fallen off the bus.")
    finding = first(daemon, "findings", cause="hang")
    assert (finding["kind"], finding["action"]) == ("machine_fault", "drain_node")
    assert (finding["ranks"], finding["waiting_ranks"]) == ([1], [0])


def test_a_throttled_device_that_others_wait_for_is_to_be_drained(rig, runtimes, host):
    def prepare(jobs):
        for device, job in enumerate(jobs):
            host.use(device, job)
        host.write("hot1", 1)

    trial, options = Trial("kernels", onset=10, steps=90), host.options | {"prepare": prepare}
    truth = faults.record_on_stand_ins(rig, runtimes, trial, host.flag, vendor="ascend", **options)
    found = report(truth.recording)
    finding = found["findings"][0]
    assert (finding["cause"], finding["ranks"], finding["action"]) == ("device", [1], "drain_node")
    assert [part["fault"] for part in finding["parts"]] == ["throttled"] and not found["warnings"]


def test_a_port_that_goes_down_is_a_warning_to_a_job_that_can_use_it(rig, host, scripted, chain):
    for name, value in {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)"}.items():
        host.write(f"sys/class/infiniband/mlx5_0/ports/1/{name}", value)
    (rig.folder / "libibverbs.so.1").write_bytes(chain.read_bytes())
    jobs = [scripted(library=rig.folder / "libibverbs.so.1"), scripted()]
    with_rdma, without = (rig.trace(job, host.flag, **host.options) for job in jobs)

    def flap(downs=iter(range(1000))):  # noqa: B008
        host.write("sys/class/infiniband/mlx5_0/ports/1/counters/link_downed", next(downs))
        return report(with_rdma.output)["warnings"]

    (warning,) = wait_for(flap, "the warning")
    assert (warning["cause"], warning["parts"][0]["part"]) == ("network", "port mlx5_0:1")
    without.stop()
    assert not report(without.output)["warnings"]


def test_a_link_that_drops_packets_is_found_by_their_retransmits(rig):
    job = rig.torchrun("elastic.py", rig.folder / "stop")
    daemon = rig.trace(job)
    wait_for(lambda: sum(it["steps"] > 40 for it in report(daemon.output)["ranks"]) == 2, "steps")
    assert not report(daemon.output)["warnings"]
    output_of("nsenter", f"--target={job.pid}", "--net", "nft", DROP)
    time.sleep(8)
    finding = first(daemon, "findings", cause="network")
    assert finding["ranks"] == [] and "retransmit" in " ".join(finding["evidence"])
    assert finding["parts"][0]["part"] == "the connection to 127.0.0.1"
