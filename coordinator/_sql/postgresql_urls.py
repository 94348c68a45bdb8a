"""PostgreSQL's URLs. One serves two drivers, so libpq's options are translated for each."""

import os
import re
from importlib import import_module
from inspect import signature
from itertools import cycle
from typing import Any, TypeAlias
from urllib.parse import urlencode

from sqlalchemy import URL, make_url

from coordinator._errors import ConfigError

Options: TypeAlias = dict[str, Any]

# With these, a server that has vanished is an error within about half a minute.
_LIBPQ = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
    "client_encoding": "utf8",  # In a SQL_ASCII database, text would otherwise arrive as bytes.
}
_LOGIN = ("host", "port", "user", "password", "database")
_ASYNCPG_ONLY = ("prepared_statement_cache_size", "command_timeout", "direct_tls")
_ASYNCPG_DSN = (
    *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslcrl", "sslpassword", "passfile"),
    *("application_name", "options", "target_session_attrs", "service", "krbsrvname", "gsslib"),
)
_PG8000_ONLY = ("unix_sock", "tcp_keepalive", "ssl_context")
_PG8000_TLS = {"disable": False, "allow": None, "prefer": None, "require": True}
_SSL = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_SEVERAL_HOSTS = re.compile(r"([^:/]*://(?:[^@]*@)?+)([^@/?]*,[^@/?]*)((?:[/?].*)?)")
_HOST = re.compile(r"(?:\[([^]]+)]|([^:]+))(?::([0-9]+))?")


def with_several_hosts(given: str) -> URL | None:
    """libpq takes several hosts before the path, and SQLAlchemy only as options."""
    found = _SEVERAL_HOSTS.fullmatch(given)
    if not found or not given.lower().startswith("postgres"):
        return None
    url = make_url(found[1] + found[3])
    usual = str(url.query.get("port") or os.environ.get("PGPORT") or 5432).split(",")
    hosts, ports = [], []
    for each, port in zip(found[2].split(","), cycle(usual)):
        if not (parts := _HOST.fullmatch(each)):
            raise ValueError
        hosts.append(parts[1] or parts[2])
        ports.append(parts[3] or port)
    return url.update_query_dict({"host": ",".join(hosts), "port": ",".join(ports)})


def configure(url: URL, *, aio: bool) -> tuple[URL, Options]:
    driver = url.drivername.partition("+")[2]
    if driver not in (("asyncpg",) if aio else ("psycopg2", "pg8000")):
        driver = "psycopg"  # The URL's own driver serves sync code or asyncio, and this the other.
    query, arguments = _translate(driver, dict(url.query))
    return url.set(drivername=f"postgresql+{driver}", query=query), arguments


def _translate(driver: str, options: Options) -> tuple[Options, Options]:
    """The URL's query and the `connect_args` for a driver of PostgreSQL.

    No statement is prepared by name: behind a pooler, the next transaction has another session.
    """
    if (ssl := options.pop("ssl", None)) is not None:
        mode = _SSL.get(str(ssl).lower(), ssl)
        if options.setdefault("sslmode", mode) != mode:
            raise ConfigError("its options ssl and sslmode disagree: keep only sslmode")
    hosts = options.get("host", "")
    several = isinstance(hosts, tuple) or "," in hosts
    if driver == "pg8000":
        if several:
            raise ConfigError("pg8000 takes one host: name one, or use postgresql://")
        return _pg8000(options)
    if several:
        options.setdefault("target_session_attrs", "read-write")
    if driver == "asyncpg":
        return _asyncpg(options)
    kept = {name: value for name, value in options.items() if name not in _ASYNCPG_ONLY}
    return {**_LIBPQ, **kept}, {"prepare_threshold": None} if driver == "psycopg" else {}


def _asyncpg(options: Options) -> tuple[Options, Options]:
    dsn = {name: options.pop(name) for name in _ASYNCPG_DSN if name in options}
    arguments = {
        "dsn": f"postgresql://?{urlencode(dsn, doseq=True)}",
        "timeout": float(str(options.pop("connect_timeout", _LIBPQ["connect_timeout"]))) or None,
        "statement_cache_size": 0,
        "prepared_statement_name_func": lambda: "",
    }
    _only("asyncpg", options, *_ASYNCPG_ONLY)
    return {**options, "prepared_statement_cache_size": "0"}, arguments


def _pg8000(options: Options) -> tuple[Options, Options]:
    arguments: Options = {}
    recent = "startup_params" in signature(import_module("pg8000").connect).parameters  # 1.31.3 on.
    if recent:
        arguments["startup_params"] = {"client_encoding": "utf8"}
    # Some earlier releases take False as a demand for TLS, and with None never try it.
    if (mode := options.get("sslmode", "")) in (_PG8000_TLS if recent else ["require"]):
        arguments["ssl_context"] = _PG8000_TLS[mode]
        del options["sslmode"]
    _only("pg8000", options, "application_name", *_PG8000_ONLY)
    return options, arguments


def _only(driver: str, options: Options, *known: str) -> None:
    for name in options:
        if name not in (*_LOGIN, *known):
            raise ConfigError(
                f"{driver} cannot honour its option {name!r:.60}: drop that, use postgresql://, "
                "or pass a SQLAlchemy engine"
            )
