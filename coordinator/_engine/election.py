"""The election's rules: how one candidate joins, wins, leads and steps down.

Tickets form a queue in token order, nothing is ever put ahead of the head, and the head leads.
Winning has an order: a linearizable read shows our ticket at the head, every fence is raised, and
only then does the term begin. Stopping has the reverse: drain, end the term, remove the ticket.

A candidate is passive. Whatever may concern it pokes it, and it then takes a step: it reads the
store and acts on what it finds there, never on what an event said.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, replace
from logging import DEBUG, ERROR, INFO, WARNING
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from coordinator._decisions.card import Card, blocker
from coordinator._engine import keys
from coordinator._engine.background import Signal, backoff
from coordinator._engine.events import describe
from coordinator._engine.handover import leave_queue
from coordinator._engine.records import Doc, TicketGone
from coordinator._engine.term import Hold, TermState
from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._model import Fence, Stamp
from coordinator.backend import Join, Layout, LeaseLost, Queue, Ticket, Topic

if TYPE_CHECKING:
    from coordinator._engine.engine import Engine

MAKE_WAY = 0.005
"""The successor's linearizable read would wait behind our rejoining, which is a synced write."""


Work: TypeAlias = Coroutine[Any, Any, None]


class Duty(Protocol):
    """Work that lasts for a term: tasks, callbacks, a command. Called on the engine's loop.

    With nothing to wait for, a duty may return None, and the successor then leads sooner.
    """

    def begin(self, term: TermState) -> None: ...

    def drain(self, term: TermState) -> Work | None:
        """Start nothing new, and finish. Cancelled at the drain limit, or if the term ends."""

    def end(self, term: TermState) -> Work | None:
        """The term is over. The ticket stays until this returns, or for one TTL."""


@dataclass(frozen=True, slots=True)
class Exit:
    """Why we are giving up our ticket, and in whose favour."""

    reason: str
    target: Ticket | None = None


class Candidate:
    def __init__(
        self,
        engine: "Engine",
        name: str,
        card: Card,
        fences: tuple[Fence, ...] = (),
        layout: Layout = "default",
    ) -> None:
        self.engine, self.name, self.card = engine, name, card
        self.fences, self.layout = fences, layout
        self.standing = True
        self.benched = False
        self.ticket: Ticket | None = None
        self.hold: Hold | None = None
        """The lease that `ticket` is tied to."""
        self.term: TermState | None = None
        self.exit: Exit | None = None
        self.control: Doc | None = None
        """The control record, as last read in this term."""
        self.on_control: Callable[[], None] | None = None
        self.on_join: Callable[[], None] | None = None
        self.usher: Callable[[Candidate], Awaitable[Ticket | None]] | None = None
        """Asked at the head, before winning, whether another ticket should lead instead."""
        self.problem: Exception | None = None
        """What last kept this candidate from standing or leading."""
        self.failures = 0
        """How many times in a row it has won and been unable to lead."""
        self.has_stood = False
        self.unsure: Hold | None = None
        """A lease under which a join went unanswered, and so may yet land."""
        self.changed = Signal()
        self._duties: tuple[Duty, ...] = ()
        self._watches: dict[Topic, Callable[[], None]] = {}
        self._transition: asyncio.Task[None] | None = None
        self._draining: Sequence[asyncio.Task[None]] = ()
        self._pauses: Iterator[float] | None = None
        self._resting = self._stepping = self._poked = self._offset_checked = False

    @property
    def settled(self) -> bool:
        """Nothing of any term is still going on."""
        return self.term is None and self._transition is None

    @property
    def _going(self) -> bool:
        return self.exit is not None or self.benched or not self.standing

    async def until_settled(self) -> None:
        await self.changed.until(lambda: self.settled)

    def add_duty(self, duty: Duty) -> None:
        self._duties += (duty,)
        if self.term and self.term.active and not self.exit:
            duty.begin(self.term)

    def step_down(self, reason: str, target: Ticket | None = None) -> None:
        """Give up the ticket, gracefully if we lead, and rejoin at the back if we still stand."""
        if self.ticket and not self.exit:
            self.exit = Exit(reason, target)
        self.poke()

    def withdraw(self, reason: str) -> None:
        self.standing = False
        self.step_down(reason)
        self.changed.notify()

    def fail(self, reason: str, error: Exception) -> None:
        """We cannot lead, so let somebody else, and stay away a little longer each time."""
        self.problem, self._resting = error, True
        self.failures += 1
        if self.ticket is None:
            self._forget_ticket()
        self.step_down(reason)

    def bench(self, benched: bool) -> None:
        """Hold no ticket until further notice, or go back to standing."""
        self.benched = benched
        if benched:
            self.step_down("benched")
        self.poke()

    def _rested(self) -> None:
        self._resting = False
        self.poke()

    def poke(self) -> None:
        # Ending a term never waits for a step, which may be stuck on a silent store.
        term = self.term
        if term and not self._transition and (self.exit or not term.active):
            return self._start(self._wind_down(term))
        if term and not term.active:
            for task in self._draining:
                task.cancel()
        self._poked = True
        if not self._stepping:
            self._stepping = True
            self.engine.election_steps.step(self._take_step)

    def _start(self, transition: Work) -> None:
        async def run() -> None:
            try:
                await transition
            finally:
                self._transition = None
                self.changed.notify()
            # A term that has just begun is poked by its watch on the control record.
            if self.exit or not (self.term and self.term.active):
                self.poke()

        self._transition = self.engine.background.spawn(run())

    async def _take_step(self) -> None:
        self._poked = False
        try:
            await self._step()
            self._pauses = None
        except Exception as error:
            if isinstance(error, LeaseLost) and self.hold:
                self.engine.keeper.lose(self.hold)
            self._stumble(error)
        self._stepping = False
        if self._poked:
            self.poke()

    def _stumble(self, error: Exception) -> None:
        store = self.engine.store
        passing = isinstance(error, Unavailable | LeaseLost)
        if not passing and str(error) != str(self.problem):
            bug = None if isinstance(error, CoordinatorError) else error
            self._emit(ERROR, "cannot stand", error=describe(error), exc_info=bug)
        self.problem = error
        if isinstance(error, ConfigError):
            if not self.has_stood:
                self.engine.refuse(error, self)
            # Whatever we cannot read or write, we must not sit at the head and block others.
            if self.ticket and not self.exit:
                self.fail("cannot use the store", error)
        self._pauses = self._pauses or backoff(store.longest_pause)
        delay = next(self._pauses) if passing else store.patience
        asyncio.get_running_loop().call_later(delay, self.poke)

    async def _step(self) -> None:
        # The lease has one ticket in an election. Whoever had it before us, or is to have it
        # after, must not touch it.
        if self.engine.candidates.get(self.name) is not self:
            return
        if self.term:
            if self.term.active:
                await self._lead(self.term)
            return
        if self._transition:
            return
        if self.ticket and self.hold and not self.hold.alive():
            self._forget_ticket()
        if self.ticket and self._going:
            target = self.exit.target if self.exit else None
            await leave_queue(self.engine.store, self.ticket, target)
            if self.standing and self.exit and self.exit.reason == "resigned":
                await asyncio.sleep(MAKE_WAY)
            self._forget_ticket()
        hold = self.engine.keeper.hold
        if not self.standing:
            await self._sweep(hold)
        elif hold and hold.alive() and (self.ticket or not (self._resting or self.benched)):
            await self._wait_turn(self.ticket or await self._join(hold), hold)

    async def _join(self, hold: Hold) -> Ticket:
        unsure, self.unsure, self.hold = self.unsure, hold, hold
        join = Join(self.name, replace(self.card, node=self.engine.node).encode(), self.layout)
        self.ticket = await self.engine.store.join((hold.lease, join))
        self.unsure, self._offset_checked = unsure, False
        self._emit(DEBUG, "joined", ticket=self.ticket.token)
        self.changed.notify()
        if self.on_join:
            self.on_join()
        return self.ticket

    async def _wait_turn(self, ticket: Ticket, hold: Hold) -> None:
        engine = self.engine
        if not self._offset_checked:
            # Read after joining, so whoever stands behind a ticket has no smaller an offset.
            key = keys.control(self.name)
            if self._offset_moved(Doc.of(key, await engine.store.get(key)).body, ticket):
                return
            self._offset_checked = self.has_stood = True
            engine.accept(self)
        place = await engine.store.place(ticket)
        if self._going or not hold.alive():
            self._poked = True
        elif place is None:
            self._forget_ticket()
            self._poked = True
        elif place.behind:
            # Only the predecessor is watched, so a change of leader wakes one waiter.
            self._watch(ticket, place.behind)
            engine.priorities.consider(self, ticket, place.behind)
        elif self.fences or self.usher:
            self._start(self._win(ticket, hold))
        else:
            self._begin(self._stamp(ticket, ""), ticket, hold)

    def _offset_moved(self, control: Any, ticket: Ticket) -> bool:
        if (offset := control.get("offset", 0)) == Card.of(ticket).offset:
            return False
        self.card = replace(self.card, offset=offset)
        self.step_down("token floor moved")
        return True

    def _stamp(self, ticket: Ticket, origin: str) -> Stamp:
        token = ticket.token + Card.of(ticket).offset
        return Stamp(self.engine.namespace, self.name, origin, token, self.engine.runtime.new_id())

    async def _win(self, ticket: Ticket, hold: Hold) -> None:
        engine = self.engine
        try:
            if self.usher and (target := await self.usher(self)):
                return self.step_down("ushered", target)
            origin = ""
            if self.fences:
                control = await engine.store.within(engine.raiser.origin(self.name))
                if self._offset_moved(control, ticket):
                    return
                origin = control["origin"]
            stamp = self._stamp(ticket, origin)
            await engine.raiser.raise_all(self.fences, stamp, ticket)
        except TicketGone:
            self.step_down("ticket removed")
        except Exception as error:
            self._emit(ERROR, "cannot raise fences", error=describe(error))
            self.fail("cannot raise fences", error)
        else:
            if hold.alive() and not self.exit:
                self._begin(stamp, ticket, hold)

    def _begin(self, stamp: Stamp, ticket: Ticket, hold: Hold) -> None:
        engine = self.engine
        self.control = self.problem = None
        term = TermState(stamp, ticket, hold, self.fences, engine.events, self._poke_from_afar)
        self.term = term
        self.changed.notify()
        self._emit(INFO, "term began", token=stamp.token)
        engine.terms.note(term)
        for duty in self._duties:
            duty.begin(term)
        self._watch(ticket, keys.control(self.name))

    def _poke_from_afar(self) -> None:
        self.engine.runtime.soon(self._notice_end)

    def _notice_end(self) -> None:
        if self.term and not self.term.active:
            self.poke()

    async def _lead(self, term: TermState) -> None:
        store, key = self.engine.store, keys.control(self.name)
        place, record = await asyncio.gather(store.place(term.ticket), store.get(key))
        if place is None:
            term.end("ticket removed")
        if not term.active:
            return
        self.control = Doc.of(key, record)
        if self._offset_moved(self.control.body, term.ticket):
            return
        if self.on_control:
            self.on_control()
        request = self.control.body.get("handover")
        if not request or request["leader"] != term.ticket.token or self.exit:
            return
        queue = await store.queue(self.name)
        target = next((t for t in queue[1:] if t.token == request["target"]), None)
        if term.active and (request["target"] is None or (target and not blocker(queue, target))):
            self.step_down(request["reason"], target)

    async def _wind_down(self, term: TermState) -> None:
        engine, duties = self.engine, self._duties
        if term.active and duties:
            self._emit(DEBUG, "draining", token=term.stamp.token)
            await self._perform([duty.drain(term) for duty in duties], engine.drain, term)
        term.end(self.exit.reason if self.exit else "lease lapsed")
        self.term = None
        graceful = self.exit is not None and self.exit.reason == term.ended
        if not graceful:
            self.exit = Exit(term.ended or "")
        if not self._resting:
            self.failures = 0
        level = INFO if graceful else WARNING
        self._emit(level, "term ended", token=term.stamp.token, reason=term.ended)
        engine.terms.note(term)
        await self._perform([duty.end(term) for duty in duties], engine.ttl)

    async def _perform(
        self, works: list[Work | None], limit: float, term: TermState | None = None
    ) -> None:
        """Wait for the works, but no longer than `limit`, nor than `term` lasts."""
        tasks = [self.engine.background.spawn(work) for work in works if work]
        if not tasks:
            return
        self._draining = tasks if term else ()
        await asyncio.wait(tasks, timeout=limit)
        self._draining = ()
        for task in tasks:
            task.cancel()

    async def _sweep(self, hold: Hold | None) -> None:
        """We have left, but a join that went unanswered could still land, and block the queue."""
        if hold and hold is self.unsure and not self.engine.has_heir(self):
            self._watch(Queue(self.name))
            for ticket in await self.engine.store.queue(self.name):
                if ticket.lease == hold.lease.id:
                    # Ours until its removal is confirmed, or an heir might lead on it meanwhile.
                    self.ticket, self.hold, self._poked = ticket, hold, True
        else:
            self._watch()
            self.engine.retire(self)

    def _forget_ticket(self) -> None:
        self.ticket = self.exit = self.control = None
        if self._resting:
            delay = self.engine.ttl * min(1, 2 ** min(self.failures, 4) / 16)
            asyncio.get_running_loop().call_later(delay, self._rested)
        self._watch()
        self.changed.notify()

    def _watch(self, *topics: Topic) -> None:
        old, backend = self._watches, self.engine.store.backend
        self._watches = {t: old.pop(t) if t in old else backend.watch(t, self.poke) for t in topics}
        for stop in old.values():
            stop()

    def _emit(self, level: int, event: str, **fields: Any) -> None:
        if not self.card.shards:
            self.engine.events.emit(level, event, election=self.name, **fields)
