"""`coordinator.testing`, as a user's own tests would use it."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest

from coordinator import (
    ConfigError,
    Coordinator,
    CoordinatorError,
    NotLeader,
    StaleToken,
    Unavailable,
)
from coordinator.fences import SqlFence
from coordinator.testing import Cluster, _process, _world


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


def pair(cluster):
    a, b = cluster.coordinator("a"), cluster.coordinator("b")
    return a, b, a.election("e"), b.election("e")


def test_time_stands_still_until_it_is_moved(cluster):
    _, _, first, second = pair(cluster)
    ran, start = [], cluster.now
    first.task(every="1m", name="t")(lambda run: ran.append(run.scheduled_at - start))
    cluster.advance()
    assert (first.is_leader, second.is_leader, cluster.now) == (True, False, start)
    for _ in range(599):
        cluster.advance("100ms")
    assert ran == []
    cluster.advance("100ms")
    assert ran == [cluster.now - start] == [timedelta(minutes=1)]


@pytest.mark.parametrize(("fault", "mend"), [("freeze", "thaw"), ("partition", "heal")])
def test_a_short_fault_costs_nothing_and_a_long_one_the_lead(cluster, fault, mend):
    a, _, first, second = pair(cluster)
    deposed = []
    first.on_deposed(deposed.append)
    term = first.wait()
    for seconds, survives in ((3, True), (11, False)):
        getattr(cluster, fault)(a)
        cluster.advance(seconds)
        assert (term.active, second.is_leader) == (survives, not survives)
        assert bool(deposed) == (fault == "partition" and not survives)
        getattr(cluster, mend)(a)
        cluster.advance(1)
    assert deposed == [term]
    second.resign()
    assert first.wait().token > term.token


@pytest.mark.parametrize("kind", ["sync", "async", "to_thread"])
def test_a_crash_in_mid_run_is_rerun_under_the_same_key(cluster, kind):
    a, _, first, second = pair(cluster)
    log = []

    def sync(run):
        log.append(("began", run.attempt, run.key))
        run.sleep(5)
        run.term.state.put("done", run.attempt)
        log.append(("ended", run.attempt, run.key))

    async def coroutine(run):
        log.append(("began", run.attempt, run.key))
        if kind == "to_thread":
            assert await asyncio.to_thread(threading.get_ident) != threading.get_ident()
        await asyncio.sleep(5)
        await run.term.state.put("done", run.attempt)
        log.append(("ended", run.attempt, run.key))

    for election in (first, second):
        election.task(every=60, name="t")(sync if kind == "sync" else coroutine)
    cluster.advance(62)
    cluster.crash(a)
    assert not first.is_leader
    cluster.advance(20)
    key = log[0][2]
    assert log == [("began", 1, key), ("began", 2, key), ("ended", 2, key)]
    assert second.state.get("done") == 2


def test_a_real_fence_refuses_the_leader_that_thaws(cluster, tmp_path):
    bank = SqlFence(f"sqlite:///{tmp_path}/bank.db")
    a, b = cluster.coordinator("a"), cluster.coordinator("b")
    old = a.election("e", fences=[bank]).wait()
    standby = b.election("e", fences=[bank])
    cluster.freeze(a)
    with bank.transaction(standby.wait()):
        pass
    with pytest.raises(StaleToken), bank.transaction(old):
        pass
    bank.close()


def test_a_sleeping_run_is_told_to_stop_before_the_successor_leads(cluster):
    a, _, first, second = pair(cluster)
    told = []

    @first.task(every=60)
    def long(run):
        try:
            run.sleep("1h")
        except NotLeader:
            told.append(second.is_leader)

    cluster.advance(61)
    cluster.partition(a)
    second.wait()
    assert told == [False]


def test_blocking_calls_let_time_pass(cluster):
    a, _, first, second = pair(cluster)
    ended, start = [], cluster.now
    first.task(every=60, name="t")(lambda run: (run.sleep(20), ended.append(run.key)))
    with pytest.raises(TimeoutError):
        second.wait(61)
    a.stop()
    assert len(ended) == 1 and round((cluster.now - start).total_seconds()) == 80
    assert second.wait(1)


def test_asyncio_nodes(cluster):
    a, b = cluster.aio_coordinator("a"), cluster.aio_coordinator("b")
    first, second = a.election("e"), b.election("e")

    @first.on_elected
    async def give_way(term):
        await term.state.put("was", "a")
        await first.resign()

    assert cluster.run(second.wait()).active
    assert cluster.run(second.state.get("was")) == "a"
    cluster.partition(b)
    with pytest.raises(Unavailable):
        cluster.run(b.state.get("k"))
    cluster.run(a.stop())


def test_the_start_and_a_skew_decide_when_slots_are_due():
    with Cluster(start=datetime(2031, 3, 30, 0, 59, tzinfo=UTC)) as cluster:
        a, ran = cluster.coordinator("a"), []
        cluster.skew(a, -30)
        task = a.election("e").task(cron="0 3 * * *", tz="Europe/Rome", name="t")
        task(lambda run: ran.append(cluster.now - run.scheduled_at))
        cluster.advance("2m")
    assert ran == [timedelta(seconds=30)]


def test_clusters_share_nothing_and_leave_no_thread():
    before = set(threading.enumerate())
    with Cluster() as one, Cluster() as other:
        for cluster in (one, other):
            election = cluster.coordinator("a").election("e")
            election.task(every=1, name="t")(lambda run: run.sleep("1h"))
            cluster.advance(2)
            assert election.is_leader
        started = set(threading.enumerate()) - before
    assert len(started) >= 2
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()


def test_mistakes_are_named(cluster):
    a, _, first, second = pair(cluster)
    with pytest.raises(ConfigError, match="not a node of this cluster"):
        cluster.freeze(Coordinator("memory://"))
    with pytest.raises(ConfigError, match="bad duration"):
        cluster.advance(-1)
    with pytest.raises(ConfigError, match="bad skew"):
        cluster.skew(a, "5s")
    with pytest.raises(ConfigError, match="time zone"):
        Cluster(start=datetime(2030, 1, 1))
    with pytest.raises(CoordinatorError, match="had not returned after 3600 s"):
        second.wait()
    with pytest.raises(CoordinatorError, match="real I/O"):
        cluster.run(asyncio.start_server(print, "127.0.0.1", 0))
    cluster.freeze(a)
    with pytest.raises(CoordinatorError, match="frozen"):
        first.resign()
    cluster.crash(a)
    with pytest.raises(ConfigError, match="crashed"):
        first.leader()


def test_code_that_would_hang_the_test_is_named(cluster, monkeypatch):
    monkeypatch.setattr(_process, "LONGEST_TURN", 0.05)
    monkeypatch.setattr(_world, "MAX_STEPS_AT_ONCE", 5000)
    a, release = cluster.coordinator("a"), threading.Event()

    async def spin(term):
        while True:
            await asyncio.sleep(0)

    a.election("spins").on_elected(spin)
    with pytest.raises(CoordinatorError, match="spins"):
        cluster.advance(1)
    cluster.crash(a)
    cluster.coordinator("b").election("blocks").on_elected(lambda term: release.wait())
    with pytest.raises(CoordinatorError, match="real seconds"):
        cluster.advance(1)
    release.set()


def test_a_month_of_idle_time_is_skipped_and_nothing_in_it_is(coordinator_cluster, caplog):
    cluster, start, runs, slept = coordinator_cluster, coordinator_cluster.now, [], []
    nodes = [cluster.coordinator(node) for node in "ab"]

    def daily(run):
        runs.append((run.scheduled_at, cluster.now))
        run.sleep("5m")
        slept.append(cluster.now - run.scheduled_at)

    for co in nodes:
        co.election("e").task(cron="0 3 * * *")(daily)
    with caplog.at_level("DEBUG", "coordinator"):
        cluster.advance("30d")
    assert cluster.now == start + timedelta(days=30)
    assert runs == [(start + timedelta(days=day, hours=3),) * 2 for day in range(30)]
    assert slept == [timedelta(minutes=5)] * 30
    # Living through it would take 777,600 renewals for each node.
    assert 0 < caplog.text.count("lease renewed") < 20_000
    assert nodes[0].election("e").is_leader


def test_a_users_own_timer_is_not_skipped(coordinator_cluster):
    cluster, start, fired = coordinator_cluster, coordinator_cluster.now, []

    async def arm():
        asyncio.get_running_loop().call_later(3000, lambda: fired.append(cluster.now - start))

    cluster.coordinator("a").election("e")
    cluster.run(arm())
    cluster.advance("1d")
    assert fired == [timedelta(seconds=3000)]
