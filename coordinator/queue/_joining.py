"""Where a send or a change of schedule is written: in the caller's transaction, or in our own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias
from weakref import WeakSet

from sqlalchemy import Connection, exc
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from coordinator._errors import ConfigError
from coordinator._sql import engines
from coordinator._sql.connector import Connector
from coordinator._sql.statements import Borrowed, Conn
from coordinator.queue._django import django_connection
from coordinator.queue._settings import QueueSettings
from coordinator.queue._tables import Tables

Tx: TypeAlias = Connection | Session | scoped_session[Any] | Borrowed | None
AsyncTx: TypeAlias = AsyncConnection | AsyncSession | async_scoped_session[Any] | None


class Joiner:
    def __init__(self, queue: QueueSettings) -> None:
        self._queue = queue
        self._at_home: WeakSet[object] = WeakSet()
        """The pools, and Django's connections, that are known to lead to the queue's database."""

    @contextmanager
    def tables(self, db: Connector, tx: object) -> Iterator[Tables]:
        if tx is None:
            with self._queue.connect(db) as tables:
                yield tables
            return
        conn: Conn
        atomic: AbstractContextManager[object]
        if not db.aio and (found := django_connection(tx)):
            conn, dialect, atomic = found
            source: object = conn
        else:
            conn = _of_sqlalchemy(tx, aio=db.aio)
            dialect, source, atomic = conn.dialect.name, conn.engine.pool, nullcontext()
        tables = self._queue.tables(db, conn)
        if source not in self._at_home:
            if not isinstance(db, engines.KINDS.get(dialect, ())) or not tables.is_home():
                raise ConfigError(
                    f"`tx` is not a transaction on '{db.name}', where queue {self._queue.name!r} "
                    "lives: keep the queue in the fenced database, or send without `tx`"
                )
            self._at_home.add(source)
        with atomic:
            tables.join()
            yield tables


def _of_sqlalchemy(tx: object, *, aio: bool) -> Connection:
    conn = tx() if isinstance(tx, scoped_session | async_scoped_session) else tx
    if isinstance(conn, AsyncSession | AsyncConnection) != aio:
        conn = None
    elif isinstance(conn, AsyncSession):
        conn = conn.sync_session
    elif isinstance(conn, AsyncConnection):
        conn = conn.sync_connection
    if isinstance(conn, Session):
        try:
            return conn.connection()
        except exc.UnboundExecutionError:
            raise ConfigError(
                "this Session has no engine of its own: pass `tx=session.connection(...)`, with "
                "the `bind_arguments` that choose the queue's database"
            ) from None
    if isinstance(conn, Connection):
        return conn
    takes = "SqlQueue takes the Connection, Session or Django connection"
    if aio:
        takes = "AsyncSqlQueue takes the AsyncConnection or AsyncSession"
    raise ConfigError(
        f"{takes} of an open transaction as `tx`, not {type(tx).__name__}: SqlQueue is for sync "
        "code, and AsyncSqlQueue for asyncio"
    )
