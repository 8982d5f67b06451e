"""`--metrics`, read by a plain client and by Prometheus itself."""

import contextlib
import http.client
import os
import re
import shutil
import socket
from pathlib import Path

import pytest
from harness import DAEMON, get, output_of, run, wait_for
from prometheus import PROGRAMS, SHIPPED, Prometheus

ON_LOOPBACK = "--metrics=127.0.0.1:0"


def port_of(daemon):
    return int(re.search(r"metrics at http://127.0.0.1:(\d+)/", daemon.messages())[1])


def value(daemon, series):
    found = re.search(rf"^systrace_{series} (\S+)$", get(port_of(daemon), "/metrics"), re.MULTILINE)
    return found and float(found[1])


def test_no_port_is_open_unless_asked_for(rig, node, launch):
    launch()
    service = rig.discover(node)
    sockets = {path.readlink().name for path in Path(f"/proc/{service.process.pid}/fd").iterdir()}
    for table in ("tcp", "tcp6"):
        lines = Path(f"/proc/net/{table}").read_text().splitlines()[1:]
        assert not sockets & {f"socket:[{line.split()[9]}]" for line in lines}


def test_steps_are_counted_and_bad_requests_refused(rig, puppet):
    daemon = rig.trace(puppet, ON_LOOPBACK)
    port = port_of(daemon)
    with socket.create_connection(("127.0.0.1", port)) as silent:
        puppet.ask("train 30")
        wait_for(lambda: value(daemon, r'steps_total\{rank="3".*\}') == 29, "the steps")
        silent.sendall(b"\x00junk\r\n\r\n")
        assert silent.recv(100).startswith(b"HTTP/1.1 400")
    assert (
        value(daemon, r"step_seconds\{.*\}") > 0
        and value(daemon, "daemon_resident_memory_bytes") > 1e6
    )
    assert (value(daemon, "jobs"), value(daemon, "lost_events_total")) == (1, 0)
    for method, path, status in [
        ("GET", "/healthz", 200),
        ("GET", "/", 404),
        ("POST", "/metrics", 405),
    ]:
        client = http.client.HTTPConnection("127.0.0.1", port)
        client.request(method, path)
        assert client.getresponse().status == status
        client.close()
    for address in (f"127.0.0.1:{port}", "9464"):
        result = run(DAEMON, "--pid", puppet.pid, "-o", rig.folder / "other", "--metrics", address)
        assert result.returncode == 1 and "Give --metrics a free address" in result.stderr


@pytest.mark.parametrize("start", [b"", b"GET /hea"], ids=["idle", "slow"])
def test_idle_connections_keep_nobody_out_and_hold_few_descriptors(rig, node, start):
    service = rig.discover(node, ON_LOOPBACK)
    folder = os.open(service.output, os.O_PATH)
    addresses = {
        socket.AF_INET: ("127.0.0.1", port_of(service)),
        socket.AF_UNIX: f"/proc/self/fd/{folder}/control.sock",
    }
    with contextlib.ExitStack() as clients:
        clients.callback(os.close, folder)
        for family, address in 300 * list(addresses.items()):
            newest = clients.enter_context(socket.socket(family))
            newest.connect(address)
            newest.sendall(start)
        assert get(port_of(service), "/healthz") == "ok\n" and value(service, "jobs") == 0
        assert service.pids() == set()
        assert len(list(Path(f"/proc/{service.process.pid}/fd").iterdir())) < 200
        # The answers above did not wait for the idle clients to time out.
        with pytest.raises(BlockingIOError):
            newest.recv(1, socket.MSG_DONTWAIT)


@pytest.mark.slow
def test_prometheus_scrapes_it_and_the_hang_alert_fires(rig, node, launch, puppet_program):
    name = 'a"b\\c{d="e"}'
    folder = shutil.copytree(puppet_program.parent, rig.folder / "job")
    job = launch(program=(folder / "puppet").rename(folder / name))
    service = rig.discover(node, ON_LOOPBACK)
    prometheus = Prometheus(rig, port_of(service))
    job.ask("train 30")
    job.ask("hang stuck")
    assert prometheus.alert("TrainingHung").items() >= {"rank": "0", "script": name}.items()
    text = get(port_of(service), "/metrics")
    output_of(PROGRAMS / "promtool", "check", "metrics", input=text)

    prometheus.assert_draws(SHIPPED / "dashboard.json")
    used = set(re.findall(r"systrace_(?!watch)\w+", (SHIPPED / "alerts.yaml").read_text()))
    # These are only there while something runs out or has a fault.
    absent = {"systrace_leak_seconds_until_full", "systrace_warning_seconds_left"}
    absent.add("systrace_machine_fault")
    assert used - set(re.findall(r"systrace_\w+", text)) == absent
    assert re.search(r'systrace_goodput_ratio{activity="stalled".*} 0\.[5-9]', text)
