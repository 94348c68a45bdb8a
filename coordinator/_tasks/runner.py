"""One task on the leader: write what `ledger.advance` decides, and start what it has opened.

Like a candidate, a runner is passive, and takes one step at a time. So it is the only writer of
its ledger here, and no task ever waits for another.
"""

import asyncio
from collections.abc import Awaitable, Callable
from logging import ERROR, INFO, WARNING
from typing import Any

from coordinator._election.control import Control
from coordinator._election.term import TermState
from coordinator._errors import CoordinatorError
from coordinator._model import describe, to_datetime
from coordinator._runtime.alarm import LONGEST_SLEEP, Alarm
from coordinator._runtime.background import Pacer, Stepper
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._store.records import Doc, OutcomeUnknown, TicketGone
from coordinator._tasks.calls import Call, run_key
from coordinator._tasks.leadership import Leadership
from coordinator._tasks.ledger import (
    Entry,
    Leading,
    Ledger,
    Result,
    advance,
    can_undo,
    is_cancelled,
    run_id,
    wake_at,
)
from coordinator._tasks.output import keeps_output
from coordinator._tasks.pages import turn_page
from coordinator._tasks.run_state import RunState
from coordinator._tasks.task import Task

FAR_AHEAD_MS = 60_000


class Runner:
    def __init__(
        self,
        task: Task,
        client: Client,
        leadership: Leadership,
        pacer: Pacer,
        published: Callable[[], Awaitable[None]],
        stepped: Callable[["Runner"], None],
    ) -> None:
        self.task = task
        self.removed = False
        self._client, self._leadership, self._published = client, leadership, published
        self._term: TermState | None = None
        self._doc: Doc | None = None
        self.seen: tuple[Ledger, Control] | None = None
        """The records as this term last knew them. Metrics read it, on their own thread."""
        self._calls: list[Call] = []
        """Every call that has yet to return, of this term or an earlier one."""
        self.working: list[Call] = []
        """This term's calls that have no result yet."""
        self._results: list[Result] = []
        """Not yet in the ledger."""
        self._failed: dict[tuple[int, str | None], RunState] = {}
        """The latest pass of each run that has another attempt, or its undoing, ahead of it."""
        self._storing: set[asyncio.Task[object]] = set()
        """The output of failed runs, on its way to the store."""
        self._warned: set[object] = set()
        self._began = self._free_since = 0
        self._stepper = Stepper(pacer, self._try_step, lambda: stepped(self))
        self.wake = self._stepper.wake
        self._alarm = Alarm(client.runtime, self.wake)

    @property
    def recorded(self) -> bool:
        return not (self._results or self._stepper.busy)

    @property
    def idle(self) -> bool:
        return self.recorded and not self.working

    @property
    def gone(self) -> bool:
        return self.removed and self.idle and not self._calls

    def begin(self, term: TermState) -> None:
        if term is not self._term:
            self._term, self._doc, self.seen = term, None, None
            self._warned.clear()
        self._began = self._free_since = self._client.wall_ms()
        self.wake()

    def interrupt(self) -> None:
        self._wake_at(None)
        for call in self.working[:]:
            call.interrupt()
        self.working.clear()
        self._failed.clear()
        if self._storing:
            self.wake()

    async def _try_step(self) -> None:
        term = self._term
        try:
            if term and term is self._leadership.term:
                await self._step(term)
        except OutcomeUnknown:
            self._doc = None
            self.wake()
        except TicketGone:
            assert term
            term.end("ticket removed")
            self._leadership.release(term)
        except Exception as error:
            bug = None if isinstance(error, CoordinatorError) else error
            self._emit(ERROR, "cannot schedule", error=describe(error), exc_info=bug)
            self._doc = None
            self._wake_at(self._client.wall_ms() + int(self._client.ttl * 1000))

    async def _step(self, term: TermState) -> None:
        leadership, records, name = self._leadership, self._client.records, self.task.policy.name
        election = term.stamp.election
        control = await leadership.control(term)
        doc = self._doc or await records.get(keys.ledger(election, name))
        stored: Ledger | None = doc.body or None
        self.seen = (stored, control.body) if stored else None
        if stored is None:
            # Or `status` would take a new task for one that nobody defines any more.
            await self._published()
        ahead = stored and stored["cursor"] > self._client.wall_ms() + FAR_AHEAD_MS
        if stored and ahead and self._is_news(stored["cursor"]):
            advice = "a leader's clock is or was wrong: `coordinator status` names the way back"
            self._emit(WARNING, "task waits", until=to_datetime(stored["cursor"]), advice=advice)
        turned = stored and await turn_page(records, election, name, stored, term.ticket)
        leader, results = self._leading(term, control), self._results[:]
        ledger = advance(turned, self.task.policy, leader, results)
        if self._storing and term.active and not self._has_work_to_start(ledger):
            # Whoever sees a failure should find its output. But no run waits for that.
            return self._wake_at(wake_at(ledger, self.task.policy, leader))
        if ledger is not stored:
            # The control record is a guard too, so nothing is claimed once `pause` has returned.
            assert control.record
            written = await records.swap(doc, ledger, [term.ticket, control.record])
            if written is None or written.body != ledger:
                self._doc = None
                self.wake()
                await records.confirm(term.ticket)
                return leadership.doubt(control)
            doc = written
            self._announce(turned, ledger)
        del self._results[: len(results)]
        if term is not self._term:
            return
        self._doc, self.seen = doc, (ledger, control.body)
        self._start_calls(term, ledger)
        for call in self.working[:]:
            if is_cancelled(control.body, name, call.work["entry"]):
                call.cancel()
        if leader.claiming and term.active:
            # One write makes one claim, and there may be another to make.
            again = advance(ledger, self.task.policy, self._leading(term, control, leader.now), ())
            if again is not ledger:
                self.wake()
            self._wake_at(wake_at(ledger, self.task.policy, leader))
        if ahead:  # An operator may move the cursor back.
            self._doc, self._free_since = None, min(self._free_since, leader.now)
            self._wake_at(leader.now + int(LONGEST_SLEEP * 1000))

    def _has_work_to_start(self, ledger: Ledger) -> bool:
        begun = [call.work for call in self.working]
        return any(work["state"] != "waiting" and work not in begun for work in ledger["open"])

    def _is_news(self, trouble: object) -> bool:
        known = trouble in self._warned
        self._warned.add(trouble)
        return not known

    def _leading(self, term: TermState, control: Doc, now: int | None = None) -> Leading:
        return Leading(
            node=self._client.node,
            token=term.stamp.token,
            now=now or self._client.wall_ms(),
            control=control.body,
            began=self._began,
            free_since=self._free_since,
            busy=len(self._calls),
            claiming=term.active and self._leadership.may_claim(self.working) and not self.removed,
            step_stores=self._leadership.step_stores,
        )

    def _start_calls(self, term: TermState, ledger: Ledger) -> None:
        begun = [call.work for call in self.working] + [result.work for result in self._results]
        for work in ledger["open"]:
            if work["state"] == "waiting" or work in begun:
                continue
            if work["state"] == "undoing" and not can_undo(work, self._leadership.step_stores):
                if self._is_news(run_id(work["entry"])):
                    error = "its steps may be in a fence that this node lacks: put that fence back"
                    self._emit(ERROR, "cannot undo yet", run=self._key(work["entry"]), error=error)
            elif term.active:
                failed = self._failed.pop(run_id(work["entry"]), None)
                call = Call(self._client, self.task, term, work, self._report, failed)
                self._calls.append(call)
                self.working.append(call)
                call.returning.add_done_callback(self._returned)
            elif work["state"] == "running":
                why = "its term ended before it started"
                self._results.append(Result(work, "interrupted", None, why, retry=True))
                self.wake()

    def _report(self, call: Call, result: Result) -> None:
        if call in self.working:
            self.working.remove(call)
        entry = call.work["entry"]
        last = not result.retry or entry["attempt"] >= self.task.policy.attempts
        ends = result.outcome == "succeeded" or call.work["state"] == "undoing"
        if self._leadership.step_stores and not (ends or (last and result.stepless)):
            self._failed[run_id(entry)] = call.run
        self._leadership.awaited.discard(call)
        self._results.append(result)
        if call.work["state"] == "running" and keeps_output(self.task.keep_output, result.outcome):
            self._store_output(call, result.outcome)
        self._free()

    def _store_output(self, call: Call, outcome: str) -> None:
        leadership, tail, size = self._leadership, call.run.output, call.run.output.size
        run = (leadership.election, call.run.task, call.work["entry"], outcome, tail)

        def stored(storing: asyncio.Task[object]) -> None:
            self._storing.discard(storing)
            self.wake()

        if size or tail.error is not None:
            storing = leadership.outputs.store(*run)
            if outcome != "succeeded":
                self._storing.add(storing)
                storing.add_done_callback(stored)
        # A command that was told to stop may print more before it is gone.
        call.returning.add_done_callback(
            lambda _: leadership.outputs.store(*run) if tail.size > size else None
        )

    def _returned(self, returning: asyncio.Task[None]) -> None:
        self._calls = [call for call in self._calls if call.returning is not returning]
        self._free()

    def _free(self) -> None:
        if not self.task.policy.overlap:
            self._free_since = self._client.wall_ms()
        # A turn later, so that a call's result and its return are one step and one write.
        asyncio.get_running_loop().call_soon(self.wake)

    def _wake_at(self, moment: int | None) -> None:
        self._alarm.set(moment if self._term and self._term.active else None)

    def _announce(self, before: Ledger | None, after: Ledger) -> None:
        """Outcomes are told once they are recorded, so that logs and metrics match `history`."""
        old = before["recent"] if before else []
        last = old[-1] if old else None
        for entry in after["recent"][max(len(old) - 1, 0) :]:
            if entry is last:
                continue
            if entry["outcome"] == "skipped":
                count = entry["count"]
                if count and last and last.get("until") and last["slot"] == entry["slot"]:
                    count -= last["count"] or 0
                self._emit(INFO, "slots skipped", count=count, reason=entry["error"])
                continue
            fields: dict[str, Any] = {"outcome": entry["outcome"], "attempt": entry["attempt"]}
            if "ended" in entry:
                fields["seconds"] = (entry["ended"] - entry["started"]) / 1000
            if entry["outcome"] != "succeeded":
                fields |= {"error": entry.get("error"), "final": not entry.get("retried")}
            level = INFO if entry["outcome"] == "succeeded" else WARNING
            self._emit(level, "run ended", run=self._key(entry), **fields)

    def _key(self, entry: Entry) -> str:
        return run_key(
            self._client.namespace, self._leadership.election, self.task.policy.name, entry
        )

    def _emit(self, level: int, event: str, **fields: Any) -> None:
        about = {"election": self._leadership.election, "task": self.task.policy.name, **fields}
        self._client.events.emit(level, event, **about)
