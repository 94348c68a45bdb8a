"""Which member we talk to.

Everything goes over one connection. When it fails or falls silent, the members race to answer a
linearizable read, and the first to do so has shown both that it lives and that it has a quorum.
"""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from coordinator import ConfigError, Unavailable
from coordinator.backend import Lease, LeaseLost
from coordinator_backends._race import Race
from coordinator_backends.etcd._connection import Connection, Login, MemberTrouble
from coordinator_backends.etcd._messages import KEEP_ALIVE, RANGE, Method
from coordinator_backends.etcd._transport import Transport

T = TypeVar("T")

RACE_LIMIT = 5.0
"""Seconds after which a race that nobody has won is given up."""
_IN_FLIGHT = 16
"""Renewals are exempt, so that there is never much ahead of one."""


class Members:
    def __init__(
        self, transports: Sequence[Callable[[], Transport]], login: Login | None, prefix: str
    ) -> None:
        self.patience = 1.0
        """Seconds of silence after which the other members are asked."""
        self._transports = transports
        self._login = login
        self._prefix = prefix
        self._current: Connection | None = None
        self._choosing: asyncio.Task[Connection] | None = None
        self._room = asyncio.Semaphore(_IN_FLIGHT)
        self._tasks: set[asyncio.Task[Any]] = set()
        self.closed = False

    async def call(self, method: Method, **fields: Any) -> Any:
        """Send a request once. Silence moves later calls elsewhere, and then fails this one."""
        async with self._room:
            connection = await self.connection()
            task = self.spawn(connection.call(method, fields))
            # The timer outlives a caller who gives up, or impatient callers would never move on.
            timer = task.get_loop().call_later(self.patience, self.doubt, connection)
            try:
                return await self._outcome(task)
            except MemberTrouble:
                self.doubt(connection)
                raise
            finally:
                if not task.cancel():
                    timer.cancel()

    async def renew(self, lease: Lease) -> None:
        """Keep asking, wherever there is a quorum, while earlier attempts are still out.

        A follower hands a renewal to the Raft leader, and if that one is frozen the attempt hangs
        long after a new leader could have answered.
        """
        async with Race[tuple[int, Connection], bool]() as race:
            for number in itertools.count():
                connection = await self.connection()
                race.start((number, connection), self._keep_alive(connection, lease))
                if not await race.wait(self.patience):
                    self.doubt(connection)
                if any(race.answers.values()):
                    return
                while race.failures:
                    (_, used), error = race.failures.popitem()
                    if not isinstance(error, MemberTrouble):
                        raise error
                    self.doubt(used)
                    await asyncio.sleep(self._pause)

    async def connection(self) -> Connection:
        """The connection to use. While it is in doubt, nothing new is risked on it."""
        if self.closed:
            raise Unavailable("the connection to etcd has been closed")
        if self._current is None or self._current.transport.closed:
            self.doubt(self._current)
        if self._choosing:
            return await self._outcome(self._choosing)
        assert self._current
        return self._current

    def doubt(self, connection: Connection | None) -> None:
        if connection is self._current and not self._choosing and not self.closed:
            self._choosing = self.spawn(self._choose())

    def connections(self) -> list[Connection]:
        """A new connection for each endpoint. None opens before its first call."""
        return [Connection(make(), self._login, self._prefix) for make in self._transports]

    async def probe(self, connection: Connection) -> Any:
        """A linearizable read, of a key that never exists. Returns the reply's header."""
        return (await connection.call(RANGE, {"key": self._prefix.encode()})).header

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that `close` ends, and whose error may go unread."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def close(self) -> None:
        self.closed = True
        if self._current:
            self._current.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.sleep(0)  # An aborted transport closes its socket on the next turn.

    @property
    def _pause(self) -> float:
        return min(self.patience / 8, 0.25)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()

    async def _outcome(self, task: asyncio.Task[T]) -> T:
        """Await a task without tying its cancellation to the caller's, in either direction."""
        if not task.done():
            await asyncio.wait([task])
        if task.cancelled():
            raise Unavailable("the connection to etcd has been closed")
        return task.result()

    async def _keep_alive(self, connection: Connection, lease: Lease) -> bool:
        """False if a change of Raft leader has left the answer worthless.

        Renewals bypass Raft, so a deposed leader acknowledges them too. A linearizable read
        afterwards, in the same Raft term, shows that the one who answered still led.
        """
        reply = await connection.call(KEEP_ALIVE, {"id": int(lease.id, 16)})
        if (await self.probe(connection)).raft_term != reply.header.raft_term:
            return False
        # The keep-alive of an unknown lease succeeds, with no TTL.
        if reply.ttl <= 0:
            raise LeaseLost(f"etcd at {connection.name} no longer knows lease {lease.id}")
        # A gRPC proxy whose own keep-alive went unanswered replies with the time that is left.
        if reply.ttl < lease.ttl:
            raise Unavailable(
                f"etcd at {connection.name} did not renew lease {lease.id}. Its gRPC proxy "
                "cannot pass on a login for that: list the members themselves in the URL"
            )
        return True

    async def _choose(self) -> Connection:
        old, winner = self._current, None
        # The old member is in the race twice, as it may be only the connection that is dead.
        connections = [old] if old and not old.transport.closed else []
        connections += self.connections()
        try:
            winner = await self._first_to_answer(connections)
            return winner
        finally:
            self._current, self._choosing = winner, None
            for connection in connections:
                if connection is not winner and connection is not old:
                    connection.close()
            if old and old is not winner:
                self._retire(old, 2 * self.patience if winner else 0)

    def _retire(self, connection: Connection, grace: float) -> None:
        """A member that was merely slow gets time to finish the writes that it was sent."""
        connection.retired.set()
        self.spawn(asyncio.sleep(grace)).add_done_callback(lambda _: connection.close())

    async def _first_to_answer(self, connections: list[Connection]) -> Connection:
        """The first has a head start. A member that has no Raft leader yet is asked again."""

        async def ask(connection: Connection, delay: float = 0) -> None:
            await asyncio.sleep(delay)
            await self.probe(connection)

        race, (first, *waiting) = Race[Connection, None](), connections
        with suppress(TimeoutError):
            async with asyncio.timeout(RACE_LIMIT), race:
                race.start(first, ask(first))
                while race.running:
                    ended = await race.wait(2 * self._pause if waiting else None)
                    if race.answers:
                        return min(race.answers, key=connections.index)
                    while waiting:
                        race.start(other := waiting.pop(0), ask(other))
                    for failed in ended:
                        refused = isinstance(race.failures[failed], ConfigError)
                        if not (refused or failed.transport.closed):
                            race.start(failed, ask(failed, self._pause))
        heard = {connection.name for connection in race.failures}
        for silent in (each for each in connections if each.name not in heard):
            race.failures[silent] = Unavailable(f"etcd at {silent.name}: no answer")
        raise race.error()
