"""The stored output of a run, or why there is none."""

from typing import cast

from coordinator._admin import reports
from coordinator._admin.history import newest_run
from coordinator._admin.results import LogsResult, RunOutcome
from coordinator._errors import ConfigError, Conflict
from coordinator._model import slot_text, to_datetime
from coordinator._store.client import Client
from coordinator._tasks import output


async def logs_of(client: Client, election: str, task: str, slot: int | None) -> LogsResult:
    if not (found := await output.read(client, election, task, slot)):
        raise await _why_none(client, election, task, slot)
    attempt = found.slot, found.started
    run = await newest_run(
        client, election, task, lambda e: (e["slot"], e.get("started")) == attempt
    )
    return LogsResult(
        election=election,
        task=task,
        slot=to_datetime(found.slot),
        attempt=found.attempt,
        node=found.node,
        outcome=cast(RunOutcome, found.outcome),
        error=run.error if run else None,
        stdout=found.stdout,
        stderr=found.stderr,
        traceback=found.traceback,
        truncated=found.truncated,
    )


async def _why_none(client: Client, election: str, task: str, slot: int | None) -> Exception:
    if slot is not None:
        slots = {
            run["slot"] for run in await reports.runs(client, election, task) if "attempt" in run
        }
        if slot not in slots:
            nearest = sorted(sorted(slots, key=lambda each: abs(each - slot))[:3])
            return ConfigError(
                f"the history of task {task!r} has no run at {slot_text(slot)}; "
                + (
                    f"the nearest are {', '.join(map(slot_text, nearest))}"
                    if slots
                    else "it is empty"
                )
            )
    which = f"task {task!r}" if slot is None else f"slot {slot_text(slot)} of task {task!r}"
    return Conflict(
        f"no output is kept for {which}. Unless keep_output says otherwise, only the last few runs "
        "that failed have any, and none that ran on an earlier release: read the node's own log"
    )
