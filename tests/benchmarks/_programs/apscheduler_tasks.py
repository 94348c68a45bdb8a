"""APScheduler with its SQL job store, as in our_tasks.py.

It stores only a job's next due time, after starting the run, and that write counts as the record.
"""

import json
import logging
import sys
import time
from datetime import UTC, datetime

import sqlalchemy
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler

url, count, every = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
recorded, lateness = 0, []
origin = datetime.now(UTC)


def job():
    lateness.append((time.time() - origin.timestamp()) % every)


class Store(SQLAlchemyJobStore):
    def update_job(self, job):
        global recorded
        super().update_job(job)
        recorded += 1


def durable(on):
    """Only loading the jobs goes without."""
    with engine.connect() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            connection.exec_driver_sql(f"PRAGMA synchronous={'FULL' if on else 'OFF'}")
        else:
            connection.exec_driver_sql(f"SET synchronous_commit={'on' if on else 'off'}")
        connection.commit()


logging.disable(logging.WARNING)
engine = sqlalchemy.create_engine(url, pool_size=1, max_overflow=0)
defaults = {"coalesce": True, "misfire_grace_time": None}
scheduler = BackgroundScheduler(
    jobstores={"default": Store(engine=engine)}, job_defaults=defaults, timezone=UTC
)
durable(False)
scheduler.start(paused=True)
scheduler.remove_all_jobs()
for _ in range(count):
    scheduler.add_job(job, "interval", seconds=every, start_date=origin)
durable(True)
scheduler.resume()
while not recorded:
    time.sleep(0.05)
print("ready", flush=True)
for _ in sys.stdin:
    print(json.dumps({"at": time.monotonic(), "runs": recorded, "lateness": lateness}), flush=True)
    lateness = []
