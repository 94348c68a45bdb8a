"""Steps that happen once, and their undoing, for tasks and for queue handlers alike."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class Steps:
    """The steps that one pass through a task or handler has reached."""

    replaying: bool = False
    """A replay only recovers the `undo` closures: it performs no new step."""


def keeps_steps(fence: object) -> bool:
    """Whether `once` can have been used on this fence."""
    return False


async def unwind(
    run: Any,
    fences: Sequence[Any],
    call: Callable[..., Awaitable[Any]],
    replay: Callable[[], Awaitable[Steps]],
) -> list[str]:
    """Undo a run that has failed for good, and return what could not be undone.

    `run` is the failed pass's `RunState`, with no steps after a crash. `call` runs blocking or
    async code off the engine's loop. `replay` runs the task again with `Steps(replaying=True)`,
    swallows what it raises, and returns those steps. Raises if the database is away or the term
    is over: the scheduler, or its successor, then calls again.
    """
    raise NotImplementedError
