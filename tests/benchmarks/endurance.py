"""Three long-lived nodes, and a failover every few seconds: nothing may grow."""

import itertools
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.benchmarks._gauges import gauges
from tests.benchmarks._processes import program
from tests.support import wait_for

TTL = 2
TERM = 2.0
"""Seconds that each leader is left in peace."""
FLAT = {"Memory": "MiB", "Threads": "", "File descriptors": "", "Watches": "", "Stored keys": ""}


def run(bench):
    duration = bench.duration or bench.size(1200, 30)
    fleets = [_start(bench, store) for store in bench.stores]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda fleet: _endure(*fleet, duration), fleets))
    for store, samples in zip(bench.stores, results, strict=True):
        record = partial(bench.record, store=store)
        record(f"Failovers in {duration / 60:.3g} min", len(samples) - 1, "")
        # The first quarter is left out: pools, caches and bounded histories are filling.
        quarter = max(1, len(samples) // 4)
        early, late = samples[quarter : 2 * quarter], samples[-quarter:]
        for name, unit in FLAT.items():
            before, after = ([sample[name] for sample in part] for part in (early, late))
            # A tenth, or one more of something that there are few of, is noise.
            slack = round(1 + max(0.1, 1 / max(1, statistics.median(before))), 2)
            if name == "Stored keys" and duration < 1200:
                slack = None  # The task's history takes over four minutes to fill.
            record(f"{name}, last quarter", after, unit, peer=("second", before), at_most=slack)
        if store == "etcd":
            first, last = samples[0], samples[-1]
            hours = (last["time"] - first["time"]) / 3600
            record("History, revisions", (last["revision"] - first["revision"]) / hours, "an hour")
            record("History, size", (last["bytes"] - first["bytes"]) / 2**20 / hours, "MiB an hour")


def _start(bench, store):
    server, namespace = bench.server(store), bench.namespace()
    relay = bench.enter_context(server.relay())
    url = server.url(namespace, via=relay)
    return server, relay, [program(bench, "worker", url, TTL) for _ in range(3)]


def _endure(server, relay, nodes, duration):
    def successor():
        node = wait_for(lambda: next((n for n in nodes if not n.lines.empty()), None), 60)
        node.expect("lead")
        return node

    samples, leader, end = [], successor(), time.monotonic() + duration
    for fault in itertools.cycle(("resign", "freeze", "resign", "reset")):
        if fault == "reset":
            relay.reset()
        time.sleep(TERM)
        while any(not node.lines.empty() for node in nodes):
            leader = successor()
        samples.append(_sample(server, nodes))
        if time.monotonic() > end:
            return samples
        old = leader
        old.signal(signal.SIGSTOP) if fault == "freeze" else old.tell("resign")
        leader = successor()
        old.signal(signal.SIGCONT)


def _sample(server, nodes):
    store = gauges(server)
    return store | {
        "time": time.monotonic(),
        "Memory": sum(node.mebibytes for node in nodes),
        "Threads": sum(node.status("Threads") for node in nodes),
        "File descriptors": sum(len(os.listdir(f"/proc/{n.process.pid}/fd")) for n in nodes),
        "Watches": store["watches"],
        "Stored keys": store["keys"],
    }
