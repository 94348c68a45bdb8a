"""The whole `coordinator status` command, start-up included, and the dashboard's pages,
on an election with many tasks."""

import json
import resource
import subprocess
import sys
import time
from urllib.request import urlopen

from coordinator import Coordinator
from coordinator._store.entry_points import open_backend
from coordinator.admin import Admin
from coordinator.backend import MAX_BATCH, Address, Write
from tests.benchmarks._processes import ENVIRONMENT, Process, program
from tests.support import wait_for
from tests.support.etcd import Driver

RUNS = 8
"""A ledger holds from 1 to 16 entries, so this is about the average."""


def run(bench):
    count = bench.size(10_000, 200)
    for store in bench.stores:
        url = bench.server(store).url(bench.namespace())
        with Admin(url, ttl=60, timeout=60) as admin:
            _give_history(url, admin, count)
            nodes = [program(bench, "daily_tasks", url, count) for _ in range(3)]
            wait_for(lambda: _all_stand(admin) or time.sleep(2), 600, "three candidates")
        for options in ([], ["--json"], ["--check"]):
            command = [sys.executable, "-m", "coordinator", "status", "--url", url, *options]
            timings = [_time(command) for _ in range(bench.size(5, 1))]
            if options == ["--json"]:
                (election,) = json.loads(timings[0][2])["elections"]
                assert sum(bool(task["last"]) for task in election["tasks"]) == count
            what = " ".join(["status", *options, f"at {count:,} tasks"])
            target = bench.size(2, None)
            bench.record(what, [wall for wall, _, _ in timings], "s", store=store, at_most=target)
            bench.record(f"{what}, its CPU", [cpu for _, cpu, _ in timings], "s", store=store)
        dashboard = [sys.executable, "-m", "coordinator", "dashboard", "--url", url]
        nodes.append(Process(bench, [*dashboard, "--listen", "127.0.0.1:0"]))
        address = nodes[-1].expect("The dashboard")[1].split()[-1]
        name = election["name"]
        for what, path in (("first screen", ""), ("election's page", f"elections/{name}")):
            timings = [_fetch(address + path) for _ in range(bench.size(5, 1))]
            limit = None if path else target
            bench.record(
                f"dashboard's {what} at {count:,} tasks", timings, "s", store=store, at_most=limit
            )
        for node in nodes:
            node.end()


def _give_history(url, admin, count):
    """Run one task, and copy its ledger to the others, which is far quicker than running all."""
    with Coordinator(url, ttl=60) as co:
        co.election("e").task(cron="0 0 * * *", name="t0")(lambda run: None)
        wait_for(lambda: any(task.next for task in admin.status("e").elections[0].tasks), 120)
        for _ in range(RUNS):
            admin.trigger("e", "t0", wait=True)
    with Driver(open_backend(Address.parse(url))) as store:
        (ledger,) = store.get(["tasks/e/t0"])
        copies = [
            Write(f"tasks/e/t{n}", ledger.value.replace(b"cron 0 0 ", _daily(n)), None)
            for n in range(1, count)
        ]
        for start in range(0, count - 1, MAX_BATCH):
            assert store.commit(copies[start : start + MAX_BATCH], [])


def _daily(index):
    return f"cron {index % 60} {index // 60 % 24} ".encode()


def _all_stand(admin):
    (election,) = admin.status("e").elections
    return election.candidates[2:] and not any(t.differs or t.retired for t in election.tasks)


def _fetch(url):
    began = time.monotonic()
    with urlopen(url, timeout=120) as response:
        response.read()
    took = time.monotonic() - began
    time.sleep(max(1, took) + 0.1)  # Viewers share a read for this long, and we want a new one.
    return took


def _time(command):
    """Seconds on the clock, seconds of CPU, and the output."""

    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    began, before = time.monotonic(), used()
    done = subprocess.run(command, capture_output=True, env=ENVIRONMENT, timeout=120)
    assert done.returncode in (0, 1) and not done.stderr, done.stderr
    return time.monotonic() - began, used() - before, done.stdout
