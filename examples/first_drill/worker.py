"""Bills the Django shop's customers once a month, on the leader. README.md drills it."""

import os

import django

import coordinator.fences

django.setup()

from shop import billing  # noqa: E402

co = coordinator.Coordinator(os.environ["COORDINATOR_URL"], ttl=os.getenv("COORDINATOR_TTL", 10))
fences = []
election = co.election("billing", fences=fences)


@election.task(cron="0 3 1 * *")
def invoice(run):
    billing.invoice_everyone(run.scheduled_at)


co.run()
