"""What an operator can do from the browser: the question that is asked first, and the call."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from coordinator import ConfigError, Conflict
from coordinator.admin import AsyncAdmin

if TYPE_CHECKING:
    from coordinator.queue import QueueAdmin


@dataclass(frozen=True, slots=True)
class Action:
    verb: str
    needs: tuple[str, ...]
    effect: str
    done: str


ACTIONS = {
    "pause": Action(
        "Pause",
        ("election",),
        "No more runs start, and the slots that come due are skipped. A run under way goes on.",
        "Paused.",
    ),
    "resume": Action("Resume", ("election",), "Runs start again from the next slot.", "Resumed."),
    "trigger": Action(
        "Run now",
        ("election", "task"),
        "The leader starts one extra run, under a key of its own, even during a pause.",
        "The run has started.",
    ),
    "rerun": Action(
        "Run again",
        ("election", "task", "slot"),
        "The slot runs again with its own time and key. Steps that stand are skipped.",
        "The slot has started again.",
    ),
    "cancel": Action(
        "Cancel the run",
        ("election", "task"),
        "The run is stopped and not retried, and its steps are undone.",
        "Cancelled.",
    ),
    "handover": Action(
        "Hand over",
        ("election",),
        "The leader lets its runs finish, and steps down. This page waits for that.",
        "A new term has begun.",
    ),
    "cordon": Action(
        "Cordon",
        ("node",),
        "The node drains, and stands in no election until it is uncordoned, even if it restarts.",
        "Cordoned. The node leaves once it has drained.",
    ),
    "uncordon": Action("Uncordon", ("node",), "The node stands again.", "Uncordoned."),
    "resend": Action(
        "Resend", ("queue", "message"), "The message gets its attempts anew.", "Resent."
    ),
    "discard": Action(
        "Discard", ("queue", "message"), "The message is deleted for good.", "Discarded."
    ),
}
TARGETS = ("election", "task", "slot", "node", "queue", "message")


def slot_of(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if text else None
    except ValueError:
        raise ConfigError(f"bad slot {text!r:.80}: follow a link from the task's page") from None


def number_of(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        raise ConfigError(f"bad number {text!r:.80}: follow a link from the dashboard")
    return int(text)


async def perform(
    action: str, given: Mapping[str, str], by: str, admin: AsyncAdmin, queues: "QueueAdmin | None"
) -> None:
    """`given` holds the action's targets, and what was typed into its form."""
    election, task, reason = given.get("election", ""), given.get("task"), given.get("reason")
    match action:
        case "pause":
            await admin.pause(election, task, duration=given.get("for"), reason=reason, by=by)
        case "resume":
            await admin.resume(election, task, reason=reason, by=by)
        case "trigger" | "rerun":
            slot = slot_of(given["slot"]) if action == "rerun" else None
            await admin.trigger(election, given["task"], slot=slot, reason=reason, by=by)
        case "cancel":
            runs = (await admin.cancel(election, given["task"], reason=reason, by=by)).runs
            if not any(run.cancelled for run in runs):
                raise Conflict(f"nothing was cancelled: the run had ended ({runs[-1].outcome})")
        case "handover":
            await admin.handover(election, to=given.get("node"), reason=reason, by=by)
        case "cordon":
            force = "force" in given
            await admin.cordon(given["node"], force=force, wait=False, reason=reason, by=by)
        case "uncordon":
            await admin.uncordon(given["node"], reason=reason, by=by)
        case _:
            if queues is None:
                raise ConfigError("this dashboard has no queues: start it with --database")
            settle = queues.resend if action == "resend" else queues.discard
            if not await asyncio.to_thread(settle, given["queue"], number_of(given["message"])):
                raise Conflict("that message is no longer a dead letter")
