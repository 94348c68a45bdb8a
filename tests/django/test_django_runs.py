"""Timeouts, cancels, connections and bad input."""

import threading
from concurrent.futures import Future
from contextlib import nullcontext

import django
import pytest
from django.db import DatabaseError, connection, transaction
from django.test import override_settings

from coordinator import ConfigError, Coordinator, NotLeader, testing
from coordinator.admin import Admin
from coordinator.django import from_settings
from coordinator.fences import DjangoFence
from coordinator.testing import Cluster
from tests.django.project import Entry, add, alias
from tests.support import wait_for
from tests.support.databases import on_servers, only_mysql, only_postgresql, only_sqlite


@pytest.mark.parametrize("way", ["autocommit", "atomic", "block"])
def test_nothing_commits_past_the_timeout(db, shop, way):
    raised = []

    def task(run):
        blocks = {"atomic": transaction.atomic(), "block": shop.transaction(run)}
        try:
            with blocks.get(way, nullcontext()):
                if way != "autocommit":
                    add("late")
                with pytest.raises(NotLeader):
                    run.sleep(7200)
                if way == "autocommit":
                    add("late")
                wait_for(lambda: db.kind != "mysql" or not locked(db))
        except Exception as error:
            raised.append(error)

    with Cluster() as cluster:
        election = cluster.coordinator("a").election("billing", fences=[shop])
        election.task(cron="0 1 * * *", timeout="10m")(task)
        cluster.advance("2h")
    assert db.notes() == []
    assert isinstance(raised[0], DatabaseError if way == "atomic" else NotLeader)


def locked(db):
    """Whether MySQL has yet to end the session, which another thread asks it to."""
    locks = "count(IS_USED_LOCK(CONCAT('coordinator.', id)))"
    return db.sql(f"SELECT {locks} FROM information_schema.processlist")[0][0]


@on_servers
@pytest.mark.parametrize("block", [nullcontext, transaction.atomic])
def test_a_cancel_ends_a_statement_that_hangs(db, shop, namespace, block):
    sleep = "SELECT sleep(600)" if db.kind == "mysql" else "SELECT pg_sleep(600)"
    sessions = {
        "mysql": "SELECT 1 FROM information_schema.processlist WHERE info = :sleep",
        "postgresql": "SELECT 1 FROM pg_stat_activity WHERE query = :sleep",
    }[db.kind]
    outcome, url = Future(), f"memory://{namespace}"

    def task(run):
        try:
            with block():
                connection.cursor().execute(sleep)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_result(error)

    with Coordinator(url, ttl=60) as co, Admin(url) as admin:
        co.election("billing", fences=[shop]).task(every="100ms")(task)
        wait_for(lambda: db.sql(sessions, sleep=sleep))
        admin.pause("billing", "task")
        admin.cancel("billing", "task")
        assert isinstance(outcome.result(60), NotLeader)
        assert "cancelled" in str(outcome.result())
    wait_for(lambda: not db.sql(sessions, sleep=sleep))


@only_postgresql
@pytest.mark.skipif(django.VERSION < (5, 1), reason="Django has had a pool since 5.1")
def test_a_pool_of_four_serves_many_runs_callbacks_and_undos(db, namespace):
    undone, elected = [], threading.Event()

    def sync(run):
        add(run.key)
        shop.once(run, "step", lambda tx: None, undo=lambda tx, _: undone.append("sync"))
        raise ZeroDivisionError

    async def awaiting(run):
        await Entry.objects.acreate(note=run.key)
        undone.append("async")

    pool = {"pool": {"min_size": 4, "max_size": 4, "timeout": 30}}
    with alias(db.url, OPTIONS=pool):
        with Coordinator(f"memory://{namespace}", ttl=60) as co:
            election = co.election("billing", fences=[shop := DjangoFence()])
            election.on_elected(lambda term: (add("elected"), elected.set()))
            election.task(every="50ms")(sync)
            election.task(every="50ms")(awaiting)
            wait_for(lambda: min(map(undone.count, ("sync", "async"))) >= 12, 120)
        assert elected.is_set()
        wait_for(lambda: connection.pool.get_stats()["pool_available"] == 4)


@pytest.mark.parametrize("name", ["replica", None, ["default"]])
def test_an_unknown_alias_is_named(name):
    with pytest.raises(ConfigError, match="no alias") as raised:
        DjangoFence(name)
    assert repr(name) in str(raised.value)


@pytest.mark.parametrize(
    ("url", "extra", "words"),
    [
        ("dummy:///shop", {}, "django.db.backends.dummy, which cannot be fenced"),
        ("sqlite:///:memory:", {}, "in memory"),
        ("sqlite:///shop.db", {"AUTOCOMMIT": False}, "AUTOCOMMIT off"),
    ],
)
def test_an_unsupported_database_is_named(url, extra, words):
    with alias(url, "odd", **extra), pytest.raises(ConfigError, match=f"'odd' .*{words}"):
        DjangoFence("odd")


@only_sqlite
def test_a_fence_follows_its_alias_to_a_test_s_database(db, tmp_path):
    with alias(f"sqlite:///{tmp_path}/real.db"):
        shop = DjangoFence()
    with alias(db.url):
        testing.run(lambda run: add("a"), fences=[shop])
    assert db.notes() == ["a"]
    assert not (tmp_path / "real.db").exists()


def define(co):
    co.election("billing")


def define_nothing(co):
    pass


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (None, "add COORDINATOR"),
        ("shop.tasks.define", "add COORDINATOR"),
        ({"TASKS": "nowhere.define"}, "cannot import .*nowhere"),
        ({"TASKS": "os.sep"}, "takes the coordinator"),
        ({"TASKS": f"{__name__}.define", "url": "memory://"}, "unknown key 'url'"),
        ({"TASKS": f"{__name__}.define"}, "COORDINATOR_URL"),
        ({"TASKS": f"{__name__}.define_nothing", "URL": "memory://"}, "no election"),
    ],
)
def test_a_bad_setting_says_what_to_do(setting, words):
    with override_settings(COORDINATOR=setting), pytest.raises(ConfigError, match=words):
        from_settings()


def test_the_environment_overrides_the_setting(monkeypatch, namespace):
    monkeypatch.setenv("COORDINATOR_URL", url := f"memory://{namespace}")
    monkeypatch.setenv("COORDINATOR_NODE", "drilled")
    monkeypatch.setenv("COORDINATOR_TTL", "45s")
    setting = {"TASKS": f"{__name__}.define", "URL": "memory://real", "NODE": "web", "TTL": 30}
    with override_settings(COORDINATOR=setting), from_settings() as co:
        with Admin(url) as admin:
            co.election("billing").wait(30)
            assert "drilled" in repr(admin.status("billing"))
        assert co._client.ttl == 45


@only_mysql
def test_a_myisam_table_is_named(db, shop):
    db.sql("CREATE TABLE legacy (id int) ENGINE=MyISAM")
    with pytest.raises(ConfigError, match=r"legacy.* is MyISAM"):
        testing.run(lambda run: add("a"), fences=[shop])
