"""Work that lasts for a term: tasks, callbacks, a command."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, Protocol, TypeAlias

from coordinator._election.term import TermState
from coordinator._runtime.background import Background

Wait: TypeAlias = Coroutine[Any, Any, None] | None
"""None if there is nothing to wait for. The successor then leads sooner."""


class TermWork(Protocol):
    """Each method is called on the engine's loop."""

    def begin(self, term: TermState) -> None: ...

    def drain(self, term: TermState) -> Wait:
        """Finish what is under way. Cancelled at the drain limit, or if the term ends."""

    def end(self, term: TermState) -> Wait:
        """The term is over. The ticket stays until this returns, or for one TTL."""


class AllWork:
    """All the work of one candidate."""

    def __init__(self, background: Background) -> None:
        self.parts: tuple[TermWork, ...] = ()
        self._background = background
        self._waits: Sequence[asyncio.Task[None]] = ()

    async def wait(self, waits: list[Wait], limit: float) -> None:
        self._waits = [self._background.spawn(wait) for wait in waits if wait]
        if self._waits:
            await asyncio.wait(self._waits, timeout=limit)
            self.stop_waiting()

    def stop_waiting(self) -> None:
        for wait in self._waits:
            wait.cancel()
        self._waits = ()
