"""Workers as processes that record what they commit. They are forked, to spare their imports."""

import asyncio
import logging
import multiprocessing
import random
import time
from itertools import count

from sqlalchemy import text

from coordinator.queue import AsyncSqlQueue, SqlQueue
from tests.support import wait_for

VISIBILITY = 0.6
RECORD = text("INSERT INTO entry (note) VALUES (:note)")
PRELOADED = [__name__, "pytest", "psycopg", "pymysql", "aiosqlite", "sqlalchemy.dialects.mysql"]


def note(message):
    if message.attempt == 1 and random.random() < 0.05:
        raise KeyError
    number = round(message.scheduled_at.timestamp() * 10) if message.schedule else message.body
    # With the attempt in it, the column's uniqueness does not stop a second commit.
    return {"note": f"{message.schedule or message.group} {number} {message.attempt}"}


def on_a_thread(message):
    time.sleep(random.random() / 5)
    with message.transaction() as tx:
        tx.execute(RECORD, note(message))
        time.sleep(random.random() / 100)


async def as_a_task(message):
    await asyncio.sleep(random.random() / 5)
    async with message.transaction() as tx:
        await tx.execute(RECORD, note(message))
        await asyncio.sleep(random.random() / 100)


def work(url, aio, log):
    logging.basicConfig(filename=log, level=logging.INFO)
    queue = (AsyncSqlQueue if aio else SqlQueue)(url, "jobs", visibility=VISIBILITY, attempts=1000)
    serving = queue.serve(as_a_task if aio else on_a_thread, concurrency=4, backoff="10ms")
    if aio:
        asyncio.run(serving)


class Workers:
    def __init__(self, folder):
        self.folder, self.numbers, self.started = folder, count(), []
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(PRELOADED)

    def start(self, url, *, aio):
        (log := self.folder / f"{next(self.numbers)}.log").touch()
        self.started.append(worker := self.context.Process(target=work, args=[url, aio, log]))
        worker.start()
        wait_for(lambda: "worker started" in log.read_text(), 120)
        return worker

    def logged(self, words):
        return any(words in log.read_text() for log in self.folder.glob("*.log"))

    def close(self):
        for worker in self.started:
            worker.kill()
            worker.join()
