"""A WSGI application under gunicorn, which gunicorn.conf.py starts and stops in each worker.

export COORDINATOR_URL=sqlite:///store.db DATABASE_URL=sqlite:///app.db
cd examples/frameworks && gunicorn wsgi_app:app --workers 4 --preload
"""

import json
import os

from sqlalchemy import text

from coordinator import Coordinator, Run
from coordinator.fences import SqlFence

# None of this connects or starts a thread, so it is safe in the master too, under --preload.
database = SqlFence(os.environ["DATABASE_URL"])
co = Coordinator(os.environ["COORDINATOR_URL"], drain="20s")
jobs = co.election("jobs", fences=[database])


@jobs.task(every="1s")
def tick(run: Run) -> None:
    with database.transaction(run) as tx:
        tx.execute(text("CREATE TABLE IF NOT EXISTS ticks (slot BIGINT, worker INTEGER)"))
        row = {"slot": int(run.scheduled_at.timestamp()), "worker": os.getpid()}
        tx.execute(text("INSERT INTO ticks VALUES (:slot, :worker)"), row)


def app(environ, start_response):
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps({"worker": os.getpid(), "leads": jobs.is_leader}).encode()]
