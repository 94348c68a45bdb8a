"""Single runs: whether a slot may run again, following a run to its end, and stopping one."""

import asyncio
from collections.abc import Mapping
from typing import Any

from coordinator._admin.actions import Action
from coordinator._admin.controls import require_current, take_back
from coordinator._admin.history import newest_run
from coordinator._admin.reports import definitions_of, ledgers_of, queue_of
from coordinator._admin.results import RunRecord
from coordinator._election.control import Cancel
from coordinator._errors import ConfigError, Conflict
from coordinator._model import slot_text
from coordinator._steps.passes import RETENTION_MS
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._tasks.ledger import Entry, Ledger
from coordinator._tasks.schedule import from_text

POLL = 0.2


async def _steerable(client: Client, election: str, task: str) -> Ledger | None:
    ledger = (await ledgers_of(client, election, task)).get(task)
    if ledger and ledger.get("keep"):
        raise Conflict(
            f"election {election!r} is run by `coordinator once`, which takes no requests: "
            "start or stop its command on the host itself"
        )
    return ledger


async def check_rerun(client: Client, election: str, task: str, slot: int) -> None:
    ledger, now = await _steerable(client, election, task), client.wall_ms()
    schedule = from_text(ledger["schedule"]) if ledger else None
    newest = min(now, ledger["cursor"]) if ledger else 0

    def at_slot(entry: dict[str, Any]) -> bool:
        return slot in (entry["slot"], entry.get("until")) and "trigger" not in entry

    # A slot of an earlier schedule counts too: the nearest of this one would have another key.
    known = 0 < slot <= newest and (
        (schedule and schedule.after(slot - 1) == slot)
        or await newest_run(client, election, task, at_slot)
    )
    if not (ledger and known):
        if not schedule:
            raise ConfigError(f"task {task!r} has had no such slot: trigger it without --slot")
        around = min(max(slot, 0), newest)
        near = (schedule.latest(around), schedule.after(around))
        offered = " or ".join(slot_text(each) for each in near if each and each <= newest)
        raise ConfigError(
            f"{slot_text(slot)} is not a past slot of task {task!r} ({schedule}): the nearest is "
            f"{offered or 'yet to come'}"
        )
    if any(work["entry"]["slot"] == slot for work in ledger["open"]):
        raise Conflict(
            f"slot {slot_text(slot)} of task {task!r} is still open: wait for it to end, or "
            "cancel it"
        )
    if slot < now - RETENTION_MS:
        published = (await definitions_of(client, election)).values()
        # Only a crontab's entry has a digest, and a command takes no steps.
        if not published or any(task not in each.digests for each in published):
            raise Conflict(
                f"slot {slot_text(slot)} is over {RETENTION_MS // 86_400_000} days old, so the "
                "records of its steps may have been pruned, and a rerun could repeat them: "
                "trigger the task without --slot, which gives a new key"
            )


async def follow(
    client: Client, election: str, task: str, request: str, patience: float | None, limit: float
) -> RunRecord:
    """The newest attempt of a trigger or rerun: at once, or with `patience`, when it is final.

    That is how long an interrupted run may wait for another leader. Each read has `limit` seconds.
    """

    def ours(entry: dict[str, Any]) -> bool:
        return request in (entry.get("trigger"), entry.get("rerun"))

    alive = client.runtime.now()
    while run := await client.store.within(newest_run(client, election, task, ours), limit):
        if run.final or patience is None:
            return run
        if run.outcome != "interrupted":
            alive = client.runtime.now()
        elif client.runtime.now() - alive > patience:
            raise Conflict(
                f"the run of task {task!r} was interrupted, and no leader took it up within "
                f"{patience:g}s. The next may yet: see `coordinator history {election}`"
            )
        await asyncio.sleep(POLL)
    raise Conflict("the run started, but has already dropped out of the history")


def _stoppable(ledger: Ledger | None) -> list[Entry]:
    """The runs that are under way or are to be tried again. An undo is left to finish."""
    return (
        [work["entry"] for work in ledger["open"] if work["state"] != "undoing"] if ledger else []
    )


async def under_way(client: Client, election: str, task: str) -> list[Entry]:
    """What a cancel would stop. Raises if there is nothing, or nobody to stop it."""
    entries = _stoppable(await _steerable(client, election, task))
    if not entries:
        raise Conflict(
            f"task {task!r} has no run under way, so nothing was cancelled. To keep the next from "
            f"starting, run `coordinator pause {election} {task}`"
        )
    if not (queue := await queue_of(client, election)):
        raise Conflict(
            f"election {election!r} has no leader, so nothing runs and nothing was cancelled"
        )
    require_current(queue[:1], "a cancel", "restart that node")
    return entries


async def cancel(client: Client, election: str, task: str, run: Entry, action: Action) -> RunRecord:
    """Stop one run, whichever attempt it has reached, and return the last.

    A request names one attempt alone, so it does no harm if this is cancelled and leaves it behind.
    """
    request: Cancel | None = None

    def same(entry: Mapping[str, object]) -> bool:
        return all(entry.get(name) == run.get(name) for name in ("slot", "trigger", "rerun"))

    def ask(control: Any) -> Any:
        cancels = control.get("cancels", {})
        if cancels.get(task) == request:
            return control
        return {**control, "cancels": {**cancels, task: request}}

    while True:
        ledger = (await ledgers_of(client, election, task)).get(task)
        if not (entry := next(filter(same, _stoppable(ledger)), None)):
            break
        request = Cancel(slot=entry["slot"], trigger=entry.get("trigger"), started=entry["started"])
        await client.records.edit(keys.control(election), ask)
        await action.note(task=task, slot=entry["slot"])
        await asyncio.sleep(POLL)
    if request:
        await take_back(client, election, "cancels", task, request)
    if not (ended := await newest_run(client, election, task, same)):
        raise Conflict("the run has ended, and has already dropped out of the history")
    return ended
