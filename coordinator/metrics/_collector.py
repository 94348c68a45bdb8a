"""Counts come from the engine's events. Belief is read at the scrape, so it is never stale."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator._engine import keys
from coordinator._engine.engine import Engine

RENEWAL_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
LATENESS_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 3600)


def tokens(engine: Engine) -> dict[str, int | None]:
    """For each election that this node stands in, its token if it leads now. Any thread."""
    terms = {name: candidate.term for name, candidate in engine.candidates.copy().items()}
    return {
        name: term.stamp.token if term and term.active else None
        for name, term in terms.items()
        if not name.endswith(keys.MEMBERS)
    }


class EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._kept: list[Any] = []
        election, task = ["election"], ["election", "task"]
        self._terms = self._add(Counter, "terms", "Terms that began here.", election)
        self._ended = self._add(
            Counter, "terms_ended", "Terms that ended here.", [*election, "reason"]
        )
        self._refused = self._add(
            Counter, "stale_writes_refused", "Writes that a fence refused.", election
        )
        self._unraised = self._add(
            Counter, "fence_failures", "Wins given up because a fence was not raised.", election
        )
        self._lapses = self._add(Counter, "lease_lapses", "Leases that were lost.", [])
        self._renewals = self._add(
            Histogram, "lease_renewal_seconds", "Time to renew.", [], buckets=RENEWAL_BUCKETS
        )
        self._runs = self._add(
            Counter, "runs", "Attempts that ended, and skipped slots.", [*task, "outcome"]
        )
        self._undos = self._add(Counter, "undo_failures", "Steps that were not undone.", task)
        self._lateness = self._add(
            Histogram,
            "run_lateness_seconds",
            "From a slot to the start of its first attempt.",
            election,
            buckets=LATENESS_BUCKETS,
        )
        self._success = self._add(
            Gauge, "last_success_timestamp_seconds", "When a run last succeeded here.", task
        )

    def _add(self, kind: Any, name: str, text: str, labels: list[str], **options: Any) -> Any:
        self._kept.append(kind(f"coordinator_{name}", text, labels, registry=None, **options))
        return self._kept[-1]

    def hear(self, event: str, fields: Mapping[str, Any]) -> None:
        election, task = fields.get("election"), fields.get("task")
        match event:
            case "lease renewed":
                self._renewals.observe(fields["seconds"])
            case "lease lapsed":
                self._lapses.inc()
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
                if fields["outcome"] == "succeeded":
                    self._success.labels(election, task).set(self._engine.runtime.wall())
            case "slots skipped":
                self._runs.labels(election, task, "skipped").inc(fields["count"] or 1)
            case "undo failed":
                self._undos.labels(election, task).inc()

    def describe(self) -> Iterator[Metric]:
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        label = ["election"]
        leader = GaugeMetricFamily("coordinator_leader", "1 while this node leads.", labels=label)
        token = GaugeMetricFamily("coordinator_token", "The term's token, or 0.", labels=label)
        for election, held in tokens(self._engine).items():
            leader.add_metric([election], int(held is not None))
            token.add_metric([election], held or 0)
            # A counter must be seen at 0 first, or `increase` misses its first step.
            for counter in (self._terms, self._refused, self._unraised):
                counter.labels(election)
        hold = self._engine.keeper.hold
        yield from (leader, token)
        yield GaugeMetricFamily(
            "coordinator_lease_remaining_seconds",
            "How long this node would go on believing with no further renewal.",
            hold.left() if hold else 0,
        )
        for metric in self._kept:
            for family in metric.collect():
                family.samples = [s for s in family.samples if not s.name.endswith("_created")]
                yield family
