"""Fencing the transactions that a user's own code begins on a SQLAlchemy engine.

The fence goes in before a transaction's first statement, and its last check before the commit.
Only the dialect is listened to all the time, which costs other code next to nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, ref

from sqlalchemy import Connection, Dialect, Engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.pool import ConnectionPoolEntry

from coordinator._errors import ConfigError
from coordinator._sql.connector import COMMIT_PATIENCE, SETTLE, Connector, Right
from coordinator._sql.guard import Guard, enclosing, exempt, guards
from coordinator._sql.statements import FAILURES, dbapi_of, driver_errors
from coordinator._sql.transaction import committed_unheard, settle

FindRight: TypeAlias = Callable[[Dialect], tuple[Connector, Right]]
"""The right under which the calling run writes through an engine."""

# Nothing global may keep a connection alive: one that the user's code drops must be collected.
_watchers: WeakKeyDictionary[Connection, "ref[_Watcher]"] = WeakKeyDictionary()


def fence_implicitly(engine: Engine, in_run: Callable[[], object], find: FindRight) -> None:
    """It lasts as long as the engine, and for that engine the first call's `find` is kept."""
    if event.contains(engine, "handle_error", _on_error):
        return

    def listener(execute: Callable[..., None]) -> Callable[..., bool]:
        def on_statement(*args: Any) -> bool:
            if not in_run():
                return False
            conn = args[-1].root_connection
            # A `begin` listener's statements come before the transaction, as SET TRANSACTION must.
            if conn in exempt or not conn.in_transaction():
                return False
            watcher = _watcher_of(conn) or _Watcher(conn)
            return watcher.before(*find(dialect), args[1], lambda: execute(*args))

        return on_statement

    dialect = engine.dialect
    event.listen(engine, "do_execute", listener(dialect.do_execute))
    event.listen(engine, "do_executemany", listener(dialect.do_executemany))
    event.listen(engine, "do_execute_no_params", listener(dialect.do_execute_no_params))
    event.listen(engine, "handle_error", _on_error)
    event.listen(engine, "checkin", _on_checkin)


class _ImplicitGuard(Guard):
    open = False

    @property
    def watching(self) -> bool:
        return self.open


class _Watcher:
    """Follows one `Connection` through its transactions. Its listeners keep this alive."""

    db: Connector
    right: Right
    guard: _ImplicitGuard | None = None
    """Of the latest transaction."""

    def __init__(self, conn: Connection) -> None:
        self._conn, self._cutoff = conn, ExitStack()
        self._committed: object = None
        _watchers[conn] = ref(self)
        event.listen(conn, "commit", lambda _: self._commit())
        event.listen(conn, "rollback", lambda _: self._end(rollback=True))

    def before(self, db: Connector, right: Right, sql: str, execute: Callable[[], None]) -> bool:
        """Fence the transaction that a statement is in. Returns whether that has been executed."""
        conn, guard = self._conn, self.guard
        if guard and (guard.open or self._committed is conn.get_transaction()):
            if right.params != self.right.params:
                guard.refuse("another term's run went on")
            self.right = right  # A session may outlive the run that began its transaction.
            guard.verify(sql)
            return False
        alone = db.autocommits(conn)
        if alone and db.one_writer:
            raise ConfigError(
                f"a run cannot be fenced in autocommit on '{db.name}', so its statement was not "
                "sent: give this connection another isolation_level, or use fence.transaction(run)"
            )
        self._begin(db, right)
        if not alone:
            return False
        assert self.guard
        try:
            self.guard.verify_alone(sql)
            execute()
        except BaseException:
            self._end(rollback=True)
            raise
        self._commit(alone=True)
        return True

    def _begin(self, db: Connector, right: Right) -> None:
        conn, other = self._conn, enclosing(db.identity)
        if other and (other in guards or db.one_writer):
            raise ConfigError(
                f"a transaction on '{db.name}' is already open here, and a second would not commit "
                "with it: use the first, as with Session(tx), or end it before this one"
            )
        self.db, self.right, self.guard = db, right, _ImplicitGuard(conn, db.identity)
        with self._ours(self.guard) as guard:
            conn.info[_Watcher] = guard.open = True
            try:
                db.begin(conn, guard)
                db.enter(guard, right)
                self._cutoff.enter_context(db.within(conn, right.time_left()))
            except FAILURES as error:
                if db.passing(error):  # As when the snapshot is from before a successor's raise.
                    guard.leaving = True
                if conn.invalidated or guard.leaving:
                    raise
                raise db.explain(error) from error
            finally:
                guards.pop(conn, None)
            right.check()

    def _commit(self, *, alone: bool = False) -> None:
        if not (self.guard and self.guard.open):
            return
        conn, db, right = self._conn, self.db, self.right
        with self._ours(self.guard) as guard:
            guard.verify()
            right.check()
            if right.drops_writes():
                self._end(rollback=True)
                return
            self._cutoff.close()
            with db.within(conn, min(COMMIT_PATIENCE, right.time_left() + SETTLE)):
                db.leave(guard, right)
                if alone:
                    with driver_errors(conn.dialect, conn):
                        dbapi_of(conn).commit()
            self._committed = None if alone else conn.get_transaction()
            self._end(rollback=False)

    @contextmanager
    def _ours(self, guard: _ImplicitGuard) -> Iterator[_ImplicitGuard]:
        """Surround our own statements. SQLAlchemy rolls nothing back for a listener that raises."""
        exempt.add(self._conn)
        try:
            yield guard
        except BaseException as error:
            self._end(rollback=True)
            settle(self.db, guard, self.right, error, lost=self._conn.invalidated)
        finally:
            exempt.discard(self._conn)

    def _end(self, *, rollback: bool) -> None:
        conn, guard = self._conn, self.guard
        if not (guard and guard.open):
            return
        guard.open = False
        self._cutoff.close()
        if conn.invalidated:
            return
        try:
            if rollback:
                with self.db.within(conn):
                    if guard.before_rollback:
                        guard.before_rollback()
                    dbapi_of(conn).rollback()
            if guard.restore:
                guard.restore()
            del conn.info[_Watcher]
        except BaseException as error:
            conn.invalidate()  # A connection in an unknown state must never go back to the pool.
            if not (rollback and isinstance(error, Exception)):
                raise

    def lost(self, error: BaseException) -> None:
        """Raise what the loss of the connection means, such as that a successor has ended it."""
        guard = self.guard
        if guard and (guard.open or self._committed is self._conn.get_transaction()):
            guard.open = False
            self._cutoff.close()
            settle(self.db, guard, self.right, error, lost=True)
            raise committed_unheard(self.db) from error


def _watcher_of(conn: Connection | None) -> _Watcher | None:
    return found() if conn and (found := _watchers.get(conn)) else None


def _on_error(context: ExceptionContext) -> None:
    conn, error = context.connection, context.sqlalchemy_exception
    if context.is_disconnect and error and conn not in exempt and (watcher := _watcher_of(conn)):
        watcher.lost(error)


def _on_checkin(driver: Any, entry: ConnectionPoolEntry) -> None:
    """A connection that was dropped in mid-transaction still has our settings."""
    if entry.info.pop(_Watcher, None) and driver is not None:
        entry.invalidate()
