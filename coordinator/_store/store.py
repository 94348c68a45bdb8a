"""The back end as the engine uses it: calls are gathered into batches, and have time limits."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from logging import DEBUG, WARNING
from typing import Generic, TypeVar

from coordinator._backoff import backoff
from coordinator._errors import ConfigError, Unavailable
from coordinator._model import describe
from coordinator._runtime.background import Background, Throttle
from coordinator._runtime.events import Events
from coordinator.backend import (
    MAX_BATCH,
    MAX_BYTES,
    Backend,
    Change,
    Guard,
    Join,
    Lease,
    Leave,
    Place,
    Record,
    Ticket,
    Write,
)

T = TypeVar("T")
R = TypeVar("R")

MAX_IN_FLIGHT = 3
"""Batches of one kind. So few that a renewal is never far from the front of any queue."""


class Batcher(Generic[T, R]):
    """Sends together what was asked for together. A lone item waits for nothing."""

    def __init__(
        self,
        background: Background,
        send: Callable[[list[T]], Awaitable[Sequence[R]]],
        fitting: Callable[[Iterable[T]], int] = lambda items: MAX_BATCH,
    ) -> None:
        self._background, self._send, self._fitting = background, send, fitting
        self._queue: deque[tuple[T, asyncio.Future[R]]] = deque()
        self._senders = 0

    def __call__(self, item: T) -> asyncio.Future[R]:
        reply: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._queue.append((item, reply))
        if self._senders < MAX_IN_FLIGHT and len(self._queue) % MAX_BATCH == 1:
            self._senders += 1
            self._background.spawn(self._drain())
        return reply

    async def _drain(self) -> None:
        try:
            while self._queue:
                count = min(len(self._queue), self._fitting(item for item, _ in self._queue))
                taken = [self._queue.popleft() for _ in range(count)]
                await self._answer(taken)
        finally:
            self._senders -= 1

    async def _answer(self, taken: list[tuple[T, asyncio.Future[R]]]) -> None:
        if not (batch := [pair for pair in taken if not pair[1].done()]):
            return
        try:
            answers = await self._send([item for item, _ in batch])
            for (_, reply), answer in zip(batch, answers, strict=True):
                if not reply.done():
                    reply.set_result(answer)
        except Exception as error:
            if isinstance(error, ConfigError) and (half := len(batch) // 2):
                # One item may have had them all refused. Halving finds it in a few calls.
                await self._answer(batch[:half])
                await self._answer(batch[half:])
                return
            for _, reply in batch:
                if not reply.done():
                    reply.set_exception(error)


@dataclass(frozen=True, slots=True)
class _Commit:
    changes: Sequence[Change]
    guards: Sequence[Guard]
    alone: bool = False


def _name(part: Change | Guard) -> tuple[str, str]:
    subject = part.ticket if isinstance(part, Leave) else part
    return subject.election if isinstance(subject, Ticket) else "", subject.key


def _size(changes: Sequence[Change]) -> int:
    return sum(len(change.value or b"") for change in changes if isinstance(change, Write))


def _mergeable(commits: Iterable[_Commit]) -> int:
    """How many of the first commits can be made as one, with the same effect as one by one."""
    parts: dict[tuple[str, str], Change | Guard] = {}
    count = size = 0
    for commit in commits:
        changes = {_name(change): change for change in commit.changes}
        guards = {_name(guard): guard for guard in commit.guards}
        clash = any(name in parts for name in changes) or any(
            parts.get(name, guard) != guard for name, guard in guards.items()
        )
        parts.update(changes)
        parts.update(guards)
        size += _size(commit.changes)
        if count and (clash or commit.alone or len(parts) > MAX_BATCH or size > MAX_BYTES):
            break
        count += 1
        if commit.alone:
            break
    return count


def _same_lease(joins: Iterable[tuple[Lease, Join]]) -> int:
    leases = [lease for lease, _ in islice(joins, MAX_BATCH)]
    return len(list(takewhile(lambda lease: lease is leases[0], leases)))


class Store:
    """Each method is one attempt. `retry` and `within` say how long to keep trying."""

    def __init__(
        self, backend: Backend, where: str, ttl: float, background: Background, events: Events
    ) -> None:
        self.backend = backend
        self.where = where
        self.ttl = ttl
        self.patience = min(max(ttl / 2, 1.0), 10.0)
        self.longest_pause = min(ttl / 8, 1.0)
        self._trouble: Unavailable | None = None
        self._events, self._throttle = events, Throttle()
        self.get = Batcher(background, self._get)
        self.place = Batcher(background, self._places)
        self.join = Batcher(background, self._join, _same_lease)
        self._commit = Batcher(background, self._commit_merged, _mergeable)

    async def attempt(self, call: Awaitable[T], limit: float | None = None) -> T:
        limit = self.patience if limit is None else limit
        try:
            async with asyncio.timeout(limit):
                result = await call
        except TimeoutError:
            self._trouble = Unavailable(f"{self.where} did not answer within {limit:.3g}s")
            raise self._trouble from None
        except Unavailable as error:
            self._trouble = error
            raise
        self._trouble = None
        return result

    async def retry(self, call: Callable[[], Awaitable[T]]) -> T:
        """Until the store answers. The caller sets the limit, with `within` or by cancelling."""
        pauses = backoff(self.longest_pause)
        while True:
            try:
                return await call()
            except Unavailable:
                await asyncio.sleep(next(pauses))

    async def within(self, work: Awaitable[T], limit: float | None = None) -> T:
        limit = self.ttl if limit is None else limit
        timeout = asyncio.timeout(limit)
        try:
            async with timeout:
                return await work
        except TimeoutError:
            if not timeout.expired():
                raise
            cause = f" ({self._trouble})" if self._trouble else ""
            raise Unavailable(
                f"gave up on {self.where} after {limit:.3g}s{cause}: check that the store is "
                "running, has a quorum and can be reached from here"
            ) from None

    async def queue(self, election: str) -> list[Ticket]:
        return await self.attempt(self.backend.queue(election))

    async def commit(
        self, changes: Sequence[Change], guards: Sequence[Guard] = ()
    ) -> list[Record | None] | None:
        if (size := _size(changes)) > MAX_BYTES:
            raise ConfigError(f"a record of {size:,} bytes is past the limit of {MAX_BYTES:,}")
        result = await self._commit(_Commit(changes, guards))
        if isinstance(result, bool):
            # It shared a refused batch, and may not be the one at fault.
            result = await self._commit(_Commit(changes, guards, alone=True))
        return None if isinstance(result, bool) else result

    async def _write(self, call: Awaitable[T]) -> T:
        """Callers retry in silence, and a store that is full goes on renewing leases."""
        try:
            return await self.attempt(call)
        except (Unavailable, ConfigError) as error:
            level = WARNING if self._throttle.allows() else DEBUG
            self._events.emit(level, "store write failed", error=describe(error))
            raise

    async def _get(self, keys: list[str]) -> list[Record | None]:
        distinct = list(dict.fromkeys(keys))
        found = dict(zip(distinct, await self.attempt(self.backend.get(distinct)), strict=True))
        return [found[key] for key in keys]

    async def _places(self, tickets: list[Ticket]) -> list[Place | None]:
        return await self.attempt(self.backend.places(tickets))

    async def _join(self, joins: list[tuple[Lease, Join]]) -> list[Ticket]:
        return await self._write(self.backend.join(joins[0][0], [join for _, join in joins]))

    async def _commit_merged(
        self, commits: list[_Commit]
    ) -> list[list[Record | None] | bool | None]:
        changes = [change for commit in commits for change in commit.changes]
        guards = {_name(guard): guard for commit in commits for guard in commit.guards}
        records = await self._write(self.backend.commit(changes, list(guards.values())))
        if records is None:
            return [None] if len(commits) == 1 else [False] * len(commits)
        each = iter(records)
        return [[next(each) for _ in commit.changes] for commit in commits]
