"""The records of steps, kept in the same transactions as their effects, in any database."""

import inspect
import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from sqlalchemy import exc

from coordinator._errors import ConfigError, Unavailable
from coordinator._model import to_json
from coordinator._runtime.events import report
from coordinator._sql.connector import Connector, Right
from coordinator._sql.database import Database, is_async
from coordinator._sql.statements import Conn, reason
from coordinator._sql.transaction import fenced
from coordinator._steps.driver import check_finished
from coordinator._steps.failures import Failure
from coordinator._steps.passes import RETENTION_MS, StepRefused, Steps

PRUNE_BATCH, PRUNE_EVERY = 1000, 60.0
MAX_LABEL = 256
CLASH_TRIES = 20
FAILURES = "step_failures"
"""The migration without which a failed step is simply called again by the next pass."""

RUN = "owner = :owner AND run = :run"
_STEP = f"{RUN} AND step = :step"
_VALUE = f"SELECT value FROM coordinator_step WHERE {_STEP}"
_LOCK = """
    INSERT INTO coordinator_run (owner, run, task, due_at, touched_at, turns, aborted)
    VALUES (:owner, :run, :task, :due_at, {now}, 1, :abort) {upsert} touched_at = {now},
    turns = coordinator_run.turns + 1, aborted = coordinator_run.aborted OR :abort"""
# An aborted run with a step that still stands is somebody's to look at, and is never pruned.
_OLD_RUNS = """
    SELECT run, task, due_at FROM coordinator_run AS r WHERE owner = :owner AND run <> :run
    AND touched_at < {now} - :retention AND due_at < {now} - :retention
    AND NOT (aborted AND EXISTS (
        SELECT 1 FROM coordinator_step AS s
        WHERE s.owner = r.owner AND s.run = r.run AND undoable AND NOT undone))
    ORDER BY touched_at LIMIT :batch {skip_locked}"""
_RECORD_FAILURE = """
    INSERT INTO coordinator_step_failure (owner, run, step, times, retried, error)
    VALUES (:owner, :run, :step, :times, :retried, :error)
    {upsert} times = :times, retried = :retried, error = :error"""
_MARK = """
    INSERT INTO coordinator_watermark (owner, task, due_at) VALUES (:owner, :task, :due_at)
    {upsert} due_at = CASE WHEN coordinator_watermark.due_at < :due_at THEN :due_at
                      ELSE coordinator_watermark.due_at END"""
_REOPEN = (
    f"DELETE FROM coordinator_step WHERE {RUN} AND undone",
    f"UPDATE coordinator_run SET aborted = false WHERE {RUN}",
    """INSERT INTO coordinator_step (owner, run, step, turn, value, undoable, undone)
       VALUES (:owner, :run, :step, :turn, 'null', false, true)""",
)
_DROP_UNDOS = f"UPDATE coordinator_step SET undoable = false WHERE {RUN}"


def check_label(label: str, what: str) -> None:
    if not (isinstance(label, str) and 0 < len(label) <= MAX_LABEL and label.isprintable()):
        raise ConfigError(f"bad {what} {label!r:.200}: use 1 to {MAX_LABEL} printable characters")


@dataclass(frozen=True, slots=True)
class SqlStepStore:
    """One run's or one message's steps. It is the `StepStore` of `coordinator._steps`."""

    store_id: int
    database: Database
    part: str
    right: Right
    """What undoing needs. Unlike the right of a step, it outlives the run's timeout."""
    owner: str
    run: str
    task: str
    due_at: int
    tidy: Callable[[Connector, "SqlStepStore"], None] = lambda db, store: None
    """Called before anything that may add a run's row, so that old ones can be pruned."""
    records_failures: bool = True
    fenced: Callable[[Connector, Right], AbstractContextManager[Conn]] = fenced
    """Opens each transaction: on a connection of ours, or on that of the user's framework."""
    aio: bool | None = None
    """Whether the driver awaits its calls. It must, unless it gives blocking ones a thread."""

    def once(
        self,
        steps: Steps,
        right: Right,
        step: str,
        fn: Callable[..., Any],
        undo: Callable[..., Any] | None,
        *,
        aio: bool,
    ) -> Callable[[Connector], Any]:
        """Check a step's arguments, and return the work of taking it."""
        check_label(step, "step name")
        reverse = None
        if undo is not None:
            bound = self.database.bind(self._undo, aio=is_async(undo, lambdas=aio))
            reverse = partial(bound, step, undo)

        def take(db: Connector) -> Any:
            with steps.taking(self.store_id, step, reverse):
                db.prepare(self.part)
                self.tidy(db, self)
                text = self._take(db, right, step, fn, undo is not None, steps)
            return json.loads(text)

        return take

    def _take(
        self, db: Connector, right: Right, step: str, fn: Any, undoable: bool, steps: Steps
    ) -> str:
        for tries_left in reversed(range(CLASH_TRIES)):
            started = False
            try:
                with self.fenced(db, right) as conn:
                    text = self._claim(db, conn, step, undoable, steps)
                    failures = self._record_failures(db, conn, steps)
                    if text is None:
                        started = True
                        text = to_json(perform(db, fn, conn), f"the value of step {step!r}")
                        if text != "null":
                            self._set(db, conn, step, "value", text)
                steps.committed(failures)
                return text
            except exc.DBAPIError as error:
                # Above READ COMMITTED, steps of one run that start together clash on its row.
                if started or not tries_left or not db.passing(error):
                    raise
        raise AssertionError("unreachable")

    def _claim(
        self, db: Connector, conn: Conn, step: str, undoable: bool, steps: Steps
    ) -> str | None:
        """Return the step's stored value, or else insert its record."""
        # Only inside the transaction, so that a term that is over is refused as such.
        if steps.closed:
            raise StepRefused(f"this attempt has ended, so step {step!r} is not taken")
        turn, aborted = self._lock(db, conn, abort=False)
        if self.store_id not in steps.recalled:
            steps.recall(self.store_id, self._read_failures(db, conn) if turn > 1 else ())
        if steps.replaying or not aborted:
            steps.follow(step)
        text: str | None = self._execute(db, conn, _VALUE, step=step).scalar()
        if text is None if steps.replaying else aborted:
            raise StepRefused(f"run {self.run} has failed for good, so step {step!r} is not taken")
        if text is None:
            self._execute(
                db,
                conn,
                "INSERT INTO coordinator_step (owner, run, step, turn, value, undoable) "
                "VALUES (:owner, :run, :step, :turn, 'null', :undoable)",
                step=step,
                turn=turn,
                undoable=undoable,
            )
        return text

    def _read_failures(self, db: Connector, conn: Conn) -> list[Failure]:
        if not (self.records_failures and db.migrated(FAILURES)):
            return []
        query = f"SELECT step, times, error, retried FROM coordinator_step_failure WHERE {RUN}"
        return [Failure(*row) for row in self._execute(db, conn, query)]

    def _record_failures(self, db: Connector, conn: Conn, steps: Steps) -> list[Failure]:
        """They commit with the step that they led to, so a later pass finds both or neither."""
        failures = steps.unrecorded() if self.records_failures else []
        if db.migrated(FAILURES):
            for failure in failures:
                self._upsert(db, conn, _RECORD_FAILURE, "run, step", **asdict(failure))
        elif failures:
            about = {"run": self.run, "step": failures[0].step, "advice": db.missing(FAILURES)}
            report(logging.WARNING, "failed step not recorded", about)
        return failures

    def _lock(self, db: Connector, conn: Conn, *, abort: bool) -> tuple[int, bool]:
        place = {"task": self.task, "due_at": self.due_at}
        self._upsert(db, conn, _LOCK, "run", **place, abort=abort)
        query = f"SELECT turns, aborted FROM coordinator_run WHERE {RUN}"
        turn, aborted = self._execute(db, conn, query).one()
        # Read after the lock: a prune that took this run's row has then shown its watermark.
        pruned = (
            "SELECT 1 FROM coordinator_watermark "
            "WHERE owner = :owner AND task = :task AND due_at >= :due_at"
        )
        if turn == 1 and self._execute(db, conn, pruned, **place).first():
            raise StepRefused(
                f"run {self.run} is older than the step records kept in '{db.name}', so its "
                "steps can be neither taken nor undone: check its effects by hand"
            )
        return turn, bool(aborted)

    @property
    def failures(self) -> Callable[[], Any]:
        return self.database.bind(self._failures, aio=self.aio)

    @property
    def retry(self) -> Callable[[], Any]:
        return self.database.bind(self._retry, aio=self.aio)

    @property
    def abort(self) -> Callable[[], Any]:
        return self.database.bind(self._abort, aio=self.aio)

    @property
    def reopen(self) -> Callable[[str], Any]:
        return self.database.bind(self._reopen, aio=self.aio)

    @property
    def note(self) -> Callable[[str, str], Any]:
        return self.database.bind(self._note, aio=self.aio)

    def _failures(self, db: Connector) -> list[Failure]:
        db.prepare(self.part)
        with self.fenced(db, self.right) as conn:
            return self._read_failures(db, conn)

    def _retry(self, db: Connector) -> None:
        db.prepare(self.part)
        if db.migrated(FAILURES):
            with self.fenced(db, self.right) as conn:
                mark = f"UPDATE coordinator_step_failure SET retried = true WHERE {RUN}"
                self._execute(db, conn, mark)

    def _abort(self, db: Connector) -> list[str]:
        self.tidy(db, self)
        with self.fenced(db, self.right) as conn:
            db.limit_lock_waits(conn)  # A step that hangs past its timeout holds the row.
            self._lock(db, conn, abort=True)
            query = (
                f"SELECT step FROM coordinator_step WHERE {RUN} AND undoable AND NOT undone "
                "ORDER BY turn DESC"
            )
            return [step for (step,) in self._execute(db, conn, query)]

    def _reopen(self, db: Connector, rerun: str) -> bool:
        # Reopening is recorded like a step, so that it happens once. That record counts as undone,
        # so it never stands, and the next rerun removes it.
        step = f"reopened for rerun {rerun}"
        db.prepare(self.part)
        with self.fenced(db, self.right) as conn:
            db.limit_lock_waits(conn)
            turn, aborted = self._lock(db, conn, abort=False)
            if self._execute(db, conn, _VALUE, step=step).first() is None:
                for sql in _REOPEN if aborted else (*_REOPEN, _DROP_UNDOS):
                    self._execute(db, conn, sql, step=step, turn=turn)
            standing = f"SELECT 1 FROM coordinator_step WHERE {RUN} AND NOT undone LIMIT 1"
            return self._execute(db, conn, standing).first() is not None

    def _note(self, db: Connector, step: str, problem: str) -> None:
        with self.fenced(db, self.right) as conn:
            self._set(db, conn, step, "problem", db.storable(problem))

    def _undo(self, db: Connector, step: str, undo: Callable[..., Any]) -> None:
        mark = (
            "UPDATE coordinator_step SET undone = true, problem = NULL "
            f"WHERE {_STEP} AND NOT undone"
        )
        try:
            with self.fenced(db, self.right) as conn:
                if self._execute(db, conn, mark, step=step).rowcount:
                    text = self._execute(db, conn, _VALUE, step=step).scalar()
                    check_finished(perform(db, undo, conn, json.loads(text)), "the undo")
        except Exception as error:
            if db.passing(error):
                raise Unavailable(f"the undo of step {step!r} clashed: {reason(error)}") from error
            raise

    def _set(self, db: Connector, conn: Conn, step: str, column: str, to: str) -> None:
        statement = f"UPDATE coordinator_step SET {column} = :to WHERE {_STEP}"
        self._execute(db, conn, statement, step=step, to=to)

    def _execute(self, db: Connector, conn: Conn, sql: str, /, **params: Any) -> Any:
        return db.execute(conn, sql, owner=self.owner, run=self.run, **params)

    def _upsert(self, db: Connector, conn: Conn, sql: str, key: str, /, **params: Any) -> None:
        clause = db.upsert.format(key=f"owner, {key}")
        self._execute(db, conn, sql.replace("{upsert}", clause), **params)

    def prune(self, db: Connector) -> bool:
        """Drop a batch of the owner's old runs, and say whether there may be more."""
        with self.fenced(db, self.right) as conn:
            old = self._execute(
                db, conn, _OLD_RUNS, retention=RETENTION_MS, batch=PRUNE_BATCH
            ).all()
            for run, _, _ in old:
                for table in ("coordinator_run", "coordinator_step"):
                    db.execute(conn, f"DELETE FROM {table} WHERE {RUN}", owner=self.owner, run=run)
            for task, due_at in dict(sorted(row[1:] for row in old)).items():
                self._upsert(db, conn, _MARK, "task", task=task, due_at=due_at)
        return len(old) == PRUNE_BATCH


def perform(db: Connector, function: Callable[..., Any], conn: Conn, *args: Any) -> Any:
    """Call a step or its undo. Neither may be recorded as done with its work unawaited."""

    def started() -> Any:
        result = function(db.lend(conn), *args)
        if db.aio and not inspect.isawaitable(result):
            raise ConfigError(
                "in asyncio code a step or undo is given an AsyncConnection, and must return an "
                "awaitable: declare it with `async def`"
            )
        return result

    started.__name__ = getattr(function, "__name__", "the step")
    return db.call(started)
