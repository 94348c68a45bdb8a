"""The back-end contract, in znodes."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from kazoo import exceptions as zk
from kazoo.protocol.serialization import (
    CheckVersion,
    Create,
    Delete,
    GetChildren,
    SetData,
    Transaction,
)

from coordinator import ConfigError, Unavailable
from coordinator.backend import (
    Address,
    Backend,
    Change,
    Finding,
    Guard,
    Join,
    Lease,
    Leave,
    Place,
    Queue,
    Record,
    Ticket,
    Topic,
    check_name,
)
from coordinator_backends._tls import OPTIONS, Tls, password_without_user
from coordinator_backends.zookeeper._connection import (
    ANY_VERSION,
    Connection,
    Request,
    Settings,
    fault_of,
)
from coordinator_backends.zookeeper._doctor import examine
from coordinator_backends.zookeeper._ensemble import Ensemble, lease_id
from coordinator_backends.zookeeper._record_nodes import RecordNodes
from coordinator_backends.zookeeper._ticket_nodes import TicketNodes
from coordinator_backends.zookeeper._watches import Watches

_MAX_REQUEST = 1_000_000
"""Past jute.maxbuffer the server hangs up, and gives no reason."""

_MAX_TICKET_PATHS = 1_750_000
"""A session's end is one log entry that lists its znodes. No member can read one past 2 MiB."""
_TICKET_NAME = 61

_UNMET = zk.NoNodeError, zk.NodeExistsError, zk.BadVersionError


class ZooKeeperBackend(Backend):
    def __init__(self, address: Address) -> None:
        address.allow(*OPTIONS)
        *parents, name = address.path.rstrip("/").split("/")
        self.namespace = replace(address, path=name).namespace(in_path=True)
        parts = [*(check_name(parent, "znode") for parent in parents), self.namespace]
        if parts[0] == "zookeeper":
            raise address.error("/zookeeper is the server's own; choose another namespace")
        if address.user and ":" in address.user:
            raise address.error("a ZooKeeper user name cannot hold ':'")
        if password_without_user(address):
            raise address.error("it has a password but no user; write zk://user@host")
        self._root = "/" + "/".join(parts)
        settings = Settings(address, Tls.of(address), self._root)
        self._ensemble = Ensemble(settings, tuple(dict.fromkeys(address.endpoints(2181))))
        self._tickets, self._records = TicketNodes(self._root), RecordNodes(self._root)
        self._watches = Watches(self._ensemble)
        self._joining = asyncio.Lock()
        self._joined: set[str] = set()
        """The elections in which the lease may have a ticket."""

    async def grant(self, ttl: float) -> Lease:
        lease = await self._ensemble.grant(ttl)
        self._joined = set()
        return lease

    async def renew(self, lease: Lease) -> None:
        await self._ensemble.renew(lease)

    async def revoke(self, lease: Lease) -> None:
        await self._ensemble.revoke(lease)

    async def join(self, lease: Lease, joins: Sequence[Join]) -> list[Ticket]:
        async def join_on(conn: Connection) -> list[Ticket]:
            self._make_room(self._joined | {join.election for join in joins})
            return await self._tickets.join(conn, joins)

        async with self._joining:
            return await self._ensemble.run(join_on, lease)

    async def places(self, tickets: Sequence[Ticket]) -> list[Place | None]:
        return await self._ensemble.run(lambda conn: self._tickets.places(conn, tickets))

    async def queue(self, election: str) -> list[Ticket]:
        return await self._ensemble.run(lambda conn: self._tickets.queue(conn, election))

    async def elections(self) -> list[str]:
        return list(await self._ensemble.run(self._tickets.listing))

    async def get(self, keys: Sequence[str]) -> list[Record | None]:
        return await self._ensemble.run(lambda conn: self._records.get(conn, keys))

    async def read(self, folder: str) -> list[Record]:
        return await self._ensemble.run(lambda conn: self._records.read(conn, folder))

    async def commit(
        self, changes: Sequence[Change], guards: Sequence[Guard]
    ) -> list[Record | None] | None:
        conn = await self._ensemble.connection()
        steps, records = self._plan(changes, guards, conn.acl)
        size = sum(128 + len(step.path) for step in steps)
        size += sum(len(step.data) for step in steps if isinstance(step, Create | SetData))
        if size > _MAX_REQUEST:
            raise ConfigError(
                f"a write of {size:,} bytes is past ZooKeeper's limit of {_MAX_REQUEST:,}"
            )
        for _ in range(3):
            (outcomes,) = await conn.ask([Transaction(steps)], size=size)
            if not (fault := fault_of(steps, outcomes)):
                left = [change.ticket for change in changes if isinstance(change, Leave)]
                self._joined -= {t.election for t in left if t.lease == lease_id(conn.session.id)}
                return records
            step, outcome = fault
            if not isinstance(outcome, _UNMET):
                raise conn.explain(outcome, step.path)
            if not (isinstance(step, Create) and isinstance(outcome, zk.NoNodeError)):
                return None
            created = {step.path for step in steps if isinstance(step, Create)}
            await conn.make_folders({path.rpartition("/")[0] for path in created} - created)
        raise Unavailable(f"ZooKeeper at {conn.endpoint}: somebody keeps deleting {self._root}")

    def watch(self, topic: Topic, wake: Callable[[], None]) -> Callable[[], None]:
        if isinstance(topic, Ticket):
            path = self._tickets.path(topic)
        elif isinstance(topic, Queue):
            path = self._tickets.folder(topic.election)
        else:
            path = self._records.path(topic)
        return self._watches.add(path, topic, wake)

    async def erase(self) -> None:
        await self._ensemble.run(self._erase)

    async def close(self) -> None:
        self._watches.close()
        await self._ensemble.close()

    async def inspect(self) -> list[Finding]:
        return await examine(self._ensemble, self._tickets)

    def _plan(
        self, changes: Sequence[Change], guards: Sequence[Guard], acl: object
    ) -> tuple[list[Request], list[Record | None]]:
        steps: list[Request] = []
        records: list[Record | None] = []
        for guard in guards:
            if isinstance(guard, Ticket):
                steps.append(CheckVersion(self._tickets.path(guard), ANY_VERSION))
            else:
                steps += self._records.guard(guard)
        for change in changes:
            if isinstance(change, Leave):
                more, record = [Delete(self._tickets.path(change.ticket), ANY_VERSION)], None
            else:
                more, record = self._records.write(change, acl)
            steps += more
            records.append(record)
        return steps, records

    def _make_room(self, elections: set[str]) -> None:
        besides_name = len(self._tickets.folder("")) + _TICKET_NAME
        if besides_name * len(elections) + sum(map(len, elections)) > _MAX_TICKET_PATHS:
            raise ConfigError(
                f"too many elections for one ZooKeeper session ({len(self._joined):,} so far): "
                f"their tickets' paths may take {_MAX_TICKET_PATHS:,} bytes in all. Use shorter "
                "names, or spread them over more coordinators"
            )
        self._joined = elections

    async def _erase(self, conn: Connection) -> None:
        found: list[str] = []
        level = [self._root]
        while level:
            found += level
            listed = await conn.ask([GetChildren(path, None) for path in level], fresh=True)
            pairs = zip(level, listed, strict=True)
            level = [f"{path}/{name}" for path, names in pairs for name in names or ()]
        await conn.ask([Delete(path, ANY_VERSION) for path in reversed(found)])
