"""For how long a frozen or cut-off leader still says that it leads, once its successor does."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.benchmarks._processes import PEERS, Contest

TTL = 4
LONGEST = 3.0
"""We stop asking after this many seconds."""


def run(bench):
    count = bench.size(4, 1)
    for store in bench.stores:
        for fault, play in (("a freeze", _freeze), ("a silent partition", _partition)):
            times = {
                kind: _all(bench, store, kind, play, count) for kind in ["ours", *PEERS[store]]
            }
            for peer in PEERS[store]:
                what, theirs = f"Two believers after {fault}", (peer, times[peer])
                bench.record(
                    what, times["ours"], "ms", store=store, peer=theirs, by="p99", at_most=0
                )


def _all(bench, store, kind, play, count):
    games = []
    for _ in range(count):
        relay = bench.enter_context(bench.server(store).relay())
        leader, _, standby = Contest(bench, store, kind, TTL).pair(relay)
        assert leader.believes()
        games.append(partial(play, leader, standby, relay))
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda game: game(), games))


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
