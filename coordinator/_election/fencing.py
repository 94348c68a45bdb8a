"""Raising an election's fences, and naming the cause when one will not be raised."""

import asyncio
from contextlib import suppress
from typing import Any

from coordinator._errors import CoordinatorError, StaleToken, Unavailable
from coordinator._model import Fence, Stamp
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator.backend import Ticket

MAX_RAISING = 16
"""Calls into one fence at a time. A call that hangs keeps its place, so threads stay bounded."""


def unblocked(control: Any) -> Any:
    """Without the note, left for `status` and `doctor`, that a fence refuses this store."""
    if "blocked" not in control:
        return control
    return {field: value for field, value in control.items() if field != "blocked"}


async def with_origin(client: Client, election: str) -> Any:
    """The control record, which is given an origin if it has none."""

    def add(control: Any) -> Any:
        return control if "origin" in control else {**control, "origin": client.runtime.new_id()}

    return (await client.records.edit(keys.control(election), add)).body


class FenceRaiser:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._turns: dict[int, asyncio.Semaphore] = {}

    async def raise_all(self, fences: tuple[Fence, ...], stamp: Stamp, ticket: Ticket) -> Stamp:
        """Returns the stamp that every fence now holds."""
        for fence in fences:
            stored = await self._raise(fence, stamp)
            if stored != stamp:
                await self._client.store.within(self._explain(fence, stored, stamp, ticket))
        return stamp

    async def unblock(self, ticket: Ticket) -> None:
        """A term has begun, so no fence stands in the way."""
        client, key = self._client, keys.control(ticket.election)
        with suppress(CoordinatorError):
            await client.store.within(client.records.edit(key, unblocked, ticket))

    async def _raise(self, fence: Fence, stamp: Stamp) -> Stamp:
        client = self._client
        turn = self._turns.setdefault(id(fence), asyncio.Semaphore(MAX_RAISING))

        async def call() -> Stamp | Exception:
            async with turn:
                try:
                    stored: Stamp = await client.runtime.call(fence.raise_to, stamp, client.ttl)
                except Exception as error:
                    return error
                return stored

        # A raise that lands after we gave up harms nobody: a successor's token is higher still.
        calling = client.background.spawn(call())
        limit = client.ttl + client.store.patience
        try:
            await asyncio.wait([calling], timeout=limit)
            if not calling.done():
                raise Unavailable(f"{type(fence).__name__} was not raised within {limit:.3g}s")
        finally:
            calling.cancel()
        if isinstance(result := calling.result(), Exception):
            raise result
        return result

    async def _explain(self, fence: Fence, stored: Stamp, stamp: Stamp, ticket: Ticket) -> None:
        client = self._client
        # While we are still at the head, no later term of this store can have raised the fence.
        await client.records.confirm(ticket)
        rewound, offset = stored.origin == stamp.origin, stamp.token - ticket.token
        blocked = {"fence": type(fence).__name__, "token": stored.token, "offset": offset}

        def note(control: Any) -> Any:
            if (control.get("origin"), control.get("offset", 0)) != (stamp.origin, offset):
                return control
            # Each new try would get a higher token, and in the end pass the fence with nobody
            # told that the store has lost data. A new origin makes the refusal stand.
            if rewound:
                return {**control, "blocked": blocked, "origin": client.runtime.new_id()}
            return control if control.get("blocked") == blocked else {**control, "blocked": blocked}

        await client.records.edit(keys.control(stamp.election), note, ticket)
        # Refused candidates hold no ticket, and `status` finds such an election by this record.
        await client.records.edit(keys.terms(stamp.election), lambda log: log)
        if rewound:
            cause = "the store was rewound, as by restoring a snapshot"
        else:
            cause = "the store was wiped, restored from a snapshot or replaced by another"
        raise StaleToken(
            f"{type(fence).__name__} holds token {stored.token} of election {stamp.election!r} "
            f"and refuses our {stamp.token}, because {cause}. If this store is now the right "
            f"one, run: coordinator token-floor {stamp.election} --fence URL"
        )
