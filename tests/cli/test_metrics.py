import re
import shlex
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from coordinator import ConfigError, Coordinator, StaleToken, _cli, metrics
from coordinator.fences import FileFence
from coordinator.metrics import _server
from tests.support import wait_for

ROOT = Path(__file__).parents[2]


def get(port, path, method="GET"):
    try:
        response = urlopen(Request(f"http://127.0.0.1:{port}{path}", method=method), timeout=30)
    except HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def test_the_hosts_registry_follows_terms_runs_and_refusals(namespace, tmp_path):
    registry, fence = CollectorRegistry(), FileFence(tmp_path)
    co = Coordinator(f"memory://{namespace}", ttl=6)
    metrics.register(co, registry)
    billing = co.election("billing", fences=[fence])
    billing.task(name="good", every="50ms")(lambda run: None)
    billing.task(name="bad", every="50ms")(lambda run: 1 / 0)

    def value(name, **labels):
        return registry.get_sample_value(f"coordinator_{name}", labels)

    def of(name, **labels):
        return value(name, election="billing", **labels)

    with co:
        term = billing.wait(30)
        assert (of("leader"), of("token"), of("stale_writes_refused_total")) == (1, term.token, 0)
        assert 0 < value("lease_remaining_seconds") < 6
        wait_for(lambda: value("lease_renewal_seconds_count"))
        wait_for(lambda: of("runs_total", task="bad", outcome="failed"))
        wait_for(lambda: of("last_success_timestamp_seconds", task="good"))
        assert of("runs_total", task="good", outcome="succeeded")
        assert of("run_lateness_seconds_count")
        assert of("last_success_timestamp_seconds", task="bad") is None

        fence.raise_to(replace(term.stamp, token=term.token + 10**6, term="successor"), 10)
        with pytest.raises(StaleToken):
            fence.remove(term, "document")
        assert (of("leader"), of("token"), of("stale_writes_refused_total")) == (0, 0, 1)
        wait_for(lambda: of("fence_failures_total"))
        assert of("terms_total") == of("terms_ended_total", reason="superseded") == 1

    with pytest.raises(ConfigError, match="registry of its own"):
        metrics.register(Coordinator("memory://"), registry)


def test_leader_and_health(namespace, service, monkeypatch):
    (first, election), (second, _) = (service(f"memory://{namespace}", node) for node in "ab")
    election.wait(30)
    with metrics.serve(first, "127.0.0.1:0") as a, metrics.serve(second, "127.0.0.1:0") as b:
        paths = ("/healthz", "/leader", "/leader/billing?x=1", "/leader/other", "/")
        assert [get(a.port, path)[0] for path in paths] == [200, 200, 200, 503, 404]
        assert [get(b.port, path)[0] for path in paths] == [200, 503, 503, 503, 404]
        assert get(a.port, "/leader", "HEAD") == (200, "")
        assert get(b.port, "/leader", "OPTIONS")[0] == 503
        with pytest.raises(ConfigError, match="cannot listen"):
            metrics.serve(first, f"127.0.0.1:{a.port}")

        unstuck = threading.Event()
        second._runtime.soon(lambda: unstuck.wait(60))
        with monkeypatch.context() as patch:
            patch.setattr(_server, "STUCK_AFTER", 0.1)
            assert (get(b.port, "/healthz")[0], get(b.port, "/metrics")[0]) == (503, 200)
        unstuck.set()
        assert get(b.port, "/healthz")[0] == 200

        first.stop()
        assert (get(a.port, "/healthz")[0], get(a.port, "/leader")[0]) == (503, 503)
        wait_for(lambda: get(b.port, "/leader")[0] == 200)
        second._runtime.soon(second._engine.keeper._keeping.cancel)
        wait_for(lambda: "no longer keeps its lease" in get(b.port, "/healthz")[1])


def test_listen_stays_healthy_and_stops_leading_when_the_store_is_cut(etcd, namespace, sandbox):
    port, log = sandbox.port(), sandbox.folder / "log"
    with etcd.relay() as relay:
        options = ["--url", etcd.url(namespace, via=relay), "--ttl", "3"]
        options += ["--listen", f"127.0.0.1:{port}"]
        command = [sys.executable, "-m", "coordinator", "run", "web", *options]
        process = sandbox.spawn([*command, "--", "sleep", "600"], log)
        wait_for(lambda: "term began" in log.read_text(), 60)
        wait_for(lambda: 'coordinator_leader{election="web"} 1.0' in get(port, "/metrics")[1])
        relay.cut()
        wait_for(lambda: get(port, "/leader")[0] == 503)
        assert get(port, "/healthz")[0] == 200
        relay.heal()
        process.terminate()
        process.wait(60)


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['prometheus_client'] = None\n"
    code += "from coordinator._cli import main; main()"
    args = ["run", "a", "--url", "memory://", "--listen", "127.0.0.1:0", "--", "true"]
    result = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, timeout=60)
    assert result.returncode == 2 and b"fenced-coordinator[prometheus]" in result.stderr


def test_alerts_and_docs_name_the_metrics_that_exist():
    registry = CollectorRegistry()
    metrics.register(Coordinator("memory://"), registry)
    served = set(re.findall(r"# TYPE (\w+)", generate_latest(registry).decode()))

    def named(path):
        return set(re.findall(r"(coordinator_\w+?)(?:_bucket)?\b", (ROOT / path).read_text()))

    documented = named("docs/monitoring.md") - {"coordinator_event", "coordinator_fields"}
    assert named("deploy/alerts.yml") <= served == documented


def test_the_unit_and_the_manifest_use_real_options():
    unit = re.search(r"ExecStart=\S+ (.*)", (ROOT / "deploy/coordinator-cron.service").read_text())
    lists = re.findall(r"(?:command|args): \[(.*)]", (ROOT / "deploy/kubernetes.yaml").read_text())
    for name, *args in (shlex.split(unit[1]), shlex.split(" ".join(lists).replace(",", ""))[1:]):
        command = _cli.cli.get_command(None, name)
        assert command.make_context(name, [*args, "--url", "memory://"]).params["listen"]
