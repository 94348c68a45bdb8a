"""One coordinator's engine: its lease, its candidates, and how they start and stop.

All of it lives on one event loop. Until `start`, it needs none.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from coordinator._election.candidate import Candidate, Shared
from coordinator._election.cordon import Cordon
from coordinator._election.fencing import FenceRaiser
from coordinator._election.lease import LeaseKeeper
from coordinator._election.priority import Priorities
from coordinator._election.probe import answer_probes
from coordinator._election.term import HeldLease, TermState
from coordinator._election.term_log import TermLog
from coordinator._election.tickets import holder
from coordinator._errors import ConfigError, CoordinatorError, NotLeader, Unavailable
from coordinator._model import Leader, describe
from coordinator._runtime.background import Pacer, Signal
from coordinator._store.client import Client


class Engine:
    """It is the `Roster` of its candidates."""

    def __init__(self, client: Client, drain: float) -> None:
        self.client, self.drain = client, drain
        self.keeper = LeaseKeeper(client.store, client.runtime, client.events, client.background)
        self.keeper.listeners.append(self._lease_changed)
        self.keeper.on_refusal = self._lease_refused
        pacer, self.task_pacer = Pacer(client.background), Pacer(client.background)
        self.cordon = Cordon(client, pacer, self._cordon_changed)
        raiser, term_log = FenceRaiser(client), TermLog(client, pacer)
        self.shared = Shared(client, self, self.keeper, self.cordon, raiser, term_log, pacer, drain)
        self._priorities = Priorities(client)
        self.candidates: dict[str, Candidate] = {}
        self.refusal: ConfigError | None = None
        """Why this coordinator has never been able to stand. It ends `run()`."""
        self.stopping: asyncio.Task[None] | None = None
        self.stopped = False
        self.changed = Signal()
        self.after_stop: list[Callable[[], Awaitable[None]]] = []
        """Awaited once the lease is given up."""
        self._replacements: dict[str, Candidate] = {}
        self._hold: HeldLease | None = None
        self._leased = False
        self._awaited: list[Candidate] = []
        self._refused: Candidate | None = None

    def stand(self, candidate: Candidate) -> None:
        if self.stopping:
            candidate.standing = False
            candidate.changed.notify()
            return
        # One candidate at a time for an election, or two would share the lease's one ticket.
        if current := self.candidates.get(candidate.name):
            self._replacements[candidate.name] = candidate
            current.wake()
            return
        self.candidates[candidate.name] = candidate
        candidate.hooks.waits_behind = self._priorities.consider
        self.keeper.start()
        candidate.wake()

    def is_current(self, candidate: Candidate) -> bool:
        return self.candidates.get(candidate.name) is candidate

    def has_replacement(self, candidate: Candidate) -> bool:
        return candidate.name in self._replacements

    def retire(self, candidate: Candidate) -> None:
        del self.candidates[candidate.name]
        if replacement := self._replacements.pop(candidate.name, None):
            replacement.unanswered_join = candidate.unanswered_join
            self.stand(replacement)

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

    def _lease_changed(self, hold: HeldLease | None) -> None:
        if hold is self._hold:
            return
        self._hold = hold
        if not self._leased:
            self._leased, self.refusal = True, None
            answer_probes(self.client, self.keeper)
            self.cordon.start()
        for candidate in list(self.candidates.values()):
            candidate.wake()

    def _cordon_changed(self) -> None:
        for candidate in list(self.candidates.values()):
            if self.cordon.applies:
                candidate.step_down("cordoned")
            else:
                candidate.wake()

    async def wait(self, candidate: Candidate, timeout: float | None) -> TermState:
        def refusal() -> ConfigError | None:
            if isinstance(candidate.trouble.error, ConfigError) and not candidate.has_stood:
                return candidate.trouble.error
            return None if self._leased else self.refusal

        def decided() -> object:
            term = candidate.term
            return (term and term.active) or not candidate.standing or refusal()

        self._awaited.append(candidate)
        try:
            async with asyncio.timeout(timeout):
                await candidate.changed.until(decided)
        except TimeoutError:
            problem = self.keeper.trouble or candidate.trouble.error
            raise TimeoutError(
                f"not elected in {candidate.name!r} within {timeout:g}s"
                + ("; this node is cordoned" if self.cordon.applies else "")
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
            rejoining = candidate.may_stand and hold.alive() and not candidate.trouble.failures
            return candidate.ticket is not ticket and (candidate.ticket or not rejoining)

        await candidate.changed.until(lambda: candidate.settled or candidate.ticket is not ticket)
        await self.client.store.within(candidate.changed.until(replaced))
        if not hold.alive() and not self.stopping:
            raise Unavailable(
                f"{self.client.store.where} did not confirm that we left {candidate.name!r}. This "
                "node no longer leads, and its ticket will expire with its lease"
            )

    async def leader(self, election: str) -> Leader | None:
        queue = await self.client.store.within(
            self.client.store.retry(lambda: self.client.store.queue(election))
        )
        return holder(queue[0]) if queue else None

    async def stop(self) -> None:
        await asyncio.shield(self.begin_stop())

    def begin_stop(self) -> asyncio.Task[None]:
        """Drain while still renewing, end every term, and only then give up the lease."""
        if not self.stopping:
            candidates = [*self.candidates.values(), *self._replacements.values()]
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
                while not candidate.settled:
                    await candidate.changed.next()
            if await self.keeper.stop():
                with suppress(CoordinatorError):
                    await self.client.store.within(
                        self.shared.term_log.flush(), self.client.store.patience
                    )
            for hook in self.after_stop:
                await hook()
        finally:
            self.client.background.cancel()
            with suppress(CoordinatorError):
                await self.client.store.attempt(self.client.store.backend.close())
            self.stopped = True
            self.changed.notify()
