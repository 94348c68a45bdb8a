"""What is particular to a fence on MySQL: silent commits, MyISAM, collations and plain accounts."""

import asyncio
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
from sqlalchemy import Column, Integer, MetaData, String, Table, create_engine, event, exc
from sqlalchemy.orm import Session, registry

from coordinator import ConfigError, NotLeader, StaleToken, Unavailable
from coordinator._servers import Relay
from coordinator._sql import mysql as dialect
from coordinator.fences import SqlFence, Stamp
from coordinator.queue import SqlQueue
from tests.fences.test_sql_migrations import FIRST, PARTS, by_hand
from tests.support import wait_for
from tests.support.databases import add, disposing, only_mysql, supersede

pytestmark = only_mysql

STAMP = Stamp("prod", "billing", "origin", 1, "first")
LEVELS = ["REPEATABLE READ", "AUTOCOMMIT"]
ENDINGS = {
    "CREATE": lambda tx: tx.exec_driver_sql("CREATE TABLE made (n int)"),
    "DDL that fails": lambda tx: tx.exec_driver_sql("ALTER TABLE missing ADD n int"),
    "TRUNCATE": lambda tx: tx.exec_driver_sql("TRUNCATE entry"),
    "LOCK": lambda tx: tx.exec_driver_sql("LOCK TABLES entry WRITE"),
    "BEGIN": lambda tx: tx.exec_driver_sql("BEGIN"),
    "COMMIT": lambda tx: tx.exec_driver_sql("/* now */ commit and chain"),
    "ROLLBACK": lambda tx: tx.exec_driver_sql("ROLLBACK"),
    "procedure": lambda tx: tx.exec_driver_sql("CALL commits()"),
    "autocommit": lambda tx: [tx.exec_driver_sql(f"SET autocommit = {n}") for n in (0, 1)],
    "driver commit": lambda tx: tx.connection.driver_connection.commit(),
    "driver rollback": lambda tx: tx.connection.driver_connection.rollback(),
}


def locked(db):
    """Whether a successor would have to wait."""
    return not db.sql("SELECT 1 FROM coordinator_fence FOR UPDATE SKIP LOCKED")


@contextmanager
def noting(errors):
    try:
        yield
    except BaseException as error:
        errors.append(error)


@pytest.fixture
def account(db):
    """Make an account with these privileges in the database, and return its URL."""

    def make(privileges):
        name = f"app_{secrets.token_hex(4)}"
        db.sql(f"CREATE USER {name}")
        db.sql(f"GRANT {privileges} ON {db.by().database}.* TO {name}")
        return db.by(username=name, password="")

    return make


@pytest.mark.parametrize("level", LEVELS)
def test_no_statement_ends_the_transaction_or_drops_its_lock(db, lead, level):
    db.sql("CREATE PROCEDURE commits() COMMIT")
    with disposing(create_engine(db.by(), isolation_level=level)) as engine:
        fence, _, term = lead(engine)
        for name, ending in ENDINGS.items():
            with pytest.raises(ConfigError, match="none of it"), fence.transaction(term) as tx:
                add(tx, "before")
                with suppress(Exception):
                    ending(tx)
                assert (locked(db), db.notes()) == (True, []), name
                ending(tx)
            assert (locked(db), db.notes()) == (False, []), name


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("slip", ["commit", "rollback", "close"])
def test_nothing_lands_after_the_block_has_ended_its_connections_work(db, lead, level, slip):
    with disposing(create_engine(db.by(), isolation_level=level, pool_size=1)) as engine:
        fence, _, term = lead(engine)
        with pytest.raises(ConfigError), fence.transaction(term) as tx:
            cursor = tx.connection.cursor()
            add(tx, "before")
            raw = "INSERT INTO entry (note) VALUES ('raw')"
            for act in (getattr(tx, slip), lambda: add(tx, "after"), lambda: cursor.execute(raw)):
                with suppress(Exception):
                    act()
        with fence.transaction(term) as tx:
            add(tx, "the pool is unharmed")
        with engine.connect() as conn:
            add(conn, "left as found")
    assert db.notes() == ["the pool is unharmed", *["left as found"] * (level == "AUTOCOMMIT")]


@pytest.mark.parametrize("level", LEVELS)
def test_nothing_follows_a_deadlock_that_was_swallowed(db, lead, level):
    """The server has rolled back by then, and a successor can come in."""
    with disposing(create_engine(db.by(), isolation_level=level)) as engine:
        fence, _, term = lead(engine)
        with (
            ThreadPoolExecutor() as pool,
            db.admin.connect().execution_options(isolation_level="READ COMMITTED") as rival,
            pytest.raises(ConfigError, match="swallowed"),
            fence.transaction(term) as tx,
        ):
            for number in range(20):  # The server spares whoever has written more.
                add(rival, f"rival {number}")
            add(tx, "ours")
            waiting = pool.submit(add, rival, "ours")
            wait_for(db.waiting)
            with pytest.raises(exc.OperationalError, match="Deadlock"):
                add(tx, "rival 0")
            waiting.result()
            supersede(db, term)
            with suppress(exc.DBAPIError):
                add(tx, "stale")
    assert db.notes() == []


def test_an_orm_session_that_rolls_back_shows_its_own_error(db, lead):
    class Entry:
        pass

    columns = Column("id", Integer, primary_key=True), Column("note", String(500))
    registry().map_imperatively(Entry, Table("entry", MetaData(), *columns))
    fence, _, term = lead(db.url)
    with pytest.raises(exc.IntegrityError), fence.transaction(term) as tx, Session(tx) as session:
        add(tx, "twice")
        session.add(Entry(note="twice"))
        session.flush()
    assert db.notes() == []


def test_listeners_that_reach_outside_the_transaction_are_named(db, lead):
    with disposing(create_engine(db.by())) as engine:
        fence, _, term = lead(engine)
        with pytest.raises(ConfigError, match="has committed"), fence.transaction(term) as tx:
            add(tx, "inside")
            event.listen(tx, "commit", lambda conn: add(conn, "late"))
        event.listen(engine, "begin", lambda conn: conn.exec_driver_sql("BEGIN"))
        with pytest.raises(ConfigError, match="had begun"), fence.transaction(term):
            pytest.fail("the block was entered")
    assert db.notes() == ["inside"]


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_a_raise_waits_for_writers_and_those_behind_it_are_refused(db, lead, level, monkeypatch):
    monkeypatch.setattr(dialect, "GRACE", 60)
    with disposing(create_engine(db.by(), isolation_level=level)) as engine:
        fence, _, term = lead(engine)

        def write():
            with fence.transaction(term) as tx:
                add(tx, "stale")

        with ThreadPoolExecutor() as pool, fence.transaction(term) as tx:
            raising = pool.submit(supersede, db, term, 240)
            wait_for(lambda: db.waiting() == 1)
            late = pool.submit(write)
            wait_for(lambda: db.waiting() == 2)
            add(tx, "in time")
        raising.result()
        assert isinstance(late.exception(), StaleToken)
    assert db.notes() == ["in time"]


def test_a_plain_account_ends_all_of_its_frozen_writers_and_nobody_else(db, lead, account):
    by_hand(db, *PARTS, FIRST)
    url = account("SELECT, INSERT, UPDATE, DELETE")
    (fence, _, term), (bystander, _, other) = lead(url), lead(url, "Billing")
    inside, raised = threading.Barrier(4, timeout=60), threading.Event()

    def stand_still(note):
        with fence.transaction(term) as tx:
            add(tx, note)
            inside.wait()
            raised.wait(60)

    with ThreadPoolExecutor() as pool, bystander.transaction(other) as unharmed:
        writers = [pool.submit(stand_still, note) for note in "abc"]
        inside.wait()
        assert SqlFence(url).raise_to(replace(term.stamp, token=0), 30) == term.stamp
        successor = replace(term.stamp, token=term.token + 1, term="next")
        assert SqlFence(url).raise_to(successor, 30) == successor
        raised.set()
        add(unharmed, "a")
    assert [type(writer.exception()) for writer in writers] == [StaleToken] * 3
    assert db.notes() == ["a"]


def test_a_stale_writer_frozen_at_its_check_does_not_block_a_later_successor(db, lead):
    with disposing(create_engine(db.by(), isolation_level="REPEATABLE READ")) as engine:
        fence, _, term = lead(engine)
        third, raised = replace(supersede(db, term), token=term.token + 2, term="third"), []

        @event.listens_for(engine, "after_cursor_execute")
        def stand_still(conn, cursor, statement, *_):
            if "SHARE MODE" in statement and not raised:
                assert locked(db)
                raised.append(fence.raise_to(third, 5))

        with pytest.raises(StaleToken), fence.transaction(term):
            pytest.fail("the block was entered")
    assert raised == [third]


def test_what_an_account_lacks_is_named(db, lead, account):
    limited = account("SELECT, INSERT, UPDATE, DELETE")
    with pytest.raises(ConfigError, match=r"mysql/base\.sql by hand"):
        SqlFence(limited).raise_to(STAMP, 30)
    by_hand(db, *PARTS)
    fence, _, term = lead(limited)
    with fence.transaction(term) as tx:
        assert SqlQueue(limited, "jobs").send(1, key="k", tx=tx)
    with pytest.raises(ConfigError, match="with TRIGGER"):
        fence.protect("entry")

    fence, _, term = lead(db.url, "other")
    with fence.transaction(term), pytest.raises(Unavailable, match="use one account"):
        SqlFence(limited).raise_to(replace(term.stamp, token=term.token + 1), 0.5)


def test_a_myisam_table_is_named(db, lead, mysql):
    allow = {**db.by().query, "init_command": "DO 0"}
    if not mysql.is_mariadb:
        allow["init_command"] = "SET xa_detach_on_prepare = OFF"
    fence, _, term = lead(db.by(query=allow))
    with fence.transaction(term) as tx:
        tx.exec_driver_sql("CREATE TEMPORARY TABLE scratch SELECT 1")
    db.sql("CREATE TABLE legacy (n int) ENGINE=MyISAM")
    try:
        for use in (
            lambda: SqlFence(db.url).raise_to(STAMP, 30),
            lambda: fence.protect("legacy"),
            lambda: SqlQueue(db.url, "jobs").send(1),
        ):
            with pytest.raises(ConfigError, match=r"legacy.* is MyISAM"):
                use()
        with pytest.raises(ConfigError, match=r"legacy.* is MyISAM"), fence.transaction(term) as tx:
            tx.exec_driver_sql("INSERT INTO legacy VALUES (1)")
            add(tx, "rolled back")
        with fence.transaction(term) as tx:
            add(tx, "kept")
            tx.exec_driver_sql("SELECT 1 / 0 FROM legacy")  # a warning of another kind
    finally:
        db.sql("DROP TABLE legacy")
    assert db.notes() == ["kept"]


def test_names_differ_by_case_accent_and_final_space(db):
    fence, queue = SqlFence(db.url), SqlQueue(db.url, "jobs")
    for stamp in (replace(STAMP, token=2), replace(STAMP, election="Billing")):
        assert fence.raise_to(stamp, 30) == stamp
    names = ["e", "E", "é", "e ", "🙂", "🙃"]
    assert [queue.send(name, key=name) for name in names * 2] == [True] * 6 + [False] * 6
    assert SqlQueue(db.url, "Jobs").receive() is None
    message = queue.receive()
    assert [message.once(name, lambda tx, name=name: name) for name in names] == names
    fence.close()
    queue.close()


def test_a_protected_table_takes_only_fenced_writes(db, lead):
    def refused(statement):
        with pytest.raises(exc.DBAPIError, match="is protected"):
            db.sql(statement)

    with disposing(create_engine(db.by(), pool_size=1)) as engine:
        fence, _, term = lead(engine)
        fence.protect("entry")
        fence.protect(f"{db.by().database}.entry")
        assert len(db.sql("SHOW TRIGGERS")) == 3
        with fence.transaction(term) as tx:
            add(tx, "fenced")
        with engine.connect() as same, pytest.raises(exc.DBAPIError, match="is protected"):
            add(same, "forgotten")
    refused("UPDATE entry SET note = 'x'")
    refused("DELETE FROM entry")
    refused("REPLACE INTO entry VALUES (1, 'x')")
    queue = SqlQueue(db.url, "jobs")
    queue.send(1)
    with queue.receive().transaction() as tx:
        add(tx, "a worker's")
    queue.close()
    with db.admin.connect() as conn:
        conn.exec_driver_sql("SET @coordinator_unfenced = 1")
        add(conn, "a migration's")
    fence.unprotect("entry")
    db.sql("INSERT INTO entry (note) VALUES ('free')")
    assert db.notes() == ["fenced", "a worker's", "a migration's", "free"]

    odd = "Odd`; DROP TABLE entry; %s"
    Table(odd, MetaData(), Column("n", Integer)).create(db.admin)
    fence.protect(odd)
    refused(f"INSERT INTO `{odd.replace('`', '``')}` VALUES (1)")
    for missing in ("ENTRY", "a.b.c", "", None):
        with pytest.raises(ConfigError, match="table"):
            fence.protect(missing)


@pytest.mark.parametrize("aio", [False, True], ids=["sync", "asyncio"])
def test_a_run_past_its_timeout_loses_its_statement_and_its_locks(db, lead, aio):
    fence, election, _ = lead(db.url)
    raised = []

    def hang(run):
        with noting(raised), fence.transaction(run) as tx:
            add(tx, "contested")
            tx.execute(db.sleep(600))

    async def hang_in_asyncio(run):
        with noting(raised):
            async with fence.transaction(run) as tx:
                await add(tx, "contested")
                await tx.execute(db.sleep(600))

    election.task(every="1s", name="hang", timeout=2)(hang_in_asyncio if aio else hang)
    assert isinstance(wait_for(lambda: raised, 60)[0], NotLeader | asyncio.CancelledError)
    election.leave()
    wait_for(lambda: not locked(db))
    assert db.notes() == []


def test_a_worker_frozen_just_before_its_commit_loses_the_message(db, monkeypatch):
    monkeypatch.setattr(dialect, "IDLE", 1)
    with Relay(db.by().port) as relay, disposing(create_engine(db.by(port=relay.port))) as engine:
        successor = SqlQueue(db.url, "jobs")
        successor.send(1)
        message, taken = SqlQueue(engine, "jobs", visibility=0.1).receive(), []

        @event.listens_for(engine, "after_cursor_execute")
        def freeze(conn, cursor, statement, *_):
            if statement.startswith("DELETE FROM coordinator_message") and not taken:
                taken.append(successor.receive(wait=60))

        with pytest.raises(StaleToken), message.transaction() as tx:
            add(tx, "stale")
    assert (taken[0].attempt, db.notes()) == (2, [])
    successor.close()


def test_after_a_lost_connection_the_block_tells_the_truth(db, lead):
    with Relay(db.by().port) as relay:
        fence, _, term = lead(db.by(port=relay.port))
        with pytest.raises(Unavailable, match="may or may not"), fence.transaction(term) as tx:
            add(tx, "its reply is lost")
            relay.drop_next_reply(b"XA COMMIT")
        with pytest.raises(Unavailable, match="nothing was written"), fence.transaction(term) as tx:
            add(tx, "lost before its commit")
            relay.reset()
        with fence.transaction(term) as tx:
            add(tx, "lost after its commit")
            event.listen(tx, "commit", lambda _: relay.reset())
        queue = SqlQueue(db.by(port=relay.port), "jobs")
        queue.send(1)
        relay.reset()  # Connections that died in the pool cost nothing.
        assert queue.send(2)
        queue.close()
    assert db.notes() == ["its reply is lost", "lost after its commit"]


def test_a_transaction_on_another_database_is_refused(db, mysql):
    queue = SqlQueue(db.url, "jobs")
    with (
        disposing(create_engine(db.by(database="coordinator"))) as engine,
        engine.begin() as tx,
        pytest.raises(ConfigError, match="where queue 'jobs' lives"),
    ):
        queue.send(1, tx=tx)


def test_urls(db):
    assert SqlFence(db.url.replace("mysql:", "mariadb:")).raise_to(STAMP, 30) == STAMP
    for url, words in [
        (db.by(database=""), "name a database"),
        (db.by(query={"namespace": "prod"}), "unknown option 'namespace'"),
        (db.by(query={"ssl_disabled": "false"}), "leave it out"),
    ]:
        with pytest.raises(ConfigError, match=words):
            SqlFence(url)
