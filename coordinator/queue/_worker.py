"""The worker behind `serve`: one loop, for sync code and asyncio alike.

In each turn the loop writes how handlers have ended, renews the messages of those that still run,
and claims one message for each free place. It claims none ahead, since a crash would cost those an
attempt. It has a connection of its own, so handlers that fill the pool cannot stop the renewals.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Protocol

from sqlalchemy import Connection

from coordinator._backoff import backoff
from coordinator._errors import NotRun, Unavailable
from coordinator._model import Duration, describe, seconds
from coordinator._runtime.events import report
from coordinator._sql.connector import Connector
from coordinator.queue._delivery import Delivery
from coordinator.queue._handling import Ending, Handler, Retry, failed, run_handler
from coordinator.queue._receiving import FIRST_POLL, SLOWEST_POLL, Receiver
from coordinator.queue._runners import Runner
from coordinator.queue._settings import QueueSettings, check_count
from coordinator.queue._tables import MIGRATION, Tables

MAX_CONCURRENCY = 1000
MAX_HUNG = 32
"""Handlers that run on past their timeout, and still leave their places to others."""
LONGEST_BACKOFF = 600.0
LONGEST_RECONNECT = 2.0


class Flag(Protocol):
    """A `threading.Event`, or an `asyncio.Event`."""

    def is_set(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class WorkerOptions:
    concurrency: int
    timeout: float
    backoff: float
    drain: float

    @classmethod
    def parse(
        cls, concurrency: int, timeout: Duration, first_retry: Duration, drain: Duration
    ) -> "WorkerOptions":
        return cls(
            check_count(concurrency, "concurrency", MAX_CONCURRENCY),
            seconds(timeout, "timeout"),
            seconds(first_retry, "backoff", zero=True),
            seconds(drain, "drain", zero=True),
        )


@dataclass(frozen=True, slots=True)
class _Running:
    deadline: float
    cancel: Callable[[], object]


class Worker:
    """Only the loop changes its state. Handlers add to `_ended`, and `stop` sets a time."""

    def __init__(
        self, queue: QueueSettings, options: WorkerOptions, runner: Runner, flag: Flag | None
    ) -> None:
        self._queue, self._options, self._runner, self._flag = queue, options, runner, flag
        self._receiver = Receiver(queue)
        self._running: dict[Delivery, _Running] = {}
        """The oldest first."""
        self._hung: set[Delivery] = set()
        self._ended: deque[tuple[Delivery, Ending]] = deque()
        self._to_delete: list[Delivery] = []
        self._to_write: deque[Callable[[Tables], object]] = deque()
        """Like the deletions, these are kept through an outage. Each may safely be repeated."""
        self._next_renewal = 0.0
        self._polls = backoff(SLOWEST_POLL, FIRST_POLL)
        self._drain_until = math.inf
        self._said_draining = self._closed = False
        self._fatal: NotRun | None = None

    def stop(self, *_: object) -> None:
        """Start to drain. A second call cuts the drain short. Safe in a signal handler."""
        self._drain_until = time.monotonic() + (0 if self._draining else self._options.drain)
        self._runner.wake()

    @property
    def _draining(self) -> bool:
        return self._drain_until < math.inf

    def run(self, db: Connector, handler: Handler) -> None:
        self._report(logging.INFO, "worker started", concurrency=self._options.concurrency)
        self._runner.start(partial(self._listen, db))
        try:
            self._work_through_outages(db, handler)
        finally:
            self._closed = True
            for delivery in list(self._running):
                self._take_away(delivery, "its worker has stopped")
            self._runner.close()
        self._report(logging.INFO, "worker stopped")
        if self._fatal:
            raise self._fatal

    def _work_through_outages(self, db: Connector, handler: Handler) -> None:
        pauses = backoff(LONGEST_RECONNECT)
        while True:
            try:
                db.prepare("queue")
                if not db.migrated(MIGRATION):
                    self._report(
                        logging.WARNING, "no groups or schedules", fix=db.missing(MIGRATION)
                    )
                with db.alone(write=False, spare=True) as conn:
                    for patience in self._turns(db, conn, handler):
                        pauses = backoff(LONGEST_RECONNECT)
                        self._wait(patience)
                return
            except Unavailable as error:
                self._report(logging.WARNING, "worker cannot use the database", error=str(error))
            self._collect()
            idle = not (self._running or self._to_delete or self._to_write)
            if self._draining and (idle or time.monotonic() >= self._drain_until):
                return  # What was not written comes back after its visibility.
            self._wait(next(pauses))

    def _turns(self, db: Connector, conn: Connection, handler: Handler) -> Iterator[float]:
        """Yields after each turn how long the next may wait. Ends when it has drained."""
        while True:
            db.prepare("queue")
            self._collect()
            tables = self._queue.tables(db, conn)
            self._write_endings(tables, conn)
            if self._draining and not self._running:
                return
            taken: list[Delivery] = []
            patience = SLOWEST_POLL
            with db.atomic(conn, write=True):
                self._renew(tables)
                if not self._draining:
                    free = self._options.concurrency - len(self._running)
                    free = max(0, free - max(0, len(self._hung) - MAX_HUNG))
                    taken, patience = self._receiver.take(tables, free)
                    if taken:
                        self._polls = backoff(SLOWEST_POLL, FIRST_POLL)
                    if len(taken) < free:
                        patience = min(patience, next(self._polls))
            deadline = time.monotonic() + self._options.timeout
            for delivery in taken:
                cancel = self._runner.start(partial(self._handle, db, delivery, handler))
                self._running[delivery] = _Running(deadline, cancel)
            yield min(patience, self._next_renewal - time.monotonic())

    def _wait(self, patience: float) -> None:
        oldest = next(iter(self._running.values()), None)
        soonest = min(self._drain_until, oldest.deadline if oldest else math.inf)
        self._runner.wait(min(patience, soonest - time.monotonic()))

    def _handle(self, db: Connector, delivery: Delivery, handler: Handler) -> None:
        ending: Ending = None
        try:
            ending = run_handler(db, delivery, handler)
        except NotRun as error:  # It would do the same with every message.
            self._fatal = error
        except BaseException as error:
            if not delivery.taken_away:
                ending = failed(delivery, error)
        self._ended.append((delivery, ending))
        self._runner.wake()

    def _collect(self) -> None:
        """Note the handlers that have ended, or have run out of time. This does no I/O."""
        if not self._draining and (self._fatal or (self._flag and self._flag.is_set())):
            self.stop()
        if self._draining and not self._said_draining:
            self._said_draining = True
            self._report(logging.INFO, "worker draining", running=len(self._running))
        while self._ended:
            delivery, ending = self._ended.popleft()
            if self._running.pop(delivery, None) is None:
                self._hung.discard(delivery)
            elif isinstance(ending, Retry):
                self._retry(delivery, ending.error)
            elif ending == "delete":
                self._to_delete.append(delivery)
        now = time.monotonic()
        for delivery, running in list(self._running.items()):
            if now >= running.deadline:
                why = f"its handler timed out after {self._options.timeout:g}s"
                delivery.report(
                    logging.ERROR, "handler failed", attempt=delivery.attempt, error=why
                )
                self._retry(delivery, why)
            elif now >= self._drain_until:
                why = "its worker has stopped"
                delivery.report(logging.WARNING, "handler interrupted")
                self._to_write.append(delivery.put_back)
            else:
                break
            self._take_away(delivery, why)
            self._to_write.append(partial(_evict, delivery.id))

    def _take_away(self, delivery: Delivery, why: str) -> None:
        delivery.taken_away = why
        self._running.pop(delivery).cancel()
        self._hung.add(delivery)

    def _retry(self, delivery: Delivery, error: str) -> None:
        first = self._options.backoff
        pauses = backoff(max(first, LONGEST_BACKOFF), first)
        # After the last attempt, the next delivery only undoes steps and makes the dead letter.
        at_once = delivery.given_back or delivery.attempt == self._queue.attempts
        delay = 0 if at_once else next(islice(pauses, delivery.attempt - 1, None))
        self._to_write.append(partial(delivery.release, error=error, delay=delay))

    def _write_endings(self, tables: Tables, conn: Connection) -> None:
        if not (self._to_delete or self._to_write):
            return
        with tables.db.atomic(conn, write=True):
            # If a message was delivered here twice, only the later token can still be good.
            held = {d.id: d.token for d in sorted(self._to_delete, key=lambda d: d.attempt)}
            deleted = tables.finish(held) if held else ()
            for write in self._to_write:
                write(tables)
        for delivery in self._to_delete:
            if delivery.id not in deleted:
                delivery.report(logging.WARNING, "stale write refused", attempt=delivery.attempt)
        self._to_delete.clear()
        self._to_write.clear()

    def _renew(self, tables: Tables) -> None:
        if (now := time.monotonic()) >= self._next_renewal:
            if held := {each.id: each.token for each in self._running if not each.given_back}:
                tables.renew(held, round(self._queue.visibility * 1000))
            self._next_renewal = now + self._queue.visibility / 3

    def _listen(self, db: Connector) -> None:
        """Hearing of a send only saves the wait for the next poll, so no failure here matters."""
        while not self._closed:
            try:
                with db.alone(write=False, spare=True) as conn:
                    return self._queue.tables(db, conn).listen(
                        self._runner.wake, lambda: self._closed
                    )
            except Exception as error:
                self._report(logging.DEBUG, "worker is not listening", error=describe(error))
            db.sleep(2 * SLOWEST_POLL)

    def _report(self, level: int, event: str, **fields: object) -> None:
        report(level, event, {"queue": self._queue.name, **fields})


def _evict(id: int, tables: Tables) -> None:
    """End the open transaction of a handler whose message was released, and has no holder yet."""
    tables.evict(id, 0)
