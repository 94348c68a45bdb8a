"""Users' own tests, which share one database."""

import asyncio
import os
from contextlib import closing
from datetime import UTC, datetime

import pytest

from coordinator import ConfigError, Coordinator, NotLeader, StaleToken, Unavailable, testing
from coordinator.fences import FileFence, SqlFence
from tests.support.databases import add


@pytest.fixture
def bank(db):
    with closing(SqlFence(db.url)) as fence:
        yield fence


def test_clusters_on_one_database_are_independent(db, bank, tmp_path):
    fences, keys = [FileFence(tmp_path), bank], set()

    def one_test(number, handovers):
        def charge(run):
            keys.add(run.key)
            bank.once(run, "charge", lambda tx: add(tx, str(number)) and None)

        with testing.Cluster() as cluster:
            a, b = (cluster.coordinator(node).election("e", fences=fences) for node in "ab")
            for election in (a, b):
                election.task(every="1h")(charge)
            old = a.wait(1)
            for _ in range(handovers):
                cluster.advance(1)
                (a if a.is_leader else b).resign()
            cluster.advance("1h")
            if handovers:
                with pytest.raises(StaleToken), bank.transaction(old):
                    pass

    for number, handovers in enumerate((0, 0, 3, 1)):
        one_test(number, handovers)
    assert db.notes() == ["0", "1", "2", "3"]
    assert keys == {"coordinator/e/charge/2030-01-01T01:00:00.000Z"}


def test_run_calls_a_task_as_often_as_it_is_asked(db, bank):
    slot = datetime(2031, 5, 6, tzinfo=UTC)
    for note in "ab":

        def task(run, note=note):
            return bank.once(run, "s", lambda tx: add(tx, note) and run.scheduled_at.year)

        assert testing.run(task, fences=[bank], scheduled_at=slot) == 2031
    assert db.notes() == ["a", "b"]


def test_run_undoes_a_task_that_fails_and_raises_its_error(db, bank):
    async def charge(tx):
        await add(tx, "charge")

    async def refund(tx, _):
        await add(tx, "refund")

    async def task(run):
        await bank.once(run, "charge", charge, undo=refund)
        raise KeyError("out of stock")

    with pytest.raises(KeyError, match="out of stock"):
        testing.run(task, fences=[bank])
    assert db.notes() == ["charge", "refund"]


def test_run_says_what_kept_it_from_finishing(tmp_path):
    with pytest.raises(NotLeader, match="timed out"):
        testing.run(lambda run: asyncio.sleep(60), timeout=0.01)
    with pytest.raises(ConfigError, match="time zone"):
        testing.run(print, scheduled_at=datetime(2031, 5, 6))
    with pytest.raises((ConfigError, Unavailable), match="missing"):
        testing.run(lambda run: 1, fences=[SqlFence(f"sqlite:///{tmp_path}/missing/bank.db")])


def test_the_url_fixture_names_a_store_of_its_own(coordinator_url):
    with (
        Coordinator(os.environ["COORDINATOR_URL"]) as co,
        Coordinator(coordinator_url) as same,
        Coordinator("memory://") as other,
    ):
        co.state.put(coordinator_url, 1)
        assert (same.state.get(coordinator_url), other.state.get(coordinator_url)) == (1, None)


def test_a_password_in_the_error_of_an_undo_is_masked(bank):
    def refund(tx, _):
        raise OSError("cannot reach https://shop:hunter2@bank.invalid/")

    def task(run):
        bank.once(run, "charge", lambda tx: None, undo=refund)
        raise KeyError

    with pytest.raises(KeyError) as raised:
        testing.run(task, fences=[bank])
    (problem,) = raised.value.__notes__
    assert "https://shop:***@bank.invalid/" in problem
