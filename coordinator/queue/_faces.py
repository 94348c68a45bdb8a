"""The queue as users see it, in sync code and in asyncio. Neither face has logic of its own."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncConnection

from coordinator._errors import ConfigError
from coordinator._model import Duration, seconds
from coordinator.fences._database import Source, is_async
from coordinator.fences._link import Link
from coordinator.fences._transaction import Transaction
from coordinator.queue._delivery import Delivery, Finishing
from coordinator.queue._handling import handle
from coordinator.queue._table import DeadLetter, QueueTable

_UNREAD = object()


class _Message:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._database = delivery.table.database
        self._body = _UNREAD

    def __repr__(self) -> str:
        return f"<{self._delivery}, attempt {self.attempt}>"

    @property
    def id(self) -> int:
        """The same in every delivery, so it can key a call to an outside service."""
        return self._delivery.id

    @property
    def key(self) -> str | None:
        return self._delivery.key

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._delivery.attempt

    @property
    def body(self) -> Any:
        if self._body is _UNREAD:  # On Python 3.11, `cached_property` has all threads share a lock.
            self._body = json.loads(self._delivery.body)
        return self._body

    def transaction(self) -> Transaction:
        """Commit the block's writes and the message's deletion together, or neither.

        Raises `StaleToken` if the message has been delivered again.
        """
        return Transaction(self._database, Finishing(self._delivery))

    def _span(self, visibility: Duration | None) -> float:
        if visibility is None:
            return self._delivery.table.visibility
        return seconds(visibility, "visibility", zero=True)


class Message(_Message):
    """One delivery. Once the message is delivered again, its methods raise `StaleToken`."""

    def extend(self, visibility: Duration | None = None) -> None:
        """Keep the message hidden this long from now: by default, the queue's `visibility`."""
        self._database.run(self._delivery.extend, self._span(visibility))

    def delete(self) -> None:
        self._database.run(self._delivery.delete)

    def once(
        self,
        step: str,
        fn: Callable[[Connection], Any],
        *,
        undo: Callable[[Connection, Any], object] | None = None,
    ) -> Any:
        """Commit `fn(tx)` at most once for this message, as `SqlFence.once` does for a run."""
        _expect(False, fn, undo)
        return self._delivery.once(step, fn, undo, aio=False)


class AsyncMessage(_Message):
    """`Message`, awaited where it blocks."""

    async def extend(self, visibility: Duration | None = None) -> None:
        await self._database.arun(self._delivery.extend, self._span(visibility))

    async def delete(self) -> None:
        await self._database.arun(self._delivery.delete)

    async def once(
        self,
        step: str,
        fn: Callable[[AsyncConnection], Awaitable[Any]],
        *,
        undo: Callable[[AsyncConnection, Any], Awaitable[object]] | None = None,
    ) -> Any:
        _expect(True, fn, undo)
        return await self._delivery.once(step, fn, undo, aio=True)


class _Queue:
    _aio: bool

    def __init__(
        self, url_or_engine: Source, name: str, *, visibility: Duration = 30, attempts: int = 5
    ) -> None:
        self._table = QueueTable(url_or_engine, name, visibility, attempts)
        self._database = self._table.database
        if self._aio == self._database.blocking and not self._database.has_url:
            raise ConfigError("an Engine goes with SqlQueue, and an AsyncEngine with AsyncSqlQueue")

    def __repr__(self) -> str:
        return f"{type(self).__name__}('{self._database.name}', {self._table.name!r})"

    def _send(self, link: Link, body: Any, key: str | None, tx: object) -> bool:
        if tx is None:
            return self._table.send(link, body, key)
        wanted = AsyncConnection if self._aio else Connection
        conn = getattr(tx, "sync_connection", tx)
        if not isinstance(tx, wanted) or not isinstance(conn, Connection):
            raise ConfigError(
                f"{type(self).__name__} takes the {wanted.__name__} of an open transaction as "
                f"`tx`, not {type(tx).__name__}: SqlQueue is for sync code, and AsyncSqlQueue "
                "for asyncio"
            )
        return self._table.send_in(link, conn, body, key)

    def _handle(self, link: Link, handler: Callable[[Any], Any], wait: Duration) -> bool:
        _expect(self._aio, handler)
        face = AsyncMessage if self._aio else Message
        return handle(link, self._table, lambda delivery: link.call(handler, face(delivery)), wait)


class SqlQueue(_Queue):
    """A queue whose messages come back after `visibility` unless deleted, `attempts` times.

    Nothing is connected to until it is first used.
    """

    _aio = False

    def send(self, body: Any, *, key: str | None = None, tx: Connection | None = None) -> bool:
        """Add a JSON message, as part of `tx` if that is given.

        Returns False, and adds nothing, if `key` was sent to this queue in the last seven days.
        """
        return self._database.run(self._send, body, key, tx)

    def receive(self, wait: Duration = 0) -> Message | None:
        """The next visible message, or None if none comes within `wait`."""
        delivery = self._table.receive(self._database.link(), wait)
        return Message(delivery) if delivery else None

    def handle(self, handler: Callable[[Message], object], wait: Duration = 0) -> bool:
        """Give one message to `handler`, and say whether there was one.

        If the handler returns, the message is deleted. What it raises is logged, and after the
        last attempt its steps are undone and the message becomes a dead letter.
        """
        return self._database.run(self._handle, handler, wait)

    def dead_letters(self, *, limit: int = 100, after: int = 0) -> list[DeadLetter]:
        """The oldest first. For the next page, pass the last one's `id` as `after`."""
        return self._database.run(self._table.dead_letters, limit, after)

    def resend(self, letter: DeadLetter | int) -> bool:
        """Give a dead letter its attempts again. Returns False if it is not, or no longer, one."""
        return self._database.run(self._table.resend, letter)

    def discard(self, letter: DeadLetter | int) -> bool:
        """Delete a dead letter. Returns False if it is not, or no longer, one."""
        return self._database.run(self._table.discard, letter)

    def close(self) -> None:
        """Close the idle connections. The queue can still be used."""
        self._database.close()


class AsyncSqlQueue(_Queue):
    """`SqlQueue`, awaited where it blocks. Its connections close when their event loop does."""

    _aio = True

    async def send(
        self, body: Any, *, key: str | None = None, tx: AsyncConnection | None = None
    ) -> bool:
        return await self._database.arun(self._send, body, key, tx)

    async def receive(self, wait: Duration = 0) -> AsyncMessage | None:
        delivery = await self._database.arun(self._table.receive, wait)
        return AsyncMessage(delivery) if delivery else None

    async def handle(
        self, handler: Callable[[AsyncMessage], Awaitable[object]], wait: Duration = 0
    ) -> bool:
        return await self._database.arun(self._handle, handler, wait)

    async def dead_letters(self, *, limit: int = 100, after: int = 0) -> list[DeadLetter]:
        return await self._database.arun(self._table.dead_letters, limit, after)

    async def resend(self, letter: DeadLetter | int) -> bool:
        return await self._database.arun(self._table.resend, letter)

    async def discard(self, letter: DeadLetter | int) -> bool:
        return await self._database.arun(self._table.discard, letter)


def _expect(aio: bool, fn: Callable[..., Any], undo: Callable[..., Any] | None = None) -> None:
    for function in (fn,) if undo is None else (fn, undo):
        if is_async(function, lambdas=aio) != aio:
            raise ConfigError(
                f"{getattr(function, '__name__', 'the function')} is {'not ' * aio}async: SqlQueue "
                "takes sync functions, and AsyncSqlQueue async ones"
            )
