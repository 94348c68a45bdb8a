"""JSON documents in the store, and compare-and-sets that survive a lost reply."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from coordinator._backoff import backoff
from coordinator._errors import ConfigError, NotLeader, Unavailable
from coordinator._store.rewinds import Age, Rewinds
from coordinator._store.store import Store
from coordinator.backend import Guard, Record, Ticket, Write

FORMAT = 1
MAX_WRITERS = 16

_encode = json.JSONEncoder(separators=(",", ":")).encode


class OutcomeUnknown(Unavailable):
    """A reply was lost, and later changes to the record have erased the evidence."""


class TicketGone(NotLeader):
    """The store refused a write, because the ticket that guards it has been removed."""


@dataclass(frozen=True, slots=True)
class Doc:
    """A record as it was read. The envelope around `body` is this module's."""

    key: str
    record: Record | None
    body: Any
    """A JSON object, empty if the record is missing. Writers keep the fields they do not know."""
    envelope: Mapping[str, Any]

    @property
    def age(self) -> Age:
        return Age(self.envelope.get("born", ""), self.envelope.get("serial", 0))

    @classmethod
    def of(cls, key: str, record: Record | None) -> "Doc":
        if record is None:
            return cls(key, None, {}, {})
        try:
            envelope = json.loads(record.value)
            if envelope["format"] <= FORMAT:
                return cls(key, record, envelope.pop("body"), envelope)
        except (ValueError, TypeError, KeyError):
            raise ConfigError(
                f"record {key!r} in the store was not written by coordinator: delete it, or "
                "use a namespace that nothing else writes to"
            ) from None
        raise ConfigError(
            f"record {key!r} has format {envelope['format']}, and this release reads up to "
            f"{FORMAT}: upgrade coordinator on this node"
        )


class Records:
    """Every method but `get_once` retries until the store answers, so callers bound them.

    A record lists its last few writers with the number of each one's last write, newest last.
    We have one write in flight to a key at a time, so that list tells whether it landed.
    """

    def __init__(self, store: Store, new_id: Callable[[], str], rewinds: Rewinds) -> None:
        self._store, self._rewinds = store, rewinds
        self._new_id = new_id
        self._writer = ""
        self._writes = 0
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def get(self, key: str) -> Doc:
        return await self._store.retry(lambda: self.get_once(key))

    async def get_once(self, key: str) -> Doc:
        before = self._rewinds.before(key)
        doc = Doc.of(key, await self._store.get(key))
        self._rewinds.saw(key, doc.age, before)
        return doc

    async def read(self, folder: str, limit: float | None = None) -> list[Doc]:
        """`limit` is for each try, where a large folder may take longer than the usual one."""
        store = self._store
        records = await store.retry(lambda: store.attempt(store.backend.read(folder), limit))
        return [Doc.of(record.key, record) for record in records]

    async def edit(
        self, key: str, change: Callable[[Any], Any], ticket: Ticket | None = None
    ) -> Doc:
        """Store `change(body)`, or delete the record if that is None. It must be idempotent."""
        unknown = None
        async with self._turn(key):
            while True:
                doc = await self.get(key)
                body = change(doc.body)
                if (doc.record is None) if body is None else (doc.record and body is doc.body):
                    return doc
                try:
                    if written := await self._swap(doc, body, [ticket] if ticket else []):
                        return written
                    if ticket:
                        await self.confirm(ticket)
                except OutcomeUnknown as error:
                    unknown = error
                except TicketGone as error:
                    # `TicketGone` would say that nothing was written.
                    raise unknown or error from None

    async def confirm(self, ticket: Ticket) -> None:
        if await self._store.retry(lambda: self._store.place(ticket)) is None:
            raise TicketGone(f"the ticket in election {ticket.election!r} is gone")

    async def swap(self, doc: Doc, body: Any, guards: Sequence[Guard] = ()) -> Doc | None:
        """Replace `doc` at most once. None means that this write has not landed and never will."""
        async with self._turn(doc.key):
            return await self._swap(doc, body, guards)

    def _turn(self, key: str) -> asyncio.Lock:
        return self._turns.get(key) or self._turns.setdefault(key, asyncio.Lock())

    async def _swap(self, doc: Doc, body: Any, guards: Sequence[Guard]) -> Doc | None:
        # Drawn late, since workers may be forked from a coordinator that has not started.
        self._writer = self._writer or self._new_id()[-12:]
        self._writes += 1
        mark = f"{self._writer}.{self._writes}"
        earlier = doc.envelope.get("writers", [])
        writers = [other for other in earlier if not other.startswith(self._writer)]
        envelope = {"format": FORMAT, "born": mark, **doc.envelope}
        envelope["writers"] = [*writers[1 - MAX_WRITERS :], mark]
        envelope["serial"] = envelope.get("serial", 0) + 1
        value = None if body is None else _encode({**envelope, "body": body}).encode()
        write = Write(doc.key, value, doc.record)

        # Sending it again is safe, since the version that it replaces never recurs.
        pauses, unsure = backoff(self._store.longest_pause), False
        while True:
            try:
                records = await self._store.commit([write], guards)
                break
            except Unavailable:
                unsure = True
                await asyncio.sleep(next(pauses))
        if records is not None:
            written = Doc(doc.key, records[0], body, envelope) if value else Doc.of(doc.key, None)
            self._rewinds.saw(doc.key, written.age)
            return written
        if not unsure:
            return None

        fresh = await self.get(doc.key)
        writers = fresh.envelope.get("writers", [])
        if mark in writers:
            return fresh
        # The oldest marks are dropped first, so ours was not if there is room, or an older is left.
        same_record = fresh.envelope.get("born") == envelope["born"]
        if same_record and (len(writers) < MAX_WRITERS or not set(writers).isdisjoint(earlier)):
            return None
        raise OutcomeUnknown(
            f"the reply to a write of {doc.key!r} was lost, and the record has since been deleted "
            "or much rewritten: read it to see whether the write landed"
        )
