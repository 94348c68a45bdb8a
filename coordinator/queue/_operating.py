"""All the queues of one database, for an operator who does not know how they are configured."""

from sqlalchemy import URL, Engine

from coordinator._model import check_name
from coordinator._sql.database import Database
from coordinator.queue import _dead_letters, _stats
from coordinator.queue._dead_letters import DeadLetter
from coordinator.queue._queues import BaseQueue
from coordinator.queue._settings import MAX_ATTEMPTS, QueueSettings
from coordinator.queue._stats import QueueStats


class QueueAdmin:
    """Its methods block, and threads may share it. Given a queue, it uses that queue's database.

    It does not know a queue's `attempts`, so a message is dead only once a worker has marked it.
    """

    def __init__(self, source: str | URL | Engine | BaseQueue) -> None:
        if isinstance(source, BaseQueue):
            self._database = source._database.for_sync_code()
        else:
            self._database = Database(source)
        self._database.require(aio=False)

    def __repr__(self) -> str:
        return f"QueueAdmin('{self._database.name}')"

    def queues(self) -> list[QueueStats]:
        """Every queue that holds a message, by name."""
        return self._database.run(_stats.count, None, MAX_ATTEMPTS)

    def stats(self, queue: str) -> QueueStats:
        """As `SqlQueue.stats`, for the queue of this name."""
        return self._database.run(_stats.count_one, check_name(queue, "queue"), MAX_ATTEMPTS)

    def dead_letters(self, queue: str, *, limit: int = 100, after: int = 0) -> list[DeadLetter]:
        """As `SqlQueue.dead_letters`."""
        return self._database.run(_dead_letters.dead_letters, self._settings(queue), limit, after)

    def resend(self, queue: str, letter: DeadLetter | int) -> bool:
        """As `SqlQueue.resend`."""
        return self._database.run(_dead_letters.resend, self._settings(queue), letter)

    def discard(self, queue: str, letter: DeadLetter | int) -> bool:
        """As `SqlQueue.discard`."""
        return self._database.run(_dead_letters.discard, self._settings(queue), letter)

    def close(self) -> None:
        self._database.close()

    def _settings(self, queue: str) -> QueueSettings:
        return QueueSettings(self._database, check_name(queue, "queue"), 30, MAX_ATTEMPTS)
