"""Keeping a node from standing, in every election of the namespace."""

import asyncio
from collections.abc import Iterable
from typing import Any

from coordinator._admin.actions import Action
from coordinator._admin.controls import require_current
from coordinator._admin.names import nearest_first, offer
from coordinator._admin.reports import each_election, election_names, queue_of
from coordinator._admin.results import CordonResult, CordonStatus
from coordinator._election.tickets import TicketInfo
from coordinator._errors import ConfigError, Conflict
from coordinator._model import some, to_datetime
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator.backend import Ticket

MAX_CORDONS = 1000
POLL = 0.2


async def cordons_of(client: Client) -> tuple[CordonStatus, ...]:
    nodes = (await client.records.get(keys.CORDONS)).body.get("nodes", {})
    return tuple(
        CordonStatus(node, to_datetime(each["at"]), each["by"], each.get("reason"))
        for node, each in sorted(nodes.items())
    )


async def cordon(
    client: Client, node: str, force: bool, action: Action, limit: float
) -> CordonResult:
    """`node` is a node's name, or the host of nodes with default names.

    Each exchange with the store is given `limit` seconds.
    """
    within = client.store.within
    names = await within(election_names(client), limit)
    queues = dict(zip(names, await each_election(client, names, queue_of, limit), strict=True))
    tickets = [ticket for queue in queues.values() for ticket in queue]
    ours = [ticket for ticket in tickets if node in _names(ticket)]
    elections = list(dict.fromkeys(ticket.election for ticket in ours))
    require_current(ours, "a cordon", "stop that node instead")
    if not ours and not force:
        known = await within(_former_nodes(client), limit)
        known.update(*map(_names, tickets))
        if node not in known:
            raise ConfigError(
                f"{client.store.where} has no node {node!r} (if it is down and has never led, "
                f"pass --force); {offer(node, known)}"
            )
    entry = {"at": client.wall_ms(), **action.who}

    # Decided inside the compare-and-set, or two operators could each take one of the last two.
    def add(record: Any) -> Any:
        nodes = {**record.get("nodes", {}), node: entry}
        last = [name for name in elections if not any(_may_lead(t, nodes) for t in queues[name])]
        if last and not force:
            raise Conflict(
                f"{node!r} is the last candidate in {some(last)}, where nobody would lead: start "
                "or uncordon another first, or pass --force"
            )
        if len(nodes) > MAX_CORDONS:
            raise Conflict(f"{MAX_CORDONS:,} nodes are cordoned already: uncordon some first")
        return {**record, "nodes": nodes}

    await within(client.records.edit(keys.CORDONS, add), limit)
    await within(action.note(node=node), limit)
    host = TicketInfo.of(ours[0]).host if ours else ""
    return CordonResult(node, True, tuple(elections), None if host in ("", node) else host)


async def until_gone(client: Client, node: str, elections: list[str], limit: float) -> None:
    while elections:
        await asyncio.sleep(POLL)
        queues = await each_election(client, elections, queue_of, limit)
        elections = sorted({t.election for queue in queues for t in queue if node in _names(t)})


async def uncordon(client: Client, node: str, force: bool, action: Action) -> None:
    if node not in (cordoned := [each.node for each in await cordons_of(client)]):
        if force:
            return
        others = f"these are: {nearest_first(node, cordoned)}" if cordoned else "none is"
        raise ConfigError(f"node {node!r} is not cordoned; {others}")

    def remove(record: Any) -> Any:
        nodes = {name: each for name, each in record.get("nodes", {}).items() if name != node}
        return {**record, "nodes": nodes}

    await client.records.edit(keys.CORDONS, remove)
    await action.note(node=node)


def _names(ticket: Ticket) -> set[str]:
    """Those by which its node can be cordoned. Another program cannot be."""
    info = TicketInfo.of(ticket)
    return set() if info.foreign else {info.node, info.host} - {""}


def _may_lead(ticket: Ticket, cordoned: Iterable[str]) -> bool:
    """Another program does not count, since it would run none of our work."""
    return bool(names := _names(ticket)) and names.isdisjoint(cordoned)


async def _former_nodes(client: Client) -> set[str]:
    logs = await client.records.read(keys.TERMS)
    led = {term["node"] for log in logs for term in log.body.get("terms", [])}
    return led | {each.node for each in await cordons_of(client)}
