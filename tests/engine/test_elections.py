"""The public interface, on every real store."""

import asyncio
import threading

import pytest

from coordinator import ConfigError, Conflict, Leader, NotLeader, StaleToken, aio
from tests.support import wait_for


def stand(co, **options):
    election = co.election("e", **options)
    wait_for(lambda: election._candidate.ticket)
    return election


def test_leadership_goes_round_in_order_with_rising_tokens(node):
    elections = [stand(node(name)) for name in "abc"]
    observer = node("observer").observe("e")
    tokens = []
    for turn in range(7):
        leader = elections[turn % 3]
        term = leader.wait(20)
        assert [e.is_leader for e in elections] == [e is leader for e in elections]
        assert observer.leader() == Leader("abc"[turn % 3], term.token)
        assert leader.term == term
        tokens.append(term.token)
        leader.resign()
        assert not term.active and leader.term is None
    assert tokens == sorted(set(tokens))


def test_leaving_and_standing_again(node):
    co = node("a")
    first = co.election("e")
    token = first.wait(20).token
    first.leave()
    assert co.observe("e").leader() is None
    with pytest.raises(NotLeader, match="no longer stands"):
        first.wait()
    assert co.election("e").wait(20).token > token


def test_a_follower_times_out_and_stop_makes_way(node):
    a = node("a")
    leader, follower = stand(a), stand(node("b"))
    leader.wait(20)
    with pytest.raises(TimeoutError, match="not elected in 'e'"):
        follower.wait(0.05)
    a.stop()
    assert not leader.is_leader
    follower.wait(5)  # well within the TTL


def test_term_state_outlives_the_term_and_is_fenced(node):
    co = node("a")
    a, b = stand(co), stand(node("b"))
    old = a.wait(20)
    old.state.put("k", {"n": 1})
    a.resign()
    new = b.wait(20)
    for write in (lambda s: s.put("k", 2), lambda s: s.delete("k"), lambda s: s.update("k", str)):
        with pytest.raises(StaleToken):
            write(old.state)
    assert new.state.get("k") == a.state.get("k") == {"n": 1}
    assert co.state.get("k") is None
    assert not hasattr(a.state, "put")


def test_any_text_is_a_key(node):
    state = node("a").state
    keys = ["a", "A", "a/b", "..", ".", "%2E", "a b", "é\0'\"*", "~", "k" * 256, "\U0001f511" * 64]
    for index, key in enumerate(keys):
        state.put(key, index)
    assert [state.get(key) for key in keys] == list(range(len(keys)))
    state.delete("a")
    state.delete("never there")
    assert [state.get("a"), state.get("a/b")] == [None, 2]
    state.put("large", "x" * 250_000)
    assert len(state.get("large")) == 250_000


def test_update_tries_once_more_and_then_gives_up(node):
    mine, theirs = node("a").state, node("b").state
    seen = []

    def interrupted(times):
        def fn(value):
            seen.append(value)
            if len(seen) <= times:
                theirs.put("k", len(seen) * 100)
            return (value or 0) + 1

        seen.clear()
        return fn

    assert mine.update("k", interrupted(1)) == 101
    assert seen == [None, 100]
    with pytest.raises(Conflict):
        mine.update("k", interrupted(2))
    assert mine.get("k") == 200
    assert mine.update("k", interrupted(3), retries=3) == 301


def test_update_sees_a_delete_and_recreate(node):
    mine, theirs = node("a").state, node("b").state
    theirs.put("k", 1)

    def fn(value):
        theirs.delete("k")
        theirs.put("k", 1)
        return 2

    with pytest.raises(Conflict):
        mine.update("k", fn, retries=0)


def test_concurrent_updates_lose_nothing(node):
    def count(state):
        for _ in range(10):
            state.update("n", lambda n: (n or 0) + 1, retries=100)

    states = [node(name).state for name in "ab"] * 2
    threads = [threading.Thread(target=count, args=[state]) for state in states]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert states[0].get("n") == 40


def test_many_elections_need_no_more_threads(node):
    co = node("a", ttl=30)
    co.election("first").wait(20)
    co.state.put("warm", 1)
    before = threading.active_count()
    elections = [co.election(f"e{index}") for index in range(300)]
    for election in elections:
        election.wait(60)
    assert threading.active_count() <= before


def test_asyncio(store):
    async def main():
        async with aio.Coordinator(store, node="a") as a, aio.Coordinator(store, node="b") as b:
            first, heard = a.election("e"), asyncio.Queue()
            term = await first.wait(20)
            second = b.election("e")

            @first.on_deposed
            async def deposed(term):
                heard.put_nowait("deposed")

            @second.task(every="50ms")
            async def count(run):
                await run.sleep(0.001)
                heard.put_nowait(await run.term.state.update("n", lambda n: n + 1))

            await term.state.put("n", 10)
            await first.leave()
            assert [await heard.get() for _ in range(3)] == ["deposed", 11, 12]
            assert (await a.observe("e").leader()).node == "b"
            with pytest.raises(NotLeader):
                await term.state.delete("n")

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.parametrize("store", ["memory"], indirect=True)
def test_records_keep_unknown_fields_and_refuse_a_newer_format(node):
    from coordinator.backend import Write

    co = node("a")
    backend, run = co._client.store.backend, co._runtime.run
    value = b'{"format":1,"later":1,"body":{"value":1,"tag":2}}'
    run(backend.commit([Write("state/k", value, None)], []))
    co.state.put("k", 5)
    [record] = run(backend.get(["state/k"]))
    assert b'"later":1' in record.value and b'"tag":2' in record.value
    run(backend.commit([Write("state/k", b'{"format":2}', record)], []))
    with pytest.raises(ConfigError, match="upgrade coordinator"):
        co.state.put("k", 6)


@pytest.mark.parametrize("store", ["memory"], indirect=True)
def test_after_stop_the_term_is_simply_over(node):
    co = node("a")
    election = co.election("e")
    state = election.wait(20).state
    co.stop()
    for call in (election.wait, lambda: state.put("k", 1), lambda: state.update("k", str)):
        with pytest.raises(NotLeader):
            call()


def test_concurrent_puts_to_one_key_take_one_commit_each(namespace):
    async def main():
        async with aio.Coordinator(f"memory://{namespace}") as co:
            await asyncio.gather(*(co.state.put("k", index) for index in range(50)))
            assert (await co.state.get("k"), co._client.records._writes) == (49, 50)

    asyncio.run(main())


@pytest.mark.parametrize("store", ["memory"], indirect=True)
def test_a_lambda_in_front_of_a_coroutine_function(node):
    async def work(run, value):
        await run.term.state.put("first", value)
        await run.term.state.put("second", value)

    election = node("a").election("e")
    election.task(every="50ms", name="t")(lambda run: work(run, 7))
    assert wait_for(lambda: election.state.get("second")) == 7


@pytest.mark.parametrize("store", ["memory"], indirect=True)
def test_a_node_whose_event_loop_has_closed_makes_way(node, store):
    async def main():
        election = (co := aio.Coordinator(store)).election("e")
        election.task(every="50ms", name="t")(asyncio.Queue().put)
        await co.start()
        await election.wait(20)

    asyncio.run(main())
    node("b").election("e").wait(20)
