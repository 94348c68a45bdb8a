"""A fenced transaction. A block that ends without an exception has committed under its right."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, exc
from sqlalchemy.ext.asyncio import AsyncConnection
from sqlalchemy.util import greenlet_spawn

from coordinator._errors import ConfigError, CoordinatorError, NotLeader, StaleToken, Unavailable
from coordinator.fences._database import Database
from coordinator.fences._guard import Guarded, enclosing
from coordinator.fences._link import FAILURES, Link, Right, reason

_LOSSES = (exc.DBAPIError, exc.PendingRollbackError, Unavailable)
_inherited: list[Guarded] = []
"""A parent's open transactions, which collecting in a forked child would roll back."""


class Transaction:
    """`with` gives a `Connection`, and `async with` an `AsyncConnection`."""

    _block: AbstractContextManager[Connection] | None = None

    def __init__(self, database: Database, right: Right) -> None:
        self._database = database
        self._right = right

    def __enter__(self) -> Connection:
        return self._open(self._database.link())

    def __exit__(self, *raised: Any) -> None:
        assert self._block
        self._block.__exit__(*raised)

    async def __aenter__(self) -> AsyncConnection:
        link = await self._database.alink()
        tx: AsyncConnection = link.face(await greenlet_spawn(self._open, link))
        return tx

    async def __aexit__(self, *raised: Any) -> None:
        await greenlet_spawn(self.__exit__, *raised)

    def _open(self, link: Link) -> Connection:
        if self._block:
            raise ConfigError("a transaction is entered once: call transaction() for each block")
        self._block = fenced(link, self._right)
        return self._block.__enter__()


@contextmanager
def fenced(link: Link, right: Right) -> Iterator[Connection]:
    if enclosing(link.identity):
        raise ConfigError(
            f"a transaction on '{link.name}' is already open here, and a second could wait for it "
            "forever: pass `tx` down, and use tx.begin_nested() for a savepoint"
        )
    conn = _begin(link, right)
    committing = False
    try:
        right.check()
        conn.watch()
        try:
            yield conn
        finally:
            conn.unwatch()
        conn.verify()
        right.check()
        if conn.invalidated:
            raise Unavailable("the connection was lost")
        committing = True
        link.commit(conn, right)
    except BaseException as error:
        if conn.pid != os.getpid():
            _inherited.append(conn)
            raise
        lost = not _abandon(link, conn)
        if committing and lost and isinstance(error, FAILURES):
            _settle(link, right, conn, error)
        elif lost and isinstance(error, (*_LOSSES, link.engine.dialect.loaded_dbapi.Error)):
            raise _why(link, right) or _nothing_written(link, error) from error
        elif type(error) is NotLeader or (committing and link.passing(error)):
            # The clock has only said that the term is over. The database may know of a successor.
            if isinstance(refusal := _why(link, right), StaleToken):
                raise refusal from error
            raise
        else:
            raise
    else:
        conn.close()
    right.committed()


def _begin(link: Link, right: Right, *, again: bool = True) -> Guarded:
    conn = None
    try:
        conn = Guarded(link.engine, link.identity)
        if link.begin(conn, right):
            return conn
    except BaseException as error:
        lost = conn is not None and not _abandon(link, conn)
        if not isinstance(error, FAILURES):
            raise
        # The connection may date from before a restart, or the snapshot from before a raise.
        if again and (lost or link.passing(error)):
            return _begin(link, right, again=False)
        right.check()
        raise link.explain(error) from error
    _abandon(link, conn)
    raise right.refused()


def _abandon(link: Link, conn: Guarded) -> bool:
    """Roll back and give the connection up. Say whether it was still alive."""
    try:
        if conn.invalidated or conn.closed:
            return not conn.invalidated
        link.rollback(conn)
        return True
    except BaseException as error:
        # A connection in an unknown state must never go back to the pool.
        conn.invalidate()
        if not isinstance(error, Exception):
            raise
        return False
    finally:
        conn.close()


def _settle(link: Link, right: Right, conn: Guarded, error: BaseException) -> None:
    """The reply to COMMIT was lost. Return only if it is known to have committed."""
    landed = link.landed(conn)
    if landed is None:
        raise Unavailable(
            f"the connection to '{link.name}' was lost during COMMIT ({reason(error)}), and the "
            "transaction may or may not have committed: look before you repeat it"
        ) from error
    if not landed:
        raise _why(link, right) or _nothing_written(link, error) from error


def _why(link: Link, right: Right) -> CoordinatorError | None:
    """Whether a transaction failed because its right had ended. The database is asked first."""
    with suppress(CoordinatorError), link.alone(write=False, spare=True) as conn:
        if not link.execute(conn, right.holds, **right.params).first():
            return right.refused()
    try:
        right.check()
    except NotLeader as error:
        return error
    return None


def _nothing_written(link: Link, error: BaseException) -> Unavailable:
    return Unavailable(
        f"the connection to '{link.name}' was lost ({reason(error)}), and nothing was written"
    )
