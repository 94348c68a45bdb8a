"""A scheduled workflow of two transactions. With the argument `queue`, one runs at a time."""

import sys
import threading

import job
from dbos import DBOS, SQLAlchemyDatasource

job.supervise()
# A node that restarts under the same executor id recovers the workflows that it had begun.
DBOS(config={"name": "billing", "system_database_url": job.DATABASE, "executor_id": job.NODE})
bank = SQLAlchemyDatasource.create(job.DATABASE, engine_kwargs={"pool_pre_ping": True})


@bank.transaction()
def debit(period):
    job.debit(bank.sql_session(), period)


@bank.transaction()
def invoice(period):
    job.invoice(bank.sql_session(), period)


@DBOS.workflow()
def bill(scheduled_at, context):
    period = job.period_at(scheduled_at)
    debit(period)
    job.prepare(period)
    invoice(period)


DBOS.launch()
schedule = {"schedule_name": "bill", "workflow_fn": bill, "schedule": f"*/{job.EVERY} * * * * *"}
if sys.argv[1] == "queue":
    # At the usual poll of one second, a backlog would clear slowly.
    DBOS.register_queue("billing", concurrency=1, polling_interval_sec=0.1)
    schedule["queue_name"] = "billing"
DBOS.apply_schedules([schedule | {"context": None, "automatic_backfill": True}])
threading.Event().wait()
