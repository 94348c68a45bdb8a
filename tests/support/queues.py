"""Driving a queue from a test."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from coordinator.queue import AsyncSqlQueue

DAY = 86_400_000


def take_all(queue):
    """Every message that can be had now, left undeleted."""
    return list(iter(queue.receive, None))


def bodies(queue):
    """Receive and delete messages until there is none."""
    return [(message.body, message.delete())[0] for message in iter(queue.receive, None)]


def pass_time(db, ms):
    """Move every stored time back, as if the database's clock had gone on."""
    db.sql(f"UPDATE coordinator_message SET visible_at = visible_at - {ms} WHERE visible_at < 1e15")
    db.sql(f"UPDATE coordinator_message SET due_at = due_at - {ms}")
    db.sql(f"UPDATE coordinator_group_change SET due_at = due_at - {ms}")
    db.sql(f"UPDATE coordinator_message_key SET sent_at = sent_at - {ms}")
    db.sql(
        f"UPDATE coordinator_schedule SET next_at = next_at - {ms}, done_until = done_until - {ms}"
    )


@contextmanager
def serving(queue, handler, **options):
    """Run a worker of either kind on a thread. Gives the event that stops it."""
    stop = threading.Event()

    def serve():
        work = queue.serve(handler, stop=stop, **options)
        if isinstance(queue, AsyncSqlQueue):
            asyncio.run(work)

    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve)
        try:
            yield stop
        finally:
            stop.set()
            served.result(90)
