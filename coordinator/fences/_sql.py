"""`SqlFence`: the fence for code that uses SQLAlchemy."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeAlias, TypeVar, overload

from sqlalchemy import Connection, Dialect, Table
from sqlalchemy.ext.asyncio import AsyncConnection

from coordinator._errors import ConfigError
from coordinator._model import check_flag
from coordinator._sql.connector import Connector, Right
from coordinator._sql.database import Database, Source, is_async
from coordinator._sql.implicit import fence_implicitly
from coordinator._sql.sessions import SessionBlock
from coordinator._sql.transaction import Transaction, fenced
from coordinator._tasks.run_state import current_run
from coordinator.fences._database import DatabaseFence, TermRight, check_table
from coordinator.fences._rows import VersionedRow, reflect
from coordinator.fences.protocol import Holder

T = TypeVar("T")
Row: TypeAlias = dict[str, Any]


class SqlFence(DatabaseFence):
    """Makes a database refuse the writes of every term but the current one.

    A URL serves sync and asyncio code alike. An `Engine` or `AsyncEngine` serves its own kind.
    Nothing is connected to until the fence is first used.

    With `implicit`, every transaction that a run begins on the engine is fenced. `schema` is where
    PostgreSQL is to keep the coordinator's tables.
    """

    def __init__(
        self, url_or_engine: Source, *, implicit: bool = False, schema: str | None = None
    ) -> None:
        super().__init__(Database(url_or_engine, schema), fenced)
        self._tables: dict[str, Table] = {}
        self._implicit = self._database.given if check_flag(implicit, "implicit") else None
        if self._implicit:
            fence_implicitly(self._implicit.engine, current_run.get, _find_right)
        elif implicit:
            raise ConfigError(
                f"{self!r} has no engine of yours to fence: with implicit=True, pass the engine "
                "that your code uses, in place of its URL"
            )

    def __repr__(self) -> str:
        return f"SqlFence('{self._database.name}')"

    def transaction(self, term_or_run: Holder | None) -> Transaction:
        """A transaction that commits at the end of its block, unless the term is over.

        Raises `StaleToken` if a successor has raised the fence, and otherwise `NotLeader` if the
        term has ended or the run is past its timeout.
        """
        return Transaction(self._database, self._right(term_or_run))

    def session(self, term_or_run: Holder | None) -> SessionBlock:
        """As `transaction`, but the block is given an ORM session, which is flushed at its end.

        The session's `commit()` only flushes, and its `rollback()` goes back to the last of those.
        """
        return SessionBlock(self._database, self._right(term_or_run))

    @overload
    def once(
        self,
        run: Holder,
        step: str,
        fn: Callable[[AsyncConnection], Awaitable[T]],
        *,
        undo: Callable[[AsyncConnection, Any], Awaitable[object]] | None = None,
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def once(
        self,
        run: Holder,
        step: str,
        fn: Callable[[Connection], T],
        *,
        undo: Callable[[Connection, Any], object] | None = None,
    ) -> T: ...

    def once(
        self,
        run: Holder,
        step: str,
        fn: Callable[..., Any],
        *,
        undo: Callable[..., Any] | None = None,
    ) -> Any:
        """Commit `fn(tx)` at most once for this run, and return its value as read from JSON.

        If the run fails for good, `undo(tx, value)` is committed once. With an async `fn`, await
        the result.
        """
        return self._once(run, step, fn, undo)

    @overload
    def once_for(
        self, key: str, fn: Callable[[AsyncConnection], Awaitable[T]]
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def once_for(self, key: str, fn: Callable[[Connection], T]) -> T: ...

    def once_for(self, key: str, fn: Callable[..., Any]) -> Any:
        """Commit `fn(tx)` once for this key, from any process, and return its value from JSON.

        It needs no term, but inside a run it is fenced by that run's. A key is kept for 30 days.
        With an async `fn`, await the result.
        """
        return self._once_for(key, fn)

    @overload
    def update(
        self,
        term_or_run: Holder | None,
        table: str | Table,
        key: Mapping[str, Any],
        fn: Callable[[Row | None], Awaitable[Mapping[str, Any]]],
        *,
        version: str = "version",
        retries: int = 1,
    ) -> Coroutine[Any, Any, Row]: ...

    @overload
    def update(
        self,
        term_or_run: Holder | None,
        table: str | Table,
        key: Mapping[str, Any],
        fn: Callable[[Row | None], Mapping[str, Any]],
        *,
        version: str = "version",
        retries: int = 1,
    ) -> Row: ...

    def update(
        self,
        term_or_run: Holder | None,
        table: str | Table,
        key: Mapping[str, Any],
        fn: Callable[[Row | None], Mapping[str, Any] | Awaitable[Mapping[str, Any]]],
        *,
        version: str = "version",
        retries: int = 1,
    ) -> Any:
        """Read a row, and write the columns that `fn(row)` returns if its version is unchanged.

        `fn` is given None for a missing row, which is then inserted. Returns the row as written,
        or raises `Conflict` once the retries are used. With an async `fn`, await the result.
        """
        right = self._right(term_or_run)

        def work(db: Connector) -> Row:
            if isinstance(table, str) and table not in self._tables:
                self._tables[table] = reflect(db, table)
            found = self._tables[table] if isinstance(table, str) else table
            return VersionedRow(found, key, version).update(db, right, fn, retries)

        check_table(table)
        return self._database.bind(work, aio=is_async(fn) or not self._database.blocking)()


def _find_right(dialect: Dialect) -> tuple[Connector, Right]:
    """Several fences may share an engine, so the run's own election says which one applies."""
    run = current_run.get()
    assert run
    for fence in run.term.fences:
        db = fence._implicit if isinstance(fence, SqlFence) else None
        if db and db.engine.dialect is dialect:
            return db, TermRight(fence, run.term, run)
    raise ConfigError(
        f"run {run.key} uses an engine whose implicit fence is not its election's, so no successor "
        f"would raise it: pass that fence in election({run.term.stamp.election!r}, fences=[...])"
    )
