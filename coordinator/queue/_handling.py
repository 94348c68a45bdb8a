"""Running a handler on one message: what the scheduler is to a task."""

import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from coordinator._engine.events import describe
from coordinator._errors import StaleToken, Unavailable
from coordinator._model import Duration
from coordinator._steps import Steps, unwind
from coordinator.fences._link import Link
from coordinator.queue._delivery import Delivery, report
from coordinator.queue._table import QueueTable

T = TypeVar("T")

UNDO_DELIVERIES = 5
"""Deliveries past the attempts in which to finish undoing. A replay may itself be what crashes."""


def handle(link: Link, table: QueueTable, run: Callable[[Delivery], Any], wait: Duration) -> bool:
    """`run` calls the user's handler. Returns whether there was a message."""
    delivery = table.receive(link, wait, spent=True)
    if delivery is None:
        return False
    delivery.handled = True
    # A refusal has been logged, and the message is now its next holder's to see to.
    with suppress(StaleToken):
        done = delivery.attempt <= table.attempts and _attempt(link, table, delivery, run)
        if not done and delivery.attempt >= table.attempts:
            _give_up(link, table, delivery, run)
    return True


def _attempt(
    link: Link, table: QueueTable, delivery: Delivery, run: Callable[[Delivery], Any]
) -> bool:
    try:
        run(delivery)
    except Exception as error:
        fields = {"queue": table.name, "message": delivery.id, "attempt": delivery.attempt}
        report(logging.ERROR, "handler failed", {**fields, "error": describe(error)}, error)
        table.note(link, delivery, describe(error))
        return delivery.deleted
    delivery.delete(link)
    return True


def _give_up(
    link: Link, table: QueueTable, delivery: Delivery, run: Callable[[Delivery], Any]
) -> None:
    async def call(function: Callable[..., Any], *args: Any) -> Any:
        delivery.extend(link, delivery.table.visibility)
        return link.call(function, *args)

    async def replay(steps: Steps) -> None:
        try:
            run(replace(delivery, steps=steps, attempt=table.attempts))
        except Exception as error:
            steps.outage = error if isinstance(error, Unavailable) else steps.outage

    problems = []
    if delivery.attempt > table.attempts + UNDO_DELIVERIES:
        problems = [f"undoing its steps did not finish in {UNDO_DELIVERIES} deliveries"]
    elif delivery.may_have_steps:
        problems = _finish(unwind(delivery, [table], call, replay))
    table.bury(link, delivery, problems)


def _finish(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends: here its calls block, or switch greenlets."""
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("a blocking coroutine was suspended")
