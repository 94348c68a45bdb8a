"""Schedules that live in the database, and the messages that their slots become."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import create_engine, event

from coordinator.queue import SqlQueue, StoredSchedule
from tests.support.databases import disposing, only_postgresql
from tests.support.queues import DAY, pass_time, take_all

YEAR = timedelta(days=365)
"""An interval so long that no slot comes due by itself during a test."""


def pass_years(db, years):
    pass_time(db, years * 365 * DAY)


def newcomer(db):
    """What a receiver that has just started gets."""
    queue = SqlQueue(db.url, "jobs")
    messages = take_all(queue)
    queue.close()
    return messages


def test_schedules_are_stored_listed_replaced_and_removed(db, queue):
    name = "report: 'é' %s"
    queue.schedule(name, {"tenant": "acme"}, cron="0 6 1 1 *", tz="Europe/Rome")
    queue.schedule("tick", None, every=YEAR, catch_up="all", group="g")
    other = SqlQueue(db.url, "jobs")
    report, tick = other.schedules()
    at = report.next_at
    assert report == StoredSchedule(
        name, {"tenant": "acme"}, None, "0 6 1 1 *", "Europe/Rome", "latest", None, at
    )
    assert at > datetime.now(UTC) and at.astimezone(ZoneInfo("Europe/Rome")).hour == 6
    assert (tick.every, tick.cron, tick.group) == (YEAR.total_seconds(), None, "g")
    assert other.schedules(limit=1) == [report] and other.schedules(after=name) == [tick]
    assert SqlQueue(db.url, "elsewhere").schedules() == []

    pass_years(db, 3)
    other.schedule(name, 2, cron="0 7 1 1 *")
    assert [other.unschedule("tick"), other.unschedule("tick")] == [True, False]
    assert [(each.body, each.cron, each.tz) for each in queue.schedules()] == [
        (2, "0 7 1 1 *", "UTC")
    ]
    assert newcomer(db) == [], "a new rule starts at its next slot"


@pytest.mark.parametrize(("catch_up", "count"), [("latest", 1), ("all", 3), ("none", 0)])
def test_missed_slots_follow_catch_up(db, queue, caplog, catch_up, count):
    queue.schedule("s", "old", every=YEAR, catch_up=catch_up)
    [stored] = queue.schedules()
    pass_years(db, 3)
    queue.schedule("s", "new", every=YEAR, catch_up=catch_up)  # As a service does at each start.
    assert [(m.schedule, m.body, m.scheduled_at) for m in newcomer(db)] == [
        ("s", "new", stored.next_at - back * YEAR) for back in range(count, 0, -1)
    ]
    assert (newcomer(db), queue.schedules()[0].next_at) == ([], stored.next_at)
    assert ("slots skipped" in caplog.text) == (catch_up != "all")


def test_at_most_a_thousand_slots_are_caught_up_and_a_group_keeps_their_order(db, queue):
    queue.schedule("s", 1, every="1d", catch_up="all", group="g")
    pass_years(db, 10)
    [first] = take_all(queue)
    queue.unschedule("s")
    first.delete()
    [second] = take_all(queue)
    assert second.scheduled_at - first.scheduled_at == timedelta(days=1)
    assert 998 <= queue.stats().depth <= 999  # Midnight may have just passed.


@pytest.mark.parametrize("catch_up", ["all", "none"])
def test_slots_become_messages_as_they_come_due(db, queue, catch_up):
    queue.send("plain")
    assert (queue.receive().scheduled_at, queue.receive()) == (None, None)
    SqlQueue(db.url, "jobs").schedule("s", 1, every="100ms", catch_up=catch_up)
    slots = []
    for _ in range(4):
        slots.append(queue.receive(wait=60).scheduled_at)
        assert slots[-1] <= datetime.now(UTC)
    steps = {(b - a) / timedelta(milliseconds=100) for a, b in pairwise(slots)}
    assert steps == {1} if catch_up == "all" else all(s >= 1 and s % 1 == 0 for s in steps)


@only_postgresql
@pytest.mark.parametrize("meanwhile", ["sent", "removed", "changed"])
def test_a_receiver_that_stalls_before_sending_a_slot_adds_nothing(db, queue, meanwhile):
    def stall(conn, cursor, statement, *_):
        if acts and ("coordinator_send_slots" in statement or "version + 1" in statement):
            acts.pop()()

    queue.schedule("s", "old", every=YEAR)
    pass_years(db, 1)
    acts = [
        {
            "sent": lambda: newcomer(db),
            "removed": lambda: queue.unschedule("s"),
            "changed": lambda: queue.schedule("s", "new", every=YEAR),
        }[meanwhile]
    ]
    with disposing(create_engine(db.by())) as engine:
        event.listen(engine, "before_cursor_execute", stall)
        take_all(SqlQueue(engine, "jobs"))
    newcomer(db)  # The slot of a changed schedule is still due, and the next look sends it.
    expected = {"sent": [('"old"',)], "removed": [], "changed": [('"new"',)]}[meanwhile]
    assert (acts, db.sql("SELECT body FROM coordinator_message")) == ([], expected)


def test_a_cron_line_may_have_seconds(queue):
    queue.schedule("s", 1, cron="* * * * * *", tz="Asia/Kolkata", catch_up="all")
    first, second = (queue.receive(wait=60).scheduled_at for _ in range(2))
    assert (second - first, first.microsecond) == (timedelta(seconds=1), 0)


def test_a_schedule_that_this_host_cannot_read_holds_up_no_other(db, queue, caplog):
    for name in "ab":
        queue.schedule(name, name, every=YEAR)
    db.sql("UPDATE coordinator_schedule SET rule = 'cron 0 6 * * * Mars/Base' WHERE name = 'a'")
    pass_years(db, 1)
    assert [message.body for message in newcomer(db)] == ["b"]
    assert "cannot read schedule" in caplog.text and queue.schedules()[0].tz == "Mars/Base"
