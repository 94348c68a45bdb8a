"""A work queue in a SQL database, in which each delivery of a message is its own token."""

from coordinator.queue._dead_letters import DeadLetter
from coordinator.queue._messages import AsyncMessage, Message
from coordinator.queue._operating import QueueAdmin
from coordinator.queue._queues import AsyncSqlQueue, SqlQueue
from coordinator.queue._schedules import StoredSchedule
from coordinator.queue._stats import QueueStats

__all__ = [
    "AsyncMessage",
    "AsyncSqlQueue",
    "DeadLetter",
    "Message",
    "QueueAdmin",
    "QueueStats",
    "SqlQueue",
    "StoredSchedule",
]
