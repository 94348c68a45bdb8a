"""Callbacks, priority and shards, on the manual clock."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator import ConfigError
from coordinator._election.shard_owners import assign


def join(cluster, name, **options):
    co = cluster.coordinator(name)
    election = co.election("e", **options)
    cluster.advance()
    return co, election


def test_callbacks_run_in_order_and_the_successor_waits_for_clean_up(cluster):
    (_, a), (_, b), heard = join(cluster, "a"), join(cluster, "b"), []

    async def slowly(term):
        heard.append(("start", term.active))
        await asyncio.sleep(2)
        heard.append("end")

    a.on_elected(slowly)  # late, so it is told of the current term
    a.on_deposed(slowly)
    b.on_elected(lambda term: heard.append("b"))
    cluster.advance(1)
    a.resign()
    cluster.advance()
    assert heard == [("start", True), "end", ("start", False), "end", "b"]


def test_a_lone_node_whose_callback_fails_backs_off(cluster):
    co, terms = cluster.coordinator("a"), []
    co.election("e").on_elected(lambda term: terms.append(term) or 1 / 0)
    cluster.advance(60)
    assert 5 <= len(terms) <= 10


def test_a_higher_priority_takes_over_after_the_hold_off(cluster):
    elections = [join(cluster, f"n{p}", priority=p)[1] for p in (-1, 0, 5, 3)]
    terms = []
    for election in elections:
        election.on_elected(lambda term, e=election: terms.append((e, term.token)))
    cluster.advance(19)
    assert elections[0].is_leader
    cluster.advance(200)
    assert [e for e, _ in terms] == [elections[0], elections[2]]
    assert terms[0][1] < terms[1][1]


def test_a_crash_looping_node_moves_nothing(cluster):
    co, leader = join(cluster, "a")
    terms = [leader.wait(), *(shard.wait() for shard in co.shards("s", 4))]
    for _ in range(5):
        sick, _ = join(cluster, "b", priority=9)
        sick.shards("s", 4)
        cluster.advance(8)
        cluster.crash(sick)
    cluster.advance(60)
    assert all(term.active for term in terms)


class Broken:
    def raise_to(self, stamp, timeout):
        raise OSError("no route to the database")


def test_a_high_priority_that_cannot_raise_its_fence_asks_ever_more_rarely(cluster):
    (_, healthy), terms = join(cluster, "a"), []
    healthy.on_elected(terms.append)
    _, sick = join(cluster, "b", priority=1, fences=[Broken()])
    with pytest.raises(TimeoutError, match="no route to the database"):
        sick.wait(1000)
    assert healthy.is_leader
    assert 2 <= len(terms) <= 7


class Fleet:
    def __init__(self, cluster, count):
        self.cluster, self.count, self.nodes, self.moves = cluster, count, {}, []

    def add(self, name):
        co = self.cluster.coordinator(name)
        self.nodes[name] = co, co.shards("s", self.count)
        for shard in self.nodes[name][1]:
            shard.on_elected(lambda term: self.moves.append(name))

    def settle(self):
        self.moves.clear()
        self.cluster.advance(30)
        owners = [
            [name for name, (_, shards) in self.nodes.items() if shards[index].is_leader]
            for index in range(self.count)
        ]
        assert {len(each) for each in owners} == {1}
        return Counter(name for [name] in owners)


@pytest.mark.parametrize("goes", ["crash", "stop"])
def test_shards_balance_and_only_the_necessary_ones_move(cluster, goes):
    fleet = Fleet(cluster, 14)
    for name in "abc":
        fleet.add(name)
    assert sorted(fleet.settle().values()) == [4, 5, 5]
    fleet.add("d")
    loads = fleet.settle()
    assert sorted(loads.values()) == [3, 3, 4, 4]
    assert fleet.moves == ["d"] * 3
    co, _ = fleet.nodes.pop("a")
    fleet.moves.clear()
    cluster.crash(co) if goes == "crash" else co.stop()
    early = len(fleet.moves)
    assert sorted(fleet.settle().values()) == [4, 5, 5]
    assert early + len(fleet.moves) == loads["a"]


def test_another_shard_count_is_refused(cluster):
    theirs = cluster.coordinator("a").shards("s", 4)
    cluster.advance(1)
    with pytest.raises(ConfigError, match="count 8 here, but 4 on node 'a'"):
        cluster.coordinator("b").shards("s", 8)[7].wait(100)
    cluster.advance(60)
    assert all(shard.is_leader for shard in theirs)


@settings(derandomize=True, deadline=None)
@given(
    owners=st.lists(st.sampled_from([None, *"abcdef"]), min_size=1, max_size=40),
    members=st.lists(st.sampled_from("abcdef"), min_size=1, unique=True),
)
def test_assignment_is_even_and_moves_the_fewest(owners, members):
    after = assign(owners, members)
    loads = [after.count(member) for member in members]
    assert sum(loads) == len(owners) and max(loads) - min(loads) <= 1
    share, spare = divmod(len(owners), len(members))
    held = [owners.count(member) for member in members]
    most_kept = sum(min(n, share) for n in held) + min(spare, sum(n > share for n in held))
    assert sum(old == new for old, new in zip(owners, after, strict=True)) == most_kept
    assert assign(after, members) == after


def test_a_failure_counts_even_if_its_drain_is_long(cluster):
    join(cluster, "a")
    (_, sick), terms = join(cluster, "b", priority=1), []

    @sick.on_elected
    async def fail(term):
        terms.append(term)
        await asyncio.sleep(2)
        raise OSError

    sick.task(every=1, name="t")(lambda run: run.sleep(15))
    cluster.advance(600)
    assert 2 <= len(terms) <= 5


def test_a_crash_looping_top_priority_does_not_block_the_next(cluster):
    join(cluster, "low")
    _, middle = join(cluster, "middle", priority=5)
    for _ in range(15):
        top, _ = join(cluster, "top", priority=9)
        cluster.advance(5)
        cluster.crash(top)
    assert middle.is_leader


def test_a_refused_count_is_admitted_once_the_others_have_gone(cluster):
    old = cluster.coordinator("a")
    old.shards("s", 4)[0].wait()
    cluster.crash(old)
    shards = cluster.coordinator("b").shards("s", 8)
    cluster.advance(30)
    assert all(shard.wait(0) for shard in shards)


def test_shards_can_be_left_and_taken_again(cluster):
    co = cluster.coordinator("a")
    for _ in range(2):
        for shard in co.shards("s", 2):
            shard.wait(30)
            shard.leave()
    cluster.advance(5)
    assert not co._engine.candidates


def test_a_candidacy_that_has_left_never_removes_its_heirs_ticket(cluster):
    co = cluster.coordinator("a")
    co.election("other").wait()
    cluster.partition(co)
    first = co.election("e")
    cluster.advance(5.1)  # Its join goes unanswered, so after leaving it watches for a stray one.
    cluster.heal(co)
    first.wait()
    first.leave()
    term = co.election("e").wait()
    co._apply(first._candidate.wake)  # as a late wake from the store does
    cluster.advance(30)
    assert term.active


def test_shards_taken_again_wait_for_the_drain_of_those_that_left(cluster):
    co, again = cluster.coordinator("a"), []
    [old] = co.shards("s", 1)

    @old.task(every=1)
    def leave(run):
        old.leave()
        again.extend(co.shards("s", 1))
        run.sleep(25)

    for _ in range(30):
        cluster.advance(1)
        assert not (old.is_leader and again and again[0].is_leader)
    assert again[0].is_leader
