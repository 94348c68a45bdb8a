"""Who leads, who waits and what is due, in one election."""

import asyncio
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from coordinator._admin import reports
from coordinator._admin.history import run_record
from coordinator._admin.reports import Published, queue_of, time_of
from coordinator._admin.results import (
    BlockingFence,
    CandidateStatus,
    CrontabStatus,
    ElectionStatus,
    PauseStatus,
    RunRecord,
    TaskDefinition,
    TaskStatus,
)
from coordinator._election.control import EVERY_TASK, is_paused
from coordinator._election.tickets import TicketInfo, holder
from coordinator._model import to_datetime
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._tasks.ledger import Entry, Ledger
from coordinator._tasks.pages import Pager
from coordinator._tasks.schedule import from_text
from coordinator.backend import Ticket


@dataclass(frozen=True, slots=True)
class Reading:
    """An election's status, and what else it takes to tell whether it needs a person."""

    status: ElectionStatus
    missed: dict[str, RunRecord]
    """By task, slots that were missed lately."""
    only_once: bool
    """Its hosts come by with `coordinator once`, so nobody leads between slots."""


async def read_status(client: Client, election: str, task: str | None = None) -> Reading:
    """With all of its tasks, or with `task` alone."""
    before = await queue_of(client, election)
    control, terms, ledgers, definitions = await asyncio.gather(
        client.records.get(keys.control(election)),
        reports.terms_of(client, election),
        reports.ledgers_of(client, election, task, reports.LONG_READ),
        reports.definitions_of(client, election),
    )
    closed = await _latest_entries(client, election, ledgers)
    queue = await queue_of(client, election) if ledgers else before
    published = [definitions.get(ticket.lease, Published()) for ticket in queue]
    candidates = tuple(map(_candidate, queue, published))
    ours = [(c.node, each) for c, each in zip(candidates, published, strict=True) if not c.foreign]
    names = [task] if task else sorted({*ledgers}.union(*(each.tasks for _, each in ours)))
    now, standing = client.wall_ms(), reports.tokens_of(before + queue)
    # Nearly always the candidates agree on every task, and one of them can speak for all.
    agreed = all(replace(it, crontab=ours[0][1].crontab) == ours[0][1] for _, it in ours)
    # A change of leader may hold a slot up for one TTL.
    late = now - int(client.ttl * 1000)
    tasks = _Tasks(control.body, ours[:1] if agreed else ours, standing, now, late)
    term = reports.term_under(queue[0], terms) if queue else None
    begun = bool(queue) and reports.has_begun(queue[0], terms)
    pause = _pause(control.body, EVERY_TASK, now)
    status = ElectionStatus(
        name=election,
        leader=holder(queue[0]) if queue else None,
        draining=time_of(term.get("draining")) if term else None,
        candidates=candidates,
        paused=pause is not None,
        pause=pause,
        blocked=None if begun else _blocking(control.body),
        tasks=tuple(tasks.status(n, ledgers.get(n), closed.get(n, [])) for n in names),
    )
    missed = {
        name: run_record({"task": name, **entry}, standing)
        for name, entries in closed.items()
        if (entry := _lately_missed(entries))
    }
    only_once = bool(ledgers) and all(ledger.get("keep") for ledger in ledgers.values())
    return Reading(status, missed, only_once)


async def _latest_entries(
    client: Client, election: str, ledgers: dict[str, Ledger]
) -> dict[str, list[Entry]]:
    """Each task's newest closed entries. Just after a page is turned, the ledger has too few."""
    closed = {name: ledger["recent"] for name, ledger in ledgers.items()}
    few = [
        name
        for name, ledger in ledgers.items()
        if ledger["pages"] and sum("attempt" in entry for entry in ledger["recent"]) < 2
    ]
    pages = await asyncio.gather(
        *(Pager(client.records, election, name, ledgers[name]).read() for name in few)
    )
    return closed | {name: page + closed[name] for name, page in zip(few, pages, strict=True)}


def _last_run(closed: list[Entry]) -> list[Entry]:
    """Mending an older slot must not hide what became of a newer one."""
    runs = [entry for entry in closed if "attempt" in entry]
    while runs and "rerun" in runs[-1] and runs[-1]["outcome"] == "succeeded":
        slot = runs[-1]["slot"]
        if not any(run["slot"] > slot and "trigger" not in run for run in runs):
            break
        runs = [run for run in runs if run["slot"] != slot]
    return runs[-1:]


def _lately_missed(closed: list[Entry]) -> Entry | None:
    """Missed slots count until a run follows the one that caught up, or an operator starts one."""
    slots = set()
    for entry in reversed(closed):
        if entry["outcome"] == "skipped":
            if entry.get("error") == "missed":
                return entry
            continue
        slots.add(entry["slot"])
        if len(slots) > 1 or "trigger" in entry or "rerun" in entry:
            break
    return None


def _candidate(ticket: Ticket, published: Published) -> CandidateStatus:
    info = TicketInfo.of(ticket)
    return CandidateStatus(
        node=info.node,
        token=holder(ticket).token,
        priority=info.priority,
        foreign=info.foreign,
        host=info.host or None,
        outdated=reports.is_outdated(ticket),
        crontab=_crontab(published.crontab) if published.crontab else None,
    )


def _crontab(stored: dict[str, Any]) -> CrontabStatus:
    loaded = to_datetime(stored["loaded"])
    return CrontabStatus(stored["file"], stored["version"], loaded, stored["refused"])


def _blocking(control: Any) -> BlockingFence | None:
    note = control.get("blocked")
    # Not every release removes the note once it is out of date.
    if not note or note["offset"] != control.get("offset", 0):
        return None
    return BlockingFence(note["fence"], note["token"])


def _pause(control: Any, name: str, now: int) -> PauseStatus | None:
    """The pause in force under this very name."""
    pause = control.get("pauses", {}).get(name)
    if not pause or not is_paused({"pauses": {name: pause}}, name, now):
        return None
    since, ends = to_datetime(pause["since"]), time_of(pause.get("ends"))
    return PauseStatus(since, ends, pause.get("by"), pause.get("reason"))


@dataclass(frozen=True, slots=True)
class _Tasks:
    """What the status of every task of an election is worked out from."""

    control: Any
    candidates: list[tuple[str, Published]]
    standing: set[int]
    now: int
    late: int

    def status(self, name: str, ledger: Ledger | None, closed: list[Entry]) -> TaskStatus:
        defined = self._definitions(name)
        variants = {text for _, text in defined}
        # The task of `coordinator once` is defined by whichever host comes by.
        retired = variants == {None} and not (ledger and ledger.get("keep"))
        paused, differs = is_paused(self.control, name, self.now), len(variants) > 1
        due = _next_slot(ledger["schedule"], ledger["cursor"]) if ledger and not retired else None
        jitter = ledger.get("jitter", 0) if ledger else 0
        last = _last_run(closed)
        entries = reports.named(name, last) + (reports.unfinished(name, ledger) if ledger else [])
        started = [run_record(entry, self.standing) for entry in entries]
        commands = (each.commands[name] for _, each in self.candidates if name in each.commands)
        return TaskStatus(
            name=name,
            schedule=ledger["schedule"] if ledger else None,
            command=next(commands, None),
            last=next((run for run in reversed(started) if run.outcome != "running"), None),
            last_success=time_of(ledger.get("succeeded") if ledger else None),
            running=tuple(run for run in started if run.outcome == "running"),
            next=time_of(due),
            paused=paused,
            pause=_pause(self.control, name, self.now),
            overdue=due is not None and due + jitter < self.late and not paused,
            ahead=bool(ledger and not retired and reports.is_ahead(ledger, self.now)),
            retired=retired,
            differs=differs,
            definitions=tuple(TaskDefinition(*each) for each in defined) if differs else (),
        )

    def _definitions(self, name: str) -> list[tuple[str, str | None]]:
        """Each candidate's. Commands that differ are told apart by a number."""
        if len(self.candidates) == 1:
            return [(node, it.tasks.get(name)) for node, it in self.candidates]
        found = [(node, it.tasks.get(name), it.digests.get(name)) for node, it in self.candidates]
        digests = list(dict.fromkeys(digest for _, _, digest in found if digest))
        numbered = enumerate(digests, 1) if len(digests) > 1 else ()
        notes = {digest: f" (command and variables: variant {n})" for n, digest in numbered}
        return [(node, text and text + notes.get(digest or "", "")) for node, text, digest in found]


# Thousands of tasks share a few schedules, which are slow to work out.
@lru_cache(maxsize=4096)
def _next_slot(schedule: str, cursor: int) -> int | None:
    known = _schedule(schedule)
    return known.after(cursor) if known else None


_schedule = lru_cache(maxsize=4096)(from_text)
