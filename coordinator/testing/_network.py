"""The memory store, at the far end of a network that can fail."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from coordinator.backend import Address, LeaseLost
from coordinator.testing._process import Process
from coordinator_backends.memory import MemoryBackend, MemoryStore

T = TypeVar("T")

ADDRESS = Address.parse("memory://")


class Direction:
    """One direction. While it is cut nothing arrives and, as with TCP, mending delivers it late."""

    def __init__(self, process: Process) -> None:
        self.latency: Callable[[], float] = float
        self.cuts = 0
        self._world = process.world
        self._held: list[Callable[[], object]] = []

    def send(self, arrive: Callable[[], object]) -> None:
        if self.cuts:
            self._held.append(arrive)
        else:
            self._world.after(self.latency(), arrive)

    def mend(self) -> None:
        self.cuts -= 1
        held, self._held = self._held, []
        for arrive in held:
            self.send(arrive)


class VirtualBackend(MemoryBackend):
    def __init__(self, process: Process, store: MemoryStore) -> None:
        super().__init__(ADDRESS, store)
        self.process = process
        self.requests, self.replies = Direction(process), Direction(process)

    async def _ask(self, method: Callable[..., T], *args: Any) -> T:
        reply: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if not self.process.dead:
            self._send(reply, method, args)
        return await reply

    def _send(self, reply: asyncio.Future[Any], method: Any, args: tuple[Any, ...]) -> None:
        self.requests.send(partial(self._serve, reply, method, args))

    def _serve(self, reply: asyncio.Future[Any], method: Any, args: tuple[Any, ...]) -> None:
        try:
            answer = partial(reply.set_result, self._store.step(method, *args))
        except LeaseLost as error:
            answer = partial(reply.set_exception, error)
        self._notify(reply.get_loop(), lambda: None if reply.done() else answer())

    def _notify(self, loop: asyncio.AbstractEventLoop, deliver: Callable[[], None]) -> None:
        if not self.process.dead:
            self.replies.send(partial(loop.call_soon, deliver))
