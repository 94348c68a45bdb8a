"""A billing service to run on several nodes: each customer is invoiced once in every period.

Start it in three terminals, then kill or freeze the one that leads:

    export COORDINATOR_URL=sqlite:///store.db BILLING_DATABASE=sqlite:///billing.db
    python examples/billing/service.py

BILLING_PERIOD is 10s unless set. BILLING_LISTEN=HOST:PORT serves /healthz, /leader and /metrics.
"""

import logging
import os
from contextlib import nullcontext
from functools import partial

import sqlalchemy as sql

from coordinator import Coordinator, Run, Term
from coordinator.fences import SqlFence

log = logging.getLogger("billing")

tables = sql.MetaData()
customers = sql.Table(
    "customers",
    tables,
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("price", sql.Integer, nullable=False),
    sql.Column("owed", sql.Integer, nullable=False, default=0),
)
invoices = sql.Table(
    "invoices",
    tables,
    sql.Column("id", sql.Integer, primary_key=True),
    sql.Column("customer", sql.Text, nullable=False),
    sql.Column("period", sql.DateTime(timezone=True), nullable=False),
    sql.Column("cents", sql.Integer, nullable=False),
    sql.Column("token", sql.BigInteger, nullable=False),
)
SAMPLE = {"acme": 1200, "globex": 4900, "initech": 9900}

database = SqlFence(os.environ["BILLING_DATABASE"])
co = Coordinator(os.environ["COORDINATOR_URL"], ttl=os.environ.get("COORDINATOR_TTL", "10s"))
billing = co.election("billing", fences=[database])


@billing.on_elected
def announce(term: Term) -> None:
    log.info("this node bills, with token %d", term.token)


# A period that passes with no leader is still owed, hence catch_up="all". A database that is
# briefly away is no reason to give a period up, hence retry_on.
@billing.task(
    every=os.environ.get("BILLING_PERIOD", "10s"),
    catch_up="all",
    retry_on=(sql.exc.OperationalError,),
    attempts=10,
)
def bill(run: Run) -> None:
    # A successor that takes over in mid-run gets the same list back, and skips the finished steps.
    for number, name in enumerate(database.once(run, "list", list_customers)):
        invoice = database.once(run, f"invoice-{number}", partial(charge, run, name))
        log.info("invoice %d: %s, for %s", invoice, name, run.scheduled_at)


def list_customers(tx: sql.Connection) -> list[str]:
    # These three lines stand in for a real service's migrations.
    if not sql.inspect(tx).has_table(customers.name):
        tables.create_all(tx)
        tx.execute(customers.insert(), [{"name": n, "price": p} for n, p in SAMPLE.items()])
    return list(tx.scalars(sql.select(customers.c.name).order_by(customers.c.name)))


def charge(run: Run, name: str, tx: sql.Connection) -> int:
    owe = customers.update().values(owed=customers.c.owed + customers.c.price)
    cents = tx.scalar(owe.where(customers.c.name == name).returning(customers.c.price))
    row = {"customer": name, "period": run.scheduled_at, "cents": cents, "token": run.token}
    return tx.scalar(invoices.insert().values(row).returning(invoices.c.id))


def listening():
    if not (address := os.environ.get("BILLING_LISTEN")):
        return nullcontext()
    from coordinator.metrics import serve  # needs the prometheus extra

    return serve(co, address)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    with listening():
        co.run()
