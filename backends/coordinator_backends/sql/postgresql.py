"""PostgreSQL as a store. Leases run on the database's clock."""

import asyncio
import logging
import re
import secrets
import ssl
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from coordinator.backend import Address, Endpoint, Finding, Lease
from coordinator_backends import _tls
from coordinator_backends._pool import Pool
from coordinator_backends.sql import _postgresql_doctor, _tables
from coordinator_backends.sql._backend import MICROSECONDS, NoTables, Rows, SqlBackend
from coordinator_backends.sql._psycopg import STAY_OPEN, Connection

__all__ = ["PostgresBackend"]

T = TypeVar("T")

_CHANNEL = "coordinator_store"
_CREATION_LOCK = 0x636F6F7264696E61
_POLL = 0.25
_POLL_ADVISORY = 0.1
_POLL_NOTIFIED = 1.0

_LIBPQ_TLS = ("sslmode", "sslrootcert", "sslcert", "sslkey", "sslcrl")
_LIBPQ = (
    *_LIBPQ_TLS,
    *("user", "dbname", "application_name", "channel_binding", "connect_timeout", "options"),
    "target_session_attrs",
)

# Each statement must see what the lock's last holder wrote, whatever the database's defaults.
_BEGIN = ("SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "SET LOCAL lock_timeout = '10s'")
# A token or a renewal that a crash could take back must not be acknowledged.
_DURABLE = """SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') = 'off'"""


class PostgresBackend(SqlBackend):
    def __init__(self, address: Address) -> None:
        address.allow("namespace", "liveness", "host", "port", *_tls.OPTIONS, *_LIBPQ)
        liveness = address.options.get("liveness", "lease").lower()
        if liveness not in ("lease", "advisory"):
            raise address.error("write liveness=lease or liveness=advisory")
        super().__init__(address.namespace(in_path=False))
        self._address = address
        self._settings = _settings(address)
        self._advisory = liveness == "advisory"
        self._holder: tuple[Lease, Connection] | None = None
        self._warned = False
        self._listening = False
        self._pool = Pool("PostgreSQL", _endpoints(address), self._connect)

    async def grant(self, ttl: float) -> Lease:
        if not self._advisory:
            return await super().grant(ttl)
        await self._unlock()
        # The lock's connection does nothing else: to its own session the lock would look free.
        connection = await self._pool.open()
        try:
            lease = await self._grant(ttl, await self._lock(connection))
            if not connection.pooled:
                self._holder = lease, connection
            return lease
        finally:
            if not self._holder or self._holder[1] is not connection:
                await connection.close()

    async def _lock(self, connection: Connection) -> int | None:
        if connection.pooled:
            # The lock would stay with a session that other clients get next, and outlive us.
            if not self._warned:
                logging.getLogger("coordinator").warning(_postgresql_doctor.ADVISORY_BEHIND_POOLER)
            self._warned = True
            return None
        key = secrets.randbits(63)
        await connection.send([STAY_OPEN, f"SELECT pg_advisory_lock({key})"])
        return key

    async def _unlock(self) -> None:
        if holder := self._holder:
            self._holder = None
            await holder[1].close()

    async def revoke(self, lease: Lease) -> None:
        if self._holder and self._holder[0].id == lease.id:
            await self._unlock()
        await super().revoke(lease)

    async def inspect(self) -> list[Finding]:
        return await self._call(lambda c: _postgresql_doctor.examine(c, self._advisory))

    async def close(self) -> None:
        await super().close()
        await self._pool.close()
        await self._unlock()

    def _now(self) -> str:
        return f"(extract(epoch FROM clock_timestamp()) * {MICROSECONDS})::bigint"

    def _dead(self) -> str:
        # A lock that can be had has lost its session. Without a lock, the call gives NULL.
        return f"{super()._dead()} OR pg_try_advisory_xact_lock_shared(advisory) IS TRUE"

    def _bytes(self, value: bytes) -> str:
        return f"decode('{value.hex()}', 'hex')"

    def _poll_interval(self, advisory: bool) -> float:
        if advisory:
            return _POLL_ADVISORY
        return _POLL_NOTIFIED if self._listening else _POLL

    async def _select(self, queries: Sequence[str]) -> list[Rows]:
        async def select(connection: Connection) -> list[Rows]:
            try:
                return (await connection.send([*_BEGIN, *queries]))[len(_BEGIN) :]
            except NoTables:
                return [[] for _ in queries]

        return await self._call(select)

    async def _run(self, script: Sequence[str]) -> bool:
        script = [f"NOTIFY {_CHANNEL}, {_tables.text(self.namespace)}", *script]
        return await self._call(lambda connection: _transact(connection, script))

    async def _run_renewal(self, statement: str, ttl: float) -> bool:
        return await self._pool.renew(lambda connection: _transact(connection, [statement]), ttl)

    async def _listen(self, notify: Callable[[], None]) -> None:
        async def listen(connection: Connection) -> None:
            if not connection.pooled:
                self._listening = True
                await connection.listen(_CHANNEL, self.namespace, notify)

        try:
            await self._pool.dedicated(listen)
        finally:
            self._listening = False

    async def _call(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        async def if_open(connection: Connection) -> T:
            connection.check_open()
            return await work(connection)

        return await self._pool.call(if_open)

    async def _connect(self, endpoint: Endpoint) -> Connection:
        password = await asyncio.to_thread(self._address.password)
        return await Connection.open(endpoint, {**self._settings, "password": password})


async def _transact(connection: Connection, script: Sequence[str]) -> bool:
    script = [*_BEGIN, _DURABLE, *script]
    try:
        answers = await connection.send(script)
    except NoTables:
        lock = f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})"
        await connection.send([*_BEGIN, lock, *_tables.create("BYTEA")])
        answers = await connection.send(script)
    return bool(answers[-1][0][0])


def _endpoints(address: Address) -> Sequence[Endpoint]:
    """libpq also takes the host as an option, which is how a Unix socket's folder is named."""
    host, port = address.options.get("host"), address.options.get("port", "5432")
    if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise address.error("write one port, as in port=5432")
    if host is None and address.hosts:
        return address.endpoints(int(port))
    if address.hosts:
        raise address.error("name the host either before the path or with host=; not both")
    hosts = (host or "").split(",")
    if not all(hosts):
        raise address.error(
            "it names no host; write postgresql://host:5432/db, or "
            "postgresql:///db?host=/var/run/postgresql for a Unix socket"
        )
    return [Endpoint(each, int(port)) for each in hosts]


def _settings(address: Address) -> dict[str, str | None]:
    """libpq's parameters. TLS is asked for in libpq's words or in those of our other stores."""
    settings = {
        "user": address.user,
        "dbname": address.path or None,
        "application_name": "coordinator",
        "client_encoding": "utf8",
        "target_session_attrs": "read-write",
        "keepalives_idle": "30",
        **{name: value for name, value in address.options.items() if name in _LIBPQ},
    }
    if settings["target_session_attrs"] not in ("read-write", "primary"):
        raise address.error(
            "a standby answers from the past: write target_session_attrs=read-write"
        )
    tls = _tls.Tls.of(address)
    if tls or "tls" in address.options:
        if address.options.keys() & _LIBPQ_TLS:
            raise address.error("use either libpq's ssl options or tls, ca, cert and key; not both")
        settings["sslmode"] = "disable"
    if tls:
        settings |= {
            "sslmode": "verify-full" if tls.verify_hostname else "verify-ca",
            "sslrootcert": tls.ca or ssl.get_default_verify_paths().cafile,
            "sslcert": tls.cert,
            "sslkey": tls.key or tls.cert,
        }
    return settings
