"""Whose write this is: the one way in which every fence reads its `term_or_run`."""

from coordinator._api.handles import BaseRun, BaseTerm
from coordinator._election.term import TermState
from coordinator._errors import ConfigError, NotLeader
from coordinator._steps.passes import drops_writes
from coordinator._tasks.run_state import RunState
from coordinator.fences.protocol import Holder


def term_of(holder: Holder | None, fence: object) -> TermState:
    """The term behind a public term or run, provided that `fence` was raised for it.

    A run that is past its timeout raises here, unless its term is over. Then the fence asks its
    resource first, raises `term.refused(...)` if that says no, and only then calls `term.check()`.
    """
    if holder is None:
        raise NotLeader("a fence was given no term: `election.term` is None unless this node leads")
    if not isinstance(holder, BaseTerm | BaseRun):
        raise ConfigError(f"a fence takes a term or a run, not {type(holder).__name__}")
    return checked(holder._term, holder._run, fence)


def checked(term: TermState, run: RunState | None, fence: object) -> TermState:
    if id(fence) not in map(id, term.fences):
        name = term.stamp.election
        raise ConfigError(
            f"{fence!r} is not a fence of election {name!r}, so no successor would raise it: "
            f"pass this same object in election({name!r}, fences=[...])"
        )
    if run is not None and term.active:
        run.check_timeout()
    return term


def is_replay(holder: Holder | None) -> bool:
    """Whether this write is an undo replay's, which the fence must drop without raising."""
    return drops_writes(holder._run.steps if holder and holder._run else None)
