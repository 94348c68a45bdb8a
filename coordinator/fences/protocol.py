"""What a fence is: a resource that holds one term's `Stamp`, and refuses the writes of any other.

An election sees only `Fence`: its winner calls `raise_to` before the term begins. How a fence is
written to is its own affair, but each write names a `Holder`, and the resource compares that
holder's stamp with its own in the same atomic step as the write.
"""

from typing import Protocol

from coordinator._election.term import TermState
from coordinator._model import Fence, Stamp
from coordinator._tasks.run_state import RunState

__all__ = ["Fence", "Stamp"]


class Holder(Protocol):
    """Whoever holds a token: a `Term` or a `Run`, of the sync interface or of asyncio's."""

    @property
    def _term(self) -> TermState: ...

    @property
    def _run(self) -> RunState | None: ...
