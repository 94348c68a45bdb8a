import os

from coordinator.fences import DjangoFence
from shop import billing

fence = DjangoFence()


def invoice(run):
    billing.invoice_everyone(run.scheduled_at)


def late_fees(run):
    # A fence stops a stale leader's writes. It takes `once` to stop a rerun from repeating one.
    fence.once(run, "charge", lambda tx: billing.charge_late_fees())


def define(co):
    if os.environ.get("SHOP_UNFENCED"):
        election = co.election("billing")
    else:
        election = co.election("billing", fences=[fence])
        election.task(cron="0 4 15 * *")(late_fees)
    election.task(cron="0 3 1 * *")(invoice)
