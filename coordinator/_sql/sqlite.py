"""Fencing on SQLite, where the one write lock is taken before the check and kept to the end."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import proxy

from sqlalchemy import URL, Connection, Insert, Table
from sqlalchemy.dialects.sqlite import insert

from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._model import Stamp
from coordinator._sql.connector import WAIT, Connector, Right
from coordinator._sql.guard import Guard
from coordinator._sql.schema import Migration, script
from coordinator._sql.statements import Conn, driver_of, origin, reason


class SqliteConnector(Connector):
    dialect = "sqlite"
    now = "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"
    skip_locked = ""
    one_writer = True

    @staticmethod
    def configure(url: URL, *, aio: bool) -> tuple[URL, dict[str, Any]]:
        driver = "sqlite+aiosqlite" if aio else "sqlite+pysqlite"
        return url.set(drivername=driver, query={"timeout": str(WAIT), **url.query}), {}

    @staticmethod
    def file_of(url: URL) -> Path:
        name = url.database or ""
        if "uri" in url.query:
            name = unquote(urlsplit(name).path)
        if url.host or name in ("", ":memory:") or url.query.get("mode") == "memory":
            raise ConfigError(
                "names no file that other processes can share: write sqlite:///relative.db or "
                "sqlite:////absolute.db"
            )
        return Path(name).resolve()

    def begin(self, conn: Connection, guard: Guard | None = None) -> None:
        if not driver_of(conn).in_transaction:
            self.send(conn, "BEGIN IMMEDIATE")

    def autocommits(self, conn: Connection) -> bool:
        driver = driver_of(conn)
        never_commits = getattr(driver, "autocommit", None) is True  # From Python 3.12.
        return never_commits or (driver.isolation_level is None and not driver.in_transaction)

    def enter(self, guard: Guard, right: Right) -> None:
        conn, driver, weak = guard.conn, driver_of(guard.conn), proxy(guard)
        # Somebody else's BEGIN may be of a kind that takes no lock until the first write.
        self.send(conn, "DELETE FROM coordinator_format WHERE false")
        if not self.execute(conn, right.holds, **right.params).first():
            raise right.refused()

        def authorize(action: int, what: str | None, *_: object) -> int:
            """SQLite asks before it commits or begins anew, whichever way it was told to."""
            if action == sqlite3.SQLITE_TRANSACTION and what != "ROLLBACK":
                if not weak.committing:  # The driver must not keep a dropped connection alive.
                    weak.broken = weak.broken or "a commit was tried"
                    return sqlite3.SQLITE_DENY
                weak.receipt = what
            return sqlite3.SQLITE_OK

        # Some errors, such as a full disk or ON CONFLICT ROLLBACK, end the whole transaction.
        guard.intact = lambda _: driver.in_transaction
        guard.restore = lambda: self.call(driver.set_authorizer, None)
        self.call(driver.set_authorizer, authorize)
        guard.watch()

    def leave(self, guard: Guard, right: Right) -> None:
        right.leave(self, guard.conn)
        guard.committing = True

    def commit(self, conn: Connection) -> None:
        conn.commit()
        self._end(conn, "COMMIT")

    def rollback(self, conn: Connection) -> None:
        conn.rollback()
        self._end(conn, "ROLLBACK")

    def _end(self, conn: Connection, statement: str) -> None:
        """With Python 3.12's autocommit=True, the driver's own methods do nothing."""
        if driver_of(conn).in_transaction:
            self.send(conn, statement)

    def committed(self, guard: Guard) -> bool:
        return bool(guard.receipt == "COMMIT")

    def refused_commit(self, error: BaseException) -> bool:
        return _code(error) == sqlite3.SQLITE_AUTH

    def insert_new(self, table: Table, key: list[str]) -> Insert:
        return insert(table).on_conflict_do_nothing(index_elements=key)

    @contextmanager
    def atomic(self, conn: Connection, *, write: bool) -> Iterator[None]:
        if not write:
            yield
            return
        try:
            if not conn.in_transaction():
                conn.begin()
            self._end(conn, "ROLLBACK")  # That of the user's engine, which may have taken no lock.
            self.begin(conn)
            yield
            self.commit(conn)
        except BaseException:
            if not conn.invalidated:
                self.rollback(conn)
            raise

    def raise_fence(self, stamp: Stamp, timeout: float, *, adopt: bool) -> Stamp:
        with self.alone(write=False, spare=True) as conn:
            self.send(conn, f"PRAGMA busy_timeout = {round(timeout * 1000)}")
            with self.atomic(conn, write=True):
                self.install(conn, "fence")
                stored = self._raise(conn, stamp, adopt)
            self.migrate(conn, "fence")
            return stored

    def _raise(self, conn: Connection, stamp: Stamp, adopt: bool) -> Stamp:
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

    def has_table(self, conn: Conn, table: str) -> bool:
        found = self.execute(conn, "SELECT 1 FROM sqlite_master WHERE name = :t", t=table)
        return found.first() is not None

    def may_use(self, conn: Conn, table: str, privileges: str) -> bool:
        return True

    def create(self, conn: Conn, part: str) -> None:
        self._run_file(conn, part)

    def apply(self, conn: Conn, migration: Migration) -> None:
        self._run_file(conn, migration.file)

    def _run_file(self, conn: Conn, file: str) -> None:
        statement = ""  # One at a time, because `executescript` commits first.
        for line in script(self.dialect, file).splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                self.send(conn, statement)
                statement = ""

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
    return getattr(origin(error), "sqlite_errorcode", 0) & 0xFF
