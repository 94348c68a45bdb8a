"""Ten thousand elections in one process, at a TTL of 4 s."""

import time
from functools import partial
from types import SimpleNamespace

from tests.benchmarks._bench import STORES
from tests.benchmarks._gauges import gauges
from tests.benchmarks._processes import program

TTL = 4


def run(bench):
    most = bench.size(10_000, 1000)
    name, joins = f"{most:,} elections", {}
    for store in bench.stores:
        one, ten = (_alone(bench, store, count) for count in (1, 10))
        tenth, full = (_with_failover(bench, store, count) for count in (most // 10, most))
        record, joins[store] = partial(bench.record, store=store), full.join
        record(f"Threads for {name}", full.threads, "", peer=("10", ten.threads), at_most=1)
        record(f"Memory for {name}", full.memory, "MiB", at_most=100)
        what = f"Idle requests a renewal for {name}"
        record(what, full.requests, "", peer=("1", one.requests), at_most=1)
        fewer = f"{most // 10:,}"
        record(f"Joining {name}", full.join, "ms", peer=(fewer, tenth.join), at_most=12)
        record(f"Failing over {name}", full.move, "ms", peer=(fewer, tenth.move), at_most=12)
        record(f"Leases lapsed with {name}", full.lapses, "", at_most=0)
    if joins.keys() == set(STORES):
        ours, peer = joins["zookeeper"], ("etcd", joins["etcd"])
        bench.record(f"Joining {name}", ours, "ms", store="zookeeper", peer=peer, at_most=2)


def _lead(bench, store, count, url):
    """A node that leads every election, and what that takes."""
    leader = program(bench, "many", url, TTL, count)
    leader.expect("ready")
    began = leader.tell()
    join = (leader.expect("lead")[0] - began) * 1000
    requests = _at_rest(bench.server(store), leader)
    threads, memory = leader.status("Threads"), leader.mebibytes
    return leader, SimpleNamespace(join=join, threads=threads, memory=memory, requests=requests)


def _alone(bench, store, count):
    leader, figures = _lead(bench, store, count, bench.server(store).url(bench.namespace()))
    _lapses(leader)
    leader.tell()
    leader.process.wait(120)
    return figures


def _with_failover(bench, store, count):
    """From the order to stop the leader until its standby leads every election."""
    url = bench.server(store).url(bench.namespace())
    leader, figures = _lead(bench, store, count, url)
    standby = program(bench, "many", url, TTL, count)
    standby.tell()
    standby.expect("joined")
    _at_rest(bench.server(store), standby)
    figures.memory = max(figures.memory, standby.mebibytes)
    figures.lapses = _lapses(leader)
    stopped = leader.tell()
    figures.move = (standby.expect("lead")[0] - stopped) * 1000
    figures.lapses += _lapses(standby)
    standby.tell()
    leader.process.wait(120)
    standby.process.wait(120)
    return figures


def _lapses(node):
    node.tell()
    return int(node.expect("lapses")[1].split()[1])


def _at_rest(server, node):
    """Wait out the work that follows joining, then count the requests between two renewals."""
    totals, since = [], time.monotonic()
    for _ in range(45):
        while node.expect("renewed")[0] < since:
            pass
        totals.append(gauges(server)["requests"])
        since = time.monotonic()
        if len(totals) > 2 and totals[-1] - totals[-2] == totals[-2] - totals[-3]:
            break
    return totals[-1] - totals[-2]
