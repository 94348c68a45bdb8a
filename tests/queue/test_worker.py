"""`serve`, on threads and on asyncio."""

import asyncio
import threading
import time
from contextlib import closing, suppress

import pytest
from sqlalchemy import Engine, create_engine, event

from coordinator import ConfigError, StaleToken
from coordinator._servers import Relay
from coordinator.queue import AsyncSqlQueue, SqlQueue, _runners
from tests.support import wait_for
from tests.support.databases import add, disposing, on_servers, only_postgresql, only_sqlite
from tests.support.queues import serving
from tests.support.servers import PgBouncer

both_kinds = pytest.mark.parametrize("kind", [SqlQueue, AsyncSqlQueue], ids=["sync", "asyncio"])


def handler_for(kind, function):
    """`function` blocks, so for asyncio it gets a thread."""

    async def on_a_thread(message):
        await asyncio.to_thread(function, message)

    return function if kind is SqlQueue else on_a_thread


def stored(db, columns="*"):
    return db.sql(f"SELECT {columns} FROM coordinator_message ORDER BY id")


@both_kinds
def test_handlers_run_together_and_no_message_is_claimed_ahead(db, queue, kind):
    started, go = [], threading.Event()
    for number in range(5):
        queue.send([number, "x" * 40_000])
    handler = handler_for(kind, lambda message: started.append(message.body[0]) or go.wait(60))
    with serving(kind(db.url, "jobs"), handler, concurrency=3):
        wait_for(lambda: len(started) == 3)
        assert stored(db, "attempt") == [(1,), (1,), (1,), (0,), (0,)]
        go.set()
        wait_for(lambda: not stored(db))
    assert sorted(started) == [0, 1, 2, 3, 4]


@both_kinds
def test_a_running_handler_keeps_its_message(db, queue, kind):
    go = threading.Event()
    queue.send(1)
    with serving(kind(db.url, "jobs", visibility=0.3), handler_for(kind, lambda _: go.wait(60))):
        [(first,)] = wait_for(lambda: stored(db, "attempt") == [(1,)] and stored(db, "visible_at"))
        wait_for(lambda: stored(db, "visible_at")[0][0] > first + 600)
        go.set()
    assert stored(db) == []


@only_postgresql
def test_renewals_go_on_while_handlers_fill_the_pool_and_shorten_nothing(db, queue):
    go = threading.Event()

    def handler(message):
        if message.body == "long":
            message.extend("1h")
            return go.wait(60)
        wait_for(
            lambda: queue.stats().running == 2 and stored(db, "visible_at")[0][0] > 600_000 + now
        )
        with message.transaction():
            go.wait(60)

    now = time.time() * 1000
    queue.send("long")
    queue.send("holds the pool")
    with (
        disposing(create_engine(db.by(), pool_size=1, max_overflow=0)) as engine,
        serving(SqlQueue(engine, "jobs", visibility=1), handler, concurrency=2),
    ):
        wait_for(
            lambda: db.sql(
                "SELECT 1 FROM pg_stat_activity WHERE backend_xid IS NOT NULL "
                "AND state = 'idle in transaction' AND datname = current_database()"
            )
        )
        [(long,), (short,)] = stored(db, "visible_at")
        wait_for(lambda: stored(db, "visible_at")[1][0] > short + 600)
        assert stored(db, "visible_at")[0] == (long,)
        go.set()


@both_kinds
def test_failures_are_retried_after_doubling_pauses_and_then_become_a_dead_letter(db, queue, kind):
    times = []

    def failing(message):
        times.append(time.time())
        raise KeyError("no stock")

    queue.send(1)
    worker = kind(db.url, "jobs", visibility="1h", attempts=3)
    with serving(worker, handler_for(kind, failing), backoff=0.2):
        wait_for(lambda: stored(db, "visible_at") == [(None,)])
    assert len(times) == 3 and times[1] - times[0] > 0.19 and times[2] - times[1] > 0.39
    assert queue.dead_letters()[0].error == "KeyError: 'no stock'"


@only_sqlite
def test_a_dead_letter_keeps_no_password_of_a_url(db, queue):
    def failing(message):
        raise OSError("cannot reach https://shop:hunter2@gateway/charges")

    queue.send(1)
    assert SqlQueue(db.url, "jobs", attempts=1).handle(failing)
    assert queue.dead_letters()[0].error == "OSError: cannot reach https://shop:***@gateway/charges"


def test_a_handler_past_its_timeout_loses_its_message_its_locks_and_its_place(db, queue):
    go, refused = threading.Event(), []

    def handler(message):
        try:
            if message.attempt == 1 and db.kind == "sqlite":  # Its lock cannot be taken away.
                go.wait(60)
            with message.transaction() as tx:
                add(tx, f"attempt {min(message.attempt, 2)}")
                add(tx, "contested")
                if message.attempt == 1:
                    go.wait(60)
        except StaleToken:
            refused.append(message.attempt)

    queue.send(1)
    with serving(
        SqlQueue(db.url, "jobs", visibility="1h", attempts=99), handler, timeout=1, backoff=0
    ):
        wait_for(db.notes)
        go.set()
        wait_for(lambda: 1 in refused)
    assert db.notes() == ["attempt 2", "contested"]


def test_a_coroutine_past_its_timeout_is_cancelled_and_its_steps_are_undone(db, queue):
    cancelled = []

    async def write(tx, note="step"):
        await add(tx, note)

    async def hanging(message):
        await message.once("a", write, undo=lambda tx, value: write(tx, "undo"))
        try:
            await asyncio.sleep(0 if message.replaying else 600)
        except asyncio.CancelledError:
            cancelled.append(message.attempt)
            raise

    queue.send(1)
    with serving(AsyncSqlQueue(db.url, "jobs", attempts=1), hanging, timeout=3):
        wait_for(lambda: stored(db, "visible_at") == [(None,)])
    assert (cancelled, db.notes()) == ([1], ["step", "undo"])
    assert queue.dead_letters()[0].error == "its handler timed out after 3s"


def test_retrying_and_undoing_steps_never_block_the_loop(db, queue):
    """A blocked loop renews no message, and on SQLite it waits for a lock that it holds itself."""
    through_asyncio = set()

    def connected(conn):
        through_asyncio.add(conn.dialect.is_async)

    async def refuse(tx, value=None):
        raise KeyError

    async def handler(message):
        with suppress(KeyError):
            await message.once("card", refuse)
        await message.once("wallet", lambda tx: asyncio.sleep(0), undo=refuse)
        raise KeyError

    queue.send(1)
    event.listen(Engine, "engine_connect", connected)
    try:
        assert asyncio.run(AsyncSqlQueue(db.url, "jobs", attempts=1).handle(handler))
    finally:
        event.remove(Engine, "engine_connect", connected)
    assert "step 'wallet' was not undone" in queue.dead_letters()[0].error
    assert through_asyncio == {True}


@both_kinds
def test_a_drain_that_runs_out_gives_messages_back_with_no_attempt_used(db, queue, kind):
    started, go = threading.Event(), threading.Event()
    queue.send(1)
    handler = handler_for(kind, lambda message: started.set() or go.wait(60))
    with serving(kind(db.url, "jobs", visibility="1h"), handler, drain=0) as stop:
        assert started.wait(60)
        stop.set()
        assert queue.receive(wait=60).attempt == 1
        go.set()
    assert len(stored(db)) == 1


@only_sqlite
def test_a_drain_does_not_give_another_attempt_to_a_message_that_is_being_undone(db, queue):
    undoing, calls = threading.Event(), []

    async def undo(tx, value):
        if not undoing.is_set():
            undoing.set()
            await asyncio.sleep(600)

    async def failing(message):
        calls.append(message.replaying)
        await message.once("a", lambda tx: asyncio.sleep(0), undo=undo)
        raise KeyError

    queue.send(1)
    worker = AsyncSqlQueue(db.url, "jobs", attempts=1)
    with serving(worker, failing, drain=0):
        assert undoing.wait(60)
    with serving(worker, failing):
        wait_for(lambda: stored(db, "visible_at") == [(None,)])
    assert calls == [False, True]


@only_sqlite
def test_cancelling_an_asyncio_worker_drains_it(db, queue):
    async def main():
        async def handler(message):
            worker.cancel()
            await asyncio.sleep(0.1)
            done.append(message.body)

        worker = asyncio.create_task(AsyncSqlQueue(db.url, "jobs").serve(handler))
        with pytest.raises(asyncio.CancelledError):
            await worker

    done = []
    queue.send(1)
    queue.send(2)
    asyncio.run(main())
    assert (done, stored(db, "attempt")) == ([1], [(0,)])


@only_sqlite
def test_a_handler_that_cannot_work_stops_the_worker_but_one_that_exits_does_not(db, queue):
    def handler(message):
        if message.body == "exit":
            raise SystemExit
        return (x for x in ())

    queue.send("exit")
    queue.send("yield")
    with pytest.raises(ConfigError, match="yields"):
        queue.serve(handler, backoff="1h")
    assert stored(db, "attempt, error") == [(1, "SystemExit"), (0, "not deleted in time")]


@on_servers
@both_kinds
def test_a_worker_rides_out_an_outage_and_deletes_what_it_finished(db, queue, kind, caplog):
    seen, go = [], threading.Event()
    handler = handler_for(kind, lambda message: seen.append(message.body) or go.wait(60))
    with Relay(db.by().port) as relay:
        relay.refuse()
        url = db.by(port=relay.port)
        with serving(kind(url, "jobs", visibility="1h"), handler):
            queue.send(1)
            wait_for(lambda: "worker cannot use the database" in caplog.text)
            relay.heal()
            wait_for(lambda: seen)
            relay.refuse()
            relay.reset()
            caplog.clear()
            go.set()
            wait_for(lambda: "worker cannot use the database" in caplog.text)
            queue.send(2)
            relay.heal()
            wait_for(lambda: not stored(db))
    assert seen == [1, 2]


@only_postgresql
def test_a_worker_waits_for_a_server_that_turns_logins_away(db, queue, caplog):
    """As one does while it starts. SQLAlchemy 2.0 lets asyncpg's own error through."""
    seen, name = [], db.by().database
    queue.send(1)
    with disposing(
        create_engine(db.by(database="postgres"), isolation_level="AUTOCOMMIT")
    ) as other:

        def allow(logins):
            with other.connect() as conn:
                conn.exec_driver_sql(f'ALTER DATABASE "{name}" ALLOW_CONNECTIONS {logins}')

        allow(False)
        with serving(AsyncSqlQueue(db.by("asyncpg"), "jobs"), handler_for(None, seen.append)):
            wait_for(lambda: "worker cannot use the database" in caplog.text)
            allow(True)
            wait_for(lambda: seen)


LISTENERS = """
    SELECT pid FROM pg_locks JOIN pg_database AS d ON d.oid = database
    WHERE locktype = 'advisory' AND datname = current_database() AND mode = 'ShareLock'"""


@only_postgresql
@pytest.mark.parametrize(
    ("kind", "driver"),
    [
        (SqlQueue, "psycopg"),
        (SqlQueue, "psycopg2"),
        (AsyncSqlQueue, "psycopg"),
        (AsyncSqlQueue, "asyncpg"),
    ],
)
def test_a_send_wakes_a_worker_that_does_not_poll(db, queue, monkeypatch, kind, driver):
    for runner in (_runners.Threads, _runners.Tasks):  # No public setting turns polling off.
        monkeypatch.setattr(runner, "wait", lambda self, _, wait=runner.wait: wait(self, 600))
    seen = []
    queue.receive()
    with serving(kind(db.by(driver), "jobs"), handler_for(kind, seen.append)) as stop:
        try:
            [(pid,)] = wait_for(lambda: db.sql(LISTENERS))
            db.sql(f"SELECT pg_terminate_backend({pid}, 30000)")
            wait_for(lambda: db.sql(LISTENERS))
            queue.send(1)
            wait_for(lambda: seen and not stored(db))
        finally:
            stop.set()
            db.sql("NOTIFY coordinator_queue, 'jobs'")
    wait_for(lambda: not db.sql(LISTENERS))


@only_postgresql
def test_behind_pgbouncer_it_polls_and_leaves_nothing_on_the_pools_connections(db, postgresql):
    seen = []
    with (
        PgBouncer(postgresql) as pool,
        closing(SqlQueue(db.by(port=pool.members[0].port), "jobs")) as queue,
        serving(queue, lambda message: seen.append(message.body), concurrency=4),
    ):
        queue.schedule("s", "slot", every="100ms")
        for number in range(12):
            queue.send(number, group="g")
        wait_for(lambda: 11 in seen and "slot" in seen)
        assert db.sql(LISTENERS) == []
    assert [body for body in seen if body != "slot"] == list(range(12))
