"""The fence and the queue on PostgreSQL as it is really run: pooled, proxied, shared, limited."""

import asyncio
import contextlib
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from sqlalchemy import create_engine, event, make_url, text

from coordinator import ConfigError, StaleToken, Unavailable, aio
from coordinator._sql import postgresql as _postgres
from coordinator.fences import SqlFence
from coordinator.queue import AsyncSqlQueue, SqlQueue
from tests.support import wait_for
from tests.support.databases import Db, add, disposing
from tests.support.servers import PgBouncer
from tests.support.stores import Switch, on_a_loop

WAYS = ["psycopg", "psycopg2", "pg8000", "async psycopg", "async asyncpg"]
every_way = pytest.mark.parametrize("way", WAYS)
but_pg8000 = pytest.mark.parametrize("way", [way for way in WAYS if way != "pg8000"])


@pytest.fixture
def db(database):
    return Db(database)


@pytest.fixture
def encoded(db, encoding):
    """The name of a second database, in the test's `encoding`."""
    name = f"{db.by().database}_encoded"
    db.sql(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    yield name
    db.sql(f"DROP DATABASE {name} WITH (FORCE)")


class Service:
    """A fence and a queue from one URL, used from sync or asyncio code through the same calls.

    Work on a transaction is a generator, which yields each call so that asyncio can await it.
    """

    def __init__(self, way, url):
        self.aio = way.startswith("async")
        self.url = make_url(url).set(drivername=f"postgresql+{way.split()[-1]}")
        self.queue = (AsyncSqlQueue if self.aio else SqlQueue)(self.url, "jobs", attempts=1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self.aio:
            self.queue.close()

    async def call(self, method, *args, **named):
        if self.aio:
            return await method(*args, **named)
        return await asyncio.to_thread(method, *args, **named)

    def function(self, work):
        def plain(*args):
            for _ in work(*args):
                pass
            return "done"

        async def awaited(*args):
            for call in work(*args):
                await call
            return "done"

        return awaited if self.aio else plain

    def block(self, transaction, work):
        def plain():
            with transaction as tx:
                self.function(work)(tx)

        async def awaited():
            async with transaction as tx:
                await self.function(work)(tx)

        return awaited() if self.aio else plain()

    async def write(self, transaction, work):
        await self.call(self.block, transaction, work)

    async def handle(self, work):
        assert await self.call(self.queue.handle, self.function(work), wait=1)

    async def send(self, body, **named):
        assert await self.call(self.queue.send, body, **named)

    async def pass_on(self, note):
        """Send a message whose handler adds the note in a step."""
        await self.send(note)
        await self.handle(lambda m: [m.once("add", self.function(adding(m.body)))])


def adding(note):
    return lambda tx: [add(tx, note)]


def new_role(db, options=""):
    role = f"role_{secrets.token_hex(4)}"
    db.sql(f"CREATE ROLE {role} {options}")
    return role


@every_way
@on_a_loop
async def test_a_url_works_behind_pgbouncer(db, lead, postgresql, way):
    with PgBouncer(postgresql) as pool, Service(way, db.by(port=pool.members[0].port)) as service:
        # Each transaction then gets another session than the last.
        with contextlib.ExitStack() as held:
            engine = held.enter_context(disposing(create_engine(db.by(port=service.url.port))))
            for _ in range(3):
                held.enter_context(engine.connect()).execute(text("SELECT 1"))
        fence, _, term = lead(service.url)
        for n in range(8):
            await service.write(fence.transaction(term), adding(f"fenced {n}"))
            await service.pass_on(f"handled {n}")
    assert len(db.notes()) == 16


@every_way
@on_a_loop
async def test_senders_that_share_pgbouncers_sessions_store_their_own_text(db, postgresql, way):
    keys = [f"key {n}" for n in range(100)]
    with PgBouncer(postgresql) as pool, Service(way, db.by(port=pool.members[0].port)) as service:

        async def send(keys):
            for key in keys:
                await service.send(key, key=key)

        await asyncio.gather(*(send(keys[start::4]) for start in range(4)))
    stored = db.sql("SELECT key, body FROM coordinator_message")
    assert {key: json.loads(body) for key, body in stored} == {key: key for key in keys}


def test_pg8000_reads_each_tables_own_columns_behind_pgbouncer(db, lead, postgresql):
    for n in range(20):
        db.sql(f"CREATE TABLE t{n} (id int PRIMARY KEY, c{n} int, version int)")
    with PgBouncer(postgresql) as pool, ThreadPoolExecutor(4) as threads:
        fence, _, term = lead(db.by("pg8000", port=pool.members[0].port))

        def update(n):
            return fence.update(term, f"t{n}", {"id": 1}, lambda _: {f"c{n}": n})[f"c{n}"]

        assert list(threads.map(update, range(20), timeout=60)) == list(range(20))


def test_a_send_that_freezes_on_pg8000_loses_its_locks(db):
    """Its statement has a transaction of its own there, which other drivers' do not."""
    other, sent = SqlQueue(db.url, "jobs"), []

    def freeze(conn, cursor, statement, *_):
        if "INSERT INTO coordinator_message" in statement:
            sent.append(other.send("other", key="k"))  # It waits for the key's lock.

    with disposing(create_engine(db.by("pg8000"))) as engine, contextlib.closing(other):
        event.listen(engine, "after_cursor_execute", freeze)
        with pytest.raises(Unavailable):
            SqlQueue(engine, "jobs").send("frozen", key="k")
    assert sent == [True]
    assert db.sql("SELECT body FROM coordinator_message") == [('"other"',)]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "pg8000"])
def test_a_tenant_that_a_begin_listener_sets_does_not_reach_our_statements(db, driver):
    db.sql("CREATE SCHEMA tenant")
    with disposing(create_engine(db.by(driver))) as engine:
        event.listen(engine, "begin", lambda c: c.exec_driver_sql("SET LOCAL search_path = tenant"))
        queue = SqlQueue(engine, "jobs")
        queue.send("alone")
        with engine.begin() as tx:
            queue.send("with others", tx=tx)
        assert [queue.receive().body for _ in range(2)] == ["alone", "with others"]


@every_way
@pytest.mark.parametrize("setting", ["search_path", "role"])
@on_a_loop
async def test_a_block_may_switch_to_a_tenant(db, lead, way, setting):
    role = new_role(db)
    db.sql(f"CREATE SCHEMA {role} AUTHORIZATION {role}")
    db.sql(f"CREATE TABLE {role}.seen (setting text)")
    db.sql(f"GRANT INSERT ON {role}.seen TO {role}")
    db.sql(
        f"CREATE FUNCTION {role}.check() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        f"ASSERT current_setting('{setting}') = '{role}'; RETURN NULL; END $$"
    )
    for when in ("IMMEDIATE", "DEFERRED"):
        db.sql(
            f"CREATE CONSTRAINT TRIGGER {when}_check AFTER INSERT ON {role}.seen "
            f"DEFERRABLE INITIALLY {when} FOR EACH ROW EXECUTE FUNCTION {role}.check()"
        )
    with Service(way, db.url) as service:

        def work(tx):
            yield tx.execute(text(f"SET LOCAL {setting} = {role}"))
            yield service.queue.send("next", key=secrets.token_hex(), tx=tx)
            yield tx.execute(text(f"INSERT INTO {role}.seen VALUES ('')"))

        def handler(message):
            yield message.once("step", service.function(work))
            yield service.block(message.transaction(), work)

        fence, _, term = lead(service.url)
        await service.write(fence.transaction(term), work)
        await service.handle(handler)
    assert db.sql(f"SELECT count(*) FROM {role}.seen") == [(3,)]
    assert db.sql("SELECT attempt FROM coordinator_message") == [(0,), (0,)]


def test_a_send_joins_a_services_own_transaction_for_a_tenant(db):
    role = new_role(db)
    with Service("psycopg", db.url) as service, disposing(create_engine(db.by())) as engine:
        with engine.begin() as tx:
            tx.execute(text(f"SET LOCAL search_path = tenant; SET LOCAL ROLE {role}"))
            service.queue.send("a", tx=tx)
            now = tx.execute(text("SELECT current_setting('search_path'), current_user"))
            assert now.one() == ("tenant", role)
        assert service.queue.receive().body == "a"


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("async asyncpg", "sslmode=disable&connect_timeout=9&application_name=app"),
        ("async asyncpg", "ssl=prefer&prepared_statement_cache_size=0"),
        ("async asyncpg", "ssl=false"),
        ("pg8000", "sslmode=disable"),
    ],
)
@on_a_loop
async def test_options_that_work_elsewhere(db, lead, way, options):
    with Service(way, f"{db.url}?{options}") as service:
        fence, _, term = lead(service.url)
        await service.write(fence.transaction(term), adding("a"))
    assert db.notes() == ["a"]


def test_no_release_of_pg8000_takes_sslmode_disable_for_a_demand_for_tls(db):
    try:
        with contextlib.closing(SqlQueue(db.by("pg8000", query={"sslmode": "disable"}), "q")) as q:
            assert q.send(1)
    except ConfigError as refusal:
        assert "option 'sslmode'" in str(refusal)


@pytest.mark.parametrize("option", ["sslmode=require", "ssl=true"])
@every_way
@on_a_loop
async def test_a_demand_for_tls_is_never_dropped(db, way, option):
    with Service(way, f"{db.url}?{option}") as service, pytest.raises(Unavailable, match="SSL"):
        await service.send(1)


@pytest.mark.parametrize(
    ("way", "option"),
    [("pg8000", "sslmode=verify-full"), ("async asyncpg", "keepalives=1"), ("psycopg", "tls=1")],
)
@on_a_loop
async def test_an_option_that_the_driver_lacks_is_named(db, way, option):
    with pytest.raises(ConfigError, match=f"option .{option.partition('=')[0]}"):
        await Service(way, f"{db.url}?{option}").send(1)


@pytest.mark.parametrize("driver", ["", "+psycopg2", "+asyncpg"])
@on_a_loop
async def test_of_several_hosts_the_one_that_answers_is_used(db, lead, sandbox, driver):
    url = db.url.replace("@", f"@127.0.0.1:{sandbox.port()},").replace("://", f"{driver}://")
    fence, _, term = lead(url)
    assert db.by().password not in repr(fence)
    async with fence.transaction(term) as tx:
        await add(tx, "a")
    assert db.notes() == ["a"]


def test_a_successor_with_a_short_statement_timeout_ends_a_frozen_leader(db, lead):
    fence, _, term = lead(db.url)
    successor = SqlFence(db.by(query={"options": "-cstatement_timeout=300"}))
    stamp = replace(term.stamp, token=term.token + 1, term="next")
    with pytest.raises(StaleToken), fence.transaction(term) as tx:
        add(tx, "stale")
        assert successor.raise_to(stamp, 30) == stamp
    successor.close()
    assert db.notes() == []


@every_way
@on_a_loop
async def test_a_queue_replaces_connections_that_the_server_has_ended(db, way):
    def end_sessions():
        db.sql(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )

    with Service(way, db.url) as service:
        await service.pass_on("a")
        end_sessions()
        await service.send("b")
        end_sessions()
        message = await service.call(service.queue.receive)
        end_sessions()
        await service.call(message.extend)
        end_sessions()
        await service.call(message.delete)
    assert (message.body, db.sql("SELECT * FROM coordinator_message")) == ("b", [])


@but_pg8000
@on_a_loop
async def test_a_queue_replaces_connections_that_have_gone_silent(db, way, monkeypatch):
    async with Switch(db.by().port) as proxy:
        with Service(way, db.by(port=proxy.port)) as service:
            await service.pass_on("a")
            monkeypatch.setattr(_postgres, "PATIENCE", 1, raising=False)
            proxy.silence()
            await service.send("b")
            proxy.silence()
            message = await service.call(service.queue.receive)
            proxy.silence()
            await service.write(message.transaction(), adding(message.body))
            await service.send("c")
            proxy.silence()
            await service.handle(lambda m: [m.once("add", service.function(adding(m.body)))])
    assert db.notes() == ["a", "b", "c"]


@but_pg8000
@on_a_loop
async def test_a_run_past_its_timeout_loses_its_connection_and_its_locks(
    db, namespace, way, monkeypatch
):
    monkeypatch.setattr(_postgres, "PATIENCE", 2, raising=False)
    async with Switch(db.by().port) as proxy:
        service = Service(way, db.by(port=proxy.port))
        fence = SqlFence(service.url)

        def work(tx):
            yield add(tx, "contested")
            if not proxy.silenced.is_set():
                proxy.silence()
                yield add(tx, "swallowed")

        task = service.function(lambda run: [service.block(fence.transaction(run), work)])
        async with aio.Coordinator(f"memory://{namespace}", ttl=60, drain=1) as co:
            co.election("billing", fences=[fence]).task(every="1s", timeout="2s", name="t")(task)
            await asyncio.to_thread(wait_for, db.notes)
        fence.close()
    assert db.notes() == ["contested"]


@pytest.mark.parametrize(
    ("way", "encoding"), [*((way, "SQL_ASCII") for way in WAYS), ("psycopg", "LATIN1")]
)
@on_a_loop
async def test_any_server_encoding(db, lead, way, encoding, encoded):
    def handler(message):
        assert (message.body, message.key) == ("5 €", "clé")
        yield message.once("étape", service.function(lambda tx: []))
        raise ValueError("short of 5 €")

    with Service(way, db.by(database=encoded)) as service:
        fence, _, term = lead(service.url)
        await service.write(
            fence.transaction(term), lambda tx: [service.queue.send("5 €", key="clé", tx=tx)]
        )
        await service.handle(handler)
        (letter,) = await service.call(service.queue.dead_letters)
    assert ("short of 5 €" if encoding == "SQL_ASCII" else r"short of 5 \u20ac") in letter.error


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "pg8000"])
@pytest.mark.parametrize("encoding", ["LATIN1"])
def test_a_key_that_the_connection_cannot_encode_spoils_no_later_send(
    db, encoded, driver, in_transaction
):
    with disposing(create_engine(db.by(driver, database=encoded))) as engine:
        queue = SqlQueue(engine, "jobs")
        assert queue.send("before")
        with (
            pytest.raises(ConfigError, match="encoding"),
            engine.begin() if in_transaction else contextlib.nullcontext() as tx,
        ):
            queue.send("refused", key="5 €", tx=tx)
        assert queue.send("after")
        assert [queue.receive().body, queue.receive().body] == ["before", "after"]
        assert queue.receive() is None


@pytest.mark.parametrize("encoding", ["LATIN1"])
def test_a_tables_name_that_pg8000_cannot_encode_spoils_no_later_send(db, lead, encoded):
    with disposing(create_engine(db.by("pg8000", database=encoded))) as engine:
        fence, _, term = lead(engine)
        queue = SqlQueue(engine, "jobs")
        assert queue.send("before")
        with pytest.raises(ValueError, match="encod"):
            fence.update(term, "€", {"id": 1}, lambda _: {})
        assert queue.send("after")
        assert [queue.receive().body, queue.receive().body] == ["before", "after"]


@every_way
@on_a_loop
async def test_a_deletion_that_fails_to_serialize_is_tried_again_but_not_for_ever(db, way):
    def clash(times):
        db.sql(
            "CREATE OR REPLACE FUNCTION clash() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
            f"IF nextval('clashes') <= {times} THEN RAISE serialization_failure; END IF; "
            "RETURN OLD; END $$"
        )

    with Service(way, db.url) as service:
        await service.send("a")
        message = await service.call(service.queue.receive)
        db.sql("CREATE SEQUENCE clashes")
        clash(1000)
        db.sql(
            "CREATE TRIGGER clash BEFORE DELETE ON coordinator_message "
            "FOR EACH ROW EXECUTE FUNCTION clash()"
        )
        with pytest.raises(Unavailable, match="not deleted"):
            await service.call(message.delete)
        db.sql("ALTER SEQUENCE clashes RESTART")
        clash(2)
        await service.call(message.delete)
    assert db.sql("SELECT count(*) FROM coordinator_message") == [(0,)]
