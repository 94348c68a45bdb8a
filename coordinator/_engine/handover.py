"""Moving leadership on purpose. Nobody jumps the queue, or tokens would go backwards."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from coordinator._decisions.card import Card, blocker
from coordinator._decisions.control import Handover
from coordinator._engine import keys
from coordinator._engine.store import Store
from coordinator._errors import CoordinatorError
from coordinator.backend import MAX_BATCH, Leave, Ticket

if TYPE_CHECKING:
    from coordinator._engine.election import Candidate
    from coordinator._engine.engine import Engine

HOLD_OFF = 2
"""TTLs for which a candidate must have stood before its priority counts."""


async def leave_queue(store: Store, own: Ticket, target: Ticket | None) -> None:
    """Remove our ticket, and first those between it and `target`. Their owners rejoin."""
    while target:
        queue = await store.queue(own.election)
        if queue[:1] != [own] or target not in queue or blocker(queue, target):
            break
        between = queue[1 : queue.index(target)]
        if not between:
            break
        await store.commit(
            [Leave(t) for t in between[: MAX_BATCH - 2]], removal_guards(own, target)
        )
    await store.commit([Leave(own)])


def removal_guards(own: Ticket, target: Ticket) -> list[Ticket]:
    # Without our own ticket as a guard, a stalled ex-leader would evict its live successor.
    return [own, target]


async def ask_to_lead(engine: "Engine", queue: list[Ticket], ticket: Ticket, reason: str) -> None:
    """Ask the head of `queue` to hand over to `ticket`, unless it has a request it can meet."""
    if ticket not in queue[1:] or blocker(queue, ticket):
        return
    request: Handover = {"leader": queue[0].token, "target": ticket.token, "reason": reason}
    targets = [None, *(t.token for t in queue if not blocker(queue, t))]

    def ask(control: dict[str, Handover]) -> dict[str, Handover]:
        old = control.get("handover")
        if old and old["leader"] == request["leader"] and old["target"] in targets:
            return control
        return {**control, "handover": request}

    await engine.records.edit(keys.control(ticket.election), ask, ticket)


def hold_off(candidate: "Candidate", ttls: float) -> float:
    """Longer after each failure to lead, so that a sick node does not keep taking over."""
    return candidate.engine.ttl * ttls * (1 << min(candidate.failures, 6))


class Priorities:
    """A candidate that outranks the leader asks for a handover, once it has stood for a while.

    If anybody outranks the leader, then the first of the highest rank also outranks its own
    predecessor. So only such candidates ever look at the whole queue.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._looking: dict[Ticket, None] = {}

    def consider(self, candidate: "Candidate", ticket: Ticket, ahead: Ticket) -> None:
        if ticket not in self._looking and Card.of(ahead).priority < candidate.card.priority:
            self._looking[ticket] = None
            self._engine.background.spawn(self._look(candidate, ticket))

    async def _look(self, candidate: "Candidate", ticket: Ticket) -> None:
        engine = self._engine
        await asyncio.sleep(hold_off(candidate, HOLD_OFF))
        deferred = 0
        while candidate.ticket is ticket and candidate.settled:
            with suppress(CoordinatorError):
                queue = await engine.store.queue(ticket.election)
                ranks, ours = [Card.of(other).priority for other in queue], candidate.card.priority
                deferred = deferred + 1 if ranks and ranks[0] < ours else 0
                # A higher rank gets time to ask first, but it may be crash-looping and never ask.
                if deferred and (max(ranks) == ours or deferred > HOLD_OFF + 1):
                    await engine.store.within(ask_to_lead(engine, queue, ticket, "priority"))
            await asyncio.sleep(engine.ttl)
        del self._looking[ticket]
