"""Every watch, on one stream.

A watch starts from the present, and wakes its owner once it is in place. So no revision needs to
be remembered, and a broken stream, a compaction and a restored snapshot have one cure: start
again, which wakes everybody.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from coordinator import ConfigError, Unavailable
from coordinator.backend import backoff
from coordinator_backends._wakes import Wakes
from coordinator_backends.etcd._members import Members
from coordinator_backends.etcd._messages import NO_PUTS, WATCH, under
from coordinator_backends.etcd._transport import Requests

NARROW_LIMIT = 128
"""How many spans of one area get a watcher each in etcd. The rest share one on the whole area.

A few narrow watchers spare a candidate the news of everybody else. Thousands would cost a request
each, and again at every reconnect.
"""


@dataclass(frozen=True, slots=True)
class Span:
    key: bytes
    """With a final '/', every key under it."""
    removals_only: bool = False


@dataclass(slots=True, eq=False)
class _EtcdWatcher:
    """One watcher in etcd, and who is waiting on it for which key or prefix."""

    span: Span
    area: Span
    wakes: Wakes[bytes]
    id: int = -1
    """Its number on the current stream."""
    in_place: bool = False


class Watches:
    def __init__(self, cluster: Members) -> None:
        self._cluster = cluster
        self._ids = itertools.count()
        self._by_span: dict[Span, _EtcdWatcher] = {}
        self._by_id: dict[int, _EtcdWatcher] = {}
        self._in_area: Counter[Span] = Counter()
        self._requests: Requests | None = None
        self._task: asyncio.Task[None] | None = None

    def add(self, span: Span, area: Span, wake: Callable[[], None]) -> Callable[[], None]:
        crowded = span not in self._by_span and self._in_area[area] >= NARROW_LIMIT
        watcher = self._watcher(area if crowded else span, area)
        self._task = self._task or self._cluster.spawn(self._run())
        return watcher.wakes.add(span.key, wake, in_place=watcher.in_place)

    def _watcher(self, span: Span, area: Span) -> _EtcdWatcher:
        if span not in self._by_span:
            self._by_span[span] = _EtcdWatcher(span, area, Wakes(lambda _: self._release(span)))
            self._in_area[area] += 1
            self._create(self._by_span[span])
        return self._by_span[span]

    def _release(self, span: Span) -> None:
        if not (watcher := self._by_span[span]).wakes.watched:
            del self._by_span[span], self._by_id[watcher.id]
            self._in_area -= Counter([watcher.area])
            self._send(cancel={"watch_id": watcher.id})

    def _create(self, watcher: _EtcdWatcher) -> None:
        # etcd's gRPC proxy ignores the id that we ask for, and numbers the watchers of each stream
        # from 0, in the order of the requests. So those are the ids that we ask for.
        watcher.id = next(self._ids)
        self._by_id[watcher.id] = watcher
        key = watcher.span.key
        keys = under(key) if key.endswith(b"/") else {"key": key}
        filters = [NO_PUTS] if watcher.span.removals_only else []
        self._send(create={**keys, "filters": filters, "watch_id": watcher.id})

    def _send(self, **fields: Any) -> None:
        if self._requests:
            self._requests.put_nowait(WATCH.encode(fields))

    async def _run(self) -> None:
        loop, pauses = asyncio.get_running_loop(), backoff(1.0)
        while self._by_id and not self._cluster.closed:
            began = loop.time()
            try:
                await self._follow()
            except ConfigError:
                # Owners learn what is wrong by reading, and keep up that way until it is mended.
                for watcher in self._by_id.values():
                    watcher.wakes.wake(watcher.wakes.watched)
            except Unavailable:
                pass
            if loop.time() - began > self._cluster.patience:
                pauses = backoff(1.0)
            else:
                await asyncio.sleep(min(next(pauses), self._cluster.patience))
        self._task = None

    async def _follow(self) -> None:
        """Return when the stream has to be started again."""
        connection = await self._cluster.connection()
        dropped = asyncio.Event()

        async def listen() -> None:
            with suppress(Unavailable):
                await self._cluster.probe(connection)
                self._requests = requests = Requests()
                self._ids, self._by_id = itertools.count(), {}
                for watcher in self._by_span.values():
                    self._create(watcher)
                await connection.stream(WATCH, requests, receive)
            self._cluster.doubt(connection)

        def receive(data: bytes) -> None:
            if not self._receive(WATCH.decode(data)):
                dropped.set()

        ends = [
            self._cluster.spawn(w) for w in (listen(), dropped.wait(), connection.retired.wait())
        ]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if ends[0].done():
                ends[0].result()
        finally:
            for task in ends:
                task.cancel()
            self._requests = None
            for watcher in self._by_id.values():
                watcher.in_place = False

    def _receive(self, reply: Any) -> bool:
        """False if etcd has refused a watcher (an expired token) or dropped one (a compaction)."""
        watcher = self._by_id.get(reply.watch_id)
        if reply.canceled:
            return not (reply.created or watcher)
        if watcher and (reply.created or watcher.span != watcher.area):
            watcher.in_place |= reply.created
            watcher.wakes.wake(watcher.wakes.watched)
        elif watcher:
            keys = {event.kv.key for event in reply.events}
            depth = len(watcher.area.key)
            watcher.wakes.wake(keys | {key[: key.find(b"/", depth) + 1] for key in keys})
        return True
