"""What a node does about cancels, reruns, timed pauses and cordons, on the manual clock."""

import socket
from datetime import timedelta

import pytest

from coordinator import NotLeader
from tests.support.controls import Controls


@pytest.fixture
def controls(cluster):
    return Controls(cluster)


def serve(cluster, node, body, **options):
    co = cluster.coordinator(node)
    co.election("e").task(**{"every": 10, "name": "t", **options})(body)
    cluster.advance()
    return co


def test_a_cancelled_run_stops_and_is_not_retried(cluster, controls):
    told = []

    def body(run):
        try:
            run.sleep(50)
        except NotLeader as error:
            told.append(str(error))
            raise

    serve(cluster, "a", body, every=100, retry_on=Exception)
    cluster.advance(110)
    controls.cancel()
    cluster.advance(80)
    assert len(told) == 1 and "was cancelled" in told[0]
    (entry,) = controls.ledger["recent"]
    assert (entry["outcome"], entry["error"], entry["cancelled"]) == ("failed", "cancelled", True)
    cluster.advance(70)
    assert controls.ledger["recent"][-1]["outcome"] == "succeeded"


def test_a_cancel_holds_through_a_failover(cluster, controls):
    calls = []
    a, _ = (serve(cluster, n, lambda run: calls.append(run.sleep(50)), every=100) for n in "ab")
    cluster.advance(110)
    cluster.crash(a)
    controls.cancel()
    cluster.advance(80)
    assert not calls and not controls.ledger["open"]
    assert [e["outcome"] for e in controls.ledger["recent"]] == ["interrupted", "failed"]
    assert "retried" not in controls.ledger["recent"][-1]


def test_a_rerun_has_its_slots_time_and_key_even_in_a_pause(cluster, controls):
    runs = []
    serve(cluster, "a", lambda run: runs.append((run.scheduled_at, run.key, run.attempt)))
    cluster.advance(25)
    controls.pause()
    controls.rerun(runs[0][0])
    cluster.advance(30)
    assert runs[2:] == runs[:1]


def test_a_rerun_never_takes_a_slot_that_is_open_or_to_come(cluster, controls):
    start, began = cluster.now, []

    def body(run):
        began.append((cluster.now - start).seconds)
        run.sleep(5)

    serve(cluster, "a", body, every=100, overlap=True)
    controls.rerun(start + timedelta(seconds=100))
    cluster.advance(150)
    assert began == [100, 105]


@pytest.mark.parametrize("leaderless", [False, True])
def test_a_timed_pause_ends_by_itself(cluster, controls, leaderless):
    start, slots = cluster.now, []

    def body(run):
        slots.append((run.scheduled_at - start).seconds)

    a = serve(cluster, "a", body, catch_up="all")
    cluster.advance(15)
    ends = controls.ms(30)
    controls.pause(30)
    if leaderless:
        a.stop()
    cluster.advance(50)
    serve(cluster, "b", body, catch_up="all")
    cluster.advance(1)
    assert slots == [10, 50, 60]
    # Release 0.1.0 knows only `until`.
    assert controls.read("control/e")["pauses"]["t"]["until"] == ends


def test_pausing_again_without_an_end_stays_paused(cluster, controls):
    runs = []
    serve(cluster, "a", runs.append)
    controls.pause(15)
    controls.pause()
    cluster.advance(100)
    assert not runs


def test_a_cordoned_leader_drains_and_stays_out_across_a_restart(cluster, controls):
    done = []
    a, b = (serve(cluster, n, lambda run: done.append(run.sleep(5)), every=100) for n in "ab")
    cluster.advance(101)
    controls.cordon("a")
    cluster.advance(1)
    assert a.election("e").is_leader
    assert controls.read("terms/e")["terms"][-1]["draining"] == controls.ms(-1)
    cluster.advance(5)
    assert len(done) == 1 and b.election("e").is_leader

    a.stop()
    b.stop()
    again = cluster.coordinator("a").election("e")
    with pytest.raises(TimeoutError, match="cordoned"):
        again.wait(60)
    assert again.leader() is None
    controls.cordon()
    assert again.wait(1)


def test_a_node_with_the_default_name_is_cordoned_by_its_host(cluster, controls):
    controls.cordon(socket.gethostname())
    unnamed, named = cluster.coordinator(None).election("e"), cluster.coordinator("b").election("e")
    cluster.advance(1)
    assert named.is_leader and not unnamed.is_leader


def test_the_shards_of_a_cordoned_node_go_to_the_others(cluster, controls):
    a, b = (cluster.coordinator(node).shards("s", 4) for node in "ab")
    cluster.advance(60)
    assert sum(shard.is_leader for shard in a) == 2
    controls.cordon("a")
    cluster.advance(30)
    assert all(shard.is_leader for shard in b)
    controls.cordon()
    cluster.advance(60)
    assert sum(shard.is_leader for shard in a) == 2
