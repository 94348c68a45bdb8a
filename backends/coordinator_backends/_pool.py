"""Connections to a store that answers one request at a time on each."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from coordinator._errors import Unavailable
from coordinator.backend import Endpoint

T = TypeVar("T")

_SIZE = 3
_NEXT_ENDPOINT = 0.25
_CONNECT = 30.0


class Link(Protocol):
    async def close(self) -> None:
        """Promptly, whatever state the server is in."""


L = TypeVar("L", bound=Link)


class Pool(Generic[L]):
    """A connection is used again only after a complete answer."""

    def __init__(
        self,
        name: str,
        endpoints: Sequence[Endpoint],
        connect: Callable[[Endpoint], Coroutine[Any, Any, L]],
    ) -> None:
        self._name = f"{name} at {', '.join(map(str, endpoints))}"
        self._endpoints = list(endpoints)
        self._connect = connect
        self._idle: list[L] = []
        self._busy: dict[asyncio.Task[Any], float] = {}
        self._turns = asyncio.Semaphore(_SIZE)

    async def call(self, work: Callable[[L], Awaitable[T]]) -> T:
        async with self._turns:
            return await self._watched(self._use(work))

    async def dedicated(self, work: Callable[[L], Awaitable[T]]) -> T:
        """Run long work, such as listening, on a connection of its own."""
        return await self._watched(self._use(work, shared=False))

    async def renew(self, work: Callable[[L], Awaitable[T]], ttl: float) -> T:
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

    async def open(self) -> L:
        """A new connection, which the caller must close. The endpoint that gave it goes first."""
        opened: list[L] = []

        async def attempt(endpoint: Endpoint) -> tuple[Endpoint, L]:
            opened.append(link := await self._connect(endpoint))
            return endpoint, link

        try:
            async with asyncio.timeout(_CONNECT):
                tries = [partial(attempt, endpoint) for endpoint in self._endpoints]
                endpoint, link = await _first(tries, _NEXT_ENDPOINT)
            opened.remove(link)
            self._endpoints.sort(key=lambda other: other != endpoint)
            return link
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

    async def _use(self, work: Callable[[L], Awaitable[T]], *, shared: bool = True) -> T:
        link = self._idle.pop() if shared and self._idle else await self.open()
        try:
            result = await work(link)
        except BaseException:
            await link.close()
            # Whatever broke or silenced this one has probably reached the others.
            await self._drop_idle()
            raise
        if shared and len(self._idle) <= _SIZE:
            self._idle.append(link)
        else:
            await link.close()
        return result

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()


async def _first(tries: Iterable[Callable[[], Coroutine[Any, Any, T]]], patience: float) -> T:
    """The first answer. Each try starts when one is `Unavailable`, or after `patience` seconds."""
    waiting = list(tries)
    started: list[asyncio.Task[T]] = []
    running: set[asyncio.Task[T]] = set()
    failures: dict[str, None] = {}
    try:
        while waiting or running:
            if waiting:
                started.append(asyncio.create_task(waiting.pop(0)()))
                running.add(started[-1])
            done, running = await asyncio.wait(
                running, timeout=patience if waiting else None, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                try:
                    return task.result()
                except Unavailable as error:
                    if str(error) in failures and not running:
                        raise
                    failures[str(error)] = None
        raise Unavailable("; ".join(failures))
    finally:
        for task in started:
            task.cancel()
        await asyncio.gather(*started, return_exceptions=True)
