"""Priority: it only asks for a handover, so it cannot make two leaders."""

import asyncio
from contextlib import suppress

from coordinator._election.candidate import Candidate
from coordinator._election.handover import ask_to_lead
from coordinator._election.tickets import TicketInfo
from coordinator._errors import CoordinatorError
from coordinator._store.client import Client
from coordinator.backend import Ticket

HOLD_OFF = 2
"""TTLs for which a candidate must have stood before its priority counts."""


def hold_off(candidate: Candidate, ttls: float) -> float:
    """Longer after each failure to lead, so that a sick node does not keep taking over."""
    return candidate.shared.client.ttl * ttls * (1 << min(candidate.trouble.failures, 6))


class Priorities:
    """A candidate that outranks the leader asks for a handover, once it has stood for a while.

    If anybody outranks the leader, then the first of the highest rank also outranks its own
    predecessor. So only such candidates ever look at the whole queue.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._looking: dict[Ticket, None] = {}

    def consider(self, candidate: Candidate, ticket: Ticket, ahead: Ticket) -> None:
        if ticket not in self._looking and TicketInfo.of(ahead).priority < candidate.info.priority:
            self._looking[ticket] = None
            self._client.background.spawn(self._look(candidate, ticket))

    async def _look(self, candidate: Candidate, ticket: Ticket) -> None:
        client, ours = self._client, candidate.info.priority
        await asyncio.sleep(hold_off(candidate, HOLD_OFF))
        deferred = 0
        while candidate.ticket is ticket and candidate.settled:
            with suppress(CoordinatorError):
                queue = await client.store.queue(ticket.election)
                ranks = [TicketInfo.of(other).priority for other in queue]
                deferred = deferred + 1 if ranks and ranks[0] < ours else 0
                # A higher rank gets time to ask first, but it may be crash-looping and never ask.
                if deferred and (max(ranks) == ours or deferred > HOLD_OFF + 1):
                    await client.store.within(ask_to_lead(client, queue, ticket, "priority"))
            await asyncio.sleep(client.ttl)
        del self._looking[ticket]
