"""An engine, and what each kind of database must supply so that its transactions can be fenced."""

import asyncio
import inspect
import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from sqlalchemy import URL, Connection, Engine, Insert, Table, exc
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.util import await_only

from coordinator._errors import ConfigError, CoordinatorError, NotRun, StaleToken, Unavailable
from coordinator._model import Stamp
from coordinator._sql import statements
from coordinator._sql.guard import Guard, enclosing, exempt, guarded, guards
from coordinator._sql.schema import APPLIED, FORMAT, MIGRATIONS, PARTS, Migration, path
from coordinator._sql.statements import FAILURES, Conn, reason

T = TypeVar("T")

WAIT = 30
"""Seconds to wait for a pooled connection, or for SQLite's write lock."""
PATIENCE, COMMIT_PATIENCE = 15.0, 60.0
"""Seconds that a statement of ours may go unanswered. COMMIT also runs the user's triggers."""
SETTLE = 5.0
"""Seconds spent finding out whether a COMMIT landed."""
RECHECK = 30.0
"""Seconds after which a migration that was missing is looked for, and tried, again."""

_SCHEMA = re.compile(r"\w{1,63}", re.ASCII)
_WRITE = "SELECT, INSERT, UPDATE, DELETE"


class Right(ABC):
    """The right to write: a term's, or that of one delivery of a message."""

    params: Mapping[str, Any]
    holds: ClassVar[str]
    """A query that finds a row only while the right is held."""
    enter: str
    """The same as a call of a stored function, which also locks the right."""
    writers = ""
    """On MySQL, the name by which the next holder finds the transactions under this right."""
    entering = ""
    """The same for those that have not passed their check, under this right or an earlier one."""
    locked_last: ClassVar[bool] = False
    """Whether the right is locked only as a transaction ends, so that it can be taken meanwhile."""

    @abstractmethod
    def check(self) -> None:
        """Raise if this process itself knows that the right has ended."""

    @abstractmethod
    def refused(self) -> StaleToken: ...

    def time_left(self) -> float:
        """Seconds until a transaction under this right loses its connection."""
        return math.inf

    @abstractmethod
    def drops_writes(self) -> bool:
        """Whether the user's own writes are an undo replay's, and so must not commit."""

    def leave(self, db: "Connector", conn: Conn) -> str | None:
        """Do a transaction's last work. Returns a stored procedure's call, to check the right."""
        return None

    def committed(self) -> None:
        """Hear that a transaction has committed."""
        return None


def entering_of(stamp: Stamp) -> str:
    return f"{stamp.namespace}/{stamp.election}"


def writers_of(stamp: Stamp) -> str:
    return f"{entering_of(stamp)}/{stamp.token}/{stamp.term}"


class Connector(ABC):
    """Each kind of database has one subclass, in a module of its own, which `engines.KINDS` lists.

    A fenced transaction is `begin`, `enter`, the user's statements, `leave` and `commit`. A
    framework that begins and commits its own needs only `enter` and `leave`, and the guard's
    `before_rollback` and `restore`.
    """

    dialect: ClassVar[str]
    now: ClassVar[str]
    """The database's clock in milliseconds, which `{now}` stands for in our statements."""
    skip_locked: ClassVar[str]
    upsert: ClassVar[str] = "ON CONFLICT ({key}) DO UPDATE SET"
    one_writer: ClassVar[bool] = False
    has_schemas: ClassVar[bool] = False

    def __init__(self, engine: Engine, name: str, identity: object, schema: str | None) -> None:
        if schema is not None and not (self.has_schemas and _SCHEMA.fullmatch(str(schema))):
            raise ConfigError(
                f"bad schema {schema!r:.200} for '{name}': only PostgreSQL takes one, of up to 63 "
                "letters, digits and underscores"
            )
        self.schema = schema
        self.engine, self.guarded, self.name = engine, guarded(engine), name
        self.identity = identity
        """Transactions on equal identities would wait for each other if they were nested."""
        self.aio = engine.dialect.is_async
        self.driver_error: type[Exception] = engine.dialect.loaded_dbapi.Error
        self.failures: tuple[type[Exception], ...] = (*FAILURES, *self._login_errors())
        """What connecting, or a statement of ours, can raise."""
        self._async_engine = AsyncEngine(engine) if self.aio else None
        self._prepared_until: dict[str, float] = {}
        self._obstacles: dict[str, str | None] = {}
        """For each migration that has been looked for: what to do, or None if it can be used."""

    @staticmethod
    @abstractmethod
    def configure(url: URL, *, aio: bool) -> tuple[URL, dict[str, Any]]:
        """The URL, with its driver, and the `connect_args` for an engine of our own."""

    @staticmethod
    def file_of(url: URL) -> Path | None:
        return None

    @abstractmethod
    def begin(self, conn: Connection, guard: Guard) -> None:
        """Make the driver's next statements one transaction, even if it is set to autocommit."""

    @abstractmethod
    def enter(self, guard: Guard, right: Right) -> None:
        """Send a transaction's first statements, or raise `right.refused()`.

        They lock the right until the transaction ends, and have the database refuse to commit
        before `leave`. This sets `guard.intact`, and calls `guard.watch()`.
        """

    @abstractmethod
    def leave(self, guard: Guard, right: Right) -> None:
        """Send a transaction's last statements, and set `guard.committing`."""

    def join(self, guard: Guard, right: Right) -> None:
        """As `enter`, for a transaction that its framework will commit without warning.

        The caller must call `guard.verify` before each statement, the first one too.
        """
        self.enter(guard, right)
        self.leave(guard, right)

    def autocommits(self, conn: Connection) -> bool:
        """Whether the driver would commit the next statement by itself."""
        return conn.dialect.detect_autocommit_setting(statements.dbapi_of(conn))

    def commit(self, conn: Connection) -> None:
        conn.commit()

    def rollback(self, conn: Connection) -> None:
        conn.rollback()
        conn.connection.rollback()  # SQLAlchemy sends nothing if it believes that none is open.

    @abstractmethod
    def committed(self, guard: Guard) -> bool:
        """Whether a COMMIT that raised nothing found the transaction still alive."""

    def landed(self, guard: Guard) -> bool | None:
        """After a connection was lost during COMMIT: whether it committed, if that is known."""
        return None

    @abstractmethod
    def refused_commit(self, error: BaseException) -> bool:
        """Whether this is the database refusing a commit before `leave`."""

    @abstractmethod
    def atomic(self, conn: Connection, *, write: bool) -> AbstractContextManager[None]:
        """Surround statements of our own, of which a server may commit each by itself."""

    @abstractmethod
    def insert_new(self, table: Table, key: list[str]) -> Insert:
        """An INSERT that does nothing if a row has the same values in these columns."""

    @abstractmethod
    def raise_fence(self, stamp: Stamp, timeout: float, *, adopt: bool) -> Stamp: ...

    @abstractmethod
    def has_table(self, conn: Conn, table: str) -> bool: ...

    @abstractmethod
    def may_use(self, conn: Conn, table: str, privileges: str) -> bool:
        """Whether this role has each of these privileges, which commas separate."""

    @abstractmethod
    def create(self, conn: Conn, part: str) -> None:
        """Run a part's file, although another process may be doing the same."""

    @abstractmethod
    def apply(self, conn: Conn, migration: Migration) -> None:
        """Run a migration's file, whole or not at all, and without holding up others for long."""

    @abstractmethod
    def passing(self, error: BaseException) -> bool:
        """Whether this is a clash with another transaction, which trying again may avoid."""

    def within(self, conn: Conn, seconds: float | None = None) -> AbstractContextManager[None]:
        """Break a connection that is still in this block after `seconds`, or else `PATIENCE`."""
        return nullcontext()

    def one_session(self, conn: Conn) -> AbstractContextManager[None]:
        """Inside `alone`: have a pooler send each statement of this block, whole, to one server."""
        return nullcontext()

    def end_remains(self, guard: Guard) -> None:
        """End what the server may still hold open of a transaction whose connection we broke."""
        return None

    def limit_lock_waits(self, conn: Conn) -> None:
        """For the rest of this transaction."""
        return None

    def protect(self, table: str | Table, on: bool) -> None:
        raise ConfigError(
            f"only PostgreSQL and MySQL can protect a table, and '{self.name}' is neither"
        )

    def storable(self, words: str) -> str:
        """An error's words, escaped where the database's encoding could lack their characters."""
        return words

    def _login_errors(self) -> tuple[type[Exception], ...]:
        """Those of the driver's that SQLAlchemy may not wrap."""
        return ()

    def _connect(self) -> Connection:
        return self.engine.connect()

    def execute(self, conn: Conn, sql: str, /, **params: Any) -> Any:
        sql = sql.format(now=self.now, skip_locked=self.skip_locked)
        return statements.execute(self.engine.dialect, conn, sql, params)

    def send(self, conn: Conn, sql: str) -> Any:
        return statements.send(self.engine.dialect, conn, sql)

    @contextmanager
    def alone(self, *, write: bool = True, spare: bool = False) -> Iterator[Connection]:
        """A connection for our own statements. A `spare` one never waits for the pool."""
        if write and self.one_writer and enclosing(self.identity):
            raise ConfigError(
                f"a transaction on '{self.name}' is open here, and SQLite has one writer at a "
                "time: pass its `tx`, or do this after its block"
            )
        try:
            connect = self._spare if spare else self._connect
            with connect() as conn, self.atomic(conn, write=write):
                exempt.add(conn)
                yield conn
        except self.failures as error:
            raise self.explain(error) from error

    def repeatably(self, work: Callable[[Connection], T]) -> T:
        """As in `alone`, for statements that it does no harm to send twice."""
        with self.alone() as conn:
            return work(conn)

    @contextmanager
    def _spare(self) -> Iterator[Connection]:
        # Only the engine's own pool makes others wait while the first connection sets it up.
        if getattr(self.engine.dialect, "default_isolation_level", None) is None:
            self.engine.connect().close()
        pool = self.engine.pool.recreate()
        try:
            try:
                pooled = pool.connect()
            except self.driver_error as error:
                raise exc.OperationalError(None, None, error) from None
            with Connection(self.engine, pooled) as conn:
                yield conn
        finally:
            pool.dispose()

    def install(self, conn: Conn, part: str) -> None:
        """Create whatever tables are missing, and refuse those of a later release."""
        if not self.has_table(conn, PARTS["base"]):
            self.create(conn, "base")
        found = self.execute(conn, "SELECT max(version) FROM coordinator_format").scalar()
        if (found or 0) > FORMAT:
            raise ConfigError(
                f"the coordinator tables in '{self.name}' have format {found}, and this release "
                f"knows only {FORMAT}: upgrade coordinator"
            )
        if not self.has_table(conn, PARTS[part]):
            self.create(conn, part)

    def prepare(self, part: str) -> None:
        """Install and migrate a part. Once that is done, this does no I/O."""
        until = self._prepared_until.get(part)
        if until is None or (time.monotonic() >= until and not enclosing(self.identity)):
            with self.alone(spare=True) as conn:
                self.install(conn, part)
            with self.alone(write=False, spare=True) as conn:
                self.migrate(conn, part)

    def migrate(self, conn: Connection, part: str) -> None:
        """Apply what this role can to an installed part, and note what is left."""
        obstacle = None
        for migration in MIGRATIONS:
            if migration.part in ("base", part):
                if obstacle:
                    obstacle += f"; then {self._by_hand(migration)}"
                else:
                    obstacle = self._obstacle(conn, migration)
                self._obstacles[migration.name] = obstacle
        self._prepared_until[part] = time.monotonic() + RECHECK if obstacle else math.inf

    def migrated(self, name: str) -> bool:
        """Whether a migration could be used when `prepare`, or a raise, last looked."""
        return name in self._obstacles and self._obstacles[name] is None

    def missing(self, name: str) -> str:
        """What to do about a migration that cannot be used."""
        (migration,) = (each for each in MIGRATIONS if each.name == name)
        remedy = self._obstacles.get(name) or self._by_hand(migration)
        return f"'{self.name}' lacks the migration {name}: {remedy}"

    def _obstacle(self, conn: Connection, migration: Migration) -> str | None:
        exists = self.has_table(conn, APPLIED)
        if exists and not self.may_use(conn, APPLIED, "SELECT"):
            return f"{_grants(migration)}, after applying {path(self.dialect, migration.file)} once"
        if not (exists and self._listed(conn, migration)):
            try:
                with self.atomic(conn, write=True):
                    self.apply(conn, migration)
            except exc.DBAPIError as error:
                if conn.invalidated:
                    raise
                if not self._applied(conn, migration):  # Or else another node was first.
                    return f"{self._by_hand(migration)} (this node could not: {reason(error)})"
        if all(self.may_use(conn, table, _WRITE) for table in migration.tables):
            return None
        return _grants(migration)

    def _applied(self, conn: Connection, migration: Migration) -> bool:
        return (
            self.has_table(conn, APPLIED)
            and self.may_use(conn, APPLIED, "SELECT")
            and self._listed(conn, migration)
        )

    def _listed(self, conn: Connection, migration: Migration) -> bool:
        query = f"SELECT 1 FROM {APPLIED} WHERE name = :name"
        return bool(self.execute(conn, query, name=migration.name).all())

    def _by_hand(self, migration: Migration) -> str:
        apply = f"apply {path(self.dialect, migration.file)}"
        return apply if self.file_of(self.engine.url) else f"{apply}, and {_grants(migration)}"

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

    def lend(self, conn: Conn) -> Any:
        """A fenced transaction's connection, as the user's code is to see it."""
        guards[conn].lent = True
        if self._async_engine and isinstance(conn, Connection):
            return AsyncConnection(self._async_engine, conn)
        return conn

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run the user's function to its end."""
        result = function(*args)
        if not inspect.isawaitable(result):
            return result
        if self.aio:
            return await_only(result)
        if inspect.iscoroutine(result):
            result.close()
        raise NotRun(
            f"{getattr(function, '__name__', 'the function')} returned an awaitable to sync code, "
            "so its work was not done: declare it with `async def`, and call it from asyncio"
        )


def _grants(migration: Migration) -> str:
    tables = "".join(f" and {_WRITE} on {table}" for table in migration.tables)
    return f"grant this role SELECT on {APPLIED}{tables}"
