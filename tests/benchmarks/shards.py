"""256 shards over five nodes, as one crashes and another arrives."""

import signal
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise

from tests.benchmarks._processes import program
from tests.support import wait_for

TTL = 4
QUIET = 2.0
"""A balance that lasts this long has settled."""


class Fleet:
    def __init__(self, bench, store, count):
        self._start = partial(
            program, bench, "shard_node", bench.server(store).url(bench.namespace()), TTL, count
        )
        self._count = count
        self.owned = {}
        self.terms = defaultdict(list)
        self.changed = time.monotonic()

    def add(self):
        began = time.monotonic()
        self.owned[self._start()] = {}
        return began

    def kill_oldest(self):
        node = next(iter(self.owned))
        self._listen()
        killed = node.signal(signal.SIGKILL)
        for shard, began in self.owned.pop(node).items():
            self.terms[shard].append((began, killed))
        return killed

    def settle(self):
        """When the last shard moved."""

        def settled():
            self._listen()
            loads = [len(shards) for shards in self.owned.values()]
            even = sum(loads) == self._count and max(loads) - min(loads) <= 1
            return even and time.monotonic() > self.changed + QUIET

        wait_for(settled, 30 * TTL, "the shards to settle")
        return self.changed

    def _listen(self):
        for node, shards in self.owned.items():
            while not node.lines.empty():
                word, shard, when = node.lines.get()[1].split()
                self.changed = max(self.changed, float(when))
                if word == "began":
                    shards[shard] = float(when)
                else:
                    self.terms[shard].append((shards.pop(shard), float(when)))


def run(bench):
    count = bench.size(256, 32)
    for store in bench.stores:
        fleet = Fleet(bench, store, count)
        for _ in range(5):
            fleet.add()
        fleet.settle()
        crashes, arrivals = [], []
        for _ in range(bench.size(2, 1)):
            for times, change in ((crashes, fleet.kill_oldest), (arrivals, fleet.add)):
                began = change()
                times.append((fleet.settle() - began) / TTL)
        while fleet.owned:
            fleet.kill_oldest()
        twice = sum(
            a[1] > b[0] for terms in fleet.terms.values() for a, b in pairwise(sorted(terms))
        )
        record = partial(bench.record, store=store, by="p99")
        record(f"{count} shards settle after a crash", crashes, "TTLs", at_most=3)
        record(f"{count} shards settle after an arrival", arrivals, "TTLs", at_most=3)
        bench.record("Shards owned twice", twice, "", store=store, at_most=0)
