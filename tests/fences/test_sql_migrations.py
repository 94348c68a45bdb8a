"""Migrations: applied once, by a node or by hand, and never in the way of what works without."""

import os
import secrets
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import text

import coordinator.fences
from coordinator._sql import connector
from coordinator.fences import SqlFence, Stamp
from coordinator.queue import SqlQueue
from tests.support.databases import add, only_postgresql

STAMP = Stamp("prod", "billing", "origin", 1, "first")
PARTS = ("base", "fence", "queue")
FIRST = "migrations/0001_step_failures"
RUN = "INSERT INTO coordinator_run VALUES ('o', :run, 't', 0, 0, 1, false)"
FAILURE = "INSERT INTO coordinator_step_failure VALUES ('o', :run, 's', 1, false, '{}')"


def by_hand(db, *files):
    for file in files:
        sql = (Path(coordinator.fences.__file__).parent / f"ddl/{db.kind}/{file}.sql").read_text()
        if db.kind == "sqlite":
            with closing(sqlite3.connect(db.by().database)) as conn:
                conn.executescript(sql)
        elif db.kind == "mysql":
            url = db.by()
            client = [
                "mysql",
                "--no-defaults",
                f"-h{url.host}",
                f"-P{url.port}",
                f"-u{url.username}",
            ]
            environment = {**os.environ, "MYSQL_PWD": url.password}
            subprocess.run([*client, url.database], input=sql.encode(), env=environment, check=True)
        else:
            with db.admin.connect() as conn:
                conn.connection.execute(sql)


def raised(url):
    fence = SqlFence(url)
    assert fence.raise_to(STAMP, 60) == STAMP
    fence.close()
    return fence._database.connector()


@pytest.mark.parametrize("before", [(), PARTS, (*PARTS, FIRST)], ids=["empty", "parts", "by hand"])
def test_nodes_that_start_together_migrate_once(db, before):
    by_hand(db, *before)
    together = threading.Barrier(4)

    def start(_):
        together.wait()
        return raised(db.url).migrated("step_failures")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(start, range(4))) == [True] * 4
    assert sorted(db.sql("SELECT name FROM coordinator_migration")) == [
        ("once_for",),
        ("step_failures",),
    ]
    assert db.sql("SELECT version FROM coordinator_format") == [(1,)]


def test_a_queue_migrates_and_failures_go_with_their_run(db):
    queue = SqlQueue(db.url, "jobs")
    queue.send(1)
    queue.close()
    for run in "ab":
        db.sql(RUN, run=run)
        db.sql(FAILURE, run=run)
    db.sql("DELETE FROM coordinator_run WHERE run = 'a'")
    assert db.sql("SELECT run FROM coordinator_step_failure") == [("b",)]


@only_postgresql
def test_a_role_that_cannot_migrate_keeps_working_and_is_told_what_to_do(db, monkeypatch):
    monkeypatch.setattr(connector, "RECHECK", 0)
    by_hand(db, *PARTS)
    role = f"app_{secrets.token_hex(4)}"
    db.sql(f"CREATE ROLE {role} LOGIN")
    db.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    db.sql(f"GRANT USAGE ON entry_id_seq TO {role}")
    node, queue = raised(db.by(username=role)), SqlQueue(db.by(username=role), "jobs")

    def works_without(note, advice):
        node.prepare("fence")
        assert not node.migrated("step_failures")
        assert advice in node.missing("step_failures")
        queue.send(note)
        assert queue.handle(lambda message: message.once("add", lambda tx: add(tx, note).rowcount))
        assert db.notes()[-1] == note

    works_without("a", f"apply coordinator/fences/ddl/postgresql/{FIRST}.sql")
    by_hand(db, FIRST)
    works_without("b", "SELECT on coordinator_migration")
    db.sql(f"GRANT SELECT ON coordinator_migration, coordinator_step_failure TO {role}")
    works_without("c", "DELETE on coordinator_step_failure")

    db.sql(RUN, run="a")
    db.sql(FAILURE, run="a")
    with node.alone() as conn:
        conn.execute(text("DELETE FROM coordinator_run"))
    assert db.sql("SELECT * FROM coordinator_step_failure") == []

    db.sql(f"GRANT INSERT, UPDATE, DELETE ON coordinator_step_failure TO {role}")
    node.prepare("fence")
    assert node.migrated("step_failures")
    node.engine.dispose()
    queue.close()


@only_postgresql
def test_an_open_step_delays_the_migration_and_not_the_raise(db, monkeypatch):
    monkeypatch.setattr(connector, "RECHECK", 0)
    by_hand(db, *PARTS)
    with db.admin.connect().execution_options(isolation_level="READ COMMITTED") as step:
        step.execute(text(RUN), {"run": "a"})
        node = raised(db.url)
        assert not node.migrated("step_failures")
        assert "lock timeout" in node.missing("step_failures")
    node.prepare("fence")
    assert node.migrated("step_failures")
