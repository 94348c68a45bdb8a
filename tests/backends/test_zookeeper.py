"""The traps of one ZooKeeper server and of kazoo."""

import asyncio
import logging
import struct
import threading
import time
import zlib

import pytest
from kazoo.protocol.connection import ConnectionHandler
from kazoo.security import make_digest_acl

from coordinator import ConfigError, Coordinator, Unavailable
from coordinator._servers import ZooKeeper
from coordinator.backend import MAX_BATCH, Join, LeaseLost, Leave, Place, Write
from coordinator_backends.zookeeper import _backend
from tests.support import wait_for
from tests.support.stores import LONG, Watcher, connect, join, on_a_loop, put, until
from tests.support.zookeeper import kazoo


@pytest.fixture(scope="module")
def own():
    with ZooKeeper(config={"maxSessionTimeout": 20_000}) as server:
        yield server


async def candidate(url, election="e"):
    backend = connect(url)
    return backend, await join(backend, await backend.grant(LONG), election)


def threads():
    return sum(thread.name == "coordinator-zookeeper" for thread in threading.enumerate())


@on_a_loop
async def test_the_lease_has_the_timeout_that_was_granted(own):
    assert (await connect(own.url()).grant(60)).ttl == 20
    assert (await connect(own.url()).grant(7.5)).ttl == 7.5


@on_a_loop
async def test_no_lease_is_given_if_kazoo_hides_the_granted_timeout(zookeeper, monkeypatch):
    handshake = ConnectionHandler._connect
    monkeypatch.setattr(ConnectionHandler, "_connect", lambda *a: handshake(*a)[::-1])
    with pytest.raises(ConfigError, match="granted session timeout"):
        await connect(zookeeper.url()).grant(LONG)


@on_a_loop
async def test_only_renewals_keep_a_lease(zookeeper, namespace):
    """kazoo's pings would keep the ticket of an engine that is stuck."""
    backend, onlooker = connect(zookeeper.url(namespace)), connect(zookeeper.url(namespace))
    ticket = await join(backend, await backend.grant(2))
    await Watcher(onlooker, ticket).sees(lambda: onlooker.places([ticket]), [None])


@on_a_loop
async def test_a_partition_is_noticed_however_busy_the_connection(zookeeper, namespace):
    with zookeeper.relay() as relay:
        backend = connect(zookeeper.url(namespace, via=relay))
        lease = await backend.grant(2)
        relay.cut()
        renewal, reads = asyncio.ensure_future(backend.renew(lease)), []
        while not renewal.done():
            reads.append(asyncio.ensure_future(backend.get(["f/k"])))
            await asyncio.sleep(0.1)
        for outcome in await asyncio.gather(renewal, *reads, return_exceptions=True):
            assert isinstance(outcome, Unavailable)
            assert str(relay.port) in str(outcome)


@on_a_loop
async def test_a_backlog_neither_blocks_the_loop_nor_holds_up_a_renewal(zookeeper, namespace):
    with zookeeper.relay() as relay:
        backend = connect(zookeeper.url(namespace, via=relay))
        lease = await backend.grant(2 * LONG)
        relay.cut()
        keys = [f"f/{number}" for number in range(MAX_BATCH)]
        reads = [asyncio.ensure_future(backend.get(keys)) for _ in range(50)]
        await asyncio.sleep(0)
        renewal = asyncio.ensure_future(backend.renew(lease))
        await asyncio.sleep(0)
        relay.heal()
        await renewal
        assert sum(read.done() for read in reads) < 25
        assert await asyncio.gather(*reads) == [[None] * MAX_BATCH] * 50


@on_a_loop
async def test_a_slow_network_is_not_taken_for_a_silent_one(zookeeper, namespace):
    with zookeeper.relay() as one, zookeeper.relay() as other:
        backend = connect(f"zk://127.0.0.1:{one.port},127.0.0.1:{other.port}/{namespace}")
        lease = await backend.grant(8)
        ticket = await join(backend, lease)
        for relay in (one, other):
            relay.delay(0.6)  # a round trip is now more than an eighth of the TTL
        await backend.renew(lease)
        assert await backend.commit([Write("k", b"v", None)], [ticket])


@on_a_loop
async def test_a_ticket_whose_reply_was_lost_is_found_in_either_layout(zookeeper, namespace):
    with zookeeper.relay() as relay, kazoo(zookeeper.hosts()) as witness:
        backend = connect(zookeeper.url(namespace, via=relay))
        lease = await backend.grant(LONG)
        for layout in ("default", "curator"):
            relay.drop_next_reply(to=b"lose this")
            (ticket,) = await backend.join(lease, [Join(layout, b"lose this", layout)])
            assert witness.get_children(f"/{namespace}/elections/{layout}") == [ticket.key]
        assert relay.dropped == 2


@pytest.mark.parametrize("login", ["", "app:secret@"])
@on_a_loop
async def test_a_node_that_hears_no_replies_still_ends_its_lease(zookeeper, namespace, login):
    with zookeeper.relay() as relay:
        backend = connect(f"zk://{login}{zookeeper.hosts(relay)}/{namespace}")
        onlooker = connect(f"zk://{login}{zookeeper.hosts()}/{namespace}")
        lease = await backend.grant(300)
        ticket = await join(backend, lease)
        relay.cut("replies")
        relay.reset()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(backend.renew(lease), 0.5)
        revoking = asyncio.ensure_future(backend.revoke(lease))
        await Watcher(onlooker, ticket).sees(lambda: onlooker.places([ticket]), [None])
        revoking.cancel()


@on_a_loop
async def test_two_joins_at_once_make_one_ticket(zookeeper, namespace):
    backend = connect(zookeeper.url(namespace))
    lease = await backend.grant(LONG)
    one, other = await asyncio.gather(join(backend, lease), join(backend, lease))
    assert await backend.queue("e") == [one] == [other]


@on_a_loop
async def test_a_recreated_folder_restarts_the_sequence_but_not_the_tokens(zookeeper, namespace):
    backend = connect(zookeeper.url(namespace))
    lease = await backend.grant(LONG)
    old = await join(backend, lease)
    with kazoo(zookeeper.hosts()) as intruder:
        intruder.delete(f"/{namespace}/elections/e", recursive=True)
    new = await join(backend, lease)
    assert new.key[-10:] == old.key[-10:]
    assert new.token > old.token
    assert await backend.places([old, new]) == [None, Place(None)]
    assert await backend.commit([Write("k", b"v", None)], [old]) is None
    assert await backend.commit([Leave(old)], []) is None


def skip_sequence_to(server, folder, number):
    """Append to the stopped server's log the creation of a child with that number."""
    member = server.members[0]
    zxid = int(server.ask(member, "srvr").split("Zxid: ")[1].split()[0], 16) + 1000
    server.stop()

    def text(value):
        return struct.pack("!i", len(value)) + value.encode()

    entry = struct.pack("!qiqqi", 1, 1, zxid, 0, 1) + text(f"{folder}/filler") + text("")
    entry += struct.pack("!ii", 1, 31) + text("world") + text("anyone")
    entry += struct.pack("!?i", False, number)
    log = struct.pack("!4siqqi", b"ZKLG", 2, 0, zlib.adler32(entry), len(entry)) + entry + b"B"
    (member.data / "version-2" / f"log.{zxid:x}").write_bytes(log)
    server.start()


@on_a_loop
async def test_the_queue_keeps_its_order_when_the_sequence_runs_out(own, namespace):
    with kazoo(own.hosts()) as client:
        client.ensure_path(f"/{namespace}/elections/e")
    skip_sequence_to(own, f"/{namespace}/elections/e", 2**31 - 2)
    tickets = [(await candidate(own.url(namespace)))[1] for _ in range(7)]
    assert tickets[0].key.endswith("2147483646")
    assert len({ticket.key[-10:] for ticket in tickets}) < 7, "the sequence did not run out"
    onlooker = connect(own.url(namespace))
    assert await onlooker.queue("e") == tickets
    assert await onlooker.places(tickets) == [Place(each) for each in (None, *tickets[:-1])]
    assert any("running out" in finding.detail for finding in await onlooker.inspect())


@on_a_loop
async def test_a_client_outlives_the_loss_of_the_servers_data(own, namespace):
    backend = connect(own.url(namespace))
    lease = await backend.grant(LONG)
    record = None
    for _ in range(20):
        record = await put(backend, "f/k", b"v", record)
    watcher = Watcher(backend, "f/k")
    await watcher.woken()
    own.wipe()
    own.start()
    await watcher.sees(lambda: backend.get(["f/k"]), [None])
    with pytest.raises(LeaseLost):
        await backend.renew(lease)
    assert await backend.places([await join(backend, await backend.grant(LONG))]) == [Place(None)]


@on_a_loop
async def test_a_write_past_the_servers_limit_is_refused_by_size(zookeeper, namespace):
    backend, ticket = await candidate(zookeeper.url(namespace))
    with pytest.raises(ConfigError, match="past ZooKeeper's limit"):
        await backend.commit([Write("f/k", bytes(2**20), None)], [])
    assert await backend.places([ticket]) == [Place(None)]


@on_a_loop
async def test_a_session_holds_no_more_tickets_than_its_end_can_list(
    zookeeper, namespace, monkeypatch
):
    backend = connect(zookeeper.url(namespace))
    lease = await backend.grant(LONG)
    (first,) = await backend.join(lease, [Join("e0", b"", "curator")])
    each = 4 + len(f"/{namespace}/elections/e0/{first.key}")
    monkeypatch.setattr(_backend, "_MAX_TICKET_PATHS", 3 * each - 1)
    await join(backend, lease, "e1")
    await join(backend, lease, "e1")
    with pytest.raises(ConfigError, match="too many elections"):
        await join(backend, lease, "e2")
    await backend.commit([Leave(first)], [])
    await join(backend, lease, "e2")


@on_a_loop
async def test_a_record_of_a_newer_format_is_refused(zookeeper, namespace):
    with kazoo(zookeeper.hosts()) as client:
        client.create(f"/{namespace}/records/f/k", b"2 something else", makepath=True)
    with pytest.raises(ConfigError, match="newer coordinator"):
        await connect(zookeeper.url(namespace)).get(["f/k"])


@on_a_loop
async def test_a_back_end_has_one_connection_and_one_thread(own, namespace):
    wait_for(lambda: threads() == 0)
    backend = connect(own.url(namespace))
    await backend.get(["f/k"])
    lease = await backend.grant(LONG)
    for ticket in await backend.join(lease, [Join(f"e{n}", b"") for n in range(MAX_BATCH)]):
        await Watcher(backend, ticket).woken()
    wait_for(lambda: threads() == 1 and own.ask(own.members[0], "cons").count("sid=") == 1)
    await backend.close()
    wait_for(lambda: threads() == 0)


@on_a_loop
async def test_a_watch_on_a_ticket_that_is_gone_leaves_nothing_on_the_server(zookeeper, namespace):
    backend, ticket = await candidate(zookeeper.url(namespace))
    await backend.commit([Leave(ticket)], [])
    await Watcher(backend, ticket).woken()
    assert namespace not in zookeeper.ask(zookeeper.members[0], "wchp")


@on_a_loop
async def test_kazoo_logs_nothing(zookeeper, namespace, caplog):
    caplog.set_level(1)
    with zookeeper.relay() as relay:
        backend = connect(f"zk://app:hunter2@127.0.0.1:{relay.port}/{namespace}")
        lease = await backend.grant(LONG)
        relay.reset()
        await until(lambda: join(backend, lease), "a join after the reset")
    assert not [r for r in caplog.records if "kazoo" in r.name or r.levelno > logging.INFO]
    assert "hunter2" not in caplog.text
    assert lease.secret not in caplog.text + repr(lease)


@on_a_loop
async def test_a_pause_of_our_own_is_not_blamed_on_the_server(zookeeper, namespace):
    with zookeeper.relay() as relay:
        backend = connect(zookeeper.url(namespace, via=relay))
        await backend.grant(8)
        await put(backend, "f/first", b"v")
        relay.cut("replies")
        writing = asyncio.ensure_future(put(backend, "f/k", b"v"))
        await asyncio.sleep(0)
        time.sleep(4.2)  # half as long again as the server may be silent
        await asyncio.sleep(0.01)
        relay.heal()
        assert await writing


@on_a_loop
async def test_a_namespace_may_lie_under_other_znodes(zookeeper, namespace):
    backend, ticket = await candidate(zookeeper.url(f"{namespace}/team/prod"))
    other, _ = await candidate(zookeeper.url(f"{namespace}/other/prod/"))
    record = await put(backend, "f/k", b"v")
    assert backend.namespace == "prod"
    assert (await backend.queue("e"), await backend.read("f")) == ([ticket], [record])
    assert await other.read("f") == []
    with kazoo(zookeeper.hosts()) as witness:
        assert witness.get_children(f"/{namespace}/team/prod/elections/e") == [ticket.key]
        await backend.erase()
        assert witness.get_children(f"/{namespace}/team") == []


@on_a_loop
async def test_the_parents_of_a_namespace_may_be_closed(zookeeper, namespace):
    theirs = [make_digest_acl("admin", "secret", all=True)]
    with kazoo(zookeeper.hosts(), auth_data=[("digest", "admin:secret")]) as admin:
        admin.create(f"/{namespace}", acl=theirs)
        admin.create(f"/{namespace}/team")
    backend, ticket = await candidate(zookeeper.url(f"{namespace}/team/prod"))
    assert await backend.queue("e") == [ticket]
    with pytest.raises(ConfigError, match=f"access to /{namespace}/other:"):
        await candidate(zookeeper.url(f"{namespace}/other/prod"))


@on_a_loop
async def test_only_a_standalone_apache_server_is_read_without_a_write(own, namespace):
    """ClickHouse Keeper has low zxids in an ensemble too. Its own znode stands in for it here."""

    async def writes_in_a_read():
        backend = connect(own.url(namespace))
        await backend.get(["f/k"])
        before = witness.set("/", b"").mzxid
        await backend.get(["f/k"])
        return witness.set("/", b"").mzxid - before - 1

    with kazoo(own.hosts()) as witness:
        # The fewest of three, since a session of an earlier test may expire meanwhile.
        assert min([await writes_in_a_read() for _ in range(3)]) == 0
        witness.create("/keeper/api_version", makepath=True)
        try:
            assert min([await writes_in_a_read() for _ in range(3)]) == 1
        finally:
            witness.delete("/keeper", recursive=True)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("zk:///ns", "names no host"),
        ("zk://127.0.0.1/a/b!", "bad namespace"),
        ("zk://127.0.0.1/a/../b", "bad znode"),
        ("zk://127.0.0.1/a//b", "bad znode"),
        ("zk://127.0.0.1/zookeeper/b", "server's own"),
        ("zk://127.0.0.1/zookeeper", "server's own"),
        ("zk://:hunter2@127.0.0.1/ns", "no user"),
        ("zk://127.0.0.1/ns?password_file=x", "no user"),
        ("zk://a%3Ab:hunter2@127.0.0.1/ns", "cannot hold ':'"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, problem):
    with pytest.raises(ConfigError, match=problem) as refusal:
        Coordinator(url)
    assert "hunter2" not in str(refusal.value)
