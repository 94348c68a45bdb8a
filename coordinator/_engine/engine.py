"""One coordinator's engine: its lease, its candidates, and how they start and stop.

All of it lives on one event loop. Until `start`, it needs none.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from coordinator._address import Address
from coordinator._decisions.card import holder
from coordinator._engine.background import Background, Signal
from coordinator._engine.election import Candidate
from coordinator._engine.events import Events, describe
from coordinator._engine.fencing import Raiser
from coordinator._engine.handover import Priorities
from coordinator._engine.lease import Keeper
from coordinator._engine.probe import answer_probes
from coordinator._engine.records import Records
from coordinator._engine.runtime import Runtime
from coordinator._engine.store import Store
from coordinator._engine.term import Hold, TermState
from coordinator._engine.terms import TermLog
from coordinator._errors import ConfigError, CoordinatorError, NotLeader, Unavailable
from coordinator._model import Leader
from coordinator.backend import Backend


class Engine:
    def __init__(
        self,
        backend: Backend,
        runtime: Runtime,
        *,
        node: str,
        ttl: float,
        drain: float,
        address: Address | None = None,
    ) -> None:
        self.runtime, self.address = runtime, address
        self.node, self.ttl, self.drain = node, ttl, drain
        self.namespace = backend.namespace
        self.events = Events(node)
        self.background = Background(self.events)
        self.store = Store(backend, str(address or "the store"), ttl, self.background)
        self.records = Records(self.store, runtime.new_id())
        self.keeper = Keeper(self.store, runtime, self.events, self.background)
        self.keeper.listeners.append(self._lease_changed)
        self.keeper.on_refusal = self._lease_refused
        self.raiser = Raiser(self)
        self.priorities = Priorities(self)
        self.terms = TermLog(self)
        self.candidates: dict[str, Candidate] = {}
        self.refusal: ConfigError | None = None
        """Why this coordinator has never been able to stand. It ends `run()`."""
        self.stopping = self.stopped = False
        self.changed = Signal()
        self.after_stop: list[Callable[[], Awaitable[None]]] = []
        """Awaited once the lease is given up."""
        self._heirs: dict[str, Candidate] = {}
        self._hold: Hold | None = None
        self._leased = self._standing = False
        self._refused: Candidate | None = None

    def wall_ms(self) -> int:
        return int(self.runtime.wall() * 1000)

    def stand(self, candidate: Candidate) -> None:
        if self.stopping:
            candidate.standing = False
            candidate.changed.notify()
            return
        # One candidate at a time for an election, or two would share the lease's one ticket.
        if elder := self.candidates.get(candidate.name):
            self._heirs[candidate.name] = candidate
            elder.poke()
            return
        self.candidates[candidate.name] = candidate
        if not self._standing:
            self._standing = True
            self.keeper.start()
        candidate.poke()

    def has_heir(self, candidate: Candidate) -> bool:
        return candidate.name in self._heirs

    def retire(self, candidate: Candidate) -> None:
        if self.candidates.get(candidate.name) is candidate:
            del self.candidates[candidate.name]
            if heir := self._heirs.pop(candidate.name, None):
                heir.unsure = candidate.unsure
                self.stand(heir)

    def refuse(self, error: ConfigError, candidate: Candidate | None = None) -> None:
        """Tell those who wait that we are set up wrongly. We still keep trying."""
        self.refusal, self._refused = error, candidate
        self.changed.notify()

    def accept(self, candidate: Candidate) -> None:
        if self._refused is candidate:
            self.refusal = self._refused = None

    def _lease_refused(self, error: ConfigError) -> None:
        # Once we have worked, a refusal is more likely a secret in mid-rotation than a mistake.
        if not self._leased:
            self.refuse(error)

    def _lease_changed(self, hold: Hold | None) -> None:
        if hold is self._hold:
            return
        self._hold = hold
        if not self._leased:
            self._leased, self.refusal = True, None
            answer_probes(self)
        for candidate in list(self.candidates.values()):
            candidate.poke()

    async def wait(self, candidate: Candidate, timeout: float | None) -> TermState:
        def refusal() -> ConfigError | None:
            if not self._leased or (self._refused and not candidate.has_stood):
                own = candidate.problem
                sibling = self._refused and self._refused.card.shards and candidate.usher
                if isinstance(own, ConfigError) or not self._leased or sibling:
                    return own if isinstance(own, ConfigError) else self.refusal
            return None

        def decided() -> object:
            term = candidate.term
            return (term and term.active) or not candidate.standing or refusal()

        relay = asyncio.ensure_future(self.changed.until(refusal))
        relay.add_done_callback(lambda _: candidate.changed.notify())
        try:
            async with asyncio.timeout(timeout):
                await candidate.changed.until(decided)
        except TimeoutError:
            problem = self.keeper.trouble or candidate.problem
            raise TimeoutError(
                f"not elected in {candidate.name!r} within {timeout:g}s"
                + (f"; the last problem was {describe(problem)}" if problem else "")
            ) from None
        finally:
            relay.cancel()
        if candidate.term:
            return candidate.term
        raise refusal() or NotLeader(f"this node no longer stands in election {candidate.name!r}")

    async def resign(self, candidate: Candidate) -> None:
        if candidate.term and candidate.term.active:
            candidate.step_down("resigned")
            await self._released(candidate)

    async def leave(self, candidate: Candidate) -> None:
        candidate.withdraw("left")
        await self._released(candidate)

    async def _released(self, candidate: Candidate) -> None:
        """Wait for the drain, and then for the store to show that the ticket is gone."""
        ticket, hold = candidate.ticket, candidate.hold
        if ticket is None or hold is None:
            return

        def replaced() -> object:
            rejoining = candidate.standing and hold.alive() and not candidate.failures
            return candidate.ticket is not ticket and (candidate.ticket or not rejoining)

        await candidate.changed.until(lambda: candidate.settled or candidate.ticket is not ticket)
        await self.store.within(candidate.changed.until(replaced))
        if not hold.alive() and not self.stopping:
            raise Unavailable(
                f"{self.store.where} did not confirm that we left {candidate.name!r}. This node "
                "no longer leads, and its ticket will expire with its lease"
            )

    async def leader(self, election: str) -> Leader | None:
        queue = await self.store.within(self.store.retry(lambda: self.store.queue(election)))
        return holder(queue[0]) if queue else None

    async def stop(self) -> None:
        """Drain while still renewing, end every term, and only then give up the lease."""
        self.begin_stop()
        await self.changed.until(lambda: self.stopped)

    def begin_stop(self) -> None:
        if not self.stopping:
            self.stopping = True
            candidates = [*self.candidates.values(), *self._heirs.values()]
            for candidate in candidates:
                candidate.withdraw("stopped")
            self._stopper = asyncio.ensure_future(self._stop(candidates))

    async def _stop(self, candidates: list[Candidate]) -> None:
        try:
            for candidate in candidates:
                await candidate.changed.until(lambda c=candidate: c.settled)  # type: ignore[misc]
            if await self.keeper.stop():
                with suppress(CoordinatorError):
                    await self.store.within(self.terms.flush(), self.store.patience)
            for hook in self.after_stop:
                await hook()
        finally:
            self.background.cancel()
            with suppress(CoordinatorError):
                await self.store.attempt(self.store.backend.close())
            self.stopped = True
            self.changed.notify()
