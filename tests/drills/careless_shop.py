"""The Django shop's billing, with the mistake that the argument names."""

import os
import sys

import django

from coordinator import Coordinator
from coordinator.fences import DjangoFence, SqlFence

django.setup()

from django.db import transaction  # noqa: E402
from django.db.models import F  # noqa: E402
from shop import billing  # noqa: E402
from shop.models import Customer, Invoice  # noqa: E402

MISTAKE = sys.argv[1]
fence = SqlFence(os.environ["DATABASE_URL"]) if MISTAKE == "second-connection" else DjangoFence()
co = Coordinator(os.environ["COORDINATOR_URL"], ttl=os.environ["COORDINATOR_TTL"])


@co.election("billing", fences=[] if MISTAKE == "unfenced" else [fence]).task(manual=True)
def invoice(run):
    if MISTAKE == "unfenced":
        billing.invoice_everyone(run.scheduled_at)
    elif MISTAKE == "second-connection":
        with fence.transaction(run):
            billing.invoice_everyone(run.scheduled_at)
    else:
        with transaction.atomic():
            Invoice.objects.create(customer_id=1, period=run.scheduled_at, amount=30)
            Customer.objects.filter(pk=1).update(owed=F("owed") + 30)


co.run()
