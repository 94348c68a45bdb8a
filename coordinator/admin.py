"""The operator's commands, from code. It needs only the store, and stands in no election.

Each method has its command's name, and returns what that command's `--json` prints.
"""

import asyncio
import functools
import os
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar

from coordinator._address import Address
from coordinator._admin.connection import disconnect
from coordinator._admin.operations import Operations
from coordinator._admin.results import (
    ActionRecord,
    BlockingFence,
    CancelResult,
    CandidateStatus,
    Concern,
    CordonResult,
    CordonStatus,
    CrontabStatus,
    DoctorResult,
    ElectionStatus,
    FenceToken,
    HandoverResult,
    HistoryResult,
    LogsResult,
    PauseResult,
    PauseStatus,
    RealignedTask,
    RealignResult,
    RunOutcome,
    RunRecord,
    StatusResult,
    TaskDefinition,
    TaskStatus,
    TermRecord,
    TokenFloorResult,
)
from coordinator._errors import ConfigError, Unavailable
from coordinator._model import Duration, check_ttl, seconds
from coordinator._runtime.log_queue import log_queue
from coordinator._runtime.threads import ThreadRuntime

__all__ = [
    "ActionRecord",
    "Admin",
    "AsyncAdmin",
    "BlockingFence",
    "CancelResult",
    "CandidateStatus",
    "Concern",
    "CordonResult",
    "CordonStatus",
    "CrontabStatus",
    "DoctorResult",
    "ElectionStatus",
    "FenceToken",
    "HandoverResult",
    "HistoryResult",
    "LogsResult",
    "PauseResult",
    "PauseStatus",
    "RealignResult",
    "RealignedTask",
    "RunOutcome",
    "RunRecord",
    "StatusResult",
    "TaskDefinition",
    "TaskStatus",
    "TermRecord",
    "TokenFloorResult",
]

P = ParamSpec("P")
T = TypeVar("T")
_Operation: TypeAlias = Callable[Concatenate[Operations, P], Coroutine[Any, Any, T]]


class _BaseAdmin:
    def __init__(self, url: str, *, ttl: Duration = 10, timeout: Duration = 5) -> None:
        """It connects on first use, and again after an outage, so one can be kept for good.

        Args:
            url: The store.
            ttl: The candidates' own: a task is overdue once it is that late.
            timeout: A call that finds the store away raises `Unavailable` after this. If the store
                goes in the middle of a call, a read of the tasks waits for 30 s, and a control
                until its own `timeout` has passed.
        """
        address, limit = Address.parse(url, create=False), seconds(timeout, "timeout")
        self._runtime = ThreadRuntime()
        self._operations = Operations(address, self._runtime, check_ttl(ttl), limit)
        self._calls: set[asyncio.Task[Any]] = set()
        self._pid: int | None = None
        self._closed = False

    def _call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Coroutine[Any, Any, T]:
        self._pid = self._pid or os.getpid()
        if self._closed or self._pid != os.getpid():
            why = "is closed" if self._closed else "was in use when the process forked"
            raise ConfigError(f"this {type(self).__name__} {why}: make a new one")

        async def tracked() -> T:
            call = asyncio.create_task(work())
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
            try:
                return await asyncio.shield(call)
            except asyncio.CancelledError:
                if call.cancelled():
                    raise ConfigError(f"this {type(self).__name__} was closed meanwhile") from None
                _cancel_once(call)
                raise

        return tracked()

    def _begin_closing(self) -> bool:
        """Whether there is a connection of this process to close."""
        connected, self._closed = not self._closed and self._pid == os.getpid(), True
        return connected

    async def _close(self) -> None:
        """Calls are cancelled and awaited, so that none leaves a request behind to fire later."""
        for call in self._calls:
            _cancel_once(call)
        client = self._operations.client
        try:
            ending = asyncio.gather(*self._calls, return_exceptions=True)
            for outcome in await client.store.within(ending, 3 * client.store.patience):
                if isinstance(outcome, Unavailable):
                    raise outcome
        finally:
            await disconnect(client)
            await log_queue.flush()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self._operations.client.store.where}>"


def _cancel_once(call: asyncio.Task[Any]) -> None:
    # A second cancellation would cut short the withdrawal that the first has begun.
    if not call.cancelling():
        call.cancel()


def _blocking(operation: _Operation[P, T]) -> Callable[Concatenate[_BaseAdmin, P], T]:
    @functools.wraps(operation)
    def method(self: _BaseAdmin, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._runtime.run(self._call(lambda: operation(self._operations, *args, **kwargs)))

    return method


def _awaited(
    operation: _Operation[P, T],
) -> Callable[Concatenate[_BaseAdmin, P], Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def method(self: _BaseAdmin, /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._runtime.user_loop = asyncio.get_running_loop()  # An async fence belongs to it.
        work = self._call(lambda: operation(self._operations, *args, **kwargs))
        return await self._runtime.arun(work)

    return method


class Admin(_BaseAdmin):
    """Looks at and steers the elections of one namespace.

    Threads may share it, but a forked child needs its own. Each method that changes something takes
    `reason` (up to 500 characters) and `by` (up to 200, by default `user@host`) for the history.
    Times are datetimes with a zone, in both directions: `slot`, `since` and `until` take no text,
    not even `"2h"`.

    Raises:
        ConfigError: A name, slot or argument is wrong. Nothing was changed.
        Conflict: It was refused, it took longer than its `timeout`, or no output is kept.
        Unavailable: The store did not answer. A change may or may not have been made.
    """

    status = _blocking(Operations.status)
    history = _blocking(Operations.history)
    logs = _blocking(Operations.logs)
    doctor = _blocking(Operations.doctor)
    handover = _blocking(Operations.handover)
    pause = _blocking(Operations.pause)
    resume = _blocking(Operations.resume)
    trigger = _blocking(Operations.trigger)
    cancel = _blocking(Operations.cancel)
    cordon = _blocking(Operations.cordon)
    uncordon = _blocking(Operations.uncordon)
    realign = _blocking(Operations.realign)
    token_floor = _blocking(Operations.token_floor)

    def close(self) -> None:
        """Withdraw any pending trigger or handover, and disconnect."""
        if self._begin_closing():
            try:
                self._runtime.run(self._close())
            finally:
                self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncAdmin(_BaseAdmin):
    """`Admin` for asyncio. Cancelling a call withdraws its pending trigger or handover.

    Event loops may share it.
    """

    status = _awaited(Operations.status)
    history = _awaited(Operations.history)
    logs = _awaited(Operations.logs)
    doctor = _awaited(Operations.doctor)
    handover = _awaited(Operations.handover)
    pause = _awaited(Operations.pause)
    resume = _awaited(Operations.resume)
    trigger = _awaited(Operations.trigger)
    cancel = _awaited(Operations.cancel)
    cordon = _awaited(Operations.cordon)
    uncordon = _awaited(Operations.uncordon)
    realign = _awaited(Operations.realign)
    token_floor = _awaited(Operations.token_floor)

    async def close(self) -> None:
        """Withdraw any pending trigger or handover, and disconnect."""
        if self._begin_closing():
            try:
                await self._runtime.arun(self._close())
            finally:
                self._runtime.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
