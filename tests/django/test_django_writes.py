"""Each way in which a run can write is fenced, and nothing else is."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from asgiref.sync import sync_to_async
from django.db import DatabaseError, IntegrityError, connection, connections, transaction
from django.db.backends.signals import connection_created

from coordinator import ConfigError, NotLeader, StaleToken, Unavailable, testing
from coordinator._servers import Relay
from coordinator.fences import DjangoFence
from coordinator.queue import SqlQueue
from tests.django.project import Entry, add, alias
from tests.support.databases import on_servers, only_mysql, only_postgresql, only_sqlite, supersede


def raw(note):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO entry (note) VALUES (%s)", [note])


def many(note):
    with connection.cursor() as cursor:
        cursor.executemany("INSERT INTO entry (note) VALUES (%s)", [[note]])


def nested(note):
    with transaction.atomic(durable=True):
        with suppress(ZeroDivisionError), transaction.atomic():  # It begins with a savepoint.
            add("rolled back")
            raise ZeroDivisionError
        add(note)


def by_hand(note):
    transaction.set_autocommit(False)
    try:
        add(note)
        transaction.commit()
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)


def after_reconnecting(note):
    connection.close()
    add(note)


def under_another_wrapper(note):
    def write():
        with connection.execute_wrapper(lambda execute, *args: execute(*args)):
            connection.ensure_connection()
        try:
            add(note)
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.copy_context().run, write).result()


WAYS = [
    lambda note: Entry(note=note).save(),
    lambda note: Entry.objects.bulk_create([Entry(note=note)]),
    lambda note: Entry.objects.get_or_create(note=note),
    transaction.atomic(add),
    *(raw, many, nested, by_hand, after_reconnecting, under_another_wrapper),
]


def test_each_way_of_writing_lands_until_a_successor_raises_the_fence(db, shop):
    def task(run):
        for number, write in enumerate(WAYS):
            write(str(number))
        assert [entry.note for entry in Entry.objects.order_by("id").iterator(3)] == db.notes()
        supersede(db, run.term)
        for write in WAYS:
            with pytest.raises(StaleToken, match=r"DjangoFence\('default'\) refused"):
                write("stale")

    superseded(task, shop)
    assert db.notes() == [str(number) for number in range(len(WAYS))]


def superseded(task, shop):
    """Run a task that ends its own term, and raise what it raises, however late."""
    outcome = []

    def whole(run):
        try:
            task(run)
        except BaseException as error:
            outcome.append(error)
            raise
        finally:
            finished.set()

    finished = threading.Event()
    with suppress(Exception):
        testing.run(whole, fences=[shop])
    assert finished.wait(60)
    if outcome:
        raise outcome[0]


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_second_atomic_is_checked_again(db, shop, ending):
    @transaction.atomic
    def write(note):
        connection.connection.cursor().execute("SELECT count(*) FROM entry")  # Unseen by Django.
        add(note)
        transaction.set_rollback(ending == "rollback")

    def task(run):
        write("first")
        supersede(db, run.term)
        write("stale")

    with pytest.raises(StaleToken):
        superseded(task, shop)
    assert db.notes() == (["first"] if ending == "commit" else [])


@on_servers
def test_a_successor_ends_an_open_atomic(db, shop):
    def task(run):
        with transaction.atomic():
            add("stale")
            supersede(db, run.term)
            with transaction.atomic():
                add("later")

    with pytest.raises(StaleToken):
        superseded(task, shop)
    assert db.notes() == []


@on_servers
def test_a_commit_that_a_successor_prevents_is_explained(db, shop):
    def task(run):
        with transaction.atomic():
            add("stale")
            supersede(db, run.term)

    # MySQL cannot be asked what became of a transaction.
    with pytest.raises(Unavailable if db.kind == "mysql" else NotLeader):
        testing.run(task, fences=[shop])
    assert db.notes() == []


def test_the_database_s_own_errors_are_django_s(db, shop):
    def task(run):
        add("a")
        with pytest.raises(IntegrityError):
            add("a")
        with transaction.atomic():
            with pytest.raises(IntegrityError), transaction.atomic():
                add("a")
            add("b")

    testing.run(task, fences=[shop])
    assert db.notes() == ["a", "b"]


@only_postgresql
@pytest.mark.parametrize("way", ["orm", "atomic", "thread"])
def test_an_async_task_is_fenced(db, shop, way):
    def and_close(note):
        try:
            add(note)
        finally:
            connection.close()

    write = {
        "orm": lambda note: Entry.objects.acreate(note=note),
        "atomic": sync_to_async(transaction.atomic(add)),
        "thread": lambda note: asyncio.to_thread(and_close, note),
    }[way]

    async def task(run):
        await write("first")
        await asyncio.to_thread(supersede, db, run.term)
        await write("stale")

    with pytest.raises(NotLeader):
        testing.run(task, fences=[shop])
    assert db.notes() == ["first"]


def test_a_request_is_untouched_on_a_thread_that_a_stale_run_has_used(db, shop):
    def request():
        add("request")
        with transaction.atomic():
            add("atomic request")
        return connection.get_autocommit()

    def task(run):
        pool.submit(contextvars.copy_context().run, transaction.atomic(add), "run").result()
        supersede(db, run.term)
        pool.submit(contextvars.copy_context().run, add, "stale").result()

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(StaleToken):
            superseded(task, shop)
        assert pool.submit(request).result()
        pool.submit(connections.close_all)
    assert db.notes() == ["run", "request", "atomic request"]


@on_servers
def test_protect_refuses_what_the_fence_cannot_see(db, shop):
    def unseen():
        connection.cursor().cursor.execute("INSERT INTO entry (note) VALUES ('driver')")

    def in_a_thread(function):
        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(function)
            pool.submit(connections.close_all)
        done.result()

    def task(run):
        def named():
            with shop.transaction(run):
                add("thread")

        add("autocommit")
        transaction.atomic(add)("atomic")
        with pytest.raises(connection.Database.Error, match="protected"):
            unseen()
        with pytest.raises(DatabaseError, match="protected"):
            in_a_thread(lambda: add("unfenced"))
        with shop.transaction(run):
            unseen()
        in_a_thread(named)

    shop.protect(Entry)
    testing.run(task, fences=[shop])
    shop.once_for("key", lambda tx: add("worker"))
    shop.unprotect("entry")
    add("request")
    assert db.notes() == ["autocommit", "atomic", "driver", "thread", "worker", "request"]


@only_sqlite
def test_a_run_of_an_election_without_the_fence_is_warned_of(db, caplog):
    with alias(db.url, f"on_{db.kind}"):

        def task(run):
            with pytest.raises(ConfigError, match="not a fence of election"):
                fence.transaction(run)
            Entry.objects.using(f"on_{db.kind}").bulk_create([Entry(note="a"), Entry(note="b")])
            connections.close_all()

        fence = DjangoFence(f"on_{db.kind}")
        testing.run(task)
    assert caplog.text.count(f"alias not fenced: election=test alias=on_{db.kind}") == 1


@only_postgresql
@pytest.mark.parametrize("way", ["autocommit", "block"])
def test_a_commit_whose_reply_is_lost_is_asked_about(db, postgresql, way):
    def task(run):
        relay.drop_next_reply(b"COMMIT")
        if way == "block":
            shop.once(run, "step", lambda tx: add("a"))
        else:
            add("a")
        add("b")

    with Relay(postgresql.members[0].port) as relay, alias(db.by(port=relay.port)):
        testing.run(task, fences=[shop := DjangoFence()])
        assert relay.dropped == 1
    assert db.notes() == ["a", "b"]


@on_servers
def test_a_database_that_is_away_is_unavailable(db):
    def task(run):
        add("a")
        relay.reset()
        with shop.transaction(run):  # On a new connection.
            add("b")
        with pytest.raises(Unavailable, match="nothing was written"), shop.transaction(run):
            add("lost")
            relay.refuse()
            add("lost too")
        with pytest.raises(Unavailable), shop.transaction(run):
            pass
        relay.heal()
        add("c")

    with Relay(db.by().port) as relay, alias(db.by(port=relay.port)):
        testing.run(task, fences=[shop := DjangoFence()])
    assert db.notes() == ["a", "b", "c"]


@only_mysql
def test_an_atomic_that_ddl_has_committed_is_checked_again(db, shop):
    def task(run):
        with transaction.atomic():
            add("committed by the server")
            connection.cursor().execute("CREATE TABLE other (id int)")
            supersede(db, run.term)
            add("stale")

    with pytest.raises(StaleToken):
        superseded(task, shop)
    assert db.notes() == ["committed by the server"]


@only_mysql
def test_an_atomic_that_was_refused_holds_no_lock(db):
    def task(run):
        supersede(db, run.term)
        with transaction.atomic():
            with pytest.raises(StaleToken):
                add("stale")
            assert db.sql("SELECT 1 FROM coordinator_fence FOR UPDATE SKIP LOCKED")

    with alias(db.url, OPTIONS={"ssl_disabled": True, "isolation_level": "repeatable read"}):
        superseded(task, DjangoFence())


@only_postgresql
def test_a_transaction_begun_in_sql_is_refused_before_it_has_written(db, shop):
    def task(run):
        connection.cursor().execute("BEGIN")
        add("half")
        connection.cursor().execute("ROLLBACK")

    with pytest.raises(ConfigError) as refusal:
        testing.run(task, fences=[shop])
    assert db.notes() == []
    refusal.match("BEGIN was not sent")


@only_sqlite
def test_a_project_s_own_pragmas_can_set_up_a_run_s_connection(db, shop):
    def set_up(connection, **_):
        connection.cursor().execute("pragma synchronous = NORMAL")

    connection_created.connect(set_up)
    try:
        testing.run(lambda run: add("a"), fences=[shop])
    finally:
        connection_created.disconnect(set_up)
    assert db.notes() == ["a"]


@only_postgresql
def test_an_atomic_that_committed_unheard_says_so(db, postgresql):
    def task(run):
        with transaction.atomic():
            add("a")
            relay.drop_next_reply(b"COMMIT")

    told = pytest.raises(Unavailable, match="has committed")
    with Relay(postgresql.members[0].port) as relay, alias(db.by(port=relay.port)), told:
        testing.run(task, fences=[DjangoFence()])
    assert db.notes() == ["a"]


@only_postgresql
def test_a_send_through_django_s_connection_is_fenced(db, shop):
    def task(run):
        queue.send("first", tx=connection)
        supersede(db, run.term)
        queue.send("stale", tx=connection)

    with closing(SqlQueue(db.url, "mail")) as queue, pytest.raises(StaleToken):
        superseded(task, shop)
    assert db.sql("SELECT body FROM coordinator_message") == [('"first"',)]
