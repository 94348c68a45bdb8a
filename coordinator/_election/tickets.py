"""What a candidate writes on its ticket."""

import json
from dataclasses import dataclass

from coordinator._model import Leader
from coordinator.backend import Ticket

FEATURES = 1
"""1: as leader it honours cancels, reruns and timed pauses, and it honours a cordon."""


@dataclass(frozen=True, slots=True)
class TicketInfo:
    node: str
    priority: int = 0
    offset: int = 0
    """Added to the store's number to make the token. See `token-floor`."""
    shards: int = 0
    """On a ticket that says that a node takes shards: how many it thinks there are."""
    foreign: bool = False
    """Another program's ticket: it takes no requests, and does not rejoin if it is removed."""
    features: int = FEATURES
    host: str = ""
    """For a node with its default name: the name by which a cordon outlasts its restarts."""

    def encode(self) -> bytes:
        numbers = {"priority": self.priority, "offset": self.offset, "shards": self.shards}
        optional = {**numbers, "features": self.features, "host": self.host}
        fields = {"coordinator": 1, "node": self.node, **{k: v for k, v in optional.items() if v}}
        return json.dumps(fields, separators=(",", ":")).encode()

    @classmethod
    def of(cls, ticket: Ticket) -> "TicketInfo":
        text = ticket.value.decode(errors="replace")
        try:
            fields = json.loads(text)
            names = ("priority", "offset", "shards", "features")
            priority, offset, shards, features = (int(fields.get(name, 0)) for name in names)
            foreign, host = fields["coordinator"] != 1, str(fields.get("host", ""))
            return cls(str(fields["node"]), priority, offset, shards, foreign, features, host)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            return cls(text or ticket.key.rpartition("/")[2], foreign=True, features=0)


def holder(ticket: Ticket) -> Leader:
    info = TicketInfo.of(ticket)
    return Leader(info.node, ticket.token + info.offset)


def blocker(queue: list[Ticket], target: Ticket) -> Ticket | None:
    """The foreign ticket, if any, that a handover to `target` would have to remove."""
    return next((t for t in queue[: queue.index(target)] if TicketInfo.of(t).foreign), None)
