"""MySQL's URLs. One serves two drivers, so each is given the options that it knows."""

from typing import Any

from sqlalchemy import URL

from coordinator._errors import ConfigError

READ_TIMEOUT = 600
"""Seconds. The blocking drivers do not show their socket, so nothing else ends a silence."""

_SHARED = (
    *("charset", "connect_timeout", "read_timeout", "init_command", "sql_mode", "unix_socket"),
    *("ssl_ca", "ssl_capath", "ssl_cert", "ssl_key", "ssl_cipher", "ssl_check_hostname"),
)
_PYMYSQL_ONLY = ("ssl_disabled", "write_timeout")


def configure(url: URL, *, aio: bool) -> tuple[URL, dict[str, Any]]:
    if not url.database:
        raise ConfigError("name a database, as in mysql://user@host/database")
    if unknown := sorted(url.query.keys() - {*_SHARED, *_PYMYSQL_ONLY}):
        known = ", ".join(sorted((*_SHARED, *_PYMYSQL_ONLY)))
        raise ConfigError(f"unknown option {unknown[0]!r:.200}: use {known}, or pass an engine")
    if url.query.get("ssl_disabled", "true") != "true":  # The driver takes any text for true.
        raise ConfigError("write ssl_disabled=true, or leave it out")
    named = url.drivername.partition("+")[2]
    driver = "asyncmy" if aio else "mysqldb" if named == "mysqldb" else "pymysql"
    query = {"charset": "utf8mb4", "connect_timeout": "5", **url.query}
    if not aio:
        query.setdefault("read_timeout", str(READ_TIMEOUT))
    if driver != "pymysql":
        query = {name: value for name, value in query.items() if name in _SHARED}
    # Without TLS, MySQL takes a password only under its public key. PyMySQL fetches that unasked.
    arguments = {"allow_public_key_retrieval": True} if aio else {}
    return url.set(drivername=f"mysql+{driver}", query=query), arguments
