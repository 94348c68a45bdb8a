"""SQLAlchemy engines: made from a URL, or checked when they are the user's own."""

import re
from pathlib import Path

from sqlalchemy import URL, Engine, create_engine, make_url
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.pool import SingletonThreadPool, StaticPool

from coordinator._address import redact
from coordinator._errors import ConfigError, how_to_install
from coordinator._sql.connector import WAIT, Connector
from coordinator._sql.mysql import MySqlConnector
from coordinator._sql.postgresql import PostgresConnector
from coordinator._sql.postgresql_urls import with_several_hosts
from coordinator._sql.sqlite import SqliteConnector

KINDS: dict[str, type[Connector]] = {
    "postgresql": PostgresConnector,
    "mysql": MySqlConnector,
    "mariadb": MySqlConnector,
    "sqlite": SqliteConnector,
}
POOL = 32
"""Connections at most, for sync code and for each event loop. Half of them are kept open."""

_EXAMPLES = (
    "use postgresql://user@host/database, mysql://user@host/database or sqlite:///file.db, "
    "or pass a SQLAlchemy engine"
)
_EXTRAS = {"psycopg": "postgres", "pymysql": "mysql", "asyncmy": "mysql"}
# An '@' that leaves it unclear where the password ends: a second one, or one in `?password=`.
_STRAY_AT = re.compile(r"[^:]*://[^:/]*:(?:[^@]*@[^=]*@|[^@]*[?&]\w*password=[^@]*@)")


def shown(url: URL) -> str:
    return redact(url.set(drivername=url.get_backend_name()).render_as_string())


def parse(given: object) -> URL:
    if not isinstance(given, str | URL):
        raise ConfigError(f"a database cannot be a {type(given).__name__}: {_EXAMPLES}")
    # The driver would quote the tail of such a password in its errors, as a host's name.
    stray = isinstance(given, str) and _STRAY_AT.match(given)
    try:
        several = isinstance(given, str) and not stray and with_several_hosts(given.strip())
        url = several or make_url(given.strip() if isinstance(given, str) else given)
    except (ArgumentError, ValueError):
        raise ConfigError(f"bad database URL '{redact(str(given))}': {_EXAMPLES}") from None
    name = url.drivername.lower()
    url = url.set(drivername="postgresql" if name == "postgres" else name)
    if (url.host or "," in url.query.get("host", "")) and (
        stray or "@" in f"{url.host}{url.database}"
    ):
        raise ConfigError(
            f"bad database URL '{redact(str(given))}': percent-encode '@' in the password as %40"
        )
    if (path := file_of(url)) and "uri" not in url.query:
        return url.set(database=str(path))  # A later chdir must not move the database.
    return url


def file_of(url: URL) -> Path | None:
    """The file of a database that has one. An unknown kind of database is refused."""
    if url.get_backend_name() not in KINDS:
        raise ConfigError(f"'{shown(url)}' is not PostgreSQL, MySQL or SQLite: {_EXAMPLES}")
    try:
        return KINDS[url.get_backend_name()].file_of(url)
    except ConfigError as error:
        raise ConfigError(f"'{shown(url)}' {error}") from None


def check(engine: Engine) -> None:
    if isinstance(engine.pool, StaticPool | SingletonThreadPool):
        raise ConfigError(
            f"the engine for '{shown(engine.url)}' has a {type(engine.pool).__name__}, which lets "
            "transactions share a connection: use SQLAlchemy's default pool"
        )


def create(url: URL, *, aio: bool) -> Engine:
    """An engine of our own. For asyncio this is the sync core of an `AsyncEngine`."""
    pool = {"pool_size": POOL // 2, "max_overflow": POOL // 2, "pool_timeout": WAIT}
    try:
        url, arguments = KINDS[url.get_backend_name()].configure(url, aio=aio)
        if aio:
            return create_async_engine(url, connect_args=arguments, **pool).sync_engine
        return create_engine(url, connect_args=arguments, **pool)
    except ConfigError as error:
        raise ConfigError(f"bad database URL '{shown(url)}': {error}") from None
    except ImportError as error:
        driver = url.get_driver_name()
        fix = how_to_install(_EXTRAS[driver]) if driver in _EXTRAS else f"pip install {driver}"
        raise ConfigError(f"'{shown(url)}' needs {driver}: {fix}") from error
    except (ArgumentError, ValueError):
        raise ConfigError(f"bad option in database URL '{shown(url)}': {_EXAMPLES}") from None
