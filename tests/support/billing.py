"""Reading the books of examples/billing."""

import psycopg


def invoices(db):
    """(customer, period in Unix seconds, token), oldest first."""
    query = "SELECT customer, extract(epoch FROM period)::bigint, token FROM invoices ORDER BY id"
    try:
        return db.execute(query).fetchall()
    except psycopg.errors.UndefinedTable:
        return []


def audit(db, period):
    """With billing at rest: nothing doubled, nothing missed, and nothing from a stale term."""
    customers, periods, tokens = zip(*invoices(db), strict=True)
    due = range(min(periods), max(periods) + 1, period)
    names = ("acme", "globex", "initech")
    assert sorted(zip(customers, periods, strict=True)) == [(n, p) for n in names for p in due]
    assert list(tokens) == sorted(tokens)
    assert db.execute("SELECT DISTINCT owed / price FROM customers").fetchall() == [(len(due),)]
