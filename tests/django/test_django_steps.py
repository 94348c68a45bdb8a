"""Blocks, steps, undoing and on_commit hooks."""

import asyncio
import threading
from contextlib import suppress
from functools import partial

import pytest
from asgiref.sync import sync_to_async
from django.db import IntegrityError, connection, transaction

from coordinator import ConfigError, Coordinator, StaleToken, testing
from coordinator.admin import Admin
from coordinator.testing import Cluster
from tests.django.project import Entry, add
from tests.support import wait_for
from tests.support.databases import only_postgresql, only_sqlite, supersede


def test_a_block_commits_whole_or_not_at_all(db, shop):
    def task(run):
        with shop.transaction(run) as tx:
            tx.cursor().execute("INSERT INTO entry (note) VALUES ('a')")
            with suppress(IntegrityError), transaction.atomic():
                add("a")
            add("b")
        with pytest.raises(ZeroDivisionError), shop.transaction(run):
            add("raised")
            raise ZeroDivisionError
        with pytest.raises(ConfigError, match="swallowed"), shop.transaction(run):
            add("swallowed")
            with suppress(IntegrityError):
                add("a")
        for statement in ("COMMIT", "ROLLBACK"):
            with pytest.raises(ConfigError, match="none of it"), shop.transaction(run) as tx:
                add(statement)
                tx.cursor().execute(statement)
                add("after")
        for outer in (transaction.atomic, partial(shop.transaction, run)):
            with pytest.raises(ConfigError, match="already open"), outer():
                shop.once(run, "step", lambda tx: add("nested"))
        add("c")

    testing.run(task, fences=[shop])
    assert db.notes() == ["a", "b", "c"]


def test_a_term_s_block_is_fenced_outside_any_run(db, shop):
    with Cluster() as cluster:
        term = cluster.coordinator("a").election("billing", fences=[shop]).wait()
        with shop.transaction(term):
            add("a")
        supersede(db, term)
        with pytest.raises(StaleToken), shop.transaction(term):
            add("stale")
    assert db.notes() == ["a"]


def test_hooks_are_called_after_the_commit_and_their_writes_are_fenced(db, shop):
    seen = []

    def write(note):
        transaction.on_commit(lambda: transaction.atomic(add)(f"{note} hook"))
        add(note)
        transaction.on_commit(lambda: seen.append(note in db.notes()))

    def task(run):
        shop.once(run, "step", lambda tx: write("step"))
        transaction.atomic(write)("atomic")
        with suppress(ZeroDivisionError), shop.transaction(run):
            write("raised")
            raise ZeroDivisionError
        with pytest.raises(IntegrityError), shop.transaction(run):
            write("block")
            transaction.on_commit(lambda: add("block"))
        with pytest.raises(StaleToken), transaction.atomic():
            add("last")
            transaction.on_commit(lambda: supersede(db, run.term))
            transaction.on_commit(lambda: add("stale"))
        seen.append("returned")

    with Cluster() as cluster:
        election = cluster.coordinator("a").election("billing", fences=[shop])
        election.task(every="1h", attempts=1)(task)
        cluster.advance("61m")
    assert seen == [True, True, True, "returned"]
    assert db.notes() == [
        *("step", "step hook", "atomic", "atomic hook", "block", "block hook", "last")
    ]


@only_sqlite
def test_a_successor_skips_the_steps_that_have_committed(db, shop):
    values = []

    def task(run):
        values.append(shop.once(run, "debit", lambda tx: (add("debit"), run.attempt)))
        run.sleep(30)
        shop.once(run, "credit", lambda tx: add("credit"))

    with Cluster() as cluster:
        nodes = [cluster.coordinator(name) for name in "ab"]
        for node in nodes:
            node.election("billing", fences=[shop]).task(cron="0 1 * * *")(task)
        cluster.advance("1h10s")
        cluster.crash(nodes[0])
        cluster.advance("2m")
    assert values == [["debit", 1], ["debit", 1]]
    assert db.notes() == ["debit", "credit"]


def test_an_undo_replay_writes_nothing_and_calls_no_hook(db, shop):
    hooks, passes = [], []

    def write(note):
        add(note)
        transaction.on_commit(partial(hooks.append, note))

    def task(run):
        passes.append(run.replaying)
        write(f"autocommit {run.replaying}")
        shop.once(run, "first", lambda tx: add("first"), undo=lambda tx, v: write(f"undo {v}"))
        transaction.atomic(write)(f"atomic {run.replaying}")
        with suppress(IntegrityError):  # In a replay, on the row of the first pass.
            add("caught")
        Entry.objects.count()
        with shop.transaction(run):
            write(f"block {run.replaying}")
            add("uncaught")
        shop.once_for(f"key {run.replaying}", lambda tx: write(f"key {run.replaying}"))
        shop.once(run, "second", lambda tx: add("second"), undo=lambda tx, v: write(f"undo {v}"))
        run.sleep(30)

    with Cluster() as cluster:
        nodes = [cluster.coordinator(name) for name in "ab"]
        for node in nodes:
            node.election("billing", fences=[shop]).task(cron="0 1 * * *", attempts=1)(task)
        cluster.advance("1h10s")
        written, called = db.notes(), list(hooks)
        cluster.crash(nodes[0])
        cluster.advance("2m")
    assert passes == [False, True]
    assert len(written) == 8
    assert db.notes() == [*written, "undo second", "undo first"]
    assert hooks == [*called, "undo second", "undo first"]


def test_an_async_task_takes_steps_of_either_kind_and_undoes_them(db, shop):
    async def create(tx, note="async"):
        return (await Entry.objects.acreate(note=note)).note

    async def fail(tx):
        await create(tx, "failed")
        raise ZeroDivisionError

    async def task(run):
        assert await shop.once(run, "a", create, undo=lambda tx, v: create(tx, f"un{v}")) == "async"
        await shop.once(run, "b", lambda tx: add("sync"), undo=lambda tx, v: add(f"un{v}"))
        await shop.once_for("key", lambda tx: create(tx, "key"))
        async with shop.transaction(run) as tx:
            await create(tx, "block")
        with suppress(ZeroDivisionError):
            async with shop.transaction(run) as tx:
                await fail(tx)
        await shop.once(run, "c", fail)

    with pytest.raises(ZeroDivisionError):
        testing.run(task, fences=[shop])
    assert db.notes() == ["async", "sync", "key", "block", "unsync", "unasync"]


@only_sqlite
def test_another_asyncio_task_does_not_slip_into_an_open_block(db, shop):
    async def task(run):
        opened = asyncio.Event()

        async def other():
            await opened.wait()
            await sync_to_async(lambda: connection.cursor().execute("DELETE FROM entry"))()

        beside = asyncio.create_task(other())
        async with shop.transaction(run):
            await Entry.objects.acreate(note="a")
            opened.set()
            with pytest.raises(ConfigError, match="another asyncio task"):
                await beside

    testing.run(task, fences=[shop])
    assert db.notes() == ["a"]


@only_sqlite
def test_an_async_task_runs_in_a_cluster(db, shop):
    async def task(run):
        await Entry.objects.acreate(note="a")
        await shop.once(run, "step", lambda tx: add("b"))
        with pytest.raises(ConfigError, match="new thread"):
            async with shop.transaction(run):
                pass
        await Entry.objects.acreate(note="c")

    with Cluster() as cluster:
        cluster.coordinator("a").election("billing", fences=[shop]).task(cron="0 1 * * *")(task)
        cluster.advance("2h")
    assert db.notes() == ["a", "b", "c"]


def test_a_key_s_effect_commits_once_outside_any_run(db, shop):
    assert [shop.once_for("key", lambda tx: add("a")) for _ in range(2)] == ["a", "a"]
    with pytest.raises(IntegrityError):
        shop.once_for("other", lambda tx: add("a"))
    add("in autocommit again")
    assert db.notes() == ["a", "in autocommit again"]


@only_postgresql
def test_an_async_replay_writes_nothing(db, shop, namespace):
    hooks, passes, waiting = [], [], threading.Event()

    @transaction.atomic
    def write(note):
        add(note)
        transaction.on_commit(partial(hooks.append, note))

    async def task(run):
        passes.append(run.replaying)
        await sync_to_async(write)(f"atomic {run.replaying}")
        await asyncio.to_thread(lambda: (add(f"thread {run.replaying}"), connection.close()))
        await shop.once(run, "step", lambda tx: add("step"), undo=lambda tx, _: add("undone"))
        waiting.set()
        await run.sleep(600)

    url = f"memory://{namespace}"
    with Coordinator(url, ttl=60, drain=0) as co, Admin(url) as admin:
        election = co.election("billing", fences=[shop])
        election.task(manual=True, attempts=1)(task)
        election.wait(60)
        wait_for(lambda: "'task'" in repr(admin.status("billing")))
        admin.trigger("billing", "task")
        assert waiting.wait(60)
        election.resign()
        wait_for(lambda: "undone" in db.notes(), 60)
    assert passes == [False, True]
    assert db.notes() == ["atomic False", "thread False", "step", "undone"]
    assert hooks == ["atomic False"]
