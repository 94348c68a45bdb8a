"""Who leads, who waits and what ran, in the shapes that `--json` prints."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from coordinator._decisions.card import Card, holder
from coordinator._decisions.control import EVERY_TASK, Control, is_paused
from coordinator._decisions.ledger import Entry, Ledger
from coordinator._decisions.schedule import Cron, Every
from coordinator._engine import keys
from coordinator._engine.engine import Engine
from coordinator._errors import ConfigError
from coordinator._model import to_datetime
from coordinator._scheduler.history import closed_entries
from coordinator._scheduler.housekeeping import lease_of
from coordinator.backend import Ticket

T = TypeVar("T")

AT_ONCE = 25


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


async def require(engine: Engine, election: str, task: str | None = None) -> None:
    """Refuse a name that the store has never heard of, since it is nearly always a typo."""
    report = await status(engine, election)
    tasks = [each["name"] for each in report["tasks"]]
    if not (report["candidates"] or tasks or await _logged_terms(engine, election)):
        known = await election_names(engine)
        raise ConfigError(f"{engine.store.where} has no election {election!r}; {_offer(known)}")
    if task is not None and task not in tasks:
        raise ConfigError(f"election {election!r} has no task {task!r}; {_offer(tasks)}")


def _offer(names: list[str]) -> str:
    return f"it has {some(names)}" if names else "it has none yet"


def some(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


async def each_election(
    engine: Engine, names: list[str], read: Callable[[Engine, str], Awaitable[T]], limit: float
) -> list[T]:
    """The limit is for a few elections at a time, so that it fits a namespace of any size."""
    found: list[T] = []
    for start in range(0, len(names), AT_ONCE):
        reads = asyncio.gather(*(read(engine, name) for name in names[start : start + AT_ONCE]))
        found += await engine.store.within(reads, limit)
    return found


async def status(engine: Engine, election: str) -> dict[str, Any]:
    before = await queue_of(engine, election)
    control, ledgers, definitions = await asyncio.gather(
        engine.records.get(keys.control(election)),
        ledgers_of(engine, election),
        definitions_of(engine, election),
    )
    queue = await queue_of(engine, election) if ledgers else before
    cards = [Card.of(ticket) for ticket in queue]
    ours = [
        (card.node, definitions.get(ticket.lease, {}))
        for ticket, card in zip(queue, cards, strict=True)
        if not card.foreign
    ]
    names = sorted({*ledgers, *(name for _, tasks in ours for name in tasks)})
    standing = _tokens(before + queue)
    # A change of leader may hold a slot up for one TTL.
    late = engine.wall_ms() - int(engine.ttl * 1000)
    return {
        "name": election,
        "leader": asdict(holder(queue[0])) if queue else None,
        "candidates": [
            {**asdict(holder(ticket)), "priority": card.priority, "foreign": card.foreign}
            for ticket, card in zip(queue, cards, strict=True)
        ],
        "paused": is_paused(control.body, EVERY_TASK),
        "tasks": [_task(n, ledgers.get(n), control.body, ours, standing, late) for n in names],
    }


def _task(
    name: str,
    ledger: Ledger | None,
    control: Control,
    candidates: list[tuple[str, dict[str, str]]],
    standing: set[int],
    late: int,
) -> dict[str, Any]:
    defined = [{"node": node, "definition": tasks.get(name)} for node, tasks in candidates]
    variants = {each["definition"] for each in defined}
    # The task of `coordinator once` is defined by whichever host comes by.
    retired = variants == {None} and not (ledger and ledger.get("keep"))
    paused = is_paused(control, name)
    due = next_slot(ledger) if ledger and not retired else None
    entries = _entries(name, ledger["recent"], ledger) if ledger else []
    started = [_run(entry, standing) for entry in entries if "attempt" in entry]
    return {
        "name": name,
        "schedule": ledger["schedule"] if ledger else None,
        "last": next((run for run in reversed(started) if run["outcome"] != "running"), None),
        "last_success": _time(ledger.get("succeeded") if ledger else None),
        "running": [run for run in started if run["outcome"] == "running"],
        "next": _time(due),
        "paused": paused,
        "overdue": due is not None and due < late and not paused,
        "retired": retired,
        "differs": len(variants) > 1,
        "definitions": defined if len(variants) > 1 else [],
    }


async def history(engine: Engine, election: str, task: str | None = None) -> dict[str, Any]:
    """Terms and runs, oldest first."""
    before = await queue_of(engine, election)
    terms, entries = await _logged_terms(engine, election), await runs(engine, election, task)
    standing, now = _tokens(before + await queue_of(engine, election)), engine.wall_ms()
    return {
        "election": election,
        "terms": [_term(term, standing, now) for term in terms],
        "runs": [_run(entry, standing) for entry in entries],
    }


def _tokens(tickets: list[Ticket]) -> set[int]:
    """Give it the queue from before and after a read: only a token in neither is surely lost."""
    return {holder(ticket).token for ticket in tickets}


def _term(term: dict[str, Any], standing: set[int], now: int) -> dict[str, Any]:
    current = "ended" not in term and term["token"] in standing
    until = now if current else term.get("ended")
    return {
        "node": term["node"],
        "token": term["token"],
        "began": _time(term["began"]),
        "ended": _time(term.get("ended")),
        "seconds": None if until is None else max(0, until - term["began"]) / 1000,
        "reason": None if current else term.get("reason", "node lost"),
    }


def _run(entry: dict[str, Any], standing: set[int]) -> dict[str, Any]:
    outcome, error = entry.get("state") or entry["outcome"], entry.get("error")
    if outcome == "running" and entry["token"] not in standing:
        outcome, error = "interrupted", "its leader was lost"
    return {
        "task": entry["task"],
        "slot": _time(entry["slot"]),
        "until": _time(entry.get("until")),
        "count": entry.get("count", 1),
        "trigger": entry.get("trigger"),
        "node": entry["node"],
        "token": entry["token"],
        "attempt": entry.get("attempt"),
        "started": _time(entry.get("started")),
        "seconds": max(0, entry["ended"] - entry["started"]) / 1000 if "ended" in entry else None,
        "outcome": outcome,
        "final": "state" not in entry and not entry.get("retried"),
        "error": error,
        "undo_errors": entry.get("undo_errors", []),
    }


def _time(ms: int | None) -> datetime | None:
    return None if ms is None else to_datetime(ms)


async def _logged_terms(engine: Engine, election: str) -> list[dict[str, Any]]:
    return list((await engine.records.get(keys.terms(election))).body.get("terms", []))


async def has_begun(engine: Engine, ticket: Ticket) -> bool:
    """Whether a term is going on under this ticket. Heading the queue comes before that."""
    token, terms = holder(ticket).token, await _logged_terms(engine, ticket.election)
    return Card.of(ticket).foreign or any(t["token"] == token and "ended" not in t for t in terms)


async def runs(engine: Engine, election: str, task: str | None = None) -> list[dict[str, Any]]:
    """Every retained entry as it is stored, by slot. One that is still open has a `state` too."""
    found: list[dict[str, Any]] = []
    for name, ledger in (await ledgers_of(engine, election)).items():
        if task in (None, name):
            closed = await closed_entries(engine.records, election, name, ledger)
            found += _entries(name, closed, ledger)
    return sorted(found, key=lambda run: (run["slot"], run["task"], run.get("attempt", 0)))


def _entries(task: str, closed: list[Entry], ledger: Ledger) -> list[dict[str, Any]]:
    # An entry that waits for another attempt is among the closed ones already.
    unfinished = (work for work in ledger["open"] if work["state"] != "waiting")
    return [
        *({"task": task, **entry} for entry in closed),
        *({"task": task, "state": work["state"], **work["entry"]} for work in unfinished),
    ]
