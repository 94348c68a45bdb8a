"""No leader, though every process is alive."""

import asyncio
import contextlib

from coordinator import Coordinator, aio
from tests.failures.fleet import LONG, SHORT, lose_reply_to_join
from tests.failures.node import ELECTION, is_leader, resign
from tests.support import wait_for
from tests.support.stores import open_url

REMOVAL = {
    "etcd": b"/elections/",
    "zookeeper": b"/elections/",
    "postgresql": b"",
    "mysql": b"DELETE FROM coordinator_store_tickets",
    "redis": b"EVAL",
}


def test_a_lost_reply_to_a_join_leaves_no_orphan(fleet):
    relay = fleet.relay()
    lose_reply_to_join(fleet, relay, "unanswered")
    a = fleet.start("unanswered", via=relay)
    a.leads()
    assert relay.dropped
    b = fleet.join("B")
    assert fleet.queue() == ["unanswered", "B"]
    a.do(resign)
    b.leads()
    assert fleet.queue() == ["B", "unanswered"]


def test_a_lost_reply_to_a_resignation_leaves_no_orphan(fleet):
    relay = fleet.relay()
    a = fleet.join("A", via=relay)
    token = a.leads()
    b = fleet.join("B")
    relay.drop_next_reply(to=REMOVAL[fleet.server.kind])
    a.do(resign)
    b.leads()
    assert relay.dropped
    fleet.until_queue("B", "A")
    b.do(resign)
    assert a.leads() > token


def test_cancelling_a_join_or_a_resignation_leaves_no_orphan(fleet):
    async def cancelled(work, delay):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(work, delay)

    async def main():
        async with aio.Coordinator(fleet.url, node="A", ttl=LONG) as co:
            for delay in (0.0001, 0.0005, 0.001, 0.002, 0.005, 0.02):
                election = co.election(ELECTION)
                await cancelled(election.wait(), delay)
                await cancelled(election.leave(), delay)
                await election.leave()
                election = co.election(ELECTION)
                await election.wait(30)
                await cancelled(election.resign(), delay)
                await election.wait(30)
                await cancelled(election.leave(), delay)
                await election.leave()
            # Its lease is still alive, so an orphan would still be there.
            await asyncio.to_thread(fleet.until_queue)
            await asyncio.to_thread(fleet.join("B").leads)

    asyncio.run(main())


def test_a_resignation_between_a_read_and_a_watch_is_not_missed(fleet, monkeypatch):
    a = fleet.join("A")
    a.leads()
    backend = open_url(fleet.url)
    read, looks = backend.places, []

    async def read_then_resign(tickets):
        looks.append(places := await read(tickets))
        if len(looks) == 1:
            await asyncio.to_thread(a.do, resign)
        return places

    monkeypatch.setattr(backend, "places", read_then_resign)
    with Coordinator(backend, node="B", ttl=120) as co:
        co.election(ELECTION).wait(20)
    assert looks[0][0].behind


def cannot_start(me):
    @me.election.on_elected
    def start(term):
        raise RuntimeError("no disk")


def test_a_node_whose_on_elected_raises_steps_down_and_backs_off(fleet):
    ttl = 2 * SHORT
    a = fleet.start("A", cannot_start, ttl=ttl)
    first, second = (a.sees("callback failed", n, level="ERROR") for n in (1, 2))
    assert "no disk" in first["text"]
    assert second["at"] - first["at"] > ttl / 16
    b = fleet.join("B")
    token = b.leads()
    fleet.until_queue("B", "A")
    assert b.leads() == token


def test_nodes_still_stand_after_each_was_deposed_twice(fleet):
    """Once by an expiry, and once by resigning."""
    nodes = [fleet.join(name, ttl=SHORT) for name in "ABC"]

    def settled_leader():
        wait_for(lambda: sorted(fleet.queue()) == list("ABC"), 60, "all three to stand")
        return wait_for(lambda: next((n for n in nodes if n.do(is_leader)), None), 60)

    for _ in nodes:
        leader = settled_leader()
        leader.freeze()
        wait_for(lambda name=leader.name: name not in fleet.queue())
        leader.thaw()
    while min(len(node.events("deposed")) for node in nodes) < 2:
        settled_leader().do(resign)
    assert settled_leader().leads()
