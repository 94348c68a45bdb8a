"""Both releases are asked the same things. The old one's answers are the expected ones."""

import json
import signal
import socket
import sys
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_for

# The store changes neither a result's fields nor its exit code, and this one loads fastest.
on_etcd = pytest.mark.parametrize("store", ["etcd"], indirect=True)

# Each is run with --json, in this order, while a leader and a standby are up.
REPORTS = [
    "trigger billing yearly --wait",
    "trigger billing failing --wait",
    "pause billing",
    "status",
    "resume billing",
    "history billing",
    "doctor billing --ttl 30s",
    "handover billing",
    "token-floor billing --fence file://{folder}",
    "preview {folder}/crontab",
    "drill --list",
]


def fields(value, path=""):
    """Each path into a JSON value, with the type that it holds. A null could be of any type."""
    found = {path}
    if value is not None:
        kind = "number" if type(value) in (int, float) else type(value).__name__
        found.add(f"{path}: {kind}")
    if isinstance(value, dict):
        found.update(*(fields(each, f"{path}.{key}") for key, each in value.items()))
    if isinstance(value, list):
        found.update(*(fields(each, f"{path}[]") for each in value))
    return found


@on_etcd
def test_exit_codes_and_json_fields_are_kept(old, new, surfaces, service, store, tmp_path):
    def answers(release):
        (folder := tmp_path / release.name).mkdir()
        (folder / "crontab").write_text("0 3 * * * true\n")
        url, nodes = f"{store}-{release.name}", service(release)
        nodes.use_fence("FileFence", str(folder))
        nodes.start("a", url, ["yearly", "hanging", "tick"], drain=0)
        nodes.lead("a")
        # It lacks tasks, so that `status` has definitions to show.
        nodes.start("b", url, ["yearly"], drain=0)
        found = {}
        for line in REPORTS:
            words = [word.format(folder=folder) for word in line.split()]
            env = {"COORDINATOR_URL": url}
            done = release.command(*words, "--json", env=env)
            assert done.stdout, done.stderr
            found[line] = {f"exit code {done.returncode}", *fields(json.loads(done.stdout))}
        nodes.reset()
        return found

    reporting = {
        name
        for name, parameters in surfaces[0]["commands"].items()
        if any("--json" in each["opts"] for each in parameters)
    }
    assert reporting == {line.split()[0] for line in REPORTS}
    before, after = answers(old), answers(new)
    assert "exit code 1" in before["trigger billing failing --wait"]
    assert ".runs[].until: str" in before["history billing"]
    assert {line: lost for line in REPORTS if (lost := before[line] - after[line])} == {}


@on_etcd
def test_failures_keep_their_exit_codes(old, new, fleet, store, tmp_path):
    (tmp_path / "plain-file").touch()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cases = [
            ["status", "--no-such-option"],
            ["history", "unknown"],
            ["status", "--url", f"etcd://127.0.0.1:{deaf.getsockname()[1]}"],
            ["run", "jobs", "--", "./no-such-file"],
            ["run", "jobs", "--", "./plain-file"],
            ["once", "job", "--every", "1h", "--", "sh", "-c", "kill -9 $$"],
        ]

        def start(release, name, *words):
            env = {**release.env, "COORDINATOR_URL": f"{store}-{release.name}"}
            command = (sys.executable, "-m", "coordinator", *words)
            return fleet.spawn(f"{release.name}-{name}", *command, env=env)

        def codes(name, words):
            return [each.wait(60) for each in [start(r, name, *words) for r in (old, new)]]

        found = [codes(number, words) for number, words in enumerate(cases)]

    for stop in (signal.SIGHUP, signal.SIGTERM):
        watchers = [start(r, stop.name, "status", "--watch", "--json") for r in (old, new)]
        for release, watcher in zip((old, new), watchers, strict=True):
            log = f"{release.name}-{stop.name}.log"
            wait_for(lambda log=log: any("elections" in line for line in fleet.lines(log)), 60)
            watcher.send_signal(stop)
        found.append([watcher.wait(60) for watcher in watchers])

    before, after = zip(*found, strict=True)
    assert {2, 69, 126, 127, 137, 143} <= set(before)
    assert after == before


@on_etcd
def test_logs_keep_their_events_and_fields(old, new, store):
    def logged(release):
        done = release.command("run", "jobs", "--url", store, "--log-format", "json", "true")
        entries = map(json.loads, done.stderr.splitlines())
        # Warnings come and go with the machine's load.
        return set().union(*(fields(e, e["event"]) for e in entries if e["level"] == "info"))

    before = logged(old)
    assert "term began.token: number" in before
    assert before - logged(new) == set()


@on_etcd
def test_routes_and_metrics_are_kept(old, new, service, store):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answers(release):
        node = service(release)
        node.start("a", store, ["tick"])
        port = node.serve_metrics("a")
        node.lead("a")
        # By then one more run has succeeded, and one has failed.
        ticks = len(node.slots_run())
        wait_for(lambda: len(node.slots_run()) > ticks + 6)

        def get(path):
            try:
                with direct.open(f"http://127.0.0.1:{port}{path}", timeout=30) as reply:
                    return reply.status, reply.read().decode()
            except urllib.error.HTTPError as error:
                return error.code, error.read().decode()

        routes = ("/metrics", "/healthz", "/leader", "/leader/billing", "/leader/other")
        found = {f"{path} {get(path)[0]}" for path in routes}
        for family in text_string_to_metric_families(get("/metrics")[1]):
            found.add(f"{family.type} {family.name}")
            found.update(f"{s.name} by {label}" for s in family.samples for label in s.labels)
        node.stop("a")
        return found

    before = answers(old)
    assert {"/leader 200", "/leader/other 503", "coordinator_runs_total by outcome"} <= before
    assert before - answers(new) == set()


def test_a_saved_drill_gets_the_same_verdict(old, new, tmp_path):
    saved = tmp_path / "drill.json"
    before = old.command(
        "drill", "gc-pause", "--no-fence", "--ttl", "2s", "--save", saved, "--json"
    )
    after = new.command("drill", "--judge", saved, "--json")
    assert after.returncode == before.returncode, after.stderr
    assert fields(json.loads(before.stdout)) - fields(json.loads(after.stdout)) == set()
