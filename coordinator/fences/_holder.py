"""Whose write this is: the one way in which every fence reads its `term_or_run`."""

from coordinator._engine.term import TermState
from coordinator._errors import ConfigError, NotLeader


def term_of(holder: object, fence: object) -> TermState:
    """The term behind a public term or run, provided that `fence` was raised for it.

    A run that is past its timeout raises here, unless its term is over. Then the fence asks its
    resource first, raises `term.refused(...)` if that says no, and only then calls `term.check()`.
    """
    term = getattr(holder, "_term", None)
    if holder is None:
        raise NotLeader("a fence was given no term: `election.term` is None unless this node leads")
    if not isinstance(term, TermState):
        raise ConfigError(f"a fence takes a term or a run, not {type(holder).__name__}")
    if id(fence) not in map(id, term.fences):
        name = term.stamp.election
        raise ConfigError(
            f"{fence!r} is not a fence of election {name!r}, so no successor would raise it: "
            f"pass this same object in election({name!r}, fences=[...])"
        )
    if (run := getattr(holder, "_run", None)) is not None and term.active:
        run.check_timeout()
    return term
