"""Belief: a deadline on the local clock, and the terms that rest on it. Safe on any thread."""

from collections.abc import Callable
from dataclasses import dataclass
from logging import WARNING

from coordinator._errors import NotLeader, StaleToken
from coordinator._model import Fence, Stamp
from coordinator._runtime.events import Events
from coordinator.backend import Lease, Ticket


@dataclass(slots=True, eq=False)
class HeldLease:
    """Our belief in one lease. The store keeps the lease at least until `deadline`."""

    lease: Lease
    deadline: float
    now: Callable[[], float]
    lapsed: bool = False

    def alive(self) -> bool:
        # Whoever first sees the deadline pass records it, so that a late reply revives nothing.
        if self.now() >= self.deadline:
            self.lapsed = True
        return not self.lapsed

    def left(self) -> float:
        return 0.0 if self.lapsed else max(0.0, self.deadline - self.now())


@dataclass(slots=True, eq=False)
class TermState:
    """One term. The sync and asyncio `Term` both wrap it."""

    stamp: Stamp
    ticket: Ticket
    hold: HeldLease
    fences: tuple[Fence, ...]
    """The fences that were raised to `stamp` before the term began."""
    events: Events
    wake: Callable[[], None]
    """Tells the election, from any thread, that `ended` has been set."""
    ended: str | None = None
    """Why the term is over. Set once."""
    began: int = 0
    """By the wall clock, in ms. For the record only."""

    @property
    def active(self) -> bool:
        return self.hold.alive() and self.ended is None

    def check(self) -> None:
        if not self.active:
            raise self.over()

    def over(self) -> NotLeader:
        return NotLeader(
            f"term {self.stamp.token} of election {self.stamp.election!r} is over "
            f"({self.ended or 'lease lapsed'}): stop this work"
        )

    def end(self, reason: str) -> None:
        if self.ended is None:
            self.ended = reason if self.hold.alive() else "lease lapsed"
            self.wake()

    def refused(self, resource: str) -> StaleToken:
        """A resource has turned this term away: log it, count it, and stop believing."""
        election, token = self.stamp.election, self.stamp.token
        self.events.emit(
            WARNING, "stale write refused", election=election, token=token, resource=resource
        )
        self.end("superseded")
        return StaleToken(
            f"{resource} refused token {token} of election {election!r}: that term has been "
            "superseded, and nothing was written. Stop this work"
        )
