"""What the cases share: connections to a fresh namespace, and ways to wait."""

import asyncio
import contextlib
import secrets
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeAlias, TypeVar

import pytest

from coordinator._errors import Unavailable
from coordinator._store.entry_points import open_backend
from coordinator.backend import (
    Address,
    Backend,
    Join,
    Lease,
    LeaseLost,
    Record,
    Ticket,
    Topic,
    Write,
)

T = TypeVar("T")
StoreAt: TypeAlias = Callable[[str], str | Backend]

LONG = 30.0
"""A TTL that needs no renewal within a case."""
SHORT = 2.0
PATIENCE = 30.0
"""How long anything that must happen may take, on a loaded machine."""


def open_url(url: str) -> Backend:
    return open_backend(Address.parse(url))


class Harness:
    def __init__(self, store: StoreAt) -> None:
        self.store = store
        self.namespace = f"conformance-{secrets.token_hex(6)}"
        self.cleanup = contextlib.AsyncExitStack()
        self._namespaces: set[str] = set()

    def connect(self, namespace: str | None = None) -> Backend:
        namespace = namespace or self.namespace
        if namespace not in self._namespaces:
            self._namespaces.add(namespace)
            self.cleanup.push_async_callback(self._erase, namespace)
        backend = self._open(namespace)
        self.cleanup.push_async_callback(backend.close)
        return backend

    async def candidate(self, election: str = "e") -> tuple[Backend, Lease, Ticket]:
        """A new connection, with a lease and a ticket."""
        backend = self.connect()
        lease = await backend.grant(LONG)
        return backend, lease, await join(backend, lease, election)

    def _open(self, namespace: str) -> Backend:
        found = self.store(namespace)
        return open_url(found) if isinstance(found, str) else found

    async def _erase(self, namespace: str) -> None:
        backend = self._open(namespace)
        try:
            await backend.erase()
        finally:
            await backend.close()


def cases(group: type[T]) -> type[T]:
    """Make a plain pytest test of each coroutine, on a loop and a namespace of its own."""
    for name, body in list(vars(group).items()):
        if name.startswith("test_"):
            setattr(group, name, _test(body))
    return group


def _test(body: Callable[[Any, Harness], Awaitable[None]]) -> Callable[[Any, StoreAt], None]:
    async def run(self: Any, store: StoreAt) -> None:
        harness = Harness(store)
        async with asyncio.timeout(5 * PATIENCE), harness.cleanup, asyncio.timeout(4 * PATIENCE):
            await body(self, harness)

    def test(self: Any, store_at: StoreAt) -> None:
        asyncio.run(run(self, store_at))

    # Not functools.wraps: pytest would follow it to the coroutine's arguments.
    test.__name__, test.__doc__ = body.__name__, body.__doc__
    return test


async def join(backend: Backend, lease: Lease, election: str = "e", value: bytes = b"v") -> Ticket:
    (ticket,) = await backend.join(lease, [Join(election, value)])
    return ticket


async def put(backend: Backend, key: str, value: bytes, replaces: Record | None = None) -> Record:
    written = await backend.commit([Write(key, value, replaces)], [])
    assert written and written[0], f"the write of {key} was refused"
    return written[0]


async def delete(backend: Backend, record: Record) -> None:
    written = await backend.commit([Write(record.key, None, record)], [])
    assert written == [None], f"deleting {record.key} gave {written}"


async def until(condition: Callable[[], Awaitable[object]], what: str) -> None:
    """Ask until the answer is true, trying again after `Unavailable` as the engine does."""
    deadline = asyncio.get_running_loop().time() + PATIENCE
    while asyncio.get_running_loop().time() < deadline:
        with contextlib.suppress(Unavailable, TimeoutError):
            if await asyncio.wait_for(condition(), PATIENCE / 4):
                return
        await asyncio.sleep(0.02)
    raise AssertionError(f"waited {PATIENCE:g} s for {what}")


async def hears_lease_lost(backend: Backend, lease: Lease) -> None:
    async def lost() -> bool:
        with pytest.raises(LeaseLost):
            await backend.renew(lease)
        return True

    await until(lost, "the holder to hear that its lease is lost")


class Watcher:
    """Uses a watch as the engine does: it reads after each wake, and at no other time."""

    def __init__(self, backend: Backend, topic: Topic) -> None:
        self.wakes = 0
        self._woken = asyncio.Event()
        self._thread = threading.current_thread()
        self._off_loop = False
        self.stop = backend.watch(topic, self._wake)
        assert self.wakes == 0, "wake was called from within watch"

    def _wake(self) -> None:
        self._off_loop |= threading.current_thread() is not self._thread
        self.wakes += 1
        self._woken.set()

    async def woken(self) -> Self:
        try:
            await asyncio.wait_for(self._woken.wait(), PATIENCE)
        except TimeoutError:
            raise AssertionError(f"the watch missed a wake (it had {self.wakes})") from None
        self._woken.clear()
        assert not self._off_loop, "wake was called off the loop"
        return self

    async def sees(self, read: Callable[[], Awaitable[object]], expected: object) -> None:
        while True:
            await self.woken()
            try:
                if await read() == expected:
                    return
            except Unavailable:
                await asyncio.sleep(0.05)
                self._woken.set()
