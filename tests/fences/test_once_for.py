"""An effect commits once for its key, from any process."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import create_engine

from coordinator import ConfigError, StaleToken
from coordinator.fences import SqlFence
from tests.support import wait_for
from tests.support.databases import add, disposing, in_a_run, on_servers, only_postgresql, supersede

DAY = 86_400_000


def adding(note, value=None):
    return lambda tx: add(tx, note) and value


def test_an_effect_commits_once_and_a_failure_leaves_its_key_free(db):
    async def later(tx):
        await add(tx, "async")
        return "awaited"

    with closing(SqlFence(db.url)) as fence:
        for key, fn, error in [
            ("k", lambda tx: add(tx, "a") and 1 / 0, ZeroDivisionError),
            ("k", lambda tx: add(tx, "a"), ConfigError),
            ("k", lambda tx: add(tx, "a") and tx.commit(), ConfigError),
            ("k", lambda tx: fence.once_for("inner", adding("a")), ConfigError),
            ("", adding("a"), ConfigError),
            (7, adding("a"), ConfigError),
        ]:
            with pytest.raises(error):
                fence.once_for(key, fn)
        assert fence.once_for("k", adding("first", (1, "é"))) == [1, "é"]
        assert fence.once_for("k", pytest.fail) == [1, "é"]
        for _ in range(2):
            assert fence.once_for("K", adding("no value")) is None
            assert asyncio.run(fence.once_for("it's 100% :async", later)) == "awaited"
    assert db.notes() == ["first", "no value", "async"]


@on_servers
@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_callers_that_race_get_one_value_and_may_write_a_protected_table(db, level):
    with disposing(create_engine(db.by(), isolation_level=level)) as engine:
        fence, rivals = SqlFence(engine), []
        fence.protect("entry")

        def slow(tx):
            add(tx, "first")
            rivals.append(pool.submit(fence.once_for, "k", adding("second", 2)))
            wait_for(db.waiting)
            return 1

        with ThreadPoolExecutor(1) as pool:
            assert fence.once_for("k", slow) == rivals[0].result() == 1
    assert db.notes() == ["first"]


def test_inside_a_run_it_is_fenced(db, lead):
    fence, election, term = lead(db.url)

    def task(run):
        fence.once_for("a", adding("a"))
        with pytest.raises(ConfigError, match="not a fence of election"):
            SqlFence(db.url).once_for("b", adding("of another fence"))
        supersede(db, term)
        fence.once_for("b", adding("stale"))

    with pytest.raises(StaleToken):
        in_a_run(election, task)
    fence.once_for("b", adding("outside a run"))
    assert db.notes() == ["a", "outside a run"]


def test_keys_are_kept_for_thirty_days(db):
    with closing(SqlFence(db.url)) as fence:
        for days in (29, 31):
            fence.once_for(str(days), lambda tx: "old")
            age = "UPDATE coordinator_once SET done_at = done_at - :ms WHERE name = :name"
            db.sql(age, ms=days * DAY, name=str(days))
    with closing(SqlFence(db.url)) as fence:
        assert [fence.once_for(key, lambda tx: "new") for key in ("29", "31")] == ["old", "new"]


@only_postgresql
def test_a_role_that_cannot_migrate_is_told_what_to_apply(db, lead):
    lead(db.url)
    role = f"app_{secrets.token_hex(4)}"
    db.sql("DROP TABLE coordinator_once; DELETE FROM coordinator_migration WHERE name = 'once_for'")
    db.sql(f"CREATE ROLE {role} LOGIN")
    db.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    with pytest.raises(ConfigError, match=r"apply \S+0002_once_for\.sql"):
        SqlFence(db.by(username=role)).once_for("k", pytest.fail)
