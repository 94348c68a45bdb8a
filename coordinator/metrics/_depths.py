"""How much each queue holds, counted in its database at the scrape."""

import logging
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator._errors import CoordinatorError
from coordinator._runtime.events import report

if TYPE_CHECKING:  # It imports SQLAlchemy, which a node with no queue does not need.
    from coordinator.queue import QueueAdmin, QueueStats

SLOW_COUNT, KEPT_TIMES = 0.25, 100
"""A count that takes more than these seconds is reused for that many times as long."""
KEPT_AT_MOST = 60.0
GAUGES = {
    "depth": "Messages that are due and wait.",
    "running": "Messages that a worker holds.",
    "delayed": "Messages that are not due yet, or wait for a retry.",
    "dead_letters": "Messages that have used up their attempts.",
    "oldest_due_seconds": "How long the oldest waiting message has been due.",
}


class QueueCollector(Collector):
    def __init__(self, admin: "QueueAdmin", name: str | None) -> None:
        self._admin, self._name = admin, name
        self._lock = threading.Lock()
        self._counted: list[QueueStats] | None = None
        self._fresh_until = 0.0

    def describe(self) -> Iterator[Metric]:
        return _families(None)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            if (began := time.monotonic()) >= self._fresh_until:
                self._counted = self._count()
                if (took := time.monotonic() - began) > SLOW_COUNT and self._counted:
                    self._fresh_until = began + min(took * KEPT_TIMES, KEPT_AT_MOST)
            return _families(self._counted)

    def _count(self) -> "list[QueueStats] | None":
        try:
            return [self._admin.stats(self._name)] if self._name else self._admin.queues()
        except CoordinatorError as error:  # The registry's other metrics must still be served.
            report(logging.WARNING, "cannot count messages", {"error": str(error)})
            return None


def _families(counted: "list[QueueStats] | None") -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "coordinator_queue_up", "1 if the messages could be counted.", int(counted is not None)
    )
    families = [
        GaugeMetricFamily(f"coordinator_queue_{name}", text, labels=["queue"])
        for name, text in GAUGES.items()
    ]
    for each in counted or ():
        values = each.depth, each.running, each.delayed, each.dead, each.oldest_due_seconds
        for family, value in zip(families, values, strict=True):
            family.add_metric([each.name], value)
    yield from families
