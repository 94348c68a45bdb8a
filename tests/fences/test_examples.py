"""The ORM shop and the Celery example, as real processes."""

import os
import sys
from contextlib import suppress

import pytest

from coordinator import CoordinatorError
from coordinator.admin import Admin
from examples.orm_shop import Base
from tests.support import wait_for
from tests.support.databases import on_servers, only_postgresql
from tests.support.sweep import PATIENCE, ROOT, sweep

BILLED = ([(1, 10), (2, 20)], [(1, 10), (2, 20)])


def open_shop(db):
    Base.metadata.create_all(db.admin)
    db.sql("DELETE FROM invoice")
    db.sql("DELETE FROM customer")
    db.sql("INSERT INTO customer VALUES (1, 10, 0), (2, 20, 0)")


def books(db):
    invoices = db.sql("SELECT customer_id, amount FROM invoice ORDER BY 1")
    return invoices, db.sql("SELECT id, owes FROM customer ORDER BY 1")


def trigger(environment, election, task):
    def accepted():
        with suppress(CoordinatorError), Admin(environment["COORDINATOR_URL"]) as admin:
            return admin.trigger(election, task)

    wait_for(accepted, PATIENCE)


@on_servers
@pytest.mark.parametrize("fenced", ["yes", ""], ids=["fenced", "unfenced"])
def test_a_leader_frozen_before_each_statement_in_turn(db, redis, namespace, sandbox, fenced):
    cases = sweep(
        sandbox,
        "tests.fences.orm_leaders",
        store=redis.url(namespace),
        url=db.by(),
        reset=lambda: open_shop(db),
        snapshot=lambda: books(db),
        env={"FENCED": fenced},
    )
    requests = b""
    for request, replaced, woken in cases:
        assert replaced == BILLED, request
        requests += request
        if woken != replaced:
            assert not fenced, request
            assert len(woken[0]) == 4, "each customer has two invoices"
            return
    assert fenced, "the sweep has not caught the unfenced shop"
    for statement in (b"SELECT customer", b"INSERT INTO invoice", b"UPDATE customer", b"COMMIT"):
        assert statement in requests


@only_postgresql
def test_the_shop_runs(db, sandbox):
    open_shop(db)
    environment = {
        **os.environ,
        "COORDINATOR_URL": f"sqlite:///{sandbox.folder}/store.db",
        "SHOP_URL": db.by().render_as_string(hide_password=False),
    }
    log = sandbox.folder / "shop.log"
    sandbox.spawn([sys.executable, ROOT / "examples" / "orm_shop.py"], log, env=environment)
    trigger(environment, "billing", "bill")
    wait_for(lambda: books(db) == BILLED, PATIENCE)


@only_postgresql
def test_celery_pays_once_for_jobs_that_arrive_twice(db, redis, sandbox):
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "COORDINATOR_URL": f"sqlite:///{sandbox.folder}/store.db",
        "BANK_URL": db.url,
        "BROKER_URL": f"redis://{redis.members[0].endpoint}/9",
    }
    module, log = "examples.celery_payouts", sandbox.folder / "worker.log"
    sandbox.spawn([sys.executable, "-m", module], sandbox.folder / "leader.log", env=environment)
    options = ["--concurrency=2", "--loglevel=INFO", "--without-mingle", "--without-gossip"]
    worker = [sys.executable, "-m", "celery", "-A", module, "worker", *options]
    sandbox.spawn(worker, log, env=environment)
    wait_for(lambda: db.sql("SELECT 1 FROM pg_trigger WHERE tgname = 'coordinator'"), PATIENCE)
    db.sql("INSERT INTO employee VALUES ('ada', 900), ('bob', 700)")
    for jobs in (2, 4):
        trigger(environment, "payroll", "hand_out")
        wait_for(lambda jobs=jobs: log.read_text().count("succeeded in") == jobs, PATIENCE)
    assert db.sql("SELECT name, amount FROM payout ORDER BY 1") == [("ada", 900), ("bob", 700)]
    assert log.read_text().count("s: 900") == 2, "the repeat is given the stored value"
