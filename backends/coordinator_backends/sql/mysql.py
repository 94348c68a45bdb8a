"""MySQL and MariaDB as a store. Leases run on the database's clock."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from coordinator.backend import Address, Endpoint, Finding
from coordinator_backends import _tls
from coordinator_backends._pool import Pool
from coordinator_backends.sql._asyncmy import Connection
from coordinator_backends.sql._backend import Rows, SqlBackend
from coordinator_backends.sql._mysql_doctor import examine

__all__ = ["MySqlBackend"]

T = TypeVar("T")

_POLL = 0.25


class MySqlBackend(SqlBackend):
    def __init__(self, address: Address) -> None:
        address.allow("namespace", "unix_socket", *_tls.OPTIONS)
        if not address.path or "/" in address.path:
            raise address.error("name one database, as in mysql://user@host:3306/database")
        if not address.user:
            raise address.error("name a user, as in mysql://user@host:3306/database")
        super().__init__(address.namespace(in_path=False))
        tls, path = _tls.Tls.of(address), address.options.get("unix_socket")
        if path is not None and (address.hosts or tls or not path):
            raise address.error("unix_socket= takes a path, in place of the host and of TLS")
        endpoints = [Endpoint(path, 0)] if path else address.endpoints(3306)
        self._pool = Pool("MySQL", endpoints, lambda at: Connection.open(address, at, tls))

    async def inspect(self) -> list[Finding]:
        return await self._call(examine)

    async def close(self) -> None:
        await super().close()
        await self._pool.close()

    def _now(self) -> str:
        return "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"

    def _bytes(self, value: bytes) -> str:
        return f"x'{value.hex()}'"

    def _rows(self, items: Sequence[Sequence[str]]) -> str:
        first = ", ".join(f"{value} AS column{n}" for n, value in enumerate(items[0], 1))
        selects = [first, *(", ".join(item) for item in items[1:])]
        return f"(SELECT {' UNION ALL SELECT '.join(selects)}) AS v"

    def _or_update(self, key: str) -> str:
        return "ON DUPLICATE KEY UPDATE"

    def _new_value(self) -> str:
        return "v.column3"

    def _or_keep(self, table: str) -> str:
        return f"ON DUPLICATE KEY UPDATE {table}.namespace = {self._ns}"

    def _poll_interval(self, advisory: bool) -> float:
        return _POLL

    async def _select(self, queries: Sequence[str]) -> list[Rows]:
        return await self._call(lambda connection: connection.select(queries))

    async def _run(self, script: Sequence[str]) -> bool:
        return await self._call(lambda connection: connection.transact(script))

    async def _run_renewal(self, statement: str, ttl: float) -> bool:
        return await self._pool.renew(lambda connection: connection.transact([statement]), ttl)

    async def _call(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        async def if_open(connection: Connection) -> T:
            await connection.check_open()
            return await work(connection)

        return await self._pool.call(if_open)
