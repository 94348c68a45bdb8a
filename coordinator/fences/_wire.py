"""Sending our few hot statements to PostgreSQL in as few round trips as the driver allows.

Through SQLAlchemy, the fence's two statements would cost as much as a small transaction's own.
With psycopg they ride along with BEGIN and COMMIT instead, straight through libpq.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from sqlalchemy import Connection, exc
from sqlalchemy.util import await_only

_IDLE, _FATAL_ERROR = 0, 7  # libpq's PQTRANS_IDLE and PGRES_FATAL_ERROR


def literal(value: str) -> str:
    return "E'" + value.replace("\\", "\\\\").replace("'", "''") + "'"


def send(
    conn: Connection, statements: Sequence[str], *, begin: bool = False, commit: bool = False
) -> Sequence[Any] | None:
    """Run statements, and return the first row that any gives. Its values may come as text."""
    if conn.dialect.driver != "psycopg":
        plain = {"no_parameters": True}
        results = [conn.exec_driver_sql(sql, execution_options=plain) for sql in statements]
        rows = [result.first() for result in results if result.returns_rows]
        return rows[0] if rows else None

    driver: Any = conn.connection.driver_connection
    script = ";".join(statements)
    if begin and driver.pgconn.transaction_status == _IDLE:
        script = f"{_begin(driver)};{script}"
    if commit:
        script += ";COMMIT"
    try:
        if conn.dialect.is_async:
            return _first_row(driver, await_only(_exchange_async(driver, script.encode())))
        return _first_row(driver, _exchange(driver, script.encode()))
    except conn.dialect.loaded_dbapi.Error as error:
        if driver.closed:
            # When SQLAlchemy sees the loss for itself, it also drops the pool's other connections.
            with suppress(exc.DBAPIError):
                conn.exec_driver_sql("SELECT")
        base = conn.dialect.loaded_dbapi.Error
        raise exc.DBAPIError.instance(None, None, error, base, dialect=conn.dialect) from error
    except BaseException:
        conn.invalidate()  # Interrupted or cancelled, with a reply still to come.
        raise


def still_open(conn: Connection) -> Callable[[], bool]:
    """A way to ask, with no I/O, whether the server last said that a transaction is open."""
    driver: Any = conn.connection.driver_connection
    match conn.dialect.driver:
        case "psycopg":
            return lambda: driver.pgconn.transaction_status != _IDLE
        case "psycopg2":
            return lambda: driver.info.transaction_status != _IDLE
        case "asyncpg":
            return lambda: driver.is_closed() or driver.is_in_transaction()
    return lambda: True


def _begin(driver: Any) -> str:
    words = "BEGIN"
    if driver.isolation_level is not None:
        words += " ISOLATION LEVEL " + driver.isolation_level.name.replace("_", " ")
    return words + " READ ONLY" if driver.read_only else words


def _exchange(driver: Any, script: bytes) -> Any:
    with driver.lock:
        driver.pgconn.send_query(script)
        return driver.wait(_psycopg().generators.execute(driver.pgconn))


async def _exchange_async(driver: Any, script: bytes) -> Any:
    async with driver.lock:
        driver.pgconn.send_query(script)
        return await driver.wait(_psycopg().generators.execute(driver.pgconn))


@cache
def _psycopg() -> Any:
    import psycopg.generators

    return psycopg


def _first_row(driver: Any, results: Sequence[Any]) -> Sequence[str | None] | None:
    for result in results:
        if result.status == _FATAL_ERROR:
            raise _psycopg().errors.error_from_result(result, driver.info.encoding)
    for result in results:
        if result.ntuples:
            return [_text(driver, result.get_value(0, column)) for column in range(result.nfields)]
    return None


def _text(driver: Any, value: bytes | None) -> str | None:
    if value is None:
        return None
    return value.decode("ascii" if value.isascii() else driver.info.encoding)
