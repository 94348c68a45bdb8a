"""What PostgreSQL's short cuts in receiving must not cost."""

import time

import pytest
from sqlalchemy import NullPool, create_engine, event

from coordinator import Unavailable
from coordinator._servers import Relay
from coordinator.queue import SqlQueue
from tests.support.databases import disposing, only_postgresql

pytestmark = only_postgresql


@pytest.fixture
def clock(monkeypatch):
    """The process's clock, which moves only when its one item is changed."""
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(("passed", "order"), [(0.11, ["late", "c"]), (0, ["c", "late"])])
def test_a_send_that_commits_late_is_not_passed_over(db, queue, clock, passed, order):
    with disposing(create_engine(db.by())) as engine, engine.begin() as tx:
        queue.send("late", tx=tx)
        queue.send("b")
        queue.send("c")
        assert queue.receive().body == "b"
    clock[0] += passed
    assert [queue.receive().body, queue.receive().body, queue.receive()] == [*order, None]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "pg8000"])
def test_receiving_heeds_what_an_engine_does_to_each_connection(db, driver):
    db.sql("CREATE SCHEMA tenant")
    with disposing(create_engine(db.by(driver), poolclass=NullPool)) as engine:

        @event.listens_for(engine, "engine_connect")
        def choose_schema(conn):
            conn.exec_driver_sql("SET search_path = tenant")
            conn.commit()

        queue = SqlQueue(engine, "jobs")
        queue.send("é", key="clé")
        message = queue.receive()
        assert (message.body, message.key, queue.receive()) == ("é", "clé", None)
    assert db.sql("SELECT attempt FROM tenant.coordinator_message") == [(1,)]


def test_receiving_through_an_outage_fails_cleanly_and_recovers(db):
    with (
        Relay(db.by().port) as relay,
        disposing(create_engine(db.by(port=relay.port))) as engine,
    ):
        queue = SqlQueue(engine, "jobs")
        assert queue.receive() is None
        queue.send(1)
        with engine.connect(), engine.connect(), engine.connect():
            pass
        relay.reset()
        assert queue.receive().body == 1, "the dead connections have all been dropped"
        relay.refuse()
        for _ in range(2):
            with pytest.raises(Unavailable):
                queue.receive()
        assert engine.pool.checkedout() == 0


def test_a_slow_receiver_does_not_undo_anothers_rewind(db, clock):
    def meanwhile(*_):
        if once:
            clock[0] += once.pop()
            assert queue.receive().body == "late"

    once = []
    with disposing(create_engine(db.by())) as engine:
        queue = SqlQueue(engine, "jobs", visibility="1h")
        event.listen(engine, "checkin", meanwhile)
        with engine.begin() as tx:
            for body in ("late", "also late"):
                queue.send(body, tx=tx)
            for body in "abc":
                queue.send(body)
            assert queue.receive().body == "a"
        once.append(1)
        assert [queue.receive().body for _ in range(3)] == ["b", "also late", "c"]


@pytest.mark.parametrize("left", [0, 1])
def test_a_plan_made_for_an_idle_queue_does_not_scan_a_long_one(db, queue, left):
    queue.receive()
    db.sql("ALTER TABLE coordinator_message SET (autovacuum_enabled = off)")
    fill = (
        "INSERT INTO coordinator_message (queue, body, sent_at, visible_at) "
        "SELECT 'jobs', '1', 1, 1 FROM generate_series(1, :count)"
    )
    db.sql(fill, count=left)
    db.sql("VACUUM ANALYZE coordinator_message")
    with db.admin.connect() as conn:

        def pages_read():
            explain = "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT"
            receive = "coordinator_claim('jobs', 7, 60000, 1, -1, 0)"
            plan = conn.exec_driver_sql(f"{explain} {receive}").scalar()[0]["Plan"]
            return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]

        pages_read()
        db.sql(fill, count=50_000)
        assert min(pages_read() for _ in range(3)) < 50


def test_a_redelivery_needs_the_pool_only_once(db):
    with disposing(create_engine(db.by(), pool_size=1, max_overflow=0, pool_timeout=0.1)) as engine:
        queue = SqlQueue(engine, "jobs")
        queue.send(1)
        queue.receive().extend(0)
        taken = []
        event.listen(engine, "checkout", lambda *args: taken.append(args[1]))
        assert queue.receive().attempt == 2
        assert taken.count(taken[0]) == 1
