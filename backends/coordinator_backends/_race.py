"""The one way to ask several endpoints at once. Each caller decides when its next try starts."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Generic, Self, TypeVar

from coordinator import ConfigError, Unavailable

K = TypeVar("K")
T = TypeVar("T")


class Race(Generic[K, T]):
    """Tries that run side by side, each under a key. Leaving the block ends those that remain."""

    def __init__(self) -> None:
        self.running: dict[K, asyncio.Task[T]] = {}
        self.answers: dict[K, T] = {}
        self.failures: dict[K, ConfigError | Unavailable] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self.running.values():
            task.cancel()
        await asyncio.gather(*self.running.values(), return_exceptions=True)

    def start(self, key: K, work: Coroutine[Any, Any, T]) -> None:
        self.running[key] = asyncio.create_task(work)

    async def wait(self, seconds: float | None = None) -> list[K]:
        """The keys of the next tries to end, or none if `seconds` pass. Other errors are raised."""
        await asyncio.wait(self.running.values(), timeout=seconds, return_when="FIRST_COMPLETED")
        ended = [key for key, task in self.running.items() if task.done()]
        for key in ended:
            try:
                self.answers[key] = self.running.pop(key).result()
            except (ConfigError, Unavailable) as error:
                self.failures[key] = error
        return ended

    def refusal(self) -> ConfigError | None:
        return next((e for e in self.failures.values() if isinstance(e, ConfigError)), None)

    def error(self) -> ConfigError | Unavailable:
        """Why nobody answered. What a person must mend goes before what may pass."""
        reasons = sorted({str(error) for error in self.failures.values()})
        return self.refusal() or Unavailable("; ".join(reasons))
