"""One run of one task, as a plain unit test."""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from coordinator._api.elections import RUN
from coordinator._api.sync import Coordinator, Election
from coordinator._election.term import TermState
from coordinator._errors import ConfigError, NotLeader, Unavailable
from coordinator._model import Duration, Fence, seconds, to_ms
from coordinator._tasks.calls import Call
from coordinator._tasks.ledger import Open, Policy, Result
from coordinator._tasks.run_state import RunTimedOut
from coordinator._tasks.schedule import Manual
from coordinator._tasks.task import Task
from coordinator.testing._cluster import START

PATIENCE = 30.0


def run(
    task: Callable[[Any], Any],
    *,
    fences: Iterable[Fence] = (),
    scheduled_at: datetime = START,
    timeout: Duration | None = None,
) -> Any:
    """Call a task, sync or async, with a real `Run`, and return what it returns.

    If it raises, its steps are undone and the error is raised here. Each call has a namespace of
    its own, so it meets no other call's tokens or steps.
    """
    if not isinstance(scheduled_at, datetime) or scheduled_at.utcoffset() is None:
        raise ConfigError(
            f"bad scheduled_at {scheduled_at!r:.200}: give a datetime with a time zone"
        )
    limit = None if timeout is None else seconds(timeout, "timeout")
    with Coordinator(f"memory://test-{secrets.token_hex(8)}", node="test", ttl=PATIENCE) as co:
        election = co.election("test", fences=fences)
        definition = Task(Policy("task", Manual()), election._adapt(task, RUN), limit)
        return co._runtime.run(_run(election, definition, to_ms(scheduled_at)))


async def _lead(election: Election) -> TermState:
    """A fence that cannot be raised fails the test at once, with its own error."""
    candidate = election._candidate
    try:
        async with asyncio.timeout(PATIENCE):
            await candidate.changed.until(lambda: candidate.term or candidate.trouble.error)
    except TimeoutError:
        raise Unavailable(f"the fences were not raised within {PATIENCE:g}s") from None
    if not candidate.term:
        raise candidate.trouble.error or NotLeader()
    return candidate.term


async def _run(election: Election, task: Task, slot: int) -> Any:
    client, term = election._client, await _lead(election)
    results: asyncio.Queue[Result] = asyncio.Queue()
    work: Open = {
        "state": "running",
        "entry": {"slot": slot, "node": client.node, "token": term.stamp.token},
    }
    work["entry"].update({"attempt": 1, "started": client.wall_ms()})

    def report(_: Call, result: Result) -> None:
        results.put_nowait(result)

    call = Call(client, task, term, work, report, None)
    result = await results.get()
    if result.outcome == "succeeded":
        return call.returned
    error = (
        call.raised
        if call.raised is not None
        else RunTimedOut(f"run {call.run.key}: {result.error}")
    )
    if not result.stepless and term.active:
        Call(client, task, term, {**work, "state": "undoing"}, report, call.run)
        try:
            problems = (await asyncio.wait_for(results.get(), PATIENCE)).undo_errors
        except TimeoutError:
            problems = [f"its steps were not undone within {PATIENCE:g}s"]
        for problem in problems:
            error.add_note(problem)
    raise error
