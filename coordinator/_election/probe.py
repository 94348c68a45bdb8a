"""Answering `doctor`, which asks every running coordinator for its clock and its TTL."""

from contextlib import suppress

from coordinator._election.lease import LeaseKeeper
from coordinator._errors import CoordinatorError
from coordinator._store import keys
from coordinator._store.client import Client


def answer_probes(client: Client, keeper: LeaseKeeper) -> None:
    """The asker writes `keys.PROBE` with an `id`, reads the replies, and deletes all of them."""
    answered = None

    async def answer() -> None:
        nonlocal answered
        probe, hold = await client.records.get(keys.PROBE), keeper.hold
        if not probe.record or not hold or probe.body.get("id") == answered:
            return
        answered = probe.body.get("id")
        old = await client.records.get(f"{keys.PROBE_REPLIES}/{hold.lease.id}")
        reply = {"id": answered, "node": client.node, "clock": client.wall_ms()}
        reply.update(asked=client.ttl, ttl=hold.lease.ttl)
        # Guarded by the request, so that no reply lands after the asker has cleaned up.
        await client.records.swap(old, reply, [probe.record])

    async def try_to_answer() -> None:
        with suppress(CoordinatorError):
            await client.store.within(answer())

    def wake() -> None:
        client.background.spawn(try_to_answer())

    client.store.backend.watch(keys.PROBE, wake)
