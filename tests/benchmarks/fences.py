"""What the fence and the queue cost, beside the same work in bare SQL.

Both sides use SQLAlchemy and psycopg, and take short turns so that they meet the same load. A
server that does not wait for its disk leaves only our own overhead to be seen, so both are run.
"""

import multiprocessing
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial

from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from coordinator import Coordinator
from coordinator._servers import Postgres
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
            url = database(server, "bench")
            engine = create_engine(url)
            store = f"postgresql, fsync {fsync}"
            transactions(bench, engine, store)
            orm(bench, url, store)
            with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
                queues(bench, pool, url, store)
                if fsync == "off":
                    depths(bench, pool, server, store)
            engine.dispose()


def database(server, name):
    """The URL of a new database that has the tables."""

    def url(name):
        return server.database_url(name).replace("postgresql:", "postgresql+psycopg:")

    execute(url("postgres"), f"CREATE DATABASE {name}")
    execute(url(name), TABLES)
    with closing(SqlQueue(url(name), "jobs")) as queue:
        queue.receive()
    return url(name)


def execute(url, script):
    with create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect() as conn:
        conn.exec_driver_sql(script)


def one_update(tx, worker):
    tx.execute(MOVE, {"id": worker, "amount": 1})


def transfer(tx, worker):
    tx.execute(MOVE, {"id": worker, "amount": -1})
    tx.execute(MOVE, {"id": worker + 50, "amount": 1})
    tx.execute(LOG, {"note": "transfer"})


def transactions(bench, engine, store):
    fence = SqlFence(engine)
    count = bench.size(40, 20)

    def rate(begin, work, threads):
        def loop(worker):
            for _ in range(count // threads):
                with begin() as tx:
                    work(tx, worker)

        began = time.perf_counter()
        list(pool.map(loop, range(threads)))
        return count / (time.perf_counter() - began)

    co = Coordinator(f"memory://{bench.namespace()}", ttl=60)
    with co, ThreadPoolExecutor(WORKERS) as pool:
        fenced = partial(fence.transaction, co.election("bench", fences=[fence]).wait(30))
        for what, work, threads in (
            ("a transfer", transfer, 1),
            ("a transfer, four threads", transfer, WORKERS),
            ("one UPDATE", one_update, 1),
        ):
            turns = [
                (rate(fenced, work, threads), rate(engine.begin, work, threads))
                for _ in range(bench.size(120, 2))
            ]
            ours, bare = zip(*turns[1:], strict=True)
            what = f"Fenced transactions: {what}"
            bench.record(what, ours, "tx/s", store=store, peer=("unfenced", bare), at_least=0.7)


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "account"

    id: Mapped[int] = mapped_column(primary_key=True)
    balance: Mapped[int]


class Entry(Base):
    __tablename__ = "entry"

    id: Mapped[int] = mapped_column(primary_key=True)
    note: Mapped[str]


def orm(bench, url, store):
    """The same ORM code on two engines, of which one has an implicit fence."""
    fenced, plain = create_engine(url), create_engine(url)
    count, in_a_run = bench.size(10, 5), Future()

    def rate(engine):
        began = time.perf_counter()
        for _ in range(count):
            with Session(engine) as session:
                payer, payee = session.get(Account, 0), session.get(Account, 50)
                payer.balance -= 1
                payee.balance += 1
                session.add(Entry(note="transfer"))
                session.commit()
        return count / (time.perf_counter() - began)

    def compare():
        turns = [(rate(fenced), rate(plain)) for _ in range(bench.size(200, 2))]
        return list(zip(*turns[1:], strict=True))

    with Coordinator(f"memory://{bench.namespace()}", ttl=60) as co:

        @co.election("orm", fences=[SqlFence(fenced, implicit=True)]).task(every="1s")
        def task(run):
            if not in_a_run.done():
                in_a_run.set_result(compare())

        inside = in_a_run.result(600)
    for what, (ours, bare), target in (("in", inside, 0.7), ("outside", compare(), 0.98)):
        what = f"Implicit fence: an ORM transfer {what} a run"
        bench.record(what, ours, "tx/s", store=store, peer=("no fence", bare), at_least=target)
    fenced.dispose()
    plain.dispose()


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


def add_messages(url, count):
    execute(
        url,
        "INSERT INTO coordinator_message (queue, body, sent_at, visible_at) "
        f"""SELECT 'jobs', '"work"', ms, ms FROM generate_series(1, {count}), """
        "floor(extract(epoch FROM now()) * 1000) AS ms",
    )


def drain(pool, worker, url, count):
    """Messages a second, while each worker takes `count` of them."""
    began = time.perf_counter()
    list(pool.map(worker, [url] * WORKERS, [count] * WORKERS))
    return WORKERS * count / (time.perf_counter() - began)


def queues(bench, pool, url, store):
    count = bench.size(75, 10)
    add_messages(url, 10_000)
    execute(url, "INSERT INTO job (body) SELECT 'work' FROM generate_series(1, 10000); ANALYZE job")
    turns = [
        (drain(pool, our_worker, url, count), drain(pool, bare_worker, url, count))
        for _ in range(bench.size(30, 3))
    ]
    ours, bare = zip(*turns[2:], strict=True)
    peer = ("plain SKIP LOCKED loop", bare)
    bench.record("Queue, four workers", ours, "messages/s", store=store, peer=peer, at_least=0.7)


def depths(bench, pool, server, store):
    """Each depth has a database of its own, so that they can take short turns."""
    count = bench.size(50, 10)
    urls = {waiting: database(server, f"waiting_{waiting}") for waiting in (10_000, 100_000)}
    rates = {waiting: [] for waiting in urls}
    for waiting, url in urls.items():
        add_messages(url, waiting)
    for _ in range(bench.size(40, 3)):
        for waiting, url in urls.items():
            rates[waiting].append(drain(pool, our_worker, url, count))
            add_messages(url, WORKERS * count)
    bench.record(
        "Queue, 100,000 waiting",
        rates[100_000][2:],
        "messages/s",
        store=store,
        peer=("10,000 waiting", rates[10_000][2:]),
        at_least=0.9,  # No slower, within the noise between two runs of the same thing.
    )
