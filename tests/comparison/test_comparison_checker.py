"""Each kind of bad work, planted in a real table, is counted as that kind and no other."""

import time

import psycopg
import pytest

from coordinator._servers import Postgres
from tests.comparison import checker
from tests.comparison.checker import Counts, Entry

PERIODS = range(1, 3)


@pytest.fixture(scope="module")
def url():
    with Postgres(settings=checker.SETTINGS) as server:
        yield server.database_url()


@pytest.fixture
def bank(url):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("DROP TABLE IF EXISTS entry")
        connection.execute(checker.TABLE)
        yield connection


def write(connection, rows, began=None):
    """Rows such as "a debit 1", in order."""
    for row in rows.split(", "):
        node, step, period = row.split()
        values = [int(period), step, node, began or time.time()]
        connection.execute("INSERT INTO entry VALUES (%s, %s, %s, %s)", values)


def counted(bank):
    return checker.count(checker.read(bank), PERIODS)


@pytest.mark.parametrize(
    ("first_period", "expected"),
    [
        ("a debit 1, a invoice 1", Counts()),
        ("a debit 1, b invoice 1", Counts()),
        ("a debit 1, a invoice 1, a debit 0, a debit 0", Counts()),
        ("a debit 1, b debit 1, b invoice 1", Counts(doubled=1)),
        ("a debit 1, a invoice 1, a invoice 1", Counts(doubled=1)),
        ("a debit 1, a invoice 1, b debit 1, b invoice 1", Counts(doubled=1)),
        ("a debit 1", Counts(half_done=1)),
        ("a invoice 1", Counts(half_done=1)),
        ("a debit 1, b debit 1", Counts(doubled=1, half_done=1)),
        ("a debit 0, a invoice 0", Counts(missed=1)),
    ],
)
def test_each_period_needs_one_debit_and_one_invoice(bank, first_period, expected):
    write(bank, f"{first_period}, b debit 2, b invoice 2", began=time.time())
    assert counted(bank) == expected


@pytest.mark.parametrize(("successor", "stale"), [("b", 1), ("a", 0)])
def test_a_write_is_stale_once_another_node_has_moved_on(bank, successor, stale):
    rows = f"a debit 1, {successor} debit 2, {successor} invoice 2, a invoice 1"
    write(bank, rows, began=time.time())
    assert counted(bank) == Counts(stale=stale)


def test_a_write_is_judged_by_when_it_commits(bank, url):
    write(bank, "a debit 1")
    with psycopg.connect(url) as frozen:
        write(frozen, "a invoice 1")
        write(bank, "b debit 2, b invoice 2")
    assert counted(bank) == Counts(stale=1)


def test_recovery_that_begins_after_later_work_is_not_stale(bank):
    write(bank, "a debit 1, b debit 2, b invoice 2, a invoice 1")
    assert counted(bank) == Counts()


def test_delay_runs_from_the_due_time_to_the_first_invoice():
    rows = [(1, "debit", 11), (1, "invoice", 12), (1, "invoice", 19), (2, "debit", 21)]
    entries = [Entry(period, step, "a", 0, committed) for period, step, committed in rows]
    assert checker.delays(entries, every=10) == {1: 2}
