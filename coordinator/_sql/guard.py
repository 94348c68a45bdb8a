"""What keeps the user's code from ending a fenced transaction before its block does.

A fence is checked once, at the start, and holds by locks that last until the transaction ends. So
whatever followed a commit or a rollback in mid-block would be unfenced. The database itself refuses
such a commit. The listeners here refuse every statement after such a rollback.
"""

import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn
from weakref import WeakSet

from sqlalchemy import Connection, Engine, event
from sqlalchemy.pool import ConnectionPoolEntry

from coordinator._errors import ConfigError
from coordinator._sql.statements import Conn

_open: ContextVar[tuple["Guard", ...]] = ContextVar("coordinator_transactions", default=())
guards: dict[Conn, "Guard"] = {}
"""Of the connections that are in a fenced transaction."""
exempt: WeakSet[Connection] = WeakSet()
"""The connections that we use ourselves, which an implicit fence leaves alone."""

_BEGIN = re.compile(r"\s*(?:BEGIN|START\s+TRANSACTION)\b", re.IGNORECASE)


class Guard:
    """One fenced transaction, on a connection of SQLAlchemy's or of another framework's."""

    lent = False
    """The user's code has had the connection, and so may have changed its settings."""
    leaving = False
    """Our last statements have been sent, and may have met a successor's change."""
    committing = False
    late_statement = False
    """A `commit` listener has sent a statement, after our last check."""
    broken: str | None = None
    """What the user's code did that keeps this transaction from committing."""
    intact: Callable[[str], bool]
    """Whether the transaction is still open, and would be after this statement."""
    receipt: Any = None
    """What the database can be asked about, to learn whether the transaction committed."""
    before_rollback: Callable[[], object] | None = None
    """Must be called before the driver is asked to roll back. It may be called again."""
    restore: Callable[[], object] | None = None
    """Puts back the connection's settings, once the transaction has ended."""

    def __init__(self, conn: Conn, identity: object) -> None:
        self.conn, self.identity, self.pid = conn, identity, os.getpid()
        self.flushes: list[Callable[[], object]] = []
        """Of the ORM sessions that the block has bound to this transaction."""

    def watch(self) -> None:
        guards[self.conn] = self
        _open.set((*(each for each in _open.get() if each.watching), self))

    def unwatch(self) -> None:
        if self.watching:
            del guards[self.conn]

    @property
    def watching(self) -> bool:
        return guards.get(self.conn) is self

    def verify(self, statement: str = "") -> None:
        """Raise unless this is still the transaction in which the fence was checked."""
        if self.pid != os.getpid():
            self.refuse("the process forked")
        lost = isinstance(self.conn, Connection) and self.conn.invalidated
        if self.broken or not (lost or self.intact(statement)):
            self.refuse("a commit or a rollback was tried")

    def verify_alone(self, statement: str) -> None:
        """As `verify`, for a statement in autocommit, which has this transaction to itself."""
        if _BEGIN.match(statement):
            raise ConfigError(
                "BEGIN was not sent, because in a run each statement in autocommit commits by "
                "itself: use atomic(), a connection not in autocommit, or fence.transaction(run)"
            )
        self.verify(statement)

    def refuse(self, what: str) -> NoReturn:
        self.broken = self.broken or what
        raise ConfigError(
            f"{self.broken} inside a fenced transaction, so none of it is committed. It commits "
            "when its block ends: open one block for each commit, raise to roll back, and use a "
            "savepoint, such as tx.begin_nested(), around a statement that may fail"
        )


def enclosing(identity: object) -> Any:
    """The connection of the fenced transaction on that database that the caller is inside."""
    for guard in _open.get():
        if guard.watching and guard.identity == identity and guard.pid == os.getpid():
            return guard.conn
    return None


def guarded(engine: Engine) -> Engine:
    """The same engine and pool, with listeners that the engine's other users do not pay for."""
    if not event.contains(engine.pool, "checkin", _on_checkin):
        event.listen(engine.pool, "checkin", _on_checkin)
    engine = engine.execution_options()
    event.listen(engine, "before_cursor_execute", _on_statement, retval=True)
    event.listen(engine, "commit", _on_commit)
    event.listen(engine, "rollback", _on_rollback)
    return engine


def _on_statement(conn: Connection, _: Any, sql: str, params: Any, *__: Any) -> tuple[str, Any]:
    if guard := guards.get(conn):
        guard.verify(sql)
        guard.late_statement = guard.committing
    return sql, params


def _on_commit(conn: Connection) -> None:
    if (guard := guards.get(conn)) and not guard.committing:
        guard.refuse("commit() was called")


def _on_rollback(conn: Connection) -> None:
    # Raising here would hide the error for which an ORM session rolls back.
    if guard := guards.get(conn):
        guard.broken = guard.broken or "a rollback happened"
        if guard.before_rollback:
            guard.before_rollback()


def _on_checkin(driver: Any, entry: ConnectionPoolEntry) -> None:
    """A connection that was closed in mid-block still has our settings, so it is not reused."""
    if (guard := entry.info.pop(Guard, None)) and guard.watching and driver is not None:
        guard.broken = "close() was called"
        entry.invalidate()
