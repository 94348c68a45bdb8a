"""One delivery as users see it, in sync code and in asyncio."""

import inspect
import json
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, TypeVar

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncConnection

from coordinator._errors import ConfigError
from coordinator._model import Duration, seconds, to_datetime
from coordinator._sql.database import is_async
from coordinator._sql.transaction import Transaction
from coordinator._steps.passes import drops_writes
from coordinator.queue._delivery import Delivery, Finishing

T = TypeVar("T")
_UNREAD = object()


class _Message:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._database = delivery.queue.database
        self._body = _UNREAD

    def __repr__(self) -> str:
        return f"<{self._delivery}, attempt {self.attempt}>"

    @property
    def id(self) -> int:
        """The same in every delivery, so it can key a call to an outside service."""
        return self._delivery.id

    @property
    def key(self) -> str | None:
        """As sent, or None."""
        return self._delivery.key

    @property
    def group(self) -> str | None:
        """As sent, or None."""
        return self._delivery.group

    @property
    def schedule(self) -> str | None:
        """The name of the stored schedule that sent it, if one did."""
        return self._delivery.schedule

    @property
    def scheduled_at(self) -> datetime | None:
        """The slot of that schedule, in UTC."""
        return None if self._delivery.slot is None else to_datetime(self._delivery.slot)

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._delivery.attempt

    @property
    def replaying(self) -> bool:
        """Whether the handler is only being called to find its undos, as `Run.replaying` says."""
        return self._delivery.steps.replaying and drops_writes(self._delivery.steps)

    @property
    def body(self) -> Any:
        """As sent."""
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
            return self._delivery.queue.visibility
        return seconds(visibility, "visibility", zero=True)


class Message(_Message):
    """One delivery. Once the message is delivered again, its methods raise `StaleToken`."""

    def extend(self, visibility: Duration | None = None) -> None:
        """Keep the message hidden this long from now: by default, the queue's `visibility`.

        `extend(0)` gives it back at once.
        """
        self._database.run(self._delivery.extend, self._span(visibility))

    def delete(self) -> None:
        """Delete the message, with no other write."""
        self._database.run(self._delivery.delete)

    def once(
        self,
        step: str,
        fn: Callable[[Connection], T],
        *,
        undo: Callable[[Connection, Any], object] | None = None,
    ) -> T:
        """Commit `fn(tx)` at most once for this message, as `SqlFence.once` does for a run."""
        check_functions(False, fn, undo)
        value: T = self._delivery.once(step, fn, undo, aio=False)
        return value


class AsyncMessage(_Message):
    """`Message`, awaited where it blocks."""

    async def extend(self, visibility: Duration | None = None) -> None:
        await self._database.arun(self._delivery.extend, self._span(visibility))

    async def delete(self) -> None:
        await self._database.arun(self._delivery.delete)

    async def once(
        self,
        step: str,
        fn: Callable[[AsyncConnection], Awaitable[T]],
        *,
        undo: Callable[[AsyncConnection, Any], Awaitable[object]] | None = None,
    ) -> T:
        check_functions(True, fn, undo)
        value: T = await self._delivery.once(step, fn, undo, aio=True)
        return value


def check_functions(
    aio: bool, fn: Callable[..., Any], undo: Callable[..., Any] | None = None
) -> None:
    for function in (fn,) if undo is None else (fn, undo):
        name = getattr(function, "__name__", "the function")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{name} yields, so it would never run: use return")
        if is_async(function, lambdas=aio) != aio:
            raise ConfigError(
                f"{name} is {'not ' * aio}async: SqlQueue takes sync functions, and AsyncSqlQueue "
                "async ones"
            )
