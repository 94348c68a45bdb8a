"""Tickets: the children of /NS/elections/NAME, named as kazoo's Lock or Curator's latch would."""

import secrets
import uuid
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from kazoo.exceptions import NoNodeError
from kazoo.protocol.serialization import Create, GetChildren, GetData, Transaction

from coordinator import Unavailable
from coordinator.backend import Join, Place, Ticket
from coordinator_backends.zookeeper._connection import Connection, fault_of
from coordinator_backends.zookeeper._ensemble import lease_id

KAZOO, CURATOR = "__lock__", "-latch-"

_SEQUENCE = slice(-10, None)
_EPHEMERAL_SEQUENTIAL = 3


def _new_name(lease: str, join: Join) -> str:
    """The lease's id finds the ticket after a lost reply.

    The random half makes the name unique for ever, though sequence numbers restart with their
    folder. So a check or a deletion by name means this very ticket, token and all.
    """
    unique = lease + secrets.token_hex(8)
    return f"_c_{uuid.UUID(unique)}{CURATOR}" if join.layout == "curator" else unique + KAZOO


def _ticket(election: str, name: str, value: bytes | None, stat: Any) -> Ticket:
    return Ticket(election, name, stat.czxid, lease_id(stat.ephemeralOwner), value or b"")


def _in_sequence(children: list[str] | None) -> list[str]:
    """The tickets among a folder's children. Every change of leader pays for this."""
    names = [name for name in children or () if KAZOO in name or CURATOR in name]
    return sorted(names, key=itemgetter(_SEQUENCE))


def running_out(order: list[str]) -> bool:
    """The sequence sticks at 2147483647. The few numbers that slip past are near -2147483648."""
    return bool(order) and order[-1][_SEQUENCE] >= "2000000000"


class TicketNodes:
    def __init__(self, root: str) -> None:
        self.root = f"{root}/elections"

    def folder(self, election: str) -> str:
        return f"{self.root}/{election}"

    def path(self, ticket: Ticket) -> str:
        return f"{self.root}/{ticket.election}/{ticket.key}"

    async def join(self, conn: Connection, joins: Sequence[Join]) -> list[Ticket]:
        """One call at a time: two could both find no ticket, and both create one."""
        lease = lease_id(conn.session.id)
        ours = lease, f"_c_{lease[:8]}-{lease[8:12]}-{lease[12:]}"
        wanted = {join.election: join for join in joins}
        listed = dict(zip(wanted, await self._list(conn, list(wanted)), strict=True))
        await self._make_folders(conn, [e for e, names in listed.items() if names is None])
        ours_in = {e: n for e, names in listed.items() for n in names or () if n.startswith(ours)}
        found = await self._fetch(conn, list(ours_in.items()))
        made = await self._create(conn, [j for e, j in wanted.items() if e not in ours_in])
        tickets = {ticket.election: ticket for ticket in (*found, *made) if ticket}
        if missing := wanted.keys() - tickets.keys():
            folder = self.folder(min(missing))
            raise Unavailable(f"ZooKeeper at {conn.endpoint}: {folder} changed as we joined")
        return [tickets[join.election] for join in joins]

    async def places(self, conn: Connection, tickets: Sequence[Ticket]) -> list[Place | None]:
        """One round trip at the head, and two elsewhere, however long the queue."""
        places: dict[Ticket, Place | None] = {}
        fresh = True
        # A round is repeated only when a ticket ahead has gone, and none is ever put there.
        while asking := [ticket for ticket in tickets if ticket not in places]:
            elections = list({ticket.election for ticket in asking})
            listed = zip(elections, await self._list(conn, elections, fresh), strict=True)
            orders = {
                election: await self._in_order(conn, election, names) for election, names in listed
            }
            ahead: dict[Ticket, str] = {}
            for ticket in asking:
                order = orders[ticket.election]
                if ticket.key not in order:
                    places[ticket] = None
                elif position := order.index(ticket.key):
                    ahead[ticket] = order[position - 1]
                else:
                    places[ticket] = Place(None)
            found = await self._fetch(conn, [(t.election, name) for t, name in ahead.items()])
            places |= {t: Place(other) for t, other in zip(ahead, found, strict=True) if other}
            fresh = False
        return [places[ticket] for ticket in tickets]

    async def queue(self, conn: Connection, election: str) -> list[Ticket]:
        fresh = True
        while True:
            (children,) = await self._list(conn, [election], fresh)
            found = await self._by_token(conn, election, children)
            # With all of them gone meanwhile, it does not follow that the queue was ever empty.
            if found or not _in_sequence(children):
                return found
            fresh = False

    async def listing(self, conn: Connection) -> dict[str, list[str]]:
        """The name of every ticket, by election."""
        (names,) = await conn.ask([GetChildren(self.root, None)], fresh=True)
        elections = sorted(names or ())
        listed = zip(elections, await self._list(conn, elections, False), strict=True)
        return {
            election: order for election, children in listed if (order := _in_sequence(children))
        }

    async def _make_folders(self, conn: Connection, elections: Sequence[str]) -> None:
        """In one write, unless one of them has just been made, or their parent is missing."""
        steps = [Create(self.folder(election), b"", conn.acl, 0) for election in elections]
        if steps and fault_of(steps, *await conn.ask([Transaction(steps)])):
            await conn.make_folders(step.path for step in steps)

    async def _create(self, conn: Connection, joins: Sequence[Join]) -> list[Ticket]:
        """All the tickets in one write. Empty if a folder, or the first ticket, was deleted."""
        if not joins:
            return []
        lease = lease_id(conn.session.id)
        steps = [
            Create(
                f"{self.folder(join.election)}/{_new_name(lease, join)}",
                join.value,
                conn.acl,
                _EPHEMERAL_SEQUENTIAL,
            )
            for join in joins
        ]
        (paths,) = await conn.ask([Transaction(steps)], size=sum(len(j.value) for j in joins))
        if fault := fault_of(steps, paths):
            step, error = fault
            if isinstance(error, NoNodeError):
                return []
            raise conn.explain(error, step.path)
        names = [path.rpartition("/")[2] for path in paths]
        # The znodes of one transaction share their czxid, so one of them tells every token.
        (first,) = await self._fetch(conn, [(joins[0].election, names[0])])
        return [
            replace(first, election=join.election, key=name, value=join.value)
            for join, name in zip(joins, names, strict=True)
            if first
        ]

    async def _list(
        self, conn: Connection, elections: Sequence[str], fresh: bool = True
    ) -> list[list[str] | None]:
        return await conn.ask([GetChildren(self.folder(e), None) for e in elections], fresh=fresh)

    async def _in_order(
        self, conn: Connection, election: str, children: list[str] | None
    ) -> list[str]:
        """Names, head first. Once the sequence has run out, only tokens give the order."""
        order = _in_sequence(children)
        if running_out(order):
            return [ticket.key for ticket in await self._by_token(conn, election, children)]
        return order

    async def _by_token(
        self, conn: Connection, election: str, children: list[str] | None
    ) -> list[Ticket]:
        found = await self._fetch(conn, [(election, name) for name in _in_sequence(children)])
        return sorted(filter(None, found), key=lambda ticket: ticket.token)

    async def _fetch(self, conn: Connection, names: list[tuple[str, str]]) -> list[Ticket | None]:
        answers = await conn.ask([GetData(f"{self.folder(e)}/{name}", None) for e, name in names])
        return [a and _ticket(*name, *a) for name, a in zip(names, answers, strict=True)]
