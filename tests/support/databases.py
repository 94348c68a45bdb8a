"""A database to fence, as a test sees it from outside."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
from sqlalchemy import NullPool, create_engine, make_url, text

from coordinator import Coordinator
from coordinator.fences import SqlFence

ADD = text("INSERT INTO entry (note) VALUES (:note)")

only_postgresql = pytest.mark.parametrize("db", ["postgresql"], indirect=True)
only_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


class Db:
    def __init__(self, url):
        self.url = url
        self.kind = make_url(url).get_backend_name()
        self.admin = create_engine(self.by(), poolclass=NullPool, isolation_level="AUTOCOMMIT")
        serial = "serial" if self.kind == "postgresql" else "integer"
        self.sql(f"CREATE TABLE entry (id {serial} PRIMARY KEY, note text UNIQUE)")

    def by(self, driver=None, **changes):
        driver = driver or ("psycopg" if self.kind == "postgresql" else "pysqlite")
        return make_url(self.url).set(drivername=f"{self.kind}+{driver}", **changes)

    def sql(self, statement, **params):
        with self.admin.connect() as conn:
            result = conn.execute(text(statement), params)
            return [tuple(row) for row in result] if result.returns_rows else None

    def notes(self):
        return [note for (note,) in self.sql("SELECT note FROM entry ORDER BY id")]

    def waiting(self):
        """How many connections wait for a lock."""
        return self.sql(
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )[0][0]


@pytest.fixture(params=["postgresql", "sqlite"])
def db(request, tmp_path):
    if request.param == "sqlite":
        return Db(f"sqlite:///{tmp_path}/bank.db")
    return Db(request.getfixturevalue("database"))


@pytest.fixture
def lead(namespace):
    """Make a fence and win its election. Returns the fence, the election and the term."""
    fences = []
    with Coordinator(f"memory://{namespace}", ttl=60, drain=1) as co:

        def win(source, name="billing"):
            fences.append(SqlFence(source))
            election = co.election(name, fences=fences[-1:])
            return fences[-1], election, election.wait(30)

        yield win
    for fence in fences:
        fence.close()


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
