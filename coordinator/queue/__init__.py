"""A work queue in PostgreSQL or SQLite, in which each delivery of a message is its own token."""

from coordinator.queue._faces import AsyncMessage, AsyncSqlQueue, Message, SqlQueue
from coordinator.queue._table import DeadLetter

__all__ = ["AsyncMessage", "AsyncSqlQueue", "DeadLetter", "Message", "SqlQueue"]
