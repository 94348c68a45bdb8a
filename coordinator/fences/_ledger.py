"""The records of steps, kept in the same transactions as their effects."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sqlalchemy import Connection, exc

from coordinator._errors import ConfigError, Unavailable
from coordinator._model import to_json
from coordinator._steps import StepRefused, Steps
from coordinator.fences._database import Database, is_async
from coordinator.fences._link import Link, Right, reason
from coordinator.fences._transaction import fenced

RETENTION_MS = 30 * 86_400_000
PRUNE_BATCH = 1000
MAX_LABEL = 256
CLASH_TRIES = 20

RUN = "owner = :owner AND run = :run"
_STEP = f"{RUN} AND step = :step"
_LOCK = """
    INSERT INTO coordinator_run AS r (owner, run, task, due_at, touched_at, turns, aborted)
    VALUES (:owner, :run, :task, :due_at, {now}, 1, :abort)
    ON CONFLICT (owner, run) DO UPDATE
    SET touched_at = excluded.touched_at, turns = r.turns + 1, aborted = r.aborted OR :abort
    RETURNING turns, aborted"""
# An aborted run with a step that still stands is somebody's to look at, and is never pruned.
_PRUNE = """
    DELETE FROM coordinator_run WHERE owner = :owner AND run IN (
        SELECT run FROM coordinator_run AS r
        WHERE owner = :owner AND run <> :run
        AND touched_at < {now} - :retention AND due_at < {now} - :retention
        AND NOT (aborted AND EXISTS (
            SELECT 1 FROM coordinator_step AS s
            WHERE s.owner = r.owner AND s.run = r.run AND undoable AND NOT undone))
        ORDER BY touched_at LIMIT :batch {skip_locked}
    ) RETURNING run, task, due_at"""
_MARK = """
    INSERT INTO coordinator_watermark AS w (owner, task, due_at) VALUES (:owner, :task, :due_at)
    ON CONFLICT (owner, task) DO UPDATE SET due_at = excluded.due_at
    WHERE w.due_at < excluded.due_at"""


def check_label(label: str, what: str) -> None:
    if not (isinstance(label, str) and 0 < len(label) <= MAX_LABEL and label.isprintable()):
        raise ConfigError(f"bad {what} {label!r:.200}: use 1 to {MAX_LABEL} printable characters")


@dataclass(frozen=True, slots=True)
class SqlLedger:
    """One run's or one message's steps. It is the `Ledger` of `coordinator._steps`."""

    database: Database
    right: Right
    """What undoing needs. Unlike the right of a step, it outlives the run's timeout."""
    owner: str
    run: str
    task: str
    due_at: int
    tidy: Callable[[Link, "SqlLedger"], None] = lambda link, ledger: None
    """Called before anything that may add a run's row, so that old ones can be pruned."""

    def once(
        self,
        keeper: object,
        steps: Steps,
        right: Right,
        step: str,
        fn: Callable[..., Any],
        undo: Callable[..., Any] | None,
        *,
        aio: bool,
    ) -> Callable[[Link], Any]:
        """Check a step's arguments, and return the work of taking it."""
        check_label(step, "step name")
        reverse = None
        if undo is not None:
            bound = self.database.bind(self._undo, aio=is_async(undo, lambdas=aio))
            reverse = partial(bound, step, undo)

        def take(link: Link) -> Any:
            with steps.taking(keeper, step, reverse):
                self.tidy(link, self)
                text = self._take(link, right, step, fn, undo is not None, steps.replaying)
            return json.loads(text)

        return take

    def _take(
        self, link: Link, right: Right, step: str, fn: Any, undoable: bool, replaying: bool
    ) -> str:
        for tries_left in reversed(range(CLASH_TRIES)):
            started = False
            try:
                with fenced(link, right) as conn:
                    text = self._claim(link, conn, step, undoable, replaying)
                    if text is None:
                        started = True
                        text = to_json(_perform(link, fn, conn), f"the value of step {step!r}")
                        if text != "null":
                            self._set(link, conn, step, "value", text)
                return text
            except exc.DBAPIError as error:
                # Above READ COMMITTED, steps of one run that start together clash on its row.
                if started or not tries_left or not link.passing(error):
                    raise
        raise AssertionError("unreachable")

    def _claim(
        self, link: Link, conn: Connection, step: str, undoable: bool, replaying: bool
    ) -> str | None:
        """Return the step's stored value, or else insert its record."""
        turn, aborted = self._lock(link, conn, abort=False)
        query = f"SELECT value FROM coordinator_step WHERE {_STEP}"
        text: str | None = self._execute(link, conn, query, step=step).scalar()
        if text is None if replaying else aborted:
            raise StepRefused(f"run {self.run} has failed for good, so step {step!r} is not taken")
        if text is None:
            self._execute(
                link,
                conn,
                "INSERT INTO coordinator_step (owner, run, step, turn, value, undoable) "
                "VALUES (:owner, :run, :step, :turn, 'null', :undoable)",
                step=step,
                turn=turn,
                undoable=undoable,
            )
        return text

    def _lock(self, link: Link, conn: Connection, *, abort: bool) -> tuple[int, bool]:
        place = {"task": self.task, "due_at": self.due_at}
        turn, aborted = self._execute(link, conn, _LOCK, **place, abort=abort).one()
        # Read after the lock: a prune that took this run's row has then shown its watermark.
        pruned = (
            "SELECT 1 FROM coordinator_watermark "
            "WHERE owner = :owner AND task = :task AND due_at >= :due_at"
        )
        if turn == 1 and self._execute(link, conn, pruned, **place).first():
            raise StepRefused(
                f"run {self.run} is older than the step records kept in '{link.name}', so its "
                "steps can be neither taken nor undone: check its effects by hand"
            )
        return turn, bool(aborted)

    @property
    def abort(self) -> Callable[[], Any]:
        return self.database.bind(self._abort)

    @property
    def note(self) -> Callable[[str, str], Any]:
        return self.database.bind(self._note)

    def _abort(self, link: Link) -> list[str]:
        self.tidy(link, self)
        with fenced(link, self.right) as conn:
            if link.dialect == "postgresql":  # A step that hangs past its timeout holds the row.
                link.execute(conn, "SET LOCAL lock_timeout = '10s'")
            self._lock(link, conn, abort=True)
            query = (
                f"SELECT step FROM coordinator_step WHERE {RUN} AND undoable AND NOT undone "
                "ORDER BY turn DESC"
            )
            return list(self._execute(link, conn, query).scalars())

    def _note(self, link: Link, step: str, problem: str) -> None:
        with fenced(link, self.right) as conn:
            self._set(link, conn, step, "problem", problem)

    def _undo(self, link: Link, step: str, undo: Callable[..., Any]) -> None:
        mark = (
            "UPDATE coordinator_step SET undone = true, problem = NULL "
            f"WHERE {_STEP} AND NOT undone RETURNING value"
        )
        try:
            with fenced(link, self.right) as conn:
                if (text := self._execute(link, conn, mark, step=step).scalar()) is not None:
                    _perform(link, undo, conn, json.loads(text))
        except exc.DBAPIError as error:
            if link.passing(error):
                raise Unavailable(f"the undo of step {step!r} clashed: {reason(error)}") from error
            raise

    def _set(self, link: Link, conn: Connection, step: str, column: str, to: str) -> None:
        statement = f"UPDATE coordinator_step SET {column} = :to WHERE {_STEP}"
        self._execute(link, conn, statement, step=step, to=to)

    def _execute(self, link: Link, conn: Connection, sql: str, /, **params: Any) -> Any:
        return link.execute(conn, sql, owner=self.owner, run=self.run, **params)

    def prune(self, link: Link) -> bool:
        """Drop a batch of the owner's old runs, and say whether there may be more."""
        with fenced(link, self.right) as conn:
            old = self._execute(link, conn, _PRUNE, retention=RETENTION_MS, batch=PRUNE_BATCH).all()
            for run, _, _ in old:
                forget = f"DELETE FROM coordinator_step WHERE {RUN}"
                link.execute(conn, forget, owner=self.owner, run=run)
            for task, due_at in dict(sorted(row[1:] for row in old)).items():
                self._execute(link, conn, _MARK, task=task, due_at=due_at)
        return len(old) == PRUNE_BATCH


def _perform(link: Link, function: Callable[..., Any], conn: Connection, *args: Any) -> Any:
    """Call a step or its undo. Neither may be recorded as done with its work unawaited."""

    def started() -> Any:
        result = function(link.face(conn), *args)
        if link.aio and not hasattr(result, "__await__"):
            raise ConfigError(
                "in asyncio code a step or undo is given an AsyncConnection, and must return an "
                "awaitable: declare it with `async def`"
            )
        return result

    started.__name__ = getattr(function, "__name__", "the step")
    return link.call(started)
