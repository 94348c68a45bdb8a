"""Steps that happen once, and their undoing, for tasks and for queue handlers alike.

Two things are joined here. A *ledger*, in the database of the effects, knows which steps have
committed. One pass through the code knows how to undo them. Only the ledger survives a crash.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._model import printable

Undo: TypeAlias = Callable[[], object]
"""Reverses one step and marks it undone, in one fenced transaction, unless it is so marked."""


class StepRefused(CoordinatorError):
    """The run takes no more steps: it is being undone, or its records have been pruned."""


class Ledger(Protocol):
    """One run's records in one fence, which returns this from `_ledger(run)`.

    Each method is one fenced transaction, and may be a coroutine function.
    """

    def abort(self) -> Sequence[str] | Awaitable[Sequence[str]]:
        """Refuse every later step, and name those that await their undo, the last first."""

    def note(self, step: str, problem: str) -> object:
        """Record why a step was not undone."""


@dataclass(slots=True, eq=False)
class Steps:
    """The steps that one pass through a task or handler has reached."""

    replaying: bool = False
    """A replay only recovers the `undo` closures: it performs no new step."""
    undos: dict[tuple[int, str], Undo] = field(default_factory=dict)
    """By the fence's `id` and the step's name, in the order reached."""
    sought: frozenset[tuple[int, str]] = frozenset()
    """The keys in `undos` that a replay is to recover."""
    outage: Unavailable | None = None
    """Set if the pass met one. A replay that it cut short proves nothing about the code."""
    _taken: dict[str, object] = field(default_factory=dict)

    @contextmanager
    def taking(self, fence: object, step: str, undo: Undo | None) -> Iterator[None]:
        """Surround a step's transaction. A step that raises may be tried again by its name."""
        mine = object()
        if self._taken.setdefault(step, mine) is not mine:
            raise ConfigError(
                f"step {step!r} is used twice in one run, and the second would be taken for a "
                "replay of the first: give each step its own name, such as 'charge-' + an id"
            )
        # Registered first, because a step that raises may still have committed.
        if undo is not None:
            self.undos[id(fence), step] = undo
        try:
            # What comes next may be what hung or killed the process, and would do so again.
            if self.replaying and self.sought and self.sought <= self.undos.keys():
                raise StepRefused(f"the run has failed for good, and its replay ends at {step!r}")
            yield
        except BaseException as error:
            del self._taken[step]
            # A replay runs no step's code, so any other error is the database's.
            if self.replaying and not isinstance(error, StepRefused | ConfigError):
                self.outage = Unavailable(f"step {step!r} could not be replayed: {error}")
            raise


def keeps_steps(fence: object) -> bool:
    """Whether `once` can have been used on this fence."""
    return hasattr(fence, "_ledger")


async def unwind(
    run: Any,
    fences: Sequence[Any],
    call: Callable[..., Awaitable[Any]],
    replay: Callable[[Steps], Awaitable[None]],
) -> list[str]:
    """Undo a run that has failed for good, and return what could not be undone.

    An undo that fails is noted, and does not keep the earlier steps from being undone.

    `run` is the failed pass's `RunState`, with no steps after a crash. `call` runs blocking or
    async code off the engine's loop. `replay` runs the task again with the steps that it is given,
    and swallows what it raises. Raises if the database is away or the term is over: the
    scheduler, or its successor, then calls again.
    """
    ledgers: dict[int, Ledger] = {id(f): f._ledger(run) for f in fences if keeps_steps(f)}
    try:
        pending = {fence: list(await call(ledger.abort)) for fence, ledger in ledgers.items()}
    except StepRefused as error:
        return [str(error)]
    wanted = {(fence, step) for fence, steps in pending.items() for step in steps}
    undos: dict[tuple[int, str], Undo] = dict(run.steps.undos)
    if missing := wanted - undos.keys():
        replayed = Steps(replaying=True, sought=frozenset(missing))
        await replay(replayed)
        undos = replayed.undos | undos
        if replayed.outage and not wanted <= undos.keys():
            raise replayed.outage

    # A ledger knows the order of its own steps. Only the code knows the order between ledgers.
    turns = [fence for fence, _ in wanted - undos.keys()]
    turns += [fence for fence, step in reversed(undos) if (fence, step) in wanted]
    problems: list[str] = []
    for fence in turns:
        step = pending[fence].pop(0)
        if reason := await _undo(undos.get((fence, step)), call):
            await call(ledgers[fence].note, step, reason)
            problems.append(f"step {step!r} was not undone: {reason}")
    return problems


async def _undo(undo: Undo | None, call: Callable[..., Awaitable[Any]]) -> str | None:
    if undo is None:
        return "the code no longer reaches it, or gives it no undo"
    try:
        await call(undo)
    except Unavailable:
        raise
    except Exception as error:
        # If the cause is that the term is over, noting this is refused too, and that raises.
        return printable(f"its undo raised {type(error).__name__}: {error}")
    return None
