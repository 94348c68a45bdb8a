"""Moving leadership on purpose. Nobody jumps the queue, or tokens would go backwards."""

from coordinator._election.control import Handover
from coordinator._election.tickets import blocker
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._store.store import Store
from coordinator.backend import MAX_BATCH, Leave, Ticket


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


async def ask_to_lead(client: Client, queue: list[Ticket], ticket: Ticket, reason: str) -> None:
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

    await client.records.edit(keys.control(ticket.election), ask, ticket)
