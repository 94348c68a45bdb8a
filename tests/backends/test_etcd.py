"""The traps of a single etcd, and standing beside `etcdctl elect`."""

import json
import re
import signal
import subprocess
import sys
import threading
import urllib.request
from functools import partial

import pytest

from coordinator import ConfigError, Coordinator, Unavailable
from coordinator._servers import Etcd
from coordinator.backend import (
    MAX_BATCH,
    Address,
    Join,
    Lease,
    LeaseLost,
    Leave,
    Place,
    Queue,
    Write,
)
from coordinator_backends.etcd import EtcdBackend, _backend, _doctor, _watches
from tests.support import wait_for
from tests.support.etcd import Driver, etcdctl, etcdctl_command, eventually


@pytest.fixture
def backend(etcd, namespace):
    with Driver(etcd.url(namespace)) as driver:
        yield driver


def revision(server):
    return json.loads(etcdctl(server, "get", "x", "-w", "json"))["header"]["revision"]


def watchers(server):
    url = f"http://127.0.0.1:{server.members[0].port_for('metrics')}/metrics"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        text = reply.read().decode()
    names = ("watch_stream", "watcher")
    return [int(re.search(rf"\netcd_debugging_mvcc_{n}_total (\d+)", text)[1]) for n in names]


def findings(backend):
    return {finding.check: finding for finding in backend.inspect()}


def test_the_ttl_is_the_one_granted(backend):
    assert [backend.grant(asked).ttl for asked in (1, 2.5, 4)] == [2, 3, 4]


def test_the_keep_alive_of_an_unknown_lease_is_a_loss(backend):
    with pytest.raises(LeaseLost):
        backend.renew(Lease("1234", 10))


def test_only_tickets_are_under_an_election(etcd, backend, namespace):
    lease, ticket = backend.stand()
    backend.commit([Write("elections/e/x", b"", None)], [ticket])
    keys = etcdctl(etcd, "get", "--prefix", "--keys-only", f"/{namespace}/elections").split()
    assert keys == [f"/{namespace}/elections/e/{int(lease.id, 16):x}"]


def test_any_key_under_an_election_stands_in_it(etcd, backend, namespace):
    etcdctl(etcd, "put", f"/{namespace}/elections/e/odd/".encode() + b"\xff", "free text")
    _, ours = backend.stand()
    stranger, _ = backend.queue("e")
    assert backend.places([ours]) == [Place(stranger)]
    woken = backend.watching(stranger)
    assert backend.commit([Leave(stranger)], [ours]) == [None]
    assert woken.wait(30)
    assert backend.places([ours]) == [Place(None)]


def test_a_batch_is_one_transaction(backend):
    lease, first = backend.stand("e0")
    tickets = backend.join(lease, [Join(f"e{i}", b"again") for i in range(MAX_BATCH)])
    assert tickets[0] == first
    assert len({ticket.token for ticket in tickets[1:]}) == 1


def test_long_listings_come_in_pages(backend, monkeypatch):
    monkeypatch.setattr(_backend, "_PAGE", 3)
    names = [f"n{i}" for i in range(10)]
    backend.join(backend.grant(60), [Join(name, b"") for name in names])
    records = backend.commit([Write(f"f/{name}", b"", None) for name in names], [])
    assert (backend.elections(), backend.read("f")) == (names, records)


def test_many_watches_share_one_stream_and_few_watchers():
    with Etcd() as server, Driver(server.url()) as backend:
        lease = backend.grant(120)
        tickets = [
            ticket
            for batch in range(3)
            for ticket in backend.join(lease, [Join(f"e{batch}-{i}", b"") for i in range(100)])
        ]
        topics = [
            *tickets,
            *(Queue(t.election) for t in tickets),
            *(f"f/{i}" for i in range(20000)),
        ]
        woken = []
        watch = backend.backend.watch
        stops = backend.begin(lambda: [watch(t, partial(woken.append, t)) for t in topics]).result()
        wait_for(lambda: len(woken) == len(topics), 60)
        assert watchers(server) == [1, 3 * (_watches.NARROW_LIMIT + 1)]

        woken.clear()
        changes = [Leave(tickets[0]), Leave(tickets[-1]), Write("f/19999", b"", None)]
        backend.commit([*changes, Write("f/unwatched", b"", None)], [])
        expected = {tickets[0], tickets[-1], Queue("e0-0"), Queue("e2-99"), "f/19999"}
        wait_for(lambda: set(woken) >= expected)
        assert set(woken) == expected

        backend.begin(lambda: [stop() for stop in stops]).result()
        wait_for(lambda: watchers(server)[1] == 0)


def test_a_watch_sees_what_was_compacted_while_it_was_away():
    with Etcd() as server, server.relay() as relay, Driver(server.url(via=relay)) as backend:
        _, ticket = backend.stand()
        woken = backend.watching(ticket)
        relay.refuse()
        etcdctl(server, "del", ticket.key)
        etcdctl(server, "put", "other", "")
        etcdctl(server, "compact", str(revision(server)))
        relay.heal()
        assert woken.wait(30)
        assert eventually(lambda: backend.places([ticket])) == [None]


def test_a_watch_works_after_the_revision_went_back(tmp_path):
    with Etcd() as server, Driver(server.url()) as backend:
        (member,) = server.members
        etcdctl(server, "snapshot", "save", tmp_path / "old.db")
        for i in range(10):
            (newest,) = backend.commit([Write(f"f/{i}", b"", None)], [])
        woken = backend.watching("f/9")
        member.wipe()
        peer = f"http://127.0.0.1:{member.port_for('peer')}"
        etcdctl(
            server,
            *("snapshot", "restore", tmp_path / "old.db", f"--data-dir={member.data}"),
            *(f"--name={member.name}", f"--initial-cluster={member.name}={peer}"),
            f"--initial-advertise-peer-urls={peer}",
        )
        member.start()
        assert woken.wait(30)
        woken.clear()
        (record,) = backend.commit([Write("f/9", b"", None)], [])
        assert record.version < newest.version
        assert woken.wait(30)


def test_a_full_store_renews_leases_and_says_why_it_refuses_the_rest():
    with Etcd(flags=["--quota-backend-bytes=1000000"]) as server, Driver(server.url()) as backend:
        lease, ticket = backend.stand()
        with pytest.raises(Unavailable, match=r"space exceeded.*quota.*defragment.*alarm disarm"):
            for i in range(1000):
                backend.commit([Write(f"f/{i}", bytes(200_000), None)], [])
        wait_for(lambda: findings(backend)["alarms"].level == "error")
        with pytest.raises(Unavailable, match="space exceeded"):
            backend.grant(10)
        backend.renew(lease)
        # With the file itself past the quota, etcd 3.4.16 refuses even transactions that only read.
        server.stop()
        server.flags = ["--quota-backend-bytes=300000"]
        server.members[0].start(wait=False)
        assert eventually(lambda: backend.places([ticket, ticket])) == [Place(None)] * 2
        assert [bool(record) for record in backend.get(["f/0", "f/none"])] == [True, False]

        etcdctl(server, "del", "--prefix", "/coordinator/records/")
        etcdctl(server, "compact", "--physical", str(revision(server)))
        etcdctl(server, "defrag")
        etcdctl(server, "alarm", "disarm")
        assert eventually(lambda: backend.commit([Write("f/k", b"", None)], [ticket]))


def test_a_lowered_transaction_limit_is_named():
    with Etcd(flags=["--max-txn-ops=8"]) as server, Driver(server.url()) as backend:
        with pytest.raises(ConfigError, match="--max-txn-ops"):
            backend.get([f"f/{i}" for i in range(9)])
        assert backend.get(["f/0"]) == [None]


def test_doctor_sees_compaction_and_a_mix_of_clusters(etcd):
    with Etcd() as server, Driver(server.url()) as backend:
        for i in range(9):
            backend.commit([Write(f"f/{i}", b"", None)], [])
        found = findings(backend)
        levels = [found[check].level for check in ("alarms", "quota", "quorum", "compaction")]
        assert levels == ["ok", "ok", "warning", "warning"]
        etcdctl(server, "compact", "7")
        assert "4 revisions are kept" in findings(backend)["compaction"].detail
        with Driver(f"etcd://{server.hosts()},{etcd.hosts()}") as mixed:
            assert findings(mixed)["cluster"].level == "error"


@pytest.mark.parametrize(
    ("level", "versions"),
    [
        ("error", "3.3.27 3.5.0 3.5.2"),
        ("warning", "3.4.0 3.4.31 3.4.41 3.5.3 3.5.13 3.5.27 3.6.0-rc.1 3.6.8"),
        ("ok", "3.4.42 3.5.28 3.6.9 3.7.0"),
    ],
)
def test_doctor_knows_the_versions_with_bugs(level, versions):
    assert {_doctor._version(version).level for version in versions.split()} == {level}


@pytest.mark.parametrize(
    ("bug", "last_with", "first_without"),
    [
        ("revoke live leases", "3.4.30 3.5.12", "3.4.31 3.5.13 3.6.0"),
        ("revoked lease", "3.4.37 3.5.22 3.6.4", "3.4.38 3.5.23 3.6.5"),
        ("stale", "3.4.41 3.5.27 3.6.8", "3.4.42 3.5.28 3.6.9"),
    ],
)
def test_doctor_names_each_bug_of_a_version(bug, last_with, first_without):
    assert all(bug in _doctor._version(version).detail for version in last_with.split())
    assert not any(bug in _doctor._version(version).detail for version in first_without.split())


def test_a_client_that_only_reads_replaces_a_silent_connection(etcd, namespace):
    with etcd.relay() as relay:
        url = f"etcd://127.0.0.1:{relay.port},{etcd.hosts()}/{namespace}"
        with Driver(url) as backend:
            backend.elections()
            relay.cut()
            assert eventually(backend.elections) == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("etcd:///prod", "names no host"),
        ("etcd://a/b/c", "namespace"),
        ("etcd://a?ssl=true", "unknown option 'ssl'"),
        ("etcd://a?tls=maybe", "tls=true"),
        ("etcd://a?tls=false&ca=ca.pem", "contradicts"),
        ("etcd://a?ca=", "ca= is empty"),
        ("etcd://a?key=k.pem", "needs cert="),
        ("etcd://a?password_file=p", "needs a user"),
        ("etcd://a?password=p", "needs a user"),
        ("etcd://:p@a", "needs a user"),
    ],
)
def test_a_bad_url_is_named(url, message):
    with pytest.raises(ConfigError, match=message):
        EtcdBackend(Address.parse(url))


def test_our_messages_stay_out_of_the_default_pool():
    code = (
        "import coordinator_backends.etcd._messages as m, sys\n"
        "from google.protobuf import descriptor_pool\n"
        "assert 'grpc' not in sys.modules\n"
        "assert m._CLASSES['Txn'].DESCRIPTOR.file.pool is not descriptor_pool.Default()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


class Elector:
    """`etcdctl elect`, which prints its key once it leads and resigns on Ctrl-C."""

    def __init__(self, etcd, sandbox, namespace):
        command = etcdctl_command(etcd, "elect", f"/{namespace}/elections/e", "old-timer")
        self.process = sandbox.spawn(command, sandbox.folder / "log", stdout=subprocess.PIPE)
        self.leads = threading.Event()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith(b"/"):
                    self.leads.set()

    def resign(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(30)


def test_etcdctl_stands_ahead_of_us_and_then_behind(etcd, backend, sandbox, namespace):
    ahead = Elector(etcd, sandbox, namespace)
    assert ahead.leads.wait(30)
    with Coordinator(etcd.url(namespace), node="new", ttl=30) as co:
        election = co.election("e")
        wait_for(lambda: len(backend.queue("e")) == 2)
        theirs = election.leader()
        assert (theirs.node, election.is_leader) == ("old-timer", False)

        behind = Elector(etcd, sandbox, namespace)
        wait_for(lambda: len(backend.queue("e")) == 3)
        ahead.resign()
        term = election.wait(30)
        term.state.put("k", 1)
        assert term.token > theirs.token
        assert not behind.leads.is_set()

        election.resign()
        assert behind.leads.wait(30)
        assert not election.is_leader
        assert election.leader().token > term.token
        behind.resign()
        election.wait(30)
