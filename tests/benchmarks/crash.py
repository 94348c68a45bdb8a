"""From `kill -9` of the leader until the successor says that it leads, at a TTL of 4 s."""

import signal
import statistics
import time

from tests.benchmarks._processes import PEERS, Contest

TTL = 4
PERIOD = TTL / 3
"""Every contender renews about this often."""


def run(bench):
    what = "kill -9 to successor leading"
    for store in bench.stores:
        # etcd sweeps for expired leases every 500 ms, which is noise of more than the target.
        count = bench.size(32 if store == "etcd" else 8, 2)
        peers = {peer: _expiries(bench, store, peer, count) for peer in PEERS[store]}
        best = min(peers.items(), key=lambda peer: statistics.median(peer[1]))
        ours = _expiries(bench, store, "ours", count)
        for peer in peers.items():
            bench.record(what, ours, "ms", store=store, peer=peer, at_most=1.05)
        fast = [_fast(bench, store) for _ in range(bench.size(8, 2))]
        bench.record(f"{what}, fast_failover", fast, "ms", store=store, peer=best, at_most=1 / 50)


def _expiries(bench, store, kind, count):
    """The wait depends on how lately the victim renewed, so the kills cover a period evenly."""
    pairs = [Contest(bench, store, kind, TTL).pair() for _ in range(count)]
    start = time.monotonic() + PERIOD
    plan = [
        (start + (won + PERIOD * (index + 0.5) / count - start) % PERIOD, leader, standby)
        for index, (leader, won, standby) in enumerate(pairs)
    ]
    kills = []
    for due, leader, standby in sorted(plan, key=lambda step: step[0]):
        time.sleep(max(0, due - time.monotonic()))
        kills.append((leader.signal(signal.SIGKILL), standby))
    times = [(standby.leads() - killed) * 1000 for killed, standby in kills]
    for _, standby in kills:
        standby.end()
    return times


def _fast(bench, store):
    leader, _, standby = Contest(bench, store, "ours, fast", TTL).pair()
    time.sleep(0.3)
    killed = leader.signal(signal.SIGKILL)
    took = standby.leads() - killed
    standby.end()
    return took * 1000
