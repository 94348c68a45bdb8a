"""The contract in etcd's terms. The keys of a namespace are:

/NS/elections/NAME/LEASE    a ticket, as `etcdctl elect` lays them out
/NS/records/FOLDER/:NAME    a record; the colon keeps a folder's own records in one range
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from coordinator.backend import (
    Address,
    Backend,
    Change,
    Finding,
    Guard,
    Join,
    Lease,
    LeaseLost,
    Leave,
    Place,
    Queue,
    Record,
    Ticket,
    Topic,
)
from coordinator_backends._changes import written
from coordinator_backends._tls import OPTIONS, Tls, password_without_user
from coordinator_backends.etcd import _messages as etcd
from coordinator_backends.etcd._connection import Full, Login
from coordinator_backends.etcd._doctor import examine
from coordinator_backends.etcd._grpclib import GrpclibTransport
from coordinator_backends.etcd._members import Members
from coordinator_backends.etcd._messages import under
from coordinator_backends.etcd._transport import Transport
from coordinator_backends.etcd._watches import Span, Watches

_PAGE = 2000
_MOST_PATIENCE = 2.0


class EtcdBackend(Backend):
    def __init__(self, address: Address) -> None:
        address.allow(*OPTIONS)
        if password_without_user(address):
            raise address.error("a password needs a user; write etcd://USER@HOST")
        tls = Tls.of(address)
        self._attach(
            address.namespace(in_path=True),
            [partial(GrpclibTransport, endpoint, tls) for endpoint in address.endpoints(2379)],
            Login(address.user, address.password) if address.user else None,
        )

    def _attach(
        self, namespace: str, members: Sequence[Callable[[], Transport]], login: Login | None
    ) -> None:
        self.namespace = namespace
        self._root = f"/{namespace}/".encode()
        self._elections = self._root + b"elections/"
        self._records = self._root + b"records/"
        self._cluster = Members(members, login, self._root.decode())
        self._watches = Watches(self._cluster)

    async def grant(self, ttl: float) -> Lease:
        self._cluster.patience = min(ttl / 8, _MOST_PATIENCE)
        reply = await self._cluster.call(etcd.GRANT, ttl=math.ceil(ttl))
        self._cluster.patience = min(reply.ttl / 8, _MOST_PATIENCE)
        return Lease(f"{reply.id:x}", float(reply.ttl))

    async def renew(self, lease: Lease) -> None:
        await self._cluster.renew(lease)

    async def revoke(self, lease: Lease) -> None:
        with suppress(LeaseLost):
            await self._cluster.call(etcd.REVOKE, id=int(lease.id, 16))

    async def join(self, lease: Lease, joins: Sequence[Join]) -> list[Ticket]:
        tickets: dict[str, Ticket] = {}
        # A round adds every ticket that is missing, or else finds one that is already there.
        while missing := {j.election: j for j in joins if j.election not in tickets}:
            tickets |= await self._join(lease, list(missing.values()))
        return [tickets[join.election] for join in joins]

    async def _join(self, lease: Lease, joins: Sequence[Join]) -> dict[str, Ticket]:
        keys = {self._queue(join.election) + lease.id.encode(): join for join in joins}
        number = int(lease.id, 16)
        reply = await self._cluster.call(
            etcd.TXN,
            compare=[_created(key, 0) for key in keys],
            success=[
                {"put": {"key": k, "value": j.value, "lease": number}} for k, j in keys.items()
            ],
            failure=[{"range": {"key": key}} for key in keys],
        )
        if reply.succeeded:
            token = reply.header.revision
            return {
                join.election: Ticket(join.election, _text(key), token, lease.id, join.value)
                for key, join in keys.items()
            }
        return {
            join.election: _ticket(join.election, kv)
            for join, result in zip(joins, reply.results, strict=True)
            for kv in result.range.kvs
        }

    async def places(self, tickets: Sequence[Ticket]) -> list[Place | None]:
        newest_two = {"sort_target": etcd.BY_CREATION, "sort_order": etcd.DESCENDING, "limit": 2}
        ranges = [
            under(self._queue(ticket.election)) | newest_two | {"max_create_revision": ticket.token}
            for ticket in tickets
        ]
        return [_place(*pair) for pair in zip(tickets, await self._snapshot(ranges), strict=True)]

    async def queue(self, election: str) -> list[Ticket]:
        reply = await self._cluster.call(etcd.RANGE, **under(self._queue(election)))
        return sorted((_ticket(election, kv) for kv in reply.kvs), key=lambda t: t.token)

    async def elections(self) -> list[str]:
        found = await self._scan(self._elections, keys_only=True)
        parts = (kv.key[len(self._elections) :].partition(b"/") for kv in found)
        return sorted({_text(name) for name, slash, _ in parts if name and slash})

    async def get(self, keys: Sequence[str]) -> list[Record | None]:
        found = await self._snapshot([{"key": self._record(key)} for key in keys])
        return [
            Record(key, kvs[0].value, kvs[0].mod_revision) if kvs else None
            for key, kvs in zip(keys, found, strict=True)
        ]

    async def read(self, folder: str) -> list[Record]:
        prefix = self._record(f"{folder}/")
        return [
            Record(f"{folder}/{_text(kv.key[len(prefix) :])}", kv.value, kv.mod_revision)
            for kv in await self._scan(prefix)
        ]

    async def commit(
        self, changes: Sequence[Change], guards: Sequence[Guard]
    ) -> list[Record | None] | None:
        conditions = [self._holds(guard) for guard in guards]
        operations: list[dict[str, Any]] = []
        for change in changes:
            if isinstance(change, Leave):
                conditions.append(self._holds(change.ticket))
                operations.append({"delete": {"key": _bytes(change.ticket.key)}})
                continue
            key = self._record(change.key)
            conditions.append(self._holds(change.replaces) if change.replaces else _created(key, 0))
            if change.value is None:
                operations.append({"delete": {"key": key}})
            else:
                operations.append({"put": {"key": key, "value": change.value}})
        reply = await self._cluster.call(etcd.TXN, compare=conditions, success=operations)
        return written(changes, reply.header.revision) if reply.succeeded else None

    def watch(self, topic: Topic, wake: Callable[[], None]) -> Callable[[], None]:
        if isinstance(topic, Ticket):
            span, area = Span(_bytes(topic.key), True), Span(self._elections, True)
        elif isinstance(topic, Queue):
            span, area = Span(self._queue(topic.election)), Span(self._elections)
        else:
            top = self._records + topic.partition("/")[0].encode() + b"/"
            span, area = Span(self._record(topic)), Span(top)
        return self._watches.add(span, area, wake)

    async def erase(self) -> None:
        await self._cluster.call(etcd.DELETE, **under(self._root))

    async def close(self) -> None:
        await self._cluster.close()

    async def inspect(self) -> list[Finding]:
        return await examine(self._cluster, self._root)

    def _queue(self, election: str) -> bytes:
        return self._elections + _bytes(election) + b"/"

    def _record(self, key: str) -> bytes:
        folder, _, name = key.rpartition("/")
        return self._records + _bytes(f"{folder}/:{name}")

    def _holds(self, guard: Guard) -> dict[str, Any]:
        # A rejoin under the same lease has the same key, so only the token tells tickets apart.
        if isinstance(guard, Ticket):
            return _created(_bytes(guard.key), guard.token)
        key = self._record(guard.key)
        return {"key": key, "target": etcd.MODIFIED, "mod_revision": guard.version}

    async def _snapshot(self, ranges: Sequence[dict[str, Any]]) -> list[Any]:
        """A transaction that only reads is linearizable, and is not written to the Raft log."""
        if len(ranges) > 1:
            # A full etcd 3.4.16 refuses even such a transaction, but still serves plain reads.
            with suppress(Full):
                reply = await self._cluster.call(etcd.TXN, success=[{"range": r} for r in ranges])
                return [result.range.kvs for result in reply.results]
        found, revision = [], 0
        for fields in ranges:
            reply = await self._cluster.call(etcd.RANGE, **fields, revision=revision)
            found.append(reply.kvs)
            revision = revision or reply.header.revision
        return found

    async def _scan(self, prefix: bytes, *, keys_only: bool = False) -> list[Any]:
        found: list[Any] = []
        fields = under(prefix) | {"limit": _PAGE, "keys_only": keys_only}
        while True:
            reply = await self._cluster.call(etcd.RANGE, **fields)
            found += reply.kvs
            if not reply.more:
                return found
            fields["key"] = found[-1].key + b"\0"


def _created(key: bytes, revision: int) -> dict[str, Any]:
    """The condition that a key was created at a revision. Zero means that it is missing."""
    return {"key": key, "target": etcd.CREATED, "create_revision": revision}


def _ticket(election: str, kv: Any) -> Ticket:
    return Ticket(election, _text(kv.key), kv.create_revision, f"{kv.lease:x}", kv.value)


def _place(ticket: Ticket, newest_two: Sequence[Any]) -> Place | None:
    us = (_bytes(ticket.key), ticket.token)
    others = [kv for kv in newest_two if (kv.key, kv.create_revision) != us]
    if len(others) == len(newest_two):
        return None
    return Place(_ticket(ticket.election, others[0]) if others else None)


# Other programs' keys may be any bytes, and have to survive the round trip.
def _text(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


def _bytes(key: str) -> bytes:
    return key.encode(errors="surrogateescape")
