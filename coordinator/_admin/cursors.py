"""Bringing a task's cursor back to the present, after a leader's clock was ahead.

This alone lets a slot be claimed twice, so it is only ever an operator's decision.
"""

from functools import partial
from typing import Any

from coordinator._admin import reports
from coordinator._admin.doctor import probe
from coordinator._admin.results import RealignedTask
from coordinator._errors import Conflict
from coordinator._model import some, to_datetime
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._tasks.ledger import Entry, Ledger, Open
from coordinator._tasks.pages import edit_pages
from coordinator._tasks.schedule import Cron, Every, from_text

TOLERANCE = 10.0
"""Seconds by which our clock may differ from a candidate's."""


async def realign(
    client: Client, election: str, task: str | None, limit: float
) -> list[RealignedTask]:
    """Move each cursor that is ahead. Each exchange with the store is given `limit` seconds."""
    within = partial(client.store.within, limit=limit)
    stored = await within(reports.ledgers_of(client, election, task))
    ahead = [name for name, each in stored.items() if reports.is_ahead(each, client.wall_ms())]
    if not ahead:
        return []
    lag = await client.store.within(_lag(client, election, limit / 2), 2 * limit)
    moved = [await within(_move(client, election, name, client.wall_ms() + lag)) for name in ahead]
    # The leader watches no ledger, but any write to the control record wakes its tasks.
    await within(client.records.edit(keys.control(election), dict))
    return moved


async def _lag(client: Client, election: str, patience: float) -> int:
    """The ms by which our clock is known to trail a candidate's. Raises unless they all agree.

    By a clock that is behind, sound cursors look ahead, and moving them would run slots again.
    """
    answers, silent = await probe(client, await reports.queue_of(client, election), patience)
    if silent:
        raise Conflict(
            f"{some(silent)} did not tell the time, so nothing was changed: see "
            f"`coordinator doctor {election}`"
        )
    if wrong := [a.node for a in answers if a.least > TOLERANCE or a.most < -TOLERANCE]:
        raise Conflict(
            f"this host's clock is over {TOLERANCE:g}s from that of {some(wrong)}, so "
            "nothing was changed: put the clocks right first"
        )
    return int(1000 * max([0, *(answer.least for answer in answers)]))


async def _move(client: Client, election: str, task: str, now: int) -> RealignedTask:
    def move(ledger: Any) -> Any:
        if not ledger or not reports.is_ahead(ledger, now):
            return ledger or None
        recent = _skipped_until(now, from_text(ledger["schedule"]), ledger["recent"])
        opened = [_due_by(now, work) for work in ledger["open"]]
        return {**ledger, "cursor": now, "recent": recent, "open": opened}

    # Read first, since the leader adds slots after `now` as soon as the cursor has moved.
    ran = (run for run in await reports.runs(client, election, task) if "attempt" in run)
    early = {run["slot"] for run in ran if run["slot"] > now and "trigger" not in run}
    ledger: Ledger = (await client.records.edit(keys.ledger(election, task), move)).body
    if not ledger:
        raise Conflict(f"task {task!r} was deleted meanwhile: run the command again")
    schedule = from_text(ledger["schedule"])
    await edit_pages(client.records, election, task, ledger, partial(_skipped_until, now, schedule))
    due = schedule.after(ledger["cursor"]) if schedule else None
    return RealignedTask(task, reports.time_of(due), tuple(map(to_datetime, sorted(early))))


def _skipped_until(now: int, schedule: Every | Cron | None, entries: list[Entry]) -> list[Entry]:
    """The entries, with each range of skipped slots cut off at `now`: later ones will run."""
    kept = []
    for entry in entries:
        if entry.get("until", now) <= now:
            kept.append(entry)
        elif schedule and (last := schedule.latest(now)) and entry["slot"] <= last:
            kept.append({**entry, "until": last, "count": schedule.count(entry["slot"], last)})
    return kept


def _due_by(now: int, work: Open) -> Open:
    """The next attempt is timed from the end of the last, and holds up every slot until then."""
    entry = work["entry"]
    if work["state"] != "waiting" or entry.get("ended", now) <= now:
        return work
    return {**work, "entry": {**entry, "ended": now}}
