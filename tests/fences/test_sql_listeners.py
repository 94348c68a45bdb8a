"""Listeners on a user's engine change neither what commits nor what the block says of it."""

from contextlib import suppress

import pytest
from sqlalchemy import create_engine, event, exc, text

from coordinator import ConfigError, StaleToken
from coordinator._servers import Relay
from coordinator.queue import SqlQueue
from tests.support.databases import add, disposing, only_postgresql, supersede

DRIVERS = ["psycopg", "psycopg2", "pg8000"]
every_driver = pytest.mark.parametrize(
    ("db", "driver"),
    [*(("postgresql", driver) for driver in DRIVERS), ("sqlite", "pysqlite")],
    indirect=["db"],
)


class AppError(Exception):
    pass


def translate(context):
    raise AppError


@every_driver
def test_a_commit_listener_comes_before_the_commit(db, lead, driver):
    with disposing(create_engine(db.by(driver))) as engine:
        fence, _, term = lead(engine)

        @event.listens_for(engine, "commit", once=True)
        def veto(conn):
            add(conn, "the listener's")
            raise AppError

        with pytest.raises(AppError), fence.transaction(term) as tx:
            add(tx, "vetoed")
        with fence.transaction(term) as tx:
            add(tx, "kept")
    assert db.notes() == ["kept"]


@every_driver
def test_an_error_that_a_commit_listener_swallows_is_not_taken_for_a_commit(db, lead, driver):
    clash = "INSERT OR ROLLBACK" if db.kind == "sqlite" else "INSERT"
    with disposing(create_engine(db.by(driver))) as engine:
        fence, _, term = lead(engine)

        @event.listens_for(engine, "commit", once=True)
        def careless(conn):
            with suppress(exc.DBAPIError):
                conn.execute(text(f"{clash} INTO entry (note) VALUES ('a')"))

        with pytest.raises(ConfigError), fence.transaction(term) as tx:
            add(tx, "a")
    assert db.notes() == []


@only_postgresql
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_translated_errors_are_those_of_the_block_alone(db, lead, driver):
    with Relay(db.by().port) as relay:
        url = db.by(driver, port=relay.port, query={"sslmode": "disable"})
        with disposing(create_engine(url)) as engine:
            event.listen(engine, "handle_error", translate)
            fence, _, term = lead(engine)
            with fence.transaction(term) as tx:
                add(tx, "its reply is lost")
                relay.drop_next_reply(b"COMMIT")
            with pytest.raises(AppError), fence.transaction(term) as tx:
                add(tx, "its reply is lost")

            queue = SqlQueue(engine, "jobs")
            queue.send(1)
            with pytest.raises(StaleToken), queue.receive().transaction():
                db.sql("UPDATE coordinator_message SET token = 1")
            supersede(db, term)
            with pytest.raises(StaleToken), fence.transaction(term):
                pytest.fail("the block was entered")
    assert (relay.dropped, db.notes()) == (1, ["its reply is lost"])


@only_postgresql
@pytest.mark.parametrize("driver", DRIVERS)
def test_a_transaction_that_a_listener_leaves_open_loses_nothing(db, lead, driver):
    with disposing(create_engine(db.by(driver))) as engine:

        @event.listens_for(engine, "checkout")
        def configure(dbapi, *_):
            dbapi.cursor().execute("SET statement_timeout = '1min'")

        fence, _, term = lead(engine)
        queue = SqlQueue(engine, "jobs")
        queue.send("sent")
        with queue.receive().transaction() as tx:
            add(tx, "received")
        with fence.transaction(term) as tx:
            add(tx, "fenced")
    assert db.notes() == ["received", "fenced"]
