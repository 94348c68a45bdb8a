"""Lasting watches, made of ZooKeeper's, which fire once and die with their connection."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from kazoo.protocol.serialization import Exists, GetChildren, GetData
from kazoo.protocol.states import EventType

from coordinator._errors import ConfigError, CoordinatorError
from coordinator.backend import Queue, Ticket, Topic
from coordinator_backends.zookeeper._ensemble import Ensemble
from coordinator_backends.zookeeper._link import Link, Request

_AT_ONCE = 500


@dataclass(slots=True, eq=False)
class _Watch:
    topic: Topic
    wakes: dict[object, Callable[[], None]] = field(default_factory=dict)


class Watches:
    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble = ensemble
        self._watches: dict[str, _Watch] = {}
        self._unset: dict[str, None] = {}
        """The paths, in order, on which the server holds no watch of ours."""
        self._setting: asyncio.Task[None] | None = None
        self._on_event = self._fired  # one object, not one for each watch
        ensemble.on_change = lambda: self._set_again(*self._watches)

    def add(self, path: str, topic: Topic, wake: Callable[[], None]) -> Callable[[], None]:
        handle = object()
        watch = self._watches.setdefault(path, _Watch(topic))
        watch.wakes[handle] = wake
        self._set_again(path)

        def stop() -> None:
            if watch.wakes.pop(handle, None) and not watch.wakes:
                self._watches.pop(path, None)
                self._unset.pop(path, None)

        return stop

    def close(self) -> None:
        self._watches.clear()
        self._unset.clear()
        if self._setting:
            self._setting.cancel()

    def _set_again(self, *paths: str) -> None:
        self._unset.update(dict.fromkeys(paths))
        if self._unset and (not self._setting or self._setting.done()):
            self._setting = asyncio.create_task(self._set_all())

    def _fired(self, event: Any) -> None:
        if not (watch := self._watches.get(event.path)):
            return
        if isinstance(watch.topic, Ticket) and event.type == EventType.DELETED:
            self._wake(event.path)  # at once, since nothing more can happen to it
        else:
            self._set_again(event.path)

    def _wake(self, path: str) -> None:
        if watch := self._watches.get(path):
            for handle in list(watch.wakes):
                if wake := watch.wakes.get(handle):
                    wake()

    async def _set_all(self) -> None:
        pause = 0.02
        while self._unset:
            paths: list[str] = []
            try:
                link = await self._ensemble.link()
                paths = list(islice(self._unset, _AT_ONCE))
                for path in paths:
                    del self._unset[path]
                await self._set(link, paths)
                pause = 0.02
            except CoordinatorError as error:
                self._unset.update((path, None) for path in paths if path in self._watches)
                pause = 1.0 if isinstance(error, ConfigError) else min(2 * pause, 0.5)
                await asyncio.sleep(pause)
                if not isinstance(error, ConfigError):
                    continue
                paths = list(self._unset)  # Their readers will meet the error, and report it.
            for path in paths:
                self._wake(path)

    async def _set(self, link: Link, paths: list[str]) -> None:
        requests = [request for path in paths for request in self._requests(path)]
        answers = zip(requests, await link.ask(requests), strict=True)
        # A missing ticket gets no watch. It is gone for good, unless this member is behind.
        if missing := [r for r, answer in answers if r.type == GetData.type and answer is None]:
            await link.ask(missing, fresh=True)

    def _requests(self, path: str) -> list[Request]:
        topic = self._watches[path].topic
        if isinstance(topic, Ticket):
            return [GetData(path, self._on_event)]
        if isinstance(topic, Queue):
            return [Exists(path, self._on_event), GetChildren(path, self._on_event)]
        return [Exists(path, self._on_event)]
