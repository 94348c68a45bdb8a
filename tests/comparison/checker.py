"""Counts bad work from the bank's one table. It knows nothing of who ran the job, or how."""

from collections import Counter
from dataclasses import dataclass

SETTINGS = {"track_commit_timestamp": "on"}
"""What PostgreSQL needs, to say when each row was committed."""

TABLE = """
CREATE TABLE entry (
    period bigint NOT NULL,
    step text NOT NULL CHECK (step IN ('debit', 'invoice')),
    node text NOT NULL,
    began float8 NOT NULL  -- when this process first wrote for this period
)
"""


@dataclass(frozen=True)
class Entry:
    period: int
    step: str
    node: str
    began: float
    committed: float


@dataclass(frozen=True)
class Counts:
    stale: int = 0
    """Rows from a node that was overtaken in mid-run, and wrote all the same."""
    doubled: int = 0
    """Periods with more than one debit, or more than one invoice."""
    half_done: int = 0
    """Periods with only one of the two steps."""
    missed: int = 0
    """Periods with neither."""


def read(connection):
    committed = "extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8"
    rows = connection.execute(f"SELECT period, step, node, began, {committed} FROM entry")
    return [Entry(*row) for row in rows]


def count(entries, periods):
    rows = Counter((entry.period, entry.step) for entry in entries)
    steps = [(rows[period, "debit"], rows[period, "invoice"]) for period in periods]
    return Counts(
        stale=sum(_overtaken(entry, entries) for entry in entries if entry.period in periods),
        doubled=sum(max(both) > 1 for both in steps),
        half_done=sum(any(both) and not all(both) for both in steps),
        missed=sum(not any(both) for both in steps),
    )


def _overtaken(entry, entries):
    return any(
        other.node != entry.node
        and other.period > entry.period
        and entry.began < other.committed < entry.committed
        for other in entries
    )


def delays(entries, every):
    """For each period that has an invoice, the seconds from its due time to the first one."""
    invoices = [entry for entry in entries if entry.step == "invoice"]
    latest_first = sorted(invoices, key=lambda entry: -entry.committed)
    return {entry.period: entry.committed - entry.period * every for entry in latest_first}
