"""Calling a task's function, and undoing it, for an entry that the ledger shows open."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from dataclasses import replace
from logging import DEBUG, ERROR, WARNING
from typing import Any

from coordinator._backoff import backoff
from coordinator._election.term import TermState
from coordinator._errors import Unavailable
from coordinator._model import describe, to_datetime
from coordinator._steps.driver import Driver, FenceWithSteps
from coordinator._steps.passes import Steps
from coordinator._store.client import Client
from coordinator._tasks.ledger import CANCELLED, EARLY_MS, Entry, Open, Outcome, Result
from coordinator._tasks.masking import mask
from coordinator._tasks.run_state import RunState, current_run
from coordinator._tasks.task import CommandFailed, RunInterrupted, Task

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
        client: Client,
        task: Task,
        term: TermState,
        work: Open,
        report: Callable[["Call", Result], None],
        earlier: RunState | None,
    ) -> None:
        self._client, self._task, self._report = client, task, report
        self.work = work
        entry, stamp, name = work["entry"], term.stamp, task.policy.name
        key = run_key(client.namespace, stamp.election, name, entry)
        undoing = work["state"] == "undoing"
        if earlier and earlier.term is term:  # Its undo closures are of no use to another term.
            steps = earlier.steps if undoing else Steps(earlier.steps.stores)
        else:
            steps = Steps(None if undoing or entry["attempt"] > 1 or "rerun" in entry else set())
        self.run = RunState(term, name, key, to_datetime(entry["slot"]), entry["attempt"], steps)
        self.returned: object = None
        self.raised: Exception | None = None
        self._reported = False
        self._late_replays = 0
        self.returning = client.background.spawn(self._undo() if undoing else self._attempt())

    def interrupt(self) -> None:
        """The term is over."""
        if self.work["state"] == "running":
            self._end("interrupted", f"its term ended ({self.run.term.ended})", retry=True)
        self._stop()

    def cancel(self) -> None:
        """Stop it as its timeout would. What is being undone is undone to the end."""
        if self.work["state"] == "running" and self.run.term.active:
            self.run.cancelled, self.run.deadline = True, 0.0
            self._emit(WARNING, "run cancelled")
            self._end("failed", CANCELLED)
            self._stop()

    def _driver(self, play: Callable[[Steps], Awaitable[Any]]) -> Driver:
        """Not an attribute: that cycle would leave every finished run to the garbage collector."""
        fences = [fence for fence in self.run.term.fences if isinstance(fence, FenceWithSteps)]
        return Driver(
            lambda: [fence._step_store(self.run) for fence in fences],
            self._client.runtime.call,
            play,
            self.work["entry"].get("rerun"),
        )

    def _stop(self) -> None:
        self.run.stopped.set()
        for notify in self.run.on_stop.copy():
            notify()
        self.returning.cancel()

    def _end(self, outcome: Outcome, error: str | None = None, *, retry: bool = False) -> None:
        if not self._reported:
            self._reported = True
            error = error and self._storable(error)
            at, stepless = self._client.wall_ms(), outcome != "succeeded" and self.run.steps.close()
            result = Result(self.work, outcome, at, error, retry, (), stepless, self.run.cancelled)
            self._report(self, result)

    def _storable(self, error: str) -> str:
        return mask(error, self._client.passwords())[:MAX_ERROR]

    def _time_out(self) -> None:
        self.run.deadline = 0.0
        if not self._reported and self.run.term.active:
            error = f"timed out after {self._task.timeout:g}s"
            self._emit(ERROR, "run failed", error=error)
            self._end("failed", error, retry=self.run.attempt <= self._task.retries)
        self._stop()

    def _due(self) -> int:
        entry = self.work["entry"]
        if "rerun" in entry:
            return entry["started"]
        return entry["slot"] if "trigger" in entry else self._task.policy.due(entry["slot"])

    async def _attempt(self) -> None:
        client, task, run = self._client, self._task, self.run
        due = self._due() / 1000
        if (early := due - client.runtime.wall()) > 0:
            await asyncio.sleep(min(early, EARLY_MS / 1000) + 0.00001)
        lateness = max(0.0, client.runtime.wall() - due)
        self._emit(DEBUG, "run started", attempt=run.attempt, lateness=lateness)
        driver = self._driver(lambda _: client.runtime.call(task.function, run))
        timer, error = None, None
        current_run.set(run)
        if task.timeout is not None:
            run.deadline = client.runtime.now() + task.timeout
            timer = asyncio.get_running_loop().call_later(task.timeout, self._time_out)
        try:
            self.returned = await driver.attempt(run.steps, task.retry_on)
        except Exception as raised:
            error = self.raised = raised
            if not isinstance(raised, CommandFailed | RunInterrupted):
                run.output.error = raised
        finally:
            if timer:
                timer.cancel()
        # A run that was told to stop has not succeeded, however politely it returned.
        if not run.term.active:
            self._end("interrupted", str(run.term.ended or "lease lapsed"), retry=True)
        elif client.runtime.now() >= run.deadline:
            self._time_out()
        elif isinstance(error, RunInterrupted):
            self._end("interrupted", str(error), retry=True)
        elif error is not None:
            self._emit(ERROR, "run failed", error=describe(error), exc_info=error)
            retry = isinstance(error, task.retry_on) or run.attempt <= task.retries
            self._end("failed", describe(error), retry=retry)
        else:
            self._end("succeeded")

    async def _undo(self) -> None:
        """Until it is done or the term ends. Giving up would leave half a transfer standing."""
        run, pauses = self.run, backoff(LONGEST_UNDO_PAUSE, 0.1)
        current_run.set(replace(run, deadline=math.inf))  # An undo outlives the timeout.
        while run.term.active:
            try:
                problems = await self._driver(self._replay).undo(run.steps)
            except Exception as error:
                if run.term.active:
                    self._emit(ERROR, "cannot undo yet", error=describe(error))
                await asyncio.sleep(next(pauses))
                continue
            for problem in problems:
                self._emit(ERROR, "undo failed", error=problem)
            kept = [self._storable(problem) for problem in problems[:MAX_UNDO_ERRORS]]
            if len(problems) > MAX_UNDO_ERRORS:
                kept.append(f"and {len(problems) - MAX_UNDO_ERRORS} more")
            self._report(self, Result(self.work, "failed", None, undo_errors=kept))
            return

    async def _replay(self, steps: Steps) -> None:
        client, timeout = self._client, self._task.timeout
        again = replace(self.run, steps=steps)
        if timeout is not None:
            again.deadline = client.runtime.now() + timeout

        async def call() -> Exception | None:
            current_run.set(again)
            try:
                await client.runtime.call(self._task.function, again)
            except Exception as error:
                self._emit(DEBUG, "replay ended", error=describe(error))
                return error
            finally:
                steps.close()
            return None

        calling = client.background.spawn(call(), copy_context())
        try:
            done, _ = await asyncio.wait([calling], timeout=timeout)
        finally:
            calling.cancel()
        # A pause can make one replay late. Only a task that is always late is taken as it stands.
        if client.runtime.now() >= again.deadline and self._late_replays < MAX_LATE_REPLAYS:
            self._late_replays += 1
            raise Unavailable(f"the replay of {again.key} timed out")
        if done and (error := calling.result()) is not None:
            raise error

    def _emit(self, level: int, event: str, **fields: Any) -> None:
        run = self.run
        about = {"election": run.term.stamp.election, "task": run.task, "run": run.key, **fields}
        self._client.events.emit(level, event, **about)
