"""The drills' resource: two accounts, and a ledger of every change to them."""

from dataclasses import asdict

import sqlalchemy as sql

from coordinator._drills.observations import Account, LedgerEntry

TASK = "transfer"
AMOUNT = 10
SAVINGS = "savings"
OPENING = {"checking": 1_000_000, SAVINGS: 100}
STEPS = {"debit": ("checking", -AMOUNT), "credit": (SAVINGS, AMOUNT)}

_tables = sql.MetaData()
_accounts = sql.Table(
    "accounts",
    _tables,
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("balance", sql.Integer),
)
_ledger = sql.Table(
    "ledger",
    _tables,
    sql.Column("id", sql.Integer, primary_key=True),
    sql.Column("token", sql.BigInteger),
    sql.Column("amount", sql.Integer),
    *(
        sql.Column(name, sql.Text)
        for name in ("node", "kind", "run", "step", "account", "resource")
    ),
)


def interval_ms(ttl: float) -> int:
    """Between transfers: often enough that every fault meets several slots."""
    return max(250, round(ttl * 1000 / 8))


class Bank:
    def __init__(self, url: str) -> None:
        self.engine = sql.create_engine(url.replace("postgresql:", "postgresql+psycopg:", 1))

    def create(self) -> None:
        with self.engine.begin() as tx:
            if tx.dialect.name == "sqlite":
                tx.exec_driver_sql("PRAGMA journal_mode = WAL")
            _tables.create_all(tx)
            tx.execute(_accounts.insert(), [{"name": k, "balance": v} for k, v in OPENING.items()])

    def balance(self, account: str) -> int:
        with self.engine.connect() as db:
            query = sql.select(_accounts.c.balance).where(_accounts.c.name == account)
            return int(db.execute(query).scalar_one())

    def has(self, run: str, step: str) -> bool:
        with self.engine.connect() as db:
            query = _ledger.select().where(_ledger.c.run == run, _ledger.c.step == step)
            return db.execute(query).first() is not None

    def post(self, tx: sql.Connection, entry: LedgerEntry, balance: int) -> None:
        """Overwrite the balance, as code does that trusts it is the only writer."""
        # Updating every account locks them all, which puts the ledger's ids in commit order.
        new = sql.case((_accounts.c.name == entry.account, balance), else_=_accounts.c.balance)
        tx.execute(_accounts.update().values(balance=new))
        tx.execute(_ledger.insert().values(asdict(entry)))

    def ledger(self) -> tuple[LedgerEntry, ...]:
        columns = [column for column in _ledger.c if column.name != "id"]
        with self.engine.connect() as db:
            rows = db.execute(sql.select(*columns).order_by(_ledger.c.id))
            return tuple(LedgerEntry(**row) for row in rows.mappings())

    def accounts(self) -> tuple[Account, ...]:
        return tuple(Account(name, start, self.balance(name)) for name, start in OPENING.items())

    def close(self) -> None:
        self.engine.dispose()
