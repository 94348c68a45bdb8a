"""What each candidate defines, for `status`; and the removal of tasks that nobody runs."""

import asyncio
from collections.abc import Container, Mapping
from functools import partial
from typing import Any, TypedDict

from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._tasks import output
from coordinator._tasks.task import Task
from coordinator.backend import Ticket

CHUNK = 200
FORGET_AFTER_MS = 30 * 86_400_000


class CrontabInfo(TypedDict):
    """The crontab that a candidate runs. `loaded` is in ms since the epoch."""

    file: str
    version: str
    """Equal on hosts that would run the same things, however their files are laid out."""
    loaded: int
    refused: str | None
    """Why, if the latest reload was refused. The file is then no longer this version."""


async def publish(
    client: Client, ticket: Ticket, tasks: Mapping[str, Task], crontab: CrontabInfo | None
) -> None:
    """Store our definitions under our lease's id, and drop those of leases that have left.

    Each record has "tasks", and may have "digests" and "commands", all by task. The first may have
    "crontab". A command is shortened and masked, so only the digests tell whether two are equal.
    """
    records, folder = client.records, keys.definitions(ticket.election)
    items = list(tasks.items())
    ours = {
        f"{folder}/{ticket.lease}.{start}": _definitions(items[start : start + CHUNK])
        for start in range(0, len(items), CHUNK)
    }
    if crontab:
        ours.setdefault(f"{folder}/{ticket.lease}.0", _definitions([]))["crontab"] = crontab
    stored = {doc.key: doc.body for doc in await records.read(folder)}
    queue = await client.store.retry(partial(client.store.queue, ticket.election))
    others = {other.lease for other in queue} - {ticket.lease}
    keep = {key: body for key, body in stored.items() if lease_of(key) in others} | ours

    async def store(key: str) -> None:
        await records.edit(key, lambda _: keep.get(key), ticket)

    await asyncio.gather(*(store(key) for key in stored | keep if stored.get(key) != keep.get(key)))


def _definitions(tasks: list[tuple[str, Task]]) -> dict[str, Any]:
    body = {"tasks": {name: str(task) for name, task in tasks}}
    if digests := {name: task.digest for name, task in tasks if task.digest}:
        body["digests"] = digests
    if commands := {name: task.command for name, task in tasks if task.command}:
        body["commands"] = commands
    return body


def lease_of(definitions_key: str) -> str:
    return definitions_key.rpartition("/")[2].partition(".")[0]


async def forget_old_tasks(
    client: Client, ticket: Ticket, defined: Container[str], no_output: Container[str]
) -> None:
    """Delete old output, and the old history of tasks that the leader does not define."""
    records, horizon = client.records, client.wall_ms() - FORGET_AFTER_MS

    def delete(_: Any) -> None:
        return None

    docs = await records.read(keys.ledgers(ticket.election))
    names = [doc.key.rpartition("/")[2] for doc in docs]
    await output.forget(client, ticket.election, names, no_output, horizon)
    for doc in docs:
        task, ledger = doc.key.rpartition("/")[2], doc.body
        last = max([ledger["cursor"], *(entry["slot"] for entry in ledger["recent"])])
        undoing = any(work["state"] == "undoing" for work in ledger["open"])
        if task not in defined and last < horizon and not ledger.get("keep") and not undoing:
            for page in await records.read(keys.pages(ticket.election, task)):
                await records.edit(page.key, delete, ticket)
            await records.edit(doc.key, delete, ticket)
