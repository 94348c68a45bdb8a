"""Three members, of which some fail."""

import json
import time
from contextlib import ExitStack

import pytest

from coordinator import Coordinator, Unavailable
from coordinator._servers import Etcd, Member
from coordinator.backend import LeaseLost, Write
from tests.support import wait_for
from tests.support.etcd import Driver, etcdctl, eventually


@pytest.fixture
def cluster():
    with Etcd(3) as server:
        yield server


def url(*members):
    """The first member is the one that a client talks to."""
    return f"etcd://{','.join(member.endpoint for member in members)}/test"


def roles(cluster):
    leader = cluster.leader()
    return leader, *(member for member in cluster.members if member is not leader)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("victim", ["raft leader", "follower"])
def test_losing_a_member_changes_neither_leader_nor_token(cluster, victim, fault):
    """There is a leader on each member, so the one that is lost is ours and somebody else's."""
    members = roles(cluster)
    lost = members[victim == "follower"]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(Coordinator(url(*members[i:], *members[:i]), ttl=8))
            for i in range(3)
        ]
        leaders = [co.election(f"e{i}") for i, co in enumerate(nodes)]
        terms = [election.wait(30) for election in leaders]
        standbys = [nodes[i - 1].election(f"e{i}") for i in range(3)]
        with Driver(cluster.url("test")) as backend:
            wait_for(lambda: all(len(backend.queue(f"e{i}")) == 2 for i in range(3)))

        getattr(lost, fault)()
        outlived = time.monotonic() + 9
        wait_for(lambda: time.monotonic() > outlived or not all(term.active for term in terms))
        assert [term.active for term in terms] == [True] * 3

        for leader, term, standby in zip(leaders, terms, standbys, strict=True):
            assert eventually(standby.leader).token == term.token
            eventually(leader.leave)
            assert standby.wait(30).token > term.token, "the standby's watch moved too"


def test_a_member_without_a_quorum_confirms_no_renewal(cluster):
    leader, *followers = roles(cluster)
    with Driver(url(leader)) as backend:
        lease = backend.grant(60)
        for follower in followers:
            follower.kill()
        with pytest.raises(Unavailable, match=leader.endpoint):
            backend.renew(lease)


def test_a_deposed_raft_leader_confirms_no_renewal(cluster, monkeypatch):
    """The keep-alive is acknowledged in one Raft term, and the read succeeds in the next."""
    leader, heir, _ = roles(cluster)
    status = json.loads(etcdctl(heir, "endpoint", "status", "-w", "json"))
    heir_id = status[0]["Status"]["header"]["member_id"]
    with Driver(url(leader)) as backend:
        lease = backend.grant(60)
        members = backend.backend._cluster

        async def depose_first(connection):
            monkeypatch.undo()
            etcdctl(cluster, "move-leader", f"{heir_id:x}")
            etcdctl(cluster, "lease", "revoke", lease.id)
            return await members.probe(connection)

        monkeypatch.setattr(members, "probe", depose_first)
        with pytest.raises(LeaseLost):
            eventually(lambda: backend.renew(lease))


def test_a_watch_does_not_stay_on_a_member_without_a_quorum(cluster):
    """Nothing changes, so only a stream that etcd ended, and that we began again, can wake it."""
    leader, *followers = roles(cluster)
    with Driver(url(leader)) as backend:
        woken = backend.watching("f/k")
        for follower in followers:
            follower.kill()
        wait_for(lambda: backend.backend._watches._requests is None, what="the stream to end")
        cluster.start()
        assert woken.wait(30)


def test_a_member_that_lagged_never_shows_the_past(cluster):
    leader, laggard, _ = roles(cluster)
    with Driver(url(laggard)) as behind, Driver(url(leader)) as backend:
        assert behind.get(["f/k"]) == [None]
        laggard.freeze()
        written = backend.commit([Write("f/k", b"new", None)], [])
        read = behind.begin(behind.backend.get, ["f/k"])
        laggard.thaw()
        assert isinstance(read.exception(60), Unavailable) or read.result() == written


def test_a_start_needs_only_one_of_its_endpoints_and_doctor_names_the_rest(cluster):
    leader, frozen, other = roles(cluster)

    def findings(check):
        return [finding for finding in backend.inspect() if finding.check == check]

    frozen.freeze()
    with Driver(url(frozen, other, leader)) as backend:
        _, ticket = backend.stand()
        assert ticket.key in etcdctl(leader, "get", ticket.key)
        assert frozen.endpoint in findings("member")[0].detail
        assert [finding.level for finding in findings("member")] == ["warning", "ok", "ok"]
        frozen.kill()
        assert findings("quorum")[0].level == "ok"
        other.kill()
        assert findings("quorum")[0].level == "error"


@pytest.mark.parametrize("login", ["", "app:unused@"])
def test_doctor_names_a_learner(login):
    with Etcd() as server:
        (voter,) = server.members
        learner = Member(server, 2)
        peer = f"--peer-urls=http://127.0.0.1:{learner.port_for('peer')}"
        etcdctl(voter, "member", "add", learner.name, "--learner", peer)
        server.members.append(learner)
        server.flags = ["--initial-cluster-state=existing"]
        learner.start(wait=False)
        with Driver(f"etcd://{login}{learner.endpoint},{voter.endpoint}") as backend:
            wait_for(lambda: f"{learner.endpoint} is a learner" in backend.inspect()[0].detail, 20)
            found = backend.inspect()
        assert (found[0].level, found[1].level) == ("warning", "ok")
        assert "promote" in found[0].advice
        assert any("1 voting member " in finding.detail for finding in found)
