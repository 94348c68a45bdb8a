"""The engine's own asyncio tasks, and small tools for waiting."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context
from logging import ERROR
from typing import Any, TypeVar

from coordinator._engine.events import Events, describe

T = TypeVar("T")

MAX_STEPPING = 400


class Background:
    """Owns tasks, so that none is collected, fails unheard or outlives the engine."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self.cancelled = False

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # An empty context, lest whichever caller woke the engine lend its variables to user code.
        task = asyncio.get_running_loop().create_task(work, context=Context())
        self._tasks[task] = None
        task.add_done_callback(self._forget)
        if self.cancelled:
            task.cancel()
        return task

    def cancel(self) -> None:
        self.cancelled = True
        for task in self._tasks:
            task.cancel()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            self._events.emit(ERROR, "internal error", error=describe(error), exc_info=error)


class Pacer:
    """Runs steps of a few store calls in turn: thousands at once would only cost memory."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._due: deque[Callable[[], Coroutine[Any, Any, None]]] = deque()
        self._stepping = 0

    @property
    def backlog(self) -> int:
        return len(self._due)

    def step(self, step: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._due.append(step)
        if self._stepping < MAX_STEPPING:
            self._stepping += 1
            self._background.spawn(self._take_steps())

    async def _take_steps(self) -> None:
        try:
            while self._due:
                await self._due.popleft()()
        finally:
            self._stepping -= 1


class Signal:
    """Lets coroutines wait for a condition on state that one loop owns."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def next(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            await waiter
        finally:
            self._waiters.remove(waiter)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next()


def backoff(longest: float, delay: float = 0.02) -> Iterator[float]:
    while True:
        yield min(delay, longest)
        delay = min(delay * 2, longest)
