"""Optimistic updates of rows that have a version column."""

import asyncio

import pytest
from sqlalchemy import JSON, Column, Integer, MetaData, String, Table, create_engine

from coordinator import ConfigError, Conflict, StaleToken
from coordinator._servers import Relay
from tests.support.databases import disposing, only_postgresql, supersede

ACCOUNT = Table(
    "account",
    MetaData(),
    Column("name", String(50), primary_key=True),
    Column("balance", Integer),
    Column("tags", JSON),
    Column("version", Integer),
)
ADA = {"name": "ada'; --"}


@pytest.fixture(autouse=True)
def _account(db):
    ACCOUNT.create(db.admin)


def deposit(row):
    return {"balance": (row["balance"] if row else 0) + 10}


def test_it_inserts_then_updates_and_is_fenced(db, lead):
    fence, _, term = lead(db.url)
    tagged = ACCOUNT if db.kind == "mysql" else "account"  # MariaDB reflects JSON as text.

    def tag(row):
        row["tags"].append("new")
        return row

    async def later():
        return await fence.update(term, tagged, ADA, lambda row: deposit(row))

    fence.update(term, ACCOUNT, ADA, lambda row: {**deposit(row), "tags": []})
    fence.update(term, tagged, ADA, tag)
    assert asyncio.run(later()) == {**ADA, "balance": 20, "tags": ["new"], "version": 3}
    with pytest.raises(StaleToken):
        fence.update(term, "account", ADA, lambda row: supersede(db, term) and deposit(row))
    assert db.sql("SELECT balance, version FROM account") == [(20, 3)]


def test_a_conflict_is_tried_once_more_on_fresh_data(db, lead):
    fence, _, term = lead(db.url)

    def update(rivals, **options):
        def interrupted(row):
            if rivals:
                fence.update(term, "account", ADA, rivals.pop())
            return deposit(row)

        return fence.update(term, "account", ADA, interrupted, **options)["balance"]

    assert update([deposit]) == 20
    with pytest.raises(Conflict, match="2 tries"):
        update([deposit] * 2)
    assert update([deposit] * 2, retries=2) == 70
    with pytest.raises(Conflict):
        update([deposit], retries=0)
    assert db.sql("SELECT balance, version FROM account") == [(80, 8)]


@only_postgresql
def test_after_a_lost_reply_it_has_committed_once(db, lead):
    with Relay(db.by().port) as relay:
        url = db.by(port=relay.port, query={"sslmode": "disable"})
        with disposing(create_engine(url)) as engine:
            fence, _, term = lead(engine)
            row = fence.update(
                term, "account", ADA, lambda row: relay.drop_next_reply(b"COMMIT") or deposit(row)
            )
        assert (relay.dropped, row["balance"]) == (1, 10)
    assert db.sql("SELECT balance, version FROM account") == [(10, 1)]


@pytest.mark.filterwarnings("ignore:Column .* primary key")
def test_bad_input_writes_nothing(db, lead):
    fence, _, term = lead(db.url)
    db.sql("INSERT INTO account (name, balance, version) VALUES ('a', 0, 1), ('b', 0, 1)")
    for table, key, fn, options, words in [
        ("acount", ADA, deposit, {}, "no table 'acount'"),
        ("account", {}, deposit, {}, "key must be a dict"),
        ("account", {"nmae": "a"}, deposit, {}, "'nmae', but the columns"),
        ("account", {"balance": 0}, deposit, {}, "several rows"),
        ("account", {"balance": 5}, deposit, {}, "unique"),
        ("account", ADA, lambda row: None, {}, "returns must be a dict"),
        ("account", ADA, deposit, {"version": "rev"}, "'rev'"),
        ("account", ADA, deposit, {"version": "name"}, "integer"),
        ("account", ADA, deposit, {"retries": -1}, "bad retries"),
    ]:
        with pytest.raises(ConfigError, match=words):
            fence.update(term, table, key, fn, **options)
    assert db.sql("SELECT balance, version FROM account") == [(0, 1), (0, 1)]
