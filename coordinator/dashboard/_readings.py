"""Reads that all viewers share, so that open tabs do not multiply the load on the store."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

from coordinator import Unavailable

T = TypeVar("T")

MAX_KEPT = 32
FRESH = 1.0
"""Seconds for which a read is shared. A slow one is shared for as long as it took."""


@dataclass(frozen=True, slots=True)
class Reading(Generic[T]):
    value: T | None = None
    """The last that could be read."""
    at: datetime | None = None
    problem: str | None = None
    """Why nothing newer could be."""
    fresh_until: float = 0.0


class Readings:
    def __init__(self) -> None:
        self._last: dict[Hashable, Reading[Any]] = {}
        self._going: dict[Hashable, asyncio.Task[Reading[Any]]] = {}
        self._changed_at = 0.0

    def changed(self) -> None:
        """An operator has acted, and must not be shown what was read before that."""
        self._changed_at = time.monotonic()
        self._going.clear()
        self._last = {key: Reading(r.value, r.at, r.problem) for key, r in self._last.items()}

    async def get(self, key: Hashable, read: Callable[[], Awaitable[T]]) -> Reading[T]:
        last = self._last.get(key, Reading())
        if time.monotonic() < last.fresh_until:
            return last
        if key not in self._going:
            self._going[key] = asyncio.create_task(self._read(key, read, last))
        return await asyncio.shield(self._going[key])

    async def _read(
        self, key: Hashable, read: Callable[[], Awaitable[T]], last: Reading[T]
    ) -> Reading[T]:
        began = time.monotonic()
        try:
            value, now = await read(), time.monotonic()
            reading = Reading(value, datetime.now(UTC), None, now + max(FRESH, now - began))
        except Unavailable as error:
            reading = Reading(last.value, last.at, str(error), time.monotonic() + FRESH)
        finally:
            if self._going.get(key) is asyncio.current_task():
                del self._going[key]
        if began > self._changed_at:
            self._last.pop(key, None)
            self._last[key] = reading
            if len(self._last) > MAX_KEPT:
                del self._last[next(iter(self._last))]
        return reading
