"""What every part of a queue is given, and how each reaches the queue's tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from coordinator._errors import ConfigError
from coordinator._sql.connector import Connector
from coordinator._sql.database import Database
from coordinator._sql.statements import Conn
from coordinator.queue._mysql import MySqlTables
from coordinator.queue._postgresql import PostgresTables
from coordinator.queue._sqlite import SqliteTables
from coordinator.queue._tables import Tables

MAX_ATTEMPTS = 1000
KINDS: dict[str, type[Tables]] = {
    "postgresql": PostgresTables,
    "mysql": MySqlTables,
    "sqlite": SqliteTables,
}


@dataclass(frozen=True, slots=True)
class QueueSettings:
    database: Database
    name: str
    visibility: float
    attempts: int

    def tables(self, db: Connector, conn: Conn) -> Tables:
        return KINDS[db.dialect](db, conn, self.name)

    @contextmanager
    def connect(self, db: Connector, *, write: bool = True) -> Iterator[Tables]:
        """The tables, on a pooled connection that commits by the end of the block."""
        db.prepare("queue")
        with db.alone(write=write) as conn:
            yield self.tables(db, conn)


def check_count(value: int, what: str, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ConfigError(f"bad {what} {value!r:.200}: use a whole number from 1 to {most:,}")
    return value
