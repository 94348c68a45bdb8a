"""One coordinator's engine: its lease, its candidates, and how they start and stop.

All of it lives on one event loop. Until `start`, it needs none.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from coordinator._address import Address
from coordinator._decisions.card import holder
from coordinator._engine.background import Background, Pacer, Signal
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
        self.ttl, self.drain = ttl, drain
        self.namespace = backend.namespace
        self.events = Events(node)
        self.background = Background(self.events)
        self.election_steps, self.task_steps = Pacer(self.background), Pacer(self.background)
        self.store = Store(backend, str(address or "the store"), ttl, self.background)
        self.records = Records(self.store, runtime.new_id)
        self.keeper = Keeper(self.store, runtime, self.events, self.background)
        self.keeper.listeners.append(self._lease_changed)
        self.keeper.on_refusal = self._lease_refused
        self.raiser = Raiser(self)
        self.priorities = Priorities(self)
        self.terms = TermLog(self)
        self.candidates: dict[str, Candidate] = {}
        self.refusal: ConfigError | None = None
        """Why this coordinator has never been able to stand. It ends `run()`."""
        self.stopping: asyncio.Task[None] | None = None
        self.stopped = False
        self.changed = Signal()
        self.after_stop: list[Callable[[], Awaitable[None]]] = []
        """Awaited once the lease is given up."""
        self._heirs: dict[str, Candidate] = {}
        self._hold: Hold | None = None
        self._leased = False
        self._awaited: list[Candidate] = []
        self._refused: Candidate | None = None

    @property
    def node(self) -> str:
        return self.events.node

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
        self.keeper.start()
        candidate.poke()

    def has_heir(self, candidate: Candidate) -> bool:
        return candidate.name in self._heirs

    def retire(self, candidate: Candidate) -> None:
        del self.candidates[candidate.name]
        if heir := self._heirs.pop(candidate.name, None):
            heir.unsure = candidate.unsure
            self.stand(heir)

    def refuse(self, error: ConfigError, candidate: Candidate | None = None) -> None:
        """Tell those who wait that we are set up wrongly. We still keep trying."""
        self.refusal, self._refused = error, candidate
        for signal in (self.changed, *(awaited.changed for awaited in self._awaited)):
            signal.notify()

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
            if isinstance(candidate.problem, ConfigError) and not candidate.has_stood:
                return candidate.problem
            return None if self._leased else self.refusal

        def decided() -> object:
            term = candidate.term
            return (term and term.active) or not candidate.standing or refusal()

        self._awaited.append(candidate)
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
            self._awaited.remove(candidate)
        if candidate.term:
            return candidate.term
        raise refusal() or NotLeader(f"this node no longer stands in election {candidate.name!r}")

    async def resign(self, candidate: Candidate, *, wait: bool = True) -> None:
        if candidate.term and candidate.term.active:
            candidate.step_down("resigned")
            if wait:
                await self._released(candidate)

    async def leave(self, candidate: Candidate, *, wait: bool = True) -> None:
        candidate.withdraw("left")
        if wait:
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
        await asyncio.shield(self.begin_stop())

    def begin_stop(self) -> asyncio.Task[None]:
        """Drain while still renewing, end every term, and only then give up the lease."""
        if not self.stopping:
            candidates = [*self.candidates.values(), *self._heirs.values()]
            self.stopping = asyncio.ensure_future(self._stop(candidates))
            for candidate in candidates:
                candidate.withdraw("stopped")
        return self.stopping

    def interrupt(self) -> None:
        """What a signal means: first stop, and then stop without waiting for the drain."""
        if self.stopping:
            for candidate in self.candidates.values():
                if candidate.term:
                    candidate.term.end("stopped")
        self.begin_stop()

    async def finished(self) -> None:
        """Until we are stopped, or are found to be set up wrongly."""
        await self.changed.until(lambda: self.stopped or self.refusal)
        if refusal := self.refusal:
            raise refusal

    async def _stop(self, candidates: list[Candidate]) -> None:
        try:
            for candidate in candidates:
                await candidate.until_settled()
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
