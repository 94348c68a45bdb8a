"""For how long a frozen or cut-off leader still says that it leads, once its successor does."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from tests.benchmarks._processes import PEERS, Contest

TTL = 4
LONGEST = 3.0
"""We stop asking after this many seconds."""


def run(bench):
    faults = {"a freeze": _freeze, "a silent partition": _partition}
    for store in bench.stores:
        times = {kind: _play(bench, store, kind, faults) for kind in ["ours", *PEERS[store]]}
        for fault, peer in product(faults, PEERS[store]):
            what, ours, theirs = f"Two believers after {fault}", times["ours"], times[peer]
            beside = (peer, theirs[fault])
            bench.record(what, ours[fault], "ms", store=store, peer=beside, by="p99", at_most=0)


def _play(bench, store, kind, faults):
    """The rounds mostly wait, so all are played at once, each in an election of its own."""

    def prepare():
        relay = bench.enter_context(bench.server(store).relay())
        leader, _, standby = Contest(bench, store, kind, TTL).pair(relay)
        assert leader.believes()
        return leader, standby, relay

    count = bench.size(3, 1)
    games = {fault: [prepare() for _ in range(count)] for fault in faults}
    with ThreadPoolExecutor(count * len(faults)) as pool:
        rounds = {f: [pool.submit(faults[f], *game) for game in games[f]] for f in faults}
    return {fault: [each.result() for each in rounds[fault]] for fault in faults}


def _freeze(leader, standby, relay):
    leader.signal(signal.SIGSTOP)
    standby.leads()
    return _overlap(leader, standby, leader.signal(signal.SIGCONT))


def _partition(leader, standby, relay):
    relay.cut()
    return _overlap(leader, standby, standby.leads())


def _overlap(leader, standby, since):
    """Every question is asked while the successor leads, so any yes is a second believer."""
    last = since
    while (asked := time.monotonic()) < since + LONGEST and leader.believes():
        last = asked
        time.sleep(0.001)
    leader.end()
    standby.end()
    return (last - since) * 1000
