"""`memory://` and `memory://NAMESPACE`: a store inside this process, for tests."""

import asyncio
import contextlib
import math
import os
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

from coordinator.backend import (
    Address,
    Backend,
    Change,
    Finding,
    Guard,
    Join,
    Lease,
    LeaseLost,
    Leave,
    Place,
    Queue,
    Record,
    Ticket,
    Topic,
    Write,
    check_name,
)

__all__ = ["MemoryBackend"]

T = TypeVar("T")
Wake: TypeAlias = Callable[[], None]

GRANTS: Literal[0] = 0
"""As a topic: a new lease, which may expire before any other."""


@dataclass(slots=True)
class _Held:
    ttl: float
    expires: float
    tickets: dict[str, Ticket] = field(default_factory=dict)


class MemoryStore:
    """One namespace. Each call through `step` is atomic, and safe on any thread.

    It has no thread of its own: leases expire as each step begins, and whoever waits for an
    expiry calls `sweep`.
    """

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        # Reentrant, because a finalizer may stop a watch in the middle of a step.
        self._lock = threading.RLock()
        self.revision = 0
        self._soonest = math.inf
        self._leases: dict[str, _Held] = {}
        self._queues: dict[str, list[Ticket]] = {}
        self._folders: dict[str, dict[str, Record]] = {}
        self._watches: dict[Topic | int, list[Wake]] = {}

    def step(self, method: Callable[..., T], *args: Any) -> T:
        """Call one of the methods below, which are not to be called in any other way."""
        with self._lock:
            if (now := self._now()) >= self._soonest:
                for lease in [key for key, held in self._leases.items() if held.expires <= now]:
                    self.revoke(lease)
                self._soonest = min((h.expires for h in self._leases.values()), default=math.inf)
            return method(self, *args)

    def sweep(self) -> float:
        """Seconds until a lease may next expire."""
        return self._soonest - self._now()

    def grant(self, ttl: float) -> Lease:
        lease = Lease(f"{self._next():x}", ttl)
        held = self._leases[lease.id] = _Held(ttl, self._now() + ttl)
        self._soonest = min(self._soonest, held.expires)
        self._changed(GRANTS)
        return lease

    def renew(self, lease: str) -> None:
        held = self._held(lease)
        held.expires = self._now() + held.ttl

    def revoke(self, lease: str) -> None:
        if held := self._leases.get(lease):
            for ticket in list(held.tickets.values()):
                self._remove(ticket)
            del self._leases[lease]

    def join(self, lease: str, joins: Sequence[Join]) -> list[Ticket]:
        tickets = self._held(lease).tickets
        for join in joins:
            if (name := join.election) not in tickets:
                tickets[name] = Ticket(name, lease, self._next(), lease, join.value)
                self._queues.setdefault(name, []).append(tickets[name])
                self._changed(Queue(name))
        return [tickets[join.election] for join in joins]

    def places(self, tickets: Sequence[Ticket]) -> list[Place | None]:
        return [self._place(ticket) for ticket in tickets]

    def queue(self, election: str) -> list[Ticket]:
        return list(self._queues.get(election, ()))

    def elections(self) -> list[str]:
        return sorted(self._queues)

    def get(self, keys: Sequence[str]) -> list[Record | None]:
        return [self._record(key) for key in keys]

    def read(self, folder: str) -> list[Record]:
        return [record for _, record in sorted(self._folders.get(folder, {}).items())]

    def commit(
        self, changes: Sequence[Change], guards: Sequence[Guard]
    ) -> list[Record | None] | None:
        if not all(map(self._holds, guards)) or not all(map(self._applies, changes)):
            return None
        return [self._apply(change) for change in changes]

    def erase(self) -> None:
        for lease in list(self._leases):
            self.revoke(lease)
        keys = [key for records in self._folders.values() for key in records]
        self._folders.clear()
        for key in keys:
            self._changed(key)

    def watch(self, topic: Topic | int, wake: Wake) -> None:
        """`wake` is called in the middle of a step, so it only passes the news on."""
        self._watches.setdefault(topic, []).append(wake)

    def unwatch(self, topic: Topic | int, wake: Wake) -> None:
        self._watches[topic].remove(wake)
        if not self._watches[topic]:
            del self._watches[topic]

    def _next(self) -> int:
        self.revision += 1
        return self.revision

    def _held(self, lease: str) -> _Held:
        if lease not in self._leases:
            raise LeaseLost(f"lease {lease} has ended")
        return self._leases[lease]

    def _index(self, ticket: Ticket) -> int | None:
        queue = self._queues.get(ticket.election, [])
        at = bisect_left(queue, ticket.token, key=lambda other: other.token)
        found = at < len(queue) and (queue[at].key, queue[at].token) == (ticket.key, ticket.token)
        return at if found else None

    def _place(self, ticket: Ticket) -> Place | None:
        if (at := self._index(ticket)) is None:
            return None
        return Place(self._queues[ticket.election][at - 1] if at else None)

    def _record(self, key: str) -> Record | None:
        return self._folders.get(key.rpartition("/")[0], {}).get(key)

    def _holds(self, guard: Guard) -> bool:
        if isinstance(guard, Ticket):
            return self._index(guard) is not None
        record = self._record(guard.key)
        return record is not None and record.version == guard.version

    def _applies(self, change: Change) -> bool:
        if isinstance(change, Leave):
            return self._holds(change.ticket)
        return self._holds(change.replaces) if change.replaces else not self._record(change.key)

    def _apply(self, change: Change) -> Record | None:
        if isinstance(change, Write):
            return self._write(change.key, change.value)
        self._remove(change.ticket)
        return None

    def _write(self, key: str, value: bytes | None) -> Record | None:
        folder = key.rpartition("/")[0]
        records = self._folders.setdefault(folder, {})
        if value is None:
            records.pop(key, None)
        else:
            records[key] = Record(key, value, self._next())
        if not records:
            del self._folders[folder]
        self._changed(key)
        return records.get(key)

    def _remove(self, ticket: Ticket) -> None:
        queue, at = self._queues[ticket.election], self._index(ticket)
        assert at is not None
        stored = queue.pop(at)
        del self._leases[stored.lease].tickets[stored.election]
        if not queue:
            del self._queues[stored.election]
        self._changed(stored)
        self._changed(Queue(stored.election))

    def _changed(self, topic: Topic | int) -> None:
        for wake in tuple(self._watches.get(topic, ())):
            wake()


_stores: dict[str, MemoryStore] = {}
# A child's copy would hold its parent's tickets, and perhaps a lock that nobody will release.
os.register_at_fork(after_in_child=_stores.clear)


class MemoryBackend(Backend):
    """A connection to a `MemoryStore`: the process's own for the namespace, unless given one."""

    def __init__(self, address: Address, store: MemoryStore | None = None) -> None:
        address.allow("namespace")
        names = [host for host, _ in address.hosts]
        names += filter(None, (address.path.strip("/"), address.options.get("namespace")))
        if len(names) > 1 or address.user or any(port for _, port in address.hosts):
            raise address.error("write memory:// or memory://NAMESPACE")
        self.namespace = (
            check_name(names[0], "namespace") if names else address.namespace(in_path=False)
        )
        self._store = store or _stores.setdefault(self.namespace, MemoryStore())
        self._stops: dict[Wake, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._sweeping = False

    async def _ask(self, method: Callable[..., T], *args: Any) -> T:
        # Like any store, it answers on a later turn of the loop: a retry cannot starve the rest.
        await asyncio.sleep(0)
        return self._store.step(method, *args)

    async def grant(self, ttl: float) -> Lease:
        return await self._ask(MemoryStore.grant, ttl)

    async def renew(self, lease: Lease) -> None:
        await self._ask(MemoryStore.renew, lease.id)

    async def revoke(self, lease: Lease) -> None:
        await self._ask(MemoryStore.revoke, lease.id)

    async def join(self, lease: Lease, joins: Sequence[Join]) -> list[Ticket]:
        return await self._ask(MemoryStore.join, lease.id, joins)

    async def places(self, tickets: Sequence[Ticket]) -> list[Place | None]:
        return await self._ask(MemoryStore.places, tickets)

    async def queue(self, election: str) -> list[Ticket]:
        return await self._ask(MemoryStore.queue, election)

    async def elections(self) -> list[str]:
        return await self._ask(MemoryStore.elections)

    async def get(self, keys: Sequence[str]) -> list[Record | None]:
        return await self._ask(MemoryStore.get, keys)

    async def read(self, folder: str) -> list[Record]:
        return await self._ask(MemoryStore.read, folder)

    async def commit(
        self, changes: Sequence[Change], guards: Sequence[Guard]
    ) -> list[Record | None] | None:
        return await self._ask(MemoryStore.commit, changes, guards)

    async def erase(self) -> None:
        await self._ask(MemoryStore.erase)

    def watch(self, topic: Topic, wake: Wake) -> Wake:
        if not self._sweeping:
            self._sweeping = True
            self._watch(GRANTS, self._sweep)
        return self._watch(topic, wake)

    def _watch(self, topic: Topic | int, wake: Wake) -> Wake:
        loop = asyncio.get_running_loop()

        def deliver() -> None:
            if stop in self._stops:
                wake()

        def changed() -> None:
            self._notify(loop, deliver)

        def stop() -> None:
            if stop in self._stops:
                del self._stops[stop]
                self._store.step(MemoryStore.unwatch, topic, changed)

        self._stops[stop] = None
        self._store.step(MemoryStore.watch, topic, changed)
        changed()
        return stop

    def _notify(self, loop: asyncio.AbstractEventLoop, deliver: Wake) -> None:
        # A loop that was closed with its watches on must not fail somebody else's write.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(deliver)

    def _sweep(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (wait := self._store.step(MemoryStore.sweep)) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(wait, self._sweep)

    async def close(self) -> None:
        for stop in list(self._stops):
            stop()
        if self._timer:
            self._timer.cancel()

    async def inspect(self) -> list[Finding]:
        detail = "memory:// lives inside one process, so each process elects its own leader"
        return [Finding("store", "warning", detail, "use it for tests only")]
