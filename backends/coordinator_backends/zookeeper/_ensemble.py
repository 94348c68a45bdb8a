"""The one session that a back end holds, carried from member to member.

While there is a lease, the session is the lease. Otherwise it only serves reads and writes.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import suppress
from typing import TypeVar

from coordinator import CoordinatorError, Unavailable
from coordinator.backend import Endpoint, Lease, LeaseLost
from coordinator_backends._race import Race
from coordinator_backends.zookeeper._connection import Connection, Settings
from coordinator_backends.zookeeper._kazoo import Purpose, Session

T = TypeVar("T")

_TIMEOUT_WITHOUT_LEASE = 8.0
_PAUSE = 0.05


def lease_id(session_id: int) -> str:
    return f"{session_id % 2**64:016x}"


def _session_of(lease: Lease) -> Session:
    number = int.from_bytes(bytes.fromhex(lease.id), signed=True)
    return Session(number, bytes.fromhex(lease.secret), lease.ttl)


class Ensemble:
    def __init__(self, settings: Settings, endpoints: Sequence[Endpoint]) -> None:
        self.settings, self.endpoints = settings, endpoints
        self.on_change: Callable[[], None] = lambda: None
        """Called when the current connection is lost or replaced, and its watches with it."""
        self._lease: Lease | None = None
        self._conn: Connection | None = None
        self._conns: set[Connection] = set()
        self._reopening: asyncio.Task[None] | None = None
        self._turn = random.randrange(len(endpoints))
        self._tick = self._latency = 0.0
        self._closed = False

    async def connection(self, lease: Lease | None = None) -> Connection:
        """The current connection, which must carry `lease` if one is given."""
        while True:
            if lease and not self._holds(lease):
                raise LeaseLost(f"ZooKeeper session 0x{lease.id} is over")
            if self._conn:
                return self._conn
            if not self._reopening or self._reopening.done():
                self._reopening = asyncio.create_task(self._reopen())
                self._reopening.add_done_callback(lambda t: t.cancelled() or t.exception())
            (task,), _ = await asyncio.wait([self._reopening])
            if not task.cancelled():
                task.result()

    async def run(
        self, work: Callable[[Connection], Awaitable[T]], lease: Lease | None = None
    ) -> T:
        """Do what is safe to repeat: if the connection breaks under it, once more on the next."""
        conn = await self.connection(lease)
        try:
            return await work(conn)
        except Unavailable:
            if not conn.failure:
                raise
        return await work(await self.connection(lease))

    async def grant(self, ttl: float) -> Lease:
        conn = await self._dial(ttl, "lease")
        session = conn.session
        try:
            self._tick = 0.0 if conn.standalone else await self.tick(conn)
        except BaseException:
            conn.end_session()
            raise
        lease = Lease(lease_id(session.id), session.timeout, secret=session.password.hex())
        self._switch(lease, conn)
        return lease

    async def renew(self, lease: Lease) -> None:
        """Only the ensemble's leader expires sessions, and forwarded writes do not renew them.

        A follower reports the sessions that it has heard from when the leader pings it, every half
        tick. If it died first, the leader would count from the *previous* renewal. So let a ping go
        by: the write that confirms then travels behind the report.
        """
        called = time.monotonic()

        async def renew_on(conn: Connection) -> None:
            if conn.began >= called:
                return  # The leader itself renews a session that is resumed.
            if not conn.standalone:
                await conn.touch()
                await asyncio.wait([conn.ended], timeout=0.6 * self._tick)
            await self._confirm(conn)

        await self.run(renew_on, lease)

    async def revoke(self, lease: Lease) -> None:
        if self._holds(lease):
            conn = self._conn
            self._switch(None, None)
            if conn and await conn.end_session():
                return
        with suppress(LeaseLost):
            await self._dial(_session_of(lease), "end")  # until a member says that it is over

    async def tick(self, conn: Connection) -> float:
        """The server's tick. Nothing reports it, but the shortest timeout granted is two ticks."""
        probe = self._connect(conn.endpoint, 0.001, "lease")
        probe.set_patience(conn.patience)
        try:
            async with asyncio.timeout(conn.patience):
                await probe.opened()
        except (CoordinatorError, TimeoutError):
            return conn.session.timeout / 2  # It can be no longer.
        else:
            await probe.end_session()
            return probe.session.timeout / 2
        finally:
            probe.fail("the probe is over")

    async def close(self) -> None:
        self._closed = True
        leaseless = None if self._lease else self._conn
        self._switch(None, None)
        try:
            if leaseless:
                await asyncio.wait([leaseless.ended], timeout=0.25)
        finally:
            for conn in list(self._conns):
                conn.fail("the connection was closed")
        if self._conns:
            await asyncio.wait([conn.ended for conn in self._conns], timeout=1)

    def _holds(self, lease: Lease) -> bool:
        return self._lease is not None and self._lease.id == lease.id

    def _switch(self, lease: Lease | None, conn: Connection | None) -> None:
        if self._reopening and self._reopening is not asyncio.current_task():
            self._reopening.cancel()
            self._reopening = None
        if old := self._conn:
            old.on_failure = lambda: None
            if not self._lease:
                old.end_session()
            elif conn:
                old.fail("its lease was given up")
        self._lease, self._conn = lease, None
        if conn and not conn.failure:
            self._conn, conn.on_failure = conn, self._lost
        self.on_change()

    def _lost(self) -> None:
        assert self._conn
        self._turn = self.endpoints.index(self._conn.endpoint) + 1
        self._conn = None
        self.on_change()

    async def _reopen(self) -> None:
        if not (lease := self._lease):
            return self._switch(None, await self._dial(_TIMEOUT_WITHOUT_LEASE, "no lease"))
        await asyncio.sleep(_PAUSE)  # Whoever took the session is about to end it.
        try:
            conn = await self._dial(_session_of(lease), "lease")
        except LeaseLost:
            return self._switch(None, None)
        if conn.session.timeout < lease.ttl:
            # Members that are set up differently: the lease is no longer what was promised.
            conn.fail("it shortened the session timeout")
            return self._switch(None, None)
        self._switch(lease, conn)

    async def _dial(self, session: Session | float, purpose: Purpose) -> Connection:
        """Reach whichever member answers first.

        A silent member holds up the next for a while, but is not given up on. Each such wait is
        twice the last, or on a slow network attempts would keep taking the session from each
        other. Members that refuse are asked again meanwhile, since they may be electing.
        """
        timeout = session.timeout if isinstance(session, Session) else session
        stagger = min(self._patience(timeout), 2.0)
        conns: dict[Endpoint, Connection] = {}
        race, latest, next_start = Race[Endpoint, None](), None, 0.0
        try:
            async with race:
                while not race.answers and len(race.failures) < len(self.endpoints):
                    endpoint = self._next_but(race.running)
                    greetings = (conns[each].greeted + stagger for each in race.running)
                    next_start = max([next_start, *greetings])
                    if endpoint and time.monotonic() >= next_start:
                        stagger *= 2 if latest in race.running else 1
                        self._turn = self.endpoints.index(endpoint) + 1
                        conns[endpoint] = self._connect(endpoint, session, purpose)
                        race.start(endpoint, self._open(conns[endpoint], timeout))
                        latest, next_start = endpoint, time.monotonic() + stagger
                        continue
                    failed_before = set(race.failures)
                    left = next_start - time.monotonic() if endpoint else None
                    for ended in await race.wait(left):
                        if ended == latest or not race.running:
                            again = ended in failed_before and race.running
                            next_start = time.monotonic() + (_PAUSE if again else 0)
            for endpoint in race.answers:
                self._turn = self.endpoints.index(endpoint)
                return conns.pop(endpoint)
            raise race.error()
        finally:
            for conn in conns.values():
                conn.fail("another member answered first")

    def _next_but(self, busy: Container[Endpoint]) -> Endpoint | None:
        turn = self._turn % len(self.endpoints)
        order = (*self.endpoints[turn:], *self.endpoints[:turn])
        return next((endpoint for endpoint in order if endpoint not in busy), None)

    def _patience(self, timeout: float) -> float:
        """How long silence may last: longer on a slow network, or with no other member to try."""
        share = timeout / (8 if len(self.endpoints) > 1 else 4)
        return min(max(share, 3 * self._latency), timeout / 3)

    async def _confirm(self, conn: Connection) -> None:
        sent = time.monotonic()
        await conn.confirm()
        self._latency = time.monotonic() - sent
        conn.set_patience(self._patience(conn.session.timeout))

    def _connect(
        self, endpoint: Endpoint, session: Session | float, purpose: Purpose
    ) -> Connection:
        if self._closed:
            raise Unavailable(f"the connection to ZooKeeper at {endpoint} was closed")
        try:
            conn = Connection(self.settings, endpoint, session, purpose)
        except (OSError, RuntimeError) as error:  # out of descriptors or threads
            raise Unavailable(f"cannot connect to ZooKeeper at {endpoint}: {error}") from None
        self._conns.add(conn)
        conn.ended.add_done_callback(lambda _: self._conns.discard(conn))
        return conn

    async def _open(self, conn: Connection, timeout: float) -> None:
        limit = min(max(timeout / 2, 1.0), 8.0)
        try:
            async with asyncio.timeout(limit):
                await conn.opened()
                await self._confirm(conn)
        except TimeoutError:
            conn.fail(f"no answer within {limit:.2g}s")
        except CoordinatorError as error:
            conn.fail(error)
        await conn.opened()  # raises the connection's failure
