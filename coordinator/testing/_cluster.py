"""The manual clock and the fault controls."""

import asyncio
import math
import secrets
from collections.abc import Awaitable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Self, TypeAlias, TypeVar

from coordinator import aio
from coordinator._api.coordinators import BaseCoordinator
from coordinator._api.sync import Coordinator
from coordinator._errors import ConfigError
from coordinator._model import Duration, seconds
from coordinator._runtime.alarm import LONGEST_SLEEP
from coordinator.testing._fences import ClusterRaiser
from coordinator.testing._network import VirtualBackend
from coordinator.testing._process import Process, UserLoop, finish
from coordinator.testing._world import Clock, World
from coordinator_backends.memory import MemoryStore

T = TypeVar("T")
N = TypeVar("N", bound=BaseCoordinator[Any])
Node: TypeAlias = Coordinator | aio.Coordinator

START = datetime(2030, 1, 1, tzinfo=UTC)
GRACE = 1e-4
"""Timers are a little late, and `advance(60)` must still see what is due at 60."""
QUIET_TTLS = 8
"""No engine waits this long before it acts on what it knows. Priority is the slowest."""


class _Virtual(BaseCoordinator[Any]):
    def __init__(self, link: VirtualBackend, **options: Any) -> None:
        self._link = link
        super().__init__(link, **options)
        self._start()

    def _new_runtime(self) -> Process:
        return self._link.process


class VirtualCoordinator(_Virtual, Coordinator):
    pass


class VirtualAioCoordinator(_Virtual, aio.Coordinator):
    pass


class Cluster:
    """Real coordinators on a store of their own, in a world where time stands still.

    Time passes in `advance`, and while the test waits in a call such as `election.wait()`.

    It begins at `start`, an aware datetime, by default midnight UTC on 1 January 2030. Use `with`,
    or call `close`.
    """

    def __init__(self, *, start: datetime = START) -> None:
        if not isinstance(start, datetime) or start.utcoffset() is None:
            raise ConfigError(f"bad start {start!r:.200}: give a datetime with a time zone")
        self._world = world = World(seed=0, epoch=start.timestamp())
        self._store = MemoryStore(lambda: world.now)
        self._loop = UserLoop(Clock(world))  # type: ignore[abstract]
        self._links: list[VirtualBackend] = []
        self._nominal = self._longest_ttl = 0.0
        self._namespaces: dict[str, str] = {}
        world.id_mask = secrets.randbits(64)  # So that a fence can tell two clusters apart.

    @property
    def now(self) -> datetime:
        """The true time, to the millisecond."""
        return datetime.fromtimestamp(round(self._world.epoch + self._world.now, 3), UTC)

    def coordinator(self, node: str, *, ttl: Duration = 10, drain: Duration = 30) -> Coordinator:
        """Add a node. It is started already."""
        return self._add(VirtualCoordinator(self._connect(), node=node, ttl=ttl, drain=drain))

    def aio_coordinator(
        self, node: str, *, ttl: Duration = 10, drain: Duration = 30
    ) -> aio.Coordinator:
        """Add a node with the asyncio interface. The test awaits its calls through `run`."""
        return self._add(VirtualAioCoordinator(self._connect(), node=node, ttl=ttl, drain=drain))

    def advance(self, duration: Duration = 0) -> None:
        """Move the clock, and do all that comes due on the way.

        It skips the time in which nothing does, so a month is cheap.
        """
        now = self._world.now
        # Counted from where the last call was meant to end, so that the grace never adds up.
        began = self._nominal if now <= self._nominal + 2 * GRACE else now
        self._nominal = began + seconds(duration, "duration", zero=True)
        window = max(QUIET_TTLS * self._longest_ttl, 4 * LONGEST_SLEEP)
        while self._nominal - self._world.now > 2 * window:
            before = self._store.revision
            self._world.run(window)
            if self._store.revision == before:
                self._skip_idle_time(self._nominal - self._world.now - window)
        self._world.run(max(0.0, self._nominal + GRACE - self._world.now))
        self._raise_errors()

    def run(self, work: Awaitable[T]) -> T:
        """Await something in the cluster's time, and return its result."""

        async def wait() -> T:
            return await work

        return finish(self._world, asyncio.ensure_future(wait(), loop=self._loop))

    def freeze(self, node: Node) -> None:
        """Stop the node's code where it stands, as a long GC pause does. Its clocks go on."""
        for loop in self._link(node).process.loops:
            loop.stops = int(not loop.dead)

    def thaw(self, node: Node) -> None:
        """Let a frozen node go on."""
        for loop in self._link(node).process.loops:
            if loop.stops:
                loop.release()

    def partition(self, node: Node) -> None:
        """Silence the network between the node and the store. Its code goes on."""
        link = self._link(node)
        link.requests.cuts = link.replies.cuts = 1

    def heal(self, node: Node) -> None:
        """End a partition. What it held up arrives late."""
        link = self._link(node)
        for wire in (link.requests, link.replies):
            if wire.cuts:
                wire.mend()

    def crash(self, node: Node) -> None:
        """End the node for good, without a word to the store. To restart it, add a new node."""
        self._link(node).process.crash()
        if not self._world.running:
            self._world.run(0)

    def skew(self, node: Node, ahead: float) -> None:
        """Set the node's wall clock this many seconds ahead of the true time, or behind."""
        if type(ahead) not in (int, float) or not abs(ahead) < 1e9:
            raise ConfigError(f"bad skew {ahead!r:.200}: give seconds, negative for behind")
        self._link(node).process.clock.skew = ahead

    def close(self) -> None:
        """Crash every node that is left, which ends their threads."""
        for link in self._links:
            link.process.crash()
        self._loop.kill()
        self._world.run(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        self.close()
        if not raised:
            self._raise_errors()

    def _skip_idle_time(self, most: float) -> None:
        """With nothing to do but renew leases, move the wall clocks alone, up to the next alarm."""
        live = [link.process for link in self._links if not link.process.dead]
        if not (self._loop.idle and all(process.app_loop.idle for process in live)):
            return
        waits = (
            min(process.alarms.values(), default=math.inf) / 1000 - process.wall()
            for process in live
            if not process.engine_loop.stops
        )
        # An alarm needs one look at the clock before its time, in order to be punctual.
        gap = math.floor(min(most, min(waits, default=math.inf) - 2 * LONGEST_SLEEP))
        if gap > 0:
            self._world.epoch += gap
            self._nominal -= gap

    def _add(self, node: N) -> N:
        self._longest_ttl = max(self._longest_ttl, node._client.ttl)
        raiser = ClusterRaiser(node._client, self._namespaces)
        node._engine.shared = replace(node._engine.shared, raiser=raiser)
        return node

    def _connect(self) -> VirtualBackend:
        if self._loop.dead:
            raise ConfigError("this Cluster has been closed: make a new one")
        self._links.append(VirtualBackend(Process(self._world), self._store))
        return self._links[-1]

    def _link(self, node: Node) -> VirtualBackend:
        if isinstance(node, _Virtual) and node._link in self._links:
            return node._link
        raise ConfigError(
            f"{node!r:.200} is not a node of this cluster: pass what cluster.coordinator() returned"
        )

    def _raise_errors(self) -> None:
        if self._world.errors:
            raise self._world.errors.pop(0)
