"""Messages: sent once, delivered until deleted, and committed by one holder only."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

from coordinator import ConfigError, CoordinatorError, StaleToken
from coordinator._servers import Relay
from coordinator.queue import AsyncSqlQueue, SqlQueue
from tests.support.databases import (
    ASYNC_DRIVERS,
    add,
    disposing,
    only_postgresql,
    only_sqlite,
    supersede,
)
from tests.support.queues import DAY

ALL = text("SELECT 1 FROM entry")


def expire(db):
    """Let every message's visibility run out."""
    db.sql("UPDATE coordinator_message SET visible_at = 0 WHERE visible_at IS NOT NULL")


def test_messages_come_in_order_and_stay_hidden(db, queue):
    bodies = [{"text": "é'\\%s:x\0"}, None, [1.5]]
    assert [queue.send(body, key=f"clé {n}'") for n, body in enumerate(bodies)] == [True] * 3
    assert SqlQueue(db.url, "other").receive() is None
    messages = [queue.receive() for _ in bodies]
    assert [message.body for message in messages] == bodies
    assert (messages[0].key, messages[0].attempt) == ("clé 0'", 1)
    assert queue.receive(wait="20ms") is None
    messages[0].delete()
    messages[0].delete()
    with pytest.raises(ConfigError, match="has been deleted"), messages[0].transaction():
        pass
    expire(db)
    messages[1].extend()
    again = queue.receive()
    assert (again.id, again.attempt, queue.receive()) == (messages[2].id, 2, None)


def test_a_message_comes_back_by_itself_to_a_waiting_receiver(db):
    queue = SqlQueue(db.url, "jobs", visibility="50ms")
    queue.send(1)
    assert [queue.receive(wait=60).attempt for _ in range(2)] == [1, 2]


def test_a_key_is_dropped_within_its_retention_even_after_deletion(db, queue):
    assert queue.send(1, key="k") and queue.send(1, key="other")
    queue.receive().delete()
    assert not queue.send(2, key="k")
    assert SqlQueue(db.url, "elsewhere").send(2, key="k")
    db.sql(f"UPDATE coordinator_message_key SET sent_at = sent_at - {8 * DAY}")
    assert queue.send(3, key="k")
    assert not queue.send(4, key="other"), "its message still waits"
    SqlQueue(db.url, "jobs").receive().delete()
    assert len(db.sql("SELECT * FROM coordinator_message_key WHERE queue = 'jobs'")) == 2
    SqlQueue(db.url, "jobs").receive()
    assert db.sql("SELECT k.key FROM coordinator_message_key k WHERE queue = 'jobs'") == [("k",)]


def test_a_send_is_part_of_a_fenced_transaction(db, queue, lead, tmp_path):
    fence, _, term = lead(db.url)
    with pytest.raises(KeyError), fence.transaction(term) as tx:
        queue.send("rolled back", key="k", tx=tx)
        raise KeyError
    with fence.transaction(term) as tx:
        assert queue.send("kept", key="k", tx=tx)
        assert not queue.send("repeated", key="k", tx=tx)
        with pytest.raises(ConfigError, match="where queue 'jobs' lives"):
            SqlQueue(f"sqlite:///{tmp_path}/other.db", "jobs").send(1, tx=tx)
    supersede(db, term)
    with pytest.raises(StaleToken), fence.transaction(term) as tx:
        queue.send("stale", tx=tx)
    assert (queue.receive().body, queue.receive()) == ("kept", None)


@only_postgresql
def test_a_transaction_on_another_database_is_refused(db, queue):
    with db.admin.connect() as conn:
        conn.execute(text("CREATE SCHEMA other"))
    url = db.by(query={"options": "-csearch_path=other"})
    with disposing(create_engine(url)) as engine:
        SqlQueue(engine, "jobs").receive()
        with engine.begin() as tx, pytest.raises(ConfigError, match="where queue 'jobs' lives"):
            queue.send(1, tx=tx)


def test_writes_and_deletion_commit_together_and_only_for_the_latest_holder(db, queue, caplog):
    queue.send(1)
    first = queue.receive()
    with pytest.raises(KeyError), first.transaction() as tx:
        add(tx, "rolled back")
        first.extend()
        raise KeyError
    expire(db)
    second = queue.receive()
    for late in (first.delete, first.extend, lambda: first.once("a", lambda tx: add(tx, "stale"))):
        with pytest.raises(StaleToken, match="no longer this worker's"):
            late()
    expire(db)  # Late, but nobody else has it.
    with second.transaction() as tx:
        add(tx, "done")
        second.extend()
    with pytest.raises(StaleToken), first.transaction():
        pytest.fail("the block was entered")
    assert (db.notes(), db.sql("SELECT * FROM coordinator_message")) == (["done"], [])
    assert "stale write refused" in caplog.text


@pytest.mark.parametrize(
    ("db", "driver"),
    [("postgresql", "psycopg"), ("postgresql", "psycopg2"), ("mysql", "pymysql")],
    indirect=["db"],
)
@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE"])
@pytest.mark.parametrize("evicted", [True, False])
def test_a_worker_that_stands_still_loses_its_message(db, queue, driver, level, evicted):
    def take_over():
        expire(db)
        if not evicted:  # As for a role that may not end others' connections.
            return db.sql("UPDATE coordinator_message SET token = 1")
        with queue.receive().transaction() as tx:
            add(tx, "contested")

    queue.send(1)
    with disposing(create_engine(db.by(driver), isolation_level=level)) as engine:
        message = SqlQueue(engine, "jobs").receive()
        with pytest.raises(StaleToken), message.transaction() as tx:
            add(tx, "stale")
            add(tx, "contested")
            with ThreadPoolExecutor() as pool:
                pool.submit(take_over).result()
    assert db.notes() == ["contested"] * evicted


@only_postgresql
def test_a_lost_reply_to_the_commit_is_found_out(db):
    with Relay(db.by().port) as relay:
        queue = SqlQueue(db.by(port=relay.port, query={"sslmode": "disable"}), "jobs")
        queue.send(1)
        message = queue.receive()
        with message.transaction() as tx:
            add(tx, "done")
            relay.drop_next_reply(b"COMMIT")
        message.delete()
        assert (relay.dropped, db.notes(), queue.receive()) == (1, ["done"], None)


def test_dead_letters_are_listed_resent_and_discarded(db, queue):
    queue.send("a", key="k")
    queue.send("b")
    for _ in range(2):
        assert queue.dead_letters() == []
        held = [queue.receive(), queue.receive()]
        assert not queue.resend(held[0].id)
        expire(db)
    assert len(queue.dead_letters()) == 2
    assert queue.receive() is None
    with pytest.raises(StaleToken):
        held[0].delete()
    [a] = queue.dead_letters(limit=1)
    [b] = queue.dead_letters(after=a.id)
    assert (a.key, a.body, a.error, b.body) == ("k", "a", "not deleted in time", "b")
    assert [queue.resend(a), queue.resend(a), queue.discard(b), queue.discard(b)] == [
        True,
        False,
    ] * 2
    again = queue.receive()
    assert (again.body, again.attempt, queue.receive(), queue.dead_letters()) == ("a", 1, None, [])


@pytest.mark.parametrize("default", ["read committed", "serializable"])
def test_workers_that_start_together_do_each_message_once(db, default):
    if db.kind == "postgresql":
        db.sql(f"ALTER DATABASE {db.by().database} SET default_transaction_isolation = '{default}'")
    together = threading.Barrier(4)

    def worker(_):
        queue = SqlQueue(db.url, "jobs", visibility="1h")
        together.wait()
        for n in range(20):
            queue.send(str(n), key=str(n))
        taken = []
        while message := queue.receive():
            taken.append(message.body)
        queue.close()
        return taken

    with ThreadPoolExecutor(4) as pool:
        assert sorted(chain(*pool.map(worker, range(4))), key=int) == [str(n) for n in range(20)]


def two_steps(message, undo_b=None):
    """Each note ends in the number of notes before it, so that a repeat would show."""
    for name, undo in (("a", None), ("b", undo_b)):
        message.once(
            name,
            lambda tx, name=name: add(tx, f"{name}{len(list(tx.execute(ALL)))}") and name,
            undo=undo or (lambda tx, value: add(tx, f"undo {value}")),
        )


def test_a_handlers_steps_happen_once_across_attempts(db, queue):
    def handler(message):
        two_steps(message)
        if message.attempt == 1:
            raise KeyError

    assert not queue.handle(handler)
    queue.send(1)
    assert queue.handle(handler) and not queue.handle(handler)
    expire(db)
    assert queue.handle(handler)
    assert db.notes() == ["a0", "b1"]
    for table in ("message", "run", "step"):
        assert db.sql(f"SELECT * FROM coordinator_{table}") == []


@pytest.mark.parametrize("end", [KeyError, SystemExit], ids=["raises", "crashes"])
def test_after_the_last_attempt_steps_are_undone_and_a_resend_takes_them_again(db, queue, end):
    crashes = [SystemExit()]

    def undo_b(tx, value):
        add(tx, "undo b")
        if crashes:
            raise crashes.pop()

    def failing(message):
        with suppress(CoordinatorError):
            two_steps(message, undo_b)
        if not message.replaying:
            raise end
        with message.transaction() as tx:
            add(tx, "finished by a replay")

    queue.send(1)
    for _ in range(4):
        with suppress(SystemExit):
            queue.handle(failing)
        expire(db)
    assert db.notes() == ["a0", "b1", "undo b", "undo a"]
    [letter] = queue.dead_letters()
    assert queue.resend(letter) and queue.handle(two_steps)
    assert db.notes()[4:] == ["a4", "b5"]


def test_a_failed_undo_stays_with_the_dead_letter(db, caplog):
    queue = SqlQueue(db.url, "jobs", attempts=1)
    queue.send(1)
    queue.handle(lambda message: two_steps(message, lambda tx, value: 1 / 0) or {}["missing"])
    [letter] = queue.dead_letters()
    assert "KeyError" in letter.error and "'b' was not undone" in letter.error
    assert any(r.levelname == "ERROR" and "undo failed" in r.message for r in caplog.records)
    assert queue.resend(letter) and queue.handle(two_steps)
    assert (db.notes(), queue.dead_letters()) == (["a0", "b1", "undo a", "a3"], [])


@pytest.mark.parametrize("by", ["handle", "receive"])
def test_an_undo_that_a_crash_left_pending_is_never_dropped(db, caplog, by):
    queue = SqlQueue(db.url, "jobs", attempts=1)
    queue.send(1)
    ids = []

    def crashing(message):
        ids.append(message.id)
        two_steps(message)
        raise SystemExit

    with pytest.raises(SystemExit):
        queue.handle(crashing)
    expire(db)
    assert (queue.dead_letters(), queue.discard(ids[0])) == ([], False)
    if by == "handle":
        assert queue.handle(crashing)
        assert db.notes() == ["a0", "b1", "undo b", "undo a"]
    else:
        assert queue.receive() is None
    [letter] = queue.dead_letters()
    assert ("'a' was not undone" in letter.error) == ("undo failed" in caplog.text)
    assert ("'b' was not undone" in letter.error) == (by == "receive")


@pytest.mark.parametrize("source", ["url", "engine"])
def test_asyncio(db, lead, source):
    fence, _, term = lead(db.url)

    async def write(tx, note="step"):
        await add(tx, note)

    async def failing(message):
        await message.once("a", write, undo=lambda tx, value: write(tx, "undo"))
        raise KeyError

    async def main():
        engine = create_async_engine(db.by(ASYNC_DRIVERS[db.kind]))
        queue = AsyncSqlQueue(engine if source == "engine" else db.url, "jobs", attempts=2)
        assert await queue.receive() is None
        waiting = asyncio.create_task(queue.receive(wait=60))
        async with fence.transaction(term) as tx:
            assert await queue.send({"n": 1}, key="k", tx=tx)
        first = await waiting
        await first.extend(0)
        second = await queue.receive(wait=60)
        with pytest.raises(StaleToken):
            await first.delete()
        async with second.transaction() as tx:
            await write(tx, "done")

        await queue.send(2)
        for _ in range(2):
            assert await queue.handle(failing)
            expire(db)
        [letter] = await queue.dead_letters()
        assert await queue.resend(letter) and not await queue.discard(letter)
        await engine.dispose()

    asyncio.run(main())
    assert db.notes() == ["done", "step", "undo"]


@only_sqlite
def test_bad_input_is_named_and_adds_nothing(db, queue):
    async def later(message):
        pass

    queue.send(1)
    message = queue.receive()
    for act, words in [
        (lambda: SqlQueue(db.url, "no good"), "bad queue name"),
        (lambda: SqlQueue(db.url, "q", visibility=0), "bad visibility"),
        (lambda: SqlQueue(db.url, "q", attempts=0), "bad attempts"),
        (lambda: AsyncSqlQueue(db.admin, "q"), "an Engine goes with SqlQueue"),
        (lambda: queue.send({1, 2}, key="k"), "not JSON"),
        (lambda: queue.send("x" * 300_000, key="k"), "too large"),
        (lambda: queue.send(1, key=7), "bad message key"),
        (lambda: queue.send(1, tx=db.admin), "takes the Connection"),
        (lambda: queue.receive(wait=-1), "bad wait"),
        (lambda: queue.handle(later), "later is async"),
        (lambda: queue.handle(None), "expected a function"),
        (lambda: queue.resend("7"), "bad message id"),
        (lambda: message.once("a", lambda tx: 1, undo=lambda *_: 1), r"queue\.handle"),
        (lambda: message.once("a", lambda tx: queue.send(1)), "pass its `tx`"),
    ]:
        with pytest.raises(ConfigError, match=words):
            act()
    assert queue.receive() is None and queue.send(1, key="k")
