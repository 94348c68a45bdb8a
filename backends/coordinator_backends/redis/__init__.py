"""Redis as a store. The rules are in store.lua; this side only puts the questions."""

import asyncio
import math
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from coordinator import Unavailable
from coordinator._sentinels import OPTIONS, Sentinels
from coordinator.backend import (
    Address,
    Backend,
    Change,
    Endpoint,
    Finding,
    Guard,
    Join,
    Lease,
    LeaseLost,
    Leave,
    Place,
    Record,
    Ticket,
    Topic,
    Write,
)
from coordinator_backends import _tls
from coordinator_backends._changes import KEPT, Changes, Follower, written
from coordinator_backends._pool import Pool
from coordinator_backends.redis._connection import Connection
from coordinator_backends.redis._doctor import examine
from coordinator_backends.redis._primary import AsyncSentinelClient, only_primary

__all__ = ["RedisBackend"]

_Word: TypeAlias = str | bytes | int

_VERSION = 24
_POLL = 0.5


class RedisBackend(Backend):
    def __init__(self, address: Address) -> None:
        address.allow("namespace", *_tls.OPTIONS, *OPTIONS)
        database = address.path.rstrip("/") or "0"
        if not re.fullmatch("[0-9]{1,9}", database):
            raise address.error(
                "the path is a database's number, as in redis://host:6379/0?namespace=prod"
            )
        self.namespace = address.namespace(in_path=False)
        self._address = address
        self._database = int(database)
        self._tls = _tls.Tls.of(address, implied=address.scheme == "rediss")
        self._root = f"coordinator:{{{self.namespace}}}"
        sentinels = Sentinels.of(address)
        self._sentinels = AsyncSentinelClient(sentinels, self._tls) if sentinels else None
        self._endpoints = address.endpoints(26379 if sentinels else 6379)
        # Finding the primary takes all the endpoints at once, so the pool has no choice to make.
        self._pool = Pool("Redis", self._endpoints, lambda _: self._connect(), race=False)
        self._follower = Follower(self._poll, self._listen)

    async def grant(self, ttl: float) -> Lease:
        # After a failover, the script needs each lease's TTL.
        suffix = f"t{_milliseconds(ttl)}" if self._sentinels else ""
        lease = Lease(secrets.token_hex(12) + suffix, ttl, secret=secrets.token_hex(16))
        await self._run("grant", lease.id, lease.secret, _milliseconds(ttl))
        return lease

    async def renew(self, lease: Lease) -> None:
        request = self._request("renew", lease.id, lease.secret, _milliseconds(lease.ttl))
        if not await self._pool.renew(request, lease.ttl):
            raise LeaseLost(f"lease {lease.id} has ended")

    async def revoke(self, lease: Lease) -> None:
        await self._run("revoke", lease.id, lease.secret)

    async def join(self, lease: Lease, joins: Sequence[Join]) -> list[Ticket]:
        wanted = _counted((join.election, join.value) for join in joins)
        found = await self._run("join", lease.id, lease.secret, *wanted)
        if found == 0:
            raise LeaseLost(f"lease {lease.id} has ended")
        if found == -1:
            raise Unavailable("Redis has failed over: nobody joins an election for one TTL")
        return [_ticket(join.election, *row) for join, row in zip(joins, found, strict=True)]

    async def places(self, tickets: Sequence[Ticket]) -> list[Place | None]:
        found = await self._run("places", *_counted((t.election, t.key, t.token) for t in tickets))
        return [
            None if ahead == 0 else Place(_ticket(ticket.election, *ahead) if ahead else None)
            for ticket, ahead in zip(tickets, found, strict=True)
        ]

    async def queue(self, election: str) -> list[Ticket]:
        return [_ticket(election, *row) for row in await self._run("queue", election)]

    async def elections(self) -> list[str]:
        return sorted(name.decode() for name in await self._run("elections"))

    async def get(self, keys: Sequence[str]) -> list[Record | None]:
        found = await self._run("get", *_counted([key] for key in keys))
        return [_record(key, it) if it else None for key, it in zip(keys, found, strict=True)]

    async def read(self, folder: str) -> list[Record]:
        found = await self._run("read", folder)
        pairs = sorted(zip(found[::2], found[1::2], strict=True))
        return [_record(key.decode(), stored) for key, stored in pairs]

    async def commit(
        self, changes: Sequence[Change], guards: Sequence[Guard]
    ) -> list[Record | None] | None:
        # Random, so that a version does not recur even on a replica that was promoted too soon.
        version = secrets.token_hex(_VERSION // 2)
        writes = [change for change in changes if isinstance(change, Write)]
        leaving = [change.ticket for change in changes if isinstance(change, Leave)]
        tickets = [*leaving, *(guard for guard in guards if isinstance(guard, Ticket))]
        records = [(write.key, write.replaces) for write in writes]
        records += [(guard.key, guard) for guard in guards if isinstance(guard, Record)]
        passed = await self._run(
            "commit",
            *_counted((ticket.election, ticket.key, ticket.token) for ticket in tickets),
            *_counted((key, str(record.version) if record else "") for key, record in records),
            *_counted(
                (write.key, b"" if write.value is None else version.encode() + write.value)
                for write in writes
            ),
            *_counted((ticket.election, ticket.key) for ticket in leaving),
        )
        return written(changes, version) if passed else None

    def watch(self, topic: Topic, wake: Callable[[], None]) -> Callable[[], None]:
        return self._follower.watch(topic, wake)

    async def erase(self) -> None:
        async def sweep(connection: Connection) -> None:
            cursor = None
            while cursor != b"0":
                scan = "SCAN", cursor or 0, "MATCH", f"{self._root}*", "COUNT", 1000
                cursor, keys = await connection.command(*scan)
                if keys:
                    await connection.command("UNLINK", *keys)

        await self._pool.call(sweep)

    async def close(self) -> None:
        await self._follower.close()
        await self._pool.close()
        if self._sentinels:
            await self._sentinels.close()

    async def inspect(self) -> list[Finding]:
        findings = await self._pool.call(examine)
        return findings + await self._sentinels.inspect() if self._sentinels else findings

    def _request(self, operation: str, *arguments: _Word) -> Callable[[Connection], Any]:
        return partial(self._ask, operation, secrets.token_hex(8), arguments=arguments)

    async def _ask(
        self, operation: str, nonce: str, connection: Connection, arguments: Sequence[_Word] = ()
    ) -> Any:
        named = connection.named
        failover = named.failover if named else ""
        answer = await connection.script(self._root, operation, nonce, KEPT, failover, *arguments)
        if self._sentinels and named:
            await self._sentinels.confirm(named)
        return answer

    async def _run(self, operation: str, *arguments: _Word) -> Any:
        return await self._pool.call(self._request(operation, *arguments))

    async def _connect(self) -> Connection:
        if not self._sentinels:
            greeting = "greet" if len(self._endpoints) > 1 else "hello"
            return await only_primary(self._endpoints, self._open, partial(self._ask, greeting))
        named = await self._sentinels.primary()
        connection = await self._open(named.endpoint)
        connection.named = named
        return connection

    async def _open(self, endpoint: Endpoint) -> Connection:
        login = self._address.user, await asyncio.to_thread(self._address.password)
        return await Connection(endpoint, self._database, *login).open(self._tls)

    async def _poll(self, seen: int | None) -> Changes:
        epoch, revision, log, left = await self._run("poll", "" if seen is None else seen)
        entries = b" ".join(log).decode().split()
        pause = _POLL if left < 0 else min(_POLL, left / 1000)
        return Changes(epoch.decode(), int(revision), entries, pause)

    async def _listen(self, notify: Callable[[], None]) -> None:
        await self._pool.dedicated(lambda connection: connection.listen(self._root, notify))


def _milliseconds(ttl: float) -> int:
    """Rounded up, and one more because the script's clock rounds down."""
    return math.ceil(ttl * 1000) + 1


def _counted(items: Iterable[Sequence[_Word]]) -> list[_Word]:
    listed = list(items)
    return [len(listed), *chain.from_iterable(listed)]


def _ticket(election: str, lease: bytes, token: bytes, value: bytes) -> Ticket:
    return Ticket(election, lease.decode(), int(token), lease.decode(), value)


def _record(key: str, stored: bytes) -> Record:
    return Record(key, stored[_VERSION:], stored[:_VERSION].decode())
