"""A standing order that moves money in two steps, and neither loses nor doubles any.

Run several copies, then kill or freeze whichever is printing:

    export COORDINATOR_URL=etcd://localhost:2379/bank BANK_URL=postgresql://localhost/bank
    python examples/bank_transfer.py

For one host, use sqlite:///coordinator.db and sqlite:///bank.db. Close Bob's account with
`UPDATE account SET closed = true WHERE name = 'bob'` to see each debit refunded.
"""

import logging
import os

from sqlalchemy import text

from coordinator import Coordinator, Unavailable
from coordinator.fences import SqlFence

AMOUNT = 10
TABLES = [
    "CREATE TABLE IF NOT EXISTS account"
    " (name varchar(50) PRIMARY KEY, balance bigint NOT NULL CHECK (balance >= 0), closed boolean)",
    "CREATE TABLE IF NOT EXISTS entry (run text, step text, amount bigint, token bigint)",
    "INSERT INTO account SELECT * FROM"
    " (SELECT 'alice' AS name, 1000000 AS balance, false AS closed UNION SELECT 'bob', 0, false) a"
    " WHERE NOT EXISTS (SELECT 1 FROM account)",
]


def post(tx, run, step, name, amount):
    change = "UPDATE account SET balance = balance + :amount WHERE name = :name AND NOT closed"
    if not tx.execute(text(change), {"name": name, "amount": amount}).rowcount:
        raise LookupError(f"{name} has no open account")
    tx.execute(
        text("INSERT INTO entry VALUES (:run, :step, :amount, :token)"),
        {"run": run.key, "step": step, "amount": amount, "token": run.token},
    )
    return amount


def transfer(bank, run):
    """A successor runs this again from the top, and `once` skips what has committed."""
    taken = bank.once(
        run,
        "debit",
        lambda tx: post(tx, run, "debit", "alice", -AMOUNT),
        undo=lambda tx, taken: post(tx, run, "refund", "alice", -taken),
    )
    bank.once(
        run,
        "credit",
        lambda tx: post(tx, run, "credit", "bob", -taken),
        undo=lambda tx, given: post(tx, run, "reversal", "bob", -given),
    )


def main():
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    bank = SqlFence(os.environ["BANK_URL"])
    co = Coordinator(os.environ["COORDINATOR_URL"])
    payments = co.election("payments", fences=[bank])

    @payments.on_elected
    def create_tables(term):
        with bank.transaction(term) as tx:
            for statement in TABLES:
                tx.execute(text(statement))

    @payments.task(every="1s", retry_on=Unavailable)
    def standing_order(run):
        transfer(bank, run)
        with bank.transaction(run) as tx:
            print(dict(tx.execute(text("SELECT name, balance FROM account")).all()), flush=True)

    co.run()


if __name__ == "__main__":
    main()
