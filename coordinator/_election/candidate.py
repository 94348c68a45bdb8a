"""The election's rules: how one candidate joins, wins, leads and steps down.

Tickets form a queue in token order, nothing is ever put ahead of the head, and the head leads.
Winning has an order: a linearizable read shows our ticket at the head, every fence is raised, and
only then does the term begin. Stopping has the reverse: drain, end the term, remove the ticket.
`phases.py` lists the phases and the transitions between them.

A candidate is passive. Whatever may concern it wakes it, and it then takes a step: it reads the
store and acts on what it finds there, never on what an event said.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from logging import DEBUG, ERROR, INFO, WARNING
from typing import Any, Protocol

from coordinator._backoff import backoff
from coordinator._election.cordon import Cordon
from coordinator._election.fencing import FenceRaiser, with_origin
from coordinator._election.handover import leave_queue
from coordinator._election.lease import LeaseKeeper
from coordinator._election.phases import TRANSITIONS, Phase
from coordinator._election.term import HeldLease, TermState
from coordinator._election.term_log import TermLog
from coordinator._election.tickets import TicketInfo, blocker
from coordinator._election.work import AllWork, TermWork
from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._model import Fence, Stamp, describe
from coordinator._runtime.background import Pacer, Signal, Stepper
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._store.records import Doc, TicketGone
from coordinator.backend import Join, Layout, LeaseLost, Queue, Ticket, Topic

REJOIN_DELAY = 0.005
"""The successor's linearizable read would wait behind our rejoining, which is a synced write."""


class Roster(Protocol):
    """A node's candidates. Only one is current in an election, where a lease has one ticket."""

    def stand(self, candidate: "Candidate") -> None: ...
    def is_current(self, candidate: "Candidate") -> bool: ...
    def has_replacement(self, candidate: "Candidate") -> bool: ...
    def retire(self, candidate: "Candidate") -> None: ...
    def refuse(self, error: ConfigError, candidate: "Candidate") -> None: ...
    def accept(self, candidate: "Candidate") -> None: ...


@dataclass(frozen=True, slots=True)
class Shared:
    """What all the candidates of a node have in common."""

    client: Client
    roster: Roster
    keeper: LeaseKeeper
    cordon: Cordon
    raiser: FenceRaiser
    term_log: TermLog
    pacer: Pacer
    drain: float


@dataclass(slots=True)
class Hooks:
    """Where tasks, priorities and shards join in. None of them can make a candidate lead."""

    joined: Callable[[], None] | None = None
    waits_behind: Callable[["Candidate", Ticket, Ticket], None] | None = None
    better_leader: Callable[["Candidate"], Awaitable[Ticket | None]] | None = None
    """Asked at the head, before winning, for a ticket that should lead instead."""
    control_read: Callable[[Doc], None] | None = None


@dataclass(slots=True)
class Trouble:
    error: Exception | None = None
    """What last kept the candidate from standing or leading."""
    failures: int = 0
    """How many times in a row it has won and been unable to lead."""
    resting: bool = False
    """It stays out of the queue for a while after such a failure."""
    pauses: Iterator[float] | None = None
    """Between the tries of a step that the store did not answer."""


@dataclass(frozen=True, slots=True)
class Exit:
    """Why we are giving up our ticket, and in whose favour."""

    reason: str
    target: Ticket | None = None


class Candidate:
    def __init__(
        self,
        shared: Shared,
        name: str,
        info: TicketInfo,
        fences: tuple[Fence, ...] = (),
        layout: Layout = "default",
    ) -> None:
        self.shared, self.name, self.info = shared, name, info
        self.fences, self.layout = fences, layout
        self.phase = Phase.OUT
        self.ticket: Ticket | None = None
        self.hold: HeldLease | None = None
        """The lease that `ticket` is tied to."""
        self.term: TermState | None = None
        self.exit: Exit | None = None
        """Set from when it is asked to step down until its ticket is gone."""
        self.standing, self.suspended, self.has_stood = True, False, False
        self.unanswered_join: HeldLease | None = None
        """A lease under which a join got no reply, and so may yet land."""
        self.hooks, self.trouble, self.changed = Hooks(), Trouble(), Signal()
        self._work = AllWork(shared.client.background)
        self._watches: dict[Topic, Callable[[], None]] = {}
        self._stepper = Stepper(shared.pacer, self._try_step)

    @property
    def settled(self) -> bool:
        """Nothing of any term is still going on."""
        return self.phase not in (Phase.WINNING, Phase.LEADING, Phase.DRAINING, Phase.ENDING)

    @property
    def may_stand(self) -> bool:
        return self.standing and not self.suspended and self.shared.cordon.allows

    @property
    def _must_leave(self) -> bool:
        return self.exit is not None or not self.may_stand

    def add_work(self, work: TermWork) -> None:
        self._work.parts += (work,)
        if self.term and self.term.active and not self.exit:
            work.begin(self.term)

    # What others ask of a candidate.

    def step_down(self, reason: str, target: Ticket | None = None) -> None:
        """Give up the ticket, gracefully if we lead, and rejoin at the back if we still stand."""
        if self.ticket and not self.exit:
            self.exit = Exit(reason, target)
        self.wake()

    def withdraw(self, reason: str) -> None:
        self.standing = False
        self.step_down(reason)
        self.changed.notify()

    def suspend(self, suspended: bool) -> None:
        """Hold no ticket until further notice, or go back to standing."""
        self.suspended = suspended
        if suspended:
            self.step_down("suspended")
        self.wake()

    def fail(self, reason: str, error: Exception) -> None:
        """We cannot lead, so let somebody else, and stay away a little longer each time."""
        self.trouble.error, self.trouble.resting = error, True
        self.trouble.failures += 1
        if self.phase is Phase.OUT:
            self._forget_ticket()
        self.step_down(reason)

    def wake(self) -> None:
        # Ending a term never waits for a step, which may be stuck on a silent store.
        term = self.term
        if term and self.phase is Phase.LEADING and (self.exit or not term.active):
            self._enter(Phase.DRAINING)
            self.shared.client.background.spawn(self._end_term(term))
            return
        if term and not term.active:
            self._work.stop_waiting()
        self._stepper.wake()

    # One step: do what the phase calls for.

    def _enter(self, phase: Phase) -> None:
        assert phase is self.phase or (self.phase, phase) in TRANSITIONS, (self.phase, phase)
        self.phase = phase
        self.changed.notify()

    async def _step(self) -> None:
        if not self.shared.roster.is_current(self):
            return
        if not self.settled:
            if self.term and self.term.active:
                await self._lead(self.term)
            return
        if self.ticket and self.hold and not self.hold.alive():
            self._forget_ticket()
        if self.ticket and (self._must_leave or self.phase is Phase.LEAVING):
            await self._leave(self.ticket)
        hold = self.shared.keeper.hold
        if not self.standing:
            await self._retire(hold)
        elif not (self.ticket or self.may_stand):
            await self._find_stray_ticket(hold)
        elif (
            hold and hold.alive() and (self.ticket or (self.may_stand and not self.trouble.resting))
        ):
            await self._wait_turn(self.ticket or await self._join(hold), hold)

    async def _try_step(self) -> None:
        trouble, store = self.trouble, self.shared.client.store
        try:
            await self._step()
            trouble.pauses = None
        except Exception as error:
            if isinstance(error, LeaseLost) and self.hold:
                self.shared.keeper.lose(self.hold)
            passing = isinstance(error, Unavailable | LeaseLost)
            known = trouble.error is not None and describe(error) == describe(trouble.error)
            if not (passing or known):
                bug = None if isinstance(error, CoordinatorError) else error
                self._emit(ERROR, "cannot stand", error=describe(error), exc_info=bug)
            trouble.error = error
            if isinstance(error, ConfigError):
                if not self.has_stood:
                    self.shared.roster.refuse(error, self)
                # Whatever we cannot read or write, we must not sit at the head and block others.
                if self.ticket and not self.exit:
                    self.fail("cannot use the store", error)
            trouble.pauses = trouble.pauses or backoff(store.longest_pause)
            delay = next(trouble.pauses) if passing else store.patience
            asyncio.get_running_loop().call_later(delay, self.wake)

    # The phases, in the order that a candidate goes through them.

    async def _join(self, hold: HeldLease) -> Ticket:
        client = self.shared.client
        earlier, self.unanswered_join, self.hold = self.unanswered_join, hold, hold
        info = replace(self.info, node=client.node, host=client.host)
        join = Join(self.name, info.encode(), self.layout)
        self.ticket = await client.store.join((hold.lease, join))
        self.unanswered_join = earlier
        client.rewinds.joined(self.name, self.ticket.token)
        self._emit(DEBUG, "joined", ticket=self.ticket.token)
        self._enter(Phase.JOINED)
        if self.hooks.joined:
            self.hooks.joined()
        return self.ticket

    async def _wait_turn(self, ticket: Ticket, hold: HeldLease) -> None:
        client = self.shared.client
        if self.phase is Phase.JOINED:
            # Read after joining, so whoever stands behind a ticket has no smaller an offset.
            control = await client.records.get_once(keys.control(self.name))
            if self._offset_moved(control.body, ticket):
                return
            self.has_stood = True
            self._enter(Phase.WAITING)
            self.shared.roster.accept(self)
        place = await client.store.place(ticket)
        if self._must_leave or not hold.alive():
            self._stepper.wake()
        elif place is None:
            self._forget_ticket()
            self._stepper.wake()
        elif place.behind:
            # Only the predecessor is watched, so a change of leader wakes one waiter.
            self._watch(ticket, place.behind)
            if self.hooks.waits_behind:
                self.hooks.waits_behind(self, ticket, place.behind)
        elif self.fences or self.hooks.better_leader:
            self._enter(Phase.WINNING)
            client.background.spawn(self._win(ticket, hold))
        else:
            self._begin_term(self._stamp(ticket, ""), ticket, hold)

    async def _win(self, ticket: Ticket, hold: HeldLease) -> None:
        client, origin = self.shared.client, ""
        try:
            if self.hooks.better_leader and (target := await self.hooks.better_leader(self)):
                return self.step_down("another node owns the shard", target)
            if self.fences:
                control = await client.store.within(with_origin(client, self.name))
                if self._offset_moved(control, ticket):
                    return
                origin = control["origin"]
            stamp = self._stamp(ticket, origin)
            stamp = await self.shared.raiser.raise_all(self.fences, stamp, ticket)
        except TicketGone:
            self.step_down("ticket removed")
        except Exception as error:
            self._emit(ERROR, "cannot raise fences", error=describe(error))
            self.fail("cannot raise fences", error)
        else:
            if hold.alive() and not self.exit:
                self._begin_term(stamp, ticket, hold)
        finally:
            if self.phase is Phase.WINNING:
                self._enter(Phase.LEAVING)
                self.wake()

    def _begin_term(self, stamp: Stamp, ticket: Ticket, hold: HeldLease) -> None:
        client = self.shared.client

        def notice_end() -> None:
            if self.term and not self.term.active:
                self.wake()

        self.trouble.error = None
        self.term = term = TermState(
            stamp, ticket, hold, self.fences, client.events, lambda: client.runtime.soon(notice_end)
        )
        self._enter(Phase.LEADING)
        self._emit(INFO, "term began", token=stamp.token)
        self.shared.term_log.note(term)
        for work in self._work.parts:
            work.begin(term)
        self._watch(ticket, keys.control(self.name))  # A new watch wakes us, for the first `_lead`.

    async def _lead(self, term: TermState) -> None:
        """Check that the ticket is still there, and do what the control record asks."""
        client = self.shared.client
        reading = client.records.get_once(keys.control(self.name))
        place, control = await asyncio.gather(client.store.place(term.ticket), reading)
        if place is None:
            term.end("ticket removed")
        if not term.active or self._offset_moved(control.body, term.ticket):
            return
        if "blocked" in control.body:
            client.background.spawn(self.shared.raiser.unblock(term.ticket))
        if self.hooks.control_read:
            self.hooks.control_read(control)
        request = control.body.get("handover")
        if not request or request["leader"] != term.ticket.token or self.exit:
            return
        queue = await client.store.queue(self.name)
        target = next((t for t in queue[1:] if t.token == request["target"]), None)
        if term.active and (request["target"] is None or (target and not blocker(queue, target))):
            self.step_down(request["reason"], target)

    async def _end_term(self, term: TermState) -> None:
        shared, parts = self.shared, self._work.parts
        try:
            if term.active and parts:
                self._emit(DEBUG, "draining", token=term.stamp.token)
                shared.term_log.note(term, draining=True)
                await self._work.wait([work.drain(term) for work in parts], shared.drain)
        finally:
            term.end(self.exit.reason if self.exit else "lease lapsed")
            self.term = None
            self._enter(Phase.ENDING)
        graceful = self.exit is not None and self.exit.reason == term.ended
        if not graceful:
            self.exit = Exit(term.ended or "")
        if not self.trouble.resting:
            self.trouble.failures = 0
        level = INFO if graceful else WARNING
        self._emit(level, "term ended", token=term.stamp.token, reason=term.ended)
        shared.term_log.note(term)
        try:
            await self._work.wait([work.end(term) for work in parts], shared.client.ttl)
        finally:
            self._enter(Phase.LEAVING)
        self.wake()

    async def _leave(self, ticket: Ticket) -> None:
        self._enter(Phase.LEAVING)
        await leave_queue(self.shared.client.store, ticket, self.exit.target if self.exit else None)
        if self.standing and self.exit and self.exit.reason == "resigned":
            await asyncio.sleep(REJOIN_DELAY)
        self._forget_ticket()

    def _forget_ticket(self) -> None:
        def rested() -> None:
            self.trouble.resting = False
            self.wake()

        self.ticket = self.exit = None
        if self.trouble.resting:
            delay = self.shared.client.ttl * min(1, 2 ** min(self.trouble.failures, 4) / 16)
            asyncio.get_running_loop().call_later(delay, rested)
        self._watch()
        self._enter(Phase.OUT)

    async def _retire(self, hold: HeldLease | None) -> None:
        if self.shared.roster.has_replacement(self) or not await self._find_stray_ticket(hold):
            self._watch()
            self.shared.roster.retire(self)

    async def _find_stray_ticket(self, hold: HeldLease | None) -> bool:
        """A join that went unanswered could still land, and block the queue. False if none can."""
        if not hold or hold is not self.unanswered_join:
            return False
        self._watch(Queue(self.name))
        for ticket in await self.shared.client.store.queue(self.name):
            if ticket.lease == hold.lease.id:
                # Ours until it is gone, or our replacement might lead on it meanwhile.
                self.ticket, self.hold = ticket, hold
                self._enter(Phase.LEAVING)
                self._stepper.wake()
        return True

    def _offset_moved(self, control: Any, ticket: Ticket) -> bool:
        if (offset := control.get("offset", 0)) == TicketInfo.of(ticket).offset:
            return False
        self.info = replace(self.info, offset=offset)
        self.step_down("token floor moved")
        return True

    def _stamp(self, ticket: Ticket, origin: str) -> Stamp:
        client, token = self.shared.client, ticket.token + TicketInfo.of(ticket).offset
        return Stamp(client.namespace, self.name, origin, token, client.runtime.new_id())

    def _watch(self, *topics: Topic) -> None:
        old, backend = self._watches, self.shared.client.store.backend
        self._watches = {t: old.pop(t) if t in old else backend.watch(t, self.wake) for t in topics}
        for stop in old.values():
            stop()

    def _emit(self, level: int, event: str, **fields: Any) -> None:
        if not self.info.shards:
            self.shared.client.events.emit(level, event, election=self.name, **fields)
