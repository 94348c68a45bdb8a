"""What each candidate defines, for `status`; and the removal of tasks that nobody runs."""

import asyncio
from collections.abc import Container, Mapping
from functools import partial
from typing import Any

from coordinator._engine import keys
from coordinator._engine.engine import Engine
from coordinator.backend import Ticket

CHUNK = 200
FORGET_AFTER_MS = 30 * 86_400_000


async def publish(engine: Engine, ticket: Ticket, tasks: Mapping[str, str]) -> None:
    """Store our definitions under our lease's id, and drop those of leases that have left."""
    records, folder = engine.records, keys.definitions(ticket.election)
    items = list(tasks.items())
    ours = {
        f"{folder}/{ticket.lease}.{start}": {"tasks": dict(items[start : start + CHUNK])}
        for start in range(0, len(items), CHUNK)
    }
    stored = {doc.key: doc.body for doc in await records.read(folder)}
    queue = await engine.store.retry(partial(engine.store.queue, ticket.election))
    others = {other.lease for other in queue} - {ticket.lease}
    keep = {key: body for key, body in stored.items() if lease_of(key) in others} | ours

    async def store(key: str) -> None:
        await records.edit(key, lambda _: keep.get(key), ticket)

    await asyncio.gather(*(store(key) for key in stored | keep if stored.get(key) != keep.get(key)))


def lease_of(definitions_key: str) -> str:
    return definitions_key.rpartition("/")[2].partition(".")[0]


async def forget_old_tasks(engine: Engine, ticket: Ticket, defined: Container[str]) -> None:
    """Delete the history of tasks that the leader does not define, once it has gone cold."""
    records, horizon = engine.records, engine.wall_ms() - FORGET_AFTER_MS

    def delete(_: Any) -> None:
        return None

    for doc in await records.read(keys.ledgers(ticket.election)):
        task, ledger = doc.key.rpartition("/")[2], doc.body
        last = max([ledger["cursor"], *(entry["slot"] for entry in ledger["recent"])])
        undoing = any(work["state"] == "undoing" for work in ledger["open"])
        if task not in defined and last < horizon and not ledger.get("keep") and not undoing:
            for page in await records.read(keys.pages(ticket.election, task)):
                await records.edit(page.key, delete, ticket)
            await records.edit(doc.key, delete, ticket)
