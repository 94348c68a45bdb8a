"""An election's tasks, as the work of each term. The rules are in `_tasks/ledger.py`."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from logging import INFO
from typing import Any

from coordinator._election.candidate import Candidate
from coordinator._election.control import timed_pauses, with_ended_pauses
from coordinator._election.term import TermState
from coordinator._errors import CoordinatorError
from coordinator._runtime.alarm import Alarm
from coordinator._runtime.background import Pacer, Signal
from coordinator._store import keys
from coordinator._store.records import Doc
from coordinator._tasks import housekeeping
from coordinator._tasks.health import TaskHealth, health
from coordinator._tasks.leadership import Leadership
from coordinator._tasks.output import OutputWriter
from coordinator._tasks.runner import Runner
from coordinator._tasks.task import Task
from coordinator.backend import Record

REJOIN_DELAY = 0.1
LAST_CLAIM = 2.0
"""Seconds before the end of a drain."""
MAX_NAMED = 10
FIRST_CLEANING_MS, CLEANING_INTERVAL_MS = 600_000, 86_400_000


class Scheduler:
    def __init__(self, candidate: Candidate, pacer: Pacer, outputs: OutputWriter) -> None:
        self._client, self._drain_limit = candidate.shared.client, candidate.shared.drain
        self._leadership, self._pacer = Leadership(candidate, outputs), pacer
        self._candidate = candidate
        self._runners: dict[str, Runner] = {}
        self._heeded: Record | None = None
        """The control record that every runner was last woken for."""
        self._progress = Signal()
        self._crontab: housekeeping.CrontabInfo | None = None
        self._unpublished = self._publishing = False
        self._cleaning = Alarm(self._client.runtime, partial(self._while_leading, self._clean))
        self._pause_end = Alarm(
            self._client.runtime, partial(self._while_leading, self._end_pauses)
        )
        candidate.hooks.control_read, candidate.hooks.joined = self._control_read, self._joined

    def add(self, task: Task) -> None:
        """Add a task, or redefine one. A run in flight goes on as it began."""
        runner = self._runners.setdefault(
            task.policy.name,
            Runner(
                task, self._client, self._leadership, self._pacer, self._published, self._stepped
            ),
        )
        runner.task, runner.removed = task, False
        if self._leadership.term:
            runner.begin(self._leadership.term)
        self._publish()

    def remove(self, name: str) -> None:
        """Claim no more. A run in flight finishes, and is recorded."""
        self._runners[name].removed = True
        self._stepped(self._runners[name])
        self._publish()

    def describe_crontab(self, crontab: housekeeping.CrontabInfo) -> None:
        self._crontab = crontab
        self._publish()

    def health(self) -> list[TaskHealth]:
        """Of each task, while this node leads. Any thread."""
        term, now = self._leadership.term, self._client.wall_ms()
        runners = self._runners.copy().values() if term and term.active else ()
        return [
            health(r.task.policy, *seen, now) for r in runners if (seen := r.seen) and not r.removed
        ]

    def begin(self, term: TermState) -> None:
        leadership = self._leadership
        leadership.term, leadership.draining, leadership.known_control = term, False, None
        for runner in self._runners.values():
            runner.begin(term)
        self._cleaning.set(self._client.wall_ms() + FIRST_CLEANING_MS)

    async def drain(self, term: TermState) -> None:
        """Other tasks go on until the open runs have ended, so one long run starves none."""
        self._leadership.draining, awaited = True, self._leadership.awaited
        runners = list(self._runners.values())
        # A run that began just before the deadline would only be interrupted.
        last_claim = max(self._drain_limit - LAST_CLAIM, self._drain_limit / 2)
        timer = asyncio.get_running_loop().call_later(last_claim, awaited.clear)
        try:
            await self._until_each(runners, lambda runner: runner.recorded)
            awaited.update(call for runner in runners for call in runner.working)
            if awaited:
                runs = ", ".join(sorted(call.run.key for call in awaited)[:MAX_NAMED])
                emit = partial(
                    self._client.events.emit, INFO, "drain waits", election=self._candidate.name
                )
                emit(runs=runs, count=len(awaited), limit=self._drain_limit)
                for runner in runners:
                    runner.wake()
            await self._progress.until(lambda: not awaited)
            await self._until_each(list(self._runners.values()), lambda runner: runner.idle)
        finally:
            timer.cancel()
            awaited.clear()

    async def _until_each(self, runners: list[Runner], done: Callable[[Runner], bool]) -> None:
        for runner in runners:
            await self._progress.until(partial(done, runner))

    async def end(self, term: TermState) -> None:
        runners = list(self._runners.values())
        self._cleaning.set(None)
        self._pause_end.set(None)
        if not term.hold.alive():
            self._leadership.term = None
        try:
            for runner in runners:
                runner.interrupt()
            for runner in runners:
                while self._leadership.term and not runner.recorded:
                    await self._progress.next()
        finally:
            self._leadership.release(term)

    def _stepped(self, runner: Runner) -> None:
        if runner.gone and self._runners.get(runner.task.policy.name) is runner:
            del self._runners[runner.task.policy.name]
        self._progress.notify()

    def _control_read(self, doc: Doc) -> None:
        self._pause_end.set(
            min((ends + 1 for ends in timed_pauses(doc.body).values()), default=None)
        )
        if doc.record and doc.record != self._heeded:
            self._leadership.known_control, self._heeded = doc, doc.record
            for runner in self._runners.values():
                runner.wake()

    def _defined(self) -> dict[str, Task]:
        return {name: runner.task for name, runner in self._runners.items() if not runner.removed}

    async def _published(self) -> None:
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
                    with suppress(CoordinatorError):
                        await housekeeping.publish(
                            self._client, ticket, self._defined(), self._crontab
                        )

        def done(_: object) -> None:
            self._publishing = False
            self._progress.notify()
            if self._unpublished and self._candidate.standing:
                self._publish()

        self._unpublished = True
        if self._candidate.ticket and not self._publishing:
            self._publishing = True
            self._client.background.spawn(publish()).add_done_callback(done)

    def _while_leading(self, work: Callable[[TermState], Coroutine[Any, Any, None]]) -> None:
        async def do(term: TermState) -> None:
            with suppress(CoordinatorError):
                await work(term)

        if (term := self._leadership.term) and term.active:
            self._client.background.spawn(do(term))

    async def _clean(self, term: TermState) -> None:
        self._cleaning.set(self._client.wall_ms() + CLEANING_INTERVAL_MS)
        private = {name for name, task in self._defined().items() if task.keep_output == "never"}
        await housekeeping.forget_old_tasks(self._client, term.ticket, self._runners, private)

    async def _end_pauses(self, term: TermState) -> None:
        """As `resume` would. That wakes the runners, and tells a successor of any release."""
        end = partial(with_ended_pauses, now=self._client.wall_ms())
        await self._client.records.edit(keys.control(term.stamp.election), end, term.ticket)
