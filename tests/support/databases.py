"""A database to fence, as a test sees it from outside."""

import secrets
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

import pytest
from sqlalchemy import NullPool, create_engine, make_url, text

from coordinator import Coordinator
from coordinator.fences import SqlFence

ADD = text("INSERT INTO entry (note) VALUES (:note)")

DRIVERS = {"postgresql": "psycopg", "mysql": "pymysql", "sqlite": "pysqlite"}
ASYNC_DRIVERS = {"postgresql": "asyncpg", "mysql": "asyncmy", "sqlite": "aiosqlite"}

only_postgresql = pytest.mark.parametrize("db", ["postgresql"], indirect=True)
only_mysql = pytest.mark.parametrize("db", ["mysql"], indirect=True)
on_servers = pytest.mark.parametrize("db", ["postgresql", "mysql"], indirect=True)
only_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


class Db:
    def __init__(self, url):
        self.url = url
        self.kind = make_url(url).get_backend_name()
        self.admin = create_engine(self.by(), poolclass=NullPool, isolation_level="AUTOCOMMIT")
        serial = "integer" if self.kind == "sqlite" else "serial"
        note = "varchar(500)" if self.kind == "mysql" else "text"
        self.sql(f"CREATE TABLE entry (id {serial} PRIMARY KEY, note {note} UNIQUE)")

    def by(self, driver=None, **changes):
        driver = driver or DRIVERS[self.kind]
        if driver == "asyncmy":
            changes.setdefault("query", {})
        return make_url(self.url).set(drivername=f"{self.kind}+{driver}", **changes)

    def sql(self, statement, **params):
        with self.admin.connect() as conn:
            result = conn.execute(text(statement), params)
            return [tuple(row) for row in result] if result.returns_rows else None

    def notes(self):
        return [note for (note,) in self.sql("SELECT note FROM entry ORDER BY id")]

    def sleep(self, seconds):
        return text(f"SELECT {'sleep' if self.kind == 'mysql' else 'pg_sleep'}({seconds})")

    def waiting(self):
        """How many connections wait for a lock."""
        if self.kind == "mysql":  # Its tables of locks are not refreshed while they are polled.
            return int(self.sql("SHOW STATUS LIKE 'Innodb_row_lock_current_waits'")[0][1])
        return self.sql(
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )[0][0]


@pytest.fixture(params=["postgresql", "mysql", "sqlite"])
def db(request):
    return new_db(request)


def new_db(request):
    if request.param == "sqlite":
        return Db(f"sqlite:///{request.getfixturevalue('tmp_path')}/bank.db")
    if request.param == "mysql":
        # PyMySQL would otherwise load the system's certificates for each connection.
        return Db(f"{request.getfixturevalue('mysql_database')}?ssl_disabled=true")
    return Db(request.getfixturevalue("database"))


@pytest.fixture
def lead(namespace):
    """Make a fence and win its election. Returns the fence, the election and the term."""
    fences = []
    with Coordinator(f"memory://{namespace}", ttl=60, drain=1) as co:

        def win(source, name="billing", **options):
            fences.append(SqlFence(source, **options))
            election = co.election(name, fences=fences[-1:])
            return fences[-1], election, election.wait(30)

        yield win
    for fence in fences:
        fence.close()


def in_a_run(election, function, **options):
    """Call `function` in one real run. Returns what it returns, and raises what it raises."""
    outcome, first = Future(), iter([True])

    @election.task(every="100ms", name=f"task-{secrets.token_hex(4)}", **options)
    def task(run):
        if next(first, False):
            try:
                outcome.set_result(function(run))
            except BaseException as error:
                outcome.set_exception(error)

    return outcome.result(120)


def add(tx, note):
    return tx.execute(ADD, {"note": note})


def supersede(db, term, timeout=30):
    """Do as a successor does, unknown to the holder of `term`, which goes on believing."""
    stamp = replace(term.stamp, token=term.token + 1, term="successor")
    fence = SqlFence(db.url)
    assert fence.raise_to(stamp, timeout) == stamp
    fence.close()
    return stamp


@contextmanager
def disposing(engine):
    try:
        yield engine
    finally:
        engine.dispose()
