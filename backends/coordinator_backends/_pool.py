"""Connections to a store that answers one request at a time on each."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from coordinator import Unavailable
from coordinator.backend import Endpoint
from coordinator_backends._race import Race

T = TypeVar("T")

_SIZE = 3
_NEXT_ENDPOINT = 0.25
_CONNECT = 30.0


class ClosedWhileIdle(Unavailable):
    """The server ended a connection while it was idle. None of the work was sent."""


class Closable(Protocol):
    async def close(self) -> None:
        """Promptly, whatever state the server is in."""


C = TypeVar("C", bound=Closable)


class Pool(Generic[C]):
    """A connection is used again only after a complete answer."""

    def __init__(
        self,
        name: str,
        endpoints: Sequence[Endpoint],
        connect: Callable[[Endpoint], Coroutine[Any, Any, C]],
        *,
        race: bool = True,
    ) -> None:
        """Without `race`, `connect` is called once for a connection, and finds its own way."""
        self._name = f"{name} at {', '.join(map(str, endpoints))}"
        self._endpoints = list(endpoints if race else endpoints[:1])
        self._connect = connect
        self._idle: list[C] = []
        self._busy: dict[asyncio.Task[Any], float] = {}
        self._turns = asyncio.Semaphore(_SIZE)

    async def call(self, work: Callable[[C], Awaitable[T]]) -> T:
        async with self._turns:
            with suppress(ClosedWhileIdle):  # The other idle ones are then dropped too.
                return await self._watched(self._use(work))
            return await self._watched(self._use(work))

    async def dedicated(self, work: Callable[[C], Awaitable[T]]) -> T:
        """Run long work, such as listening, on a connection of its own."""
        return await self._watched(self._use(work, shared=False))

    async def renew(self, work: Callable[[C], Awaitable[T]], ttl: float) -> T:
        """Run repeatable work out of turn, and again on a new connection after each silence.

        Earlier tries stay in the race, because a slow network is not a dead one.
        """
        loop = asyncio.get_running_loop()

        async def afresh() -> T:
            began = loop.time()
            await self._drop_idle()
            result = await self._use(work)
            # A new connection has beaten an old one, so the other old ones are probably dead too.
            self._interrupt(older_than=began)
            return result

        tries: list[Callable[[], Coroutine[Any, Any, T]]] = [partial(self._use, work)]
        tries += [afresh] * 7
        return await self._watched(_first(tries, ttl / 8), spared=True)

    async def open(self) -> C:
        """A new connection, which the caller must close. The endpoint that gave it goes first."""
        opened: list[C] = []

        async def attempt(endpoint: Endpoint) -> tuple[Endpoint, C]:
            opened.append(conn := await self._connect(endpoint))
            return endpoint, conn

        try:
            async with asyncio.timeout(_CONNECT):
                tries = [partial(attempt, endpoint) for endpoint in self._endpoints]
                endpoint, conn = await _first(tries, _NEXT_ENDPOINT)
            opened.remove(conn)
            self._endpoints.sort(key=lambda other: other != endpoint)
            return conn
        except TimeoutError:
            raise Unavailable(f"{self._name} did not answer in {_CONNECT:g} s") from None
        finally:
            for spare in opened:
                await spare.close()

    async def close(self) -> None:
        busy = list(self._busy)
        for task in busy:
            task.cancel()
        await asyncio.gather(*busy, return_exceptions=True)
        await self._drop_idle()

    async def _watched(self, work: Coroutine[Any, Any, T], *, spared: bool = False) -> T:
        """Run work in a task, which we can interrupt without seeming to cancel the caller."""
        task = asyncio.create_task(work)
        self._busy[task] = float("inf") if spared else asyncio.get_running_loop().time()
        task.add_done_callback(self._busy.pop)
        try:
            return await task
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            raise Unavailable(f"gave up a silent connection to {self._name}") from None

    def _interrupt(self, *, older_than: float) -> None:
        for task, began in self._busy.items():
            if began < older_than:
                task.cancel()

    async def _use(self, work: Callable[[C], Awaitable[T]], *, shared: bool = True) -> T:
        conn = self._idle.pop() if shared and self._idle else await self.open()
        try:
            result = await work(conn)
        except BaseException:
            await conn.close()
            # Whatever broke or silenced this one has probably reached the others.
            await self._drop_idle()
            raise
        if shared and len(self._idle) <= _SIZE:
            self._idle.append(conn)
        else:
            await conn.close()
        return result

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()


async def _first(tries: Iterable[Callable[[], Coroutine[Any, Any, T]]], patience: float) -> T:
    """The first answer. Each try starts when one is `Unavailable`, or after `patience` seconds."""
    waiting = list(tries)
    async with Race[int, T]() as race:
        while (waiting or race.running) and not race.refusal():
            if waiting:
                race.start(len(waiting), waiting.pop(0)())
            await race.wait(patience if waiting else None)
            for answer in race.answers.values():
                return answer
            if not race.running and len(set(map(str, race.failures.values()))) < len(race.failures):
                break  # The same failure twice: a third try would meet it too.
    raise race.error()
