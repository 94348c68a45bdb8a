"""A protected table takes writes from fenced transactions and from nothing else."""

import subprocess
import sys

import pytest
from sqlalchemy import MetaData, Table, exc, text

from coordinator import ConfigError
from coordinator.queue import SqlQueue
from tests.support.databases import add, only_postgresql, supersede

pytestmark = only_postgresql


def refused(db, statement):
    with pytest.raises(exc.DBAPIError, match="is protected"):
        db.sql(statement)


def test_every_kind_of_unfenced_write_fails(db, lead):
    fence, _, term = lead(db.url)
    fence.protect("entry")
    fence.protect("public.ENTRY")
    with fence.transaction(term) as tx:
        add(tx, "fenced")
        pool = tx.engine
    with pool.connect() as same_connection, pytest.raises(exc.DBAPIError, match="is protected"):
        add(same_connection, "forgotten")
    refused(db, "UPDATE entry SET note = 'x' WHERE false")
    refused(db, "DELETE FROM entry")
    refused(db, "TRUNCATE entry")
    refused(db, "MERGE INTO entry USING (SELECT) AS s ON true WHEN MATCHED THEN DELETE")

    queue = SqlQueue(db.url, "jobs")
    queue.send(1)
    with queue.receive().transaction() as tx:
        add(tx, "a worker's")
    queue.close()
    assert db.notes() == ["fenced", "a worker's"]


def test_the_way_in_for_migrations_and_the_way_out(db, lead):
    fence, _, _ = lead(db.url)
    fence.protect("entry")
    db.sql("ALTER TABLE entry ADD COLUMN extra int DEFAULT 1")
    db.sql("BEGIN; SET LOCAL coordinator.unfenced = on; INSERT INTO entry VALUES (7, 'm'); COMMIT")
    refused(db, "SET coordinator.unfenced = off; DELETE FROM entry")
    fence.unprotect("entry")
    db.sql("INSERT INTO entry (note) VALUES ('free')")
    assert db.notes() == ["free", "m"]


def test_partitions_and_odd_names(db, lead):
    fence, _, _ = lead(db.url)
    odd = 'Odd"; DROP TABLE entry; %s'
    quoted = '"' + odd.replace('"', '""') + '"'
    db.sql(f"CREATE TABLE {quoted} (n int) PARTITION BY LIST (n)")
    db.sql(f"CREATE TABLE early PARTITION OF {quoted} FOR VALUES IN (1)")
    fence.protect(odd)
    db.sql(f"CREATE TABLE late PARTITION OF {quoted} FOR VALUES IN (2)")
    refused(db, "TRUNCATE early")
    refused(db, "INSERT INTO late VALUES (2)")
    fence.unprotect(Table(odd, MetaData()))
    db.sql("TRUNCATE early; INSERT INTO late VALUES (2)")
    for missing in ("nowhere", "no where", "a.b.c.d", "", None):
        with pytest.raises(ConfigError, match="table"):
            fence.protect(missing)


def test_plain_sql_is_fenced_for_one_transaction_and_one_term(db, lead):
    fence, _, term = lead(db.url)
    fence.protect("entry")
    stamp = term.stamp
    enter = (
        f"SELECT coordinator_enter('{stamp.namespace}', 'billing', {stamp.token}, '{stamp.term}')"
    )
    write = "INSERT INTO entry (note) VALUES ('a')"
    refused(db, f"BEGIN; {enter}; COMMIT; {write}")
    refused(db, f"BEGIN; SAVEPOINT s; {enter}; ROLLBACK TO s; {write}; COMMIT")
    db.sql(f"BEGIN; {enter}; {write}; COMMIT")
    supersede(db, term)
    with db.admin.connect() as conn, pytest.raises(exc.DBAPIError, match="not the current one"):
        conn.execute(text(enter))
    assert db.notes() == ["a"]


def test_a_command_presents_its_token_from_psql(db, tmp_path, pytestconfig):
    """The script is the one in the manual."""
    manual = (pytestconfig.rootpath / "docs" / "fences.md").read_text()
    script = manual.split("```sh\n#!/bin/sh\n")[1].split("```")[0]
    db.sql("CREATE TABLE invoice (paid boolean); INSERT INTO invoice VALUES (true), (false)")
    store = f"sqlite:///{tmp_path}/store.db"
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "coordinator",
            "run",
            "billing",
            "--url",
            store,
            "--",
            "sh",
            "-c",
            script,
        ],
        env={"PATH": "/usr/bin:/bin", "COORDINATOR_FENCE": db.url, "BANK": db.url},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert db.sql("SELECT paid FROM invoice") == [(False,)]
