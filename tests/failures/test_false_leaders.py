"""Working without being the leader."""

import psycopg
import pytest
from prometheus_client import CollectorRegistry
from sqlalchemy import text

from coordinator import NotLeader, StaleToken, metrics
from coordinator.backend import Leave
from tests.failures.fleet import SHORT, lose_reply_to_join
from tests.failures.node import ELECTION, is_leader, now
from tests.support import wait_for


@pytest.fixture
def bank(database):
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute("CREATE TABLE account AS SELECT 100 AS balance")
        yield lambda: connection.execute("SELECT balance FROM account").fetchone()[0]


def deposit(me, amount, pause=None):
    term = me.election.wait(60)
    with me.fence.transaction(term) as tx:
        balance = tx.execute(text("SELECT balance FROM account")).scalar_one()
    if pause == "between":
        me.freeze()
        me.note("woke", leader=me.election.is_leader, active=term.active)
    with me.fence.transaction(term) as tx:
        tx.execute(text("UPDATE account SET balance = :new"), {"new": balance + amount})
        if pause == "inside":
            me.freeze()


def measured(me):
    me.registry = CollectorRegistry()
    metrics.register(me.co, me.registry)


def refusals_counted(me):
    samples = (sample for family in me.registry.collect() for sample in family.samples)
    return sum(s.value for s in samples if "stale" in s.name and s.name.endswith("_total"))


def test_a_leader_frozen_between_a_read_and_a_write_is_refused(fleet, database, bank):
    a = fleet.join("A", measured, ttl=SHORT, fence=database)
    a.tell(deposit, 1, "between")
    a.until_frozen()
    fleet.join("B", fence=database).do(deposit, 50)
    a.thaw()
    with pytest.raises(StaleToken):
        a.answer()
    assert bank() == 150
    assert a.events("woke", leader=False, active=False)
    assert len(a.events("stale write refused", level="WARNING")) == a.do(refusals_counted) == 1


def test_a_leader_frozen_while_it_holds_row_locks_does_not_block_its_successor(
    fleet, database, bank
):
    a = fleet.join("A", ttl=SHORT, fence=database)
    a.tell(deposit, 1, "inside")
    a.until_frozen()
    fleet.start("B", ttl=2 * SHORT, fence=database).do(deposit, 50)
    a.thaw()
    with pytest.raises(NotLeader):
        a.answer()
    assert bank() == 150


def put(me, value, pause=False):
    term = me.election.wait(60)
    if pause:
        me.freeze()
    term.state.put("owner", value)


def test_a_frozen_leader_cannot_overwrite_its_successors_state(fleet):
    a = fleet.join("A", ttl=SHORT)
    a.tell(put, "A", True)
    a.until_frozen()
    fleet.join("B").do(put, "B")
    a.thaw()
    with pytest.raises(NotLeader):
        a.answer()
    assert fleet.onlooker.observe(ELECTION).state.get("owner") == "B"


def test_a_write_that_the_network_held_back_does_not_land_in_the_next_term(fleet):
    relay = fleet.relay()
    a = fleet.join("A", ttl=SHORT, via=relay)
    a.do(put, "A")
    relay.cut("requests")
    a.tell(put, "late")
    fleet.join("B").do(put, "B")
    relay.heal()
    fleet.until_queue("B", "A")
    assert fleet.onlooker.observe(ELECTION).state.get("owner") == "B"


def test_a_standby_frozen_past_its_ttl_rejoins_at_the_back(fleet):
    a, b, c = fleet.join("A"), fleet.join("B", ttl=SHORT), fleet.join("C")
    b.freeze()
    fleet.until_queue("A", "C")
    b.thaw()
    a.stop()
    c.leads()
    fleet.until_queue("C", "B")
    assert not b.events("elected")


def ticking(me):
    me.election.task(every=0.2, name="tick")(lambda run: me.note("ran"))


def test_a_node_started_with_the_store_down_runs_nothing_and_keeps_trying(fleet):
    relay = fleet.relay()
    relay.refuse()
    b = fleet.start("B", ticking, ttl=SHORT, via=relay)
    b.sees("store unavailable")
    assert not b.do(is_leader)
    healed = now()
    relay.heal()
    assert b.sees("ran")["at"] > healed


def test_a_connection_reset_in_a_join_makes_no_leader(fleet):
    a, relay = fleet.join("A", ticking), fleet.relay()
    lose_reply_to_join(fleet, relay, "reset-as-it-joins")
    b = fleet.join("reset-as-it-joins", ticking, via=relay)
    wait_for(lambda: relay.dropped)
    a.sees("ran", len(a.events("ran")) + 5)
    assert not b.events("ran")
    a.stop()
    b.sees("ran")


def test_a_node_that_was_cut_off_leaves_its_successor_alone(fleet):
    relay = fleet.relay()
    a = fleet.join("A", ttl=SHORT, via=relay)
    a.leads()
    b = fleet.join("B")
    relay.cut()
    token = b.leads()
    relay.heal()
    fleet.until_queue("B", "A")
    a.stop()
    assert fleet.queue() == ["B"]
    assert b.leads() == token


def long_task(me):
    @me.election.task(every=0.2)
    def work(run):
        me.note("started")
        try:
            run.sleep(600)
        finally:
            me.note("stopped")


@pytest.mark.parametrize("direction", ["both", "replies"])
def test_a_task_is_told_to_stop_before_the_successor_starts(fleet, direction):
    relay = fleet.relay()
    a = fleet.join("A", long_task, ttl=SHORT, via=relay)
    a.sees("started")
    b = fleet.join("B", long_task)
    relay.cut(direction)
    assert b.sees("started")["at"] > a.sees("stopped")["at"]


def test_belief_ends_by_the_local_clock_when_the_store_is_silent(fleet):
    relay = fleet.relay()
    a = fleet.join("A", ttl=SHORT, via=relay)
    token = a.leads()
    relay.cut()
    silent = now()
    a.sees("deposed", token=token)
    assert not a.do(is_leader)
    assert a.events("believes")[-1]["since"] < silent + SHORT


def keep_term(me):
    me.kept = me.election.wait(60)
    return me.co._engine.keeper.hold.lease


def write_with_kept_term(me):
    with me.fence.transaction(me.kept) as tx:
        tx.execute(text("UPDATE account SET balance = 0"))


@pytest.mark.parametrize("how", ["revoke", "delete"])
def test_a_leader_removed_from_outside_notices_at_once(fleet, database, bank, how):
    fleet.tampered = True
    a = fleet.join("A", ttl=60, fence=database)
    lease = a.do(keep_term)
    b = fleet.join("B", fence=database)

    async def remove(client):
        backend = client.store.backend
        if how == "revoke":
            return await client.store.retry(lambda: backend.revoke(lease))
        assert await backend.commit([Leave((await backend.queue(ELECTION))[0])], [])

    fleet.ask(remove)
    removed = now()
    assert a.sees("deposed")["at"] < removed + 10, "it was left for a renewal to find out"
    b.leads()
    with pytest.raises(StaleToken):
        a.do(write_with_kept_term)
    assert bank() == 100
    fleet.until_queue("B", "A")
