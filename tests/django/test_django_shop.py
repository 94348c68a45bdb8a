"""examples/django_shop, through its manage.py."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from coordinator import testing
from coordinator._sql.schema import MIGRATIONS
from coordinator.admin import Admin
from coordinator.fences import SqlFence
from tests.support import wait_for
from tests.support.databases import only_postgresql
from tests.support.sweep import sweep

ROOT = Path(__file__).parents[2]
SHOP = ROOT / "examples" / "django_shop"


def manage(url, *arguments):
    command = [sys.executable, SHOP / "manage.py", *arguments]
    environment = {**os.environ, "DATABASE_URL": url}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def migrate(url):
    done = manage(url, "migrate")
    assert done.returncode == 0, done.stderr


def test_each_sql_migration_has_a_django_one():
    folder = ROOT / "coordinator" / "django" / "migrations"
    for migration in MIGRATIONS:
        file = folder / f"{migration.number:04}_{migration.name}.py"
        assert file.exists(), f"add {file}, after the pattern of those beside it"
        assert f'"{migration.name}")' in file.read_text()


def test_the_orm_code_names_no_fence():
    for name in ("billing.py", "models.py"):
        code = (SHOP / "shop" / name).read_text().split("import", 1)[1]
        assert "fence" not in code.lower() and "coordinator" not in code


@only_postgresql
def test_migrating_keeps_the_tables_that_a_fence_has_made(db):
    testing.run(lambda run: None, fences=[fence := SqlFence(db.url)])
    fence.close()
    stored = db.sql("SELECT * FROM coordinator_fence")
    migrate(db.url)
    assert db.sql("SELECT * FROM coordinator_fence") == stored != []
    assert db.sql("SELECT count(*) FROM coordinator_message") == [(0,)]


@only_postgresql
def test_the_command_bills_on_the_leader_and_stops_on_sigterm(db, sandbox, tmp_path):
    migrate(db.url)
    applied = {name for (name,) in db.sql("SELECT name FROM coordinator_migration")}
    assert applied == {migration.name for migration in MIGRATIONS}
    db.sql("INSERT INTO shop_customer VALUES (1, 'ada', 30, 0, 0)")
    store = f"sqlite:///{tmp_path}/store.db"
    settings = {"COORDINATOR_URL": store, "COORDINATOR_NODE": "till", "COORDINATOR_TTL": "30"}
    node = sandbox.spawn(
        [sys.executable, str(SHOP / "manage.py"), "runcoordinator"],
        log := tmp_path / "log",
        env={**os.environ, **settings, "DATABASE_URL": db.url},
    )
    wait_for(lambda: "term began: node=till" in log.read_text(), 120)
    with Admin(store, timeout=30) as admin:
        wait_for(lambda: "invoice" in repr(admin.status("billing")))
        admin.trigger("billing", "invoice")
    wait_for(lambda: db.sql("SELECT owed FROM shop_customer") == [(30,)], 60)
    node.terminate()
    assert node.wait(60) == 0
    assert manage(db.url, "audit").returncode == 0


def test_the_command_says_what_is_wrong_without_a_traceback(tmp_path):
    done = manage(f"sqlite:///{tmp_path}/shop.db", "runcoordinator")
    assert done.returncode == 1
    assert "set COORDINATOR_URL" in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def frozen(db, sandbox, redis, namespace):
    def reset():
        db.sql("DELETE FROM shop_invoice")
        db.sql("UPDATE shop_customer SET owed = 30, fees = 0")
        db.sql(
            "INSERT INTO shop_invoice (customer_id, period, amount, late) "
            "VALUES (1, '2029-12-01', 30, true)"
        )

    def books():
        invoices = db.sql("SELECT amount FROM shop_invoice")
        return db.sql("SELECT owed, fees FROM shop_customer"), invoices

    def start(**env):
        where = {"store": redis.url(namespace), "url": db.url}
        module, env = "tests.django.frozen_shop", {"DATABASE_URL": db.url, **env}
        return closing(sweep(sandbox, module, reset=reset, snapshot=books, env=env, **where))

    migrate(db.url)
    db.sql("INSERT INTO shop_customer VALUES (1, 'ada', 30, 30, 0)")
    return start


@only_postgresql  # MySQL takes minutes, and is in frozen_at_length.py.
@pytest.mark.timeout(600)
def test_a_frozen_leader_lands_no_stale_row_and_an_unfenced_one_does(frozen):
    freeze_while_invoicing(frozen)


def freeze_while_invoicing(frozen):
    requests = b""
    with frozen() as cases:
        for request, replaced, woken in cases:
            assert replaced == woken == ([(60, 0)], [(30,), (30,)]), request
            requests += request
    for statement in (b"INSERT INTO", b"owed", b"late", b"COMMIT"):
        assert statement in requests

    with frozen(SHOP_UNFENCED="1") as cases:
        woken = next(woken for _, replaced, woken in cases if woken != replaced)
    assert woken == ([(90, 0)], [(30,), (30,), (30,)])
