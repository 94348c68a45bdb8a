"""Terms, runs and state for coroutines."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

from coordinator._api.handles import BaseRun, BaseState, BaseTerm
from coordinator._model import Duration

T = TypeVar("T")


class StateView(BaseState):
    """JSON values by key. Each call raises `Unavailable` after one TTL without the store."""

    async def get(self, key: str) -> Any:
        """The value, or None if there is none."""
        return (await self._runtime.arun(self._core.read(self._core.path(key)))).body.get("value")


class State(StateView):
    async def put(self, key: str, value: Any) -> None:
        core = self._core
        with self._writing():
            await self._runtime.arun(core.put(core.path(key), core.freeze(key, value)))

    async def delete(self, key: str) -> None:
        with self._writing():
            await self._runtime.arun(self._core.delete(self._core.path(key)))

    @overload
    async def update(
        self, key: str, fn: Callable[[Any], Awaitable[T]], *, retries: int = 1
    ) -> T: ...

    @overload
    async def update(self, key: str, fn: Callable[[Any], T], *, retries: int = 1) -> T: ...

    async def update(self, key: str, fn: Callable[[Any], Any], *, retries: int = 1) -> Any:
        """Store and return `fn(value)`, at most once. Raises `Conflict` if others keep winning."""
        core, run = self._core, self._runtime.arun
        if core.drops_writes:
            return await self.get(key)
        with self._writing():
            for _ in self._tries(retries):
                doc = await run(core.read(core.path(key)))
                value = fn(doc.body.get("value"))
                value = core.freeze(key, await value if inspect.isawaitable(value) else value)
                if await run(core.swap(doc, value)):
                    return value
        raise core.conflict(key, retries)


class Term(BaseTerm):
    """One node's spell as leader."""

    @property
    def state(self) -> State:
        """The election's state. The store refuses a write once this term's ticket is gone."""
        return State(self._state_core())


class Run(BaseRun):
    """One attempt at one slot of a task. A run that must stop is cancelled."""

    @property
    def term(self) -> Term:
        return Term(self._client, self._term, self._run)

    async def sleep(self, seconds: Duration) -> None:
        """Sleep, but raise `NotLeader` as soon as the run must stop."""
        wake_time = self._wake_time(seconds)
        try:
            await asyncio.sleep(0)
            while nap := self._nap(wake_time):
                await asyncio.sleep(nap)
        except asyncio.CancelledError:
            if self._run.stopped.is_set() and (task := asyncio.current_task()):
                task.uncancel()
                self.check()
            raise
