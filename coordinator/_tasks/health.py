"""How a task stands, for metrics. It rests on the store's records alone, which any leader reads."""

from dataclasses import dataclass

from coordinator._election.control import Control, is_paused, pauses_of
from coordinator._tasks.ledger import Ledger, Policy


@dataclass(frozen=True, slots=True)
class TaskHealth:
    """Times are in ms."""

    task: str
    overdue: int | None
    """None for a task that has no due times."""
    paused: int
    """For how long it has been paused with no end."""
    last: dict[str, int]
    """By outcome, when it last came about."""


def needs_attention(outcome: str, error: str | None) -> bool:
    """Slots that a pause or a new schedule skipped were meant to be."""
    return outcome != "succeeded" and (outcome != "skipped" or error == "missed")


def health(task: Policy, ledger: Ledger, control: Control, now: int) -> TaskHealth:
    overdue = None
    if (slot := task.schedule.after(ledger["cursor"])) is not None:
        overdue = 0 if is_paused(control, task.name, now) else max(0, now - task.due(slot))
    endless = (pause["since"] for pause in pauses_of(control, task.name) if pause["until"] is None)
    last: dict[str, int] = {
        entry["outcome"]: entry.get("ended") or entry.get("until") or entry["started"]
        for entry in ledger["recent"]
        if needs_attention(entry["outcome"], entry.get("error"))
    }
    if "succeeded" in ledger:
        last["succeeded"] = ledger["succeeded"]
    return TaskHealth(task.name, overdue, max(0, now - min(endless, default=now)), last)
