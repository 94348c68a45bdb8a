"""An election's queue and records, as they are stored."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from coordinator._election.term_log import in_order
from coordinator._election.tickets import TicketInfo, holder
from coordinator._model import to_datetime
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._tasks.housekeeping import lease_of
from coordinator._tasks.ledger import Entry, Ledger
from coordinator._tasks.pages import closed_entries
from coordinator.backend import Ticket

T = TypeVar("T")

AT_ONCE = 25
LONG_READ = 30.0
"""Seconds for reading thousands of tasks, from a store that has just answered a small request."""
FAR_AHEAD_MS = 60_000
"""A cursor that is further ahead of the clock than this was put there by a wrong clock."""


@dataclass(slots=True)
class Published:
    """What one candidate says that it runs. All but `crontab` are by task."""

    tasks: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    commands: dict[str, str] = field(default_factory=dict)
    crontab: dict[str, Any] = field(default_factory=dict)


async def queue_of(client: Client, election: str) -> list[Ticket]:
    return await client.store.retry(partial(client.store.queue, election))


async def election_names(client: Client) -> list[str]:
    """Those with a candidate, and those that have ever had a leader."""
    store = client.store
    live = await store.retry(lambda: store.attempt(store.backend.elections()))
    past = [doc.key.rpartition("/")[2] for doc in await client.records.read(keys.TERMS)]
    return sorted(name for name in {*live, *past} if not name.endswith(keys.MEMBERS))


async def each_election(
    client: Client, names: list[str], read: Callable[[Client, str], Awaitable[T]], limit: float
) -> list[T]:
    """The limit is for a few elections at a time, so that it fits a namespace of any size."""
    found: list[T] = []
    for start in range(0, len(names), AT_ONCE):
        reads = asyncio.gather(*(read(client, name) for name in names[start : start + AT_ONCE]))
        found += await client.store.within(reads, limit)
    return found


async def ledgers_of(
    client: Client, election: str, task: str | None = None, limit: float | None = None
) -> dict[str, Ledger]:
    """By task: all of them, or that of `task` alone."""
    if task is not None:
        ledger = (await client.records.get(keys.ledger(election, task))).body
        return {task: ledger} if ledger else {}
    docs = await client.records.read(keys.ledgers(election), limit)
    return {doc.key.rpartition("/")[2]: doc.body for doc in docs}


async def definitions_of(client: Client, election: str) -> dict[str, Published]:
    """By lease."""
    found: dict[str, Published] = {}
    for doc in await client.records.read(keys.definitions(election)):
        published = found.setdefault(lease_of(doc.key), Published())
        published.tasks |= doc.body["tasks"]
        published.digests |= doc.body.get("digests", {})
        published.commands |= doc.body.get("commands", {})
        published.crontab |= doc.body.get("crontab", {})
    return found


async def terms_of(client: Client, election: str) -> list[dict[str, Any]]:
    return in_order((await client.records.get(keys.terms(election))).body)


def term_under(ticket: Ticket, terms: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The term that is going on under this ticket. Heading the queue comes before that."""
    token = holder(ticket).token
    return next((t for t in terms if t["token"] == token and "ended" not in t), None)


def has_begun(ticket: Ticket, terms: list[dict[str, Any]]) -> bool:
    return TicketInfo.of(ticket).foreign or term_under(ticket, terms) is not None


def is_outdated(ticket: Ticket) -> bool:
    info = TicketInfo.of(ticket)
    return not info.foreign and info.features < 1


def is_ahead(ledger: Ledger, now: int) -> bool:
    return ledger["cursor"] > now + FAR_AHEAD_MS


def tokens_of(tickets: list[Ticket]) -> set[int]:
    """Pass the queue from before a read and after it: a leader is lost only if in neither."""
    return {holder(ticket).token for ticket in tickets}


def time_of(ms: int | None) -> datetime | None:
    return None if ms is None else to_datetime(ms)


async def runs(client: Client, election: str, task: str | None = None) -> list[dict[str, Any]]:
    """Every retained entry, by slot."""
    found: list[dict[str, Any]] = []
    for name, ledger in (await ledgers_of(client, election, task)).items():
        closed = await closed_entries(client.records, election, name, ledger)
        found += [*named(name, closed), *unfinished(name, ledger)]
    return sorted(found, key=by_slot)


def named(task: str, entries: list[Entry]) -> list[dict[str, Any]]:
    return [{"task": task, **entry} for entry in entries]


def unfinished(task: str, ledger: Ledger) -> list[dict[str, Any]]:
    """Each with its `state`. One that waits for another attempt is among the closed ones."""
    opened = (work for work in ledger["open"] if work["state"] != "waiting")
    return [{"task": task, "state": work["state"], **work["entry"]} for work in opened]


def by_slot(entry: dict[str, Any]) -> tuple[Any, ...]:
    # A rerun counts its attempts from one again. Ties keep the order in which they were closed.
    rerun = entry["started"] if "rerun" in entry else 0
    return entry["slot"], entry["task"], rerun, entry.get("attempt", 0)
