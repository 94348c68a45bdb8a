"""Messages that are due later, cancelling them, and doing both in the caller's transaction."""

import asyncio
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from coordinator import ConfigError
from coordinator.queue import AsyncSqlQueue, SqlQueue
from tests.support.databases import ASYNC_DRIVERS, add, disposing, only_postgresql, only_sqlite
from tests.support.queues import DAY, bodies, pass_time


def test_messages_wait_for_their_time(db, queue):
    queue.send("in three days", delay="3d")
    queue.send("tomorrow", at=datetime.now(ZoneInfo("Asia/Tokyo")) + timedelta(days=1))
    queue.send("now", delay=0)
    queue.send("overdue", at=datetime(1960, 1, 1, tzinfo=UTC))
    assert bodies(queue) == ["now", "overdue"]
    pass_time(db, DAY - 600_000)
    assert bodies(queue) == []
    pass_time(db, 600_001)
    assert bodies(queue) == ["tomorrow"]
    pass_time(db, 2 * DAY)
    assert bodies(queue) == ["in three days"]

    due = datetime.now(UTC) + timedelta(seconds=0.3)
    queue.send("soon", at=due)
    assert queue.receive(wait=60).body == "soon" and datetime.now(UTC) >= due


def test_a_key_lasts_through_a_long_delay_and_cancel_frees_it(db, queue):
    assert queue.send(1, key="k", delay="30d")
    pass_time(db, 29 * DAY)
    assert SqlQueue(db.url, "jobs").receive() is None  # A new receiver prunes keys.
    assert not queue.send(2, key="k")
    assert not SqlQueue(db.url, "other").cancel("k")
    assert [queue.cancel("k"), queue.cancel("k")] == [True, False]
    assert queue.send(3, key="k")
    pass_time(db, 2 * DAY)
    assert bodies(queue) == [3]
    assert not queue.cancel("k") and not queue.send(4, key="k")


def test_cancel_leaves_a_message_whose_work_has_begun(db, queue):
    def with_a_step(message):
        message.once("a", lambda tx: add(tx, "a") and None)
        raise KeyError

    for key in ("held", "stepped", "failed"):
        queue.send(key, key=key)
    held = queue.receive()
    assert queue.handle(with_a_step) and queue.handle(lambda message: 1 / 0)
    assert [queue.cancel(key) for key in ("held", "stepped", "failed")] == [False, False, True]
    held.delete()
    pass_time(db, DAY)
    assert bodies(queue) == ["stepped"]


def test_a_resent_message_can_be_cancelled_until_it_is_delivered(db, queue):
    for key in ("held", "waiting"):
        queue.send(key, key=key)
    for _ in range(2):
        assert queue.handle(lambda message: 1 / 0) and queue.handle(lambda message: 1 / 0)
        pass_time(db, DAY)
    assert [queue.resend(letter) for letter in queue.dead_letters()] == [True, True]
    assert queue.receive().key == "held"
    assert [queue.cancel(key) for key in ("held", "waiting")] == [False, True]
    assert queue.receive() is None


def everything(queue, tx):
    return [
        queue.send("grouped", group="g", tx=tx),
        queue.send("kept", key="new", tx=tx),
        queue.cancel("old", tx=tx),
        queue.schedule("report", 1, cron="@yearly", tz="Europe/Rome", tx=tx),
    ]


@pytest.mark.parametrize("kind", ["connection", "session", "scoped"])
def test_changes_commit_and_roll_back_with_the_caller(db, queue, kind):
    queue.send("cancelled", key="old")
    with disposing(create_engine(db.by())) as engine:
        for end, left in [("rollback", []), ("commit", ["report"])]:
            tx = {
                "connection": engine.connect,
                "session": sessionmaker(engine),
                "scoped": lambda: scoped_session(sessionmaker(engine)),
            }[kind]()
            assert everything(queue, tx) == [True, True, True, None]
            assert queue.stats().depth == 1
            getattr(tx, end)()
            tx.close()
            assert [each.name for each in queue.schedules()] == left
    assert sorted(bodies(queue)) == ["grouped", "kept"]


def test_the_first_use_of_a_database_may_be_in_a_transaction_that_has_written(db, queue):
    with disposing(create_engine(db.by())) as engine, Session(engine) as session:
        for end in (session.rollback, session.commit):
            add(session, "order")
            assert queue.send("a", group="g", tx=session)
            end()
    assert (db.notes(), bodies(queue)) == (["order"], ["a"])


DJANGO = """
import sys
import django
from django.conf import settings
from django.db import connection, connections, transaction
from sqlalchemy import make_url
from coordinator import ConfigError
from coordinator.queue import SqlQueue

url = make_url(sys.argv[1])
if (kind := url.get_backend_name()) == "mysql":
    import pymysql
    pymysql.install_as_MySQLdb()
database = dict(ENGINE=f"django.db.backends.{kind.replace('sqlite', 'sqlite3')}", NAME=url.database)
if url.host:
    database |= dict(HOST=url.host, PORT=url.port, USER=url.username, PASSWORD=url.password)
other = dict(ENGINE="django.db.backends.sqlite3", NAME="other.db")
settings.configure(DATABASES={"default": database, "other": other})
django.setup()

queue = SqlQueue(url, "jobs")
assert queue.send("cancelled", key="old", tx=connections["default"])
for name in ("rolled back", "100% kept"):
    with transaction.atomic():
        connection.cursor().execute("INSERT INTO entry (note) VALUES (%s)", [name])
        assert queue.cancel("old", tx=connection)
        assert queue.send(name, key="new", group="g", tx=connection)
        queue.schedule(name, 1, cron="@yearly", tx=connection)
        transaction.set_rollback(name == "rolled back")
try:
    queue.send("astray", tx=connections["other"])
except ConfigError as error:
    print(error)
"""


def test_changes_commit_and_roll_back_with_django(db, queue, tmp_path):
    command = [sys.executable, "-c", DJANGO, db.url]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "where queue 'jobs' lives" in done.stdout, done.stderr
    assert db.notes() == bodies(queue) == [s.name for s in queue.schedules()] == ["100% kept"]


def test_asyncio_joins_a_session(db):
    async def main():
        engine, queue = (
            create_async_engine(db.by(ASYNC_DRIVERS[db.kind])),
            AsyncSqlQueue(db.url, "jobs"),
        )
        await queue.send("cancelled", key="old", delay="1h")
        async with AsyncSession(engine) as session:
            for end in (session.rollback, session.commit):
                assert [await each for each in everything(queue, session)][:3] == [True] * 3
                await end()
        with pytest.raises(ConfigError, match="takes the AsyncConnection"):
            await queue.send(1, tx=Session(db.admin))
        assert [each.name for each in await queue.schedules()] == ["report"]
        assert await queue.unschedule("report") and not await queue.unschedule("report")
        stats = await queue.stats()
        assert (stats.depth, stats.delayed) == (2, 0)
        await engine.dispose()

    asyncio.run(main())


@only_postgresql
def test_a_million_messages_due_later_are_not_read(db, queue):
    queue.send("now")
    db.sql("VACUUM ANALYZE coordinator_message")
    with db.admin.connect() as conn:

        def pages_read():
            explain = "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT"
            calls = (
                "coordinator_claim('jobs', 7, 60000, 10, -1, 0), "
                "coordinator_renew('{1}', '{7}', 0), coordinator_finish('{1}', '{8}')"
            )
            plan = conn.exec_driver_sql(f"{explain} {calls}").scalar()[0]["Plan"]
            return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]

        pages_read()
        # Enough that reading them would show, with plans that were made for an empty table.
        db.sql(
            "INSERT INTO coordinator_message (queue, body, sent_at, visible_at) "
            "SELECT 'jobs', '1', 1, 4e12 FROM generate_series(1, 50000)"
        )
        assert min(pages_read() for _ in range(3)) < 60


@only_sqlite
def test_bad_input_stores_nothing(db, queue):
    queue.receive()
    soon = datetime.now(UTC)
    for act, words in [
        (lambda: queue.send(1, key="k", at=datetime(2030, 1, 1)), "with a time zone"),
        (lambda: queue.send(1, at=date(2030, 1, 1)), "with a time zone"),
        (lambda: queue.send(1, at="tomorrow"), "bad `at`"),
        (lambda: queue.send(1, at=datetime.max.replace(tzinfo=UTC)), "within 100 years"),
        (lambda: queue.send(1, at=soon, delay=0), "not both"),
        (lambda: queue.send(1, delay=-1), "bad delay"),
        (lambda: queue.send(1, group=""), "bad group"),
        (lambda: queue.send(1, group=7), "bad group"),
        (lambda: queue.send(1, tx=Session()), "no engine of its own"),
        (lambda: queue.cancel(None), "bad message key"),
        (lambda: queue.schedule("s", 1, cron="61 * * * *"), "bad cron expression"),
        (lambda: queue.schedule("s", 1, cron="0 0 30 2 *"), "bad cron expression"),
        (lambda: queue.schedule("s", 1, cron="@daily", tz="Mars/Base"), "unknown time zone"),
        (lambda: queue.schedule("s", 1, cron="@daily", every=1), "give one schedule"),
        (lambda: queue.schedule("s", 1), "give one schedule"),
        (lambda: queue.schedule("s", 1, every=1, catch_up="some"), "bad catch_up"),
        (lambda: queue.schedule("s", {1}, every=1), "not JSON"),
        (lambda: queue.schedule("\n", 1, every=1), "bad schedule name"),
        (lambda: queue.schedules(limit=0), "bad limit"),
        (lambda: queue.serve(print, concurrency=0), "bad concurrency"),
        (lambda: queue.serve(print, timeout=0), "bad timeout"),
        (lambda: queue.serve(asyncio.sleep), "sleep is async"),
    ]:
        with pytest.raises(ConfigError, match=words):
            act()
    for table in ("message", "message_key", "schedule", "group_change"):
        assert db.sql(f"SELECT * FROM coordinator_{table}") == []
