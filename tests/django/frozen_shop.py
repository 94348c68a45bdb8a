"""The shop's tasks, as a program for `tests.support.sweep`."""

import os
import sys
from datetime import UTC, datetime
from pathlib import Path

import django
from django.db import connection, connections
from sqlalchemy import make_url

from coordinator import testing
from tests.support.sweep import serve


def build(url):
    # Connected before the run, since MySQL's login is a different request each time.
    ready = connections["default"]
    ready.settings_dict["PORT"] = make_url(url).port
    ready.ensure_connection()
    ready.inc_thread_sharing()

    def task(run):
        connections["default"] = ready
        if os.environ.get("SWEEP_TASK") == "late_fees":
            tasks.late_fees(run)
        else:
            billing.invoice_everyone(datetime(2030, 2, 1, tzinfo=UTC))

    return [] if os.environ.get("SHOP_UNFENCED") else [tasks.fence], task


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2] / "examples" / "django_shop"))
    os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
    django.setup()
    from shop import billing, models, tasks

    if connection.vendor == "mysql":
        connection.settings_dict["OPTIONS"]["ssl_disabled"] = True
    # Once, before the forks, since it is most of what a node costs.
    testing.run(lambda run: models.Customer.objects.exists(), fences=[tasks.fence])
    serve(build)
