"""An election's tasks, as a duty of whoever leads it. The rules are in `_decisions/ledger.py`."""

import asyncio
from contextlib import suppress

from coordinator._engine import keys
from coordinator._engine.background import Signal
from coordinator._engine.election import Candidate
from coordinator._engine.records import Doc
from coordinator._engine.term import TermState
from coordinator._errors import CoordinatorError
from coordinator._scheduler import housekeeping
from coordinator._scheduler.runner import Runner
from coordinator._scheduler.task import Task
from coordinator._steps import keeps_steps
from coordinator.backend import Record

REJOIN_DELAY = 0.1
FIRST_CLEANING, CLEANING_INTERVAL = 600.0, 86_400.0


class Scheduler:
    def __init__(self, candidate: Candidate) -> None:
        self.engine, self.name = candidate.engine, candidate.name
        self.undoes = any(keeps_steps(fence) for fence in candidate.fences)
        self.term: TermState | None = None
        """The term whose ticket may still guard a write. It may have ended locally."""
        self.draining = False
        self._candidate = candidate
        self._runners: dict[str, Runner] = {}
        self._control: Doc | None = None
        self._heeded: Record | None = None
        """The control record that every runner was last poked about."""
        self._reading = asyncio.Lock()
        self._progress = Signal()
        self._unpublished = self._publishing = False
        self._cleaning: asyncio.TimerHandle | None = None
        candidate.on_control, candidate.on_join = self._control_read, self._joined

    def add(self, task: Task) -> None:
        """Add a task, or redefine one. A run in flight goes on as it began."""
        runner = self._runners.setdefault(task.policy.name, Runner(self, task))
        runner.task, runner.removed = task, False
        if self.term:
            runner.begin(self.term)
        self._publish()

    def remove(self, name: str) -> None:
        """Claim no more. A run in flight finishes, and is recorded."""
        self._runners[name].removed = True
        self.stepped(self._runners[name])
        self._publish()

    def begin(self, term: TermState) -> None:
        self.term, self.draining, self._control = term, False, None
        for runner in self._runners.values():
            runner.begin(term)
        self._clean_after(FIRST_CLEANING, term)

    async def drain(self, term: TermState) -> None:
        self.draining = True
        for runner in list(self._runners.values()):
            while not runner.idle:
                await self._progress.next()

    async def end(self, term: TermState) -> None:
        runners = list(self._runners.values())
        if self._cleaning:
            self._cleaning.cancel()
        if not term.hold.alive():
            self.term = None
        try:
            for runner in runners:
                runner.interrupt()
            for runner in runners:
                while self.term and not runner.recorded:
                    await self._progress.next()
        finally:
            if self.term is term:
                self.term = None

    def lose(self, term: TermState) -> None:
        """The store has refused the term's ticket."""
        term.end("ticket removed")
        if self.term is term:
            self.term = None

    def stepped(self, runner: Runner) -> None:
        if runner.gone and self._runners.get(runner.task.policy.name) is runner:
            del self._runners[runner.task.policy.name]
        self._progress.notify()

    async def control(self, term: TermState) -> Doc:
        """The control record, made if it is missing, so that it can be a guard."""
        if self._control:
            return self._control
        async with self._reading:
            control = self._control or await self.engine.records.edit(
                keys.control(self.name), lambda body: body, term.ticket
            )
            # The candidate may have read a newer one meanwhile.
            self._control = self._control or control
            return self._control

    def doubt(self, control: Doc) -> None:
        if self._control is control:
            self._control = None
            self._candidate.poke()

    def _control_read(self) -> None:
        doc = self._candidate.control
        if doc and doc.record and doc.record != self._heeded:
            self._control, self._heeded = doc, doc.record
            for runner in self._runners.values():
                runner.poke()

    def _defined(self) -> dict[str, Task]:
        return {name: runner.task for name, runner in self._runners.items() if not runner.removed}

    async def published(self) -> None:
        await self._progress.until(lambda: not self._publishing)

    def _joined(self) -> None:
        # A rejoin rarely has news, so it keeps out of the way of the change of leader.
        self._publish(REJOIN_DELAY if self._candidate.has_stood else 0.0)

    def _publish(self, delay: float = 0.0) -> None:
        async def publish() -> None:
            await asyncio.sleep(delay)
            while self._unpublished:
                self._unpublished = False
                if ticket := self._candidate.ticket:
                    tasks = {name: str(task) for name, task in self._defined().items()}
                    with suppress(CoordinatorError):
                        await housekeeping.publish(self.engine, ticket, tasks)

        def done(_: object) -> None:
            self._publishing = False
            self._progress.notify()
            if self._unpublished and not self.engine.stopping:
                self._publish()

        self._unpublished = True
        if self._candidate.ticket and not self._publishing:
            self._publishing = True
            self.engine.background.spawn(publish()).add_done_callback(done)

    def _clean_after(self, delay: float, term: TermState) -> None:
        async def clean() -> None:
            with suppress(CoordinatorError):
                await housekeeping.forget_old_tasks(self.engine, term.ticket, self._runners)
            if term.active:
                self._clean_after(CLEANING_INTERVAL, term)

        loop = asyncio.get_running_loop()
        self._cleaning = loop.call_later(delay, lambda: self.engine.background.spawn(clean()))
