"""A rerun takes the path of the pass before it, and an undo replay commits nothing but undos."""

import asyncio
import threading
from contextlib import suppress
from decimal import Decimal

import pytest
from sqlalchemy import exc

from coordinator import ConfigError, Coordinator, aio
from coordinator._admin import reports
from coordinator.fences import FileFence, RedisFence, SqlFence
from coordinator.queue import AsyncSqlQueue, SqlQueue
from tests.support import wait_for
from tests.support.databases import Db, add, only_sqlite


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__(f"declined: {code}", Decimal(5))
        self.code = code


class Card:
    """Declines its first charges, and then works."""

    def __init__(self, declines=1):
        self.declines, self.calls = declines, 0

    def __call__(self, tx):
        self.calls += 1
        if self.calls <= self.declines:
            raise Declined(code=51)
        add(tx, "card")


def noting(note):
    return lambda tx, *_: add(tx, note) and None


def pay(card_once, wallet_once, card):
    try:
        card_once("card", card, undo=noting("refund card"))
    except Declined as error:
        assert (error.code, error.args[0]) == (51, "declined: 51")
        wallet_once("wallet", noting("wallet"), undo=noting("refund wallet"))


def once_of(fence, run):
    return lambda *args, **options: fence.once(run, *args, **options)


def crash_once(cluster, fences, body, election="e", **options):
    """The first leader dies after one pass through `body`. Returns the successor's election."""
    nodes = [cluster.coordinator(name) for name in "ab"]
    for co in nodes:

        @co.election(election, fences=fences).task(every=1000, **options)
        def task(run, first=co is nodes[0]):
            body(run)
            run.sleep(500 * first)

        cluster.advance()
    cluster.advance(1001)
    cluster.crash(nodes[0])
    cluster.advance(30)
    return nodes[1].election(election, fences=fences)


@pytest.mark.parametrize("databases", [1, 2])
@pytest.mark.parametrize(("attempts", "notes"), [(3, ["wallet"]), (1, ["wallet", "refund wallet"])])
def test_a_fallback_stays_the_path_after_a_crash(db, cluster, tmp_path, databases, attempts, notes):
    urls = [f"sqlite:///{tmp_path}/cards.db", db.url][-databases:]
    cards = Db(urls[0]) if databases == 2 else db
    fences, card, passes = [SqlFence(url) for url in urls], Card(), []

    def body(run):
        passes.append(run.replaying)
        pay(once_of(fences[0], run), once_of(fences[-1], run), card)

    crash_once(cluster, fences, body, attempts=attempts)
    assert (db.notes(), card.calls, passes) == (notes, 1, [False, attempts == 1])
    assert "card" not in cards.notes()
    assert db.sql("SELECT step FROM coordinator_step") == [("wallet",)]


@only_sqlite
def test_a_failure_that_no_commit_followed_is_tried_again(db, cluster):
    fence, card = SqlFence(db.url), Card()

    def body(run):
        fence.once(run, "before", noting("before"))
        with suppress(Declined):
            fence.once(run, "card", card)

    crash_once(cluster, [fence], body)
    assert db.notes() == ["before", "card"]


@only_sqlite
def test_a_step_that_is_retried_by_name_runs_again_and_replays_as_it_went(db, cluster):
    fence, card, paths = SqlFence(db.url), Card(declines=2), []

    def body(run):
        for tries in range(1, 5):
            with suppress(Declined):
                fence.once(run, "card", card)
                break
            fence.once(run, f"warn-{tries}", noting(f"warn {tries}"))
        paths.append(tries)

    crash_once(cluster, [fence], body)
    assert (db.notes(), paths, card.calls) == (["warn 1", "warn 2", "card"], [3, 3], 3)


def test_a_database_error_comes_back_with_its_class_and_its_cause(db, cluster):
    fence, seen = SqlFence(db.url), []
    db.sql("INSERT INTO entry (note) VALUES ('taken')")

    def body(run):
        try:
            fence.once(run, "insert", noting("taken"))
        except exc.IntegrityError as error:
            seen.append((type(error.orig), str(error.orig), "INSERT" in str(error)))
            fence.once(run, "fallback", noting("fallback"))
        db.sql("DELETE FROM entry WHERE note = 'taken'")

    crash_once(cluster, [fence], body)
    assert db.notes() == ["fallback"] and len(seen) == 2 and seen[0] == seen[1]


@only_sqlite
def test_retry_on_runs_a_failed_step_again_and_both_paths_are_undone(db, cluster):
    fence, card = SqlFence(db.url), Card()

    @(
        cluster.coordinator("a")
        .election("e", fences=[fence])
        .task(every=1000, attempts=2, retry_on=KeyError)
    )
    def task(run):
        pay(once_of(fence, run), once_of(fence, run), card)
        raise KeyError

    cluster.advance(1030)
    assert db.notes() == ["wallet", "card", "refund card", "refund wallet"]


@only_sqlite
def test_an_async_step_that_timed_out_times_out_again(db, namespace):
    fence, passes, calls = SqlFence(db.url), [], []

    async def card(tx):
        calls.append(1)
        timeouts[-1].reschedule(0)
        await asyncio.sleep(60)

    async def wallet(tx):
        await add(tx, "wallet")

    async def task(run):
        try:
            async with asyncio.timeout(None) as timeout:
                timeouts.append(timeout)
                await fence.once(run, f"card {run.key}", card)
        except TimeoutError:
            await fence.once(run, "wallet", wallet)
        passes.append(run.attempt)
        await run.sleep(1000)

    async def main():
        for count in (1, 2):
            async with aio.Coordinator(f"memory://{namespace}", drain=0) as co:
                co.election("e", fences=[fence]).task(every="100ms")(task)
                await asyncio.to_thread(wait_for, lambda count=count: len(passes) == count)

    timeouts = []
    asyncio.run(main())
    assert (passes, calls, db.notes()) == ([1, 2], [1], ["wallet"])


def test_an_undo_replay_drops_every_other_fenced_write(db, cluster, tmp_path, redis, namespace):
    (folder := tmp_path / "files").mkdir()
    db.sql("CREATE TABLE account (name varchar(50) PRIMARY KEY, fees int, version int)")
    fence, files = SqlFence(db.url), FileFence(folder)
    cache = RedisFence(f"redis://{redis.hosts()}/0")
    seen = []

    def refund(run):
        def undo(tx, value):
            add(tx, "refund")
            run.term.state.put("refunded", True)

        return undo

    def body(run):
        with fence.transaction(run) as tx:
            add(tx, f"fee {len(seen)}")
        with fence.transaction(run.term) as tx:
            add(tx, "unique, so that a second try fails")
        row = fence.update(run, "account", {"name": "a"}, lambda r: {"fees": 2 if r else 1})
        count = run.term.state.update("count", lambda n: (n or 0) + 1)
        worker = threading.Thread(target=publish, args=[run])
        worker.start()
        worker.join()
        with cache.transaction(run) as batch:
            batch.incr(f"{tmp_path}")
        run.term.state.put("pass", len(seen))
        seen.append((row["fees"], count, batch.replies))
        fence.once(run, "charge", noting("charge"), undo=refund(run))

    def publish(run):
        with files.publish(run, "pass") as path:
            path.write_text(str(len(seen)))

    state = crash_once(cluster, [fence, files, cache], body, attempts=1, election=namespace).state
    assert db.notes() == ["fee 0", "unique, so that a second try fails", "charge", "refund"]
    assert seen == [(1, 1, [1]), (1, 1, [None])]
    assert db.sql("SELECT fees, version FROM account") == [(1, 1)]
    assert [state.get(key) for key in ("count", "pass", "refunded")] == [1, 0, True]
    assert (folder / "pass").read_text() == "0"


@only_sqlite
def test_an_undo_replay_drops_a_write_through_the_elections_own_term(db, namespace):
    fence, passes = SqlFence(db.url), []

    def task(run):
        passes.append(run.key)
        if run.key == passes[0]:
            with fence.transaction(election.term) as tx:
                add(tx, f"fee {len(passes)}")
            fence.once(run, "charge", noting("charge"), undo=noting("refund"))
            run.sleep(1000)

    for last in ("charge", "refund"):
        with Coordinator(f"memory://{namespace}", drain=0) as co:
            election = co.election("e", fences=[fence])
            election.task(every="100ms", attempts=1)(task)
            wait_for(lambda last=last: last in db.notes())
    assert db.notes() == ["fee 1", "charge", "refund"]


@only_sqlite
@pytest.mark.parametrize("retry_on", [(), KeyError])
def test_a_run_that_took_no_step_fails_without_the_database(db, cluster, tmp_path, retry_on):
    fence, slots, co = SqlFence(db.url), set(), cluster.coordinator("a")

    @co.election("e", fences=[fence]).task(every=10, retry_on=retry_on)
    def task(run):
        slots.add(run.scheduled_at)
        raise KeyError

    cluster.advance(1)
    fence.close()
    (tmp_path / "bank.db").write_text("no longer a database" * 100)
    cluster.advance(35)
    assert len(slots) == 3
    runs = co._runtime.run(reports.runs(co._client, "e"))  # An `Admin` cannot reach a cluster.
    assert [run.get("outcome") for run in runs] == ["failed"] * (9 if retry_on else 3)


def test_a_fence_of_the_users_own_keeps_no_steps_whatever_its_attributes(cluster):
    class Own:
        _ledger = _records = ()

        def raise_to(self, stamp, timeout):
            return stamp

        adopt = raise_to

    slots = []

    def body(run):
        slots.append(run.scheduled_at)

    crash_once(cluster, [Own()], body, attempts=1)
    cluster.advance(1000)
    assert len(slots) == 2


@only_sqlite
def test_a_leader_without_the_fence_leaves_the_undoing_to_one_that_has_it(db, cluster, caplog):
    fence, later = SqlFence(db.url), []

    def task(run):
        fence.once(run, "charge", noting("charge"), undo=noting("refund"))
        run.sleep(500)

    def stand(name, fences, function):
        co = cluster.coordinator(name)
        co.election("e", fences=fences).task(every=1000, name="t", attempts=1)(function)
        return co

    a = stand("a", [fence], task)
    cluster.advance(1001)
    cluster.crash(a)
    b = stand("b", [], later.append)
    cluster.advance(1030)
    assert (db.notes(), len(later)) == (["charge"], 1)
    assert caplog.text.count("a fence that this node lacks") == 1
    b.stop()
    stand("c", [fence], task)
    cluster.advance(1)
    assert db.notes() == ["charge", "refund"]


def expire(db):
    db.sql("UPDATE coordinator_message SET visible_at = 0 WHERE visible_at IS NOT NULL")


@pytest.mark.parametrize("attempts", [2, 1])
def test_a_handler_keeps_its_path_and_its_replay_commits_only_undos(db, lead, attempts):
    queue, card, passes = SqlQueue(db.url, "jobs", attempts=attempts), Card(), []
    fence, _, term = lead(db.url)

    def handler(message):
        passes.append(message.attempt)
        with fence.transaction(term) as tx:
            add(tx, f"fee {len(passes)}")
        if message.replaying:
            message.extend(0)
            message.delete()
            with message.transaction() as tx:
                add(tx, "finished by a replay")
        pay(message.once, message.once, card)
        if len(passes) == 1:
            raise SystemExit

    queue.send(1)
    with pytest.raises(SystemExit):
        queue.handle(handler)
    expire(db)
    assert queue.handle(handler) and card.calls == 1
    assert db.notes() == ["fee 1", "wallet", "fee 2" if attempts == 2 else "refund wallet"]
    for letter in queue.dead_letters():
        assert queue.resend(letter) and queue.handle(handler)
        assert db.notes()[-1] == "card"
    assert db.sql("SELECT * FROM coordinator_step_failure") == []


@only_sqlite
@pytest.mark.parametrize("by", ["raising", "extend", "receive"])
def test_a_message_that_asks_to_come_back_runs_its_failed_step_again(db, by):
    queue, card = SqlQueue(db.url, "jobs"), Card()

    def handler(message):
        try:
            message.once("card", card)
        except Declined:
            message.once("warn", noting("warn"))
            if by == "raising":
                raise
            message.extend(0)

    queue.send(1)
    for _ in range(2):
        assert handler(queue.receive()) is None if by == "receive" else queue.handle(handler)
        if by == "raising":
            expire(db)
    assert db.notes() == ["warn", "card"]


@only_sqlite
def test_an_asyncio_handler_can_ask_for_its_message_to_come_back(db):
    queue = AsyncSqlQueue(db.url, "jobs")

    async def main():
        await queue.send(1)
        assert await queue.handle(lambda message: message.extend(0))
        return await queue.receive()

    assert asyncio.run(main()).attempt == 2


def test_a_handler_that_cannot_have_done_its_work_leaves_the_message(db):
    def generator(message):
        yield

    async def agenerator(message):
        yield

    async def work(message):
        pass

    async def forgets_to_await(message):
        return work(message)

    async def main():
        for handler in (agenerator, lambda message: agenerator(message), forgets_to_await):
            with pytest.raises(ConfigError, match=r"yields|await it"):
                await AsyncSqlQueue(db.url, "jobs", attempts=1).handle(handler)

    queue = SqlQueue(db.url, "jobs", attempts=1)
    queue.send(1)
    for handler in (generator, lambda message: generator(message), lambda message: work(message)):
        with pytest.raises(ConfigError, match=r"yields|awaitable"):
            queue.handle(handler)
    asyncio.run(main())
    assert queue.receive().attempt == 1


@only_sqlite
def test_a_handler_may_raise_anything(db):
    class Odd(Exception):
        def __len__(self):
            return 0

        def __str__(self):
            raise ValueError

    def handler(message):
        message.once("a", noting("a"), undo=noting("undo a"))
        message.once("b", noting("b"), undo=fail)
        message.once("c", fail)

    def fail(*_):
        raise Odd

    queue = SqlQueue(db.url, "jobs", attempts=1)
    queue.send(1)
    assert queue.handle(handler)
    assert queue.dead_letters()[0].error.count("Odd") == 2
    assert db.notes() == ["a", "b", "undo a"]
