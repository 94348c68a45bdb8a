"""From the order to resign until the successor says that it leads."""

import queue
import time
from contextlib import ExitStack

from coordinator import Coordinator
from tests.benchmarks._processes import PEERS, Contest

SETTLE = 0.05
"""Between rounds, so that each starts from rest, with the standby's watch in place."""


def run(bench):
    for store in bench.stores:
        _beside_peers(bench, store, at_most=1.25)
        crowd = bench.size(200, 10)
        few, many = _in_queues(bench, store, 2, crowd)
        what = f"Handover with {crowd} waiting"
        bench.record(what, many, "ms", store=store, peer=("2 waiting", few), at_most=1.5)
    for store in bench.stores:
        with bench.with_members(3) as three:
            _beside_peers(three, store, at_most=None)


def _beside_peers(bench, store, at_most):
    rounds = {kind: _rounds(Contest(bench, store, kind, 60)) for kind in ["ours", *PEERS[store]]}
    warm_up = bench.size(20, 2)
    # In turns, so that a change in the machine's load falls on all alike.
    turns = [[next(each) for each in rounds.values()] for _ in range(warm_up + bench.size(100, 8))]
    times = dict(zip(rounds, zip(*turns[warm_up:], strict=True), strict=True))
    for peer in PEERS[store]:
        what, theirs = "Resign to successor leading", (peer, times[peer])
        bench.record(what, times["ours"], "ms", store=store, peer=theirs, at_most=at_most)


def _rounds(contest):
    leader, _, standby = contest.pair()
    while True:
        time.sleep(SETTLE)
        told = leader.resign()
        took = standby.leads() - told
        if contest.kind == "etcdctl":
            leader.process.wait()
            leader = contest.enter()
        contest.until_queued(2)
        yield took * 1000
        leader, standby = standby, leader


def _in_queues(bench, store, *lengths):
    """Each candidate is a Coordinator with a connection of its own, all in this process."""
    with ExitStack() as stack:
        rounds = [_rotate(bench, store, waiting, stack) for waiting in lengths]
        turns = [[next(each) for each in rounds] for _ in range(bench.size(100, 8))]
    return zip(*turns, strict=True)


def _rotate(bench, store, waiting, stack):
    url, winners = bench.server(store).url(bench.namespace()), queue.SimpleQueue()
    for _ in range(waiting + 1):
        election = stack.enter_context(Coordinator(url, ttl=60)).election("e")
        election.on_elected(lambda term, won=election: winners.put((time.monotonic(), won)))
        election.leader()
    _, leader = winners.get(timeout=60)
    while True:
        time.sleep(SETTLE)
        told = time.monotonic()
        leader.resign()
        when, leader = winners.get(timeout=60)
        yield (when - told) * 1000
