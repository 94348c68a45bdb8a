"""One fenced transaction on Django's connection, from the fence's check to its end."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from django.db import Error

from coordinator._sql.connector import COMMIT_PATIENCE, SETTLE, Connector, Right
from coordinator._sql.cutoff import Cutoff
from coordinator._sql.guard import Guard
from coordinator._sql.statements import FAILURES, origin
from coordinator._sql.transaction import settle
from coordinator.fences._database import TermRight


class DjangoTransaction:
    """Django begins it, and commits it or rolls it back."""

    def __init__(self, db: Connector, right: Right, conn: Any) -> None:
        self.db, self.right, self.guard = db, right, Guard(conn, db.identity)
        self.committed = False
        self._conn, self._driver = conn, conn.connection
        self._run = right.run if isinstance(right, TermRight) else None
        self._lock = threading.RLock()
        self._limit = ExitStack()
        self._cut: Callable[[], object] | None = None

    @property
    def open(self) -> bool:
        return self.guard.watching and self._conn.connection is self._driver

    def enter(self, check_fence: Callable[[Guard, Right], None]) -> None:
        check_fence(self.guard, self.right)
        self._limit_to(self.right.time_left(), stoppable=True)

    def leave(self) -> None:
        self.guard.verify()
        self.right.check()
        if self._conn.get_rollback():
            self.guard.refuse("a database error was swallowed, or set_rollback() was called,")
        self._limit_to(min(COMMIT_PATIENCE, self.right.time_left() + SETTLE))
        self.db.leave(self.guard, self.right)
        self._restore()

    def before_rollback(self) -> None:
        self._limit_to(None)
        if self.guard.before_rollback and self._conn.connection is self._driver:
            with suppress(*FAILURES):  # Django's own rollback then fails, and it connects anew.
                self.guard.before_rollback()
        self._restore()

    def _limit_to(self, seconds: float | None, *, stoppable: bool = False) -> None:
        """Break the connection after `seconds`, and if `stoppable`, when the run is stopped."""
        self._unlimit()
        if self._conn.connection is not self._driver:
            return
        cutoff = self.db.within(self._conn, seconds)
        self._limit.enter_context(cutoff)
        if stoppable and self._run:
            self._cut = cutoff.cut if isinstance(cutoff, Cutoff) else lambda: None
            self._run.on_stop.add(self._stop)

    def _stop(self) -> None:
        """On the engine's thread. Django may commit without another word to us."""
        with self._lock, suppress(Exception):  # The connection may be closed already.
            if self._cut:
                self.guard.committing = False  # SQLite asks this before it commits.
                self._cut()

    def _unlimit(self) -> None:
        with self._lock:
            self._cut = None
        if self._run:
            self._run.on_stop.discard(self._stop)
        self._limit.close()

    def has_committed(self) -> None:
        self.committed = True
        self.end()

    def end(self) -> None:
        """Leave the connection as it was found. This may be called again."""
        self._unlimit()
        self.guard.unwatch()
        self._restore()

    def _restore(self) -> None:
        """In our blocks this precedes Django's return to autocommit, which it would take back."""
        restore, self.guard.restore = self.guard.restore, None
        if restore and self._conn.connection is self._driver:
            with suppress(*FAILURES, self.db.driver_error):  # It is lost, and its settings too.
                restore()

    def lost(self, error: BaseException) -> bool:
        """Django replaces a connection that it cannot roll back."""
        if self._conn.connection is not self._driver:
            return True
        if not isinstance(origin(error), self.db.driver_error):
            return False
        return self.db.engine.dialect.is_disconnect(origin(error), self._driver, None)

    def settle(self, error: BaseException) -> None:
        """Raise what the caller is to see. Returns only if the transaction has committed."""
        settle(self.db, self.guard, self.right, error, lost=self.lost(error))

    def explain(self, error: BaseException) -> BaseException:
        """What the caller is to see of an error from the fence's check."""
        if not isinstance(error, (*FAILURES, Error)):
            return error
        if self.db.passing(error):  # The snapshot may date from before a successor's raise.
            self.guard.leaving = True
            with suppress(*FAILURES, Error):
                settle(self.db, self.guard, self.right, error, lost=False)
        self.right.check()
        return self.db.explain(error)
