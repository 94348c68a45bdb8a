"""How a back end fails, seen through a relay that stands for the network."""

import asyncio
import contextlib
import time

import pytest

from coordinator._errors import Unavailable
from coordinator._servers.relay import Relay
from coordinator.backend import Address, Backend, Queue, Write
from coordinator.testing.conformance._harness import (
    LONG,
    PATIENCE,
    SHORT,
    Harness,
    Watcher,
    cases,
    hears_lease_lost,
    join,
    open_url,
    put,
    until,
)


def _relayed(harness: Harness) -> tuple[Backend, Relay]:
    url = harness.store(harness.namespace)
    assert isinstance(url, str), "NetworkConformance needs store_at to give URLs"
    endpoints = Address.parse(url).endpoints(0)
    relay = harness.cleanup.enter_context(Relay(*((each.host, each.port) for each in endpoints)))
    hosts = ",".join(map(str, endpoints))
    assert hosts in url, "NetworkConformance needs each host's port in the URL"
    backend = open_url(url.replace(hosts, ",".join(f"127.0.0.1:{p}" for p in relay.ports), 1))
    harness.cleanup.push_async_callback(backend.close)
    harness.cleanup.callback(relay.heal)
    return backend, relay


async def _recovered(backend: Backend) -> None:
    await until(lambda: backend.get(["f/k"]), "the back end to reconnect")


@cases
class NetworkCases:
    async def test_the_constructor_does_no_io(self, harness: Harness) -> None:
        backend, relay = _relayed(harness)
        relay.cut()
        await harness.connect().elections()
        assert relay.hindered == 0
        await backend.close()

    async def test_a_refused_connection_is_unavailable_and_named(self, harness: Harness) -> None:
        backend, relay = _relayed(harness)
        relay.refuse()
        named = "|".join(map(str, relay.ports))
        for call in (backend.elections, lambda: backend.grant(SHORT), lambda: backend.get(["f/k"])):
            with pytest.raises(Unavailable, match=named):
                await asyncio.wait_for(call(), PATIENCE)
        relay.heal()
        await _recovered(backend)

    async def test_a_silent_store_blocks_neither_cancelling_nor_closing(
        self, harness: Harness
    ) -> None:
        backend, relay = _relayed(harness)
        lease = await backend.grant(LONG)
        ticket = await join(backend, lease)
        await Watcher(backend, ticket).woken()
        relay.cut()
        began = time.monotonic()
        calls = (
            backend.renew(lease),
            backend.places([ticket]),
            backend.queue("e"),
            backend.get(["f/k"]),
            backend.commit([Write("f/k", b"v", None)], [ticket]),
        )
        ends = await asyncio.gather(
            *(asyncio.wait_for(call, 0.3) for call in calls), return_exceptions=True
        )
        assert all(isinstance(end, TimeoutError | Unavailable) for end in ends), ends
        await backend.close()
        assert time.monotonic() - began < LONG / 3

    async def test_a_lease_expires_behind_a_partition_and_not_early(self, harness: Harness) -> None:
        backend, relay = _relayed(harness)
        onlooker = harness.connect()
        await onlooker.elections()
        lease = await backend.grant(SHORT)
        old = await join(backend, lease)
        promised = time.monotonic() + lease.ttl
        await backend.renew(lease)
        relay.cut()
        await Watcher(onlooker, old).sees(lambda: onlooker.places([old]), [None])
        assert time.monotonic() >= promised
        relay.heal()
        await hears_lease_lost(backend, lease)
        assert await onlooker.queue("e") == []
        await _recovered(backend)
        assert (await join(backend, await backend.grant(LONG))).token > old.token

    async def test_a_lease_and_a_watch_outlive_a_reconnect(self, harness: Harness) -> None:
        backend, relay = _relayed(harness)
        lease = await backend.grant(LONG)
        ticket = await join(backend, lease)
        watcher, writer = await Watcher(backend, "f/k").woken(), harness.connect()
        relay.refuse()
        record = await put(writer, "f/k", b"unseen")
        relay.heal()
        await watcher.sees(lambda: backend.get(["f/k"]), [record])
        record = await put(writer, "f/k", b"later", record)
        await watcher.sees(lambda: backend.get(["f/k"]), [record])

        async def renewed() -> bool:
            await backend.renew(lease)
            return await backend.queue("e") == [ticket]

        await until(renewed, "a renewal after the reconnect")

    async def test_a_lost_reply_is_never_taken_for_a_refusal(self, harness: Harness) -> None:
        backend, relay = _relayed(harness)
        await put(backend, "f/first", b"v")
        relay.drop_next_reply(to=b"lost-reply")
        with contextlib.suppress(Unavailable):
            assert await backend.commit([Write("f/lost-reply", b"v", None)], []) is not None
        assert relay.dropped
        await _recovered(backend)

    async def test_a_join_whose_reply_was_lost_leaves_one_ticket(self, harness: Harness) -> None:
        backend, relay = _relayed(harness)
        lease = await backend.grant(LONG)
        relay.drop_next_reply(to=b"lost-reply")
        await until(lambda: join(backend, lease, "lost-reply", b"lost-reply"), "the join")
        assert relay.dropped
        assert await harness.connect().queue("lost-reply") == [
            await join(backend, lease, "lost-reply")
        ]

    async def test_idle_watches_cost_no_requests_of_their_own(self, harness: Harness) -> None:
        backend, relay = _relayed(harness)
        await Watcher(backend, "f/k").woken()
        watchers = [Watcher(backend, t) for n in range(50) for t in (f"f/{n}", Queue(f"e{n}"))]
        for watcher in watchers:
            await watcher.woken()
        relay.delay(0.02)

        async def quiet() -> bool:
            before = relay.hindered
            await asyncio.sleep(1.5)
            return relay.hindered - before < len(watchers)

        await until(quiet, "the connection to fall quiet")
