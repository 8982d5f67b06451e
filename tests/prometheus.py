"""Prometheus itself, with the shipped alerts."""

import json
import re
import urllib.parse

from harness import CACHE, TESTS, free_port, get, output_of, wait_for

PROGRAMS = CACHE / "operations/prometheus/usr/bin"
SHIPPED = TESTS.parent / "deploy/prometheus"


class Prometheus:
    def __init__(self, rig, scraped_port):
        target = {"targets": [f"127.0.0.1:{scraped_port}"]}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(SHIPPED / "alerts.yaml")],
            "scrape_configs": [{"job_name": "systrace", "static_configs": [target]}],
        }
        (rig.folder / "prometheus.yml").write_text(json.dumps(config))
        output_of(PROGRAMS / "promtool", "check", "rules", "--lint-fatal", SHIPPED / "alerts.yaml")
        self.port = free_port()
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]
        address = f"--web.listen-address=127.0.0.1:{self.port}"
        rig.start(PROGRAMS / "prometheus", *flags, address, cwd=rig.folder)

    def query(self, expression):
        text = get(self.port, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        return text and json.loads(text)["data"]["result"]

    def alert(self, name):
        """The labels of the first that fires, which must be the only one."""
        (alert,) = wait_for(lambda: self.query('ALERTS{alertstate="firing"}'), "an alert")
        assert alert["metric"]["alertname"] == name
        return alert["metric"]

    def assert_draws(self, dashboard):
        """Each of its queries has a result."""
        panels = json.loads(dashboard.read_text())["panels"]
        for expression in (target["expr"] for panel in panels for target in panel["targets"]):
            filled = re.sub(r"\$(script|run)", ".*", expression).replace("$__rate_interval", "1m")
            wait_for(lambda: self.query(filled), f"a result for {expression}")  # noqa: B023
