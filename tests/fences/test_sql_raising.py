"""Raising the fence: against open transactions, other raisers, and a database that is not ready."""

import secrets
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from sqlalchemy import StaticPool, create_engine

import coordinator.fences
from coordinator import ConfigError, NotLeader, StaleToken, Unavailable
from coordinator._sql import postgresql as _postgres
from coordinator.fences import SqlFence, Stamp
from coordinator.queue import SqlQueue
from tests.support import wait_for
from tests.support.databases import add, disposing, on_servers, only_postgresql, supersede
from tests.support.servers import PgBouncer

STAMP = Stamp("prod", "billing", "origin", 2**62, "first")
LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


def test_the_rule_for_raising_and_adopting(db):
    fence = SqlFence(db.url)
    later = replace(STAMP, token=STAMP.token + 1, term="it's \\ later")
    assert fence.raise_to(STAMP, 30) == fence.raise_to(STAMP, 30) == STAMP
    assert fence.raise_to(replace(STAMP, term="rewound"), 30) == STAMP
    assert fence.raise_to(replace(later, origin="wiped"), 30) == STAMP
    assert fence.raise_to(later, 30) == fence.raise_to(STAMP, 30) == later
    for other in (replace(STAMP, election="other"), replace(STAMP, namespace="other")):
        assert fence.raise_to(other, 30) == other
    moved = replace(STAMP, origin="moved", token=1, term="floor")
    assert fence.adopt(moved, 30) == replace(moved, token=later.token)
    fence.close()


def test_many_nodes_can_be_the_first_at_once(db):
    stamps = [replace(STAMP, token=n, term=f"term {n}") for n in range(8)]
    fences, together = [SqlFence(db.url) for _ in stamps], threading.Barrier(len(stamps))

    def first_use(fence, stamp):
        together.wait()
        assert fence.raise_to(stamp, 60).token >= stamp.token
        fence.close()

    with ThreadPoolExecutor(len(stamps)) as pool:
        list(pool.map(first_use, fences, stamps))
    assert db.sql("SELECT token FROM coordinator_fence") == [(7,)]


@only_postgresql
@pytest.mark.parametrize("level", LEVELS)
def test_a_raise_waits_for_writers_and_those_behind_it_are_refused(db, lead, level, monkeypatch):
    """The second writer's snapshot is older than the raise, which is how weaker checks fail."""
    monkeypatch.setattr(_postgres, "GRACE", 60)
    with disposing(create_engine(db.by(), isolation_level=level)) as engine:
        fence, _, term = lead(engine)

        def write():
            with fence.transaction(term) as tx:
                add(tx, "stale")

        with ThreadPoolExecutor() as pool, fence.transaction(term) as tx:
            with tx.begin_nested() as savepoint:
                savepoint.rollback()
            raising = pool.submit(supersede, db, term, 240)
            wait_for(lambda: db.waiting() == 1)
            late = pool.submit(write)
            wait_for(lambda: db.waiting() == 2)
            add(tx, "in time")
        raising.result()
        assert isinstance(late.exception(), StaleToken)
    assert db.notes() == ["in time"]


@only_postgresql
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize("then", ["writes", "commits"])
def test_a_holder_that_stands_still_is_ended_and_told_why(db, lead, driver, then):
    fence, _, term = lead(db.by(driver))
    bystander, _, other = lead(db.url, "other")
    with bystander.transaction(other) as unharmed:
        with pytest.raises(StaleToken), fence.transaction(term) as tx:
            add(tx, "contested")
            supersede(db, term)
            db.sql("INSERT INTO entry (note) VALUES ('contested')")
            if then == "writes":
                add(tx, "stale")
        add(unharmed, "bystander")
    assert db.notes() == ["contested", "bystander"]


@only_postgresql
def test_one_who_is_too_late_ends_nobody(db, lead):
    fence, _, term = lead(db.url)
    late = replace(term.stamp, token=term.token - 1, term="late")
    with fence.transaction(term) as tx:
        assert fence.raise_to(late, 30) == term.stamp
        # As if it had been first in line when it began to wait, and then been frozen.
        connector = fence._database.connector()
        with connector.alone() as conn:
            names = {name: getattr(late, name) for name in ("namespace", "election", "origin")}
            connector.evict(conn, _postgres._EVICT, **names, token=late.token, adopt=False)
        add(tx, "a")
    assert db.notes() == ["a"]


@on_servers
def test_one_leaders_tasks_write_at_once_and_cannot_starve_the_successor(db, lead):
    with disposing(create_engine(db.by(), pool_size=4, max_overflow=0)) as engine:
        fence, _, term = lead(engine)
        all_inside = threading.Barrier(5, timeout=60)

        def task():
            with fence.transaction(term):
                all_inside.wait()
            with pytest.raises((NotLeader, Unavailable)):
                while True:
                    with fence.transaction(term) as tx:
                        add(tx, secrets.token_hex())
                        tx.execute(db.sleep(0.02))

        with ThreadPoolExecutor(4) as pool:
            tasks = [pool.submit(task) for _ in range(4)]
            all_inside.wait()
            wait_for(db.notes)
            fence.raise_to(replace(term.stamp, token=term.token + 1, term="next"), 30)
            at_the_raise = db.notes()
        assert [task.result() for task in tasks] == [None] * 4
    assert db.notes() == at_the_raise


@on_servers
def test_a_full_pool_is_unavailable_and_does_not_stop_a_raise(db, lead):
    with disposing(
        create_engine(db.by(), pool_size=1, max_overflow=0, pool_timeout=0.05)
    ) as engine:
        fence, _, term = lead(engine)
        with engine.connect():
            with pytest.raises(Unavailable, match="larger pool"), fence.transaction(term):
                pass
            assert fence.raise_to(STAMP, 30) == STAMP


@only_postgresql
def test_tables_made_by_hand_serve_a_role_that_can_only_write(db, lead):
    role = f"app_{secrets.token_hex(4)}"
    db.sql(f"CREATE ROLE {role} LOGIN")
    limited = db.by(username=role)
    with pytest.raises(ConfigError, match=r"base\.sql by hand"):
        SqlFence(limited).raise_to(STAMP, 30)
    folder = Path(coordinator.fences.__file__).parent / "ddl" / "postgresql"
    with db.admin.connect() as conn:
        for part in ("base", "fence", "queue"):
            conn.connection.execute((folder / f"{part}.sql").read_text())
    db.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    db.sql(f"GRANT USAGE ON entry_id_seq TO {role}")
    fence, _, term = lead(limited)
    with fence.transaction(term) as tx:
        add(tx, "a")
        assert SqlQueue(limited, "jobs").send(1, key="k", tx=tx)

    fence, _, term = lead(db.url, "other")
    with fence.transaction(term), pytest.raises(Unavailable, match="pg_signal_backend"):
        SqlFence(limited).raise_to(replace(term.stamp, token=term.token + 1), 1.5)


@only_postgresql
def test_behind_pgbouncer_in_transaction_mode(db, lead, postgresql):
    unprepared = {"prepare_threshold": None}
    with (
        PgBouncer(postgresql) as pool,
        disposing(
            create_engine(db.by(port=pool.members[0].port), connect_args=unprepared)
        ) as engine,
    ):
        queue = SqlQueue(engine, "jobs")
        fence, _, term = lead(engine)
        with fence.transaction(term) as tx:
            add(tx, "a")
            queue.send("b", tx=tx)
        message = queue.receive()
        with message.transaction() as tx:
            add(tx, message.body)
        with pytest.raises(StaleToken), fence.transaction(term) as tx:
            add(tx, "stale")
            fence.raise_to(replace(term.stamp, token=term.token + 1, term="next"), 30)
    assert db.notes() == ["a", "b"]


def test_tables_of_a_later_release_are_refused(db):
    fence = SqlFence(db.url)
    fence.raise_to(STAMP, 30)
    db.sql("INSERT INTO coordinator_format VALUES (2)")
    with pytest.raises(ConfigError, match=r"format 2.*upgrade"):
        fence.raise_to(STAMP, 30)
    fence.close()


def test_bad_databases_are_named_without_their_passwords(sandbox, tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, " * 20)
    secret, nobody = "hunter" + "2", f"127.0.0.1:{sandbox.port()}"
    for source, words in [
        (None, "cannot be a NoneType"),
        (f"app:{secret}@{nobody}/bank", "bad database URL"),
        (f"postgresql://app:{secret}@127.0.0.1:port/bank", "bad database URL"),
        (f"postgresql://app:p@{secret}@{nobody}/bank", "percent-encode"),
        (f"oracle://app:{secret}@{nobody}/bank", "not PostgreSQL, MySQL or SQLite"),
        (f"mysql://app:{secret}@{nobody}/bank", "cannot use"),
        (f" PostgreS://app:{secret}@{nobody}/bank\n", "cannot use"),
        (f"postgresql://{nobody}/bank?password={secret}", "cannot use"),
        ("sqlite://", "names no file"),
        (f"sqlite:///{tmp_path}/missing/bank.db", "folder exists"),
        (f"sqlite:///{tmp_path}/notes.txt", "SQLite file"),
        (create_engine(f"sqlite:///{tmp_path}/bank.db", poolclass=StaticPool), "StaticPool"),
    ]:
        with pytest.raises((ConfigError, Unavailable), match=words) as caught:
            SqlFence(source).raise_to(STAMP, 5)
        assert secret not in "".join(traceback.format_exception(caught.value))
