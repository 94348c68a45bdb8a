"""One attempt at one slot. The sync and asyncio `Run` both wrap it, and any thread may use it."""

import math
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime

from coordinator._election.term import TermState
from coordinator._errors import NotLeader
from coordinator._steps.passes import Steps
from coordinator._tasks.tail import Tail


class RunTimedOut(NotLeader):
    """The run is past its timeout or was cancelled, and has been recorded as failed."""


@dataclass(slots=True, eq=False)
class RunState:
    term: TermState
    task: str
    key: str
    scheduled_at: datetime
    attempt: int
    steps: Steps
    deadline: float = math.inf
    """When the task's timeout passes, on the clock of `term.hold`."""
    cancelled: bool = False
    """An operator has moved the deadline to now."""
    stopped: threading.Event = field(default_factory=threading.Event)
    """Wakes `sleep`. Whether to stop is `check`'s to say."""
    on_stop: set[Callable[[], object]] = field(default_factory=set)
    """Our own functions, which the engine calls after it sets `stopped`. They must not block."""
    output: Tail = field(default_factory=Tail)

    def check_timeout(self) -> None:
        """What a fence calls: whether the *term* is over is for the resource to say."""
        if self.term.hold.now() >= self.deadline:
            why = "was cancelled" if self.cancelled else "is past its timeout"
            raise RunTimedOut(f"run {self.key} {why}, and has failed: stop this work")

    def check(self) -> None:
        self.term.check()
        self.check_timeout()


current_run: ContextVar[RunState | None] = ContextVar("coordinator_run", default=None)
"""The run whose task, or undo, called this code. An implicit fence fences that run's writes.

Asyncio tasks and `asyncio.to_thread` inherit it. A thread that the task starts does not.
"""
