"""The scheduler's rules: how a task's stored record accounts for every slot.

Every slot up to `cursor` is either open or has exactly one final entry, and no later slot has been
touched. A leader changes the ledger only by a compare-and-set guarded by its ticket, and starts
a run only once the ledger shows it open under its own token. Entries are plain JSON objects, and
never changed in place, so fields that a later release adds are carried along.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NotRequired, TypeAlias, TypedDict

from coordinator._decisions.control import Control, is_paused, pauses_of
from coordinator._decisions.schedule import EachTerm, Schedule
from coordinator._model import CatchUp

MAX_CATCH_UP = 1000
MAX_OPEN = 100
"""With `overlap`, how many runs of one task may be open at once."""

EARLY_MS = 20
"""A claim is made this long before its slot, so that the store's write does not delay the run."""

Outcome: TypeAlias = Literal["succeeded", "failed", "interrupted", "skipped"]


class Entry(TypedDict):
    """One attempt at a slot, or a range of skipped slots. Times are ms since the epoch."""

    slot: int
    node: str
    token: int
    trigger: NotRequired[str]
    """Set on a run that no schedule asked for. Its slot is when it was asked for."""
    attempt: NotRequired[int]
    started: NotRequired[int]
    ended: NotRequired[int]
    """Missing if the leader died, since nobody knows when."""
    outcome: NotRequired[Outcome]
    error: NotRequired[str]
    """For skipped slots, why they were skipped."""
    retried: NotRequired[bool]
    """Another attempt follows, so this is not the slot's final entry."""
    until: NotRequired[int]
    count: NotRequired[int | None]
    undo_errors: NotRequired[list[str]]


class Open(TypedDict):
    state: Literal["running", "waiting", "undoing"]
    """`waiting` is for the next attempt; `undoing` is after the last."""
    entry: Entry


class Ledger(TypedDict):
    schedule: str
    cursor: int
    open: list[Open]
    recent: list[Entry]
    """Closed entries, oldest first. They follow those in the first `pages` pages of history."""
    pages: int
    trigger: NotRequired[str]
    succeeded: NotRequired[int]
    """When a run last succeeded."""
    keep: NotRequired[bool]
    """Never prune this ledger, though no candidate defines its task."""


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    schedule: Schedule
    catch_up: CatchUp = "latest"
    overlap: bool = False
    attempts: int = 3


@dataclass(frozen=True, slots=True)
class Result:
    """How the work on an open entry ended. Applying one twice changes nothing."""

    work: Open
    outcome: Outcome
    at: int | None
    error: str | None = None
    retry: bool = False
    undo_errors: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Leading:
    """What the leader knows as it decides."""

    node: str
    token: int
    now: int
    control: Control
    began: int
    """When this term took up the task."""
    free_since: int
    """Since when it has been able to start the task. A slot due before that was missed."""
    busy: int
    """How many calls of the task have yet to return here, timed-out ones included."""
    claiming: bool
    """False once the leader is draining."""
    undoes: bool
    """Whether a run can have steps to undo."""


def new_ledger(schedule: str, cursor: int) -> Ledger:
    return {"schedule": schedule, "cursor": cursor, "open": [], "recent": [], "pages": 0}


def run_id(entry: Entry) -> tuple[int, str | None]:
    return entry["slot"], entry.get("trigger")


def advance(
    stored: Ledger | None, task: Policy, leader: Leading, results: Sequence[Result]
) -> Ledger:
    """The ledger that the leader should write next: what has ended, and at most one claim."""
    schedule = str(task.schedule)
    ledger = stored or new_ledger(schedule, leader.began)
    if ledger["schedule"] != schedule:
        ledger = {**ledger, "schedule": schedule, "cursor": max(ledger["cursor"], leader.began)}
    orphans = [
        Result(work, "interrupted", None, "its leader was lost", retry=True)
        for work in ledger["open"]
        if work["state"] == "running" and work["entry"]["token"] != leader.token
    ]
    for result in (*results, *orphans):
        ledger = settle(ledger, result, task.attempts, undoes=leader.undoes)
    return _claim(ledger, task, leader) if leader.claiming else ledger


def settle(ledger: Ledger, result: Result, attempts: int, *, undoes: bool) -> Ledger:
    if result.work not in ledger["open"]:
        return ledger
    others = [work for work in ledger["open"] if work != result.work]
    entry = result.work["entry"].copy()
    if result.work["state"] == "undoing":
        if result.undo_errors:
            entry["undo_errors"] = list(result.undo_errors)
        return {**ledger, "open": others, "recent": [*ledger["recent"], entry]}
    entry["outcome"] = result.outcome
    if result.at is not None:
        entry["ended"] = result.at
    if result.error:
        entry["error"] = result.error
    if result.outcome == "succeeded":
        ledger = {**ledger, "succeeded": result.at or entry["slot"]}
    elif result.retry and entry["attempt"] < attempts:
        entry["retried"] = True
        others.append({"state": "waiting", "entry": entry})
    elif undoes:
        return {**ledger, "open": [*others, {"state": "undoing", "entry": entry}]}
    return {**ledger, "open": others, "recent": [*ledger["recent"], entry]}


def wake_at(ledger: Ledger, task: Policy, leader: Leading) -> int | None:
    """When the mere passing of time will next give `advance` something to do."""
    waiting = (work["entry"] for work in ledger["open"] if work["state"] == "waiting")
    times = [_retry_at(entry, leader) for entry in waiting]
    if (slot := task.schedule.after(ledger["cursor"])) is not None:
        times += [slot - _head_start(task), slot]
    return min((time for time in times if time > leader.now), default=None)


def _head_start(task: Policy) -> int:
    # A crash between claim and start uses up an attempt, and a task with one has none to spare.
    return EARLY_MS if task.attempts > 1 else 0


def _retry_at(entry: Entry, leader: Leading) -> int:
    # Another term's clock means nothing here, and an interrupted run has waited long enough.
    if entry["token"] != leader.token:
        return 0
    return entry.get("ended", 0) + min(30_000, 100 << min(entry["attempt"], 10))


def _claim(ledger: Ledger, task: Policy, leader: Leading) -> Ledger:
    limit = MAX_OPEN if task.overlap else 1
    paused = is_paused(leader.control, task.name)
    waiting = [work for work in ledger["open"] if work["state"] == "waiting"]
    room = max(leader.busy, len(ledger["open"]) - len(waiting)) < limit
    for work in waiting:
        entry = work["entry"]
        if room and _retry_at(entry, leader) <= leader.now and (not paused or "trigger" in entry):
            ledger = {**ledger, "open": [other for other in ledger["open"] if other != work]}
            return start(ledger, *run_id(entry), entry["attempt"] + 1, leader)
    room = room and len(ledger["open"]) < limit

    trigger = leader.control.get("triggers", {}).get(task.name)
    if room and trigger and trigger["id"] != ledger.get("trigger"):
        return start({**ledger, "trigger": trigger["id"]}, trigger["at"], trigger["id"], 1, leader)
    if isinstance(task.schedule, EachTerm):
        # There are no due times to account for, so the cursor holds the last term's token.
        if room and not paused and ledger["cursor"] != -leader.token:
            ledger = {**ledger, "cursor": -leader.token}
            return start(ledger, leader.began, f"term-{leader.token}", 1, leader)
        return ledger

    first = task.schedule.after(ledger["cursor"])
    if first is None:
        return ledger
    if first > leader.now:
        early = room and not paused and first <= leader.now + _head_start(task)
        return start({**ledger, "cursor": first}, first, None, 1, leader) if early else ledger
    if paused:
        return _skip(ledger, task, leader, leader.now, "paused")
    if not room:
        return ledger
    keep = MAX_CATCH_UP if task.catch_up == "all" else 1
    slot = task.schedule.oldest_kept(first, leader.now, keep)
    for pause in pauses_of(leader.control, task.name):
        if pause["since"] <= slot <= (until := pause["until"] or 0):
            ledger = _skip(ledger, task, leader, pause["since"] - 1, "missed")
            return _skip(ledger, task, leader, min(until, leader.now), "paused")
    if task.catch_up == "none" and slot < leader.free_since:
        return _skip(ledger, task, leader, slot, "missed")
    ledger = _skip(ledger, task, leader, slot - 1, "missed")
    return start({**ledger, "cursor": slot}, slot, None, 1, leader)


def start(ledger: Ledger, slot: int, trigger: str | None, attempt: int, leader: Leading) -> Ledger:
    entry: Entry = {"slot": slot, "node": leader.node, "token": leader.token}
    entry["attempt"], entry["started"] = attempt, leader.now if trigger else max(leader.now, slot)
    if trigger:
        entry["trigger"] = trigger
    return {**ledger, "open": [*ledger["open"], {"state": "running", "entry": entry}]}


def _skip(ledger: Ledger, task: Policy, leader: Leading, through: int, why: str) -> Ledger:
    """Account for the slots from the cursor up to `through` with one range."""
    schedule = task.schedule
    first = schedule.after(ledger["cursor"])
    if isinstance(schedule, EachTerm) or first is None or first > through:
        return ledger
    last = schedule.latest(through) or first
    count = schedule.count(first, last)
    recent = ledger["recent"]
    if recent and recent[-1].get("until") == ledger["cursor"] and recent[-1].get("error") == why:
        before = recent[-1]["count"]
        recent, first, count = recent[:-1], recent[-1]["slot"], before and count and before + count
    entry: Entry = {"slot": first, "node": leader.node, "token": leader.token}
    entry.update({"outcome": "skipped", "error": why, "until": last, "count": count})
    return {**ledger, "cursor": last, "recent": [*recent, entry]}
