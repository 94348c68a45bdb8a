"""The back-end contract, in znodes."""

import asyncio
from collections.abc import Callable, Sequence

from kazoo import exceptions as zk
from kazoo.protocol.serialization import CheckVersion, Create, Delete, GetChildren, Transaction

from coordinator._errors import ConfigError, Unavailable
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
)
from coordinator_backends._tls import OPTIONS, Tls, password_without_user
from coordinator_backends.zookeeper._ensemble import Ensemble, lease_id
from coordinator_backends.zookeeper._link import ANY_VERSION, Link, Request, Settings
from coordinator_backends.zookeeper._records import Records
from coordinator_backends.zookeeper._tickets import Tickets
from coordinator_backends.zookeeper._watches import Watches

_MAX_REQUEST = 1_000_000
"""Past jute.maxbuffer the server hangs up, and gives no reason."""

_MAX_TICKET_PATHS = 1_750_000
"""A session's end is one log entry that lists its znodes. No member can read one past 2 MiB."""
_TICKET_NAME = 61

_UNMET = zk.NoNodeError, zk.NodeExistsError, zk.BadVersionError


def _fault(steps: list[Request], outcomes: list[object]) -> tuple[Request, Exception] | None:
    """A refused transaction *returns* its errors. Steps before the culprit say "rolled back"."""
    for step, outcome in zip(steps, outcomes, strict=True):
        if isinstance(outcome, Exception) and not isinstance(outcome, zk.RolledBackError):
            return step, outcome
    return None


class ZooKeeperBackend(Backend):
    def __init__(self, address: Address) -> None:
        address.allow(*OPTIONS)
        self.namespace = address.namespace(in_path=True)
        if self.namespace == "zookeeper":
            raise address.error("/zookeeper is the server's own; choose another namespace")
        if address.user and ":" in address.user:
            raise address.error("a ZooKeeper user name cannot hold ':'")
        if password_without_user(address):
            raise address.error("it has a password but no user; write zk://user@host")
        self._root = f"/{self.namespace}"
        settings = Settings(address, Tls.of(address), self._root)
        self._ensemble = Ensemble(settings, tuple(dict.fromkeys(address.endpoints(2181))))
        self._tickets, self._records = Tickets(self._root), Records(self._root)
        self._watches = Watches(self._ensemble)
        self._joining = asyncio.Lock()
        self._joined: set[str] = set()
        """The elections in which the lease may have a ticket."""
        self._joined_length = 0

    async def grant(self, ttl: float) -> Lease:
        lease = await self._ensemble.grant(ttl)
        self._joined, self._joined_length = set(), 0
        return lease

    async def renew(self, lease: Lease) -> None:
        await self._ensemble.renew(lease)

    async def revoke(self, lease: Lease) -> None:
        await self._ensemble.revoke(lease)

    async def join(self, lease: Lease, joins: Sequence[Join]) -> list[Ticket]:
        async def join_on(link: Link) -> list[Ticket]:
            self._make_room({join.election for join in joins} - self._joined)
            return await self._tickets.join(link, joins)

        async with self._joining:
            return await self._ensemble.run(join_on, lease)

    async def places(self, tickets: Sequence[Ticket]) -> list[Place | None]:
        return await self._ensemble.run(lambda link: self._tickets.places(link, tickets))

    async def queue(self, election: str) -> list[Ticket]:
        return await self._ensemble.run(lambda link: self._tickets.queue(link, election))

    async def elections(self) -> list[str]:
        return list(await self._ensemble.run(self._tickets.listing))

    async def get(self, keys: Sequence[str]) -> list[Record | None]:
        return await self._ensemble.run(lambda link: self._records.get(link, keys))

    async def read(self, folder: str) -> list[Record]:
        return await self._ensemble.run(lambda link: self._records.read(link, folder))

    async def commit(
        self, changes: Sequence[Change], guards: Sequence[Guard]
    ) -> list[Record | None] | None:
        link = await self._ensemble.link()
        steps, records = self._plan(changes, guards, link.acl)
        size = sum(128 + len(step.path) + len(getattr(step, "data", b"")) for step in steps)
        if size > _MAX_REQUEST:
            raise ConfigError(
                f"a write of {size:,} bytes is past ZooKeeper's limit of {_MAX_REQUEST:,}"
            )
        for _ in range(3):
            (outcomes,) = await link.ask([Transaction(steps)], size=size)
            if not (fault := _fault(steps, outcomes)):
                self._forget(link, changes)
                return records
            step, outcome = fault
            if not isinstance(outcome, _UNMET):
                raise link.explain(outcome, step.path)
            if not (isinstance(step, Create) and isinstance(outcome, zk.NoNodeError)):
                return None
            created = {step.path for step in steps if isinstance(step, Create)}
            await link.make_folders({path.rpartition("/")[0] for path in created} - created)
        raise Unavailable(f"ZooKeeper at {link.endpoint}: somebody keeps deleting {self._root}")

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
        from coordinator_backends.zookeeper._inspect import inspect

        return await inspect(self._ensemble, self._tickets)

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

    def _length(self, election: str) -> int:
        return len(self._tickets.folder(election)) + _TICKET_NAME

    def _make_room(self, elections: set[str]) -> None:
        length = self._joined_length + sum(map(self._length, elections))
        if length > _MAX_TICKET_PATHS:
            raise ConfigError(
                f"too many elections for one ZooKeeper session ({len(self._joined):,} so far): "
                f"their tickets' paths may take {_MAX_TICKET_PATHS:,} bytes in all. Use shorter "
                "names, or spread them over more coordinators"
            )
        self._joined |= elections
        self._joined_length = length

    def _forget(self, link: Link, changes: Sequence[Change]) -> None:
        for ticket in (change.ticket for change in changes if isinstance(change, Leave)):
            if ticket.election in self._joined and ticket.lease == lease_id(link.session.id):
                self._joined.remove(ticket.election)
                self._joined_length -= self._length(ticket.election)

    async def _erase(self, link: Link) -> None:
        found: list[str] = []
        level = [self._root]
        while level:
            found += level
            listed = await link.ask([GetChildren(path, None) for path in level], fresh=True)
            pairs = zip(level, listed, strict=True)
            level = [f"{path}/{name}" for path, names in pairs for name in names or ()]
        await link.ask([Delete(path, ANY_VERSION) for path in reversed(found)])
