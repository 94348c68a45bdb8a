import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from coordinator import ConfigError, Coordinator, StaleToken, metrics
from coordinator._election.control import with_pause
from coordinator.fences import FileFence
from coordinator.metrics import _http
from coordinator.queue import QueueAdmin
from coordinator.testing import Cluster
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


class Scraped:
    def __init__(self, co):
        self._registry = CollectorRegistry()
        metrics.register(co, self._registry)

    def __call__(self, name, task, **labels):
        labels |= {"election": "e", "task": task}
        return self._registry.get_sample_value(f"coordinator_{name}_seconds", labels)

    def last(self, outcome, task):
        return self("last_outcome_timestamp", task, outcome=outcome)


def test_a_new_leader_tells_of_tasks_that_never_succeeded():
    def node(name):
        co = cluster.coordinator(name, ttl=60)
        election = co.election("e")
        election.task(every="10m", name="hangs", attempts=2)(lambda run: run.sleep(86400))
        election.task(every="1m", name="missed", catch_up="none")(lambda run: 1 / 0)
        election.task(every="10m", name="paused")(lambda run: None)
        election.task(every="10m", name="timed")(lambda run: None)
        election.task(every="1h", name="jitter", jitter="50m")(lambda run: None)
        election.task(manual=True, name="manual")(lambda run: None)
        return co

    def pause(co, task, *ends):
        now = co._client.wall_ms()
        change = lambda control: with_pause(control, task, True, now, *ends)  # noqa: E731
        co._runtime.run(co._client.records.edit("control/e", change))

    with Cluster() as cluster:
        start, first = cluster.now.timestamp(), node("a")
        cluster.advance(1)
        pause(first, "paused")
        pause(first, "timed", int(start + 86400) * 1000)
        cluster.advance("11m")
        cluster.crash(first)
        cluster.advance("9m")
        second, third = node("b"), node("c")
        of, follower = Scraped(second), Scraped(third)
        cluster.advance(1)
        took_over = pytest.approx(cluster.now.timestamp(), abs=2)
        assert of.last("interrupted", "hangs") == of.last("skipped", "missed") == took_over
        cluster.advance("40m")

        assert of("task_overdue", "hangs") == pytest.approx(40 * 60, abs=5)
        assert of("last_success_timestamp", "hangs") is None
        assert of("task_paused", "paused") == pytest.approx(60 * 60, abs=5)
        for task in ("timed", "jitter", "manual", "hangs"):
            assert of("task_paused", task) == 0
        for task in ("paused", "timed", "jitter"):
            assert (of("task_overdue", task), of.last("skipped", task)) == (0, None)
        assert of("task_overdue", "manual") is follower("task_overdue", "hangs") is None


def test_a_run_that_a_stop_cut_short_is_told_by_the_successor():
    def node(name):
        co = cluster.coordinator(name, drain=1)
        election = co.shards("e", 1)[0]
        election.task(every="1h", name="long", attempts=1)(lambda run: run.sleep(600))
        election.task(every="1h", name="short")(lambda run: None)
        return co

    with Cluster() as cluster:
        first, registry = node("a"), CollectorRegistry()
        cluster.advance("61m")
        first.stop()
        stopped = cluster.now.timestamp()
        metrics.register(node("b"), registry)
        cluster.advance("5m")
        text = generate_latest(registry).decode()
    found = dict(re.findall(r'timestamp_seconds\{election="e@0",(.*)\} (.*)', text))
    assert {labels: stopped - float(moment) for labels, moment in found.items()} == {
        'outcome="interrupted",task="long"': pytest.approx(0, abs=2),
        'task="short"': pytest.approx(61, abs=2),
    }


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
            patch.setattr(_http, "STUCK_AFTER", 0.1)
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
    assert result.returncode == 2 and b'pip install ".[prometheus]"' in result.stderr


def test_alerts_and_docs_name_the_metrics_that_exist(tmp_path):
    registry = CollectorRegistry()
    metrics.register(Coordinator("memory://"), registry)
    metrics.register_queues(QueueAdmin(f"sqlite:///{tmp_path}/queues.db"), registry)
    served = set(re.findall(r"# TYPE (\w+)", generate_latest(registry).decode()))

    def named(path):
        return set(re.findall(r"(coordinator_\w+?)(?:_bucket)?\b", (ROOT / path).read_text()))

    documented = named("docs/monitoring.md") - {"coordinator_event", "coordinator_fields"}
    assert named("deploy/alerts.yml") <= served == documented
