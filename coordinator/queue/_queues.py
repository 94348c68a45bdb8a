"""The queue as users see it, in sync code and in asyncio. Both call the same functions."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from datetime import datetime, tzinfo
from typing import Any

from coordinator._errors import ConfigError
from coordinator._model import CatchUp, Duration, check_name, seconds
from coordinator._runtime.signals import stopping_on_signals
from coordinator._sql.connector import Connector
from coordinator._sql.database import Database, Source
from coordinator.queue import _dead_letters, _schedules, _sending, _stats
from coordinator.queue._dead_letters import DeadLetter
from coordinator.queue._handling import Handler, handle
from coordinator.queue._joining import AsyncTx, Joiner, Tx
from coordinator.queue._messages import AsyncMessage, Message, check_functions
from coordinator.queue._receiving import Receiver
from coordinator.queue._runners import Tasks, Threads
from coordinator.queue._schedules import ScheduleRequest, StoredSchedule
from coordinator.queue._settings import MAX_ATTEMPTS, QueueSettings, check_count
from coordinator.queue._stats import QueueStats
from coordinator.queue._worker import Flag, Worker, WorkerOptions


class BaseQueue:
    _aio: bool

    def __init__(
        self, url_or_engine: Source, name: str, *, visibility: Duration = 30, attempts: int = 5
    ) -> None:
        self.name = check_name(name, "queue")
        span = seconds(visibility, "visibility")
        check_count(attempts, "attempts", MAX_ATTEMPTS)
        self._database = Database(url_or_engine)
        if self._aio == self._database.blocking and not self._database.has_url:
            raise ConfigError("an Engine goes with SqlQueue, and an AsyncEngine with AsyncSqlQueue")
        self._settings = QueueSettings(self._database, name, span, attempts)
        self._joiner, self._receiver = Joiner(self._settings), Receiver(self._settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}('{self._database.name}', {self.name!r})"

    def _schedule(self, db: Connector, tx: object, wanted: ScheduleRequest) -> None:
        _schedules.save(db, self._joiner, tx, wanted)
        self._receiver.slots.next_look = 0

    def _handler(self, db: Connector, function: Callable[[Any], Any]) -> Handler:
        check_functions(self._aio, function)
        kind = AsyncMessage if self._aio else Message
        return lambda delivery: db.call(function, kind(delivery))

    def _handle(self, db: Connector, function: Callable[[Any], Any], wait: Duration) -> bool:
        return handle(db, self._receiver, self._handler(db, function), wait)

    def _serve(self, db: Connector, function: Callable[[Any], Any], worker: Worker) -> None:
        worker.run(db, self._handler(db, function))


class SqlQueue(BaseQueue):
    """A queue whose messages come back after `visibility` unless deleted, `attempts` times.

    Nothing is connected to until it is first used. What takes a `tx` commits or rolls back with
    that transaction: a SQLAlchemy `Connection` or `Session`, or Django's `connection`.
    """

    _aio = False

    def send(
        self,
        body: Any,
        *,
        key: str | None = None,
        at: datetime | None = None,
        delay: Duration | None = None,
        group: str | None = None,
        tx: Tx = None,
    ) -> bool:
        """Add a JSON message, due now, `at` a time or after a `delay`.

        Messages of one `group` are delivered one at a time, in order. Returns False, and adds
        nothing, if a message with this `key` still waits, or was due in the last seven days.
        """
        message = _sending.outgoing(self.name, body, key, group, at, delay)
        return self._database.run(_sending.send, self._joiner, tx, message)

    def cancel(self, key: str, *, tx: Tx = None) -> bool:
        """Delete the waiting message with this key, and free the key.

        Returns False, and changes nothing, if none waits, a worker has it, or it has taken a step.
        """
        return self._database.run(_sending.cancel, self._joiner, tx, key)

    def schedule(
        self,
        name: str,
        body: Any,
        *,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str | tzinfo = "UTC",
        catch_up: CatchUp = "latest",
        group: str | None = None,
        tx: Tx = None,
    ) -> None:
        """Send `body` at each slot from now on. This replaces a schedule of the same name."""
        wanted = ScheduleRequest(name, body, every, cron, tz, catch_up, group)
        self._database.run(self._schedule, tx, wanted)

    def unschedule(self, name: str, *, tx: Tx = None) -> bool:
        """Returns whether there was such a schedule. Messages that it has sent stay."""
        return self._database.run(_schedules.remove, self._joiner, tx, name)

    def schedules(
        self, *, limit: int | None = None, after: str | None = None
    ) -> list[StoredSchedule]:
        """By name. For the next page, pass the last one's `name` as `after`."""
        return self._database.run(_schedules.listed, self._settings, limit, after)

    def receive(self, wait: Duration = 0) -> Message | None:
        """The next visible message, or None if none comes within `wait`."""
        delivery = self._database.run(self._receiver.receive, wait)
        return Message(delivery) if delivery else None

    def handle(self, handler: Callable[[Message], object], wait: Duration = 0) -> bool:
        """Give one message to `handler`, and say whether there was one.

        If the handler returns, the message is deleted. What it raises is logged, and after the
        last attempt its steps are undone and the message becomes a dead letter.
        """
        return self._database.run(self._handle, handler, wait)

    def serve(
        self,
        handler: Callable[[Message], object],
        *,
        concurrency: int = 1,
        timeout: Duration = "1h",
        backoff: Duration = 1,
        drain: Duration = 30,
        stop: Flag | None = None,
    ) -> None:
        """Handle messages until SIGTERM or Ctrl-C, and then drain.

        Args:
            handler: Takes a `Message`, which is deleted if it returns.
            concurrency: Handlers at a time, up to 1,000: threads, or tasks for `AsyncSqlQueue`.
                Messages are claimed together, one for each free place, so a high value is also
                faster.
            timeout: The worker extends `visibility` while a handler runs, until this. Then the
                attempt has failed, and the handler can commit nothing.
            backoff: The pause before a failed message comes back. It doubles with each attempt, up
                to 10 minutes.
            drain: How long handlers may take to finish once it is told to stop. The rest lose their
                messages, which use no attempt. A second signal cuts it short.
            stop: A `threading.Event` or `asyncio.Event` that starts the drain. With one, or off the
                main thread, signals are left alone.
        """
        options = WorkerOptions.parse(concurrency, timeout, backoff, drain)
        worker = Worker(self._settings, options, Threads(), stop)
        with nullcontext() if stop else stopping_on_signals(worker.stop):
            self._database.run(self._serve, handler, worker)

    def stats(self) -> QueueStats:
        """Count the queue's messages, which reads every one of them."""
        return self._database.run(_stats.count_one, self.name, self._settings.attempts)

    def dead_letters(self, *, limit: int = 100, after: int = 0) -> list[DeadLetter]:
        """The oldest first. For the next page, pass the last one's `id` as `after`."""
        return self._database.run(_dead_letters.dead_letters, self._settings, limit, after)

    def resend(self, letter: DeadLetter | int) -> bool:
        """Give a dead letter its attempts again. Returns False if it is not, or no longer, one."""
        return self._database.run(_dead_letters.resend, self._settings, letter)

    def discard(self, letter: DeadLetter | int) -> bool:
        """Delete a dead letter. Returns False if it is not, or no longer, one."""
        return self._database.run(_dead_letters.discard, self._settings, letter)

    def close(self) -> None:
        """Close the idle connections. The queue can still be used."""
        self._database.close()


class AsyncSqlQueue(BaseQueue):
    """`SqlQueue`, awaited where it blocks. Its connections close when their event loop does."""

    _aio = True

    async def send(
        self,
        body: Any,
        *,
        key: str | None = None,
        at: datetime | None = None,
        delay: Duration | None = None,
        group: str | None = None,
        tx: AsyncTx = None,
    ) -> bool:
        message = _sending.outgoing(self.name, body, key, group, at, delay)
        return await self._database.arun(_sending.send, self._joiner, tx, message)

    async def cancel(self, key: str, *, tx: AsyncTx = None) -> bool:
        return await self._database.arun(_sending.cancel, self._joiner, tx, key)

    async def schedule(
        self,
        name: str,
        body: Any,
        *,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str | tzinfo = "UTC",
        catch_up: CatchUp = "latest",
        group: str | None = None,
        tx: AsyncTx = None,
    ) -> None:
        wanted = ScheduleRequest(name, body, every, cron, tz, catch_up, group)
        await self._database.arun(self._schedule, tx, wanted)

    async def unschedule(self, name: str, *, tx: AsyncTx = None) -> bool:
        return await self._database.arun(_schedules.remove, self._joiner, tx, name)

    async def schedules(
        self, *, limit: int | None = None, after: str | None = None
    ) -> list[StoredSchedule]:
        return await self._database.arun(_schedules.listed, self._settings, limit, after)

    async def receive(self, wait: Duration = 0) -> AsyncMessage | None:
        delivery = await self._database.arun(self._receiver.receive, wait)
        return AsyncMessage(delivery) if delivery else None

    async def handle(
        self, handler: Callable[[AsyncMessage], Awaitable[object]], wait: Duration = 0
    ) -> bool:
        return await self._database.arun(self._handle, handler, wait)

    async def serve(
        self,
        handler: Callable[[AsyncMessage], Awaitable[object]],
        *,
        concurrency: int = 1,
        timeout: Duration = "1h",
        backoff: Duration = 1,
        drain: Duration = 30,
        stop: Flag | None = None,
    ) -> None:
        """Cancelling its task drains it too, as a signal does."""
        options = WorkerOptions.parse(concurrency, timeout, backoff, drain)
        worker, loop = Worker(self._settings, options, Tasks(), stop), asyncio.get_running_loop()
        cancelled = None
        with nullcontext() if stop else stopping_on_signals(worker.stop, loop):
            serving = loop.create_task(self._database.arun(self._serve, handler, worker))
            while not serving.done():
                try:
                    await asyncio.wait([serving])
                except asyncio.CancelledError as error:
                    cancelled = error
                    worker.stop()
        serving.result()
        if cancelled:
            raise cancelled

    async def stats(self) -> QueueStats:
        return await self._database.arun(_stats.count_one, self.name, self._settings.attempts)

    async def dead_letters(self, *, limit: int = 100, after: int = 0) -> list[DeadLetter]:
        return await self._database.arun(_dead_letters.dead_letters, self._settings, limit, after)

    async def resend(self, letter: DeadLetter | int) -> bool:
        return await self._database.arun(_dead_letters.resend, self._settings, letter)

    async def discard(self, letter: DeadLetter | int) -> bool:
        return await self._database.arun(_dead_letters.discard, self._settings, letter)
