"""Who is to be woken by news of what: the part of watching that is the same in every store."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

K = TypeVar("K")


class Wakes(Generic[K]):
    """Wakes go through the loop, as each may start or stop watches. A stopped one is not called."""

    def __init__(self, unwatched: Callable[[K], object] = lambda key: None) -> None:
        self.watched: dict[K, dict[object, Callable[[], None]]] = {}
        self._unwatched = unwatched

    def add(self, key: K, wake: Callable[[], None], *, in_place: bool) -> Callable[[], None]:
        """Returns what stops the watch. One that is `in_place` already gets its first wake."""
        handle, wakes = object(), self.watched.setdefault(key, {})
        wakes[handle] = wake
        if in_place:
            asyncio.get_running_loop().call_soon(self._call, key, handle)

        def stop() -> None:
            if wakes.pop(handle, None) and not wakes and self.watched.pop(key, None) is not None:
                self._unwatched(key)

        return stop

    def wake(self, keys: Iterable[K]) -> None:
        for key in keys:
            for handle in self.watched.get(key, ()):
                asyncio.get_running_loop().call_soon(self._call, key, handle)

    def _call(self, key: K, handle: object) -> None:
        if wake := self.watched.get(key, {}).get(handle):
            wake()
