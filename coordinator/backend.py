"""The contract between the engine and a store: leases, tickets and versioned records.

A back end knows nothing of terms, tasks or fences. It is registered under its URL scheme in the
entry-point group `coordinator.backends`, and held to `coordinator.testing.conformance`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from coordinator._address import Address, Endpoint
from coordinator._backoff import backoff
from coordinator._errors import CoordinatorError, how_to_install
from coordinator._model import check_name, printable

__all__ = [
    "MAX_BATCH",
    "MAX_BYTES",
    "Address",
    "Backend",
    "Change",
    "Endpoint",
    "Finding",
    "Guard",
    "Join",
    "Layout",
    "Lease",
    "LeaseLost",
    "Leave",
    "Place",
    "Queue",
    "Record",
    "Ticket",
    "Topic",
    "Write",
    "backoff",
    "check_name",
    "how_to_install",
    "printable",
]

MAX_BATCH = 100
"""No call carries more items than this. For `commit`, that is changes and guards together."""

MAX_BYTES = 512 * 1024
"""No call carries more bytes of values than this."""

Layout: TypeAlias = Literal["default", "curator"]


class LeaseLost(CoordinatorError):
    """The store no longer knows the lease, and never will again."""


@dataclass(frozen=True, slots=True)
class Lease:
    id: str
    """Letters and digits, unique within the store."""
    ttl: float
    """Seconds really granted."""
    secret: str = field(default="", repr=False)
    """Whatever another process needs, besides `id`, to revoke the lease."""


@dataclass(frozen=True, slots=True)
class Join:
    election: str
    value: bytes
    layout: Layout = "default"
    """Whose naming the ticket follows, where a store has several. All share one queue."""


@dataclass(frozen=True, slots=True)
class Ticket:
    """A place in an election's queue. It is named exactly by key *and* token."""

    election: str
    key: str
    token: int
    """Positive, and higher than that of every earlier ticket in the election."""
    lease: str
    value: bytes


@dataclass(frozen=True, slots=True)
class Place:
    """Where a live ticket stands."""

    behind: Ticket | None
    """The ticket just ahead of it, or None at the head."""


@dataclass(frozen=True, slots=True)
class Record:
    key: str
    """A folder and a name, joined by '/'. Each part matches `[A-Za-z0-9_@%~-][A-Za-z0-9_@%~.-]*`,
    the whole has at most 1,024 characters, and no record's key is also a folder."""
    value: bytes
    version: Hashable
    """Opaque. It never recurs for a key, even after a deletion, and any connection can use it."""


@dataclass(frozen=True, slots=True)
class Write:
    """Set a record, or delete it with None. Every write is a compare-and-set."""

    key: str
    value: bytes | None
    replaces: Record | None
    """The record as it must still be, or None if it must be missing (never for a deletion)."""


@dataclass(frozen=True, slots=True)
class Leave:
    """Remove a ticket, which must still be there. It need not be our own."""

    ticket: Ticket


@dataclass(frozen=True, slots=True)
class Queue:
    """As a topic: any ticket joining or leaving the election."""

    election: str


@dataclass(frozen=True, slots=True)
class Finding:
    """One line of `coordinator doctor`."""

    check: str
    level: Literal["ok", "warning", "error"]
    detail: str
    advice: str = ""


Change: TypeAlias = Write | Leave

Guard: TypeAlias = Ticket | Record
"""Holds while that very ticket, or that version of the record, is in the store."""

Topic: TypeAlias = Ticket | Queue | str
"""A ticket's removal, any change to a queue, or any change to the record with that key."""


class Backend(ABC):
    """One coordinator's connection to one namespace of a store.

    The constructor takes an `Address`, checks it, and does no I/O. Everything else is called on
    one event loop, concurrently, must not block that loop, and may be cancelled at any await: the
    engine sets the time limits and does the retrying. Reads are linearizable. Calls that take a
    sequence answer in the same order.

    Driver exceptions stop here. A call raises `Unavailable`, naming the endpoint, if trying again
    may help, and `ConfigError` if a person must act (refused credentials, say).
    """

    namespace: str
    _sqlite_file: Path | None = None
    """No fence may share it: SQLite has one writer, so a transaction would block renewals."""

    @abstractmethod
    async def grant(self, ttl: float) -> Lease:
        """Start a lease. The engine holds one at a time, and gives up the last one first."""

    @abstractmethod
    async def renew(self, lease: Lease) -> None:
        """Return only once a quorum will keep the lease for its TTL from when this was *called*.

        Raises `LeaseLost`; a renewal revives nothing. It must not queue behind other calls. It is
        given all the time that the lease has left, so when a member or connection is silent for
        about an eighth of the TTL, try another, and move other calls and watches there too.
        """

    @abstractmethod
    async def revoke(self, lease: Lease) -> None:
        """End the lease and its tickets, if it still lives, whichever process it was granted to."""

    @abstractmethod
    async def join(self, lease: Lease, joins: Sequence[Join]) -> list[Ticket]:
        """Add a ticket to the back of each election, or return the one that the lease has there.

        Raises `LeaseLost`.
        """

    @abstractmethod
    async def places(self, tickets: Sequence[Ticket]) -> list[Place | None]:
        """Where each ticket stands, or None if it is gone. Long queues should cost no more."""

    @abstractmethod
    async def queue(self, election: str) -> list[Ticket]:
        """Every ticket, other programs' included, head first."""

    @abstractmethod
    async def elections(self) -> list[str]:
        """The elections that have a ticket, sorted."""

    @abstractmethod
    async def get(self, keys: Sequence[str]) -> list[Record | None]:
        """The record under each key, or None."""

    @abstractmethod
    async def read(self, folder: str) -> list[Record]:
        """The records directly in a folder, sorted by key. They need not be one snapshot."""

    @abstractmethod
    async def commit(
        self, changes: Sequence[Change], guards: Sequence[Guard]
    ) -> list[Record | None] | None:
        """Make all the changes, or none and return None if a guard or a change's condition fails.

        Returns each change's new record (None for a removal). No key or ticket appears twice
        among changes and guards, and there is at least one change. None means that this call
        changed nothing, so after a lost reply raise `Unavailable`; never send it again.
        """

    @abstractmethod
    def watch(self, topic: Topic, wake: Callable[[], None]) -> Callable[[], None]:
        """Start watching, without waiting, and return a function that stops it.

        `wake` is called on the loop, never from within this call: once the watch is in place,
        after each later change, and whenever changes may have been missed. The caller then reads,
        so a needless wake is harmless and a missed one is not. A watch outlives reconnects and
        leases. Several may have the same topic. An idle watch must cost no requests of its own.
        """

    @abstractmethod
    async def erase(self) -> None:
        """Remove every trace of the namespace. Drills clean up with this."""

    @abstractmethod
    async def close(self) -> None:
        """Release connections and threads promptly, even with the store down."""

    async def inspect(self) -> list[Finding]:
        """Check members, quorum and settings, for `coordinator doctor`."""
        return []
