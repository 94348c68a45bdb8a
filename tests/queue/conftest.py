import pytest

from coordinator.queue import SqlQueue
from tests.support.databases import db, lead

__all__ = ["db", "lead"]


@pytest.fixture
def queue(db):
    queue = SqlQueue(db.url, "jobs", visibility="1h", attempts=2)
    yield queue
    queue.close()
