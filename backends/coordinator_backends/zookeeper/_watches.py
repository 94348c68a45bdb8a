"""Lasting watches, made of ZooKeeper's, which fire once and die with their connection."""

import asyncio
from collections.abc import Callable
from itertools import islice
from typing import Any

from kazoo.protocol.serialization import Exists, GetChildren, GetData
from kazoo.protocol.states import EventType

from coordinator import ConfigError, CoordinatorError
from coordinator.backend import Queue, Ticket, Topic, backoff
from coordinator_backends._wakes import Wakes
from coordinator_backends.zookeeper._connection import Connection, Request
from coordinator_backends.zookeeper._ensemble import Ensemble

_AT_ONCE = 500


class Watches:
    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble = ensemble
        self._topics: dict[str, Topic] = {}
        self._wakes = Wakes(self._forget)
        self._unset: dict[str, None] = {}
        """The paths, in order, on which the server holds no watch of ours."""
        self._setting: asyncio.Task[None] | None = None
        self._on_event = self._fired  # one object, not one for each watch
        ensemble.on_change = lambda: self._set_again(*self._topics)

    def add(self, path: str, topic: Topic, wake: Callable[[], None]) -> Callable[[], None]:
        self._topics[path] = topic
        self._set_again(path)
        return self._wakes.add(path, wake, in_place=False)

    def close(self) -> None:
        self._wakes.watched.clear()
        self._topics.clear()
        self._unset.clear()
        if self._setting:
            self._setting.cancel()

    def _set_again(self, *paths: str) -> None:
        self._unset.update(dict.fromkeys(paths))
        if self._unset and (not self._setting or self._setting.done()):
            self._setting = asyncio.create_task(self._set_all())

    def _forget(self, path: str) -> None:
        del self._topics[path]
        self._unset.pop(path, None)

    def _fired(self, event: Any) -> None:
        if isinstance(self._topics.get(event.path), Ticket) and event.type == EventType.DELETED:
            self._wakes.wake([event.path])  # at once, since nothing more can happen to it
        elif event.path in self._topics:
            self._set_again(event.path)

    async def _set_all(self) -> None:
        pauses = backoff(0.5, 0.04)
        while self._unset:
            paths: list[str] = []
            try:
                conn = await self._ensemble.connection()
                paths = list(islice(self._unset, _AT_ONCE))
                for path in paths:
                    del self._unset[path]
                await self._set(conn, paths)
                pauses = backoff(0.5, 0.04)
            except CoordinatorError as error:
                self._unset.update((path, None) for path in paths if path in self._topics)
                await asyncio.sleep(1.0 if isinstance(error, ConfigError) else next(pauses))
                if not isinstance(error, ConfigError):
                    continue
                paths = list(self._unset)  # Their readers will meet the error, and report it.
            self._wakes.wake(paths)

    async def _set(self, conn: Connection, paths: list[str]) -> None:
        requests = [request for path in paths for request in self._requests(path)]
        answers = zip(requests, await conn.ask(requests), strict=True)
        # A missing ticket gets no watch. It is gone for good, unless this member is behind.
        if missing := [r for r, answer in answers if r.type == GetData.type and answer is None]:
            await conn.ask(missing, fresh=True)

    def _requests(self, path: str) -> list[Request]:
        topic = self._topics[path]
        if isinstance(topic, Ticket):
            return [GetData(path, self._on_event)]
        if isinstance(topic, Queue):
            return [Exists(path, self._on_event), GetChildren(path, self._on_event)]
        return [Exists(path, self._on_event)]
