"""How much each queue holds. Counting changes nothing, so a role that may only read can do it."""

from dataclasses import dataclass

from coordinator._sql.connector import Connector
from coordinator.queue._dead_letters import DEAD
from coordinator.queue._tables import IN_LINE


@dataclass(frozen=True, slots=True)
class QueueStats:
    """Each message is in one of the four counts."""

    name: str
    depth: int = 0
    """Messages that are due, and wait for a worker or for their turn in a group."""
    running: int = 0
    delayed: int = 0
    """Those not yet due, and those that wait for a retry."""
    dead: int = 0
    oldest_due_seconds: float = 0.0
    """How long the oldest message in `depth` has been due."""


def count(db: Connector, name: str | None, attempts: int) -> list[QueueStats]:
    """For one queue or for all, by name. A queue with no message is left out."""
    with db.alone(write=False) as conn:
        if not db.has_table(conn, "coordinator_message"):
            return []
        due = "visible_at"
        if db.has_table(conn, "coordinator_schedule"):  # The migration also adds `due_at`.
            due = f"CASE WHEN visible_at = {IN_LINE} THEN due_at ELSE visible_at END"
        query = f"""
            SELECT queue, CASE WHEN {DEAD} THEN 'dead' WHEN {due} <= {{now}} THEN 'depth'
                WHEN token <> 0 AND attempt > 0 THEN 'running' ELSE 'delayed' END AS state,
                count(*), {{now}} - min({due})
            FROM coordinator_message AS m {"WHERE queue = :name" if name else ""} GROUP BY 1, 2"""
        rows = db.execute(conn, query, name=name, attempts=attempts).all()
    counts: dict[str, dict[str, int]] = {}
    ages = {queue: age / 1000 for queue, state, _, age in rows if state == "depth"}
    for queue, state, number, _ in rows:
        counts.setdefault(queue, {})[state] = number
    return [QueueStats(q, **counts[q], oldest_due_seconds=ages.get(q, 0.0)) for q in sorted(counts)]


def count_one(db: Connector, name: str, attempts: int) -> QueueStats:
    return next(iter(count(db, name, attempts)), QueueStats(name))
