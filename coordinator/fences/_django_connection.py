"""Fences what a run sends through one of Django's connections, and passes the rest untouched.

Django shows us each statement, but no BEGIN, COMMIT or ROLLBACK. So a statement is one of three:

- in autocommit, where it gets a block of ours to itself;
- in a block of ours, which has checked the fence and decides whether to commit;
- in the task's own atomic(), where the fence is checked before the first statement, and holds by
  its locks until Django ends the transaction.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

from django.db import Error, InternalError, transaction
from django.db.transaction import TransactionManagementError

from coordinator._errors import ConfigError, CoordinatorError, NotLeader
from coordinator._sql.connector import Connector, Right
from coordinator._sql.guard import enclosing
from coordinator._sql.statements import FAILURES
from coordinator._sql.transaction import committed_unheard
from coordinator._tasks.run_state import current_run
from coordinator.fences._django_sqlite import Fetched
from coordinator.fences._django_transaction import DjangoTransaction

Send: TypeAlias = Callable[[], Any]
Fencing: TypeAlias = Callable[[str], tuple[Connector, Right] | None]
"""For an alias: its database and the current run's right, if that run is fenced there."""

_SETTING_UP = {
    "sqlite": ("BEGIN", "PRAGMA", "pragma"),
    "mysql": ("SELECT VERSION(),", "SET SQL_AUTO_IS_NULL", "SET SESSION TRANSACTION ISOLATION"),
}
"""What is sent through a cursor to begin a transaction, or to set up a connection."""


class FencedConnection:
    """An execute wrapper. Like its connection, it belongs to one thread."""

    def __init__(self, conn: Any, fencing: Fencing) -> None:
        self._conn, self._fencing = conn, fencing
        self.in_call = False
        """This thread is a task's or a callback's, whose end gives the connection back."""
        self._passing = False
        """The statements are our own, or Django's on our behalf."""
        self._ours: DjangoTransaction | None = None
        self._theirs: DjangoTransaction | None = None
        self._replay: ExitStack | None = None
        """Holds the block that surrounds an undo replay."""
        self._replay_start: str | None = None

    def __call__(self, execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
        if not (current_run.get() or self._ours or self._theirs) or self._passing:
            return execute(sql, params, many, context)
        send, text = partial(execute, sql, params, many, context), str(sql)
        if self._ours and self._ours.guard.watching:
            return self._in_ours(self._ours, text, send)
        autocommit, tx = self._conn.get_autocommit(), self._theirs
        if tx and not autocommit and self._continues(tx, text):
            return self._in_theirs(tx, send)
        if tx:
            tx.end()
        if autocommit and text.lstrip().startswith(_SETTING_UP.get(self._conn.vendor, ())):
            return send()  # `_theirs` is kept, since Django connects again when COMMIT fails.
        self._theirs = None
        with self._dooming():
            if not (found := self._fencing(self._conn.alias)):
                return send()
            tx = None if autocommit else self._join(*found, text)
        return self._in_theirs(tx, send) if tx else self._alone(*found, text, send, context)

    def _continues(self, tx: DjangoTransaction, sql: str) -> bool:
        if not tx.open:
            return False
        with self._statement_of(tx), self._pass():
            return tx.guard.intact(sql)

    def _alone(self, db: Connector, right: Right, sql: str, send: Send, context: Any) -> Any:
        # Its cursor exists already, so it cannot be tried again on a new connection.
        with self._block(db, right, drop=right.drops_writes(), again=False) as tx:
            tx.guard.verify_alone(sql)
            result = send()
            if db.one_writer:
                context["cursor"].cursor = Fetched.of(context["cursor"].cursor)
        return result

    def _in_ours(self, tx: DjangoTransaction, sql: str, send: Send) -> Any:
        if not self._replay_start and enclosing(tx.db.identity) is not self._conn:
            raise ConfigError(
                f"another asyncio task has a fenced transaction open on {self._conn.alias!r}, "
                "and this statement would become part of it: wait until that block has ended"
            )
        tx.guard.verify(sql)
        try:
            return send()
        except (TransactionManagementError, InternalError):
            if not self._replay_start:
                raise
        # The task has caught an error, which in autocommit left its connection usable.
        with self._pass():
            self._conn.set_rollback(False)
            self._conn.savepoint_rollback(self._replay_start)
        return send()

    def _join(self, db: Connector, right: Right, sql: str) -> DjangoTransaction:
        if right.drops_writes():
            raise ConfigError(
                "an undo replay cannot drop a transaction that another thread has begun: use "
                "fence.transaction(run) there, or leave it out while run.replaying"
            )
        tx = DjangoTransaction(db, right, self._conn)
        try:
            with self._pass():
                tx.enter(db.join)
                tx.guard.verify(sql)
        except BaseException as error:
            tx.end()
            if (shown := tx.explain(error)) is error:
                raise
            raise shown from error
        self._theirs = tx
        with suppress(TransactionManagementError):  # set_autocommit(False) allows no hooks.
            # Django calls a hook after a commit, and lets go of it after a rollback.
            self._conn.on_commit(hook := partial(tx.has_committed))
            weakref.finalize(hook, tx.end).atexit = False
        return tx

    def _in_theirs(self, tx: DjangoTransaction, send: Send) -> Any:
        with self._statement_of(tx):
            return send()

    @contextmanager
    def _statement_of(self, tx: DjangoTransaction) -> Iterator[None]:
        """Surround a statement in the task's transaction, which may commit at any other time."""
        with self._dooming():
            try:
                tx.guard.committing = False
                tx.right.check()
                try:
                    yield
                finally:
                    tx.guard.committing = True
                tx.right.check()
            except Exception as error:
                if isinstance(error, NotLeader) or tx.lost(error):
                    tx.guard.committing = False
                    tx.settle(error)
                raise

    @contextmanager
    def _dooming(self) -> Iterator[None]:
        """After an error of ours the task's transaction cannot commit, even if that is caught."""
        try:
            yield
        except CoordinatorError:
            with suppress(TransactionManagementError):
                self._conn.set_rollback(True)
            raise

    def _end_theirs(self) -> None:
        if tx := self._theirs:
            self._theirs = None
            tx.end()

    @contextmanager
    def _pass(self) -> Iterator[None]:
        before, self._passing = self._passing, True
        try:
            yield
        finally:
            self._passing = before

    @contextmanager
    def block(self, db: Connector, right: Right, *, drop: bool = False) -> Iterator[Any]:
        """A transaction of ours. It commits at the end of the block, unless it is to `drop`."""
        replaying = self._ours if self._replay_start else None
        if replaying and self._replay:
            self._replay.close()
        try:
            with self._block(db, right, drop=drop, again=True):
                yield self._conn
        finally:
            if replaying:
                self._begin_replay(replaying.db, replaying.right)

    @contextmanager
    def _block(
        self, db: Connector, right: Right, *, drop: bool, again: bool
    ) -> Iterator[DjangoTransaction]:
        tx, atomic = self._begin(db, right, again=again)
        self._ours = tx
        try:
            right.check()
            yield tx
            if not drop:
                with self._pass():
                    tx.leave()
        except BaseException as error:
            self._roll_back(tx, atomic, error)
            tx.settle(error)
        else:
            if drop:
                self._roll_back(tx, atomic)
            else:
                self._commit(tx, atomic)

    def _begin(
        self, db: Connector, right: Right, *, again: bool
    ) -> tuple[DjangoTransaction, ExitStack]:
        conn, atomic = self._conn, ExitStack()
        try:
            with self._pass():
                if not conn.get_autocommit():
                    raise ConfigError(
                        f"a transaction on {conn.alias!r} is already open here, and this one must "
                        "commit by itself: call it outside atomic() and ATOMIC_REQUESTS. Inside "
                        "it, atomic() makes a savepoint"
                    )
                self._end_theirs()
                atomic.enter_context(transaction.atomic(conn.alias))
        except Error as error:
            conn.close()
            if again:  # The connection may date from before a restart.
                return self._begin(db, right, again=False)
            right.check()
            raise db.explain(error) from error
        tx = DjangoTransaction(db, right, conn)
        conn.on_commit(tx.has_committed)  # First, so that the task's hooks find it ended.
        try:
            with self._pass():
                tx.enter(db.enter)
        except BaseException as error:
            self._roll_back(tx, atomic, error)
            if again and isinstance(error, FAILURES) and (tx.lost(error) or db.passing(error)):
                return self._begin(db, right, again=False)
            if (shown := tx.explain(error)) is error:
                raise
            raise shown from error
        return tx, atomic

    def _commit(self, tx: DjangoTransaction, atomic: ExitStack) -> None:
        try:
            self._ours = None
            atomic.close()
        except BaseException as error:
            if tx.committed:  # It is a hook's.
                raise
            self._end(tx, error)
            tx.settle(error)

    def _roll_back(
        self, tx: DjangoTransaction, atomic: ExitStack, error: BaseException | None = None
    ) -> None:
        self._ours = None
        try:
            # Django connects again after a rollback that fails, and that may fail too.
            with self._pass(), suppress(Error), atomic:
                self._conn.set_rollback(True)
                tx.before_rollback()
        finally:
            self._end(tx, error)

    def _end(self, tx: DjangoTransaction, error: BaseException | None) -> None:
        tx.end()
        if error and tx.lost(error):
            with suppress(Error):
                self._conn.close()

    @contextmanager
    def call(self) -> Iterator[None]:
        """Surround a task or a callback, on the thread where it uses the database."""
        self.in_call = True
        try:
            with ExitStack() as self._replay:
                found = self._fencing(self._conn.alias)
                if found and found[1].drops_writes():
                    self._begin_replay(*found)
                else:
                    self._replay = None
                yield
        except Error as error:
            # Only now can we say why the COMMIT of the task's own atomic() failed.
            if (tx := self._theirs) and not tx.committed and tx.lost(error):
                tx.guard.committing = True
                tx.settle(error)
                raise committed_unheard(tx.db) from error
            raise
        finally:
            self._end_theirs()
            self.in_call, self._replay = False, None

    def _begin_replay(self, db: Connector, right: Right) -> None:
        """One block that is rolled back, so that no write lands and no on_commit hook is called.

        The task's atomic() is a savepoint in it. It is ended for each step, and begun again.
        """
        assert self._replay
        self._replay.enter_context(self._block(db, right, drop=True, again=True))
        with self._pass():
            self._replay_start = self._conn.savepoint()
        self._replay.callback(setattr, self, "_replay_start", None)
