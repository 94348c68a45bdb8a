"""`DjangoFence`: the fence for code that uses Django's ORM."""

from collections.abc import Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import cache, partial
from logging import WARNING
from typing import Any

from coordinator._api.surroundings import FenceAroundCalls
from coordinator._errors import ConfigError, how_to_install
from coordinator._runtime.events import report
from coordinator._sql.connector import Connector, Right
from coordinator._sql.database import is_async
from coordinator._tasks.run_state import current_run
from coordinator.fences._database import DatabaseFence
from coordinator.fences.protocol import Holder

try:
    from django.db import Error, connections
    from django.db.backends.signals import connection_created
    from django.db.models import Model
except ImportError as error:
    raise ConfigError(f"DjangoFence needs Django: {how_to_install('django')}") from error

from coordinator.fences._django_asyncio import as_called, blocking, on_one_thread
from coordinator.fences._django_connection import FencedConnection
from coordinator.fences._django_database import database_of


class DjangoFence(DatabaseFence, FenceAroundCalls):
    """Fences every statement that a run of its election sends through a database alias.

    That stops stale writes. Only `once`, or idempotent code, stops a rerun from repeating one.
    In a coroutine, await what its methods return. Nothing is connected to until it is used.
    """

    def __init__(self, using: str = "default") -> None:
        super().__init__(database_of(using), self._block)
        self._using = using

    def __repr__(self) -> str:
        return f"DjangoFence({self._using!r})"

    def transaction(self, term_or_run: Holder | None) -> "DjangoBlock":
        """An `atomic()` that gives Django's connection, and commits unless the term is over.

        Raises `StaleToken` if a successor has raised the fence, and otherwise `NotLeader` if the
        term has ended or the run is past its timeout.
        """
        return DjangoBlock(self._transaction(self._right(term_or_run)))

    def once(
        self,
        run: Holder,
        step: str,
        fn: Callable[[Any], Any],
        *,
        undo: Callable[[Any, Any], object] | None = None,
    ) -> Any:
        """Commit `fn(connection)` at most once for this run, and return its value from JSON.

        If the run fails for good, `undo(connection, value)` is committed once.
        """
        reverse = None if undo is None else blocking(undo)
        take = partial(self._once, run, step, blocking(fn), reverse)
        return as_called(take, awaited=is_async(fn))

    def once_for(self, key: str, fn: Callable[[Any], Any]) -> Any:
        """Commit `fn(connection)` once for this key, from any process, and return its value.

        It needs no term, but inside a run it is fenced by that run's. A key is kept for 30 days.
        """
        return as_called(partial(self._once_for, key, blocking(fn)), awaited=is_async(fn))

    def protect(self, table: Any) -> Any:
        """Make the database refuse unfenced writes to a model's table, or to one that is named.

        Web requests are refused too. It lasts until `unprotect`.
        """
        return as_called(partial(super().protect, _table_of(table)))

    def unprotect(self, table: Any) -> Any:
        """Undo `protect`."""
        return as_called(partial(super().unprotect, _table_of(table)))

    @contextmanager
    def _transaction(self, right: Right) -> Iterator[Any]:
        db, drop = self._database.connector(), right.drops_writes()
        # A replay's block may fail on the very rows that it wrote in an earlier pass.
        with suppress(Error) if drop else nullcontext(), self._block(db, right, drop) as conn:
            yield db.lend(conn)

    @contextmanager
    def _block(self, db: Connector, right: Right, drop: bool = False) -> Iterator[Any]:
        fenced = _fenced(connections[self._using])
        # Undoing, for one, has threads of its own, which no `_around` surrounds.
        stray = current_run.get() and not fenced.in_call
        with _giving_back() if stray else nullcontext(), fenced.block(db, right, drop=drop) as conn:
            yield conn

    @contextmanager
    def _around(self) -> Iterator[None]:
        fenced = _fenced(connections[self._using])
        with _giving_back(), nullcontext() if fenced.in_call else fenced.call():
            yield

    def _around_async(self) -> AbstractAsyncContextManager[None]:
        return on_one_thread(self._around())

    def _migrate(self, part: str, migration: str | None) -> None:
        db = self._database.connector()
        db.prepare(part)
        if migration and not db.migrated(migration):
            raise ConfigError(db.missing(migration))


class DjangoBlock:
    """`with` and `async with` both give Django's connection."""

    def __init__(self, block: AbstractContextManager[Any]) -> None:
        self._block, self._entered = block, False

    def __enter__(self) -> Any:
        return self._unused().__enter__()

    def __exit__(self, *raised: Any) -> bool | None:
        return self._block.__exit__(*raised)

    async def __aenter__(self) -> Any:
        self._awaited = on_one_thread(_given_back(self._unused()))
        return await self._awaited.__aenter__()

    async def __aexit__(self, *raised: Any) -> bool | None:
        return await self._awaited.__aexit__(*raised)

    def _unused(self) -> AbstractContextManager[Any]:
        if self._entered:
            raise ConfigError("a transaction is entered once: call transaction() for each block")
        self._entered = True
        return self._block


def _table_of(table: Any) -> Any:
    is_model = isinstance(table, type) and issubclass(table, Model)
    return table._meta.db_table if is_model else table


@contextmanager
def _given_back(block: AbstractContextManager[Any]) -> Iterator[Any]:
    """Outside a run, the block's thread ends with it."""
    with nullcontext() if current_run.get() else _giving_back(), block as conn:
        yield conn


@contextmanager
def _giving_back() -> Iterator[None]:
    """Close the connections that the block opens, of any alias, as the end of a request does."""
    before = [conn for conn in connections.all(initialized_only=True) if conn.connection]
    try:
        yield
    finally:
        for conn in connections.all(initialized_only=True):
            if conn not in before:
                with suppress(Error):
                    conn.close()


def _fencing(alias: str) -> tuple[Connector, Right] | None:
    if not (run := current_run.get()):
        return None
    for fence in run.term.fences:
        if isinstance(fence, DjangoFence) and fence._using == alias:
            right = fence._implicit_right()
            assert right
            return fence._database.connector(), right
    _warn_once(run.term.stamp.election, alias)
    return None


@cache
def _warn_once(election: str, alias: str) -> None:
    advice = f"if it writes there, add DjangoFence({alias!r}) to the election's fences"
    report(WARNING, "alias not fenced", {"election": election, "alias": alias, "advice": advice})


def _fenced(connection: Any, **_: object) -> FencedConnection:
    """Give a connection our wrapper for good: any thread may come to do a run's work.

    It goes first, because the end of an `execute_wrapper()` block removes whichever is last.
    """
    for wrapper in connection.execute_wrappers:
        if isinstance(wrapper, FencedConnection):
            return wrapper
    connection.execute_wrappers.insert(0, fenced := FencedConnection(connection, _fencing))
    return fenced


connection_created.connect(_fenced)
