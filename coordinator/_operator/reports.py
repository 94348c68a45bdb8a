"""Who leads, who waits and what ran, as JSON values. Times are ms since the epoch."""

import asyncio
from functools import partial
from typing import Any

from coordinator._decisions.card import Card, holder
from coordinator._decisions.control import EVERY_TASK, is_paused
from coordinator._decisions.ledger import Ledger
from coordinator._decisions.schedule import Cron, Every
from coordinator._engine import keys
from coordinator._engine.engine import Engine
from coordinator._scheduler.history import closed_entries
from coordinator._scheduler.housekeeping import lease_of
from coordinator.backend import Ticket


async def queue_of(engine: Engine, election: str) -> list[Ticket]:
    return await engine.store.retry(partial(engine.store.queue, election))


async def election_names(engine: Engine) -> list[str]:
    """Those with a candidate, and those that have ever had a leader."""
    store = engine.store
    live = await store.retry(lambda: store.attempt(store.backend.elections()))
    past = [doc.key.rpartition("/")[2] for doc in await engine.records.read(keys.TERMS)]
    return sorted(name for name in {*live, *past} if not name.endswith(keys.MEMBERS))


async def ledgers_of(engine: Engine, election: str) -> dict[str, Ledger]:
    docs = await engine.records.read(keys.ledgers(election))
    return {doc.key.rpartition("/")[2]: doc.body for doc in docs}


async def definitions_of(engine: Engine, election: str) -> dict[str, dict[str, str]]:
    """By lease, each task's definition."""
    found: dict[str, dict[str, str]] = {}
    for doc in await engine.records.read(keys.definitions(election)):
        found.setdefault(lease_of(doc.key), {}).update(doc.body["tasks"])
    return found


def next_slot(ledger: Ledger) -> int | None:
    """The first slot that is not yet accounted for. The inverse of a schedule's `str`."""
    kind, _, rest = ledger["schedule"].partition(" ")
    if kind == "every":
        return Every.parse(rest).after(ledger["cursor"])
    if kind == "cron":
        return Cron.parse(*rest.rsplit(" ", 1)).after(ledger["cursor"])
    return None


async def status(engine: Engine, election: str) -> dict[str, Any]:
    queue, control, ledgers, definitions = await asyncio.gather(
        queue_of(engine, election),
        engine.records.get(keys.control(election)),
        ledgers_of(engine, election),
        definitions_of(engine, election),
    )
    candidates = [
        {
            "node": (card := Card.of(ticket)).node,
            "token": holder(ticket).token,
            "priority": card.priority,
            "foreign": card.foreign,
            "tasks": definitions.get(ticket.lease, {}),
        }
        for ticket in queue
    ]
    tasks = [
        {
            "name": name,
            "schedule": ledger["schedule"],
            "paused": is_paused(control.body, name),
            "open": ledger["open"],
            "last": next((e for e in reversed(ledger["recent"]) if "attempt" in e), None),
            "next": next_slot(ledger),
        }
        for name, ledger in ledgers.items()
    ]
    return {
        "name": election,
        "leader": {key: candidates[0][key] for key in ("node", "token")} if queue else None,
        "candidates": candidates,
        "paused": is_paused(control.body, EVERY_TASK),
        "tasks": tasks,
    }


async def terms(engine: Engine, election: str) -> list[dict[str, Any]]:
    """Oldest first. A term with no `ended` either leads now, or its node never came back to say."""
    return list((await engine.records.get(keys.terms(election))).body.get("terms", []))


async def runs(engine: Engine, election: str, task: str | None = None) -> list[dict[str, Any]]:
    """Every retained entry, by slot. One that is still open has a `state` too."""
    found: list[dict[str, Any]] = []
    for name, ledger in (await ledgers_of(engine, election)).items():
        if task in (None, name):
            closed = await closed_entries(engine.records, election, name, ledger)
            found += [{"task": name, **entry} for entry in closed]
            # An entry that waits for another attempt is among the closed ones already.
            unfinished = (work for work in ledger["open"] if work["state"] != "waiting")
            found += [{"task": name, "state": w["state"], **w["entry"]} for w in unfinished]
    return sorted(found, key=lambda run: (run["slot"], run["task"], run.get("attempt", 0)))
