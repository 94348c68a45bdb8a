"""A lock with an expiry does not protect the data: the balance ends wrong."""

import multiprocessing
import os
import signal
import sqlite3
import tempfile
import time
from contextlib import closing

TTL = 1


def sql(folder, statement, *values):
    with closing(sqlite3.connect(f"{folder}/bank.db", isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


def deposit(folder, node, amount):
    take = "UPDATE lock SET expires = ? WHERE expires < ? RETURNING 1"
    while not sql(folder, take, time.time() + TTL, time.time()):
        time.sleep(0.05)
    [(balance,)] = sql(folder, "SELECT balance FROM account")
    print(f"{node} holds the lock and reads {balance}", flush=True)
    if node == "A":
        os.kill(os.getpid(), signal.SIGSTOP)  # The pause. The lock expires meanwhile.
    sql(folder, "UPDATE account SET balance = ?", balance + amount)
    print(f"{node} writes {balance + amount}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sql(folder, "CREATE TABLE account AS SELECT 100 AS balance")
        sql(folder, "CREATE TABLE lock AS SELECT 0 AS expires")
        a = multiprocessing.Process(target=deposit, args=(folder, "A", 10))
        a.start()
        os.waitpid(a.pid, os.WUNTRACED)
        try:
            deposit(folder, "B", 50)
        finally:
            os.kill(a.pid, signal.SIGCONT)
            a.join()
        [(balance,)] = sql(folder, "SELECT balance FROM account")
        print(f"100 + 10 + 50 = {balance}")
