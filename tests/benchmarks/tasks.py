"""Scheduled runs, beside APScheduler on whichever of SQLite and PostgreSQL suits it better."""

import json
import time

from coordinator._lab import Postgres
from tests.benchmarks._bench import Figure
from tests.benchmarks._processes import program


def run(bench):
    postgresql = bench.enter_context(Postgres(settings={"fsync": "on"}))
    databases = [
        f"sqlite:///{bench.sandbox.folder}/jobs.db",
        postgresql.database_url().replace("postgresql:", "postgresql+psycopg:"),
    ]

    def contest(count, every, seconds):
        def play(name, url):
            return _window(program(bench, name, url, count, every), seconds)

        ours = {s: play("our_tasks", bench.server(s).url(bench.namespace())) for s in bench.stores}
        return ours, [play("apscheduler_tasks", url) for url in databases]

    # Every task is due each second, which is more than either can do.
    count = bench.size(10_000, 500)
    ours, theirs = contest(count, 1, bench.size(8, 2))
    peer = ("APScheduler", max(rate for rate, _ in theirs))
    for store, (rate, _) in ours.items():
        what = f"Recorded runs of {count:,} tasks"
        bench.record(what, rate, "a second", store=store, at_least=bench.size(1000, None))
        bench.record(what, rate, "a second", store=store, peer=peer, at_least=1)

    ours, theirs = contest(1, bench.size(0.05, 0.2), bench.size(8, 2))
    peer = ("APScheduler", min((late for _, late in theirs), key=lambda late: Figure.of(late).p99))
    for store, (_, late) in ours.items():
        bench.record("Lateness of a run", late, "ms", store=store, peer=peer, by="p99", at_most=1)


def _window(node, seconds):
    """Runs a second, and each run's lateness."""

    def report():
        node.tell()
        return json.loads(node.expect("{")[1])

    node.expect("ready", timeout=300)
    first = report()
    time.sleep(seconds)
    last = report()
    node.end()
    rate = (last["runs"] - first["runs"]) / (last["at"] - first["at"])
    return rate, [late * 1000 for late in last["lateness"]]
