"""Redis as a store. The rules are in store.lua; this side only puts the questions."""

import math
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, TypeAlias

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
from coordinator_backends._changes import KEPT, Changes, Follower
from coordinator_backends._pool import Pool
from coordinator_backends.redis._connection import Connection
from coordinator_backends.redis._doctor import examine

__all__ = ["RedisBackend"]

_Word: TypeAlias = str | bytes | int

_VERSION = 24
_POLL = 0.5


class RedisBackend(Backend):
    def __init__(self, address: Address) -> None:
        address.allow("namespace", *_tls.OPTIONS)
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
        self._pool = Pool("Redis", address.endpoints(6379), self._connect)
        self._follower = Follower(self._poll, self._listen)

    async def grant(self, ttl: float) -> Lease:
        lease = Lease(secrets.token_hex(12), ttl, secret=secrets.token_hex(16))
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
        if not passed:
            return None
        return [
            Record(change.key, change.value, version)
            if isinstance(change, Write) and change.value is not None
            else None
            for change in changes
        ]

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

    async def inspect(self) -> list[Finding]:
        return await self._pool.call(examine)

    def _request(self, operation: str, *arguments: _Word) -> Callable[[Connection], Any]:
        words = operation, secrets.token_hex(8), KEPT, *arguments
        return lambda connection: connection.script(self._root, *words)

    async def _run(self, operation: str, *arguments: _Word) -> Any:
        return await self._pool.call(self._request(operation, *arguments))

    async def _connect(self, endpoint: Endpoint) -> Connection:
        login = self._address.user, self._address.password()
        connection = await Connection(endpoint, self._database, *login).open(self._tls)
        try:
            # A replica fails this, so of several endpoints we settle on the primary.
            await self._request("hello")(connection)
        except BaseException:
            await connection.close()
            raise
        return connection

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
