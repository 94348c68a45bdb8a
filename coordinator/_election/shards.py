"""Spreading a set of sibling elections over the live nodes.

Every node stands in every shard, so safety is that of any election, and no shard depends on this
policy for a leader. The nodes also stand in one more queue, which says who is alive, and keep one
record of who should own what. A node asks for the shards that are assigned to it.
"""

import asyncio
from contextlib import suppress
from logging import ERROR
from typing import Any

from coordinator._election.candidate import Candidate, Shared
from coordinator._election.handover import ask_to_lead
from coordinator._election.priority import hold_off
from coordinator._election.shard_owners import assign
from coordinator._election.tickets import TicketInfo, blocker
from coordinator._errors import ConfigError, CoordinatorError
from coordinator._store import keys
from coordinator.backend import Queue, Ticket, Topic

MAX_SHARDS = 4096


class ShardSet:
    def __init__(self, shared: Shared, name: str, shards: list[Candidate]) -> None:
        self._client, self._roster, self._keeper = shared.client, shared.roster, shared.keeper
        self._name, self._shards = name, shards
        info = TicketInfo("", shards=len(shards))
        self._member = Candidate(shared, name + keys.MEMBERS, info)
        self._owners: list[str | None] = [None] * len(shards)
        self._moved = [0.0] * len(shards)
        """When we saw each shard's assignment change."""
        self._asked = [0.0] * len(shards)
        self._joined: tuple[Ticket, float] | None = None
        self._refusal: ConfigError | None = None
        self._next_pass: asyncio.Task[bool] | None = None
        self._passing = asyncio.Lock()
        self._woken = asyncio.Event()
        self._member.hooks.joined = self._woken.set
        for shard in shards:
            shard.hooks.better_leader, shard.suspended = self._new_owner, True

    def start(self) -> None:
        for candidate in (self._member, *self._shards):
            self._roster.stand(candidate)
        self._client.background.spawn(self._balance())

    async def _balance(self) -> None:
        client = self._client
        topics: list[Topic] = [Queue(self._member.name), keys.shards(self._name)]
        watches = [client.store.backend.watch(topic, self._woken.set) for topic in topics]
        stale = True
        while any(shard.standing for shard in self._shards):
            if stale:
                stale = not await self._refresh()
            with suppress(CoordinatorError):
                await client.store.within(self._ask())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), client.ttl / 8)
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
                    return await self._client.store.within(self._reassign())
                return False

        self._next_pass = self._next_pass or self._client.background.spawn(one_pass())
        return await asyncio.shield(self._next_pass)

    async def _reassign(self) -> bool:
        """Bring the assignment into line with who is alive. True if we are part of it."""
        client, ticket = self._client, self._member.ticket
        if ticket is None:
            return False
        doc = await client.records.get(keys.shards(self._name))
        # Read second, so that a member of the record who is missing here has really gone.
        queue = await client.store.queue(self._member.name)
        if ticket not in queue or not self._admit(TicketInfo.of(queue[0])):
            return False
        live = {other.lease for other in queue}
        members = [lease for lease in doc.body.get("members", []) if lease in live]
        if not self._joined or self._joined[0] != ticket:
            self._joined = (ticket, client.runtime.now())
        # A newcomer waits a TTL, so that a crash-looping node moves nothing.
        proven = client.runtime.now() >= self._joined[1] + client.ttl
        if ticket.lease not in members and (proven or not members):
            members.append(ticket.lease)
        owners = assign(self._read_owners(doc.body), members)
        numbers = {lease: number for number, lease in enumerate(members)}
        body = {**doc.body, "members": members, "owners": [numbers[o or ""] for o in owners]}
        written = body == doc.body or await client.records.swap(doc, body, [ticket])
        if not written:
            owners = self._read_owners((await client.records.get(doc.key)).body)
        for index, owner in enumerate(owners):
            if owner != self._owners[index]:
                self._owners[index], self._moved[index] = owner, client.runtime.now()
        return bool(written) and ticket.lease in members

    def _read_owners(self, body: Any) -> list[str | None]:
        if len(body.get("owners", ())) != len(self._shards):
            return [None] * len(self._shards)
        return [body["members"][number] for number in body["owners"]]

    def _admit(self, senior: TicketInfo) -> bool:
        """Stand in the shards only while the longest-standing node agrees on their count."""
        client, error = self._client, None
        if senior.shards != len(self._shards):
            error = ConfigError(
                f"shards {self._name!r} have count {len(self._shards)} here, but {senior.shards} "
                f"on node {senior.node!r}: use one count, or stop every node to change it"
            )
            if not self._refusal:
                client.events.emit(ERROR, "cannot stand", election=self._name, error=str(error))
            self._member.fail("another count", error)
        for shard in self._shards:
            if error or shard.suspended:
                shard.trouble.error = error
                shard.suspend(error is not None)
        if not error:
            self._roster.accept(self._shards[0])
        elif not self._shards[0].has_stood:
            self._roster.refuse(error, self._shards[0])
        self._refusal = error
        return error is None

    async def _ask(self) -> None:
        client, hold, now = self._client, self._keeper.hold, self._client.runtime.now()

        async def ask(index: int, ticket: Ticket) -> None:
            self._asked[index] = now
            await ask_to_lead(
                client, await client.store.queue(ticket.election), ticket, "rebalance"
            )

        wanted = [
            ask(index, shard.ticket)
            for index, shard in enumerate(self._shards)
            if hold and self._owners[index] == hold.lease.id and shard.ticket and shard.settled
            if now >= self._asked[index] + hold_off(shard, 0.5)
        ]
        await asyncio.gather(*wanted, return_exceptions=True)

    async def _new_owner(self, shard: Candidate) -> Ticket | None:
        """A shard that has just lost its owner goes straight to the new one: one move, not two."""
        client, index = self._client, int(shard.name.rpartition("@")[2])
        await self._refresh()
        owner = self._owners[index]
        settled = client.runtime.now() > self._moved[index] + client.ttl / 2
        if settled or shard.ticket is None or owner == shard.ticket.lease:
            return None
        try:
            queue = await client.store.queue(shard.name)
        except CoordinatorError:
            return None
        target = next((ticket for ticket in queue[1:] if ticket.lease == owner), None)
        return None if target is None or blocker(queue, target) else target
