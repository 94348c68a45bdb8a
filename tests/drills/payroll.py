"""A sound service to drill, which pays once for each run.

With the argument `check`, this is the check instead.
"""

import os
import sys

import psycopg

URL = os.environ["DATABASE_URL"]

if sys.argv[1:] == ["check"]:
    with psycopg.connect(URL) as db:
        twice = db.execute("SELECT run FROM pay GROUP BY run HAVING count(*) > 1").fetchall()
    sys.exit(f"paid twice: {twice}" if twice else 0)

import sqlalchemy  # noqa: E402

from coordinator import Coordinator  # noqa: E402
from coordinator.fences import SqlFence  # noqa: E402

engine = sqlalchemy.create_engine(URL.replace("postgresql:", "postgresql+psycopg:", 1))
with engine.begin() as tx:
    tx.exec_driver_sql("CREATE TABLE IF NOT EXISTS pay (run text)")
fence = SqlFence(URL)
co = Coordinator(os.environ["COORDINATOR_URL"], node="host", ttl=os.environ["COORDINATOR_TTL"])


@co.election("payroll", fences=[fence]).task(cron="0 3 * * *")
def pay(run):
    insert = "INSERT INTO pay VALUES (%s)"
    fence.once(run, "pay", lambda tx: tx.exec_driver_sql(insert, (run.key,)).rowcount)


co.run()
