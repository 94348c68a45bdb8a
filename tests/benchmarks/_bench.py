"""What a topic is given: servers, sizes, and a place to put its figures."""

import math
import secrets
import statistics
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from coordinator._servers import Etcd, Postgres, Redis, Sandbox, ZooKeeper

STORES = ("etcd", "zookeeper")


@dataclass(frozen=True)
class Figure:
    median: float
    p99: float
    samples: int

    @classmethod
    def of(cls, samples):
        values = sorted([samples] if isinstance(samples, int | float) else samples)
        p99 = values[math.ceil(0.99 * len(values)) - 1]
        return cls(statistics.median(values), p99, len(values))


@dataclass(frozen=True)
class Row:
    """With a peer, the bounds are on the ratio of ours to the peer's; without, on ours itself."""

    topic: str
    what: str
    store: str
    unit: str
    ours: Figure
    peer: str
    theirs: Figure | None
    by: str
    at_most: float | None
    at_least: float | None

    @property
    def score(self):
        ours = getattr(self.ours, self.by)
        if not self.theirs or not ours:
            return ours
        theirs = getattr(self.theirs, self.by)
        return ours / theirs if theirs else None

    @property
    def met(self):
        """None if there is no target."""
        if self.at_most is not None:
            return self.score is not None and self.score <= self.at_most
        if self.at_least is not None:
            return self.score is not None and self.score >= self.at_least
        return None


class Bench(ExitStack):
    """One topic's surroundings. Servers start on first use and end with the topic."""

    def __init__(
        self, topic, *, quick, stores=STORES, duration=None, on_row=lambda row: None, members=1
    ):
        super().__init__()
        self.members = members
        self.topic = topic
        self.quick = quick
        self.stores = stores
        self.duration = duration
        self._on_row = on_row

    def size(self, full, quick):
        return quick if self.quick else full

    def with_members(self, members):
        """Surroundings of their own, to be entered, whose stores have this many members."""
        return Bench(
            self.topic, quick=self.quick, stores=self.stores, on_row=self._on_row, members=members
        )

    @cached_property
    def sandbox(self):
        return self.enter_context(Sandbox())

    @cached_property
    def etcd(self):
        return self.enter_context(Etcd(self.members))

    @cached_property
    def zookeeper(self):
        # As in production, unlike in tests: writes reach the disk, as etcd's do, and the JIT is on.
        server = ZooKeeper(
            self.members, config={"forceSync": "yes"}, jvm=["-XX:TieredStopAtLevel=4"]
        )
        return self.enter_context(server)

    @cached_property
    def postgresql(self):
        return self.enter_context(Postgres())

    @cached_property
    def redis(self):
        return self.enter_context(Redis())

    def server(self, store):
        return getattr(self, store)

    def namespace(self):
        return f"bench-{secrets.token_hex(4)}"

    def record(
        self, what, ours, unit, *, store="", peer=None, by="median", at_most=None, at_least=None
    ):
        """`ours` is a number or samples, and `peer` is a name and the same."""
        name, theirs = (peer[0], Figure.of(peer[1])) if peer else ("", None)
        if self.members > 1:
            store = f"{store}, {self.members} members"
        self._on_row(
            Row(self.topic, what, store, unit, Figure.of(ours), name, theirs, by, at_most, at_least)
        )
