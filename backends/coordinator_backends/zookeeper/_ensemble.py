"""The one session that a back end holds, carried from member to member.

While there is a lease, the session is the lease. Otherwise a guest session serves reads and writes.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator.backend import Endpoint, Lease, LeaseLost
from coordinator_backends.zookeeper._link import Link, Settings
from coordinator_backends.zookeeper._wire import Purpose, Session

T = TypeVar("T")

_GUEST_TIMEOUT = 8.0
_BREATH = 0.05


def lease_id(session_id: int) -> str:
    return f"{session_id % 2**64:016x}"


def _session_of(lease: Lease) -> Session:
    number = int.from_bytes(bytes.fromhex(lease.id), signed=True)
    return Session(number, bytes.fromhex(lease.secret), lease.ttl)


class Ensemble:
    def __init__(self, settings: Settings, endpoints: Sequence[Endpoint]) -> None:
        self.settings, self.endpoints = settings, endpoints
        self.on_change: Callable[[], None] = lambda: None
        """Called when the current link is lost or replaced, and its watches with it."""
        self._lease: Lease | None = None
        self._link: Link | None = None
        self._links: set[Link] = set()
        self._reopening: asyncio.Task[None] | None = None
        self._turn = random.randrange(len(endpoints))
        self._tick = self._latency = 0.0
        self._closed = False

    async def link(self, lease: Lease | None = None) -> Link:
        """The current link, which must carry `lease` if one is given."""
        while True:
            if lease and not self._holds(lease):
                raise LeaseLost(f"ZooKeeper session 0x{lease.id} is over")
            if self._link:
                return self._link
            if not self._reopening or self._reopening.done():
                self._reopening = asyncio.create_task(self._reopen())
                self._reopening.add_done_callback(lambda t: t.cancelled() or t.exception())
            (task,), _ = await asyncio.wait([self._reopening])
            if not task.cancelled():
                task.result()

    async def run(self, work: Callable[[Link], Awaitable[T]], lease: Lease | None = None) -> T:
        """Do what is safe to repeat: if the link breaks under it, once more on the next."""
        link = await self.link(lease)
        try:
            return await work(link)
        except Unavailable:
            if not link.failure:
                raise
        return await work(await self.link(lease))

    async def grant(self, ttl: float) -> Lease:
        link = await self._dial(ttl, "lease")
        session = link.session
        try:
            self._tick = 0.0 if link.standalone else await self.tick(link)
        except BaseException:
            link.end_session()
            raise
        lease = Lease(lease_id(session.id), session.timeout, secret=session.password.hex())
        self._switch(lease, link)
        return lease

    async def renew(self, lease: Lease) -> None:
        """Only the ensemble's leader expires sessions, and forwarded writes do not renew them.

        A follower reports the sessions that it has heard from when the leader pings it, every half
        tick. If it died first, the leader would count from the *previous* renewal. So let a ping go
        by: the write that confirms then travels behind the report.
        """
        called = time.monotonic()

        async def renew_on(link: Link) -> None:
            if link.born >= called:
                return  # The leader itself renews a session that is resumed.
            if not link.standalone:
                await link.touch()
                await asyncio.wait([link.ended], timeout=0.6 * self._tick)
            await self._confirm(link)

        await self.run(renew_on, lease)

    async def revoke(self, lease: Lease) -> None:
        if self._holds(lease):
            link = self._link
            self._switch(None, None)
            if link and await link.end_session():
                return
        with suppress(LeaseLost):
            await self._dial(_session_of(lease), "end")  # until a member says that it is over

    async def tick(self, link: Link) -> float:
        """The server's tick. Nothing reports it, but the shortest timeout granted is two ticks."""
        probe = self._connect(link.endpoint, 0.001, "lease")
        probe.patience = link.patience
        try:
            async with asyncio.timeout(link.patience):
                await probe.opened()
        except (CoordinatorError, TimeoutError):
            return link.session.timeout / 2  # It can be no longer.
        else:
            await probe.end_session()
            return probe.session.timeout / 2
        finally:
            probe.fail("the probe is over")

    async def close(self) -> None:
        self._closed = True
        guest = None if self._lease else self._link
        self._switch(None, None)
        try:
            if guest:
                await asyncio.wait([guest.ended], timeout=0.25)
        finally:
            for link in list(self._links):
                link.fail("the connection was closed")
        if self._links:
            await asyncio.wait([link.ended for link in self._links], timeout=1)

    def _holds(self, lease: Lease) -> bool:
        return self._lease is not None and self._lease.id == lease.id

    def _switch(self, lease: Lease | None, link: Link | None) -> None:
        if self._reopening and self._reopening is not asyncio.current_task():
            self._reopening.cancel()
            self._reopening = None
        if old := self._link:
            old.on_failure = lambda: None
            if not self._lease:
                old.end_session()
            elif link:
                old.fail("its lease was given up")
        self._lease, self._link = lease, None
        if link and not link.failure:
            self._link, link.on_failure = link, self._lost
        self.on_change()

    def _lost(self) -> None:
        assert self._link
        self._turn = self.endpoints.index(self._link.endpoint) + 1
        self._link = None
        self.on_change()

    async def _reopen(self) -> None:
        if not (lease := self._lease):
            return self._switch(None, await self._dial(_GUEST_TIMEOUT, "guest"))
        await asyncio.sleep(_BREATH)  # Whoever took the session is about to end it.
        try:
            link = await self._dial(_session_of(lease), "lease")
        except LeaseLost:
            return self._switch(None, None)
        if link.session.timeout < lease.ttl:
            # Members that are set up differently: the lease is no longer what was promised.
            link.fail("it shortened the session timeout")
            return self._switch(None, None)
        self._switch(lease, link)

    async def _dial(self, session: Session | float, purpose: Purpose) -> Link:
        """Reach whichever member answers first.

        A silent member holds up the next for a while, but is not given up on. Each such wait is
        twice the last, or on a slow network attempts would keep taking the session from each
        other. Members that refuse are asked again meanwhile, since they may be electing.
        """
        timeout = session.timeout if isinstance(session, Session) else session
        stagger = min(self._patience(timeout), 2.0)
        attempts: dict[asyncio.Task[None], Link] = {}
        failures: dict[Endpoint, CoordinatorError] = {}
        latest, next_start = None, 0.0
        try:
            while len(failures) < len(self.endpoints):
                endpoint = self._next_but({link.endpoint for link in attempts.values()})
                next_start = max([next_start, *(a.greeted + stagger for a in attempts.values())])
                if endpoint and time.monotonic() >= next_start:
                    stagger *= 2 if latest in attempts else 1
                    self._turn = self.endpoints.index(endpoint) + 1
                    link = self._connect(endpoint, session, purpose)
                    latest = asyncio.create_task(self._open(link, timeout))
                    attempts[latest], next_start = link, time.monotonic() + stagger
                    continue
                done, _ = await asyncio.wait(
                    attempts,
                    timeout=next_start - time.monotonic() if endpoint else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in done:
                    link = attempts.pop(task)
                    if not link.failure:
                        self._turn = self.endpoints.index(link.endpoint)
                        return link
                    if isinstance(link.failure, LeaseLost):
                        raise link.failure
                    if task is latest or not attempts:
                        again = link.endpoint in failures and attempts
                        next_start = time.monotonic() + (_BREATH if again else 0)
                    failures[link.endpoint] = link.failure
        finally:
            for link in attempts.values():
                link.fail("another member answered first")
        refusals = [error for error in failures.values() if isinstance(error, ConfigError)]
        raise refusals[0] if refusals else Unavailable("; ".join(map(str, failures.values())))

    def _next_but(self, busy: set[Endpoint]) -> Endpoint | None:
        turn = self._turn % len(self.endpoints)
        order = (*self.endpoints[turn:], *self.endpoints[:turn])
        return next((endpoint for endpoint in order if endpoint not in busy), None)

    def _patience(self, timeout: float) -> float:
        """How long silence may last: longer on a slow network, or with no other member to try."""
        share = timeout / (8 if len(self.endpoints) > 1 else 4)
        return min(max(share, 3 * self._latency), timeout / 3)

    async def _confirm(self, link: Link) -> None:
        sent = time.monotonic()
        await link.confirm()
        self._latency = time.monotonic() - sent
        link.patience = self._patience(link.session.timeout)

    def _connect(self, endpoint: Endpoint, session: Session | float, purpose: Purpose) -> Link:
        if self._closed:
            raise Unavailable(f"the connection to ZooKeeper at {endpoint} was closed")
        try:
            link = Link(self.settings, endpoint, session, purpose)
        except (OSError, RuntimeError) as error:  # out of descriptors or threads
            raise Unavailable(f"cannot connect to ZooKeeper at {endpoint}: {error}") from None
        self._links.add(link)
        link.ended.add_done_callback(lambda _: self._links.discard(link))
        return link

    async def _open(self, link: Link, timeout: float) -> None:
        """Leaves the link ready or failed."""
        limit = min(max(timeout / 2, 1.0), 8.0)
        try:
            async with asyncio.timeout(limit):
                await link.opened()
                await self._confirm(link)
        except TimeoutError:
            link.fail(f"no answer within {limit:.2g}s")
        except CoordinatorError as error:
            link.fail(error)
