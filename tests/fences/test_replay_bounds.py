"""What belongs to an undo replay or to an ended attempt, and what does not."""

import contextvars
from contextlib import suppress

import pytest

from coordinator import CoordinatorError, NotLeader
from coordinator.fences import SqlFence
from coordinator.queue import SqlQueue
from tests.fences.test_replays import Card, Declined, crash_once, expire, noting, once_of, pay
from tests.support.databases import add, only_sqlite


@only_sqlite
def test_a_step_after_its_term_has_ended_raises_not_leader(db, cluster):
    fence, seen, co = SqlFence(db.url), [], cluster.coordinator("a", drain=0)

    @co.election("e", fences=[fence]).task(every=1000)
    def task(run):
        with suppress(NotLeader):
            run.sleep(500)
        try:
            fence.once(run, "late", noting("late"))
        except CoordinatorError as error:
            seen.append(error)

    cluster.advance(1001)
    co.stop()
    cluster.advance(1)
    assert [isinstance(error, NotLeader) for error in seen] == [True] and db.notes() == []


@only_sqlite
@pytest.mark.parametrize("fails", [False, True])
def test_work_that_outlives_its_run_takes_steps_unless_the_run_failed(db, cluster, fails):
    fence, runs = SqlFence(db.url), []

    @cluster.coordinator("a").election("e", fences=[fence]).task(every=1000)
    def task(run):
        runs.append(run)
        assert not fails

    cluster.advance(1001)
    with suppress(CoordinatorError):
        fence.once(runs[0], "late", noting("late"))
    assert db.notes() == ([] if fails else ["late"])


@only_sqlite
def test_a_worker_that_a_replay_started_writes_once_the_replay_is_over(db, cluster):
    fence, workers = SqlFence(db.url), []

    def body(run):
        workers.append((contextvars.copy_context(), run))  # As `asyncio.create_task` does.
        fence.once(run, "charge", noting("charge"), undo=noting("refund"))

    def write(holder, note):
        with fence.transaction(holder) as tx:
            add(tx, note)

    election = crash_once(cluster, [fence], body, attempts=1)
    context, replay = workers[-1]
    context.run(write, election.term, "by the term")
    context.run(write, replay, "by the replay")
    assert db.notes() == ["charge", "refund", "by the term"]


@only_sqlite
def test_a_worker_that_a_handlers_replay_started_handles_later_messages(db):
    queue, contexts = SqlQueue(db.url, "jobs", attempts=1), []

    def handler(message):
        contexts.append(contextvars.copy_context())
        message.once("a", noting("a"), undo=lambda tx, _: add(tx, f"undo {message.replaying}"))
        raise SystemExit

    def later(message):
        with message.transaction() as tx:
            add(tx, "later")

    queue.send(1)
    with pytest.raises(SystemExit):
        queue.handle(handler)
    expire(db)
    queue.handle(handler)
    queue.send(2)
    contexts[-1].run(queue.handle, later)
    assert db.notes() == ["a", "undo False", "later"]


@only_sqlite
def test_an_undo_is_not_told_that_it_is_replaying(db, cluster):
    fence = SqlFence(db.url)

    def body(run):
        fence.once(run, "a", noting("a"), undo=lambda tx, _: add(tx, f"undo {run.replaying}"))

    crash_once(cluster, [fence], body, attempts=1)
    assert db.notes() == ["a", "undo False"]


@only_sqlite
def test_a_replay_takes_no_message_from_a_queue(db, cluster):
    fence, queue = SqlFence(db.url), SqlQueue(db.url, "jobs", attempts=1)

    def body(run):
        queue.handle(lambda message: None)
        fence.once(run, "send", lambda tx: queue.send(1, tx=tx) and None, undo=noting("undo"))

    crash_once(cluster, [fence], body, attempts=1)
    expire(db)
    assert db.notes() == ["undo"] and queue.dead_letters() == []
    assert queue.receive().attempt == 1


@only_sqlite
def test_a_handler_that_raises_keeps_the_delay_that_it_asked_for(db):
    queue, asked = SqlQueue(db.url, "jobs"), []

    def handler(message):
        try:
            message.once("card", Card())
        except Declined:
            message.once("warn", noting("warn"))
            message.extend(3600)
            asked.extend(db.sql("SELECT visible_at FROM coordinator_message"))
            raise

    queue.send(1)
    queue.handle(handler)
    assert db.sql("SELECT visible_at FROM coordinator_message") == asked


@only_sqlite
def test_an_outage_in_a_rerun_does_not_use_up_a_recorded_failure(db, cluster, tmp_path):
    fence, card, file = SqlFence(db.url), Card(), tmp_path / "bank.db"

    def body(run):
        def patiently(*args, **options):
            if run.attempt > 1:
                fence.close()
                whole = file.read_bytes()
                file.write_text("no longer a database" * 100)
                with pytest.raises(CoordinatorError):
                    fence.once(run, *args, **options)
                fence.close()
                file.write_bytes(whole)
            fence.once(run, *args, **options)

        pay(patiently, once_of(fence, run), card)
        passes.append(run.attempt)

    passes = []
    crash_once(cluster, [fence], body)
    assert (db.notes(), passes) == (["wallet"], [1, 2])
    assert "Declined" in db.sql("SELECT error FROM coordinator_step_failure")[0][0]


@only_sqlite
def test_a_large_error_comes_back_with_its_small_attributes(db, cluster):
    fence = SqlFence(db.url)

    def card(tx):
        error = Declined(code=51)
        error.page, error.rows = "<html>" * 9000, list(range(9000))
        raise error

    def body(run):
        pay(once_of(fence, run), once_of(fence, run), card)

    crash_once(cluster, [fence], body, attempts=1)
    assert db.notes() == ["wallet", "refund wallet"]
