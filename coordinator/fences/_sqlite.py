"""Fencing on SQLite, where the one write lock is taken before the check and kept to the end."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from sqlalchemy import Connection

from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._model import Stamp
from coordinator.fences._guard import Guarded
from coordinator.fences._link import Link, Right, reason


class SqliteLink(Link):
    dialect = "sqlite"
    now = "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"
    skip_locked = ""

    def begin(self, conn: Guarded, right: Right) -> bool:
        self._lock(conn)
        if not self.execute(conn, right.holds, **right.params).first():
            return False
        driver: Any = conn.connection.driver_connection
        # Some errors, such as a full disk or ON CONFLICT ROLLBACK, end the whole transaction.
        conn.intact = lambda: driver.in_transaction
        self._authorize(conn, _seal)
        return True

    def commit(self, conn: Guarded, right: Right) -> None:
        driver: Any = conn.connection.dbapi_connection

        def finish() -> None:
            conn.verify()
            self._authorize(conn, None)
            right.leave(self, conn)
            self._finish(conn, "COMMIT", driver.commit)

        conn.commit_with(finish)

    def rollback(self, conn: Connection) -> None:
        self._authorize(conn, None)
        conn.rollback()
        self._finish(conn, "ROLLBACK", conn.connection.rollback)

    def landed(self, conn: Guarded) -> bool | None:
        return None

    def _lock(self, conn: Connection) -> None:
        if not conn.in_transaction():
            conn.begin()
        # The user's engine may have begun a transaction, but of a kind that takes no lock yet.
        if conn.connection.driver_connection.in_transaction:  # type: ignore[union-attr]
            conn.exec_driver_sql("ROLLBACK")
        conn.exec_driver_sql("BEGIN IMMEDIATE")

    def _finish(self, conn: Connection, statement: str, method: Callable[[], None]) -> None:
        driver: Any = conn.connection.driver_connection
        # With Python 3.12's autocommit=True, the driver's own methods do nothing.
        if getattr(driver, "autocommit", None) is True and driver.in_transaction:
            conn.exec_driver_sql(statement)
        method()

    def _authorize(self, conn: Connection, judge: Callable[..., int] | None) -> None:
        driver: Any = conn.connection.driver_connection
        self.call(driver.set_authorizer, judge)

    @contextmanager
    def atomic(self, conn: Connection, *, write: bool) -> Iterator[None]:
        if not write:
            yield
            return
        try:
            self._lock(conn)
            yield
            self._finish(conn, "COMMIT", conn.commit)
        except BaseException:
            if not conn.invalidated:
                self.rollback(conn)
            raise

    def raise_fence(self, stamp: Stamp, timeout: float, *, adopt: bool) -> Stamp:
        with self.alone(write=False, spare=True) as conn:
            conn.exec_driver_sql(f"PRAGMA busy_timeout = {round(timeout * 1000)}")
            with self.atomic(conn, write=True):
                self.install(conn, "fence")
                row = self.execute(
                    conn,
                    "SELECT namespace, election, origin, token, term FROM coordinator_fence "
                    "WHERE namespace = :namespace AND election = :election",
                    **asdict(stamp),
                ).first()
                if stored := row and Stamp(*row):
                    if adopt:
                        stamp = replace(stamp, token=max(stamp.token, stored.token))
                    elif not stamp.may_replace(stored):
                        return stored
                self.execute(
                    conn,
                    "REPLACE INTO coordinator_fence (namespace, election, origin, token, term) "
                    "VALUES (:namespace, :election, :origin, :token, :term)",
                    **asdict(stamp),
                )
                return stamp

    def has_table(self, conn: Connection, table: str) -> bool:
        found = self.execute(conn, "SELECT 1 FROM sqlite_master WHERE name = :t", t=table)
        return found.first() is not None

    def apply(self, conn: Connection, part: str) -> None:
        for statement in self.ddl(part).split(";")[:-1]:
            conn.exec_driver_sql(statement)

    def passing(self, error: BaseException) -> bool:
        return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)

    def explain(self, error: BaseException) -> CoordinatorError:
        if self.passing(error):
            return Unavailable(
                f"'{self.name}' stayed locked. SQLite has one writer at a time, and one that is "
                "frozen blocks all others: wake or end that process"
            )
        if _code(error) in (
            sqlite3.SQLITE_CANTOPEN,
            sqlite3.SQLITE_NOTADB,
            sqlite3.SQLITE_READONLY,
        ):
            return ConfigError(
                f"cannot use '{self.name}' ({reason(error)}): check that its folder exists, and "
                "that it is a SQLite file which this user may write"
            )
        return super().explain(error)


def _code(error: BaseException) -> int:
    return getattr(getattr(error, "orig", None), "sqlite_errorcode", 0) & 0xFF


def _seal(action: int, what: str | None, *_: object) -> int:
    """SQLite itself refuses to commit, or to begin anew, by whatever route it is asked."""
    denied = action == sqlite3.SQLITE_TRANSACTION and what != "ROLLBACK"
    return sqlite3.SQLITE_DENY if denied else sqlite3.SQLITE_OK
