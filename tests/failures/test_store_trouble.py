"""Trouble in the store."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import Coordinator
from tests.failures.fleet import LONG, SHORT, accounted
from tests.failures.node import ELECTION, now, resign
from tests.support import wait_for
from tests.support.zookeeper import kazoo


def outlasts(node, token, seconds):
    """The node still leads, in the same term, that long from now."""
    then = now() + seconds

    def known():
        return node.events("deposed") or node.events("believes")[-1]["since"] > then

    wait_for(known, 60)
    assert not node.events("deposed")
    assert node.leads() == token


def test_an_outage_of_a_quarter_ttl_costs_nothing(fleet):
    relay, ttl = fleet.relay(), 2 * SHORT
    a = fleet.join("A", ttl=ttl, via=relay)
    token, b = a.leads(), fleet.join("B")
    outlasts(a, token, ttl / 6)  # so that a renewal falls due in the outage
    relay.refuse()
    time.sleep(ttl / 4)
    relay.heal()
    outlasts(a, token, ttl * 3 / 4)
    assert not b.events("elected")


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_losing_one_member_of_three_changes_neither_leader_nor_token(clustered, fault):
    """The member is the store's own leader, which is the worst to lose."""
    ttl = 12
    a = clustered.join("A", ttl=ttl)
    token, b = a.leads(), clustered.join("B", ttl=ttl)
    getattr(clustered.server.leader(), fault)()
    outlasts(a, token, ttl)
    assert clustered.queue() == ["A", "B"]
    a.do(resign)
    assert b.leads() > token


def test_a_lagging_member_never_shows_an_earlier_leader(clustered):
    server = clustered.server
    lagging = next(member for member in server.members if member is not server.leader())
    nodes = [clustered.join("A"), clustered.join("B")]
    url = clustered.url.replace(server.hosts(), lagging.endpoint)
    with Coordinator(url, ttl=LONG) as co, ThreadPoolExecutor() as pool:
        observer = co.observe(ELECTION)
        assert observer.leader().token == nodes[0].leads()
        lagging.freeze()
        for _ in range(3):
            nodes[0].do(resign)
            nodes.reverse()
            token = nodes[0].leads()
        asked = pool.submit(observer.leader)
        time.sleep(0.1)  # for the question to wait in the member's socket, beside its backlog
        lagging.thaw()
        assert (asked.result().node, asked.result().token) == ("B", token)


def test_a_store_stopped_past_the_ttl_comes_back_with_a_higher_token(exposed):
    a = exposed.join("A", ttl=SHORT)
    token = a.leads()
    exposed.server.stop()
    a.sees("deposed", token=token)
    exposed.server.start()
    b = exposed.join("B")
    wait_for(lambda: sorted(exposed.queue()) == ["A", "B"] and elected_after(token, a, b), 60)


def elected_after(token, *nodes):
    return [e for node in nodes for e in node.events("believes") if e["token"] > token]


def each_second(me):
    me.election.task(every=1, name="tick")(lambda run: me.note("ran", key=run.key))


def test_scheduling_resumes_after_a_restart_across_a_due_time(exposed):
    a = exposed.join("A", each_second, ttl=2 * SHORT)
    a.sees("ran")
    exposed.server.kill()
    missed = (int(time.time()) + 1) * 1000
    wait_for(lambda: time.time() * 1000 > missed)
    exposed.server.start()
    a.sees("ran", len(a.events("ran")) + 3)
    assert missed in accounted(exposed.history("tick"), every=1)


def test_a_standby_whose_watch_was_cut_and_compacted_away_still_leads(exposed):
    relay = exposed.relay()
    a, b = exposed.join("A"), exposed.join("B", via=relay)
    relay.cut()
    for number in range(20):
        exposed.onlooker.state.put("churn", number)
    a.stop()
    if exposed.server.kind == "etcd":
        etcdctl = ["etcdctl", "--endpoints", exposed.server.hosts()]
        written = subprocess.check_output([*etcdctl, "put", "x", "y", "-w", "fields"], text=True)
        revision = written.split('"Revision" : ')[1].split()[0]
        subprocess.check_output([*etcdctl, "compact", "--physical", revision])
    relay.reset()
    relay.heal()
    b.leads()


def test_a_wiped_store_is_refused_by_the_fence_and_the_way_back_is_named(exposed, database):
    a = exposed.join("A", ttl=SHORT, fence=database)
    token = a.leads()
    exposed.server.wipe()
    exposed.server.start()
    refusal = wait_for(
        lambda: [e for e in a.events("cannot raise fences") if "token-floor" in e["text"]], 60
    )
    assert "wiped" in refusal[0]["text"]
    assert [event["token"] for event in a.events("elected")] == [token]


@pytest.mark.parametrize("fleet", ["zookeeper"], indirect=True)
def test_deleting_the_elections_znode_leaves_one_leader_and_rising_tokens(fleet):
    fleet.tampered = True
    a, b = fleet.join("A"), fleet.join("B")
    token = a.leads()
    folder = f"/{fleet.namespace}/elections/{ELECTION}"
    with kazoo(fleet.server.hosts()) as intruder:
        deletion = intruder.transaction()
        for name in intruder.get_children(folder):
            deletion.delete(f"{folder}/{name}")
        deletion.delete(folder)
        deletion.create(folder)
        assert deletion.commit()[-1] == folder
    a.sees("deposed", token=token)
    wait_for(lambda: sorted(fleet.queue()) == ["A", "B"])
    head, other = (a, b) if fleet.queue()[0] == "A" else (b, a)
    assert head.leads() > token
    assert not elected_after(token, other)
