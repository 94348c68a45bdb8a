"""Tickets: the children of /NS/elections/NAME, named as kazoo's Lock or Curator's latch would."""

import secrets
import uuid
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from kazoo.protocol.serialization import Create2, GetChildren, GetData

from coordinator._errors import Unavailable
from coordinator.backend import Join, Place, Ticket
from coordinator_backends.zookeeper._ensemble import lease_id
from coordinator_backends.zookeeper._link import Link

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


def running_out(line: list[str]) -> bool:
    """The sequence sticks at 2147483647. The few numbers that slip past are near -2147483648."""
    return bool(line) and line[-1][_SEQUENCE] >= "2000000000"


class Tickets:
    def __init__(self, root: str) -> None:
        self.root = f"{root}/elections"

    def folder(self, election: str) -> str:
        return f"{self.root}/{election}"

    def path(self, ticket: Ticket) -> str:
        return f"{self.root}/{ticket.election}/{ticket.key}"

    async def join(self, link: Link, joins: Sequence[Join]) -> list[Ticket]:
        """One call at a time: two could both find no ticket, and both create one."""
        lease = lease_id(link.session.id)
        ours = lease, f"_c_{lease[:8]}-{lease[8:12]}-{lease[12:]}"
        wanted = {join.election: join for join in joins}
        listed = dict(zip(wanted, await self._list(link, list(wanted)), strict=True))
        await link.make_folders(self.folder(e) for e, names in listed.items() if names is None)
        requests = []
        for election, join in wanted.items():
            folder = self.folder(election)
            if name := next((n for n in listed[election] or () if n.startswith(ours)), None):
                requests.append(GetData(f"{folder}/{name}", None))
            else:
                path = f"{folder}/{_new_name(lease, join)}"
                requests.append(Create2(path, join.value, link.acl, _EPHEMERAL_SEQUENTIAL))
        answers = await link.ask(requests)
        tickets = {}
        for join, request, answer in zip(wanted.values(), requests, answers, strict=True):
            if answer is None:
                folder = self.folder(join.election)
                raise Unavailable(f"ZooKeeper at {link.endpoint}: {folder} changed as we joined")
            found, stat = answer
            path, value = (request.path, found) if request.type == GetData.type else (found, None)
            value = join.value if value is None else value
            tickets[join.election] = _ticket(join.election, path.rpartition("/")[2], value, stat)
        return [tickets[join.election] for join in joins]

    async def places(self, link: Link, tickets: Sequence[Ticket]) -> list[Place | None]:
        """One round trip at the head, and two elsewhere, however long the queue."""
        places: dict[Ticket, Place | None] = {}
        fresh = True
        # A round is repeated only when a ticket ahead has gone, and none is ever put there.
        while asking := [ticket for ticket in tickets if ticket not in places]:
            elections = list({ticket.election for ticket in asking})
            listed = zip(elections, await self._list(link, elections, fresh), strict=True)
            lines = {
                election: await self._line(link, election, names) for election, names in listed
            }
            ahead: dict[Ticket, str] = {}
            for ticket in asking:
                line = lines[ticket.election]
                if ticket.key not in line:
                    places[ticket] = None
                elif position := line.index(ticket.key):
                    ahead[ticket] = line[position - 1]
                else:
                    places[ticket] = Place(None)
            found = await self._fetch(link, [(t.election, name) for t, name in ahead.items()])
            places |= {t: Place(other) for t, other in zip(ahead, found, strict=True) if other}
            fresh = False
        return [places[ticket] for ticket in tickets]

    async def queue(self, link: Link, election: str) -> list[Ticket]:
        fresh = True
        while True:
            (children,) = await self._list(link, [election], fresh)
            found = await self._by_token(link, election, children)
            # With all of them gone meanwhile, it does not follow that the queue was ever empty.
            if found or not _in_sequence(children):
                return found
            fresh = False

    async def listing(self, link: Link) -> dict[str, list[str]]:
        """The name of every ticket, by election."""
        (names,) = await link.ask([GetChildren(self.root, None)], fresh=True)
        elections = sorted(names or ())
        listed = zip(elections, await self._list(link, elections, False), strict=True)
        return {election: line for election, children in listed if (line := _in_sequence(children))}

    async def _list(
        self, link: Link, elections: Sequence[str], fresh: bool = True
    ) -> list[list[str] | None]:
        return await link.ask([GetChildren(self.folder(e), None) for e in elections], fresh=fresh)

    async def _line(self, link: Link, election: str, children: list[str] | None) -> list[str]:
        """Names, head first. Once the sequence has run out, only tokens give the order."""
        line = _in_sequence(children)
        if running_out(line):
            return [ticket.key for ticket in await self._by_token(link, election, children)]
        return line

    async def _by_token(
        self, link: Link, election: str, children: list[str] | None
    ) -> list[Ticket]:
        found = await self._fetch(link, [(election, name) for name in _in_sequence(children)])
        return sorted(filter(None, found), key=lambda ticket: ticket.token)

    async def _fetch(self, link: Link, names: list[tuple[str, str]]) -> list[Ticket | None]:
        answers = await link.ask([GetData(f"{self.folder(e)}/{name}", None) for e, name in names])
        return [a and _ticket(*name, *a) for name, a in zip(names, answers, strict=True)]
