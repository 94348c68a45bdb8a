"""One pass through a task or handler: the steps that it reaches, and the path that it must take."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._steps.failures import Failure, decode, encode

RETENTION_MS = 30 * 86_400_000
"""How long the records of a run's steps are kept after its due time."""

Undo: TypeAlias = Callable[[], object]
"""Reverses one step and marks it undone, in one fenced transaction, unless it is so marked."""
StepId: TypeAlias = tuple[int, str]
"""A step's store, which is the `id` of the fence or queue with its record, and its name."""

_doing: ContextVar["Steps | Literal['undo'] | None"] = ContextVar("doing", default=None)
"""The replay, or the undo, that called this code or started its asyncio task."""


class StepRefused(CoordinatorError):
    """The run takes no more steps: it has failed for good, or its records have been pruned."""


class _FailedBefore(Exception):
    """Leaves a step's transaction, which must not take the earlier error for one of its own."""


@dataclass(slots=True, eq=False)
class Steps:
    stores: set[int] | None = field(default_factory=set)
    """Those that this pass, or an earlier one, has used. None if an earlier pass was another
    leader's, and may have used any."""
    sought: frozenset[StepId] = frozenset()
    """The steps whose `undo` this pass is to recover. With any, it is an undo replay."""
    follows_retried: bool = False
    """Whether to raise again even the failures that were retried since."""
    skipped_retried: bool = False
    """Whether there are such failures, which this pass has not followed."""
    undos: dict[StepId, Undo] = field(default_factory=dict)
    """In the order reached."""
    outage: Unavailable | None = None
    """Why this pass could not read the records. Its path then proves nothing about the code."""
    closed: bool = False
    """The pass is over, though a thread of it may not be."""
    recalled: set[int] = field(default_factory=set)
    """The stores whose recorded failures have been read."""
    recorded: dict[str, Failure] = field(default_factory=dict)
    raised_again: list[Exception] = field(default_factory=list)
    _earlier: dict[str, Failure] = field(default_factory=dict)
    """The failures of earlier passes, each to be raised `times` times."""
    _repeated: Counter[str] = field(default_factory=Counter)
    _latest: dict[str, Failure] = field(default_factory=dict)
    _times: Counter[str] = field(default_factory=Counter)
    _taken: dict[str, object] = field(default_factory=dict)

    @property
    def replaying(self) -> bool:
        return bool(self.sought)

    @property
    def began(self) -> bool:
        """Whether this pass has asked for any step."""
        return bool(self._taken or self._times)

    def close(self) -> bool:
        """Take no more steps, and say whether it is certain that the run has none to undo."""
        self.closed = True
        return self.stores == set()

    @contextmanager
    def taking(self, store_id: int, step: str, undo: Undo | None) -> Iterator[None]:
        """Surround a step's transaction. A step that raises may be tried again by its name."""
        mine = object()
        if self._taken.setdefault(step, mine) is not mine:
            raise ConfigError(
                f"step {step!r} is used twice in one run, and the second would be taken for a "
                "replay of the first: give each step its own name, such as 'charge-' + an id"
            )
        # Both are noted first: a step that raises may have committed, and `close` may be racing us.
        if self.stores is not None:
            self.stores.add(store_id)
        if undo is not None:
            self.undos[store_id, step] = undo
        try:
            if self.outage:
                raise self.outage
            # What comes next may be what hung or killed the process, and would do so again.
            if self.replaying and self.sought <= self.undos.keys():
                raise StepRefused(f"the run has failed for good, and its replay ends at {step!r}")
            yield
        except BaseException as error:
            del self._taken[step]
            self._times[step] += 1
            if isinstance(error, _FailedBefore):
                self._repeated[step] += 1
                if step in self._latest:  # An outage on the way here is not what chose the path.
                    self._latest[step] = self._earlier[step]
                self.raised_again.append(again := decode(self._earlier[step].error))
                raise again from None
            if not self.replaying:
                self._latest[step] = Failure(step, self._times[step], encode(error))
            elif not isinstance(error, StepRefused | ConfigError) and not self.outage:
                # A replay runs no step's code, so any other error is the database's.
                self.outage = Unavailable(f"step {step!r} could not be replayed: {error}")
            raise

    def recall(self, store_id: int, failures: Iterable[Failure]) -> None:
        for failure in failures:
            if self.follows_retried or not failure.retried:
                self._record(failure)
                self._earlier[failure.step] = self.recorded[failure.step]
            else:
                self.skipped_retried = True
        self.recalled.add(store_id)

    def follow(self, step: str) -> None:
        """Inside `taking`: fail where an earlier pass did, even if the step has committed since."""
        if step in self._earlier and self._repeated[step] < self._earlier[step].times:
            raise _FailedBefore

    def unrecorded(self) -> list[Failure]:
        """The failures that the next step's transaction must record, since they led to it."""
        return [
            each for each in list(self._latest.values()) if each != self.recorded.get(each.step)
        ]

    def committed(self, failures: Iterable[Failure]) -> None:
        for failure in failures:
            self._record(failure)

    def _record(self, failure: Failure) -> None:
        if failure.times >= self.recorded.get(failure.step, failure).times:
            self.recorded[failure.step] = failure


@contextmanager
def doing(what: Steps | Literal["undo"]) -> Iterator[None]:
    token = _doing.set(what)
    try:
        yield
    finally:
        _doing.reset(token)


def drops_writes(steps: Steps | None) -> bool:
    """Whether a fenced write is an undo replay's, which commits nothing but undos.

    The context shows a write through a bare term, and `steps` one from a thread that has no
    context. An undo may use the run of the replay that found it, and its writes count. So do
    those of a worker that inherited a replay's context, once that replay has returned.
    """
    what = _doing.get()
    if what == "undo":
        return False
    return (what is not None and not what.closed) or (steps is not None and steps.replaying)
