"""One worker of one queue library, with a job that does nothing. Prints its figures as JSON.

Arguments: LIBRARY drain|idle DATABASE_URL COUNT SERVER_PID [SETTING]. SETTING replaces the
library's own below. No other that was tried drained faster by more than the noise.
"""

import asyncio
import json
import os
import random
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import uvloop

LIBRARY, MODE, URL, COUNT, SERVER, *SETTING = sys.argv[1:]
COUNT = int(COUNT)
started = []
"""When each job started."""
marks = []
"""The clocks at the first and the last job of a drain."""


def server_cpu():
    """Seconds used by the server and its processes, those that have ended included."""
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = stat.read_text().rpartition(") ")[2].split()
            if SERVER in (stat.parent.name, fields[1]):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def job(lock=threading.Lock()):  # noqa: B008
    with lock:
        started.append(time.perf_counter())
        if MODE == "drain" and len(started) in (1, COUNT):
            marks.append((time.perf_counter(), time.process_time(), server_cpu()))


class Ours:
    setting = 100
    """Its concurrency."""

    async def open(self):
        from coordinator.queue import AsyncSqlQueue

        self.queue = AsyncSqlQueue(URL.replace("postgresql:", "postgresql+asyncpg:"), "jobs")

    async def send(self):
        await self.queue.send(None)

    async def fill(self):
        import asyncpg

        await self.queue.receive()
        await (await asyncpg.connect(URL)).execute(
            "INSERT INTO coordinator_message (queue, body, sent_at, visible_at) "
            f"SELECT 'jobs', 'null', 1, 1 FROM generate_series(1, {COUNT})"
        )

    async def handle(self, message):
        job()

    async def work(self):
        await self.queue.serve(self.handle, concurrency=self.setting, stop=asyncio.Event())


class OursOnThreads(Ours):
    def handle(self, message):
        job()

    async def work(self):
        from coordinator.queue import SqlQueue

        await asyncio.to_thread(SqlQueue(URL, "jobs").serve, self.handle, concurrency=self.setting)


class OursFenced(OursOnThreads):
    setting = 12

    def handle(self, message):
        with message.transaction():
            job()


class PgQueuer:
    setting = 100
    """Its batch size."""

    async def open(self):
        import asyncpg
        from pgqueuer.db import AsyncpgDriver
        from pgqueuer.queries import Queries

        self.sender, self.worker = [
            Queries(AsyncpgDriver(await asyncpg.connect(URL))) for _ in range(2)
        ]
        await self.sender.install()

    async def send(self):
        await self.sender.enqueue("job", None)

    async def fill(self):
        await self.sender.enqueue(["job"] * COUNT, [None] * COUNT, [0] * COUNT)

    async def work(self):
        from pgqueuer.qm import QueueManager

        manager = QueueManager(self.worker)

        @manager.entrypoint("job")
        async def handle(_):
            job()

        await manager.run(batch_size=self.setting)


class Procrastinate:
    setting = 64
    """Its concurrency."""

    async def open(self):
        import procrastinate

        connector = procrastinate.PsycopgConnector(conninfo=URL, min_size=8, max_size=32)
        self.app = procrastinate.App(connector=connector)

        @self.app.task(name="job")
        async def handle():
            job()

        self.task = handle
        await self.app.open_async()
        await self.app.schema_manager.apply_schema_async()

    async def send(self):
        await self.task.defer_async()

    async def fill(self):
        await self.task.batch_defer_async(*[{}] * COUNT)

    async def work(self):
        await self.app.run_worker_async(
            concurrency=self.setting, delete_jobs="always", install_signal_handlers=False
        )


class Dbos:
    setting = 300
    """Its concurrency. It polls, here every 10 ms in place of its usual second."""

    async def open(self):
        from dbos import DBOS, DBOSClient

        DBOS(config={"name": "bench", "system_database_url": URL, "log_level": "ERROR"})

        @DBOS.workflow(name="job")
        def handle():
            job()

        self.dbos = DBOS
        await asyncio.to_thread(DBOS.launch)
        # The queue is registered only when the work is to begin, so jobs are sent from outside.
        self.client = await asyncio.to_thread(DBOSClient, system_database_url=URL)

    async def send(self):
        await asyncio.to_thread(self.client.enqueue, {"queue_name": "jobs", "workflow_name": "job"})

    async def fill(self):
        for _ in range(COUNT):
            await self.send()

    async def work(self):
        await self.dbos.register_queue_async(
            "jobs", worker_concurrency=self.setting, polling_interval_sec=0.01
        )


async def main():
    library = globals()[LIBRARY]()
    library.setting = int(SETTING[0]) if SETTING else library.setting
    await library.open()
    if MODE == "drain":
        await library.fill()
    working = asyncio.create_task(library.work())

    async def until(count):
        async with asyncio.timeout(600):
            while len(started) < count:
                await asyncio.sleep(0.05)
                if working.done():
                    working.result()

    if MODE == "drain":
        await until(COUNT)
        await asyncio.sleep(0.2)
        wall, client, server = ((b - a) / (COUNT - 1) for a, b in zip(*marks, strict=True))
        return {"rate": 1 / wall, "client": client * 1e6, "server": server * 1e6}
    waits = []
    for number in range(COUNT + 3):
        await asyncio.sleep(0.3 + random.random() / 4)  # Long enough that polling has slowed down.
        sent = time.perf_counter()
        await library.send()
        await until(number + 1)
        waits.append((started[number] - sent) * 1000)
    return waits[3:]


async def report():
    print(json.dumps(await main()), flush=True)
    os._exit(0)  # Stopping in good order is no part of the figure.


uvloop.run(report())
