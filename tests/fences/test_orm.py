"""The SQLAlchemy ORM: implicit fencing, sessions, a schema of our own, and Alembic."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import String, create_engine, event, exc, insert, select, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from coordinator import ConfigError, NotLeader, StaleToken, Unavailable, aio
from coordinator._servers import Relay
from coordinator.fences import SqlFence, include_object
from coordinator.queue import SqlQueue
from coordinator.testing import Cluster
from tests.support import wait_for
from tests.support.databases import (
    add,
    disposing,
    in_a_run,
    on_servers,
    only_postgresql,
    only_sqlite,
    supersede,
)


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "entry"

    id: Mapped[int] = mapped_column(primary_key=True)
    note: Mapped[str] = mapped_column(String(500))


@pytest.fixture
def engine(db):
    with disposing(create_engine(db.by())) as engine:
        yield engine


def save(engine, *notes):
    with Session(engine) as session:
        session.add_all(Entry(note=note) for note in notes)
        session.commit()


def ways_to_write(engine):
    def core(statement, *params):
        with engine.begin() as conn:
            conn.execute(statement, *params)

    def verbatim(note):
        with engine.execution_options(no_parameters=True).begin() as conn:
            conn.exec_driver_sql(f"INSERT INTO entry (note) VALUES ('{note}')")

    def in_a_savepoint(note):
        with Session(engine) as session, session.begin():
            session.begin_nested().rollback()
            with session.begin_nested():
                session.add(Entry(note=note))

    return [
        lambda note: save(engine, note),
        lambda note: core(insert(Entry), [{"note": note}, {"note": f"{note}'"}]),
        verbatim,
        in_a_savepoint,
    ]


def test_every_transaction_of_a_run_is_fenced_and_no_other(db, lead, engine):
    _, election, term = lead(engine, implicit=True)

    def task(run):
        for n, write in enumerate(ways_to_write(engine)):
            write(str(n))
        with Session(engine) as session:
            add(session, "rolled back")
            session.rollback()
            add(session, "kept")
            session.commit()
            supersede(db, term)
            with pytest.raises(StaleToken):
                add(session, "stale, in the same session")
        for write in ways_to_write(engine):
            with pytest.raises(StaleToken):
                write("stale")

    in_a_run(election, task)
    save(engine, "a web request's")
    assert db.notes() == ["0", "1", "1'", "2", "3", "kept", "a web request's"]
    assert engine.pool.checkedout() == 0


@on_servers
@pytest.mark.parametrize("then", ["writes", "commits", "is frozen at COMMIT"])
def test_a_successor_ends_an_open_transaction(db, lead, engine, then):
    _, election, term = lead(engine, implicit=True)

    def task(run):
        with Session(engine) as session:
            add(session, "open")
            if then == "is frozen at COMMIT" and db.kind == "postgresql":
                event.listen(session.connection(), "commit", lambda _: supersede(db, term))
            else:
                supersede(db, term)
            if then == "writes":
                add(session, "stale")
            session.commit()

    with pytest.raises(StaleToken):
        in_a_run(election, task)
    assert db.notes() == []


def test_a_commit_that_is_refused_leaves_nothing_for_the_pools_next_user(db, lead, engine):
    _, election, _ = lead(engine, implicit=True)

    def task(run):
        with engine.connect() as conn:
            add(conn, "late")
            run._term.end("lease lapsed")
            conn.commit()

    with pytest.raises(NotLeader):
        in_a_run(election, task)
    save(engine, "next")
    assert db.notes() == ["next"]


def test_ending_a_transaction_behind_sqlalchemy_commits_nothing_unfenced(db, lead, engine):
    _, election, _ = lead(engine, implicit=True)

    def task(run):
        for sql in ("COMMIT", "ROLLBACK"):
            with pytest.raises(ConfigError), engine.begin() as conn:
                add(conn, "before")
                with suppress(ConfigError, exc.DBAPIError):
                    conn.exec_driver_sql(sql)
                add(conn, "after")
                if db.kind == "mysql":  # The server has refused it, and the transaction goes on.
                    raise ConfigError

    in_a_run(election, task)
    assert db.notes() == []


def test_autocommit_is_never_unfenced(db, lead, engine):
    _, election, term = lead(engine, implicit=True)

    def task(run):
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as conn:
            add(conn, "a")
            assert db.notes() == ["a"]
            with pytest.raises(exc.IntegrityError):
                add(conn, "a")
            assert conn.scalars(select(Entry.note)).all() == ["a"]
            supersede(db, term)
            add(conn, "stale")

    refusal, notes = (ConfigError, []) if db.kind == "sqlite" else (StaleToken, ["a"])
    with pytest.raises(refusal):
        in_a_run(election, task)
    assert db.notes() == notes


@only_postgresql
def test_a_transaction_begun_in_sql_is_refused_before_it_has_written(db, lead, engine):
    _, election, _ = lead(engine, implicit=True)

    def task(run):
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as conn:
            conn.exec_driver_sql("start transaction")
            add(conn, "half")
            conn.exec_driver_sql("ROLLBACK")

    with pytest.raises(ConfigError) as refusal:
        in_a_run(election, task)
    assert db.notes() == []
    refusal.match("BEGIN was not sent")


@only_postgresql
def test_a_session_that_committed_unheard_says_so(db, lead, postgresql):
    def task(run):
        with Session(engine) as session:
            add(session, "a")
            relay.drop_next_reply(b"COMMIT")
            session.commit()

    relay = Relay(postgresql.members[0].port)
    with relay, disposing(create_engine(db.by(port=relay.port))) as engine:
        _, election, _ = lead(engine, implicit=True)
        with pytest.raises(Unavailable, match="has committed"):
            in_a_run(election, task)
    assert db.notes() == ["a"]


@only_postgresql
def test_a_queue_on_the_engine_receives_beside_a_block(db, lead, engine):
    fence, election, _ = lead(engine, implicit=True)
    (queue := SqlQueue(engine, "jobs")).send("job")

    def task(run):
        with fence.transaction(run):
            return queue.receive().body

    assert in_a_run(election, task) == "job"


def test_asyncio_runs_are_fenced(db, namespace):
    driver = {"postgresql": "asyncpg", "mysql": "asyncmy", "sqlite": "aiosqlite"}[db.kind]
    engine = create_async_engine(db.by(driver))

    async def write(note):
        async with AsyncSession(engine) as session:
            session.add(Entry(note=note))
            await session.commit()

    async def main():
        fence, outcome = SqlFence(engine, implicit=True), asyncio.Queue()

        async def work(run):
            await asyncio.create_task(write("in a child task"))
            async with fence.session(run) as session:
                session.add(Entry(note="in a session"))
            await fence.raise_to(replace(run.term.stamp, token=run.token + 1, term="next"), 30)
            await write("stale")

        async with aio.Coordinator(f"memory://{namespace}", ttl=60) as co:

            @co.election("billing", fences=[fence]).task(every="100ms")
            async def task(run):
                outcome.put_nowait(working := asyncio.create_task(work(run)))
                await asyncio.wait([working])

            with pytest.raises(StaleToken):
                await (await outcome.get())
        await write("outside")
        await engine.dispose()

    asyncio.run(main())
    assert db.notes() == ["in a child task", "in a session", "outside"]


def test_steps_and_open_transactions_do_not_mix(db, lead, engine):
    fence, election, _ = lead(engine, implicit=True)

    def task(run):
        with Session(engine) as session:
            add(session, "open")
            with pytest.raises(ConfigError, match="commit or close its session"):
                fence.once(run, "step", pytest.fail)
        with pytest.raises(ConfigError, match=r"Session\(tx\)"):
            fence.once(run, "step", lambda tx: save(engine, "beside the step"))
        fence.once(run, "step", lambda tx: Session(tx).add(Entry(note="in the step")))

    in_a_run(election, task)
    assert db.notes() == ["in the step"]


@only_sqlite
def test_misuse_is_named(db, lead, engine):
    with pytest.raises(ConfigError, match="pass the engine"):
        SqlFence(db.url, implicit=True)
    with pytest.raises(ConfigError, match="only PostgreSQL"):
        SqlFence(engine, schema="ops")
    lead(engine, implicit=True)
    _, other, _ = lead(db.url, "reports")
    with pytest.raises(ConfigError, match=r"election\('reports', fences"):
        in_a_run(other, lambda run: save(engine, "unfenced"))
    _, third, _ = lead(engine, "third", implicit=True)
    in_a_run(third, lambda run: save(engine, "by its own fence"))
    assert db.notes() == ["by its own fence"]


@only_postgresql
def test_protect_catches_the_thread_that_the_fence_cannot_see(db, lead, engine):
    fence, election, _ = lead(engine, implicit=True)
    fence.protect("entry")
    queue = SqlQueue(engine, "jobs")

    def task(run):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(copy_context().run, save, engine, "with the context").result()
            with pytest.raises(exc.DBAPIError, match="is protected"):
                pool.submit(save, engine, "without").result()
        queue.send("on its own connection")

    in_a_run(election, task)
    assert (db.notes(), queue.receive().body) == (["with the context"], "on its own connection")


@only_postgresql
def test_a_statement_that_outlasts_the_timeout_is_cut_off(db, lead, engine):
    _, election, _ = lead(engine, implicit=True)

    def task(run):
        with engine.begin() as conn:
            add(conn, "contested")
            conn.execute(text("SELECT pg_sleep(600)"))

    with pytest.raises(NotLeader, match="timeout"):
        in_a_run(election, task, timeout="1s")
    save(engine, "contested")


def test_a_session_that_a_run_drops_is_collected(db, lead, engine):
    _, election, _ = lead(engine, implicit=True)

    def task(run):
        add(Session(engine), "never committed")
        run.sleep(0.3)  # The thread that enforces timeouts has looked at it by then.

    in_a_run(election, task, timeout="1h")
    wait_for(lambda: gc.collect() >= 0 and not engine.pool.checkedout())
    save(engine, "next")
    assert db.notes() == ["next"]


@only_sqlite
def test_a_replay_drops_its_writes_and_an_undo_keeps_its_own(db, engine, tmp_path):
    steps_url, passes = f"sqlite:///{tmp_path}/steps.db", []

    def task(steps, run):
        passes.append(run.replaying)
        save(engine, f"pass {len(passes)}")
        steps.once(run, "a", lambda tx: 1, undo=lambda tx, _: save(engine, "undone"))
        run.sleep("1d")

    with Cluster() as cluster:
        nodes = [cluster.coordinator(name) for name in "ab"]
        for node in nodes:
            steps = SqlFence(steps_url)
            election = node.election("billing", fences=[SqlFence(engine, implicit=True), steps])
            election.task(every="1d", name="task", attempts=1)(partial(task, steps))
            node.start()
        while not passes:
            cluster.advance("1h")
        cluster.crash(nodes[0])
        cluster.advance("1m")
    assert (passes, db.notes()) == ([False, True], ["pass 1", "undone"])


def test_a_session_commits_with_its_block(db, lead):
    fence, _, term = lead(db.url)
    with fence.session(term) as session:
        session.add(Entry(note="committed"))
        session.commit()
        assert db.notes() == []
        session.add(Entry(note="committed"))
        with pytest.raises(exc.IntegrityError):
            session.flush()
        session.rollback()
        add(session, "rolled back")
        session.rollback()
        session.add(kept := Entry(note="never flushed"))
    assert kept.note == "never flushed"
    with pytest.raises(KeyError), fence.session(term) as session:
        session.add(Entry(note="lost with its block"))
        session.commit()
        raise KeyError
    supersede(db, term)
    with pytest.raises(StaleToken), fence.session(term):
        pytest.fail("the block was entered")
    assert db.notes() == ["committed", "never flushed"]


@on_servers
def test_a_rollback_of_a_session_keeps_the_fence(db, lead):
    fence, _, term = lead(db.url)
    with pytest.raises(StaleToken), fence.session(term) as session:
        add(session, "rolled back")
        session.rollback()
        supersede(db, term)
        session.add(Entry(note="stale"))
    assert db.notes() == []


@only_sqlite
def test_a_session_of_the_users_own_loses_nothing_silently(db, lead):
    fence, _, term = lead(db.url)
    with fence.transaction(term) as tx:
        Session(tx).add(Entry(note="left open"))
    with fence.transaction(term) as tx, Session(tx) as session:
        assert session.scalars(select(Entry)).one().note == "left open"
    with fence.transaction(term) as tx, Session(tx) as session:
        session.add(thought_better_of := Entry(note="expunged"))
        session.expunge(thought_better_of)
        session.commit()
    for change in (
        lambda session: session.add(Entry(note="added")),
        lambda session: setattr(session.get(Entry, 1), "note", "changed"),
    ):
        closed = pytest.raises(ConfigError, match="closed before its commit")
        with closed, fence.transaction(term) as tx, Session(tx) as session:
            change(session)
    assert db.notes() == ["left open"]


@only_postgresql
def test_a_schema_holds_all_that_is_ours(db, lead, engine):
    with pytest.raises(ConfigError, match="bad schema"):
        SqlFence(engine, schema='x"; DROP TABLE entry')
    fence, election, term = lead(engine, "coordinator_billing", implicit=True, schema="Ops")
    fence.protect("entry")

    def task(run):
        save(engine, "implicit")
        fence.once(run, "step", lambda tx: add(tx, "step").rowcount)
        fence.once_for("key", lambda tx: add(tx, "key").rowcount)
        with Session(engine) as session:
            add(session, "stale")
            successor = SqlFence(db.by(query={"options": '-csearch_path="Ops"'}))
            for each in (fence, successor):
                stamp = replace(term.stamp, token=term.token + 1, term="next")
                assert each.raise_to(stamp, 30) == stamp
            successor.close()
            session.commit()

    with pytest.raises(StaleToken):
        in_a_run(election, task)
    assert db.notes() == ["implicit", "step", "key"]
    homes = db.sql(
        "SELECT CAST(relnamespace AS regnamespace) FROM pg_class WHERE relname ~ '^coordinator' "
        "UNION SELECT pronamespace FROM pg_proc WHERE proname ~ '^coordinator'"
    )
    assert homes == [('"Ops"',)]


def test_alembic_proposes_nothing_for_our_tables(db, lead, engine):
    lead(engine)
    SqlQueue(engine, "jobs").send(1)
    db.sql("CREATE TABLE forgotten (id integer PRIMARY KEY)")

    def dropped(**options):
        with engine.connect() as conn:
            changes = compare_metadata(
                MigrationContext.configure(conn, opts=options), Base.metadata
            )
        assert options == {} or "coordinator" not in str(changes)
        return {change[1].name for change in changes if change[0] == "remove_table"}

    assert dropped() > {"forgotten", "coordinator_fence", "coordinator_message"}
    assert dropped(include_object=include_object) == {"forgotten"}
