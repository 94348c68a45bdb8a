"""A coordinator's one lease: take it, renew it, and replace it when it lapses."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from logging import DEBUG, ERROR, INFO, WARNING

from coordinator._backoff import backoff
from coordinator._election.term import HeldLease
from coordinator._errors import ConfigError, CoordinatorError
from coordinator._model import describe
from coordinator._runtime.background import COMPLAIN_EVERY, Background
from coordinator._runtime.events import Events
from coordinator._runtime.runtime import Runtime
from coordinator._store.store import Store
from coordinator.backend import Lease, LeaseLost

MARGIN = 0.1
"""The share of the TTL by which belief ends early, to allow for clocks of different rates."""


def deadline(lease: Lease, sent: float) -> float:
    """The store's count began no earlier than when we *sent* the request that it confirmed."""
    return sent + lease.ttl * (1 - MARGIN)


class LeaseKeeper:
    def __init__(
        self, store: Store, runtime: Runtime, events: Events, background: Background
    ) -> None:
        self.hold: HeldLease | None = None
        self.listeners: list[Callable[[HeldLease | None], None]] = []
        """Told after each grant and renewal, and with None when a lease is given up."""
        self.before_first: list[Callable[[], Awaitable[None]]] = []
        self.trouble: Exception | None = None
        """Why the last grant or renewal failed."""
        self.on_refusal: Callable[[ConfigError], None] = lambda error: None
        self._store, self._events, self._background = store, events, background
        self._now = runtime.now
        self._complained = 0.0
        self._unrevoked: Lease | None = None
        self._keeping: asyncio.Task[None] | None = None
        self._renewing: asyncio.Task[None] | None = None

    @property
    def ended(self) -> bool:
        """It was started, and will take or renew no more leases."""
        return self._keeping is not None and self._keeping.done()

    def start(self) -> None:
        self._keeping = self._keeping or self._background.spawn(self._keep())

    def lose(self, hold: HeldLease) -> None:
        """Give up a lease that the store no longer knows."""
        hold.lapsed = True
        if hold is self.hold and self._renewing:
            self._renewing.cancel()

    async def stop(self) -> bool:
        """Revoke the lease, and with it any ticket that is left. False if the store is away."""
        if self._keeping:
            self._keeping.cancel()
        if self.hold:
            self.lose(self.hold)
            self._drop(self.hold)
        return await self._revoke()

    async def _keep(self) -> None:
        for hook in self.before_first:
            await hook()
        while True:
            hold = await self._grant()
            self._tell(hold)
            self._renewing = self._background.spawn(self._renew(hold))
            await asyncio.wait([self._renewing])
            self._drop(hold)
            cause = describe(self.trouble) if self.trouble else "no renewal was confirmed in time"
            self._events.emit(WARNING, "lease lapsed", lease=hold.lease.id, cause=cause)

    async def _grant(self) -> HeldLease:
        store = self._store
        pauses = backoff(store.longest_pause)
        while True:
            await self._revoke()
            sent = self._now()
            try:
                lease = await store.attempt(store.backend.grant(store.ttl), 2 * store.patience)
                break
            except Exception as error:
                self._complain(error)
                refused = isinstance(error, ConfigError)
                await asyncio.sleep(store.patience if refused else next(pauses))
        self._recover()
        if self._unrevoked:
            # A restarted store gives old leases a new TTL, and ours would block the queue.
            self._background.spawn(self._revoke())
        self._events.emit(DEBUG, "lease granted", lease=lease.id, ttl=lease.ttl)
        if abs(lease.ttl - store.ttl) > 0.01:
            self._events.emit(WARNING, "store granted another ttl", asked=store.ttl, ttl=lease.ttl)
        self.hold = HeldLease(lease, deadline(lease, sent), self._now)
        return self.hold

    async def _renew(self, hold: HeldLease) -> None:
        """Returns when the lease has lapsed."""
        store, lease = self._store, hold.lease
        due = hold.deadline - deadline(lease, 0) + lease.ttl / 3
        pauses = backoff(lease.ttl / 20)
        while hold.alive():
            await self._sleep(min(due - self._now(), hold.left()), lease.ttl * MARGIN)
            sent = self._now()
            if not hold.alive():
                return
            try:
                await store.attempt(store.backend.renew(lease), hold.left())
            except LeaseLost as error:
                self.trouble = error
                return
            except Exception as error:
                self._complain(error)
                due = self._now() + next(pauses)
                continue
            if not hold.alive():
                return
            hold.deadline = deadline(lease, sent)
            due, pauses = sent + lease.ttl / 3, backoff(lease.ttl / 20)
            self._recover()
            self._events.emit(DEBUG, "lease renewed", seconds=self._now() - sent)
            self._tell(hold)

    async def _sleep(self, seconds: float, tolerance: float) -> None:
        expected = self._now() + max(seconds, 0)
        await asyncio.sleep(seconds)
        if (lag := self._now() - expected) > tolerance:
            cause = "the process was paused, starved of CPU, or busy in code that holds the GIL"
            self._events.emit(WARNING, "loop lagged", seconds=round(lag, 3), cause=cause)

    def _drop(self, hold: HeldLease) -> None:
        hold.lapsed = True
        self.hold, self._unrevoked = None, hold.lease
        self._tell(None)

    async def _revoke(self) -> bool:
        if lease := self._unrevoked:
            with suppress(CoordinatorError):
                await self._store.attempt(self._store.backend.revoke(lease))
                if self._unrevoked is lease:
                    self._unrevoked = None
        return self._unrevoked is None

    def _tell(self, hold: HeldLease | None) -> None:
        for listener in list(self.listeners):
            listener(hold)

    def _complain(self, error: Exception) -> None:
        if type(error) is not type(self.trouble) or self._now() > self._complained + COMPLAIN_EVERY:
            self._complained = self._now()
            level = ERROR if isinstance(error, ConfigError) else WARNING
            bug = None if isinstance(error, CoordinatorError) else error
            self._events.emit(level, "store unavailable", error=describe(error), exc_info=bug)
        self.trouble = error
        if isinstance(error, ConfigError):
            self.on_refusal(error)

    def _recover(self) -> None:
        if self.trouble:
            self.trouble = None
            self._events.emit(INFO, "store available")
