"""SQLAlchemy engines: made from a URL, or checked when they are the user's own."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL, Engine, create_engine, make_url
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.pool import SingletonThreadPool, StaticPool

from coordinator._address import redact
from coordinator._errors import ConfigError

POOL = 32
"""Connections at most, for sync code and for each event loop. Half of them are kept open."""
WAIT = 30
"""Seconds to wait for one of them, or for SQLite's write lock."""

_EXAMPLES = "use postgresql://user@host/database or sqlite:///file.db, or pass a SQLAlchemy engine"
# An '@' that leaves it unclear where the password ends: a second one, or one in `?password=`.
_STRAY_AT = re.compile(r"[^:]*://[^:/]*:(?:[^@]*@[^=]*@|[^@]*[?&]\w*password=[^@]*@)")
# With these, a server that has vanished is an error within about half a minute.
_LIBPQ = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
}


def shown(url: URL) -> str:
    return redact(url.set(drivername=url.get_backend_name()).render_as_string())


def parse(given: object) -> URL:
    if not isinstance(given, str | URL):
        raise ConfigError(f"a database cannot be a {type(given).__name__}: {_EXAMPLES}")
    try:
        url = make_url(given.strip() if isinstance(given, str) else given)
    except (ArgumentError, ValueError):
        raise ConfigError(f"bad database URL '{redact(str(given))}': {_EXAMPLES}") from None
    name = url.drivername.lower()
    url = url.set(drivername="postgresql" if name == "postgres" else name)
    # The driver would quote the tail of such a password in its errors, as a host's name.
    stray = isinstance(given, str) and _STRAY_AT.match(given)
    if url.host and (stray or "@" in f"{url.host}{url.database}"):
        raise ConfigError(
            f"bad database URL '{redact(str(given))}': percent-encode '@' in the password as %40"
        )
    if (path := file_of(url)) and "uri" not in url.query:
        return url.set(database=str(path))  # A later chdir must not move the database.
    return url


def file_of(url: URL) -> Path | None:
    """The SQLite file, or None for PostgreSQL. Any other database is refused."""
    if url.get_backend_name() == "postgresql":
        return None
    if url.get_backend_name() != "sqlite":
        raise ConfigError(f"'{shown(url)}' is neither PostgreSQL nor SQLite: {_EXAMPLES}")
    name = url.database or ""
    if "uri" in url.query:
        name = unquote(urlsplit(name).path)
    if url.host or name in ("", ":memory:") or url.query.get("mode") == "memory":
        raise ConfigError(
            f"'{shown(url)}' names no file that other processes can share: write "
            "sqlite:///relative.db or sqlite:////absolute.db"
        )
    return Path(name).resolve()


def check(engine: Engine) -> None:
    if isinstance(engine.pool, StaticPool | SingletonThreadPool):
        raise ConfigError(
            f"the engine for '{shown(engine.url)}' has a {type(engine.pool).__name__}, which lets "
            "transactions share a connection: use SQLAlchemy's default pool"
        )


def create(url: URL, *, aio: bool) -> Engine:
    """An engine of our own. For asyncio this is the sync core of an `AsyncEngine`."""
    options: dict[str, Any] = {"pool_size": POOL // 2, "max_overflow": POOL // 2}
    backend, _, driver = url.drivername.partition("+")
    if backend == "sqlite":
        driver, defaults = "aiosqlite" if aio else "pysqlite", {"timeout": str(WAIT)}
    else:
        # A driver that the URL names serves the world that it can, and psycopg the other.
        if driver not in (("asyncpg",) if aio else ("psycopg2", "pg8000")):
            driver = "psycopg"
        defaults = _LIBPQ if driver.startswith("psycopg") else {}
    url = url.set(drivername=f"{backend}+{driver}", query={**defaults, **url.query})
    try:
        if aio:
            return create_async_engine(url, pool_timeout=WAIT, **options).sync_engine
        return create_engine(url, pool_timeout=WAIT, **options)
    except ImportError as error:
        fix = "'fenced-coordinator[postgres]'" if driver == "psycopg" else driver
        raise ConfigError(f"'{shown(url)}' needs {driver}: pip install {fix}") from error
    except (ArgumentError, ValueError):
        raise ConfigError(f"bad option in database URL '{shown(url)}': {_EXAMPLES}") from None
