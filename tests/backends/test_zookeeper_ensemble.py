"""The traps of an ensemble, whose members lag, answer without a quorum, and die."""

import asyncio
import contextlib
import time

import pytest

from coordinator import Unavailable
from coordinator._servers import ZooKeeper
from coordinator.backend import Leave, Write
from tests.support.stores import LONG, Watcher, connect, join, on_a_loop, put, until
from tests.support.zookeeper import kazoo


@pytest.fixture(scope="module")
def three():
    with ZooKeeper(3, config={"tickTime": 500, "syncLimit": 4}) as server:
        yield server


@pytest.fixture
def ensemble(three):
    # A member that is thawed says that it serves, until it finds that it has been left behind.
    for member in three.members:
        if member.frozen:
            member.kill()
    three.start()
    return three


def followers(ensemble):
    leader = ensemble.leader()
    return [member for member in ensemble.members if member is not leader]


@on_a_loop
async def test_what_one_member_wrote_another_reads_at_once(ensemble, namespace):
    writer = connect(f"zk://{ensemble.leader().endpoint}/{namespace}")
    lagging = followers(ensemble)[0]
    reader = connect(f"zk://{lagging.endpoint}/{namespace}")
    lease, record = await writer.grant(2 * LONG), None
    for _ in range(5):
        ticket = await join(writer, lease)
        assert 2**32 < ticket.token < 2**63
        await until(lambda: reader.queue("e"), "the member to serve")
        lagging.freeze()
        for _ in range(10):
            record = await put(writer, "f/k", b"v", record)
        await writer.commit([Leave(ticket)], [])
        reads = reader.get(["f/k"]), reader.places([ticket]), reader.queue("e")
        reading = asyncio.gather(*reads, return_exceptions=True)
        await asyncio.sleep(0.01)
        lagging.thaw()
        for answer, right in zip(await reading, ([record], [None], []), strict=True):
            # On a slow machine, the member may have been frozen long enough to drop out.
            assert answer == right or isinstance(answer, Unavailable)


@pytest.mark.parametrize("role", ["follower", "leader"])
@on_a_loop
async def test_a_member_without_a_quorum_confirms_nothing(ensemble, namespace, role):
    member = ensemble.leader() if role == "leader" else followers(ensemble)[0]
    backend = connect(f"zk://{member.endpoint}/{namespace}")
    lease = await backend.grant(LONG)
    ticket = await join(backend, lease)
    with kazoo(member.endpoint) as trusting:
        for other in set(ensemble.members) - {member}:
            other.freeze()
        assert trusting.exists(f"/{namespace}"), "it does answer plain reads"
        calls = backend.renew(lease), backend.places([ticket]), backend.get(["f/k"])
        calls += backend.queue("e"), backend.read("f"), backend.elections()
        ends = await asyncio.gather(
            *(asyncio.wait_for(c, 1) for c in calls), return_exceptions=True
        )
        ensemble.start()
    assert all(isinstance(end, TimeoutError | Unavailable) for end in ends), ends


@on_a_loop
async def test_a_renewal_holds_though_its_follower_dies_at_once(ensemble, namespace):
    ours = followers(ensemble)[0]
    onlooker = connect(f"zk://{ensemble.leader().endpoint}/{namespace}")
    await onlooker.queue("e")
    backend = connect(f"zk://{ours.endpoint}/{namespace}")
    lease = await backend.grant(5)
    ticket = await join(backend, lease)
    await asyncio.sleep(lease.ttl / 2)
    promised = time.monotonic() + lease.ttl
    await backend.renew(lease)
    ours.freeze()
    await Watcher(onlooker, ticket).sees(lambda: onlooker.places([ticket]), [None])
    assert time.monotonic() >= promised


@pytest.mark.parametrize(
    ("fault", "victim", "ours"),
    [
        ("kill", "follower", True),
        ("freeze", "follower", True),
        ("kill", "leader", False),
        ("freeze", "leader", True),
        ("freeze", "leader", False),
    ],
)
@on_a_loop
async def test_a_lease_its_ticket_and_a_watch_survive_any_one_member(
    ensemble, namespace, fault, victim, ours
):
    lost = ensemble.leader() if victim == "leader" else followers(ensemble)[0]
    backend = connect(ensemble.url(namespace))
    first = lost if ours else next(m for m in ensemble.members if m is not lost)
    backend._ensemble._turn = ensemble.members.index(first)
    lease = await backend.grant(10)
    ticket = await join(backend, lease)
    watcher = Watcher(backend, "f/k")
    await watcher.woken()

    getattr(lost, fault)()
    async with asyncio.timeout(0.9 * lease.ttl):
        while True:
            with contextlib.suppress(Unavailable):
                await backend.renew(lease)
                break
            await asyncio.sleep(0.05)
    assert await backend.queue("e") == [ticket]

    writer = connect(ensemble.url(namespace))
    await until(lambda: writer.queue("e"), "a new client to find a live member")
    (record,) = await writer.commit([Write("f/k", b"v", None)], [ticket])
    await watcher.sees(lambda: backend.get(["f/k"]), [record])


@on_a_loop
async def test_a_lease_is_revoked_through_another_member(ensemble, namespace):
    one, other = (connect(f"zk://{m.endpoint}/{namespace}") for m in followers(ensemble))
    lease = await one.grant(LONG)
    await join(one, lease)
    await other.revoke(lease)
    assert await other.queue("e") == []


@on_a_loop
async def test_doctor_sees_members_and_quorum(ensemble, namespace):
    async def troubles(url):
        findings = await connect(url).inspect()
        assert all(finding.advice for finding in findings if finding.level != "ok")
        return {(f.check, f.level) for f in findings if f.level != "ok"}

    url, (one, other) = ensemble.url(namespace), followers(ensemble)
    assert await troubles(url) == set()
    assert await troubles(f"zk://{one.endpoint}/{namespace}") == {("members", "warning")}
    one.kill()
    assert await troubles(url) == {(f"member {one.endpoint}", "warning")}
    other.kill()
    assert ("quorum", "error") in await troubles(url)
