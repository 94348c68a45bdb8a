"""Answering `doctor`, which asks every running coordinator for its clock and its TTL."""

from contextlib import suppress
from typing import TYPE_CHECKING

from coordinator._engine import keys
from coordinator._errors import CoordinatorError

if TYPE_CHECKING:
    from coordinator._engine.engine import Engine


def answer_probes(engine: "Engine") -> None:
    """The asker writes `keys.PROBE` with an `id`, reads the replies, and deletes all of them."""
    answered = None

    async def answer() -> None:
        nonlocal answered
        probe, hold = await engine.records.get(keys.PROBE), engine.keeper.hold
        if not probe.record or not hold or probe.body.get("id") == answered:
            return
        answered = probe.body.get("id")
        old = await engine.records.get(f"{keys.PROBE_REPLIES}/{hold.lease.id}")
        reply = {"id": answered, "node": engine.node, "clock": engine.wall_ms()}
        reply.update(asked=engine.ttl, ttl=hold.lease.ttl)
        # Guarded by the request, so that no reply lands after the asker has cleaned up.
        await engine.records.swap(old, reply, [probe.record])

    async def try_to_answer() -> None:
        with suppress(CoordinatorError):
            await engine.store.within(answer())

    def wake() -> None:
        engine.background.spawn(try_to_answer())

    engine.store.backend.watch(keys.PROBE, wake)
