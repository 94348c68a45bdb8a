"""Past terms, runs and operators' actions, reading only as far back as is asked for."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from coordinator._admin import reports
from coordinator._admin.actions import actions_of
from coordinator._admin.reports import ledgers_of, named, queue_of, time_of, tokens_of, unfinished
from coordinator._admin.results import (
    ActionRecord,
    HistoryResult,
    RunOutcome,
    RunRecord,
    TermRecord,
)
from coordinator._model import to_datetime, to_ms
from coordinator._store.client import Client
from coordinator._tasks.pages import Pager


@dataclass(frozen=True, slots=True)
class Selection:
    task: str | None
    node: str | None
    outcomes: Collection[str]
    since: int | None
    until: int | None
    limit: int | None

    def meets(self, first: int, last: int | None) -> bool:
        """Whether a span of time, which may have no end yet, is at least partly selected."""
        early = self.since is not None and last is not None and last < self.since
        return not early and (self.until is None or first <= self.until)

    def has_run(self, entry: dict[str, Any], standing: set[int]) -> bool:
        return (
            self.node in (None, entry["node"])
            and self.meets(entry["slot"], entry.get("until", entry["slot"]))
            and (not self.outcomes or _outcome(entry, standing) in self.outcomes)
        )

    def has_action(self, action: ActionRecord) -> bool:
        """One that names no task bears on them all."""
        return (
            self.node in (None, action.node)
            and (self.task is None or action.task in (None, self.task))
            and self.meets(to_ms(action.at), to_ms(action.at))
        )


async def history(client: Client, election: str, wanted: Selection, limit: float) -> HistoryResult:
    """Each round of reads is given `limit` seconds."""
    within = client.store.within
    before = await within(queue_of(client, election), limit)
    reads = asyncio.gather(
        reports.terms_of(client, election),
        ledgers_of(client, election, wanted.task, limit),
        actions_of(client, election),
    )
    logged, ledgers, done = await within(reads, limit)
    standing = tokens_of(before + await within(queue_of(client, election), limit))

    pagers = [Pager(client.records, election, name, ledger) for name, ledger in ledgers.items()]
    entries = [e for n, it in ledgers.items() for e in named(n, it["recent"]) + unfinished(n, it)]
    runs: list[dict[str, Any]] = []
    while True:
        runs = [*(entry for entry in entries if wanted.has_run(entry, standing)), *runs]
        if wanted.limit:  # Without one, the order decides nothing until all is read.
            runs.sort(key=reports.by_slot)
        shown = runs[-wanted.limit :] if wanted.limit else runs
        enough = len(shown) == wanted.limit
        horizon = max(wanted.since or 0, shown[0]["slot"] if enough else 0)
        if not (behind := [pager for pager in pagers if pager.may_hold(horizon)]):
            break
        pages = await within(asyncio.gather(*(pager.read() for pager in behind)), limit)
        entries = [e for p, page in zip(behind, pages, strict=True) for e in named(p.task, page)]
    shown.sort(key=reports.by_slot)

    # A term whose end was never recorded was over by the time that the next began.
    following = [*(term["began"] for term in logged[1:]), None]
    terms = [
        _term_record(term, standing, client.wall_ms())
        for term, next_began in zip(logged, following, strict=False)
        if wanted.node in (None, term["node"])
        and wanted.meets(term["began"], term.get("ended", next_began))
    ]
    actions = [action for action in done if wanted.has_action(action)]
    older_terms, older_runs, older_actions = (
        len(rows) - len(rows[-(wanted.limit or 0) :]) for rows in (terms, runs, actions)
    )
    unread: int | None = sum(pager.unread for pager in pagers)
    if unread and (wanted.node or wanted.outcomes or wanted.since or wanted.until):
        # There is no telling how many of the unread entries would be selected.
        unread = None if enough else 0
    return HistoryResult(
        election,
        tuple(terms[older_terms:]),
        tuple(run_record(entry, standing) for entry in shown),
        tuple(actions[older_actions:]),
        older_terms,
        None if unread is None else older_runs + unread,
        older_actions,
    )


async def newest_run(
    client: Client, election: str, task: str, matches: Callable[[dict[str, Any]], bool]
) -> RunRecord | None:
    before = await queue_of(client, election)
    if not (ledger := (await ledgers_of(client, election, task)).get(task)):
        return None
    standing = tokens_of(before + await queue_of(client, election))
    entries = named(task, ledger["recent"]) + unfinished(task, ledger)
    pager = Pager(client.records, election, task, ledger)
    while not (found := [*filter(matches, entries)]) and pager.unread:
        entries = named(task, await pager.read())
    return run_record(found[-1], standing) if found else None


def _term_record(term: dict[str, Any], standing: set[int], now: int) -> TermRecord:
    current = "ended" not in term and term["token"] in standing
    until = now if current else term.get("ended")
    return TermRecord(
        node=term["node"],
        token=term["token"],
        began=to_datetime(term["began"]),
        ended=time_of(term.get("ended")),
        seconds=None if until is None else max(0, until - term["began"]) / 1000,
        reason=None if current else term.get("reason", "node lost"),
    )


def _outcome(entry: dict[str, Any], standing: set[int]) -> RunOutcome:
    outcome: RunOutcome = entry.get("state") or entry["outcome"]
    return "interrupted" if outcome == "running" and entry["token"] not in standing else outcome


def run_record(entry: dict[str, Any], standing: set[int]) -> RunRecord:
    outcome = _outcome(entry, standing)
    lost = outcome == "interrupted" and "state" in entry
    return RunRecord(
        task=entry["task"],
        slot=to_datetime(entry["slot"]),
        until=time_of(entry.get("until")),
        count=entry.get("count", 1),
        trigger=entry.get("trigger"),
        rerun=entry.get("rerun"),
        node=entry["node"],
        token=entry["token"],
        attempt=entry.get("attempt"),
        started=time_of(entry.get("started")),
        seconds=max(0, entry["ended"] - entry["started"]) / 1000 if "ended" in entry else None,
        outcome=outcome,
        final="state" not in entry and not entry.get("retried"),
        cancelled=entry.get("cancelled", False),
        error="its leader was lost" if lost else entry.get("error"),
        undo_errors=tuple(entry.get("undo_errors", ())),
    )
