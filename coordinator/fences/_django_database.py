"""A Django alias as one of our databases, for statements that need a connection of their own."""

from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from sqlalchemy import URL, NullPool, create_engine

from coordinator._errors import ConfigError
from coordinator._sql import engines
from coordinator._sql.database import Database


def database_of(alias: str) -> Database:
    conn = _connection(alias)
    driver = conn.Database.__name__.lower().replace("sqlite3.dbapi2", "pysqlite")
    url = URL.create(f"{conn.vendor}+{driver}", database=str(conn.settings_dict["NAME"]))
    if conn.vendor != "sqlite":
        url = url.set(host=conn.settings_dict["HOST"] or None)
    return Database(create_engine(url, creator=partial(_connect, alias), poolclass=NullPool))


def _connection(alias: str) -> Any:
    """This thread's, which is not opened by asking for it."""
    try:
        if not isinstance(alias, str) or alias not in connections:
            known = ", ".join(map(repr, connections))
            raise ConfigError(f"DATABASES has no alias {alias!r:.200}: use one of {known}")
        conn = connections[alias]
    except ImproperlyConfigured as error:
        raise ConfigError(f"Django cannot set up the alias {alias!r}: {error}") from error
    if conn.vendor not in engines.KINDS:
        raise ConfigError(
            f"the alias {alias!r} uses {conn.settings_dict['ENGINE']}, which cannot be fenced: "
            "use PostgreSQL, MySQL, MariaDB or a SQLite file"
        )
    if conn.vendor == "sqlite" and conn.is_in_memory_db():
        raise ConfigError(
            f"the alias {alias!r} is a SQLite database in memory, which cannot be fenced: give "
            "it a file as NAME, and for tests as TEST['NAME']"
        )
    if not conn.settings_dict["AUTOCOMMIT"]:
        raise ConfigError(
            f"the alias {alias!r} has AUTOCOMMIT off, so a step could not commit by itself: "
            "fence an alias that has it on"
        )
    return conn


def _connect(alias: str) -> Any:
    """Outside Django's pool, so that a full pool cannot keep the fence from being raised.

    The settings are read each time, since a test runner points them at its own database.
    """
    conn = _connection(alias)
    params = conn.get_connection_params()
    if conn.vendor == "postgresql":
        timeouts = engines.KINDS[conn.vendor].configure(URL.create(conn.vendor), aio=False)[0].query
        params = {**timeouts, **params}
    elif conn.vendor == "mysql":
        params = {"connect_timeout": 5, **params}
    driver = conn.Database.connect(**params)
    if role := conn.settings_dict["OPTIONS"].get("assume_role"):
        driver.cursor().execute("SELECT set_config('role', %s, false)", [role])
        driver.commit()
    return driver
