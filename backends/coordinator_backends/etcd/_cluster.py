"""Which member we talk to.

Everything goes over one connection. When it fails or falls silent, the members race to answer a
linearizable read, and the first to do so has shown both that it lives and that it has a quorum.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator.backend import LeaseLost
from coordinator_backends.etcd._connection import Connection, Login, MemberTrouble
from coordinator_backends.etcd._link import Link
from coordinator_backends.etcd._messages import KEEP_ALIVE, RANGE, Method

T = TypeVar("T")

RACE_LIMIT = 5.0
"""Seconds after which a race that nobody has won is given up."""
_IN_FLIGHT = 16
"""Renewals are exempt, so that there is never much ahead of one."""


class Cluster:
    def __init__(
        self, members: Sequence[Callable[[], Link]], login: Login | None, prefix: str
    ) -> None:
        self.patience = 1.0
        """Seconds of silence after which the other members are asked."""
        self._members = members
        self._login = login
        self._prefix = prefix
        self._current: Connection | None = None
        self._race: asyncio.Task[Connection] | None = None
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

    async def renew(self, lease: int) -> None:
        """Keep asking, wherever there is a quorum, while earlier attempts are still out.

        A follower hands a renewal to the Raft leader, and if that one is frozen the attempt hangs
        long after a new leader could have answered.
        """
        attempts: dict[asyncio.Task[Any], Connection] = {}
        try:
            while True:
                connection = await self.connection()
                attempts[self.spawn(self._keep_alive(connection, lease))] = connection
                done, _ = await asyncio.wait(
                    attempts, timeout=self.patience, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    self.doubt(connection)
                for task in done:
                    used = attempts.pop(task)
                    try:
                        if await self._outcome(task):
                            return
                    except MemberTrouble:
                        self.doubt(used)
                        await asyncio.sleep(self._pause)
        finally:
            for task in attempts:
                task.cancel()

    async def connection(self) -> Connection:
        """The connection to use. While it is in doubt, nothing new is risked on it."""
        if self.closed:
            raise Unavailable("the connection to etcd has been closed")
        if self._current is None or self._current.link.closed:
            self.doubt(self._current)
        if self._race:
            return await self._outcome(self._race)
        assert self._current
        return self._current

    def doubt(self, connection: Connection | None) -> None:
        if connection is self._current and not self._race and not self.closed:
            self._race = self.spawn(self._choose())

    def connections(self) -> list[Connection]:
        """A new connection for each endpoint. None opens before its first call."""
        return [Connection(link(), self._login, self._prefix) for link in self._members]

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

    async def _keep_alive(self, connection: Connection, lease: int) -> bool:
        """False if a change of Raft leader has left the answer worthless.

        Renewals bypass Raft, so a deposed leader acknowledges them too. A linearizable read
        afterwards, in the same Raft term, shows that the one who answered still led.
        """
        reply = await connection.call(KEEP_ALIVE, {"id": lease})
        if (await self.probe(connection)).raft_term != reply.header.raft_term:
            return False
        # The keep-alive of an unknown lease succeeds, with no TTL.
        if reply.ttl <= 0:
            raise LeaseLost(f"etcd at {connection.link.name} no longer knows lease {lease:x}")
        return True

    async def _choose(self) -> Connection:
        old, winner = self._current, None
        # The old member is in the race twice, as it may be only the connection that is dead.
        runners = [old] if old and not old.link.closed else []
        runners += self.connections()
        try:
            winner = await self._first_to_answer(runners)
            return winner
        finally:
            self._current, self._race = winner, None
            for runner in runners:
                if runner is not winner and runner is not old:
                    runner.close()
            if old and old is not winner:
                self._retire(old, 2 * self.patience if winner else 0)

    def _retire(self, connection: Connection, grace: float) -> None:
        """A member that was merely slow gets time to finish the writes that it was sent."""
        connection.retired.set()
        self.spawn(asyncio.sleep(grace)).add_done_callback(lambda _: connection.close())

    async def _first_to_answer(self, runners: list[Connection]) -> Connection:
        errors: dict[str, CoordinatorError] = {}
        others_may_start = asyncio.Event()

        async def run(connection: Connection) -> Connection | None:
            if connection is not runners[0]:
                await others_may_start.wait()
            while True:
                try:
                    await self.probe(connection)
                    return connection
                except (Unavailable, ConfigError) as error:
                    errors[connection.link.name] = error
                    others_may_start.set()
                    if connection.link.closed or isinstance(error, ConfigError):
                        return None
                await asyncio.sleep(self._pause)  # It is there, and may soon have a Raft leader.

        head_start = asyncio.get_running_loop().call_later(2 * self._pause, others_may_start.set)
        tasks = [self.spawn(run(connection)) for connection in runners]
        pending = set(tasks)
        try:
            async with asyncio.timeout(RACE_LIMIT):
                while pending:
                    _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                    for task in tasks:
                        if task.done() and (winner := task.result()):
                            return winner
        except TimeoutError:
            pass
        finally:
            head_start.cancel()
            for task in tasks:
                task.cancel()
        for error in errors.values():
            if isinstance(error, ConfigError):
                raise error
        names = dict.fromkeys(connection.link.name for connection in runners)
        raise Unavailable("; ".join(str(errors.get(n, f"etcd at {n}: no answer")) for n in names))
