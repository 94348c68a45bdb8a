"""Terms, runs and state for code that may block."""

from collections.abc import Callable
from typing import Any, TypeVar

from coordinator._api.handles import BaseRun, BaseState, BaseTerm
from coordinator._model import Duration

T = TypeVar("T")


class StateView(BaseState):
    """JSON values by key. Each call raises `Unavailable` after one TTL without the store."""

    def get(self, key: str) -> Any:
        """The value, or None if there is none."""
        return self._runtime.run(self._core.read(self._core.path(key))).body.get("value")


class State(StateView):
    """JSON values of up to 256 KiB, by keys of any text up to 256 bytes.

    Each call raises `Unavailable` after one TTL without the store.
    """

    def put(self, key: str, value: Any) -> None:
        """Store the value, whatever was there."""
        core = self._core
        with self._writing():
            self._runtime.run(core.put(core.path(key), core.freeze(key, value)))

    def delete(self, key: str) -> None:
        """Remove the key, if it is there."""
        with self._writing():
            self._runtime.run(self._core.delete(self._core.path(key)))

    def update(self, key: str, fn: Callable[[Any], T], *, retries: int = 1) -> T:
        """Store and return `fn(value)`, if nobody else wrote meanwhile.

        Otherwise it calls `fn` again on the fresh value, `retries` times, and then raises
        `Conflict`. It commits at most once: after a lost reply it finds out whether the write
        landed. It raises `Unavailable` if it cannot tell, which is when the store stays away, the
        key was deleted, or 16 other coordinators wrote it in between.
        """
        core, run = self._core, self._runtime.run
        if core.drops_writes:
            value: T = self.get(key)
            return value
        with self._writing():
            for _ in self._tries(retries):
                doc = run(core.read(core.path(key)))
                value = core.freeze(key, fn(doc.body.get("value")))
                if run(core.swap(doc, value)):
                    return value
        raise core.conflict(key, retries)


class Term(BaseTerm):
    """One node's spell as leader."""

    @property
    def state(self) -> State:
        """The election's state. The store refuses a write once this term's ticket is gone."""
        return State(self._state_core())


class Run(BaseRun):
    """One attempt at one slot of a task."""

    @property
    def term(self) -> Term:
        """The term that claimed the slot."""
        return Term(self._client, self._term, self._run)

    def sleep(self, seconds: Duration) -> None:
        """Sleep, but raise `NotLeader` as soon as the run must stop."""
        wake_time = self._wake_time(seconds)
        while nap := self._nap(wake_time):
            self._client.runtime.wait(self._run.stopped, nap)
