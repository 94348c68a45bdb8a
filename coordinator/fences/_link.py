"""An engine, and what PostgreSQL and SQLite must each supply to fence its transactions."""

import asyncio
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, ClassVar

from sqlalchemy import (
    Connection,
    Dialect,
    Engine,
    Pool,
    PoolProxiedConnection,
    TextClause,
    exc,
    text,
)
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.util import await_only

from coordinator._errors import ConfigError, CoordinatorError, StaleToken, Unavailable
from coordinator._model import Stamp, printable
from coordinator.fences._guard import Guarded, enclosing, mute_error_listeners

FORMAT = 1
TABLES = {"base": "coordinator_run", "fence": "coordinator_fence", "queue": "coordinator_message"}
"""The files in ddl/, each with the table which shows that it has been applied."""

FAILURES = (exc.DBAPIError, exc.TimeoutError, OSError)
"""What talking to a database can raise. asyncpg lets the socket's own errors through."""


class Right(ABC):
    """The right to write: a term's, or that of one delivery of a message."""

    params: Mapping[str, Any]
    holds: ClassVar[str]
    """A query that finds a row only while the right is held."""
    enter: str
    """For PostgreSQL: a statement that locks the right and returns the xid, or raises CF001."""

    @abstractmethod
    def check(self) -> None:
        """Raise if this process itself knows that the right has ended."""

    @abstractmethod
    def refused(self) -> StaleToken: ...

    def leave(self, link: "Link", conn: Connection) -> str | None:
        """Do a transaction's last work. PostgreSQL sends the SQL returned along with COMMIT."""
        return None

    def committed(self) -> None:
        """Hear that a transaction has committed."""
        return None


class Link(ABC):
    dialect: ClassVar[str]
    now: ClassVar[str]
    """The database's clock in milliseconds, which `{now}` stands for in our statements."""
    skip_locked: ClassVar[str]

    def __init__(self, engine: Engine, name: str, identity: object) -> None:
        self.engine = engine
        self.name = name
        self.identity = identity
        """Transactions on equal identities would wait for each other if they were nested."""
        self.aio = engine.dialect.is_async
        self._async_engine = AsyncEngine(engine) if self.aio else None
        self._installed: set[str] = set()

    @abstractmethod
    def begin(self, conn: Guarded, right: Right) -> bool:
        """Start a sealed transaction, and say whether the right holds until it ends."""

    @abstractmethod
    def commit(self, conn: Guarded, right: Right) -> None: ...

    @abstractmethod
    def rollback(self, conn: Connection) -> None: ...

    @abstractmethod
    def landed(self, conn: Guarded) -> bool | None:
        """After a connection was lost during COMMIT: whether it committed, if that is known."""

    @abstractmethod
    def atomic(self, conn: Connection, *, write: bool) -> AbstractContextManager[None]:
        """Surround statements of our own, of which PostgreSQL commits each by itself."""

    @abstractmethod
    def raise_fence(self, stamp: Stamp, timeout: float, *, adopt: bool) -> Stamp: ...

    @abstractmethod
    def has_table(self, conn: Connection, table: str) -> bool: ...

    @abstractmethod
    def apply(self, conn: Connection, part: str) -> None:
        """Run one file of ddl/, although another process may be doing the same."""

    @abstractmethod
    def passing(self, error: BaseException) -> bool:
        """Whether this is a clash with another transaction, which trying again may avoid."""

    def execute(self, conn: Connection, sql: str, /, **params: Any) -> Any:
        return conn.execute(_statement(sql, self.now, self.skip_locked), params)

    @contextmanager
    def alone(self, *, write: bool = True, spare: bool = False) -> Iterator[Connection]:
        """A connection for our own statements. A `spare` one never waits for the pool."""
        if write and self.dialect == "sqlite" and enclosing(self.identity):
            raise ConfigError(
                f"a transaction on '{self.name}' is open here, and SQLite has one writer at a "
                "time: pass its `tx`, or do this after its block"
            )
        try:
            with self._spare() if spare else self.engine.connect() as conn:
                mute_error_listeners(conn)
                with self.atomic(conn, write=write):
                    yield conn
        except FAILURES as error:
            raise self.explain(error) from error

    @contextmanager
    def _spare(self) -> Iterator[Connection]:
        # Only the engine's own pool makes others wait while the first connection sets it up.
        if getattr(self.engine.dialect, "default_isolation_level", None) is None:
            self.engine.connect().close()
        pool = self.engine.pool.recreate()
        try:
            with Connection(self.engine, checkout(pool, self.engine.dialect)) as conn:
                yield conn
        finally:
            pool.dispose()

    def install(self, conn: Connection, part: str) -> None:
        """Create whatever tables are missing, and refuse those of a later release."""
        if not self.has_table(conn, TABLES["base"]):
            self.apply(conn, "base")
        found = self.execute(conn, "SELECT max(version) FROM coordinator_format").scalar()
        if (found or 0) > FORMAT:
            raise ConfigError(
                f"the coordinator tables in '{self.name}' have format {found}, and this release "
                f"knows only {FORMAT}: upgrade fenced-coordinator"
            )
        if not self.has_table(conn, TABLES[part]):
            self.apply(conn, part)

    def prepare(self, part: str) -> None:
        if part not in self._installed:
            with self.alone(spare=True) as conn:
                self.install(conn, part)
            self._installed.add(part)

    def ddl(self, part: str) -> str:
        return files(__package__).joinpath(f"ddl/{self.dialect}/{part}.sql").read_text("utf-8")

    def explain(self, error: BaseException) -> CoordinatorError:
        """A failure of our own statements, as one of our own errors."""
        if isinstance(error, exc.TimeoutError):
            return Unavailable(
                f"every pooled connection to '{self.name}' stayed busy: shorten the transactions, "
                "or pass an engine with a larger pool"
            )
        if isinstance(error, exc.ProgrammingError):
            return ConfigError(f"'{self.name}' refused a statement: {reason(error)}")
        return Unavailable(f"cannot use '{self.name}': {reason(error)}")

    def sleep(self, seconds: float) -> None:
        if self.aio:
            await_only(asyncio.sleep(seconds))
        else:
            time.sleep(seconds)

    def face(self, conn: Connection) -> Any:
        """The connection as the user's code is to see it."""
        return AsyncConnection(self._async_engine, conn) if self._async_engine else conn

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run the user's function to its end."""
        result = function(*args)
        if not inspect.isawaitable(result):
            return result
        if self.aio:
            return await_only(result)
        if inspect.iscoroutine(result):
            result.close()
        raise ConfigError(
            f"{getattr(function, '__name__', 'the function')} returned an awaitable to sync code, "
            "so its work was not done: declare it with `async def`, and call it from asyncio"
        )


def checkout(pool: Pool, dialect: Dialect) -> PoolProxiedConnection:
    try:
        return pool.connect()
    except dialect.loaded_dbapi.Error as error:
        raise exc.OperationalError(None, None, error) from None


def reason(error: BaseException) -> str:
    """The driver's own words, without the statement and its parameters."""
    cause = getattr(error, "orig", None) or error
    return printable(str(cause).strip().partition("\n")[0] or type(cause).__name__)


@cache
def _statement(sql: str, now: str, skip_locked: str) -> TextClause:
    return text(sql.format(now=now, skip_locked=skip_locked))
