"""Watches for stores that have none: the store logs what changed, and one task follows the log.

Correctness rests on polling alone. A notification from the store only brings the next poll forward.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from coordinator import CoordinatorError
from coordinator.backend import Change, Leave, Queue, Record, Ticket, Topic
from coordinator_backends._wakes import Wakes

KEPT = 1000
"""How many revisions the log holds. A follower that falls further behind wakes every watch."""

_LEAST_PAUSE = 0.005
_RETRY = 0.25
_SILENCE = 5.0


@dataclass(frozen=True, slots=True)
class Changes:
    epoch: str
    """Random, and new whenever the namespace starts again from nothing."""
    revision: int
    entries: Iterable[str]
    """What was logged after the revision asked for, as `entry` writes it."""
    next_poll: float
    """Seconds, and no later than the next expiry: a lease ends only when somebody looks."""


def entry(topic: Topic) -> str:
    """A topic's name in the log. The SQL and the Lua that end a lease spell tickets likewise."""
    if isinstance(topic, Ticket):
        return f"queue:{topic.election}#{topic.token}"
    return f"queue:{topic.election}" if isinstance(topic, Queue) else f"record:{topic}"


def written(changes: Sequence[Change], version: Hashable) -> list[Record | None]:
    """What `commit` returns, in a store that gives all of a commit's records one version."""
    return [
        None if isinstance(c, Leave) or c.value is None else Record(c.key, c.value, version)
        for c in changes
    ]


class Follower:
    """All the watches of one back end. However many there are, they cost one poll."""

    def __init__(
        self,
        poll: Callable[[int | None], Awaitable[Changes]],
        listen: Callable[[Callable[[], None]], Awaitable[None]],
    ) -> None:
        self._poll = poll
        self._listen = listen
        self._wakes = Wakes[str]()
        self._position: tuple[str, int] | None = None
        self._doubted = False
        self._hurry = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def watch(self, topic: Topic, wake: Callable[[], None]) -> Callable[[], None]:
        if not self._tasks:
            self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._hear())]
        if not self._wakes.watched:
            self.hurry()
        return self._wakes.add(entry(topic), wake, in_place=self._position is not None)

    def hurry(self) -> None:
        self._hurry.set()

    async def close(self) -> None:
        self._wakes.watched.clear()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow(self) -> None:
        while True:
            self._hurry.clear()
            pause = await self._catch_up() if self._wakes.watched else None
            await asyncio.sleep(_LEAST_PAUSE)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._hurry.wait()

    async def _catch_up(self) -> float:
        if self._doubted:
            self._position, self._doubted = None, False
        epoch, seen = self._position or (None, None)
        try:
            async with asyncio.timeout(_SILENCE):
                changes = await self._poll(seen)
        except (CoordinatorError, TimeoutError):
            # The store may come back rewound, so our place in its log means nothing any more.
            self._position = None
            return _RETRY
        self._position = changes.epoch, changes.revision
        if seen is not None and epoch == changes.epoch and 0 <= changes.revision - seen < KEPT:
            # A ticket's removal is a change to its queue as well.
            self._wakes.wake({n for it in changes.entries for n in (it, it.partition("#")[0])})
        else:
            self._wakes.wake(self._wakes.watched)
        return changes.next_poll

    async def _hear(self) -> None:
        """`listen` returns if the store cannot notify us, and raises if the connection broke."""
        heard = False

        def notify() -> None:
            nonlocal heard
            heard = True
            self.hurry()

        while True:
            with suppress(CoordinatorError):
                return await self._listen(notify)
            # After a failover that no poll noticed, revisions that we saw may mean other changes.
            self._doubted |= heard
            heard = False
            self.hurry()
            await asyncio.sleep(1)
