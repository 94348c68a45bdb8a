"""What needs a person. A concern lasts for as long as its cause, so none has to be dismissed."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import get_args

from coordinator._admin.results import (
    Concern,
    ConcernKind,
    ElectionStatus,
    PauseStatus,
    RunRecord,
    TaskStatus,
)
from coordinator._admin.status import Reading
from coordinator._model import some, time_text


def attention(readings: list[Reading], where: str) -> tuple[Concern, ...]:
    if not readings:
        advice = "start a candidate, or check the namespace in the URL"
        return (Concern("no leader", None, f"{where} has no election", advice),)
    gravity = {kind: rank for rank, kind in enumerate(get_args(ConcernKind))}
    concerns = (concern for reading in readings for concern in _of_election(reading))
    return tuple(sorted(concerns, key=lambda concern: gravity[concern.kind]))


def obstacles(election: ElectionStatus) -> Iterator[Concern]:
    """What keeps an election from working until an operator acts. `doctor` reports these too."""
    name = election.name
    if blocked := election.blocked:
        detail = (
            f"a fence blocks election {name!r}: {blocked.fence} holds token {blocked.token} "
            "and refuses this store, which was wiped, restored or replaced"
        )
        advice = f"if this store is the right one, run `coordinator token-floor {name} --fence URL`"
        yield Concern("blocked", name, detail, advice)
    if ahead := [task.name for task in election.tasks if task.ahead]:
        detail = (
            f"a leader's clock was ahead of this host's, and election {name!r} waits for that "
            f"time to come before it runs {some(ahead)}"
        )
        advice = f"put the clocks right, and then run `coordinator realign {name}`"
        yield Concern("ahead", name, detail, advice)


def _of_election(reading: Reading) -> Iterator[Concern]:
    election, name = reading.status, reading.status.name
    yield from obstacles(election)
    # A pause with an end is a planned stop, in which the nodes may well be down.
    planned = election.pause and election.pause.ends
    if not (election.leader or election.blocked or reading.only_once or planned):
        advice = "start or uncordon a candidate, and see that its URL has this namespace"
        yield Concern("no leader", name, f"election {name!r} has no leader", advice)
    yield from _left_paused(election.pause, name, None)
    for each in election.candidates:
        if each.crontab and each.crontab.refused:
            detail = f"{each.node} refused a reload, and keeps its old crontab: "
            advice = "put the file right on that host, and reload it again"
            yield Concern(
                "reload refused", name, detail + each.crontab.refused, advice, node=each.node
            )
    for task in election.tasks:
        if not task.retired:
            yield from _left_paused(task.pause, name, task.name)
            yield from _of_task(name, task, reading.missed.get(task.name))


def _left_paused(pause: PauseStatus | None, election: str, task: str | None) -> Iterable[Concern]:
    if not pause or pause.ends:
        return ()
    what = f"task {task!r}" if task else f"election {election!r}"
    detail = f"{what} has been paused, with no end, since {time_text(pause.since)}"
    detail += (f" by {pause.by}" if pause.by else "") + (
        f": {pause.reason}" if pause.reason else ""
    )
    target = f"{election} {task}" if task else election
    advice = f"run `coordinator resume {target}`, or pause it again with --for"
    return (Concern("paused", election, detail, advice, task),)


def _of_task(election: str, task: TaskStatus, missed: RunRecord | None) -> Iterator[Concern]:
    concern, target = partial(Concern, task=task.name), f"{election} {task.name}"
    if task.overdue and task.next:
        detail = (
            f"task {task.name!r} is overdue: its slot of {time_text(task.next)} has not started"
        )
        advice = "see that there is a leader, and read its log"
        if task.running:
            detail += f", and a run is still going on {task.running[0].node}"
            advice = f"if that run is stuck, stop it with `coordinator cancel {target}`"
        yield concern("overdue", election, detail, advice)
    last = task.last
    # One that is to be tried again needs nobody yet, and a cancel was somebody's own decision.
    over = last and (last.final or last.outcome == "undoing")
    if last and over and last.outcome != "succeeded" and not last.cancelled:
        kind: ConcernKind = "interrupted" if last.outcome == "interrupted" else "failed"
        how, slot = "failed" if kind == "failed" else "was interrupted", time_text(last.slot)
        detail = f"task {task.name!r} {how} on {last.node}, at slot {slot}: {last.error}"
        again = f"trigger {target}" + ("" if last.trigger else f" --slot {slot}")
        advice = f"see `coordinator logs {target}`, and run it again with `coordinator {again}`"
        yield concern(kind, election, detail, advice, node=last.node)
    if missed:
        slot, count = time_text(missed.until or missed.slot), missed.count or "over 1,000"
        detail = f"task {task.name!r} skipped {count} slot(s) that it could not start, up to {slot}"
        advice = f"run any that matter, as with `coordinator trigger {target} --slot {slot}`"
        yield concern("skipped", election, detail, advice)
