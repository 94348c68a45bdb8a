"""One task on the leader: write what `ledger.advance` decides, and start what it has opened.

Like a candidate, a runner is passive, and takes one step at a time. So it is the only writer of
its ledger here, and no task ever waits for another.
"""

import asyncio
from logging import ERROR, INFO, WARNING
from typing import TYPE_CHECKING, Any

from coordinator._decisions.ledger import Leading, Ledger, Result, advance, run_id, wake_at
from coordinator._engine import keys
from coordinator._engine.events import describe
from coordinator._engine.records import Doc, OutcomeUnknown, TicketGone
from coordinator._engine.term import TermState
from coordinator._errors import CoordinatorError
from coordinator._model import to_datetime
from coordinator._scheduler.calls import Call, run_key
from coordinator._scheduler.history import turn_page
from coordinator._scheduler.run import RunState
from coordinator._scheduler.task import Task

if TYPE_CHECKING:
    from coordinator._scheduler.scheduler import Scheduler

FAR_AHEAD_MS = 60_000
LONGEST_SLEEP = 5.0
"""Timers do not follow the wall clock when it is stepped, so look at it this often."""


class Runner:
    def __init__(self, scheduler: "Scheduler", task: Task) -> None:
        self.task = task
        self.removed = False
        self._scheduler, self._engine = scheduler, scheduler.engine
        self._term: TermState | None = None
        self._doc: Doc | None = None
        self._calls: list[Call] = []
        """Every call that has yet to return, of this term or an earlier one."""
        self._working: list[Call] = []
        """This term's calls that have no result yet."""
        self._results: list[Result] = []
        """Not yet in the ledger."""
        self._failed: dict[tuple[int, str | None], RunState] = {}
        self._began = self._free_since = 0
        self._timer: asyncio.TimerHandle | None = None
        self._stepping = self._poked = False

    @property
    def recorded(self) -> bool:
        return not (self._results or self._stepping)

    @property
    def idle(self) -> bool:
        return self.recorded and not self._working

    @property
    def gone(self) -> bool:
        return self.removed and self.idle and not self._calls

    def begin(self, term: TermState) -> None:
        if term is not self._term:
            self._term, self._doc = term, None
        self._began = self._free_since = self._engine.wall_ms()
        self.poke()

    def interrupt(self) -> None:
        self._wake_at(None)
        for call in self._working[:]:
            call.interrupt()
        self._working.clear()
        self._failed.clear()

    def poke(self) -> None:
        self._poked = True
        if not self._stepping:
            self._stepping = True
            self._engine.task_steps.step(self._take_step)

    async def _take_step(self) -> None:
        self._poked = False
        term = self._term
        try:
            if term and term is self._scheduler.term:
                await self._step(term)
        except OutcomeUnknown:
            self._doc, self._poked = None, True
        except TicketGone:
            assert term
            self._scheduler.lose(term)
        except Exception as error:
            bug = None if isinstance(error, CoordinatorError) else error
            self._emit(ERROR, "cannot schedule", error=describe(error), exc_info=bug)
            self._doc = None
            self._wake_at(self._engine.wall_ms() + int(self._engine.ttl * 1000))
        self._stepping = False
        if self._poked:
            self.poke()
        self._scheduler.stepped(self)

    async def _step(self, term: TermState) -> None:
        scheduler, records, name = self._scheduler, self._engine.records, self.task.policy.name
        election = term.stamp.election
        control = await scheduler.control(term)
        doc = self._doc or await records.get(f"{keys.ledgers(election)}/{name}")
        stored: Ledger | None = doc.body or None
        if stored is None:
            # Or `status` would take a new task for one that nobody defines any more.
            await scheduler.published()
        if stored and not self._doc and stored["cursor"] > self._engine.wall_ms() + FAR_AHEAD_MS:
            advice = "a leader's clock is or was wrong: fix it, or rename the task to start afresh"
            self._emit(WARNING, "task waits", until=to_datetime(stored["cursor"]), advice=advice)
        turned = stored and await turn_page(records, election, name, stored, term.ticket)
        leader, results = self._leading(term, control), self._results[:]
        ledger = advance(turned, self.task.policy, leader, results)
        if ledger is not stored:
            # The control record is a guard too, so nothing is claimed once `pause` has returned.
            assert control.record
            written = await records.swap(doc, ledger, [term.ticket, control.record])
            if written is None or written.body != ledger:
                self._doc, self._poked = None, True
                await records.confirm(term.ticket)
                return scheduler.doubt(control)
            doc = written
            self._announce(turned, ledger)
        del self._results[: len(results)]
        if term is not self._term:
            return
        self._doc = doc
        self._start_calls(term, ledger)
        if leader.claiming and term.active:
            # One write makes one claim, and there may be another to make.
            again = advance(ledger, self.task.policy, self._leading(term, control, leader.now), ())
            self._poked |= again is not ledger
            self._wake_at(wake_at(ledger, self.task.policy, leader))

    def _leading(self, term: TermState, control: Doc, now: int | None = None) -> Leading:
        return Leading(
            node=self._engine.node,
            token=term.stamp.token,
            now=now or self._engine.wall_ms(),
            control=control.body,
            began=self._began,
            free_since=self._free_since,
            busy=len(self._calls),
            claiming=term.active and not self._scheduler.draining and not self.removed,
            undoes=self._scheduler.undoes,
        )

    def _start_calls(self, term: TermState, ledger: Ledger) -> None:
        begun = [call.work for call in self._working] + [result.work for result in self._results]
        for work in ledger["open"]:
            if work["state"] == "waiting" or work in begun:
                continue
            if term.active:
                failed = self._failed.pop(run_id(work["entry"]), None)
                call = Call(self._engine, self.task, term, work, self._report, failed)
                self._calls.append(call)
                self._working.append(call)
                call.returning.add_done_callback(self._returned)
            elif work["state"] == "running":
                why = "its term ended before it started"
                self._results.append(Result(work, "interrupted", None, why, retry=True))
                self._poked = True

    def _report(self, call: Call, result: Result) -> None:
        if call in self._working:
            self._working.remove(call)
        entry = call.work["entry"]
        last = not result.retry or entry["attempt"] >= self.task.policy.attempts
        if last and result.outcome != "succeeded" and call.work["state"] == "running":
            self._failed[run_id(entry)] = call.run
        if not self._scheduler.undoes:
            self._failed.clear()
        self._results.append(result)
        self._free()

    def _returned(self, returning: asyncio.Task[None]) -> None:
        self._calls = [call for call in self._calls if call.returning is not returning]
        self._free()

    def _free(self) -> None:
        if not self.task.policy.overlap:
            self._free_since = self._engine.wall_ms()
        # A turn later, so that a call's result and its return are one step and one write.
        asyncio.get_running_loop().call_soon(self.poke)

    def _wake_at(self, moment: int | None) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if moment is None or not (self._term and self._term.active):
            return
        delay = moment / 1000 - self._engine.runtime.wall()
        if self._engine.wall_ms() >= moment:
            return self.poke()
        delay = min(max(delay, 0.0) + 0.00001, LONGEST_SLEEP)
        self._timer = asyncio.get_running_loop().call_later(delay, self._wake_at, moment)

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
            key = run_key(
                self._engine.namespace, self._scheduler.name, self.task.policy.name, entry
            )
            fields: dict[str, Any] = {"outcome": entry["outcome"], "attempt": entry["attempt"]}
            if "ended" in entry:
                fields["seconds"] = (entry["ended"] - entry["started"]) / 1000
            level = INFO if entry["outcome"] == "succeeded" else WARNING
            self._emit(level, "run ended", run=key, **fields)

    def _emit(self, level: int, event: str, **fields: Any) -> None:
        about = {"election": self._scheduler.name, "task": self.task.policy.name, **fields}
        self._engine.events.emit(level, event, **about)
