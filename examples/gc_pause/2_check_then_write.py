"""Checking `is_leader` just before the write does not protect it: the balance ends wrong."""

import ctypes
import multiprocessing
import sqlite3
import tempfile
from contextlib import closing

from coordinator import Coordinator


def sql(folder, statement, *values):
    with closing(sqlite3.connect(f"{folder}/bank.db", isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


def deposit(folder, node, amount, paused, resume):
    with Coordinator(f"sqlite:///{folder}/store.db", node=node, ttl=2) as co:
        election = co.election("bank")
        while True:
            election.wait()
            [(balance,)] = sql(folder, "SELECT balance FROM account")
            if election.is_leader:  # The answer is right, at the instant that it is given.
                break
        print(f"{node} reads {balance} and checks that it leads", flush=True)
        while node == "A" and not resume.is_set():
            paused.set()
            ctypes.PyDLL(None).sleep(3)  # Holds the GIL, so every thread stops, as in a collection.
        sql(folder, "UPDATE account SET balance = ?", balance + amount)
        print(f"{node} writes {balance + amount}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sql(folder, "CREATE TABLE account AS SELECT 100 AS balance")
        paused, resume = multiprocessing.Event(), multiprocessing.Event()
        a = multiprocessing.Process(target=deposit, args=(folder, "A", 10, paused, resume))
        a.daemon = True
        a.start()
        paused.wait()
        deposit(folder, "B", 50, paused, resume)
        resume.set()
        a.join()
        [(balance,)] = sql(folder, "SELECT balance FROM account")
        print(f"100 + 10 + 50 = {balance}")
