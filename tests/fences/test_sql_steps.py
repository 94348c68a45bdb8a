"""Steps happen once, and a run that fails for good has them undone."""

import asyncio
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from coordinator import ConfigError, CoordinatorError, NotLeader, Run, StaleToken, Unavailable, aio
from coordinator._steps.driver import Driver
from coordinator._steps.passes import Steps
from coordinator._tasks.run_state import RunState
from coordinator.fences import SqlFence
from tests.support import wait_for
from tests.support.databases import (
    ASYNC_DRIVERS,
    Db,
    add,
    disposing,
    on_servers,
    only_sqlite,
    supersede,
)

NOW = datetime.now(UTC)
DAY = 86_400_000


def new_pass(term, key="run", at=NOW, task="transfer", steps=None):
    """One pass through a task, as the scheduler would start it."""
    state = RunState(term._term, task, key, at, 1, steps or Steps(None))
    return Run(term._client, state)


def step(fence, run, name, value=None, undo=None):
    def do(tx):
        add(tx, name)
        return value

    return fence.once(run, name, do, undo=undo or (lambda tx, value: add(tx, f"undo {name}")))


def give_up(term, fences, task, run=None, key="run", at=NOW):
    """Unwind a run: the failed pass if one is given, and otherwise as after a crash."""

    async def replay(steps):
        await asyncio.to_thread(task, new_pass(term, key, at, steps=steps))

    state = (run or new_pass(term, key, at))._run
    driver = Driver(lambda: [each._step_store(state) for each in fences], asyncio.to_thread, replay)
    return asyncio.run(driver.undo(state.steps))


def test_a_step_commits_once_and_its_value_is_read_back_from_json(db, lead):
    fence, _, term = lead(db.url)
    for _ in range(2):
        run = new_pass(term)
        assert step(fence, run, "it's a step", {1: (2, "\0é\ud800")}) == {"1": [2, "\0é\ud800"]}
        assert step(fence, run, "nothing") is None
    assert db.notes() == ["it's a step", "nothing"]
    assert fence.once(new_pass(term, "next run"), "nothing", lambda tx: 0) == 0
    supersede(db, term)
    with pytest.raises(StaleToken):
        step(fence, new_pass(term), "nothing")


def test_bad_steps_commit_nothing(db, lead):
    fence, _, term = lead(db.url)
    run = new_pass(term)

    async def coroutine(tx):
        await add(tx, "never")

    step(fence, run, "first")
    for name, fn, words in [
        ("first", lambda tx: add(tx, "a"), "used twice"),
        ("a", lambda tx: add(tx, "a"), "not JSON"),
        ("a", lambda tx: add(tx, "a") and float("nan"), "not JSON"),
        ("a", lambda tx: add(tx, "a") and "x" * 300_000, "too large"),
        ("a", lambda tx: add(tx, "a") and tx.commit(), "commit"),
        ("a", lambda tx: add(tx, "a") and step(fence, run, "inner"), "already open"),
        ("a", lambda tx: coroutine(tx), "awaitable"),
        ("a", "called already", "uncalled"),
        ("", lambda tx: 1, "bad step name"),
        ("a\0", lambda tx: 1, "bad step name"),
    ]:
        with pytest.raises(ConfigError, match=words):
            fence.once(run, name, fn)
    with pytest.raises(ConfigError, match="takes a task's run"):
        step(fence, term, "a")
    assert db.sql("SELECT step FROM coordinator_step") == [("first",)]
    step(fence, run, "a")
    assert db.notes() == ["first", "a"]


@on_servers
@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_two_passes_that_race_take_a_step_once(db, lead, level):
    with disposing(create_engine(db.by(), isolation_level=level)) as engine:
        fence, _, term = lead(engine)
        values = []
        rival = threading.Thread(target=lambda: values.append(step(fence, new_pass(term), "a", 2)))

        def slow(tx):
            rival.start()
            wait_for(db.waiting)
            return 1

        values.append(fence.once(new_pass(term), "a", slow))
        rival.join()
    assert (values, db.notes()) == ([1, 1], [])


def test_undoing_goes_in_reverse_and_survives_a_crash(db, lead):
    fence, _, term = lead(db.url)
    crashes = [Unavailable("the process dies here")]

    def undo_b(tx, value):
        add(tx, f"undo {value}")
        if crashes:
            raise crashes.pop()

    def task(run):
        step(fence, run, "a")
        fence.once(run, "has no undo", lambda tx: 1)
        step(fence, run, "b", "b's value", undo_b)
        step(fence, run, "c")
        step(fence, run, "fails", object())

    run = new_pass(term)
    with pytest.raises(ConfigError):
        task(run)
    with pytest.raises(Unavailable):
        give_up(term, [fence], pytest.fail, run)
    assert give_up(term, [fence], task) == give_up(term, [fence], pytest.fail) == []
    assert db.notes() == ["a", "b", "c", "undo c", "undo b's value", "undo a"]
    for name in ("a", "new"):
        with pytest.raises(CoordinatorError, match="failed for good"):
            step(fence, new_pass(term), name)


def test_a_failed_undo_is_recorded_and_earlier_steps_are_still_undone(db, lead):
    fence, _, term = lead(db.url)
    run = new_pass(term)
    step(fence, run, "debit")
    step(fence, run, "credit", undo=lambda tx, value: add(tx, "half") and 1 / 0)
    step(fence, run, "fee")
    [problem] = give_up(term, [fence], pytest.fail, run)
    assert "'credit'" in problem and "ZeroDivisionError" in problem
    assert db.notes() == ["debit", "credit", "fee", "undo fee", "undo debit"]
    recorded = db.sql("SELECT step FROM coordinator_step WHERE problem IS NOT NULL ORDER BY turn")
    assert recorded == [("credit",)]


@only_sqlite
def test_a_replay_stops_short_of_the_code_that_ended_the_run(db, lead):
    fence, _, term = lead(db.url)
    reached = []

    def task(run):
        with suppress(CoordinatorError):
            step(fence, run, "debit")
            reached.append("what hangs, or kills the process")
        fence.once(run, "has no undo", lambda tx: 1)
        reached.append("the same, after a swallowed error")

    task(new_pass(term))
    reached.clear()
    assert give_up(term, [fence], task) == []
    assert (db.notes(), reached) == (["debit", "undo debit"], [])


@only_sqlite
def test_a_step_that_the_replay_misses_is_reported_unless_an_outage_hid_it(db, lead, monkeypatch):
    fence, _, term = lead(db.url)
    run = new_pass(term)
    step(fence, run, "a")
    step(fence, run, "b")

    def during_an_outage(run):
        with monkeypatch.context() as patch:
            patch.setattr("coordinator._sql.transaction._begin", unavailable)
            step(fence, run, "a")

    def unavailable(*_):
        raise Unavailable("for a moment")

    with pytest.raises(Unavailable):
        give_up(term, [fence], during_an_outage)
    problems = give_up(term, [fence], lambda run: [step(fence, run, name) for name in "ax"])
    assert "'b' was not undone: the code no longer reaches it" in problems[0]
    assert db.notes() == ["a", "b", "undo a"]


@only_sqlite
def test_steps_in_two_databases_are_undone_in_one_order(db, namespace, tmp_path):
    from coordinator import Coordinator

    fences, undone = [SqlFence(db.url), SqlFence(Db(f"sqlite:///{tmp_path}/b.db").url)], []

    def task(run):
        for n in range(4):
            step(fences[n % 2], run, str(n), n, lambda tx, value: undone.append(value))

    with Coordinator(f"memory://{namespace}", ttl=60) as co:
        term = co.election("billing", fences=fences).wait(30)
        task(new_pass(term))
        assert give_up(term, fences, task) == []
    assert undone == [3, 2, 1, 0]


def test_old_records_are_pruned_and_their_runs_refused(db, lead):
    fence, _, term = lead(db.url)
    old = NOW - timedelta(days=40)
    runs = {"old": old, "stuck": old, "old but busy": old, "from a wrong clock": NOW}
    for key, at in runs.items():
        fence.once(new_pass(term, key, at), "a", lambda tx: 1, undo=lambda tx, value: 1 / 0)
    assert give_up(term, [fence], lambda run: None, key="stuck", at=old)
    db.sql(
        f"UPDATE coordinator_run SET touched_at = touched_at - {31 * DAY} WHERE run NOT LIKE '%y'"
    )
    fence._next_prune.clear()
    step(fence, new_pass(term, "of a slower task", old, task="monthly"), "b")

    kept = {run for (run,) in db.sql("SELECT run FROM coordinator_step")}
    assert kept == {"stuck", "old but busy", "from a wrong clock", "of a slower task"}
    with pytest.raises(CoordinatorError, match="older than the step records"):
        step(fence, new_pass(term, "old", old), "a")
    assert "by hand" in give_up(term, [fence], pytest.fail, key="old", at=old)[0]
    assert step(fence, new_pass(term, "old but busy", old), "a") == 1
    assert db.notes() == ["b"]


@only_sqlite
def test_failed_runs_that_took_no_step_are_pruned_too(db, lead):
    fence, _, term = lead(db.url)
    give_up(term, [fence], pytest.fail, key="old", at=NOW - timedelta(days=40))
    db.sql(f"UPDATE coordinator_run SET touched_at = touched_at - {31 * DAY}")
    fence._next_prune.clear()
    give_up(term, [fence], pytest.fail, key="new")
    assert db.sql("SELECT run FROM coordinator_run") == [("new",)]


def test_a_scheduled_run_is_retried_and_then_undone(db, lead):
    fence, election, _ = lead(db.url)
    keys, attempts = [], []

    @election.task(every="100ms", attempts=2, retry_on=KeyError)
    def transfer(run):
        keys.append(run.key)
        if run.key == keys[0]:
            attempts.append(run.attempt)
            step(fence, run, "debit")
            step(fence, run, "credit")
            raise KeyError

    wait_for(lambda: len(db.notes()) == 4)
    assert (db.notes(), attempts) == (["debit", "credit", "undo credit", "undo debit"], [1, 2])


def test_a_run_past_its_timeout_writes_no_more_and_is_undone(db, lead):
    fence, _, term = lead(db.url)
    run = new_pass(term)
    step(fence, run, "debit")

    def overrun(tx):
        add(tx, "late")
        run._run.deadline = 0

    with pytest.raises(NotLeader, match="timeout"):
        fence.once(run, "credit", overrun)
    assert give_up(term, [fence], pytest.fail, run) == []
    assert db.notes() == ["debit", "undo debit"]


@only_sqlite
def test_a_run_frozen_past_its_timeout_and_its_term_hears_of_the_successor(db, lead):
    fence, _, term = lead(db.url)
    run = new_pass(term)
    run._run.deadline = 0
    term._term.ended = "lease lapsed"
    with pytest.raises(NotLeader) as raised:
        step(fence, run, "late")
    assert not isinstance(raised.value, StaleToken)
    supersede(db, term)
    with pytest.raises(StaleToken):
        step(fence, run, "stale")
    assert db.notes() == []


@pytest.mark.parametrize("source", ["url", "engine"])
def test_async_steps_and_their_undoing(db, namespace, source):
    async def main():
        engine = create_async_engine(db.by(ASYNC_DRIVERS[db.kind]))
        fence, keys, values = SqlFence(engine if source == "engine" else db.url), [], []

        async def write(tx, note="debit"):
            await add(tx, note)
            return note

        async def undo(tx, value):
            await add(tx, f"undo {value}")

        async with aio.Coordinator(f"memory://{namespace}", ttl=60) as co:

            @co.election("billing", fences=[fence]).task(every="100ms", retry_on=KeyError)
            async def transfer(run):
                keys.append(run.key)
                if run.key == keys[0]:
                    values.append(await fence.once(run, "debit", write, undo=undo))
                    await fence.once(
                        run, "credit", lambda tx: write(tx, "credit"), undo=lambda *a: undo(*a)
                    )
                    with pytest.raises(ConfigError, match="async def"):
                        await fence.once(run, "forgot to await", lambda tx: None)
                    raise KeyError

            await asyncio.to_thread(wait_for, lambda: len(db.notes()) == 4)
        await engine.dispose()
        return values

    assert asyncio.run(main()) == ["debit"] * 3
    assert db.notes() == ["debit", "credit", "undo credit", "undo debit"]
