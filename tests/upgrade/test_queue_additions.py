"""Workers of the released commit beside delays, groups and stored schedules."""

from contextlib import closing

import pytest

from coordinator.queue import SqlQueue
from tests.support.queues import DAY, bodies, pass_time


@pytest.mark.parametrize("db", ["postgresql", "sqlite"], indirect=True)
def test_old_workers_take_nothing_early_and_nothing_out_of_order(old, db, service):
    before, another = service(old), service(old)
    another.open_queue(db.url)
    before.open_queue(db.url, visibility="30d", attempts=1)
    before.send("cancelled", "old")
    before.send("waiting", "waiting")
    with closing(SqlQueue(db.url, "orders", attempts=1)) as queue:
        assert queue.cancel("old")
        queue.send("later", key="later", delay="20d")
        for name in ("g1", "g2", "g3"):
            queue.send(name, key=name, group="g")
        assert before.receive()["body"] == "waiting"
        before.finish()
        assert (before.receive(), before.dead_letters()) == (None, [])

        def choose_heads():
            """Only a new receiver does that, on its way to a message."""
            db.sql(
                "INSERT INTO coordinator_message (queue, body, sent_at, visible_at) "
                "VALUES ('orders', '0', 0, 0)"
            )
            queue.receive().delete()

        choose_heads()
        assert before.receive()["body"] == "g1"
        assert (another.receive(), queue.receive()) == (None, None)
        before.finish()
        choose_heads()
        assert before.handle("fail")
        assert [letter["key"] for letter in before.dead_letters()] == ["g2"]
        assert bodies(queue) == ["g3"]

        pass_time(db, 19 * DAY)
        before.open_queue(db.url)  # It prunes keys when it first receives.
        assert before.receive() is None and not before.send("again", "later")
        pass_time(db, DAY)
        assert before.receive()["body"] == "later"
