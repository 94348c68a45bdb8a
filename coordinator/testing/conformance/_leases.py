"""Leases, and the tickets that hang on them."""

import asyncio
import re
import time
from dataclasses import replace

import pytest

from coordinator.backend import MAX_BATCH, Join, LeaseLost, Leave, Place
from coordinator.testing.conformance._bench import LONG, SHORT, Bench, case, join, until


class Leases:
    @case
    async def test_leases_have_distinct_plain_ids_and_a_usable_ttl(self, bench: Bench) -> None:
        one, other = bench.connect(), bench.connect()
        leases = [await one.grant(LONG), await other.grant(LONG)]
        await one.revoke(leases[0])
        leases.append(await one.grant(LONG))
        assert len({lease.id for lease in leases}) == 3
        for lease in leases:
            assert re.fullmatch("[A-Za-z0-9]+", lease.id)
            assert lease.ttl > 0

    @case
    async def test_renewals_keep_a_lease_past_its_ttl(self, bench: Bench) -> None:
        backend = bench.connect()
        lease = await backend.grant(1.5 * SHORT)
        ticket = await join(backend, lease)
        end = time.monotonic() + lease.ttl + 1
        while time.monotonic() < end:
            await backend.renew(lease)
            await asyncio.sleep(lease.ttl / 10)
        assert await bench.connect().queue("e") == [ticket]

    @case
    async def test_a_lease_lasts_its_ttl_from_the_last_renewal(self, bench: Bench) -> None:
        backend, onlooker = bench.connect(), bench.connect()
        await onlooker.queue("e")
        lease = await backend.grant(SHORT)
        await join(backend, lease)
        promised = time.monotonic() + lease.ttl
        await backend.renew(lease)
        while time.monotonic() < promised:
            assert await onlooker.queue("e") or time.monotonic() >= promised
            await asyncio.sleep(0.05)

    @case
    async def test_an_abandoned_lease_ends_for_good(self, bench: Bench) -> None:
        backend = bench.connect()
        lease = await backend.grant(SHORT)
        ticket = await join(backend, lease)
        onlooker = bench.connect()
        await backend.close()

        async def gone() -> bool:
            return await onlooker.places([ticket]) == [None]

        await until(gone, "the lease to expire")
        assert await onlooker.queue("e") == []
        assert await onlooker.elections() == []
        assert await onlooker.commit([Leave(ticket)], []) is None

    @case
    async def test_revoking_ends_every_ticket_of_that_lease_only(self, bench: Bench) -> None:
        backend, lease, first = await bench.candidate()
        second = await join(backend, lease, "f")
        other, _, kept = await bench.candidate()
        await backend.revoke(lease)
        assert await other.places([first, second, kept]) == [None, None, Place(None)]

    @case
    async def test_a_revoked_lease_is_lost_and_stays_lost(self, bench: Bench) -> None:
        backend, lease, _ = await bench.candidate()
        await backend.revoke(lease)
        for _attempt in range(2):
            with pytest.raises(LeaseLost):
                await backend.renew(lease)
            with pytest.raises(LeaseLost):
                await join(backend, lease)
            await backend.revoke(lease)
        assert await backend.queue("e") == []

    @case
    async def test_an_old_lease_does_not_touch_its_successor(self, bench: Bench) -> None:
        backend, old, first = await bench.candidate()
        await backend.revoke(old)
        new = await backend.grant(LONG)
        second = await join(backend, new)
        assert second.token > first.token
        await backend.revoke(old)
        with pytest.raises(LeaseLost):
            await backend.renew(old)
        with pytest.raises(LeaseLost):
            await join(backend, old, "f")
        await backend.renew(new)
        assert await backend.queue("e") == [second]

    @case
    async def test_another_connection_can_revoke_a_lease(self, bench: Bench) -> None:
        backend, lease, _ = await bench.candidate()
        other, _, kept = await bench.candidate()
        await other.revoke(replace(lease))
        assert await other.queue("e") == [kept]

        async def lost() -> bool:
            with pytest.raises(LeaseLost):
                await backend.renew(lease)
            return True

        await until(lost, "the holder to hear that its lease is lost")
        assert (await join(backend, await backend.grant(LONG))).token > kept.token


class Tickets:
    @case
    async def test_tickets_queue_in_order_of_joining(self, bench: Bench) -> None:
        tickets = []
        for value in (b"", b"\x00\xff'\"%s", "é".encode()):
            backend = bench.connect()
            lease = await backend.grant(LONG)
            ticket = await join(backend, lease, "e", value)
            assert (ticket.election, ticket.lease, ticket.value) == ("e", lease.id, value)
            tickets.append(ticket)
        a, b, c = tickets
        assert 0 < a.token < b.token < c.token < 2**63
        onlooker = bench.connect()
        assert await onlooker.queue("e") == [a, b, c]
        assert await onlooker.places([c, a, b]) == [Place(b), Place(None), Place(a)]
        assert await onlooker.commit([Leave(b)], []) == [None]
        assert await onlooker.places([c, a, b]) == [Place(a), Place(None), None]

    @case
    async def test_joining_again_returns_the_same_ticket(self, bench: Bench) -> None:
        backend, lease, ticket = await bench.candidate()
        await bench.candidate()
        fresh, again = await backend.join(lease, [Join("f", b"v"), Join("e", b"another value")])
        assert again == ticket
        assert await backend.queue("f") == [fresh]
        assert len(await backend.queue("e")) == 2

    @case
    async def test_a_cancelled_join_leaves_no_second_ticket(self, bench: Bench) -> None:
        backend, lease, _ = await bench.candidate()
        for number, delay in enumerate((0, 0, 0.0002, 0.0005, 0.001, 0.002, 0.004, 0.008)):
            joining = asyncio.ensure_future(join(backend, lease, f"e{number}"))
            await asyncio.sleep(delay)
            joining.cancel()
            await asyncio.wait([joining])
            ticket = await join(backend, lease, f"e{number}")
            assert await backend.queue(f"e{number}") == [ticket]

    @case
    async def test_simultaneous_joins_get_distinct_places(self, bench: Bench) -> None:
        joined = await asyncio.gather(*(bench.candidate() for _ in range(4)))
        tickets = sorted((ticket for _, _, ticket in joined), key=lambda ticket: ticket.token)
        assert len({ticket.token for ticket in tickets}) == 4
        assert await bench.connect().queue("e") == tickets

    @case
    async def test_tokens_rise_even_after_the_queue_was_empty(self, bench: Bench) -> None:
        backend, lease, ticket = await bench.candidate()
        for _ in range(3):
            assert await backend.commit([Leave(ticket)], []) == [None]
            assert await backend.queue("e") == []
            earlier, ticket = ticket, await join(backend, lease)
            assert ticket.token > earlier.token

    @case
    async def test_a_rejoin_does_not_revive_the_old_ticket(self, bench: Bench) -> None:
        backend, lease, old = await bench.candidate()
        _, _, other = await bench.candidate()
        assert await backend.commit([Leave(old)], []) == [None]
        new = await join(backend, lease)
        assert await backend.places([old, new]) == [None, Place(other)]
        assert await backend.commit([Leave(old)], []) is None
        assert await backend.commit([Leave(other)], [old]) is None
        assert await backend.queue("e") == [other, new]

    @case
    async def test_a_ticket_that_another_removed_can_be_taken_anew(self, bench: Bench) -> None:
        backend, lease, old = await bench.candidate()
        other, _, kept = await bench.candidate()
        assert await other.commit([Leave(old)], [kept]) == [None]
        await backend.renew(lease)
        new = await join(backend, lease)
        assert new.token > kept.token
        assert await other.queue("e") == [kept, new]

    @case
    async def test_layouts_share_one_queue(self, bench: Bench) -> None:
        _, _, first = await bench.candidate()
        backend = bench.connect()
        lease = await backend.grant(LONG)
        (second,) = await backend.join(lease, [Join("e", b"v", "curator")])
        assert await backend.join(lease, [Join("e", b"v", "curator")]) == [second]
        _, _, third = await bench.candidate()
        assert await backend.queue("e") == [first, second, third]
        assert await backend.places([second, third]) == [Place(first), Place(second)]

    @case
    async def test_elections_with_like_names_are_apart(self, bench: Bench) -> None:
        backend, lease, ticket = await bench.candidate("a")
        names = ["a_b", "a@1", "A", "a.b", "a-b", "a@10", "ab", "a0", "x" * 128 + "@999999"]
        tickets = await backend.join(lease, [Join(name, b"v") for name in names])
        assert [ticket.election for ticket in tickets] == names
        assert await backend.places(tickets) == [Place(None)] * len(names)
        for each in (ticket, *tickets):
            assert await backend.queue(each.election) == [each]
        assert await backend.elections() == sorted(["a", *names])
        await backend.commit([Leave(ticket)], [])
        assert await backend.elections() == sorted(names)

    @case
    async def test_a_full_batch_of_tickets(self, bench: Bench) -> None:
        backend, lease, _ = await bench.candidate()
        names = [f"e{number}" for number in reversed(range(MAX_BATCH))]
        tickets = await backend.join(lease, [Join(name, name.encode()) for name in names])
        assert [(t.election, t.value) for t in tickets] == [(n, n.encode()) for n in names]
        assert await backend.places(tickets) == [Place(None)] * MAX_BATCH
        assert await backend.commit([Leave(t) for t in tickets], []) == [None] * MAX_BATCH
        assert await backend.elections() == ["e"]
