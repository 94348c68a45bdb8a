"""Joins that are asked for together are one write to ZooKeeper, and each gets its own ticket."""

import pytest
from kazoo.security import make_acl

from coordinator import ConfigError, Coordinator
from coordinator.backend import MAX_BATCH, MAX_BYTES, Join, Place
from tests.support.stores import LONG, connect, join, on_a_loop
from tests.support.zookeeper import kazoo


@on_a_loop
async def test_a_batch_is_one_write_of_folders_and_one_of_tickets(zookeeper, namespace):
    backend = connect(zookeeper.url(namespace))
    lease = await backend.grant(LONG)
    held = await join(backend, lease, "e0")
    joins = [Join(f"e{n}", b"%d" % n, ("default", "curator")[n % 2]) for n in range(MAX_BATCH)]
    first, *made = await backend.join(lease, joins)
    assert first == held
    assert [ticket.value for ticket in made] == [each.value for each in joins[1:]]
    assert [await backend.queue(ticket.election) for ticket in made] == [[t] for t in made]
    with kazoo(zookeeper.hosts()) as witness:
        folders = [witness.exists(f"/{namespace}/elections/{t.election}") for t in made]
    assert len({folder.czxid for folder in folders}) == len({t.token for t in made}) == 1


@on_a_loop
async def test_a_batch_whose_reply_was_lost_is_not_joined_twice(zookeeper, namespace):
    with zookeeper.relay() as relay:
        backend = connect(zookeeper.url(namespace, via=relay))
        lease = await backend.grant(LONG)
        relay.drop_next_reply(to=b"lose this")
        tickets = await backend.join(lease, [Join(name, b"lose this") for name in "abc"])
        assert relay.dropped == 1
        assert [await backend.queue(name) for name in "abc"] == [[t] for t in tickets]


@on_a_loop
async def test_a_refused_batch_names_the_closed_election_and_joins_none(zookeeper, namespace):
    backend = connect(zookeeper.url(namespace))
    lease = await backend.grant(LONG)
    with kazoo(zookeeper.hosts()) as admin:
        admin.ensure_path(f"/{namespace}/elections")
        admin.create(f"/{namespace}/elections/closed", acl=[make_acl("world", "anyone", read=True)])
    with pytest.raises(ConfigError, match=r"access to .*/elections/closed/"):
        await backend.join(lease, [Join(name, b"") for name in ("a", "closed", "b")])
    assert await backend.elections() == []


@on_a_loop
async def test_the_largest_batch_fits_in_one_request(zookeeper, namespace):
    backend = connect(zookeeper.url(f"{'p' * 128}/{namespace}"))
    lease = await backend.grant(LONG)
    value = bytes(MAX_BYTES // MAX_BATCH)
    joins = [Join(f"{n:0128}", value, "curator") for n in range(MAX_BATCH)]
    tickets = await backend.join(lease, joins)
    assert await backend.places(tickets) == [Place(None)] * MAX_BATCH


def test_a_closed_election_keeps_no_other_from_being_led(zookeeper, namespace):
    with kazoo(zookeeper.hosts()) as admin:
        admin.ensure_path(f"/{namespace}/elections")
        admin.create(f"/{namespace}/elections/closed", acl=[make_acl("world", "anyone", read=True)])
    co = Coordinator(zookeeper.url(namespace))
    before, closed, after = (co.election(name) for name in ("a", "closed", "b"))
    with co:
        assert before.wait(60).active and after.wait(60).active
        with pytest.raises(ConfigError, match=r"access to .*/elections/closed/"):
            closed.wait(60)
