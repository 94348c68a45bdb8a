"""A fenced transaction. A block that ends without an exception has committed under its right."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Generic, TypeVar

from sqlalchemy import Connection, exc
from sqlalchemy.ext.asyncio import AsyncConnection
from sqlalchemy.util import greenlet_spawn

from coordinator._errors import ConfigError, CoordinatorError, NotLeader, StaleToken, Unavailable
from coordinator._sql.connector import COMMIT_PATIENCE, SETTLE, Connector, Right
from coordinator._sql.database import Database
from coordinator._sql.guard import Guard, enclosing, exempt
from coordinator._sql.statements import FAILURES, origin, reason

Sync = TypeVar("Sync")
Async = TypeVar("Async")

_inherited: list[Connection] = []
"""A parent's open transactions, which collecting in a forked child would roll back."""


class SqlBlock(ABC, Generic[Sync, Async]):
    """One blocking context manager, behind both `with` and `async with`."""

    _block: AbstractContextManager[Any] | None = None

    def __init__(self, database: Database, right: Right) -> None:
        self._database, self._right = database, right

    def __enter__(self) -> Sync:
        given: Sync = self._database.run(self._enter)
        return given

    def __exit__(self, *raised: Any) -> bool | None:
        assert self._block
        return self._block.__exit__(*raised)

    async def __aenter__(self) -> Async:
        given: Async = await self._database.arun(self._enter)
        return given

    async def __aexit__(self, *raised: Any) -> bool | None:
        return await greenlet_spawn(self.__exit__, *raised)

    def _enter(self, db: Connector) -> Any:
        if self._block:
            raise ConfigError("a transaction is entered once: call transaction() for each block")
        self._block = self._open(db, self._right)
        return self._block.__enter__()

    @staticmethod
    @abstractmethod
    def _open(db: Connector, right: Right) -> AbstractContextManager[Any]: ...


class Transaction(SqlBlock[Connection, AsyncConnection]):
    """`with` gives a `Connection`, and `async with` an `AsyncConnection`."""

    @staticmethod
    @contextmanager
    def _open(db: Connector, right: Right) -> Iterator[Any]:
        with (_dropped if right.drops_writes() else fenced)(db, right) as conn:
            yield db.lend(conn)


class _Drop(Exception):
    pass


@contextmanager
def _dropped(db: Connector, right: Right) -> Iterator[Connection]:
    """An undo replay's block. It may fail on the very rows that it wrote in an earlier pass."""
    with suppress(_Drop, exc.SQLAlchemyError), fenced(db, right) as conn:
        yield conn
        raise _Drop


@contextmanager
def fenced(db: Connector, right: Right) -> Iterator[Connection]:
    if enclosing(db.identity):
        raise ConfigError(
            f"a transaction on '{db.name}' is already open here, and a second could wait for it "
            "forever: commit or close its session first, or pass `tx` down, and use "
            "tx.begin_nested() for a savepoint"
        )
    conn, guard = _begin(db, right)
    try:
        right.check()
        with db.within(conn, right.time_left()):
            yield conn
            for flush in guard.flushes:
                flush()
        guard.verify()
        right.check()
        if conn.invalidated:
            raise Unavailable("the connection was lost")
        with db.within(conn, min(COMMIT_PATIENCE, right.time_left() + SETTLE)):
            db.leave(guard, right)
            db.commit(conn)
            if guard.late_statement and not db.committed(guard):
                guard.refuse("a commit listener swallowed a database error")
    except BaseException as error:
        if guard.pid != os.getpid():
            _inherited.append(conn)
            raise
        settle(db, guard, right, error, lost=not _end(db, conn, guard, rollback=True))
    else:
        _end(db, conn, guard, rollback=False)
    right.committed()


def _begin(db: Connector, right: Right, *, again: bool = True) -> tuple[Connection, Guard]:
    conn = None
    try:
        conn = db.guarded.connect()
        exempt.add(conn)
        guard = conn.info[Guard] = Guard(conn, db.identity)
        conn.begin()
        db.begin(conn, guard)
        db.enter(guard, right)
        return conn, guard
    except BaseException as error:
        lost = conn is not None and not _end(db, conn, guard, rollback=True)
        if not isinstance(error, db.failures):
            raise
        # The connection may date from before a restart, or the snapshot from before a raise.
        if again and (lost or db.passing(error)):
            return _begin(db, right, again=False)
        right.check()
        raise db.explain(error) from error


def _end(db: Connector, conn: Connection, guard: Guard, *, rollback: bool) -> bool:
    """Give the connection back as it was found. Say whether it was still alive."""
    guard.unwatch()
    try:
        if conn.invalidated or conn.closed:
            return not conn.invalidated
        if rollback:
            with db.within(conn):
                if guard.before_rollback:
                    guard.before_rollback()
                db.rollback(conn)
        if guard.restore:
            guard.restore()
        return True
    except BaseException as error:
        # A connection in an unknown state must never go back to the pool.
        conn.invalidate()
        if not isinstance(error, Exception):
            raise
        return False
    finally:
        conn.close()


def settle(db: Connector, guard: Guard, right: Right, error: BaseException, *, lost: bool) -> None:
    """Raise what a failed transaction's caller is to see, once it has been rolled back.

    Returns only if the connection was lost during COMMIT, and it is known to have committed.
    """
    if lost and not guard.committing and right.time_left() <= 0:
        db.end_remains(guard)
    failed = isinstance(error, FAILURES) or isinstance(origin(error), db.driver_error)
    if lost and failed and guard.committing:
        if landed := db.landed(guard):
            return
        if landed is None:
            raise Unavailable(
                f"the connection to '{db.name}' was lost during COMMIT ({reason(error)}), and the "
                "transaction may or may not have committed: look before you repeat it"
            ) from error
    if lost and (failed or isinstance(error, exc.PendingRollbackError | Unavailable)):
        raise _why(db, right) or Unavailable(
            f"the connection to '{db.name}' was lost ({reason(error)}), and nothing was written"
        ) from error
    if db.refused_commit(error):
        guard.refuse("a commit was tried")
    # The clock has only said that the term is over. The database may know of a successor.
    unsure = type(error) is NotLeader or (guard.leaving and db.passing(error))
    if unsure and isinstance(refusal := _why(db, right), StaleToken):
        raise refusal from error
    raise error


def committed_unheard(db: Connector) -> Unavailable:
    """For a framework's own COMMIT, which must raise even when `settle` finds that it landed."""
    return Unavailable(
        f"the connection to '{db.name}' was lost during COMMIT, but the transaction has "
        "committed: do not repeat it"
    )


def _why(db: Connector, right: Right) -> CoordinatorError | None:
    """Whether a transaction failed because its right had ended. The database is asked first."""
    with suppress(CoordinatorError), db.alone(write=False, spare=True) as conn:
        if not db.execute(conn, right.holds, **right.params).first():
            return right.refused()
    try:
        right.check()
    except NotLeader as error:
        return error
    return None
