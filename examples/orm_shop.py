"""A shop that bills its subscribers each month, with ORM code that names no fence.

Run several copies, then kill or freeze whichever leads:

    export COORDINATOR_URL=etcd://localhost:2379/shop SHOP_URL=postgresql+psycopg://localhost/shop
    python examples/orm_shop.py
    coordinator trigger billing bill

Two things keep a customer from being billed twice. `bill` skips whoever has this month's invoice,
so a successor can run it again. The fence refuses a leader that looked before it was frozen.
"""

import logging
import os

from sqlalchemy import ForeignKey, String, create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from coordinator import Coordinator, Unavailable
from coordinator.fences import SqlFence


class Base(DeclarativeBase):
    pass


class Customer(Base):
    __tablename__ = "customer"

    id: Mapped[int] = mapped_column(primary_key=True)
    fee: Mapped[int]
    owes: Mapped[int] = mapped_column(default=0)
    invoices: Mapped[list["Invoice"]] = relationship()


class Invoice(Base):
    __tablename__ = "invoice"

    id: Mapped[int] = mapped_column(primary_key=True)
    customer_id: Mapped[int] = mapped_column(ForeignKey("customer.id"))
    month: Mapped[str] = mapped_column(String(7))
    amount: Mapped[int]


def bill(engine, month):
    with Session(engine) as session:
        unbilled = select(Customer).where(~Customer.invoices.any(month=month))
        for customer in session.scalars(unbilled).all():
            session.add(Invoice(customer_id=customer.id, month=month, amount=customer.fee))
            customer.owes += customer.fee
        session.commit()


def main():
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    engine = create_engine(os.environ["SHOP_URL"])
    Base.metadata.create_all(engine)
    co = Coordinator(os.environ["COORDINATOR_URL"])
    billing = co.election("billing", fences=[SqlFence(engine, implicit=True)])

    @billing.task(cron="0 3 1 * *", name="bill", retry_on=Unavailable)
    def monthly(run):
        bill(engine, f"{run.scheduled_at:%Y-%m}")

    co.run()


if __name__ == "__main__":
    main()
