"""What every fence in a SQL database does, whichever framework sends the user's statements."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from logging import WARNING
from typing import Any

from sqlalchemy import Table, exc

from coordinator._election.term import TermState
from coordinator._errors import ConfigError, StaleToken
from coordinator._model import Stamp, to_ms
from coordinator._sql.connector import Connector, Right, entering_of, writers_of
from coordinator._sql.database import Database, is_async
from coordinator._sql.statements import Conn, reason
from coordinator._steps.driver import FenceWithSteps
from coordinator._steps.passes import drops_writes
from coordinator._steps.sql_keys import NoTerm, SqlKeys
from coordinator._steps.sql_store import PRUNE_EVERY, SqlStepStore, check_label
from coordinator._tasks.run_state import RunState, current_run
from coordinator.fences._holder import checked, term_of
from coordinator.fences.protocol import Holder


class TermRight(Right):
    holds = (
        "SELECT 1 FROM coordinator_fence WHERE namespace = :namespace AND election = :election "
        "AND token = :token AND term = :term"
    )
    enter = "SELECT coordinator_enter(:namespace, :election, :token, :term)"

    def __init__(self, fence: object, term: TermState, run: RunState | None = None) -> None:
        self._fence, self._term, self.run = fence, term, run
        stamp = term.stamp
        place = {"namespace": stamp.namespace, "election": stamp.election}
        self.params = {**place, "token": stamp.token, "term": stamp.term}
        self.writers, self.entering = writers_of(stamp), entering_of(stamp)

    def check(self) -> None:
        (self.run or self._term).check()

    def time_left(self) -> float:
        return self.run.deadline - self._term.hold.now() if self.run else super().time_left()

    def drops_writes(self) -> bool:
        return drops_writes(self.run.steps if self.run else None)

    def refused(self) -> StaleToken:
        return self._term.refused(repr(self._fence))


class DatabaseFence(FenceWithSteps):
    """Raising and migrating use `database`. Steps run in the transactions that `fenced` opens."""

    def __init__(
        self, database: Database, fenced: Callable[[Connector, Right], AbstractContextManager[Conn]]
    ) -> None:
        self._database, self._fenced, self._path = database, fenced, database.path
        self._next_prune: dict[str, float] = {}
        self._keys = SqlKeys(fenced)

    def protect(self, table: str | Table) -> Any:
        """Make the server refuse writes to `table` from outside a fenced transaction.

        It lasts until `unprotect`. On an `AsyncEngine`, await the result.
        """
        return self._database.bind(lambda db: db.protect(check_table(table), on=True))()

    def unprotect(self, table: str | Table) -> Any:
        """Undo `protect`. On an `AsyncEngine`, await the result."""
        return self._database.bind(lambda db: db.protect(check_table(table), on=False))()

    def close(self) -> None:
        """Close the idle connections that sync code opened. The fence can still be used."""
        self._database.close()

    def raise_to(self, stamp: Stamp, timeout: float) -> Any:
        """See `Fence`. On an `AsyncEngine`, await the result."""
        return self._database.bind(lambda db: db.raise_fence(stamp, timeout, adopt=False))()

    def adopt(self, stamp: Stamp, timeout: float) -> Any:
        """See `Fence`. On an `AsyncEngine`, await the result."""
        return self._database.bind(lambda db: db.raise_fence(stamp, timeout, adopt=True))()

    def _right(self, holder: Holder | None) -> TermRight:
        return TermRight(self, term_of(holder, self), holder._run if holder else None)

    def _implicit_right(self) -> TermRight | None:
        """That of the run which called this code, or None outside a run."""
        run = current_run.get()
        return TermRight(self, checked(run.term, run, self), run) if run else None

    def _once_for(self, key: str, fn: Callable[..., Any]) -> Any:
        check_label(key, "idempotency key")
        right = self._implicit_right() or NoTerm()
        return self._database.bind(self._keys.once, aio=is_async(fn))(right, key, fn)

    def _once(
        self, run: Holder, step: str, fn: Callable[..., Any], undo: Callable[..., Any] | None
    ) -> Any:
        right = self._right(run)
        if right.run is None:
            raise ConfigError(
                "once() takes a task's run, whose key is the same for every leader, and a term "
                "has no such key: use transaction(term), or move this into a task"
            )
        aio = is_async(fn)
        take = self._step_store(right.run).once(right.run.steps, right, step, fn, undo, aio=aio)
        return self._database.bind(take, aio=aio)()

    def _step_store(self, run: RunState) -> SqlStepStore:
        stamp = run.term.stamp
        return SqlStepStore(
            id(self),
            self._database,
            "fence",
            TermRight(self, run.term),
            owner=f"{stamp.namespace}/{stamp.election}",
            run=run.key,
            task=run.task,
            due_at=to_ms(run.scheduled_at),
            tidy=partial(self._prune, run.term),
            fenced=self._fenced,
        )

    def _prune(self, term: TermState, db: Connector, store: SqlStepStore) -> None:
        if time.monotonic() < self._next_prune.get(store.owner, 0):
            return
        self._next_prune[store.owner] = time.monotonic() + PRUNE_EVERY
        try:
            if store.prune(db):
                self._next_prune[store.owner] = 0
        except exc.DBAPIError as error:
            election = term.stamp.election
            term.events.emit(WARNING, "steps not pruned", election=election, error=reason(error))


def check_table(table: str | Table) -> str | Table:
    if not isinstance(table, Table) and not (isinstance(table, str) and table.isprintable()):
        raise ConfigError(f"bad table {table!r:.200}: give its name, or a SQLAlchemy Table")
    return table
