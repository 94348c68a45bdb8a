"""Leases, and the tickets that hang on them."""

import asyncio
import re
import time
from dataclasses import replace

import pytest

from coordinator.backend import MAX_BATCH, Join, LeaseLost, Leave, Place
from coordinator.testing.conformance._harness import (
    LONG,
    SHORT,
    Harness,
    cases,
    hears_lease_lost,
    join,
    until,
)


@cases
class LeaseCases:
    async def test_leases_have_distinct_plain_ids_and_a_usable_ttl(self, harness: Harness) -> None:
        one, other = harness.connect(), harness.connect()
        leases = [await one.grant(LONG), await other.grant(LONG)]
        await one.revoke(leases[0])
        leases.append(await one.grant(LONG))
        assert len({lease.id for lease in leases}) == 3
        for lease in leases:
            assert re.fullmatch("[A-Za-z0-9]+", lease.id)
            assert lease.ttl > 0

    async def test_renewals_keep_a_lease_past_its_ttl(self, harness: Harness) -> None:
        backend = harness.connect()
        lease = await backend.grant(1.5 * SHORT)
        ticket = await join(backend, lease)
        end = time.monotonic() + lease.ttl + 1
        while time.monotonic() < end:
            await backend.renew(lease)
            await asyncio.sleep(lease.ttl / 10)
        assert await harness.connect().queue("e") == [ticket]

    async def test_a_lease_lasts_its_ttl_from_the_last_renewal(self, harness: Harness) -> None:
        backend, onlooker = harness.connect(), harness.connect()
        await onlooker.queue("e")
        lease = await backend.grant(SHORT)
        await join(backend, lease)
        promised = time.monotonic() + lease.ttl
        await backend.renew(lease)
        while time.monotonic() < promised:
            assert await onlooker.queue("e") or time.monotonic() >= promised
            await asyncio.sleep(0.05)

    async def test_an_abandoned_lease_ends_for_good(self, harness: Harness) -> None:
        backend = harness.connect()
        lease = await backend.grant(SHORT)
        ticket = await join(backend, lease)
        onlooker = harness.connect()
        await backend.close()

        async def gone() -> bool:
            return await onlooker.places([ticket]) == [None]

        await until(gone, "the lease to expire")
        assert await onlooker.queue("e") == []
        assert await onlooker.elections() == []
        assert await onlooker.commit([Leave(ticket)], []) is None

    async def test_revoking_ends_every_ticket_of_that_lease_only(self, harness: Harness) -> None:
        backend, lease, first = await harness.candidate()
        second = await join(backend, lease, "f")
        other, _, kept = await harness.candidate()
        await backend.revoke(lease)
        assert await other.places([first, second, kept]) == [None, None, Place(None)]

    async def test_a_revoked_lease_is_lost_and_stays_lost(self, harness: Harness) -> None:
        backend, lease, _ = await harness.candidate()
        await backend.revoke(lease)
        for _attempt in range(2):
            with pytest.raises(LeaseLost):
                await backend.renew(lease)
            with pytest.raises(LeaseLost):
                await join(backend, lease)
            await backend.revoke(lease)
        assert await backend.queue("e") == []

    async def test_an_old_lease_does_not_touch_its_successor(self, harness: Harness) -> None:
        backend, old, first = await harness.candidate()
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

    async def test_another_connection_can_revoke_a_lease(self, harness: Harness) -> None:
        backend, lease, _ = await harness.candidate()
        other, _, kept = await harness.candidate()
        await other.revoke(replace(lease))
        assert await other.queue("e") == [kept]
        await hears_lease_lost(backend, lease)
        assert (await join(backend, await backend.grant(LONG))).token > kept.token


@cases
class TicketCases:
    async def test_tickets_queue_in_order_of_joining(self, harness: Harness) -> None:
        tickets = []
        for value in (b"", b"\x00\xff'\"%s", "é".encode()):
            backend = harness.connect()
            lease = await backend.grant(LONG)
            ticket = await join(backend, lease, "e", value)
            assert (ticket.election, ticket.lease, ticket.value) == ("e", lease.id, value)
            tickets.append(ticket)
        a, b, c = tickets
        assert 0 < a.token < b.token < c.token < 2**63
        onlooker = harness.connect()
        assert await onlooker.queue("e") == [a, b, c]
        assert await onlooker.places([c, a, b]) == [Place(b), Place(None), Place(a)]
        assert await onlooker.commit([Leave(b)], []) == [None]
        assert await onlooker.places([c, a, b]) == [Place(a), Place(None), None]

    async def test_joining_again_returns_the_same_ticket(self, harness: Harness) -> None:
        backend, lease, ticket = await harness.candidate()
        await harness.candidate()
        fresh, again = await backend.join(lease, [Join("f", b"v"), Join("e", b"another value")])
        assert again == ticket
        assert await backend.queue("f") == [fresh]
        assert len(await backend.queue("e")) == 2

    async def test_a_cancelled_join_leaves_no_second_ticket(self, harness: Harness) -> None:
        backend, lease, _ = await harness.candidate()
        for number, delay in enumerate((0, 0, 0.0002, 0.0005, 0.001, 0.002, 0.004, 0.008)):
            joining = asyncio.ensure_future(join(backend, lease, f"e{number}"))
            await asyncio.sleep(delay)
            joining.cancel()
            await asyncio.wait([joining])
            ticket = await join(backend, lease, f"e{number}")
            assert await backend.queue(f"e{number}") == [ticket]

    async def test_simultaneous_joins_get_distinct_places(self, harness: Harness) -> None:
        joined = await asyncio.gather(*(harness.candidate() for _ in range(4)))
        tickets = sorted((ticket for _, _, ticket in joined), key=lambda ticket: ticket.token)
        assert len({ticket.token for ticket in tickets}) == 4
        assert await harness.connect().queue("e") == tickets

    async def test_tokens_rise_even_after_the_queue_was_empty(self, harness: Harness) -> None:
        backend, lease, ticket = await harness.candidate()
        for _ in range(3):
            assert await backend.commit([Leave(ticket)], []) == [None]
            assert await backend.queue("e") == []
            earlier, ticket = ticket, await join(backend, lease)
            assert ticket.token > earlier.token

    async def test_a_rejoin_does_not_revive_the_old_ticket(self, harness: Harness) -> None:
        backend, lease, old = await harness.candidate()
        _, _, other = await harness.candidate()
        assert await backend.commit([Leave(old)], []) == [None]
        new = await join(backend, lease)
        assert await backend.places([old, new]) == [None, Place(other)]
        assert await backend.commit([Leave(old)], []) is None
        assert await backend.commit([Leave(other)], [old]) is None
        assert await backend.queue("e") == [other, new]

    async def test_a_ticket_that_another_removed_can_be_taken_anew(self, harness: Harness) -> None:
        backend, lease, old = await harness.candidate()
        other, _, kept = await harness.candidate()
        assert await other.commit([Leave(old)], [kept]) == [None]
        await backend.renew(lease)
        new = await join(backend, lease)
        assert new.token > kept.token
        assert await other.queue("e") == [kept, new]

    async def test_layouts_share_one_queue(self, harness: Harness) -> None:
        _, _, first = await harness.candidate()
        backend = harness.connect()
        lease = await backend.grant(LONG)
        (second,) = await backend.join(lease, [Join("e", b"v", "curator")])
        assert await backend.join(lease, [Join("e", b"v", "curator")]) == [second]
        _, _, third = await harness.candidate()
        assert await backend.queue("e") == [first, second, third]
        assert await backend.places([second, third]) == [Place(first), Place(second)]

    async def test_elections_with_like_names_are_apart(self, harness: Harness) -> None:
        backend, lease, ticket = await harness.candidate("a")
        names = ["a_b", "a@1", "A", "a.b", "a-b", "a@10", "ab", "a0", "x" * 128 + "@999999"]
        tickets = await backend.join(lease, [Join(name, b"v") for name in names])
        assert [ticket.election for ticket in tickets] == names
        assert await backend.places(tickets) == [Place(None)] * len(names)
        for each in (ticket, *tickets):
            assert await backend.queue(each.election) == [each]
        assert await backend.elections() == sorted(["a", *names])
        await backend.commit([Leave(ticket)], [])
        assert await backend.elections() == sorted(names)

    async def test_a_full_batch_of_tickets(self, harness: Harness) -> None:
        backend, lease, _ = await harness.candidate()
        names = [f"e{number}" for number in reversed(range(MAX_BATCH))]
        tickets = await backend.join(lease, [Join(name, name.encode()) for name in names])
        assert [(t.election, t.value) for t in tickets] == [(n, n.encode()) for n in names]
        assert await backend.places(tickets) == [Place(None)] * MAX_BATCH
        assert await backend.commit([Leave(t) for t in tickets], []) == [None] * MAX_BATCH
        assert await backend.elections() == ["e"]
