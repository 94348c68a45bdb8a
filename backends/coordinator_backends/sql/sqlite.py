"""The embedded store: one SQLite file, shared by the processes of one host.

Leases run on the host's monotonic clock, which all its processes share and nobody can set.
"""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from coordinator import ConfigError, CoordinatorError, Unavailable
from coordinator.backend import Address, Finding
from coordinator_backends.sql import _tables
from coordinator_backends.sql._backend import Rows, SqlBackend
from coordinator_backends.sql._sqlite_thread import SqliteThread

__all__ = ["SqliteBackend"]

T = TypeVar("T")

_POLL = 0.05
_LOCK_TRY = 0.02
_LOCK_WAIT = 5.0


class SqliteBackend(SqlBackend):
    path: Path
    """The store's file, as an absolute path."""

    def __init__(self, address: Address) -> None:
        address.allow("namespace")
        if (
            address.hosts
            or address.user
            or address.path in ("", ":memory:")
            or "\0" in address.path
        ):
            raise address.error(
                "name a file, as in sqlite:///relative.db or sqlite:////absolute/path.db"
            )
        super().__init__(address.namespace(in_path=False))
        self.path = Path(address.path).absolute()
        self._sqlite_file = self.path.resolve()
        self._create = address.create
        self._name = f"SQLite store {str(self.path)!r}"
        self._reader = SqliteThread(self.path, partial(self._connect, "FULL"))
        self._writer = SqliteThread(self.path, partial(self._connect, "FULL"))
        # A power cut that loses a renewal ends its holder too, so renewals need not wait for disk.
        self._renewer = SqliteThread(self.path, partial(self._connect, "NORMAL"))

    async def inspect(self) -> list[Finding]:
        (verdict,) = await self._select(["PRAGMA quick_check(1)"])
        detail = f"SQLite {sqlite3.sqlite_version}, {self.path}"
        if verdict != [("ok",)]:
            advice = "stop the candidates, and restore the file from a backup or delete it"
            return [Finding("file", "error", f"{detail} is damaged: {verdict[0][0]}", advice)]
        scope = (
            "one host, on a local disk. A process frozen in the middle of a write blocks the "
            "others until it wakes or dies (promise 6)"
        )
        return [Finding("file", "ok", detail), Finding("scope", "ok", scope)]

    async def close(self) -> None:
        await super().close()
        await asyncio.gather(self._reader.close(), self._writer.close(), self._renewer.close())

    def _now(self) -> str:
        return str(_clock())

    def _bytes(self, value: bytes) -> str:
        return f"x'{value.hex()}'"

    def _poll_interval(self, advisory: bool) -> float:
        return _POLL

    async def _select(self, queries: Sequence[str]) -> list[Rows]:
        return await self._call(
            self._reader, lambda db: [db.execute(q).fetchall() for q in queries]
        )

    async def _run(self, script: Sequence[str]) -> bool:
        return await self._call(self._writer, partial(_transact, script=script))

    async def _run_renewal(self, statement: str, ttl: float) -> bool:
        return await self._call(self._renewer, partial(_transact, script=[statement]))

    async def _call(self, worker: SqliteThread, work: Callable[[sqlite3.Connection], T]) -> T:
        """Wait for the lock in short tries, so that a cancelled call soon stops asking for it."""
        deadline = time.monotonic() + _LOCK_WAIT
        while True:
            try:
                return await worker.call(work)
            except sqlite3.Error as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._explain(error) from None
            await asyncio.sleep(0.001)

    def _connect(self, synchronous: str) -> sqlite3.Connection:
        db = sqlite3.connect(
            f"{self.path.as_uri()}?mode={'rwc' if self._create else 'rw'}",
            uri=True,
            timeout=_LOCK_TRY,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=0,
        )
        try:
            db.executescript(
                f"PRAGMA synchronous = {synchronous}; PRAGMA fullfsync = ON;"
                "PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 8388608"
            )
            self._prepare(db)
        except BaseException:
            db.close()
            raise
        return db

    def _prepare(self, db: sqlite3.Connection) -> None:
        if not db.execute("PRAGMA table_info(coordinator_store_format)").fetchall():
            if not self._create:
                raise ConfigError(
                    f"{str(self.path)!r} is not a coordinator store: check the path, which must "
                    "be the one that the candidates use"
                )
            # In WAL mode a reader, frozen or not, blocks nobody.
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            _transact(db, _tables.create("BLOB"))
        _tables.check_format(db.execute(_tables.READ_FORMAT).fetchall()[0][0], self._name)
        # The clock is read after the rows, so a lease renewed "later" is from before a reboot.
        # Any other lease from then merely runs out within its TTL.
        leases = db.execute("SELECT id, expires - ttl FROM coordinator_store_leases").fetchall()
        now = _clock()
        if old := ", ".join(_tables.text(lease) for lease, renewed in leases if renewed > now):
            _transact(db, [f"UPDATE coordinator_store_leases SET expires = 0 WHERE id IN ({old})"])

    def _explain(self, error: sqlite3.Error) -> CoordinatorError:
        match _code(error):
            case sqlite3.SQLITE_BUSY:
                return Unavailable(
                    f"{self._name} is locked: another process is frozen in the middle of a write, "
                    "or has left a transaction open. Wake or end that process"
                )
            case sqlite3.SQLITE_CANTOPEN if not os.path.isdir(self.path.parent):
                problem = "its folder does not exist. Check the path, or create the folder"
            case sqlite3.SQLITE_CANTOPEN if not self._create and not os.path.exists(self.path):
                problem = "there is no such file. Check the path, or start a candidate first"
            case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY | sqlite3.SQLITE_PERM:
                problem = f"{error}. It must be a file that this user can write, as must its folder"
            case sqlite3.SQLITE_NOTADB:
                problem = "it is not a coordinator store, nor any SQLite database. Check the path"
            case sqlite3.SQLITE_CORRUPT:
                problem = "it is damaged. Stop the candidates, and restore or delete it"
            case _:
                return Unavailable(f"{self._name} failed: {error}")
        return ConfigError(f"cannot use {self._name}: {problem}")


def _clock() -> int:
    return time.monotonic_ns() // 1000


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _transact(db: sqlite3.Connection, script: Sequence[str]) -> bool:
    """One call into C from BEGIN to COMMIT: a thread that hogs the GIL cannot prolong the lock."""
    try:
        db.executescript(";\n".join(["BEGIN IMMEDIATE", *script, "COMMIT"]))
    except sqlite3.Error:
        db.rollback()
        raise
    return bool(db.execute("SELECT changes()").fetchall()[0][0])
