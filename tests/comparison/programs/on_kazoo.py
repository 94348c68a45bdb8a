"""APScheduler, on the node that wins kazoo's election. The argument names a way to bill."""

import contextlib
import logging
import sys
import threading
from datetime import UTC, datetime

import job
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from kazoo.client import KazooClient, KazooState
from kazoo.exceptions import KazooException
from sqlalchemy import create_engine, text
from sqlalchemy.exc import IntegrityError

job.supervise()
url = job.DATABASE.replace("postgresql:", "postgresql+psycopg:")
bank = create_engine(url, pool_pre_ping=True)
in_doubt = threading.Event()


def plain(period):
    with bank.begin() as tx:
        job.debit(tx, period)
    job.prepare(period)
    with bank.begin() as tx:
        job.invoice(tx, period)


def keyed(period):
    unless_taken(job.debit, period)
    job.prepare(period)
    unless_taken(job.invoice, period)


def unless_taken(step, period):
    """Needs a unique key. The timeout takes that key back from a node that has gone silent."""
    with contextlib.suppress(IntegrityError), bank.begin() as tx:
        tx.execute(text(f"SET LOCAL idle_in_transaction_session_timeout = '{job.TTL}s'"))
        step(tx, period)


def bill():
    """APScheduler does not tell a job when it was due, so the job asks what is left to bill.

    Without a key, going back to a period that has a debit would double that debit.
    """
    way, billed = {"plain": (plain, "debit"), "keyed": (keyed, "invoice")}[sys.argv[1]]
    following = text("SELECT max(period) + 1 FROM entry WHERE step = :step")
    while True:
        now = job.period_at(datetime.now(UTC))
        with bank.connect() as connection:
            period = connection.scalar(following, {"step": billed}) or now
        if period > now or in_doubt.is_set():
            return
        way(period)


def lead():
    """Schedulers must not share a job store, so only the leader has one."""
    in_doubt.clear()
    scheduler = BackgroundScheduler(
        jobstores={"default": SQLAlchemyJobStore(url, engine_options={"pool_pre_ping": True})},
        job_defaults={"coalesce": True, "misfire_grace_time": None, "max_instances": 1},
        timezone=UTC,
    )
    when = {"second": f"*/{job.EVERY}", "next_run_time": datetime.now(UTC)}
    scheduler.add_job(bill, "cron", id="bill", replace_existing=True, **when)
    scheduler.start()
    in_doubt.wait()
    scheduler.shutdown()


def on_state(state):
    if state != KazooState.CONNECTED:
        in_doubt.set()


forever = {"max_tries": -1, "max_delay": 1}
zk = KazooClient(job.ZOOKEEPER, job.TTL, connection_retry=forever, command_retry=forever)
zk.add_listener(on_state)
zk.start(60)
while True:
    try:
        zk.Election(f"/kazoo-{sys.argv[1]}", job.NODE).run(lead)
    except KazooException:
        logging.exception("standing again")
