"""The scheduler's rules: how a task's stored record accounts for every slot.

Every slot up to `cursor` is either open or has exactly one final entry, and no later slot has been
touched. A leader changes the ledger only by a compare-and-set guarded by its ticket, and starts
a run only once the ledger shows it open under its own token. Entries are plain JSON objects, and
never changed in place, so fields that a later release adds are carried along. A run that an
operator asks for, by a trigger or a rerun, has entries of its own and never moves the cursor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

from coordinator._election.control import Control, Pause, is_paused, pauses_of
from coordinator._model import CatchUp
from coordinator._tasks.schedule import Cron, EachTerm, Every, Jitter, Schedule, from_text

MAX_CATCH_UP = 1000
LONGEST_BACKOFF_MS = 3_600_000
MAX_OPEN = 100
"""With `overlap`, how many runs of one task may be open at once."""

EARLY_MS = 20
"""A claim is made this long before its slot, so that the store's write does not delay the run."""

CANCELLED = "cancelled"

Outcome: TypeAlias = Literal["succeeded", "failed", "interrupted", "skipped"]


class Entry(TypedDict):
    """One attempt at a slot, or a range of skipped slots. Times are ms since the epoch."""

    slot: int
    node: str
    token: int
    trigger: NotRequired[str]
    """Set on a run that no schedule asked for. Its slot is when it was asked for."""
    rerun: NotRequired[str]
    """Set on a later run of a slot that already has its final entry. It has that slot's key."""
    attempt: NotRequired[int]
    started: NotRequired[int]
    ended: NotRequired[int]
    """Missing if the leader died, since nobody knows when."""
    outcome: NotRequired[Outcome]
    error: NotRequired[str]
    """For skipped slots, why they were skipped."""
    cancelled: NotRequired[bool]
    """An operator stopped it. Its outcome is `failed`, which every release knows."""
    retried: NotRequired[bool]
    """Another attempt follows, so this is not the slot's final entry."""
    until: NotRequired[int]
    count: NotRequired[int | None]
    undo_errors: NotRequired[list[str]]


class Open(TypedDict):
    state: Literal["running", "waiting", "undoing"]
    """`waiting` is for the next attempt; `undoing` is after the last."""
    entry: Entry
    step_stores: NotRequired[int]
    """How many fences with `once` its leaders had. One with fewer could not undo all its steps."""


class Ledger(TypedDict):
    schedule: str
    cursor: int
    open: list[Open]
    recent: list[Entry]
    """Closed entries, oldest first. They follow those in the first `pages` pages of history."""
    pages: int
    trigger: NotRequired[str]
    rerun: NotRequired[str]
    """Like `trigger`, the id of the last such request that was claimed."""
    jitter: NotRequired[int]
    """By how much a start may follow its slot without being late."""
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
    jitter: Jitter | None = None
    backoff: int = 0
    """If set, the ms from a first failure to the next attempt. It doubles after each."""

    def due(self, slot: int) -> int:
        """When a slot of the schedule is to start."""
        return slot + self.jitter.delay(slot, self.schedule.after(slot)) if self.jitter else slot


@dataclass(frozen=True, slots=True)
class Result:
    """How the work on an open entry ended. Applying one twice changes nothing."""

    work: Open
    outcome: Outcome
    at: int | None
    error: str | None = None
    retry: bool = False
    undo_errors: Sequence[str] = ()
    stepless: bool = False
    """It is certain that no attempt took a step, so failing needs no database."""
    cancelled: bool = False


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
    step_stores: int
    """How many of its fences have `once`."""


def new_ledger(schedule: str, cursor: int) -> Ledger:
    return {"schedule": schedule, "cursor": cursor, "open": [], "recent": [], "pages": 0}


def term_cursor(token: int) -> int:
    """An `EachTerm` task has no due times. Format 1 keeps its last term's token in the cursor,
    negated so that it lies before every time."""
    return -token


def run_id(entry: Entry) -> tuple[int, str | None]:
    return entry["slot"], entry.get("trigger")


def advance(
    stored: Ledger | None, task: Policy, leader: Leading, results: Sequence[Result]
) -> Ledger:
    """The ledger that the leader should write next: what has ended, and at most one claim."""
    ledger = stored or new_ledger(str(task.schedule), leader.began)
    if ledger["schedule"] != str(task.schedule):
        ledger = _reschedule(ledger, task, leader)
    if ledger.get("jitter", 0) != (jitter := task.jitter.limit if task.jitter else 0):
        ledger = {**ledger, "jitter": jitter}
    orphans = [
        Result(work, "interrupted", None, "its leader was lost", retry=True)
        for work in ledger["open"]
        if work["state"] == "running" and work["entry"]["token"] != leader.token
    ]
    for result in (*results, *orphans):
        ledger = settle(ledger, result, task.attempts, leader.step_stores)
    # A running attempt is cancelled by its call, which must stop it first.
    for work in ledger["open"]:
        if work["state"] == "waiting" and is_cancelled(leader.control, task.name, work["entry"]):
            result = Result(work, "failed", leader.now, CANCELLED, cancelled=True)
            ledger = settle(ledger, result, task.attempts, leader.step_stores)
    return _claim(ledger, task, leader) if leader.claiming else ledger


def is_cancelled(control: Control, task: str, entry: Entry) -> bool:
    if not (cancel := control.get("cancels", {}).get(task)):
        return False
    return (cancel["slot"], cancel["trigger"], cancel["started"]) == (
        *run_id(entry),
        entry["started"],
    )


def _reschedule(ledger: Ledger, task: Policy, leader: Leading) -> Ledger:
    """The new schedule starts now, and the slots that the old one left unclaimed are skipped."""
    if old := from_text(ledger["schedule"]):
        ledger = _skip(ledger, old, leader, leader.began, "rescheduled")
    return {**ledger, "schedule": str(task.schedule), "cursor": max(ledger["cursor"], leader.began)}


def can_undo(work: Open, step_stores: int) -> bool:
    return step_stores >= work.get("step_stores", 1)


def settle(ledger: Ledger, result: Result, attempts: int, step_stores: int) -> Ledger:
    if result.work not in ledger["open"]:
        return ledger
    others = [work for work in ledger["open"] if work != result.work]
    entry = result.work["entry"].copy()
    if result.work["state"] == "undoing":
        if result.undo_errors:
            entry["undo_errors"] = list(result.undo_errors)
        return {**ledger, "open": others, "recent": [*ledger["recent"], entry]}
    entry["outcome"] = result.outcome
    entry.pop("retried", None)
    if result.cancelled:
        entry["cancelled"] = True
    if result.at is not None:
        entry["ended"] = result.at
    if result.error:
        entry["error"] = result.error
    if result.outcome == "succeeded":
        ledger = {**ledger, "succeeded": result.at or entry["slot"]}
    elif result.retry and entry["attempt"] < attempts:
        entry["retried"] = True
        others.append({**result.work, "state": "waiting", "entry": entry})
    elif (step_stores or "step_stores" in result.work) and not result.stepless:
        return {**ledger, "open": [*others, {**result.work, "state": "undoing", "entry": entry}]}
    return {**ledger, "open": others, "recent": [*ledger["recent"], entry]}


def wake_at(ledger: Ledger, task: Policy, leader: Leading) -> int | None:
    """When the mere passing of time will next give `advance` something to do."""
    waiting = (work["entry"] for work in ledger["open"] if work["state"] == "waiting")
    times = [_retry_at(entry, task, leader) for entry in waiting]
    if (slot := task.schedule.after(ledger["cursor"])) is not None:
        times += [(due := task.due(slot)) - _head_start(task), due]
    return min((time for time in times if time > leader.now), default=None)


def _head_start(task: Policy) -> int:
    # A crash between claim and start uses up an attempt, and a task with one has none to spare.
    return EARLY_MS if task.attempts > 1 else 0


def _retry_at(entry: Entry, task: Policy, leader: Leading) -> int:
    if task.backoff and entry["outcome"] == "failed":
        pause = min(task.backoff << (entry["attempt"] - 1), max(task.backoff, LONGEST_BACKOFF_MS))
        # Another leader's clock may have been ahead, and must not lengthen the pause.
        ended = entry.get("ended", 0)
        return (ended if entry["token"] == leader.token else min(ended, leader.began)) + pause
    # Another term's clock means nothing here, and an interrupted run has waited long enough.
    if entry["token"] != leader.token:
        return 0
    return entry.get("ended", 0) + min(30_000, 100 << min(entry["attempt"], 10))


def _claim(ledger: Ledger, task: Policy, leader: Leading) -> Ledger:
    limit = MAX_OPEN if task.overlap else 1
    paused = is_paused(leader.control, task.name, leader.now)
    waiting = [work for work in ledger["open"] if work["state"] == "waiting"]
    # A run that only another leader can undo holds up no slot.
    ours = [w for w in ledger["open"] if w["state"] != "undoing" or can_undo(w, leader.step_stores)]
    room = max(leader.busy, len(ours) - len(waiting)) < limit
    for work in waiting:
        entry = work["entry"]
        held = paused and "trigger" not in entry and "rerun" not in entry
        if room and not held and _retry_at(entry, task, leader) <= leader.now:
            return _start_again(ledger, work, leader)
    room = room and len(ours) < limit

    if room and (requested := _claim_request(ledger, task.name, leader)):
        return requested
    if isinstance(task.schedule, Every | Cron):
        return _claim_slot(ledger, task, task.schedule, leader, room=room, paused=paused)
    this_term = term_cursor(leader.token)
    if (
        isinstance(task.schedule, EachTerm)
        and room
        and not paused
        and ledger["cursor"] != this_term
    ):
        ledger = {**ledger, "cursor": this_term}
        return _start(ledger, leader, leader.began, {"trigger": f"term-{leader.token}"})
    return ledger


def _claim_request(ledger: Ledger, task: str, leader: Leading) -> Ledger | None:
    """What an operator asks for starts even during a pause."""
    trigger = leader.control.get("triggers", {}).get(task)
    if trigger and trigger["id"] != ledger.get("trigger"):
        ledger = {**ledger, "trigger": trigger["id"]}
        return _start(ledger, leader, trigger["at"], {"trigger": trigger["id"]})
    rerun = leader.control.get("reruns", {}).get(task)
    if not rerun or rerun["id"] == ledger.get("rerun"):
        return None
    # Two runs with one key must never be open together, now or when the cursor gets there.
    slot = rerun["slot"]
    if slot > ledger["cursor"] or any(run_id(w["entry"]) == (slot, None) for w in ledger["open"]):
        return None
    return _start({**ledger, "rerun": rerun["id"]}, leader, slot, {"rerun": rerun["id"]})


def _claim_slot(
    ledger: Ledger,
    task: Policy,
    schedule: Every | Cron,
    leader: Leading,
    *,
    room: bool,
    paused: bool,
) -> Ledger:
    first = schedule.after(ledger["cursor"])
    if first is None:
        return ledger
    pauses = pauses_of(leader.control, task.name)
    if (due := task.due(first)) > leader.now:
        early = room and not paused and due <= leader.now + _head_start(task)
        # By a clock that is behind, a slot can be yet to come and lie in a pause that has ended.
        if early and _paused_until(pauses, first, first) is None:
            return _start({**ledger, "cursor": first}, replace(leader, now=due), first)
        return ledger
    if not (room or paused):
        return ledger
    through = leader.now
    if task.jitter and (newest := schedule.latest(through)) and task.due(newest) > through:
        through = newest - 1
    slot = schedule.oldest_kept(first, through, MAX_CATCH_UP if task.catch_up == "all" else 1)
    if (until := _paused_until(pauses, slot, through)) is not None:
        return _pass_over(ledger, schedule, leader, until, pauses)
    if paused:
        return ledger  # It was due before the pause, and waits for its end.
    if task.catch_up == "none" and task.due(slot) < leader.free_since:
        return _pass_over(ledger, schedule, leader, slot, pauses)
    ledger = _pass_over(ledger, schedule, leader, slot - 1, pauses)
    return _start({**ledger, "cursor": slot}, leader, slot)


def _start(
    ledger: Ledger, leader: Leading, slot: int, request: dict[str, str] | None = None
) -> Ledger:
    work = _running(leader, slot, request or {}, 1, leader.step_stores)
    return {**ledger, "open": [*ledger["open"], work]}


def _start_again(ledger: Ledger, waiting: Open, leader: Leading) -> Ledger:
    last = waiting["entry"]
    request = {field: value for field, value in last.items() if field in ("trigger", "rerun")}
    step_stores = max(waiting.get("step_stores", 0), leader.step_stores)
    work = _running(leader, last["slot"], request, last["attempt"] + 1, step_stores)
    return {**ledger, "open": [*(other for other in ledger["open"] if other != waiting), work]}


def _running(leader: Leading, slot: int, request: Any, attempt: int, step_stores: int) -> Open:
    entry: Entry = {"slot": slot, "node": leader.node, "token": leader.token}
    entry.update(request)
    entry["attempt"], entry["started"] = attempt, leader.now if request else max(leader.now, slot)
    work: Open = {"state": "running", "entry": entry}
    if step_stores:
        work["step_stores"] = step_stores
    return work


def _paused_until(pauses: Sequence[Pause], slot: int, limit: int) -> int | None:
    """If the slot was due during a pause: the end of that pause, or `limit` if that is sooner."""
    for pause in pauses:
        if pause["since"] <= slot <= (until := min(pause["until"] or limit, limit)):
            return until
    return None


def _pass_over(
    ledger: Ledger, schedule: Every | Cron, leader: Leading, through: int, pauses: Sequence[Pause]
) -> Ledger:
    """Skip the slots up to `through`: those due during a pause as paused, the rest as missed."""
    while (slot := schedule.after(ledger["cursor"])) is not None and slot <= through:
        if (until := _paused_until(pauses, slot, through)) is not None:
            ledger = _skip(ledger, schedule, leader, until, "paused")
        else:
            until = min([through, *(p["since"] - 1 for p in pauses if p["since"] > slot)])
            ledger = _skip(ledger, schedule, leader, until, "missed")
    return ledger


def _skip(
    ledger: Ledger, schedule: Every | Cron, leader: Leading, through: int, why: str
) -> Ledger:
    """Account for the slots from the cursor up to `through` with one range."""
    first = schedule.after(ledger["cursor"])
    if first is None or first > through:
        return ledger
    last = max(first, schedule.latest(through) or first)
    count = schedule.count(first, last)
    recent = ledger["recent"]
    if recent and recent[-1].get("until") == ledger["cursor"] and recent[-1].get("error") == why:
        before = recent[-1]["count"]
        recent, first, count = recent[:-1], recent[-1]["slot"], before and count and before + count
    entry: Entry = {"slot": first, "node": leader.node, "token": leader.token}
    entry.update({"outcome": "skipped", "error": why, "until": last, "count": count})
    return {**ledger, "cursor": last, "recent": [*recent, entry]}
