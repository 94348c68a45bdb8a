"""What a candidate writes on its ticket."""

import json
from dataclasses import dataclass

from coordinator._model import Leader
from coordinator.backend import Ticket


@dataclass(frozen=True, slots=True)
class Card:
    node: str
    priority: int = 0
    offset: int = 0
    """Added to the store's number to make the token. See `token-floor`."""
    shards: int = 0
    """On a ticket that says that a node takes shards: how many it thinks there are."""
    foreign: bool = False
    """Another program's ticket: it takes no requests, and does not rejoin if it is removed."""

    def encode(self) -> bytes:
        numbers = {"priority": self.priority, "offset": self.offset, "shards": self.shards}
        fields = {"coordinator": 1, "node": self.node, **{k: n for k, n in numbers.items() if n}}
        return json.dumps(fields, separators=(",", ":")).encode()

    @classmethod
    def of(cls, ticket: Ticket) -> "Card":
        text = ticket.value.decode(errors="replace")
        try:
            fields = json.loads(text)
            numbers = (int(fields.get(name, 0)) for name in ("priority", "offset", "shards"))
            priority, offset, shards = numbers
            return cls(str(fields["node"]), priority, offset, shards, fields["coordinator"] != 1)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            return cls(text or ticket.key.rpartition("/")[2], foreign=True)


def holder(ticket: Ticket) -> Leader:
    card = Card.of(ticket)
    return Leader(card.node, ticket.token + card.offset)


def blocker(queue: list[Ticket], target: Ticket) -> Ticket | None:
    """The foreign ticket, if any, that a handover to `target` would have to remove."""
    return next((t for t in queue[: queue.index(target)] if Card.of(t).foreign), None)
