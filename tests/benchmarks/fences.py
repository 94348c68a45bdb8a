"""What the fence and the queue cost, beside the same work in bare SQL.

Both sides use SQLAlchemy and psycopg, and take turns so that they meet the same load. A server
that does not wait for its disk leaves only our own overhead to be seen, so both kinds are run.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial

from sqlalchemy import create_engine, text

from coordinator import Coordinator
from coordinator._lab import Postgres
from coordinator.fences import SqlFence
from coordinator.queue import SqlQueue

WORKERS = 4
MOVE = text("UPDATE account SET balance = balance + :amount WHERE id = :id")
LOG = text("INSERT INTO entry (note) VALUES (:note)")
TAKE = text(
    "DELETE FROM job WHERE id = (SELECT id FROM job ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) "
    "RETURNING body"
)
TABLES = """
    CREATE TABLE account (id int PRIMARY KEY, balance bigint);
    INSERT INTO account SELECT id, 0 FROM generate_series(0, 99) AS id;
    CREATE TABLE entry (id bigserial PRIMARY KEY, note text);
    CREATE TABLE job (id bigserial PRIMARY KEY, body text)"""


def run(bench):
    for fsync in ("on", "off"):
        with Postgres(settings={"fsync": fsync}) as server:
            url = server.database_url().replace("postgresql:", "postgresql+psycopg:")
            engine = create_engine(url)
            with engine.begin() as tx:
                tx.exec_driver_sql(TABLES)
            store = f"postgresql, fsync {fsync}"
            transactions(bench, engine, store)
            queues(bench, engine, url, store, deep=fsync == "off")
            engine.dispose()


def one_update(tx, worker):
    tx.execute(MOVE, {"id": worker, "amount": 1})


def transfer(tx, worker):
    tx.execute(MOVE, {"id": worker, "amount": -1})
    tx.execute(MOVE, {"id": worker + 50, "amount": 1})
    tx.execute(LOG, {"note": "transfer"})


def transactions(bench, engine, store):
    fence = SqlFence(engine)
    count = bench.size(200, 20)

    def rate(begin, work, threads):
        def loop(worker):
            for _ in range(count // threads):
                with begin() as tx:
                    work(tx, worker)

        with ThreadPoolExecutor(threads) as pool:
            began = time.perf_counter()
            list(pool.map(loop, range(threads)))
            return count / (time.perf_counter() - began)

    with Coordinator(f"memory://{bench.namespace()}", ttl=60) as co:
        fenced = partial(fence.transaction, co.election("bench", fences=[fence]).wait(30))
        for what, work, threads in (
            ("a transfer", transfer, 1),
            ("a transfer, four threads", transfer, WORKERS),
            ("one UPDATE", one_update, 1),
        ):
            turns = [
                (rate(fenced, work, threads), rate(engine.begin, work, threads))
                for _ in range(bench.size(12, 2))
            ]
            ours, bare = zip(*turns[1:], strict=True)
            what = f"Fenced transactions: {what}"
            bench.record(what, ours, "tx/s", store=store, peer=("unfenced", bare), at_least=0.8)


@cache
def connect(url):
    engine = create_engine(url)
    return engine, SqlQueue(engine, "jobs")


def our_worker(url, count):
    queue = connect(url)[1]
    for _ in range(count):
        message = queue.receive()
        with message.transaction() as tx:
            tx.execute(LOG, {"note": message.body})


def bare_worker(url, count):
    engine = connect(url)[0]
    for _ in range(count):
        with engine.begin() as tx:
            tx.execute(LOG, {"note": tx.execute(TAKE).scalar_one()})


def queues(bench, engine, url, store, *, deep):
    count = bench.size(150, 10)
    SqlQueue(engine, "jobs").receive()

    def fill(waiting):
        with engine.begin() as tx:
            tx.exec_driver_sql(
                "TRUNCATE job, coordinator_message;"
                f"INSERT INTO job (body) SELECT 'work' FROM generate_series(1, {waiting});"
                "INSERT INTO coordinator_message (queue, body, sent_at, visible_at) "
                f"""SELECT 'jobs', '"work"', n, n FROM generate_series(1, {waiting}) AS n;"""
                "ANALYZE job"
            )

    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:

        def rate(worker):
            began = time.perf_counter()
            list(pool.map(worker, [url] * WORKERS, [count] * WORKERS))
            return WORKERS * count / (time.perf_counter() - began)

        fill(10_000)
        turns = [(rate(our_worker), rate(bare_worker)) for _ in range(bench.size(10, 3))]
        ours, bare = zip(*turns[2:], strict=True)
        peer = ("plain SKIP LOCKED loop", bare)
        bench.record(
            "Queue, four workers", ours, "messages/s", store=store, peer=peer, at_least=0.7
        )
        if deep:
            rates = {10_000: [], 100_000: []}
            for waiting in [*rates] * bench.size(3, 1):
                fill(waiting)
                rates[waiting] += [rate(our_worker) for _ in range(3)]
            bench.record(
                "Queue, 100,000 waiting",
                rates[100_000],
                "messages/s",
                store=store,
                peer=("10,000 waiting", rates[10_000]),
                at_least=0.9,  # No slower, within the noise between two runs of the same thing.
            )
