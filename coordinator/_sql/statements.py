"""Our statements, on a connection of SQLAlchemy's or of another framework's.

They name their parameters as `:name`. Whoever sends them, they fail with SQLAlchemy's errors.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Protocol, TypeAlias

from sqlalchemy import Connection, Dialect, exc, text
from sqlalchemy.dialects import sqlite

from coordinator._model import printable

FAILURES = (exc.DBAPIError, exc.TimeoutError, OSError)
"""What talking to a database can raise. asyncpg lets the socket's own errors through."""

_text = cache(text)


class Borrowed(Protocol):
    """Another framework's connection, such as Django's. Its cursors take `%s` parameters."""

    connection: Any
    """The driver's own."""

    def ensure_connection(self) -> None: ...

    def cursor(self) -> Any: ...


Conn: TypeAlias = Connection | Borrowed


class Rows(list[Any]):
    """What a borrowed connection answers: as much of SQLAlchemy's `Result` as we use."""

    rowcount: int

    def all(self) -> list[Any]:
        return self

    def first(self) -> Any:
        return self[0] if self else None

    def one(self) -> Any:
        return self[0]

    def scalar(self) -> Any:
        return self[0][0] if self else None


def execute(dialect: Dialect, conn: Conn, sql: str, params: Mapping[str, Any]) -> Any:
    """Through the framework, whose listeners see the statement but cannot disguise its error."""
    try:
        if isinstance(conn, Connection):
            return conn.execute(_text(sql), params)
        statement, names = _positional(sql)
        with conn.cursor() as cursor:
            cursor.execute(statement, [params[name] for name in names])
            rows = Rows(cursor.fetchall() if cursor.description else ())
            rows.rowcount = cursor.rowcount
        return rows
    except Exception as error:
        cause = error.__cause__
        if isinstance(error, exc.DBAPIError) or not isinstance(cause, dialect.loaded_dbapi.Error):
            raise
        raise _wrapped(dialect, conn, cause) from cause


def send(dialect: Dialect, conn: Conn, sql: str) -> Any:
    """Straight to the driver, as it is spelt and unseen by listeners. Returns its first value."""
    with driver_errors(dialect, conn):
        cursor = dbapi_of(conn).cursor()
        cursor.execute(sql)
        row = cursor.fetchone() if cursor.description else None
        cursor.close()
    return row[0] if row else None


@contextmanager
def driver_errors(dialect: Dialect, conn: Conn) -> Iterator[None]:
    """Treat what the driver raises in the block as SQLAlchemy would have."""
    try:
        yield
    except dialect.loaded_dbapi.Error as error:
        if isinstance(conn, Connection) and dialect.is_disconnect(error, dbapi_of(conn), None):
            # When SQLAlchemy sees the loss for itself, it also drops the pool's other connections.
            with suppress(Exception):
                conn.exec_driver_sql("SELECT 1")
            conn.invalidate()
        raise _wrapped(dialect, conn, error) from error
    except BaseException:
        if isinstance(conn, Connection):
            conn.invalidate()  # Interrupted or cancelled, with a reply still to come.
        raise


def dbapi_of(conn: Conn) -> Any:
    """The DB-API connection. For asyncio it is SQLAlchemy's blocking adapter."""
    if isinstance(conn, Connection):
        return conn.connection.dbapi_connection
    conn.ensure_connection()
    return conn.connection


def driver_of(conn: Conn) -> Any:
    return conn.connection.driver_connection if isinstance(conn, Connection) else dbapi_of(conn)


def origin(error: BaseException) -> Any:
    """The driver's error behind SQLAlchemy's, or behind another framework's."""
    return error.orig if isinstance(error, exc.DBAPIError) else error.__cause__ or error


def reason(error: BaseException) -> str:
    """The driver's own words, without the statement and its parameters."""
    cause = error.orig if isinstance(error, exc.DBAPIError) else error
    return printable(str(cause).strip().partition("\n")[0] or type(cause).__name__)


def _wrapped(dialect: Dialect, conn: Conn, error: BaseException) -> exc.DBAPIError:
    refused = isinstance(error, dialect.loaded_dbapi.ProgrammingError)
    lost = isinstance(conn, Connection) and conn.invalidated
    kind = exc.ProgrammingError if refused else exc.OperationalError
    return kind(None, None, error, connection_invalidated=lost)


@cache
def _positional(sql: str) -> tuple[str, list[str]]:
    compiled = text(sql).compile(dialect=sqlite.dialect(paramstyle="format"))
    return str(compiled), list(compiled.positiontup or ())
