"""Messages of one group come one at a time, in order, and hold up no others."""

import pytest
from sqlalchemy import create_engine

from coordinator import StaleToken
from coordinator.queue import SqlQueue
from tests.support.databases import add, disposing, on_servers
from tests.support.queues import DAY, bodies, pass_time, take_all


def send(queue, *names, **options):
    """The first letter of each is its group."""
    for name in names:
        assert queue.send(name, group=name[0], key=name, **options)


def test_each_group_gives_one_message_at_a_time(db, queue):
    send(queue, "a1", "a2", "b1", "a3", "b2", "A1")
    queue.send("plain")
    a1, b1, *others = take_all(queue)
    assert [(m.body, m.group) for m in (a1, b1, *others)] == [
        ("a1", "a"),
        ("b1", "b"),
        ("A1", "A"),
        ("plain", None),
    ]
    b1.delete()
    assert bodies(queue) == ["b2"]
    with a1.transaction() as tx:
        add(tx, "a1")
    assert bodies(queue) == ["a2", "a3"]
    assert db.sql("SELECT * FROM coordinator_group_change") == []


def test_a_retry_holds_up_its_group_but_a_dead_letter_does_not(db, queue):
    send(queue, "a1", "a2", "a3")
    stale = queue.receive()
    pass_time(db, DAY)
    [again] = take_all(queue)
    assert (again.body, again.attempt) == ("a1", 2)
    with pytest.raises(StaleToken):
        stale.delete()
    assert take_all(queue) == []
    pass_time(db, DAY)
    [a2] = take_all(queue)
    [letter] = queue.dead_letters()
    assert (letter.body, a2.body, queue.resend(letter)) == ("a1", "a2", True)
    assert take_all(queue) == []
    a2.delete()
    assert bodies(queue) == ["a3", "a1"]


def test_a_delayed_message_joins_its_group_when_it_is_due(db, queue):
    send(queue, "a-later", "a-cancelled", delay="1h")
    send(queue, "a1", "a2")
    assert queue.cancel("a-cancelled") and bodies(queue) == ["a1", "a2"]
    assert len(db.sql("SELECT * FROM coordinator_group_change")) == 1
    send(queue, "a3")
    pass_time(db, DAY)
    send(queue, "a4")
    assert bodies(queue) == ["a3", "a-later", "a4"]


def test_cancelling_a_head_lets_the_next_through(db, queue):
    send(queue, "a1", "a2", "a3")
    assert queue.handle(lambda message: 1 / 0) and take_all(queue) == []
    assert queue.cancel("a2") and queue.cancel("a1")
    assert bodies(queue) == ["a3"]


def test_a_long_line_does_not_hide_the_group_behind_it(db, queue):
    with disposing(create_engine(db.by())) as engine, engine.begin() as tx:
        for number in range(1010):
            queue.send(number, group="a", tx=tx)
    head = queue.receive()
    send(queue, "b1")
    assert (head.body, bodies(queue), queue.stats().depth) == (0, ["b1"], 1009)


@on_servers
def test_open_transactions_hold_up_nobody_and_are_not_missed(db, queue):
    send(queue, "a1", "b1", "b2")
    a1, b1 = take_all(queue)
    with disposing(create_engine(db.by())) as engine, engine.connect() as tx:
        send(queue, "a-late", tx=tx)
        assert queue.cancel("b2", tx=tx)
        send(queue, "a2")
        a1.delete()
        b1.delete()
        [a2] = take_all(queue)
        tx.commit()
        assert (a2.body, take_all(queue)) == ("a2", []), "the earlier send must wait its turn"
        a2.delete()
        assert bodies(queue) == ["a-late"]

        send(queue, "c1")
        assert queue.cancel("c1", tx=tx) and take_all(queue) == []
        tx.rollback()
    assert queue.receive(wait=60).body == "c1"


@on_servers
def test_a_message_sent_after_a_handlers_snapshot_still_follows(db, queue):
    send(queue, "a1")
    with (
        disposing(create_engine(db.by(), isolation_level="REPEATABLE READ")) as engine,
        SqlQueue(engine, "jobs").receive().transaction() as tx,
    ):
        add(tx, "a1")
        send(queue, "a2")
        assert take_all(queue) == []
    assert bodies(queue) == ["a2"]
