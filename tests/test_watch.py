"""`systrace watch` on four real daemons, each with a network and a shipper of its own."""

import http.server
import json
import signal
import threading
from types import SimpleNamespace

import pytest
from faults import line_to_blame
from harness import PATIENCE_S, SYSTRACE, TESTS, Rig, get, output_of, run, wait_for
from marks import slow
from nodes import URL, Cluster, Watcher, private_network
from prometheus import PROGRAMS, SHIPPED, Prometheus

pytestmark = pytest.mark.alone
EXAMPLES = TESTS.parent / "deploy/on-finding"
DRAIN = {"cause": "hang", "kind": "silent_node", "action": "drain_node"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The tests that use it follow one job, in their order."""
    rig = Rig(tmp_path_factory.mktemp("cluster"))
    try:
        with private_network():
            job = Cluster(rig)
            watcher = Watcher(rig, URL, env=job.store.env)
            on_folders = Watcher(rig, rig.folder / "outputs")
            wait_for(lambda: watcher.series(r"job_ranks{.*} 4"), "all ranks")
            job.train(150)
            yield SimpleNamespace(rig=rig, job=job, watcher=watcher, on_folders=on_folders)
    finally:
        rig.close()


def culprits(finding):
    return [(it["host"], it["rank"]) for it in finding["culprits"]]


@pytest.mark.slow
def test_a_straggler_is_named_with_its_node_and_line(cluster):
    cluster.job.order("slow 2")
    for watcher in (cluster.watcher, cluster.on_folders):
        finding = watcher.finding(cause="compute")
        assert (culprits(finding), finding["action"]) == ([("n2", 2)], "fix_code")
        assert finding["stack"][0]["function"] == "augment"
        wait_for(lambda: watcher.series('finding{.*"compute".*node="n2",rank="2"'), "its metric")  # noqa: B023
    cluster.job.order()
    wait_for(lambda: not cluster.watcher.series('finding{.*"compute"'), "its end")


@pytest.mark.slow
def test_neither_a_dead_shipper_nor_an_outage_is_taken_for_a_fault_of_the_job(cluster):
    job, watcher = cluster.job, cluster.watcher
    job.nodes[1].shipper.kill()
    assert wait_for(lambda: watcher.series('node_silent{node="(.*?)"'), "silence") == ["n1"]
    job.nodes[1].start_shipper()
    wait_for(lambda: not watcher.series("node_silent"), "the node to be heard")
    job.store.kill()
    wait_for(lambda: watcher.series("source_up{.*} 0"), "the outage to show")
    job.train(150)
    assert not watcher.series("node_silent")
    job.store.start()
    wait_for(lambda: watcher.series("source_up{.*} 1"), "the store")
    # The store answers reads well before it takes writes.
    logs = [node.shipper_log for node in job.nodes]
    wait_for(lambda: all("has caught up" in it.read_text() for it in logs), "the shippers")
    assert not watcher.findings(cause="hang") + watcher.findings(action="drain_node")


@pytest.mark.slow
def test_a_hang_that_begins_while_the_watcher_is_dead_is_said_once_and_alerts(cluster):
    job, watcher = cluster.job, cluster.watcher
    watcher.kill()
    job.order("hang 3")
    assert culprits(cluster.on_folders.finding(cause="hang")) == [("n3", 3)]
    watcher.start()
    finding = watcher.finding(cause="hang")
    assert (culprits(finding), finding["waiting_ranks"]) == ([("n3", 3)], [0, 1, 2])
    assert finding["stack"][0]["line"] == line_to_blame("hang", "networked.py")
    whole = json.loads(output_of(SYSTRACE, "report", URL, "--json", env=job.store.env))
    assert all(whole["findings"][0][it] == finding[it] for it in ("kind", "culprits", "since_step"))

    wait_for(lambda: watcher.series('finding{.*"hang"'), "its metric")
    watcher.kill()
    watcher.start()
    wait_for(lambda: "as was said before the restart" in watcher.messages(), "the hang again")
    prometheus = Prometheus(cluster.rig, watcher.port)
    alert = prometheus.alert("ClusterJobHung")
    assert (alert["node"], alert["rank"]) == ("n3", "3")
    prometheus.assert_draws(SHIPPED / "watch-dashboard.json")
    text = get(watcher.port, "/metrics")
    output_of(PROGRAMS / "promtool", "check", "metrics", input=text)
    assert "networked" not in text
    assert len(watcher.findings(cause="hang")) == len(watcher.findings(cause="compute")) == 1
    assert watcher.messages().count("finding: networked.py HUNG") == 1
    job.order()
    job.train(100)


@pytest.mark.slow
def test_a_node_that_is_cut_off_is_named_and_all_that_was_recorded_is_shipped(cluster):
    job, watcher = cluster.job, cluster.watcher
    wait_for(lambda: not watcher.series('finding{.*"hang"'), "the hang to be over")
    earlier = [it["ranks"] for it in watcher.findings(cause="hang")]
    job.nodes[1].unplug()
    finding = watcher.finding(kind="silent_node")
    assert (finding["nodes"], finding["ranks"], finding["action"]) == (["n1"], [1], "none")
    assert [it["ranks"] for it in watcher.findings(cause="hang")] == [*earlier, [1]]

    job.nodes[1].plug_in()
    for node in job.nodes:
        node.daemon.stop()
        node.shipper.send_signal(signal.SIGTERM)
        assert node.shipper.wait(PATIENCE_S) == 0
    assert job.store.assert_has_copy("cluster", *(node.output for node in job.nodes)) < 0.5


@pytest.mark.slow
def test_a_store_whose_certificate_is_not_trusted_is_refused(cluster):
    env = cluster.job.store.env | {"SSL_CERT_FILE": "/etc/ssl/certs/ca-certificates.crt"}
    result = run(SYSTRACE, "watch", URL, env=env)
    assert result.returncode == 2 and "SSL_CERT_FILE" in result.stderr, result.stderr


def test_a_program_that_fails_gets_its_finding_again_and_no_shell_sees_it(rig, puppet):
    daemon = rig.trace(puppet, "--host=$(touch injected)")
    puppet.ask("train 4")
    puppet.kill()
    daemon.wait()
    program, inbox = rig.folder / "a program", rig.folder / "inbox"
    program.write_text('#!/bin/sh\ncat >> inbox\ntest "$(wc -l < inbox)" -gt 1\n')
    command = [SYSTRACE, "watch", daemon.output, "--once", "--on-finding", program, "--state=notes"]
    assert "no program that can be run" in run(*command, cwd=rig.folder).stderr
    program.chmod(0o755)

    log = run(*command, cwd=rig.folder).stderr
    assert log.count("finding: ") == 1 and "It is tried again" in log
    assert "finding: " not in run(*command, cwd=rig.folder).stderr
    first, second = map(json.loads, inbox.read_text().splitlines())
    assert first == second and (first["cause"], first["action"]) == ("rank_exit", "restart")
    assert culprits(first) == [("$(touch injected)", 3)] and not (rig.folder / "injected").exists()


@pytest.mark.parametrize(
    "example, program, arguments",
    [
        slow(
            "slurm-drain", "scontrol", "update NodeName=n1 State=DRAIN Reason=systrace: silent_node"
        ),
        slow("kubernetes-drain", "kubectl", "drain n1 "),
    ],
)
def test_an_example_drains_only_the_nodes_that_it_is_told_to(tmp_path, example, program, arguments):
    (tmp_path / program).write_text('#!/bin/sh\ncase "$*" in *stuck*) exit 1;; esac\necho "$*"\n')
    (tmp_path / program).chmod(0o755)

    def outcome(**finding):
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
        done = run(EXAMPLES / example, input=json.dumps(DRAIN | finding), env=env)
        return done.returncode == 0, [it[: len(arguments)] for it in done.stdout.splitlines()]

    assert outcome(nodes=["n1", "n[1-999]", "--all", "n2\nn3"]) == (True, [arguments])
    assert outcome(nodes=["n1"], action="restart") == (True, [])
    assert outcome(nodes=["stuck", "n1"]) == (False, [arguments])


@pytest.mark.slow
def test_the_chat_example_posts_a_jobs_text_as_text():
    posted = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(posted) == 1 else 500)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"PATH": "/usr/bin:/bin", "WEBHOOK_URL": f"http://127.0.0.1:{server.server_port}/"}
        finding = {
            "script": '<!channel>"',
            "headline": "HUNG",
            "summary": "rank 3",
            "advice": "look",
        }
        results = [run(EXAMPLES / "chat-webhook", input=json.dumps(finding), env=env) for _ in "ab"]
        server.shutdown()
    assert [result.returncode == 0 for result in results] == [True, False]
    assert posted[0]["text"] == '&lt;!channel&gt;": HUNG\nrank 3\nTry: look'
