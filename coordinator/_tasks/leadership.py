"""What the runners of one election share: the term, its control record, and its drain."""

import asyncio
from collections.abc import Iterable

from coordinator._election.candidate import Candidate
from coordinator._election.term import TermState
from coordinator._steps.driver import FenceWithSteps
from coordinator._store import keys
from coordinator._store.records import Doc
from coordinator._tasks.calls import Call
from coordinator._tasks.output import OutputWriter


class Leadership:
    def __init__(self, candidate: Candidate, outputs: OutputWriter) -> None:
        self.election, self.outputs = candidate.name, outputs
        self.step_stores = sum(isinstance(fence, FenceWithSteps) for fence in candidate.fences)
        self.term: TermState | None = None
        """The term whose ticket may still guard a write. It may have ended locally."""
        self.known_control: Doc | None = None
        self.draining = False
        self.awaited: set[Call] = set()
        """The calls that were open when the drain began, and still are."""
        self._records, self._wake_candidate = candidate.shared.client.records, candidate.wake
        self._reading = asyncio.Lock()

    def may_claim(self, working: Iterable[Call]) -> bool:
        """In a drain, a task goes on for as long as the drain waits for other tasks."""
        return not self.draining or (bool(self.awaited) and self.awaited.isdisjoint(working))

    def release(self, term: TermState) -> None:
        if self.term is term:
            self.term = None

    async def control(self, term: TermState) -> Doc:
        """The control record, made if it is missing, so that it can be a guard."""
        if self.known_control:
            return self.known_control
        async with self._reading:
            control = self.known_control or await self._records.edit(
                keys.control(self.election), lambda body: body, term.ticket
            )
            # The candidate may have read a newer one meanwhile.
            self.known_control = self.known_control or control
            return self.known_control

    def doubt(self, control: Doc) -> None:
        """A write that it guarded was refused, so read it again."""
        if self.known_control is control:
            self.known_control = None
            self._wake_candidate()
