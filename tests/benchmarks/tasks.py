"""Scheduled runs, beside APScheduler on whichever of SQLite and PostgreSQL suits it better."""

import json
import time

from coordinator._servers import Postgres
from tests.benchmarks._bench import Figure
from tests.benchmarks._gauges import gauges
from tests.benchmarks._processes import program

OVERLOAD = 1.25
"""A rate counts only if at least this many runs came due for each that was recorded."""


def run(bench):
    postgresql = bench.enter_context(Postgres(settings={"fsync": "on"}))
    databases = [
        f"sqlite:///{bench.sandbox.folder}/jobs.db",
        postgresql.database_url().replace("postgresql:", "postgresql+psycopg:"),
    ]
    _throughput(bench, databases)
    _lateness(bench, databases)
    if "etcd" in bench.stores:
        with bench.with_members(1) as fresh:
            _growth(fresh)


def _throughput(bench, databases):
    count, every, seconds = bench.size(10_000, 500), bench.size(1, 0.05), bench.size(8, 2)

    def rate(node):
        reached, _ = _window(node, seconds)
        if reached * OVERLOAD > count / every:
            raise RuntimeError(
                f"{reached:,.0f} runs a second is nearly all that came due: add tasks"
            )
        return reached

    theirs = max(rate(program(bench, "apscheduler_tasks", url, count, every)) for url in databases)
    what, peer = f"Recorded runs of {count:,} tasks", ("APScheduler", theirs)
    for store in bench.stores:
        ours = rate(_ours(bench, store, count, every))
        bench.record(what, ours, "a second", store=store, at_least=bench.size(1000, None))
        bench.record(what, ours, "a second", store=store, peer=peer, at_least=3)
        with bench.with_members(3) as three:
            ours = rate(_ours(three, store, count, every))
            three.record(what, ours, "a second", store=store, peer=peer)


def _lateness(bench, databases):
    every = bench.size(0.05, 0.2)

    def lateness(node):
        return _window(node, bench.size(8, 2))[1]

    theirs = [lateness(program(bench, "apscheduler_tasks", url, 1, every)) for url in databases]
    peer = ("APScheduler", min(theirs, key=lambda late: Figure.of(late).p99))
    for store in bench.stores:
        late = lateness(_ours(bench, store, 1, every))
        bench.record("Lateness of a run", late, "ms", store=store, peer=peer, by="p99", at_most=1)


def _growth(bench):
    """A write's size rises and falls with each page of history, so the window is of whole pages."""
    count, every, runs = 50, 0.25, bench.size(64, 16)
    node = _ours(bench, "etcd", count, every)
    node.expect("ready")
    time.sleep(every / 2)  # Between two slots, when nothing is being written.
    first, before = _report(node), gauges(bench.etcd)
    time.sleep(runs * every)
    last, after = _report(node), gauges(bench.etcd)
    node.end()
    added = (after["bytes"] - before["bytes"]) / (last["runs"] - first["runs"])
    bench.record("Added to the database by a run", added, "bytes", store="etcd", at_most=1600)


def _ours(bench, store, count, every):
    return program(bench, "our_tasks", bench.server(store).url(bench.namespace()), count, every)


def _report(node):
    node.tell()
    return json.loads(node.expect("{")[1])


def _window(node, seconds):
    """Runs a second, and each run's lateness."""
    node.expect("ready", timeout=300)
    first = _report(node)
    time.sleep(seconds)
    last = _report(node)
    node.end()
    rate = (last["runs"] - first["runs"]) / (last["at"] - first["at"])
    return rate, [late * 1000 for late in last["lateness"]]
