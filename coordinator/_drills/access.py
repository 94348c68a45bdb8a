"""The drill's own dealings with the store. Each connects afresh, since the store may have died."""

import os
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from coordinator import Coordinator
from coordinator._admin import controls, reports
from coordinator._drills.deployment import ELECTION
from coordinator._drills.observations import Slots
from coordinator._election.tickets import holder
from coordinator._servers.sandbox import Errand
from coordinator._store.client import Client

T = TypeVar("T")

_LIMIT = 10
_TO_ERASE = "COORDINATOR_DRILL_ERASE"


def _ask(url: str, work: Callable[[Client], Awaitable[T]], limit: float = _LIMIT) -> T:
    co = Coordinator(url, node="drill")
    client = co._client

    async def ask() -> T:
        return await client.store.within(work(client), limit)

    try:
        return client.runtime.run(ask())
    finally:
        co.stop()


def granted_ttl(url: str, ttl: float) -> float:
    async def try_one(client: Client) -> float:
        store = client.store
        lease = await store.attempt(store.backend.grant(ttl))
        await store.attempt(store.backend.revoke(lease))
        return lease.ttl

    return _ask(url, lambda client: client.store.retry(partial(try_one, client)))


def queue(url: str) -> list[str]:
    tickets = _ask(url, lambda client: reports.queue_of(client, ELECTION))
    return [holder(ticket).node for ticket in tickets]


def hand_over(url: str, election: str, target: str, limit: float) -> float:
    """Return when the request was made, which leaves out the time that it took to connect."""

    async def request(client: Client) -> float:
        await reports.queue_of(client, election)
        asked = time.monotonic()
        await controls.handover(client, election, target)
        return asked

    return _ask(url, request, limit + _LIMIT)


def slots(url: str) -> list[Slots]:
    """The final records that the store still holds."""
    return [
        Slots(run["task"], run["slot"], run.get("until", run["slot"]), run["outcome"])
        for run in _ask(url, lambda client: reports.runs(client, ELECTION))
        if "state" not in run and not run.get("retried")
    ]


def erase(url: str) -> None:
    _ask(url, lambda client: client.store.retry(client.store.backend.erase), 3 * _LIMIT)


def eraser(url: str) -> Errand:
    """`erase`, for when the drill itself has been killed."""
    return Errand([sys.executable, "-P", "-m", __name__], {_TO_ERASE: url})


if __name__ == "__main__":
    erase(os.environ[_TO_ERASE])
