"""`SqlFence`: the fence for PostgreSQL and SQLite."""

import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import lru_cache, partial
from logging import WARNING
from typing import Any, TypeAlias, overload

from sqlalchemy import Connection, Table, exc
from sqlalchemy.ext.asyncio import AsyncConnection

from coordinator._engine.term import TermState
from coordinator._errors import ConfigError, StaleToken
from coordinator._model import Stamp, to_ms
from coordinator._scheduler.run import RunState
from coordinator.fences._database import Database, Source, is_async
from coordinator.fences._holder import term_of
from coordinator.fences._ledger import SqlLedger
from coordinator.fences._link import Link, Right, reason
from coordinator.fences._postgres import DUPLICATES, sqlstate
from coordinator.fences._rows import VersionedRow, reflect
from coordinator.fences._transaction import Transaction
from coordinator.fences._wire import literal

Row: TypeAlias = dict[str, Any]

PRUNE_EVERY = 60.0
_NOT_A_NAME = ("42601", "42602", "0A000")


class TermRight(Right):
    holds = (
        "SELECT 1 FROM coordinator_fence WHERE namespace = :namespace AND election = :election "
        "AND token = :token AND term = :term"
    )

    def __init__(self, fence: "SqlFence", term: TermState, run: RunState | None = None) -> None:
        self._fence, self._term, self._run = fence, term, run
        stamp = term.stamp
        self.params, self.enter = _present(stamp.namespace, stamp.election, stamp.token, stamp.term)

    def check(self) -> None:
        self._term.check()
        if self._run:
            self._run.check_timeout()

    def refused(self) -> StaleToken:
        return self._term.refused(repr(self._fence))


@lru_cache(maxsize=4096)
def _present(namespace: str, election: str, token: int, term: str) -> tuple[Mapping[str, Any], str]:
    params = {"namespace": namespace, "election": election, "token": token, "term": term}
    place = f"{literal(namespace)}, {literal(election)}"
    return params, f"SELECT coordinator_enter({place}, {token:d}, {literal(term)})"


class SqlFence:
    """Makes a database refuse the writes of every term but the current one.

    A URL serves sync and asyncio code alike. An `Engine` or `AsyncEngine` serves its own kind.
    Nothing is connected to until the fence is first used.
    """

    def __init__(self, url_or_engine: Source) -> None:
        self._database = Database(url_or_engine)
        self._path = self._database.path
        self._tables: dict[str, Table] = {}
        self._next_prune: dict[str, float] = {}

    def __repr__(self) -> str:
        return f"SqlFence('{self._database.name}')"

    def transaction(self, term_or_run: object) -> Transaction:
        """A transaction that commits at the end of its block, unless the term is over.

        Raises `StaleToken` if a successor has raised the fence, and otherwise `NotLeader` if the
        term has ended or the run is past its timeout.
        """
        return Transaction(self._database, self._right(term_or_run))

    @overload
    def once(
        self,
        run: object,
        step: str,
        fn: Callable[[AsyncConnection], Awaitable[Any]],
        *,
        undo: Callable[[AsyncConnection, Any], Awaitable[object]] | None = None,
    ) -> Coroutine[Any, Any, Any]: ...

    @overload
    def once(
        self,
        run: object,
        step: str,
        fn: Callable[[Connection], Any],
        *,
        undo: Callable[[Connection, Any], object] | None = None,
    ) -> Any: ...

    def once(
        self,
        run: object,
        step: str,
        fn: Callable[..., Any],
        *,
        undo: Callable[..., Any] | None = None,
    ) -> Any:
        """Commit `fn(tx)` at most once for this run, and return its value as read from JSON.

        If the run fails for good, `undo(tx, value)` is committed once. With an async `fn`, await
        the result.
        """
        right = self._right(run)
        state: RunState | None = getattr(run, "_run", None)
        if state is None:
            raise ConfigError(
                "once() takes a task's run, whose key is the same for every leader, and a term "
                "has no such key: use transaction(term), or move this into a task"
            )
        aio = is_async(fn)
        take = self._ledger(state).once(self, state.steps, right, step, fn, undo, aio=aio)
        return self._database.bind(take, aio=aio)()

    def update(
        self,
        term_or_run: object,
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

        def work(link: Link) -> Row:
            if isinstance(table, str) and table not in self._tables:
                self._tables[table] = reflect(link, table)
            found = self._tables[table] if isinstance(table, str) else table
            return VersionedRow(found, key, version).update(link, right, fn, retries)

        _check_table(table)
        return self._database.bind(work, aio=is_async(fn) or not self._database.blocking)()

    def protect(self, table: str | Table) -> Any:
        """Make PostgreSQL refuse writes to `table` from outside a fenced transaction.

        It lasts until `unprotect`. On an `AsyncEngine`, await the result.
        """
        return self._database.bind(_switch)(table, "coordinator_protect")

    def unprotect(self, table: str | Table) -> Any:
        """Undo `protect`. On an `AsyncEngine`, await the result."""
        return self._database.bind(_switch)(table, "coordinator_unprotect")

    def close(self) -> None:
        """Close the idle connections that sync code opened. The fence can still be used."""
        self._database.close()

    @property
    def raise_to(self) -> Callable[[Stamp, float], Any]:
        """See `Fence`. On an `AsyncEngine` this is a coroutine function."""
        return self._database.bind(lambda link, *args: link.raise_fence(*args, adopt=False))

    @property
    def adopt(self) -> Callable[[Stamp, float], Any]:
        """See `Fence`. On an `AsyncEngine` this is a coroutine function."""
        return self._database.bind(lambda link, *args: link.raise_fence(*args, adopt=True))

    def _right(self, holder: object) -> TermRight:
        return TermRight(self, term_of(holder, self), getattr(holder, "_run", None))

    def _ledger(self, run: RunState) -> SqlLedger:
        stamp = run.term.stamp
        return SqlLedger(
            self._database,
            TermRight(self, run.term),
            owner=f"{stamp.namespace}/{stamp.election}",
            run=run.key,
            task=run.task,
            due_at=to_ms(run.scheduled_at),
            tidy=partial(self._prune, run.term),
        )

    def _prune(self, term: TermState, link: Link, ledger: SqlLedger) -> None:
        if time.monotonic() < self._next_prune.get(ledger.owner, 0):
            return
        self._next_prune[ledger.owner] = time.monotonic() + PRUNE_EVERY
        try:
            if ledger.prune(link):
                self._next_prune[ledger.owner] = 0
        except exc.DBAPIError as error:
            election = term.stamp.election
            term.events.emit(WARNING, "steps not pruned", election=election, error=reason(error))


def _check_table(table: object) -> None:
    if not isinstance(table, Table) and not (isinstance(table, str) and table.isprintable()):
        raise ConfigError(f"bad table {table!r:.200}: give its name, or a SQLAlchemy Table")


def _switch(link: Link, table: str | Table, function: str) -> None:
    _check_table(table)
    if link.dialect != "postgresql":
        raise ConfigError(f"only PostgreSQL can protect a table, and '{link.name}' is SQLite")
    link.prepare("fence")
    name = table
    if isinstance(name, Table):
        name = ".".join('"' + n.replace('"', '""') + '"' for n in (name.schema, name.name) if n)
    with link.alone() as conn:
        oid = _find_table(link, conn, name)
        call = f"SELECT {function}(CAST(CAST(:oid AS bigint) AS regclass))"
        try:
            link.execute(conn, call, oid=oid)
        except exc.DBAPIError as error:
            # Nodes that start together all protect their tables.
            if sqlstate(error) not in DUPLICATES:
                raise
            link.execute(conn, call, oid=oid)


def _find_table(link: Link, conn: Connection, name: str) -> int:
    """By the name as it is spelt, and failing that as SQL reads it: folded, or with a schema."""
    for spelling in ("quote_ident(:name)", ":name"):
        find = f"SELECT CAST(CAST(to_regclass({spelling}) AS oid) AS bigint)"
        try:
            if oid := link.execute(conn, find, name=name).scalar():
                return int(oid)
        except exc.DBAPIError as error:
            if sqlstate(error) not in _NOT_A_NAME:
                raise
    raise ConfigError(f"there is no table {name!r:.200} in '{link.name}': create it first")
