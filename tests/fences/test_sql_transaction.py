"""Whatever a job does inside its block, nothing of it lands outside the fence."""

import asyncio
import os
from contextlib import suppress

import pytest
from sqlalchemy import create_engine, event, exc, text
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine
from sqlalchemy.orm import Session

from coordinator import ConfigError, NotLeader, StaleToken, Unavailable
from coordinator._servers import Relay
from coordinator._sql import postgresql as _postgres
from coordinator.fences import SqlFence
from tests.support.databases import (
    add,
    disposing,
    on_servers,
    only_postgresql,
    only_sqlite,
    supersede,
)

ENGINES = [
    ("postgresql", "psycopg", {"isolation_level": "REPEATABLE READ"}),
    ("postgresql", "psycopg", {"isolation_level": "SERIALIZABLE"}),
    ("postgresql", "psycopg", {"isolation_level": "AUTOCOMMIT"}),
    ("postgresql", "psycopg", {"execution_options": {"isolation_level": "AUTOCOMMIT"}}),
    ("postgresql", "psycopg", {"connect_args": {"autocommit": True}}),
    ("postgresql", "psycopg2", {}),
    ("postgresql", "psycopg2", {"isolation_level": "AUTOCOMMIT"}),
    ("postgresql", "pg8000", {"isolation_level": "AUTOCOMMIT"}),
    ("sqlite", "pysqlite", {}),
    ("sqlite", "pysqlite", {"isolation_level": "AUTOCOMMIT"}),
]
MYSQL_ENGINES = [("mysql", "pymysql", {}), ("mysql", "pymysql", {"isolation_level": "AUTOCOMMIT"})]
ASYNC_ENGINES = [
    ("postgresql", None, {}),
    ("postgresql", "psycopg", {"isolation_level": "AUTOCOMMIT"}),
    ("postgresql", "asyncpg", {"isolation_level": "SERIALIZABLE"}),
    ("postgresql", "asyncpg", {"isolation_level": "AUTOCOMMIT"}),
    ("mysql", None, {}),
    ("mysql", "asyncmy", {"isolation_level": "AUTOCOMMIT"}),
    ("sqlite", None, {}),
    ("sqlite", "aiosqlite", {"isolation_level": "AUTOCOMMIT"}),
]


@pytest.mark.parametrize(
    ("db", "driver", "options"), ENGINES + MYSQL_ENGINES, indirect=["db"], ids=str
)
def test_a_users_engine_commits_rolls_back_and_refuses(db, lead, driver, options, caplog):
    with disposing(create_engine(db.by(driver), **options)) as engine:
        fence, election, term = lead(engine)
        with fence.transaction(term) as tx:
            add(tx, "kept")
            if db.kind == "postgresql":
                level = options.get("isolation_level", "").replace("AUTOCOMMIT", "")
                shown = tx.scalar(text("SHOW transaction_isolation"))
                assert shown.upper() == (level or "READ COMMITTED")
        with pytest.raises(KeyError), fence.transaction(term) as tx:
            add(tx, "rolled back")
            raise KeyError
        supersede(db, term)
        assert term.active
        with pytest.raises(StaleToken), fence.transaction(term):
            pytest.fail("the block was entered")
        assert not term.active
        assert "stale write refused" in caplog.text

        with engine.connect() as conn:
            add(conn, "uncommitted")
        left_as_found = ["uncommitted"] if "autocommit" in str(options).lower() else []
        assert db.notes() == ["kept", *left_as_found]
        election.leave()


@pytest.mark.parametrize(("db", "driver", "options"), ASYNC_ENGINES, indirect=["db"], ids=str)
def test_asyncio_commits_rolls_back_and_refuses(db, namespace, driver, options):
    from coordinator.aio import Coordinator

    async def main():
        engine = driver and create_async_engine(db.by(driver), **options)
        fence = SqlFence(engine or db.url)
        async with Coordinator(f"memory://{namespace}", ttl=60) as co:
            term = await co.election("billing", fences=[fence]).wait(30)

            async def write(note, then=None):
                async with fence.transaction(term) as tx:
                    assert isinstance(tx, AsyncConnection)
                    await add(tx, note)
                    if then:
                        await then(tx)

            await asyncio.gather(write("a"), write("b"))
            with pytest.raises(ConfigError, match="commit"):
                await write("early", lambda tx: tx.commit())
            with pytest.raises(ConfigError, match="already open"):
                await write("outer", lambda tx: write("inner"))
            for hang in ("python", "database")[: 1 if db.kind == "sqlite" else 2]:
                inside = asyncio.Event()

                async def wait(tx, inside=inside, hang=hang):
                    inside.set()
                    slow = db.sleep(60)
                    await (asyncio.sleep(60) if hang == "python" else tx.execute(slow))

                task = asyncio.create_task(write("c", wait))
                await inside.wait()
                task.cancel()
                await asyncio.wait([task])
                assert task.cancelled()
            await write("c")
            supersede(db, term)
            with pytest.raises(StaleToken):
                await write("stale")
        if engine:
            await engine.dispose()

    asyncio.run(main())
    assert sorted(db.notes()) == ["a", "b", "c"]


def test_one_fence_serves_several_loops_and_threads(db, lead):
    fence, _, term = lead(db.url)

    async def write(note):
        async with fence.transaction(term) as tx:
            await add(tx, note)
        return tx.sync_engine.pool

    for note in "ab":
        assert asyncio.run(write(note)).checkedin() == 0, "the loop's end closes its connections"
    with fence.transaction(term) as tx:
        add(tx, "c")
    assert db.notes() == ["a", "b", "c"]


SLIPS = {
    "commit": lambda tx: tx.commit(),
    "commit of the transaction object": lambda tx: tx.get_transaction().commit(),
    "rollback": lambda tx: tx.rollback(),
    "close": lambda tx: tx.close(),
    "COMMIT": lambda tx: tx.execute(text("/* now */ commit")),
    "ROLLBACK": lambda tx: tx.exec_driver_sql("ROLLBACK"),
    "chained": lambda tx: tx.exec_driver_sql("COMMIT AND CHAIN"),
    "script": lambda tx: tx.exec_driver_sql("ROLLBACK; INSERT INTO entry (note) VALUES ('x')"),
    "DBAPI commit": lambda tx: tx.connection.commit(),
    "DBAPI close": lambda tx: tx.connection.close(),
    "DBAPI rollback": lambda tx: tx.connection.rollback(),
    "driver commit": lambda tx: tx.connection.driver_connection.commit(),
    "cursor COMMIT": lambda tx: tx.connection.cursor().execute("COMMIT"),
    "session rollback": lambda tx: (s := Session(tx), s.execute(text("SELECT 1")), s.rollback()),
}


@pytest.mark.parametrize(("db", "driver", "options"), ENGINES[2:], indirect=["db"], ids=str)
def test_ending_the_transaction_in_mid_job_commits_nothing_unfenced(db, lead, driver, options):
    engine = create_engine(db.by(driver), **options)
    fence, _, term = lead(engine)
    for name, slip in SLIPS.items():
        if db.kind == "sqlite" and name in ("chained", "script"):
            continue  # They are mere syntax errors there.
        with pytest.raises(ConfigError), fence.transaction(term) as tx:
            add(tx, "before")
            for act in (slip, lambda tx: add(tx, "after"), slip):
                with suppress(Exception):
                    act(tx)
        assert db.notes() == [], name
    with fence.transaction(term) as tx:
        add(tx, "the pool is unharmed")
    with engine.connect() as conn:
        add(conn, "left as found")
    engine.dispose()
    autocommit = "autocommit" in str(options).lower()
    assert db.notes() == ["the pool is unharmed", *["left as found"] * autocommit]


@only_postgresql
def test_a_write_after_the_driver_rolled_back_is_not_committed_for_a_stale_term(db, lead):
    fence, _, term = lead(db.url)
    with pytest.raises(ConfigError), fence.transaction(term) as tx:
        tx.connection.driver_connection.rollback()
        supersede(db, term)
        tx.connection.cursor().execute("INSERT INTO entry (note) VALUES ('stale')")
    assert db.notes() == []


def test_two_tasks_cannot_enter_one_transaction(db, lead):
    fence, _, term = lead(db.url)
    shared = fence.transaction(term)

    async def write(note):
        async with shared as tx:
            await add(tx, note)

    async def main():
        return await asyncio.gather(write("first"), write("second"), return_exceptions=True)

    first, second = asyncio.run(main())
    assert (first, type(second), db.notes()) == (None, ConfigError, ["first"])


def test_a_block_whose_end_is_cut_off_by_a_signal_holds_nothing_up(db, lead):
    fence, _, term = lead(db.url)
    block = fence.transaction(term)
    add(block.__enter__(), "contested")
    del block
    with fence.transaction(term) as tx:
        add(tx, "contested")
    assert db.notes() == ["contested"]


@on_servers
def test_a_connection_kept_from_an_earlier_block_cannot_commit_a_later_one(db, lead):
    with disposing(create_engine(db.by(), pool_size=1)) as engine:
        fence, _, term = lead(engine)
        with fence.transaction(term) as tx:
            kept = tx.connection
        with pytest.raises(KeyError), fence.transaction(term) as tx:
            add(tx, "rolled back")
            with suppress(AttributeError):
                kept.commit()
            raise KeyError
    assert db.notes() == []


ENDING = [
    "\r\n\tCoMmIt ;",
    "SELECT ';'; END",
    "SELECT 1 -- it's\n; ABORT",
    r"SELECT E'\''; ROLLBACK",
    r"SELECT '\'; ROLLBACK WORK",
    "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END; COMMIT",
    "PREPARE TRANSACTION 'x'",
]
HARMLESS = [
    "SAVEPOINT a; ROLLBACK TO SAVEPOINT a; ROLLBACK TRANSACTION TO a",
    "SELECT CASE WHEN true THEN 1 END, 'x; commit; rollback' AS \"; abort\"",
    "DO $x$ BEGIN PERFORM 1; END $x$",
    "PREPARE commit_plan AS SELECT 1",
]


@only_postgresql
def test_which_statements_end_a_transaction(db, lead):
    fence, _, term = lead(db.url)
    for sql in ENDING:
        with pytest.raises(ConfigError), fence.transaction(term) as tx, suppress(exc.DBAPIError):
            add(tx, "before")
            tx.exec_driver_sql(f"{sql}; INSERT INTO entry (note) VALUES ('after')")
    for sql in HARMLESS:
        with fence.transaction(term) as tx:
            tx.exec_driver_sql(sql)
            add(tx, sql)
    assert db.notes() == HARMLESS


@only_postgresql
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "pg8000"])
def test_nothing_gets_round_the_refusal_of_a_commit(db, lead, driver):
    insert = "INSERT INTO entry (note) VALUES ('after')"
    with disposing(create_engine(db.by(driver))) as engine:
        fence, _, term = lead(engine)
        for script in (
            ["SELECT 1/0", f"COMMIT; {insert}"],
            ["SELECT 1/0", "COMMIT AND CHAIN", insert, "COMMIT"],
            ["CLOSE ALL", "COMMIT"],
            [f"/* a /* b */ c */ ROLLBACK; {insert}"],
        ):
            with pytest.raises(ConfigError), fence.transaction(term) as tx:
                add(tx, "before")
                for sql in script:
                    with suppress(Exception):
                        tx.exec_driver_sql(sql)
            assert db.notes() == [], script


@only_postgresql
def test_a_swallowed_error_is_not_taken_for_a_commit(db, lead):
    fence, _, term = lead(db.url)
    with pytest.raises(ConfigError, match="swallowed"), fence.transaction(term) as tx:
        add(tx, "a")
        with suppress(exc.IntegrityError):
            add(tx, "a")
    assert db.notes() == []


@only_sqlite
def test_nothing_follows_a_rollback_that_sqlite_made_by_itself(db, lead):
    with disposing(create_engine(db.url, isolation_level="AUTOCOMMIT")) as engine:
        fence, _, term = lead(engine)
        with pytest.raises(ConfigError, match="rollback"), fence.transaction(term) as tx:
            add(tx, "a")
            with suppress(exc.IntegrityError):
                tx.execute(text("INSERT OR ROLLBACK INTO entry (note) VALUES ('a')"))
            supersede(db, term)
            add(tx, "stale")
    assert db.notes() == []


@only_sqlite
def test_an_engine_that_sends_its_own_begin_still_locks_first(db, lead):
    db.sql("PRAGMA journal_mode = WAL")  # Where a mere read would not hold up a raise.
    with disposing(create_engine(db.url, connect_args={"isolation_level": None})) as engine:
        event.listen(engine, "begin", lambda conn: conn.exec_driver_sql("BEGIN"))
        fence, _, term = lead(engine)
        with fence.transaction(term) as tx:
            with pytest.raises(Unavailable, match="one writer"):
                supersede(db, term, timeout=0.05)
            add(tx, "a")
    assert db.notes() == ["a"]


def test_savepoints_and_sessions_work_inside(db, lead):
    fence, _, term = lead(db.url)
    with fence.transaction(term) as tx:
        with pytest.raises(exc.IntegrityError), tx.begin_nested():
            add(tx, "a")
            add(tx, "a")
        with Session(tx) as session:
            add(session, "b")
            session.commit()
        assert db.notes() == []
    assert db.notes() == ["b"]
    with pytest.raises(exc.ResourceClosedError):
        add(tx, "after its block")


def test_a_term_that_ended_with_no_successor_is_not_leader(db, lead):
    fence, election, term = lead(db.url)
    with pytest.raises(NotLeader) as midway, fence.transaction(term) as tx:
        add(tx, "a")
        election.leave()
    with pytest.raises(NotLeader) as later, fence.transaction(term):
        pytest.fail("the block was entered")
    assert midway.type is later.type is NotLeader
    supersede(db, term)
    with pytest.raises(StaleToken), fence.transaction(term):
        pass
    assert db.notes() == []


@pytest.mark.parametrize("change", ["DELETE FROM {}", "UPDATE {} SET term = 'rewound'"])
def test_a_missing_row_or_an_equal_token_of_another_term_is_a_refusal(db, lead, change):
    fence, _, term = lead(db.url)
    db.sql(change.format("coordinator_fence"))
    with pytest.raises(StaleToken), fence.transaction(term):
        pass


@only_sqlite
def test_misuse_is_named(db, lead):
    fence, _, term = lead(db.url)
    with pytest.raises(ConfigError, match="not a fence of election 'billing'"):
        SqlFence(db.url).transaction(term)
    with pytest.raises(NotLeader, match="unless this node leads"):
        fence.transaction(None)
    with pytest.raises(ConfigError, match="already open"), fence.transaction(term) as tx:
        add(tx, "a")
        with fence.transaction(term):
            pass
    with pytest.raises(ConfigError, match="only PostgreSQL"):
        fence.protect("entry")
    with disposing(create_engine(db.url)) as engine:
        fence, _, term = lead(engine, "other")
        with pytest.raises(ConfigError, match="sync engine"):
            asyncio.run(fence.transaction(term).__aenter__())
    assert db.notes() == []


@on_servers
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_writes_nor_spoils_its_parents_transaction(db, lead):
    fence, _, term = lead(db.url)
    parent, refusals = os.getpid(), 0
    try:
        with fence.transaction(term) as tx:
            add(tx, "before")
            if child := os.fork():
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
            add(tx, "after")
    except ConfigError:
        refusals += 1
        try:
            with fence.transaction(term) as tx:
                add(tx, "child")
        except NotLeader:
            refusals += 1
    finally:
        if os.getpid() != parent:
            os._exit(refusals)
    assert db.notes() == ["before", "after"]


@only_postgresql
def test_connections_that_died_in_the_pool_cost_nothing(db, lead):
    with disposing(create_engine(db.by())) as engine:
        fence, _, term = lead(engine)
        with engine.connect(), engine.connect(), engine.connect():
            pass
        db.sql(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        with fence.transaction(term) as tx:
            add(tx, "a")
    assert db.notes() == ["a"]


@only_postgresql
def test_after_a_lost_connection_the_block_tells_the_truth(db, lead, monkeypatch):
    with Relay(db.by().port) as relay:
        fence, _, term = lead(db.by(port=relay.port, query={"sslmode": "disable"}))
        with fence.transaction(term) as tx:
            add(tx, "its reply is lost")
            relay.drop_next_reply(b"COMMIT")
        assert relay.dropped == 1
        with pytest.raises(Unavailable, match="nothing was written"), fence.transaction(term) as tx:
            add(tx, "lost before its COMMIT")
            relay.reset()
        with pytest.raises(Unavailable, match="nothing was written"), fence.transaction(term) as tx:
            add(tx, "its COMMIT is lost")
            event.listen(tx, "commit", lambda _: relay.reset())
        monkeypatch.setattr(_postgres, "SETTLE", 0.2)
        with pytest.raises(Unavailable, match="may or may not"), fence.transaction(term) as tx:
            add(tx, "nobody can be asked")
            event.listen(tx, "commit", lambda _: relay.refuse())
    assert db.notes() == ["its reply is lost"]
