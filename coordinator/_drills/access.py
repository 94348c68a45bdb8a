"""The drill's own dealings with the store. Each connects afresh, since the store may have died."""

import os
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from coordinator import Coordinator
from coordinator._drills.history import Slots
from coordinator._drills.stage import ELECTION
from coordinator._engine.engine import Engine
from coordinator._lab.sandbox import Errand
from coordinator._operator import controls, reports

T = TypeVar("T")

_LIMIT = 10
_TO_ERASE = "COORDINATOR_DRILL_ERASE"


def _ask(url: str, work: Callable[[Engine], Awaitable[T]], limit: float = _LIMIT) -> T:
    co = Coordinator(url, node="drill")
    engine = co._engine

    async def ask() -> T:
        return await engine.store.within(work(engine), limit)

    try:
        return engine.runtime.run(ask())
    finally:
        co.stop()


def granted_ttl(url: str, ttl: float) -> float:
    async def try_one(engine: Engine) -> float:
        store = engine.store
        lease = await store.attempt(store.backend.grant(ttl))
        await store.attempt(store.backend.revoke(lease))
        return lease.ttl

    return _ask(url, lambda engine: engine.store.retry(partial(try_one, engine)))


def queue(url: str) -> list[str]:
    status = _ask(url, lambda engine: reports.status(engine, ELECTION))
    return [candidate["node"] for candidate in status["candidates"]]


def hand_over(url: str, target: str, limit: float) -> float:
    """Return when the request was made, which leaves out the time that it took to connect."""

    async def request(engine: Engine) -> float:
        await reports.queue_of(engine, ELECTION)
        asked = time.monotonic()
        await controls.handover(engine, ELECTION, target)
        return asked

    return _ask(url, request, limit + _LIMIT)


def slots(url: str) -> list[Slots]:
    """The final records that the store still holds."""
    return [
        Slots(run["task"], run["slot"], run.get("until", run["slot"]), run["outcome"])
        for run in _ask(url, lambda engine: reports.runs(engine, ELECTION))
        if "state" not in run and not run.get("retried")
    ]


def erase(url: str) -> None:
    _ask(url, lambda engine: engine.store.retry(engine.store.backend.erase), 3 * _LIMIT)


def eraser(url: str) -> Errand:
    """`erase`, for when the drill itself has been killed."""
    return Errand([sys.executable, "-P", "-m", __name__], {_TO_ERASE: url})


if __name__ == "__main__":
    erase(os.environ[_TO_ERASE])
