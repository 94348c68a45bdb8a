"""What deploy/ ships, against real nodes and a real Prometheus."""

import json
import re
import shlex
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import urlopen

from coordinator.queue import SqlQueue
from tests.support import wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
UNIT, MANIFEST, SCRAPING, ALERTS, DASHBOARD = (
    (DEPLOY / name).read_text()
    for name in (
        "coordinator-cron.service",
        "kubernetes.yaml",
        "prometheus.yml",
        "alerts.yml",
        "grafana.json",
    )
)
COMMANDS = {
    "host": shlex.split(re.search(r"ExecStart=\S+ (.*)", UNIT)[1]),
    "pod": shlex.split(
        " ".join(re.findall(r"(?:command|args): \[(.*)]", MANIFEST)).replace(",", "")
    )[1:],
}
CRONTAB = """
# coordinator: name=good
@every 500ms true
# coordinator: name=bad
@reboot false
# coordinator: name=stuck timeout=10m
@every 500ms sleep 600
"""
VARIABLES = {
    "$job": "nightly",
    "$election": ".*",
    "$__rate_interval": "5m",
    "$__range_s": "3600",
    "$__range": "1h",
}


def test_prometheus_is_pointed_at_a_port_that_other_hosts_can_reach():
    for command in COMMANDS.values():
        assert command[command.index("--listen") + 1] == "0.0.0.0:9464"
    assert '"host-1:9464"' in SCRAPING
    service = next(part for part in MANIFEST.split("---") if "kind: Service" in part)
    name, selector = re.search(r"name: (\S+).*selector: (\{.*?\})", service, re.S).groups()
    assert re.search(rf"\[{name}\.default\.svc\..*port: 9464", SCRAPING)
    assert "clusterIP: None" in service and "publishNotReadyAddresses: true" in service
    assert f"  template:\n    metadata:\n      labels: {selector}" in MANIFEST
    assert "targetPort: metrics" in service and "name: metrics, containerPort: 9464" in MANIFEST
    subprocess.run(["promtool", "check", "config", DEPLOY / "prometheus.yml"], check=True)


def test_the_dashboard_and_the_alerts_find_what_real_nodes_serve(fleet, sandbox):
    (fleet.folder / "crontab").write_text(CRONTAB)
    targets = {node: f"127.0.0.1:{sandbox.port()}" for node in COMMANDS}
    for node, command in COMMANDS.items():
        here = {"0.0.0.0:9464": targets[node], "/etc/coordinator/crontab": "crontab"}
        env = {"COORDINATOR_URL": "sqlite:///store.db"}
        fleet.start(node, *(here.get(word, word) for word in command), env=env)
    job = {"job_name": "nightly", "scrape_interval": "1s"}
    job["static_configs"] = [{"targets": list(targets.values())}]
    (fleet.folder / "scrape.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{sandbox.port()}"
    options = ["--config.file=scrape.yml", "--storage.tsdb.path=data"]
    fleet.spawn("prometheus", "prometheus", *options, f"--web.listen-address={address}")

    def query(expression):
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        try:
            with urlopen(
                f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
            ) as got:
                found = json.load(got)["data"]["result"]
        except HTTPError as error:
            with error:
                assert error.code == 503, error.read()
            return []
        except URLError:
            return []
        return [value for each in found if (value := each["value"][1]) != "NaN"]

    wait_for(lambda: query("sum(up)") == ["2"], 90)
    wait_for(lambda: query("sum(coordinator_leader)") == ["1"])
    wait_for(lambda: query("coordinator_task_overdue_seconds > 0"), 60)
    wait_for(lambda: query("coordinator_last_outcome_timestamp_seconds{outcome='failed'}"), 60)
    dashboard, shown = json.loads(DASHBOARD), {}
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            found = wait_for(lambda t=target: query(t["expr"]), 60, target["expr"])
            shown[panel["title"]] = found
            for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
                assert query(f"({target['expr']}) unless on ({label}) vector(0)"), label
    assert [shown[title] for title in ("No leader", "Failed", "Paused")] == [["0"], ["1"], ["0"]]
    assert max(map(float, shown["Most overdue"])) > 0
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert query(f"count({series} unless on ({label}) vector(0))") == ["2"]

    database, queues = f"sqlite:///{fleet.folder}/queue.db", f"127.0.0.1:{sandbox.port()}"
    with closing(SqlQueue(database, "jobs")) as queue:
        queue.send(1)
    fleet.start("queues", "queue", "--database", database, "--listen", queues)

    def names_at(target):
        with suppress(URLError), urlopen(f"http://{target}/metrics") as response:
            return set(re.findall(r"# TYPE (\w+)", response.read().decode()))

    served = names_at(targets["host"]) | wait_for(lambda: names_at(queues), 60)
    assert set(re.findall(r"(coordinator_\w+?)(?:_bucket)?\b", DASHBOARD + ALERTS)) <= served
