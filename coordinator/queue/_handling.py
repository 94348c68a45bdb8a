"""Runs a handler on one message, and undoes its steps after the last attempt."""

import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypeVar

from coordinator._errors import NotRun, StaleToken
from coordinator._model import Duration, describe
from coordinator._sql.connector import Connector
from coordinator._steps.driver import Driver
from coordinator._steps.passes import Steps
from coordinator._tasks.masking import mask
from coordinator.queue._delivery import Delivery
from coordinator.queue._receiving import Receiver

T = TypeVar("T")

UNDO_DELIVERIES = 5
"""Deliveries past the attempts in which to finish undoing. A replay may itself be what crashes."""


@dataclass(frozen=True, slots=True)
class Retry:
    error: str


Handler: TypeAlias = Callable[[Delivery], Any]
Ending: TypeAlias = Literal["delete"] | Retry | None
"""What is still to be written for a message. A worker writes those of many messages together."""


def handle(db: Connector, receiver: Receiver, handler: Handler, wait: Duration) -> bool:
    """Returns whether there was a message."""
    if (delivery := receiver.receive(db, wait, spent=True)) is None:
        return False
    ending = run_handler(db, delivery, handler)
    if isinstance(ending, Retry):
        with delivery.queue.connect(db) as tables:
            delivery.release(tables, ending.error)
    elif ending == "delete":
        with suppress(StaleToken):
            delivery.delete(db)
    return True


def run_handler(db: Connector, delivery: Delivery, handler: Handler) -> Ending:
    delivery.handled = True
    queue = delivery.queue

    async def call(function: Callable[..., Any], *args: Any) -> Any:
        return db.call(function, *args)

    async def extend_and_call(function: Callable[..., Any], *args: Any) -> Any:
        delivery.extend(db, queue.visibility)
        return db.call(function, *args)

    async def play(steps: Steps) -> Any:
        if not steps.replaying:
            return handler(delivery)
        try:
            return handler(replace(delivery, steps=steps, attempt=queue.attempts))
        finally:
            steps.close()

    driver = Driver(lambda: [delivery.step_store(aio=db.aio)], call, play)
    # A refusal has been logged, and the message is now its next holder's.
    with suppress(StaleToken):
        if delivery.attempt <= queue.attempts:
            ending = _run_blocking(_attempt(db, delivery, driver))
            if not isinstance(ending, Retry) or delivery.attempt < queue.attempts:
                return ending
            delivery.note(db, ending.error)
        delivery.undoing = True
        _give_up(db, delivery, replace(driver, call=extend_and_call))
    return None


async def _attempt(db: Connector, delivery: Delivery, driver: Driver) -> Ending:
    try:
        await driver.attempt(delivery.steps, retry_on=(Exception,))
    except Exception as error:
        if isinstance(error, NotRun) and not delivery.steps.began:
            with delivery.queue.connect(db) as tables:
                delivery.put_back(tables)
            raise
        return failed(delivery, error)
    if delivery.deleted:
        return None
    if delivery.given_back:
        await driver.retry(delivery.steps)
        return Retry("its handler gave it back")
    if not delivery.may_have_steps:
        return "delete"
    delivery.delete(db)  # The records of its steps go in the same transaction.
    return None


def failed(delivery: Delivery, error: BaseException) -> Retry | None:
    words = mask(describe(error), ())
    delivery.report(logging.ERROR, "handler failed", error, attempt=delivery.attempt, error=words)
    return None if delivery.deleted else Retry(words)


def _give_up(db: Connector, delivery: Delivery, driver: Driver) -> None:
    if delivery.attempt > delivery.queue.attempts + UNDO_DELIVERIES:
        problems = [f"undoing its steps did not finish in {UNDO_DELIVERIES} deliveries"]
    else:
        problems = _run_blocking(driver.undo(delivery.steps))
    delivery.make_dead_letter(db, problems)


def _run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends: here its calls block, or switch greenlets."""
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("a blocking coroutine was suspended")
