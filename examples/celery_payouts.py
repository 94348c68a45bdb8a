"""The leader decides who is paid, and Celery's workers pay, each payout once.

    export COORDINATOR_URL=etcd://localhost:2379/bank BANK_URL=postgresql://localhost/bank
    export BROKER_URL=redis://localhost:6379/0
    celery -A examples.celery_payouts worker &
    python -m examples.celery_payouts
    coordinator trigger payroll hand_out

A job can arrive twice: a successor sends it again, and Celery redelivers what a dead worker held.
Each copy has the same key, so `once_for` commits the first and gives the others its result.
"""

import os

from celery import Celery
from sqlalchemy import text

from coordinator import Coordinator, Unavailable
from coordinator.fences import SqlFence

TABLES = [
    "CREATE TABLE IF NOT EXISTS employee (name text PRIMARY KEY, wage int NOT NULL)",
    "CREATE TABLE IF NOT EXISTS payout (name text, month text, amount int)",
]
PAY = text("INSERT INTO payout VALUES (:name, :month, :amount)")

app = Celery("payouts", broker=os.environ["BROKER_URL"])
bank = SqlFence(os.environ["BANK_URL"])


@app.task(name="pay", acks_late=True, autoretry_for=[Unavailable], retry_backoff=True)
def pay(name, month, amount):
    def insert(tx):
        tx.execute(PAY, {"name": name, "month": month, "amount": amount})
        return amount

    return bank.once_for(f"wage/{month}/{name}", insert)


def main():
    co = Coordinator(os.environ["COORDINATOR_URL"])
    payroll = co.election("payroll", fences=[bank])

    @payroll.on_elected
    def create_tables(term):
        with bank.transaction(term) as tx:
            for statement in TABLES:
                tx.execute(text(statement))
        bank.protect("payout")  # From now on, a worker that forgets `once_for` is refused.

    @payroll.task(cron="0 9 25 * *", retry_on=Unavailable)
    def hand_out(run):
        with bank.transaction(run) as tx:
            wages = tx.execute(text("SELECT name, wage FROM employee")).all()
        for name, wage in wages:
            pay.delay(name, f"{run.scheduled_at:%Y-%m}", wage)

    co.run()


if __name__ == "__main__":
    main()
