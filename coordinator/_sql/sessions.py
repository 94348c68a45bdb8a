"""ORM sessions on a fenced transaction. Their changes are committed with it, or refused aloud."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, event, inspect
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, SessionTransaction

from coordinator._sql.connector import Connector, Right
from coordinator._sql.guard import Guard, guards
from coordinator._sql.transaction import SqlBlock, Transaction

# In a savepoint, `rollback()` drops the session's work and keeps the fence.
_OPTIONS: dict[str, Any] = {"join_transaction_mode": "create_savepoint", "expire_on_commit": False}


class SessionBlock(SqlBlock[Session, AsyncSession]):
    """`with` gives a `Session`, and `async with` an `AsyncSession`."""

    @staticmethod
    @contextmanager
    def _open(db: Connector, right: Right) -> Iterator[Any]:
        with Transaction._open(db, right) as tx:
            given = AsyncSession(tx, **_OPTIONS) if db.aio else Session(tx, **_OPTIONS)
            session = given.sync_session if isinstance(given, AsyncSession) else given
            try:
                yield given
                session.commit()
            except BaseException:
                # The whole transaction is about to be rolled back, and its connection may be lost.
                with suppress(Exception):
                    session.close()
                raise
            session.close()


@event.listens_for(Session, "after_transaction_create")
def _on_use(session: Session, transaction: SessionTransaction) -> None:
    """`Session(tx)` would otherwise drop, without a word, whatever it has not flushed."""
    bind = session.bind
    if not (guards and isinstance(bind, Connection) and (guard := guards.get(bind))):
        return
    if session.join_transaction_mode != "create_savepoint" and session.flush not in guard.flushes:
        guard.flushes.append(session.flush)
        _refuse_dropped_changes(session, guard)


def _refuse_dropped_changes(session: Session, guard: Guard) -> None:
    dropped: list[object] = []
    """The changed objects that have left the session since it last flushed or committed."""

    def on_leaving(_: Session, instance: Any) -> None:
        if inspect(instance).transient or inspect(instance).modified:
            dropped.append(instance)

    def on_end(_: Session, transaction: SessionTransaction) -> None:
        if dropped and transaction.parent is None:
            guard.broken = guard.broken or "a Session with changes was closed before its commit()"

    event.listen(session, "pending_to_transient", on_leaving)
    event.listen(session, "persistent_to_detached", on_leaving)
    for name in ("after_flush", "after_commit", "after_soft_rollback"):
        event.listen(session, name, lambda *_: dropped.clear())
    event.listen(session, "after_transaction_end", on_end)
