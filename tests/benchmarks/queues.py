"""The queue's worker beside Procrastinate, PgQueuer and DBOS, on one PostgreSQL that syncs to disk.

They take turns, each with a new database and one process. All run in the peers' environment.
"""

import json
import subprocess
import threading
import time
from contextlib import closing
from itertools import count
from pathlib import Path

from coordinator._servers import Postgres
from coordinator.queue import SqlQueue
from tests.benchmarks.fences import execute

HERE = Path(__file__).parent
PYTHON = HERE.parent.parent / ".tools/queue-peers/bin/python"
PEERS = {"Procrastinate": ("Procrastinate", 4), "Dbos": ("DBOS", 4), "PgQueuer": ("PgQueuer", 0.5)}
JOBS = {
    "Ours": 20_000,
    "OursOnThreads": 20_000,
    "OursFenced": 1500,
    "PgQueuer": 20_000,
    "Procrastinate": 800,
    "Dbos": 900,
}
"""Enough for each to work for a second or more."""
DUE = 2000
_numbers = count()


def run(bench):
    with Postgres(settings={"fsync": "on"}) as server:
        drains(bench, server)
        idle(bench, server)
        later(bench, server)
        schedules(bench, server)


def new_database(server):
    sql(server.database_url(), f"CREATE DATABASE {(name := f'bench_{next(_numbers)}')}")
    return server.database_url(name)


def sql(url, script):
    execute(url.replace("postgresql:", "postgresql+psycopg:"), script)


def measure(server, library, mode, jobs, url=None, setting=()):
    command = [PYTHON, HERE / "_programs/queue_worker.py", library, mode]
    command += [url or new_database(server), jobs, server.members[0].pid, *setting]
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True, timeout=900)
    return json.loads(done.stdout.splitlines()[-1])


def drains(bench, server):
    turns = [
        {name: measure(server, name, "drain", bench.size(n, n // 10)) for name, n in JOBS.items()}
        for _ in range(bench.size(3, 1))
    ]

    def rates(library):
        return [turn[library]["rate"] for turn in turns]

    def cpu(library):
        return [turn[library]["client"] + turn[library]["server"] for turn in turns]

    for library, (name, target) in PEERS.items():
        peer = (name, rates(library))
        bench.record("Worker, asyncio", rates("Ours"), "messages/s", peer=peer, at_least=target)
    for library, (name, _) in PEERS.items():
        bench.record(
            "CPU a message, worker and server", cpu("Ours"), "µs", peer=(name, cpu(library))
        )
    for library, what in [("OursOnThreads", "threads"), ("OursFenced", "threads, transaction()")]:
        bench.record(f"Worker, {what}", rates(library), "messages/s")
        bench.record(f"CPU a message, {what}", cpu(library), "µs")


def idle(bench, server):
    waits = {library: [] for library in ("Ours", *PEERS)}
    for _ in range(bench.size(2, 1)):
        for library, samples in waits.items():
            samples += measure(server, library, "idle", bench.size(20, 3))
    for library, (name, _) in PEERS.items():
        peer = (name, waits[library])
        bench.record("Send to start, idle", waits["Ours"], "ms", peer=peer, at_most=1)


def later(bench, server):
    rates = {0: [], bench.size(1_000_000, 20_000): []}
    urls = {waiting: new_database(server) for waiting in rates}
    for waiting, url in urls.items():
        with closing(SqlQueue(url, "jobs")) as queue:
            queue.receive()
        sql(
            url,
            "INSERT INTO coordinator_message (queue, body, sent_at, visible_at) SELECT 'jobs', "
            f"'null', 1, extract(epoch FROM now() + '30d') * 1000 "
            f"FROM generate_series(1, {waiting})",
        )
    for _ in range(bench.size(11, 1)):
        for waiting, url in urls.items():
            rates[waiting].append(
                measure(server, "Ours", "drain", bench.size(10_000, 2000), url)["rate"]
            )
            sql(url, "DELETE FROM coordinator_message WHERE attempt > 0")
    none, many = rates.values()
    what = "Worker, a million due next month"
    bench.record(what, many, "messages/s", peer=("none due later", none), at_least=0.9)


def schedules(bench, server):
    """The same number come due at once, among few schedules and among many."""
    costs = {bench.size(10_000, 2000): [], bench.size(100_000, 20_000): []}
    urls = {stored: new_database(server) for stored in costs}
    for stored, url in urls.items():
        with closing(SqlQueue(url, "jobs")) as queue:
            queue.schedule("0", None, cron="0 6 1 1 *", tz="Europe/Rome")
        sql(
            url,
            "INSERT INTO coordinator_schedule SELECT queue, n, rule, catch_up, body, group_name, "
            "done_until, next_at, version FROM coordinator_schedule, "
            f"generate_series(1, {stored - 1}) AS n",
        )
    for _ in range(bench.size(7, 1)):
        for stored, url in urls.items():
            costs[stored].append(send_and_handle(url, stored))
    few, many = costs.values()
    what = "Time for each due slot, 100,000 schedules"
    bench.record(what, many, "µs", peer=("10,000 schedules", few), at_most=1.1)


def send_and_handle(url, stored):
    sql(
        url,
        "UPDATE coordinator_schedule SET next_at = 1, done_until = done_until - 365 * 86400000.0 "
        f"WHERE mod(CAST(name AS int), {stored // DUE}) = 0",
    )
    handled, stop = [], threading.Event()

    def handle(_):
        handled.append(time.perf_counter())
        if len(handled) >= DUE:
            stop.set()

    with closing(SqlQueue(url, "jobs")) as queue:
        queue.schedules(limit=1)
        began = time.perf_counter()
        queue.serve(handle, concurrency=100, stop=stop)
    return (handled[-1] - began) / DUE * 1e6
