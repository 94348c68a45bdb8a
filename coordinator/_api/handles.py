"""What user code holds while it works: terms, runs and state. The part that never blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from coordinator._election.candidate import Candidate
from coordinator._election.state import StateCore
from coordinator._election.term import TermState
from coordinator._errors import ConfigError
from coordinator._model import Duration, Stamp, seconds
from coordinator._runtime.threads import Closed
from coordinator._steps.passes import drops_writes
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._tasks.run_state import RunState

_calls: ContextVar[list[Candidate]] = ContextVar("calls")


@contextmanager
def calling(candidate: Candidate) -> Iterator[None]:
    # Emptied afterwards, for the sake of asyncio tasks that the call has left behind.
    call = [candidate]
    _calls.set(call)
    try:
        yield
    finally:
        call.clear()


def inside() -> Candidate | None:
    """Whose task or callback this is. A drain waits for it, so it must not wait for the drain."""
    return next(iter(_calls.get([])), None)


class BaseState:
    def __init__(self, core: StateCore) -> None:
        self._core = core
        self._runtime = core.client.runtime

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Closed:
            if term := self._core.term:
                raise term.over() from None
            raise

    @staticmethod
    def _tries(retries: int) -> range:
        if type(retries) is not int or retries < 0:
            raise ConfigError(f"bad retries {retries!r}: use a whole number, 0 or more")
        return range(retries + 1)


class BaseTerm:
    def __init__(self, client: Client, term: TermState, run: RunState | None = None) -> None:
        self._client, self._term, self._run = client, term, run

    @property
    def token(self) -> int:
        """Higher than that of every earlier term of the election. It fits a signed BIGINT."""
        return self._term.stamp.token

    @property
    def stamp(self) -> Stamp:
        """What the election's fences were raised to. A fence of your own compares with this."""
        return self._term.stamp

    @property
    def active(self) -> bool:
        """Whether this node still leads in this term. It reads the clock, and does no I/O."""
        return self._term.active

    def check(self) -> None:
        """Raise `NotLeader` if the term is over."""
        self._term.check()

    def _state_core(self) -> StateCore:
        folder = keys.term_state(self._term.stamp.election)
        if self._run is None:
            return StateCore(self._client, folder, self._term)
        return StateCore(self._client, folder, self._term, self._run.check_timeout, self._run.steps)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, BaseTerm) and other._term is self._term

    def __hash__(self) -> int:
        return hash(self._term)

    def __repr__(self) -> str:
        state = "active" if self.active else "over"
        return f"<Term {self.token} of {self.stamp.election}, {state}>"


class BaseRun:
    def __init__(self, client: Client, run: RunState) -> None:
        self._client, self._term, self._run = client, run.term, run

    @property
    def token(self) -> int:
        """The token of the term that claimed the slot."""
        return self._term.stamp.token

    @property
    def scheduled_at(self) -> datetime:
        """The slot, in UTC."""
        return self._run.scheduled_at

    @property
    def key(self) -> str:
        """The same on every attempt and node: give it to outside services as an idempotency key.

        It is `namespace/election/task/2027-01-01T05:00:00.000Z`. A triggered run adds its id.
        """
        return self._run.key

    @property
    def attempt(self) -> int:
        """From 1."""
        return self._run.attempt

    @property
    def replaying(self) -> bool:
        """Whether the run has failed for good, and is only being called to find its undos.

        Fenced writes are then dropped. Skip any effect that is neither fenced nor inside a step.
        Inside an undo it is false.
        """
        return self._run.steps.replaying and drops_writes(self._run.steps)

    def check(self) -> None:
        """Raise `NotLeader` if the run must stop: at its term's end, its timeout or a cancel."""
        self._run.check()

    def _wake_time(self, duration: Duration) -> float:
        return self._client.runtime.now() + seconds(duration, "sleep", zero=True)

    def _nap(self, wake_time: float) -> float:
        """How long to sleep before looking again, since nobody may be awake to tell us."""
        self.check()
        now = self._client.runtime.now()
        if now >= wake_time:
            return 0.0
        return max(min(wake_time, self._term.hold.deadline, self._run.deadline) - now, 1e-6)

    def __repr__(self) -> str:
        return f"<Run {self.key}, attempt {self.attempt}>"
