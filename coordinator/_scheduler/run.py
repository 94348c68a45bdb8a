"""One attempt at one slot, behind its sync and asyncio faces. Safe on any thread."""

import math
import threading
from dataclasses import dataclass, field
from datetime import datetime

from coordinator._engine.term import TermState
from coordinator._errors import NotLeader
from coordinator._steps import Steps


class RunTimedOut(NotLeader):
    """The run is past its task's timeout, and has been recorded as failed."""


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
    stopped: threading.Event = field(default_factory=threading.Event)
    """Wakes `sleep`. Whether to stop is `check`'s to say."""

    def check_timeout(self) -> None:
        """What a fence calls: whether the *term* is over is for the resource to say."""
        if self.term.hold.now() >= self.deadline:
            raise RunTimedOut(f"run {self.key} is past its timeout, and has failed: stop this work")

    def check(self) -> None:
        self.term.check()
        self.check_timeout()
