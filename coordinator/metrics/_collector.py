"""Counts come from the engine's events. Belief is read at the scrape, so it is never stale."""

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator._election.candidate import Candidate
from coordinator._election.lease import LeaseKeeper
from coordinator._store import keys
from coordinator._tasks.health import TaskHealth, needs_attention

RENEWAL_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
LATENESS_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 3600)


def tokens(candidates: dict[str, Candidate]) -> dict[str, int | None]:
    """For each election that this node stands in, its token if it leads now. Any thread."""
    terms = {name: candidate.term for name, candidate in candidates.copy().items()}
    return {
        name: term.stamp.token if term and term.active else None
        for name, term in terms.items()
        if not name.endswith(keys.MEMBERS)
    }


class EngineCollector(Collector):
    def __init__(
        self,
        candidates: dict[str, Candidate],
        keeper: LeaseKeeper,
        tasks: Callable[[], dict[str, list[TaskHealth]]],
        wall: Callable[[], float],
    ) -> None:
        self._candidates, self._keeper, self._wall = candidates, keeper, wall
        self._tasks, self._lock = tasks, threading.Lock()
        self._last: dict[tuple[str, str, str], float] = {}
        """By election, task and outcome. A ledger shows only its latest few entries."""
        self._kept: list[Any] = []
        election, task, count = ["election"], ["election", "task"], partial(self._add, Counter)
        self._terms = count("terms", "Terms that began here.", election)
        self._ended = count("terms_ended", "Terms that ended here.", [*election, "reason"])
        self._refused = count("stale_writes_refused", "Writes that a fence refused.", election)
        self._unraised = count("fence_failures", "Wins lost to a fence not raised.", election)
        self._lapses = count("lease_lapses", "Leases that were lost.", [])
        self._unwritten = count("store_write_failures", "Writes refused or left unanswered.", [])
        self._rewinds = count("store_rewinds", "Times the store went back.", [])
        self._runs = count("runs", "Attempts that ended, and skipped slots.", [*task, "outcome"])
        self._undos = count("undo_failures", "Steps that were not undone.", task)
        self._renewals = self._add(
            Histogram, "lease_renewal_seconds", "Time to renew.", [], buckets=RENEWAL_BUCKETS
        )
        late = "From a slot to the start of its first attempt."
        self._lateness = self._add(
            Histogram, "run_lateness_seconds", late, election, buckets=LATENESS_BUCKETS
        )

    def _add(self, kind: Any, name: str, text: str, labels: list[str], **options: Any) -> Any:
        self._kept.append(kind(f"coordinator_{name}", text, labels, registry=None, **options))
        return self._kept[-1]

    def hear(self, event: str, fields: Mapping[str, Any]) -> None:
        election, task = fields.get("election", ""), fields.get("task", "")
        match event:
            case "lease renewed":
                self._renewals.observe(fields["seconds"])
            case "lease lapsed":
                self._lapses.inc()
            case "store write failed":
                self._unwritten.inc()
            case "store went back":
                self._rewinds.inc()
            case "term began":
                self._terms.labels(election).inc()
            case "term ended":
                self._ended.labels(election, fields["reason"]).inc()
            case "stale write refused":
                self._refused.labels(election).inc()
            case "cannot raise fences":
                self._unraised.labels(election).inc()
            case "run started" if fields["attempt"] == 1:
                self._lateness.labels(election).observe(fields["lateness"])
            case "run ended" if task:
                self._runs.labels(election, task, fields["outcome"]).inc()
                self._note((election, task, fields["outcome"]), self._wall())
            case "slots skipped":
                self._runs.labels(election, task, "skipped").inc(fields["count"] or 1)
                if needs_attention("skipped", fields["reason"]):
                    self._note((election, task, "skipped"), self._wall())
            case "undo failed":
                self._undos.labels(election, task).inc()

    def _note(self, labels: tuple[str, str, str], moment: float) -> None:
        with self._lock:
            self._last[labels] = max(moment, self._last.get(labels, 0))

    def _of_tasks(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *more: str) -> GaugeMetricFamily:
            labels = ["election", "task", *more]
            return GaugeMetricFamily(f"coordinator_{name}_seconds", text, labels=labels)

        overdue = gauge("task_overdue", "How long the next slot has been due.")
        paused = gauge("task_paused", "How long the task has been paused with no end.")
        success = gauge("last_success_timestamp", "When a run last succeeded.")
        other = gauge("last_outcome_timestamp", "When each other outcome was last seen.", "outcome")
        for election, tasks in self._tasks().items():
            for each in tasks:
                paused.add_metric([election, each.task], each.paused / 1000)
                if each.overdue is not None:
                    overdue.add_metric([election, each.task], each.overdue / 1000)
                for outcome, moment in each.last.items():
                    self._note((election, each.task, outcome), moment / 1000)
        for labels, seconds in self._last.copy().items():
            if labels[2] == "succeeded":
                success.add_metric(labels[:2], seconds)
            else:
                other.add_metric(labels, seconds)
        yield from (overdue, paused, success, other)

    def describe(self) -> Iterator[Metric]:
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        label = ["election"]
        leader = GaugeMetricFamily("coordinator_leader", "1 while this node leads.", labels=label)
        token = GaugeMetricFamily("coordinator_token", "The term's token, or 0.", labels=label)
        for election, held in tokens(self._candidates).items():
            leader.add_metric([election], int(held is not None))
            token.add_metric([election], held or 0)
            # A counter must be seen at 0 first, or `increase` misses its first step.
            for counter in (self._terms, self._refused, self._unraised):
                counter.labels(election)
        hold = self._keeper.hold
        yield from (leader, token)
        yield GaugeMetricFamily(
            "coordinator_lease_remaining_seconds",
            "How long this node would go on believing with no further renewal.",
            hold.left() if hold else 0,
        )
        yield from self._of_tasks()
        for metric in self._kept:
            for family in metric.collect():
                family.samples = [s for s in family.samples if not s.name.endswith("_created")]
                yield family
