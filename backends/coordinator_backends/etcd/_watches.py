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
from dataclasses import dataclass, field
from typing import Any

from coordinator._errors import ConfigError, Unavailable
from coordinator_backends.etcd._cluster import Cluster
from coordinator_backends.etcd._messages import NO_PUTS, WATCH, under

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
class _Watcher:
    """One watcher in etcd, and who is waiting on it for which key or prefix."""

    id: int
    span: Span
    area: Span
    in_place: bool = False
    wakes: dict[bytes, list[Callable[[], None]]] = field(default_factory=dict)


class Watches:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._ids = itertools.count(1)
        self._by_span: dict[Span, _Watcher] = {}
        self._by_id: dict[int, _Watcher] = {}
        self._in_area: Counter[Span] = Counter()
        self._requests: asyncio.Queue[bytes] | None = None
        self._task: asyncio.Task[None] | None = None

    def add(self, span: Span, area: Span, wake: Callable[[], None]) -> Callable[[], None]:
        crowded = span not in self._by_span and self._in_area[area] >= NARROW_LIMIT
        watcher = self._watcher(area if crowded else span, area)
        live = True

        def wake_if_live() -> None:
            if live:
                wake()

        def stop() -> None:
            nonlocal live
            if live:
                live = False
                self._remove(watcher, span.key, wake_if_live)

        watcher.wakes.setdefault(span.key, []).append(wake_if_live)
        if watcher.in_place:
            asyncio.get_running_loop().call_soon(wake_if_live)
        self._task = self._task or self._cluster.spawn(self._run())
        return stop

    def _watcher(self, span: Span, area: Span) -> _Watcher:
        if span not in self._by_span:
            watcher = _Watcher(next(self._ids), span, area)
            self._by_span[span] = self._by_id[watcher.id] = watcher
            self._in_area[area] += 1
            self._create(watcher)
        return self._by_span[span]

    def _remove(self, watcher: _Watcher, key: bytes, wake: Callable[[], None]) -> None:
        watcher.wakes[key].remove(wake)
        if not watcher.wakes[key]:
            del watcher.wakes[key]
        if not watcher.wakes:
            del self._by_span[watcher.span], self._by_id[watcher.id]
            self._in_area[watcher.area] -= 1
            if not self._in_area[watcher.area]:
                del self._in_area[watcher.area]
            self._send(cancel={"watch_id": watcher.id})

    def _create(self, watcher: _Watcher) -> None:
        key = watcher.span.key
        keys = under(key) if key.endswith(b"/") else {"key": key}
        filters = [NO_PUTS] if watcher.span.removals_only else []
        self._send(create={**keys, "filters": filters, "watch_id": watcher.id})

    def _send(self, **fields: Any) -> None:
        if self._requests:
            self._requests.put_nowait(WATCH.encode(fields))

    async def _run(self) -> None:
        loop, delay = asyncio.get_running_loop(), 0.0
        while self._by_id and not self._cluster.closed:
            began = loop.time()
            try:
                await self._follow()
            except ConfigError:
                # Owners learn what is wrong by reading, and keep up that way until it is mended.
                for watcher in self._by_id.values():
                    self._wake(watcher)
            except Unavailable:
                pass
            patience = self._cluster.patience
            delay = 0 if loop.time() - began > patience else min(2 * delay + 0.02, patience, 1)
            await asyncio.sleep(delay)
        self._task = None

    async def _follow(self) -> None:
        """Return when the stream has to be started again."""
        connection = await self._cluster.connection()
        spoiled = asyncio.Event()

        async def listen() -> None:
            with suppress(Unavailable):
                await self._cluster.probe(connection)
                self._requests = requests = asyncio.Queue[bytes]()
                for watcher in self._by_id.values():
                    self._create(watcher)
                await connection.stream(WATCH, requests, receive)
            self._cluster.doubt(connection)

        def receive(data: bytes) -> None:
            if not self._receive(WATCH.decode(data)):
                spoiled.set()

        ends = [
            self._cluster.spawn(w) for w in (listen(), spoiled.wait(), connection.retired.wait())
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
        if watcher and reply.created:
            watcher.in_place = True
            self._wake(watcher)
        elif watcher and watcher.span != watcher.area:
            self._wake(watcher)
        elif watcher:
            keys = {event.kv.key for event in reply.events}
            depth = len(watcher.area.key)
            self._wake(watcher, keys | {key[: key.find(b"/", depth) + 1] for key in keys})
        return True

    def _wake(self, watcher: _Watcher, keys: set[bytes] | None = None) -> None:
        # Through the loop, as a wake may start or stop watches.
        call_soon = asyncio.get_running_loop().call_soon
        for key in watcher.wakes if keys is None else keys:
            for wake in watcher.wakes.get(key, ()):
                call_soon(wake)
