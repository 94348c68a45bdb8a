"""Sending our few hot statements to PostgreSQL in as few round trips as the driver allows.

Through SQLAlchemy, the fence's two statements would cost as much as a small transaction's own.
With psycopg they ride along with BEGIN and COMMIT instead, straight through libpq.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from sqlalchemy import Connection, Dialect, PoolProxiedConnection, exc
from sqlalchemy.util import await_only

_IDLE, _ROWS, _FATAL_ERROR = 0, 2, 7  # libpq's PQTRANS_IDLE, PGRES_TUPLES_OK, PGRES_FATAL_ERROR


def literal(value: str) -> str:
    return "E'" + value.replace("\\", "\\\\").replace("'", "''") + "'"


class Wire:
    """What we know of one connection to the server, for as long as the pool keeps it."""

    epoch: str | None = None
    """Which life of the server it is connected to."""
    suspended_autocommit = False

    def __init__(self, pooled: PoolProxiedConnection, dialect: Dialect) -> None:
        self.dbapi: Any = pooled.dbapi_connection
        self._driver: Any = pooled.driver_connection
        self._dialect = dialect

    def still_open(self) -> bool:
        """Whether the server last said that a transaction is open."""
        match self._dialect.driver:
            case "psycopg2":
                return bool(self._driver.info.transaction_status != _IDLE)
            case "asyncpg":
                return bool(self._driver.is_closed() or self._driver.is_in_transaction())
        return bool(getattr(self._driver, "_in_transaction", True))  # pg8000

    def send(self, conn: Connection, script: Sequence[str]) -> str | None:
        """Run statements, of which at most one gives a value, and return that text."""
        value = None
        for sql in script:
            result = conn.exec_driver_sql(sql, execution_options={"no_parameters": True})
            if result.returns_rows:
                value = result.scalar()
        return value

    def begin(self, conn: Connection, script: Sequence[str]) -> str | None:
        """Start a transaction with these statements."""
        conn.begin()
        return self.send(conn, script)

    def commit(self, conn: Connection, script: Sequence[str]) -> None:
        """End the transaction with these statements, on SQLAlchemy's behalf."""
        self.send(conn, script)
        self.dbapi.commit()


class Libpq(Wire):
    def __init__(self, pooled: PoolProxiedConnection, dialect: Dialect) -> None:
        from psycopg.errors import error_from_result
        from psycopg.generators import execute

        super().__init__(pooled, dialect)
        self._pgconn = self._driver.pgconn
        self._results, self._error = execute, error_from_result

    def still_open(self) -> bool:
        return bool(self._pgconn.transaction_status != _IDLE)

    def begin(self, conn: Connection, script: Sequence[str]) -> str | None:
        conn.begin()
        sql = ";".join(script)
        if self._pgconn.transaction_status == _IDLE:
            level = self._driver.isolation_level
            mode = "" if level is None else " ISOLATION LEVEL " + level.name.replace("_", " ")
            sql = f"BEGIN{mode}{' READ ONLY' if self._driver.read_only else ''};{sql}"
        try:
            return self.exchange(sql)
        except BaseException as error:
            self.fail(conn, error)

    def commit(self, conn: Connection, script: Sequence[str]) -> None:
        self.exchange(";".join(script) + ";COMMIT")

    def exchange(self, sql: str) -> str | None:
        """One round trip. Unless SQLAlchemy is the caller, what it raises must go to `fail`."""
        driver = self._driver
        if self._dialect.is_async:
            results = await_only(self._exchange_async(sql))
        else:
            with driver.lock:
                self._pgconn.send_query(sql.encode())
                results = driver.wait(self._results(self._pgconn))
        value: bytes | None = None
        for result in results:
            if (status := result.status) == _ROWS:
                value = result.get_value(0, 0)
            elif status == _FATAL_ERROR:
                raise self._error(result, driver.info.encoding)
        if value is None:
            return None
        return value.decode("ascii" if value.isascii() else driver.info.encoding)

    async def _exchange_async(self, sql: str) -> Any:
        async with self._driver.lock:
            self._pgconn.send_query(sql.encode())
            return await self._driver.wait(self._results(self._pgconn))

    def fail(self, conn: Connection, error: BaseException) -> NoReturn:
        """Treat an error of `exchange` as SQLAlchemy would have."""
        base = self._dialect.loaded_dbapi.Error
        if not isinstance(error, base):
            conn.invalidate()  # Interrupted or cancelled, with a reply still to come.
            raise error
        if self._driver.closed:
            # When SQLAlchemy sees the loss for itself, it also drops the pool's other connections.
            with suppress(exc.DBAPIError):
                conn.exec_driver_sql("SELECT")
        raise exc.DBAPIError.instance(None, None, error, base, dialect=self._dialect) from error


def wire_of(pooled: PoolProxiedConnection, dialect: Dialect) -> Wire:
    wire: Wire | None = pooled.info.get("coordinator")
    if wire is None or wire.dbapi is not pooled.dbapi_connection:
        kind = Libpq if dialect.driver == "psycopg" else Wire
        wire = pooled.info["coordinator"] = kind(pooled, dialect)
    return wire
