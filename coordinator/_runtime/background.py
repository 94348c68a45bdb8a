"""The engine's own asyncio tasks, and small tools for waiting."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from logging import ERROR
from typing import Any, TypeVar

from coordinator._model import describe
from coordinator._runtime.events import Events

T = TypeVar("T")

MAX_STEPPING = 400
COMPLAIN_EVERY = 60.0


class Background:
    """Owns tasks, so that none is collected, fails unheard or outlives the engine."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self.cancelled = False

    def spawn(
        self, work: Coroutine[Any, Any, T], context: Context | None = None
    ) -> asyncio.Task[T]:
        # An empty context, lest whichever caller woke the engine lend its variables to user code.
        task = asyncio.get_running_loop().create_task(work, context=context or Context())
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
        if not task.cancelled() and (error := task.exception()) is not None:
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


class Stepper:
    """Takes one step at a time for a passive object. A wake during a step asks for one more."""

    __slots__ = ("_after", "_pacer", "_step", "_woken", "busy")

    def __init__(
        self,
        pacer: Pacer,
        step: Callable[[], Coroutine[Any, Any, None]],
        after: Callable[[], None] | None = None,
    ) -> None:
        self._pacer, self._step, self._after = pacer, step, after
        self.busy = self._woken = False

    def wake(self) -> None:
        self._woken = True
        if not self.busy:
            self.busy = True
            self._pacer.step(self._take)

    async def _take(self) -> None:
        self._woken = False
        await self._step()
        self.busy = False
        if self._woken:
            self.wake()
        if self._after:
            self._after()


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


class Throttle:
    """For a complaint that is worth making at once, and then once a minute."""

    def __init__(self) -> None:
        self._next = float("-inf")

    def allows(self) -> bool:
        now = asyncio.get_running_loop().time()
        if now < self._next:
            return False
        self._next = now + COMPLAIN_EVERY
        return True
