"""A task of two `once` steps. The argument names the store: zookeeper or postgresql."""

import sys

import job

from coordinator import Coordinator, Unavailable
from coordinator.fences import SqlFence

job.supervise()
stores = {"zookeeper": f"zk://{job.ZOOKEEPER}/ours", "postgresql": job.DATABASE}
co = Coordinator(stores[sys.argv[1]], node=job.NODE, ttl=job.TTL)
bank = SqlFence(job.DATABASE)
billing = co.election("billing", fences=[bank])


@billing.task(every=job.EVERY, catch_up="all", retry_on=Unavailable)
def bill(run):
    period = job.period_at(run.scheduled_at)
    bank.once(run, "debit", lambda tx: job.debit(tx, period))
    job.prepare(period)
    bank.once(run, "invoice", lambda tx: job.invoice(tx, period))


co.run()
