"""Terms, runs and state for code that may block."""

from collections.abc import Callable
from typing import Any

from coordinator._faces.handles import BaseRun, BaseState, BaseTerm
from coordinator._model import Duration


class StateView(BaseState):
    """JSON values by key. Each call raises `Unavailable` after one TTL without the store."""

    def get(self, key: str) -> Any:
        """The value, or None if there is none."""
        return self._runtime.run(self._core.get(self._core.path(key)))


class State(StateView):
    def put(self, key: str, value: Any) -> None:
        core = self._core
        with self._writing():
            self._runtime.run(core.put(core.path(key), core.freeze(key, value)))

    def delete(self, key: str) -> None:
        with self._writing():
            self._runtime.run(self._core.delete(self._core.path(key)))

    def update(self, key: str, fn: Callable[[Any], Any], *, retries: int = 1) -> Any:
        """Store and return `fn(value)`, at most once. Raises `Conflict` if others keep winning."""
        core, run = self._core, self._runtime.run
        with self._writing():
            for _ in self._tries(retries):
                doc = run(core.read_for_update(core.path(key)))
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
        return Term(self._engine, self._term, self._run)

    def sleep(self, seconds: Duration) -> None:
        """Sleep, but raise `NotLeader` as soon as the run must stop."""
        wake_time = self._wake_time(seconds)
        while nap := self._nap(wake_time):
            self._engine.runtime.wait(self._run.stopped, nap)
