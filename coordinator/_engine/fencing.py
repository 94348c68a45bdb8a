"""Raising an election's fences, and naming the cause when one will not be raised."""

import asyncio
from typing import TYPE_CHECKING, Any

from coordinator._engine import keys
from coordinator._errors import StaleToken, Unavailable
from coordinator._model import Fence, Stamp
from coordinator.backend import Ticket

if TYPE_CHECKING:
    from coordinator._engine.engine import Engine

MAX_RAISING = 16
"""Calls into one fence at a time. A call that hangs keeps its place, so threads stay bounded."""


class Raiser:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._turns: dict[int, asyncio.Semaphore] = {}

    async def origin(self, election: str) -> Any:
        """The control record, with an origin in it."""
        engine = self._engine

        def with_origin(control: Any) -> Any:
            return (
                control if "origin" in control else {**control, "origin": engine.runtime.new_id()}
            )

        return (await engine.records.edit(keys.control(election), with_origin)).body

    async def raise_all(self, fences: tuple[Fence, ...], stamp: Stamp, ticket: Ticket) -> None:
        for fence in fences:
            stored = await self._raise(fence, stamp)
            if stored != stamp:
                await self._engine.store.within(self._explain(fence, stored, stamp, ticket))

    async def _raise(self, fence: Fence, stamp: Stamp) -> Stamp:
        engine = self._engine
        turn = self._turns.setdefault(id(fence), asyncio.Semaphore(MAX_RAISING))

        async def call() -> Stamp | Exception:
            async with turn:
                try:
                    stored: Stamp = await engine.runtime.call(fence.raise_to, stamp, engine.ttl)
                except Exception as error:
                    return error
                return stored

        # A raise that lands after we gave up harms nobody: a successor's token is higher still.
        calling = engine.background.spawn(call())
        limit = engine.ttl + engine.store.patience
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
        engine = self._engine
        # While we are still at the head, no later term of this store can have raised the fence.
        await engine.records.confirm(ticket)
        if stored.origin == stamp.origin:
            cause = "the store was rewound, as by restoring a snapshot"

            # Each new try would get a higher token, and in the end pass the fence with nobody
            # told that the store has lost data. A new origin makes the refusal stand.
            def disown(control: Any) -> Any:
                ours = (stamp.origin, stamp.token - ticket.token)
                if (control.get("origin"), control.get("offset", 0)) != ours:
                    return control
                return {**control, "origin": engine.runtime.new_id()}

            await engine.records.edit(keys.control(stamp.election), disown, ticket)
        else:
            cause = "the store was wiped, restored from a snapshot or replaced by another"
        raise StaleToken(
            f"{type(fence).__name__} holds token {stored.token} of election {stamp.election!r} "
            f"and refuses our {stamp.token}, because {cause}. If this store is now the right "
            f"one, run: coordinator token-floor {stamp.election} --fence URL"
        )
