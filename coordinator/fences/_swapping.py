"""The `Fence` protocol, for a resource that can compare and set its stamp."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from coordinator._model import Stamp


class SwappingFence(ABC):
    def raise_to(self, stamp: Stamp, timeout: float) -> Stamp:
        return self._swap(stamp, timeout, lambda old: stamp if stamp.may_replace(old) else old)

    def adopt(self, stamp: Stamp, timeout: float) -> Stamp:
        return self._swap(
            stamp, timeout, lambda old: replace(stamp, token=max(stamp.token, old.token))
        )

    @abstractmethod
    def _swap(self, stamp: Stamp, timeout: float, choose: Callable[[Stamp], Stamp]) -> Stamp:
        """Atomically store `choose(stored)`, or `stamp` if nothing is stored, and return it."""
