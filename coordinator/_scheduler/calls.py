"""Calling a task's function, and undoing it, for an entry that the ledger shows open."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from logging import DEBUG, ERROR
from typing import Any

from coordinator._decisions.ledger import EARLY_MS, Entry, Open, Outcome, Result
from coordinator._engine.background import backoff
from coordinator._engine.engine import Engine
from coordinator._engine.events import describe
from coordinator._engine.term import TermState
from coordinator._errors import Unavailable
from coordinator._model import to_datetime
from coordinator._scheduler.run import RunState
from coordinator._scheduler.task import RunInterrupted, Task
from coordinator._steps import Steps, unwind

MAX_ERROR = 400
MAX_UNDO_ERRORS = 10
LONGEST_UNDO_PAUSE = 30.0
MAX_LATE_REPLAYS = 5


def run_key(namespace: str, election: str, task: str, entry: Entry) -> str:
    """The same on every node and attempt, and on any store."""
    slot = to_datetime(entry["slot"]).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    key = f"{namespace}/{election}/{task}/{slot}"
    return f"{key}/{entry['trigger']}" if "trigger" in entry else key


class Call:
    """Reports one result, and may go on after it: a thread cannot be killed."""

    def __init__(
        self,
        engine: Engine,
        task: Task,
        term: TermState,
        work: Open,
        report: Callable[["Call", Result], None],
        failed: RunState | None,
    ) -> None:
        self._engine, self._task, self._report = engine, task, report
        self.work = work
        entry, stamp, name = work["entry"], term.stamp, task.policy.name
        key = run_key(stamp.namespace, stamp.election, name, entry)
        self.run = RunState(term, name, key, to_datetime(entry["slot"]), entry["attempt"], Steps())
        # The failed pass holds the undo closures, but they are of no use to another term.
        if failed and failed.term is term:
            self.run.steps = failed.steps
        self._reported = False
        self._late_replays = 0
        undoing = work["state"] == "undoing"
        self.returning = engine.background.spawn(self._undo() if undoing else self._attempt())

    def interrupt(self) -> None:
        """The term is over."""
        if self.work["state"] == "running":
            self._end("interrupted", f"its term ended ({self.run.term.ended})", retry=True)
        self._stop()

    def _stop(self) -> None:
        self.run.stopped.set()
        self.returning.cancel()

    def _end(self, outcome: Outcome, error: str | None = None, *, retry: bool = False) -> None:
        if not self._reported:
            self._reported = True
            error = error and error[:MAX_ERROR]
            self._report(self, Result(self.work, outcome, self._engine.wall_ms(), error, retry))

    def _time_out(self) -> None:
        self.run.deadline = 0.0
        if not self._reported and self.run.term.active:
            error = f"timed out after {self._task.timeout:g}s"
            self._emit(ERROR, "run failed", error=error)
            self._end("failed", error)
        self._stop()

    async def _attempt(self) -> None:
        engine, task, run = self._engine, self._task, self.run
        slot = self.work["entry"]["slot"] / 1000
        if (early := slot - engine.runtime.wall()) > 0:
            await asyncio.sleep(min(early, EARLY_MS / 1000) + 0.00001)
        lateness = max(0.0, engine.runtime.wall() - slot)
        self._emit(DEBUG, "run started", attempt=run.attempt, lateness=lateness)
        timer, error = None, None
        if task.timeout is not None:
            run.deadline = engine.runtime.now() + task.timeout
            timer = asyncio.get_running_loop().call_later(task.timeout, self._time_out)
        try:
            await engine.runtime.call(task.function, run)
        except Exception as raised:
            error = raised
        finally:
            if timer:
                timer.cancel()
        # A run that was told to stop has not succeeded, however politely it returned.
        if not run.term.active:
            self._end("interrupted", str(run.term.ended or "lease lapsed"), retry=True)
        elif engine.runtime.now() >= run.deadline:
            self._time_out()
        elif isinstance(error, RunInterrupted):
            self._end("interrupted", str(error), retry=True)
        elif error:
            self._emit(ERROR, "run failed", error=describe(error), exc_info=error)
            self._end("failed", describe(error), retry=isinstance(error, task.retry_on))
        else:
            self._end("succeeded")

    async def _undo(self) -> None:
        """Until it is done or the term ends. Giving up would leave half a transfer standing."""
        engine, run, pauses = self._engine, self.run, backoff(LONGEST_UNDO_PAUSE, 0.1)
        while run.term.active:
            try:
                problems = await unwind(run, run.term.fences, engine.runtime.call, self._replay)
            except Exception as error:
                if run.term.active:
                    self._emit(ERROR, "cannot undo yet", error=describe(error))
                await asyncio.sleep(next(pauses))
                continue
            for problem in problems:
                self._emit(ERROR, "undo failed", error=problem)
            kept = [problem[:MAX_ERROR] for problem in problems[:MAX_UNDO_ERRORS]]
            if len(problems) > MAX_UNDO_ERRORS:
                kept.append(f"and {len(problems) - MAX_UNDO_ERRORS} more")
            self._report(self, Result(self.work, "failed", None, undo_errors=kept))
            return

    async def _replay(self, steps: Steps) -> None:
        engine, timeout = self._engine, self._task.timeout
        again = replace(self.run, steps=steps)
        if timeout is not None:
            again.deadline = engine.runtime.now() + timeout

        async def call() -> None:
            try:
                await engine.runtime.call(self._task.function, again)
            except Exception as error:
                self._emit(DEBUG, "replay ended", error=describe(error))
                if isinstance(error, Unavailable):
                    steps.outage = error

        calling = engine.background.spawn(call())
        try:
            await asyncio.wait([calling], timeout=timeout)
        finally:
            calling.cancel()
        # A pause can make one replay late. Only a task that is always late is taken as it stands.
        if engine.runtime.now() >= again.deadline and self._late_replays < MAX_LATE_REPLAYS:
            self._late_replays += 1
            steps.outage = Unavailable(f"the replay of {again.key} timed out")

    def _emit(self, level: int, event: str, **fields: Any) -> None:
        run = self.run
        about = {"election": run.term.stamp.election, "task": run.task, "run": run.key, **fields}
        self._engine.events.emit(level, event, **about)
