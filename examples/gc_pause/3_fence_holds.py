"""A real garbage collection outlasts the lease, and the fence holds: the balance ends right."""

import gc
import multiprocessing
import random
import tempfile
import time

from sqlalchemy import create_engine, text

from coordinator import Coordinator, NotLeader
from coordinator.fences import SqlFence

TTL = {"A": 0.4, "B": 5}  # A's is tiny, so that a heap of a few hundred MB is enough.


def collect_garbage(term, paused, resume):
    """Grow the heap until one collection outlasts the lease, and collect until B has written."""
    gc.disable()  # So that every collection is one that we time.
    rows, heap, longest = [[] for _ in range(1_000_000)], [], 0.0
    random.shuffle(rows)
    while not resume.is_set():
        if term.active:
            heap += [rows.copy() for _ in range(8)]
        paused.set()
        began = time.monotonic()
        gc.collect()
        longest = max(longest, time.monotonic() - began)
    print(f"A's longest collection took {longest:.1f} s, on a TTL of {TTL['A']} s", flush=True)


def deposit(folder, node, amount, paused, resume):
    bank = SqlFence(f"sqlite:///{folder}/bank.db")
    with Coordinator(f"sqlite:///{folder}/store.db", node=node, ttl=TTL[node]) as co:
        election = co.election("bank", fences=[bank])
        while True:
            term = election.wait()
            try:
                with bank.transaction(term) as tx:
                    balance = tx.scalar(text("SELECT balance FROM account"))
                print(f"{node} reads {balance} with token {term.token}", flush=True)
                if not paused.is_set():
                    collect_garbage(term, paused, resume)
                with bank.transaction(term) as tx:
                    tx.execute(text("UPDATE account SET balance = :new"), {"new": balance + amount})
            except NotLeader as error:
                print(f"{node} gets {type(error).__name__}, and starts again", flush=True)
            else:
                return print(f"{node} writes {balance + amount}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        db = create_engine(f"sqlite:///{folder}/bank.db")
        with db.begin() as tx:
            tx.execute(text("CREATE TABLE account AS SELECT 100 AS balance"))
        db.dispose()
        paused, resume = multiprocessing.Event(), multiprocessing.Event()
        a = multiprocessing.Process(target=deposit, args=(folder, "A", 10, paused, resume))
        a.daemon = True
        a.start()
        paused.wait()
        deposit(folder, "B", 50, paused, resume)
        resume.set()
        a.join()
        with db.begin() as tx:
            print(f"100 + 10 + 50 = {tx.scalar(text('SELECT balance FROM account'))}")
