"""Spreading a set of sibling elections over the live nodes.

Every node stands in every shard, so safety is that of any election, and no shard depends on this
policy for a leader. The nodes also stand in one more queue, which says who is alive, and keep one
record of who should own what. A node asks for the shards that are assigned to it.
"""

import asyncio
from contextlib import suppress
from logging import ERROR
from typing import TYPE_CHECKING, Any

from coordinator._decisions.card import Card, blocker
from coordinator._decisions.shards import assign
from coordinator._engine import keys
from coordinator._engine.election import Candidate
from coordinator._engine.handover import ask_to_lead, hold_off
from coordinator._errors import ConfigError, CoordinatorError
from coordinator.backend import Queue, Ticket, Topic

if TYPE_CHECKING:
    from coordinator._engine.engine import Engine

MAX_SHARDS = 4096


class ShardSet:
    def __init__(self, engine: "Engine", name: str, shards: list[Candidate]) -> None:
        self._engine, self._name, self._shards = engine, name, shards
        card = Card("", shards=len(shards))
        self._member = Candidate(engine, name + keys.MEMBERS, card)
        self._owners: list[str | None] = [None] * len(shards)
        self._moved = [0.0] * len(shards)
        """When we saw each shard's assignment change."""
        self._asked = [0.0] * len(shards)
        self._joined: tuple[Ticket, float] | None = None
        self._refusal: ConfigError | None = None
        self._next_pass: asyncio.Task[bool] | None = None
        self._passing = asyncio.Lock()
        self._woken = asyncio.Event()
        self._member.on_join = self._woken.set
        for shard in shards:
            shard.usher, shard.benched = self._usher, True

    def start(self) -> None:
        for candidate in (self._member, *self._shards):
            self._engine.stand(candidate)
        self._engine.background.spawn(self._balance())

    async def _balance(self) -> None:
        engine = self._engine
        topics: list[Topic] = [Queue(self._member.name), keys.shards(self._name)]
        watches = [engine.store.backend.watch(topic, self._woken.set) for topic in topics]
        stale = True
        while any(shard.standing for shard in self._shards):
            if stale:
                stale = not await self._refresh()
            with suppress(CoordinatorError):
                await engine.store.within(self._ask())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), engine.ttl / 8)
            stale = stale or self._woken.is_set()
            self._woken.clear()
        self._member.withdraw("left")
        for stop in watches:
            stop()

    async def _refresh(self) -> bool:
        """Callers that come together share one pass, which begins after they asked."""

        async def one_pass() -> bool:
            async with self._passing:
                self._next_pass = None
                with suppress(CoordinatorError):
                    return await self._engine.store.within(self._reassign())
                return False

        self._next_pass = self._next_pass or self._engine.background.spawn(one_pass())
        return await asyncio.shield(self._next_pass)

    async def _reassign(self) -> bool:
        """Bring the assignment into line with who is alive. True if we are part of it."""
        engine, ticket = self._engine, self._member.ticket
        if ticket is None:
            return False
        doc = await engine.records.get(keys.shards(self._name))
        # Read second, so that a member of the record who is missing here has really gone.
        queue = await engine.store.queue(self._member.name)
        if ticket not in queue or not self._admit(Card.of(queue[0])):
            return False
        live = {other.lease for other in queue}
        members = [lease for lease in doc.body.get("members", []) if lease in live]
        if not self._joined or self._joined[0] != ticket:
            self._joined = (ticket, engine.runtime.now())
        # A newcomer waits a TTL, so that a crash-looping node moves nothing.
        proven = engine.runtime.now() >= self._joined[1] + engine.ttl
        if ticket.lease not in members and (proven or not members):
            members.append(ticket.lease)
        owners = assign(self._read_owners(doc.body), members)
        numbers = {lease: number for number, lease in enumerate(members)}
        body = {**doc.body, "members": members, "owners": [numbers[o or ""] for o in owners]}
        written = body == doc.body or await engine.records.swap(doc, body, [ticket])
        if not written:
            owners = self._read_owners((await engine.records.get(doc.key)).body)
        for index, owner in enumerate(owners):
            if owner != self._owners[index]:
                self._owners[index], self._moved[index] = owner, engine.runtime.now()
        return bool(written) and ticket.lease in members

    def _read_owners(self, body: Any) -> list[str | None]:
        if len(body.get("owners", ())) != len(self._shards):
            return [None] * len(self._shards)
        return [body["members"][number] for number in body["owners"]]

    def _admit(self, senior: Card) -> bool:
        """Stand in the shards only while the longest-standing node agrees on their count."""
        engine, error = self._engine, None
        if senior.shards != len(self._shards):
            error = ConfigError(
                f"shards {self._name!r} have count {len(self._shards)} here, but {senior.shards} "
                f"on node {senior.node!r}: use one count, or stop every node to change it"
            )
            if not self._refusal:
                engine.events.emit(ERROR, "cannot stand", election=self._name, error=str(error))
            self._member.fail("another count", error)
        for shard in self._shards:
            if error or shard.benched:
                shard.problem = error
                shard.bench(error is not None)
        if not error:
            engine.accept(self._shards[0])
        elif not self._shards[0].has_stood:
            engine.refuse(error, self._shards[0])
        self._refusal = error
        return error is None

    async def _ask(self) -> None:
        engine, hold, now = self._engine, self._engine.keeper.hold, self._engine.runtime.now()

        async def ask(index: int, ticket: Ticket) -> None:
            self._asked[index] = now
            await ask_to_lead(
                engine, await engine.store.queue(ticket.election), ticket, "rebalance"
            )

        wanted = [
            ask(index, shard.ticket)
            for index, shard in enumerate(self._shards)
            if hold and self._owners[index] == hold.lease.id and shard.ticket and shard.settled
            if now >= self._asked[index] + hold_off(shard, 0.5)
        ]
        await asyncio.gather(*wanted, return_exceptions=True)

    async def _usher(self, shard: Candidate) -> Ticket | None:
        """A shard that has just lost its owner goes straight to the new one: one move, not two."""
        engine, index = self._engine, int(shard.name.rpartition("@")[2])
        await self._refresh()
        owner = self._owners[index]
        settled = engine.runtime.now() > self._moved[index] + engine.ttl / 2
        if settled or shard.ticket is None or owner == shard.ticket.lease:
            return None
        try:
            queue = await engine.store.queue(shard.name)
        except CoordinatorError:
            return None
        target = next((ticket for ticket in queue[1:] if ticket.lease == owner), None)
        return None if target is None or blocker(queue, target) else target
