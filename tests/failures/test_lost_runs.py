"""Doubled, stuck and skipped runs."""

import signal
import threading
import time
from functools import partial

from coordinator._admin import reports
from tests.failures.fleet import SHORT, accounted
from tests.failures.node import ELECTION, go, now, resign
from tests.support import wait_for


def working(me, every=1, blocks=False):
    @me.election.task(every=every)
    def work(run):
        slot = round(run.scheduled_at.timestamp() * 1000)
        me.note("started", slot=slot, key=run.key, attempt=run.attempt, wall=time.time())
        if blocks:
            me.go.wait()
        me.note("finished", slot=slot, active=run.term.active)


blocking = partial(working, blocks=True)


def records(fleet, slot):
    return [(e["node"], e.get("outcome")) for e in fleet.history("work") if e["slot"] == slot]


def test_sigterm_drains_a_task_that_outlasts_the_ttl_before_it_lets_go(fleet):
    ttl = SHORT + 1
    a = fleet.join("A", blocking, ttl=ttl)
    slot = a.sees("started")["slot"]
    b = fleet.join("B", working)
    a.signal(signal.SIGTERM)
    past_ttl = now() + ttl + 0.5
    wait_for(lambda: a.events("believes")[-1]["since"] > past_ttl, what="A to lead past its TTL")
    a.tell(go)
    a.until_stopped()
    assert b.sees("elected")["at"] > a.sees("finished", active=True)["at"]
    assert len(a.events("started")) == 1
    assert records(fleet, slot) == [("A", "succeeded")]


def test_a_run_killed_midway_is_marked_interrupted_and_run_again(fleet):
    a = fleet.join("A", blocking, ttl=SHORT)
    first = a.sees("started")
    b = fleet.join("B", working)
    a.kill()
    again = b.sees("started")
    assert (again["key"], again["attempt"]) == (first["key"], 2)
    b.sees("started", 3)
    assert records(fleet, first["slot"]) == [("A", "interrupted"), ("B", "succeeded")]
    assert len(accounted(fleet.history("work"), every=1)) > 2


def test_a_run_whose_end_could_not_be_recorded_is_marked_interrupted(fleet):
    relay = fleet.relay()
    a = fleet.join("A", blocking, ttl=SHORT, via=relay)
    slot = a.sees("started")["slot"]
    b = fleet.join("B", working)
    relay.cut()
    a.do(go)
    b.sees("started", 2)
    relay.heal()
    fleet.until_queue("B", "A")
    assert records(fleet, slot) == [("A", "interrupted"), ("B", "succeeded")]
    b.sees("started", 3)
    assert len(accounted(fleet.history("work"), every=1)) > 2


def test_every_slot_has_one_final_record_though_leadership_moves_twenty_times(fleet):
    every = 0.1
    nodes = [fleet.join(name, partial(working, every=every)) for name in "ABC"]
    for move in range(20):
        leader = nodes[move % 3]
        leader.leads()
        if move % 2:
            leader.sees("started", len(leader.events("started")) + 1)
        leader.do(resign)
    for node in nodes:
        node.stop()
    history = fleet.history("work")
    assert len(accounted(history, every)) >= 10
    started = sorted(event["slot"] for node in nodes for event in node.events("started"))
    assert started == [entry["slot"] for entry in history if entry["outcome"] != "skipped"]


def stuck(me):
    working(me, every=0.2)

    @me.election.task(every=0.2, timeout=0.3)
    def hang(run):
        me.note("hung")
        threading.Event().wait()


def test_a_task_that_never_returns_raises_an_alarm_and_holds_up_no_other(fleet):
    a = fleet.join("A", stuck)
    assert "hang" in a.sees("run failed", level="ERROR")["text"]
    a.sees("finished", len(a.events("finished")) + 4)
    assert len(a.events("hung")) == 1
    failed = wait_for(lambda: [e for e in fleet.history("hang") if e.get("outcome") == "failed"])
    assert "time" in failed[0]["error"]


def add_task_due_in(me, seconds):
    """Intervals count from the epoch, so this one is due then, and not again for years."""
    due = int(time.time()) + seconds
    working(me, every=due / 20)
    return due


def test_a_slot_that_falls_due_just_after_a_kill_is_run_late(fleet):
    a, b = fleet.join("A", ttl=2 * SHORT), fleet.join("B")
    a.leads()
    due = a.do(add_task_due_in, 4)
    wait_for(lambda: fleet.ask(lambda client: reports.ledgers_of(client, ELECTION)))
    a.kill()
    b.do(working, due / 20)
    assert not a.events("started")
    assert b.sees("started", slot=due * 1000, attempt=1)["wall"] > due


def test_restarts_more_frequent_than_a_task_do_not_starve_or_hurry_it(fleet):
    every, started = 1.5, []
    for _ in range(60):
        a = fleet.start("A", partial(working, every=every))
        a.leads()
        time.sleep(every / 3)
        a.stop()
        if len(started := started + [event["slot"] for event in a.events("started")]) >= 3:
            break
    assert len(started) == len(set(started)) >= 3
    assert all(slot % 1500 == 0 for slot in started)
    assert set(started) <= set(accounted(fleet.history("work"), every))
