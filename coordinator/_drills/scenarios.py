"""The scenarios. Each begins with three candidates at work, and heals all that it harms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from coordinator._drills.deployment import NODES, Need
from coordinator._drills.harness import Drill, Stopped
from coordinator._drills.observations import Belief
from coordinator._servers.relay import Direction

_CUTS: dict[Direction, str] = {
    "both": "cut both ways",
    "requests": "requests cut",
    "replies": "replies cut",
}


def handover(d: Drill) -> None:
    old = d.leader()
    _hand_over(d, old, _other_than(d, old.node))


def _other_than(d: Drill, node: str) -> str:
    return d.random.choice([other for other in NODES if other != node])


def _hand_over(d: Drill, old: Belief, target: str) -> None:
    text = f"the operator asks {old.node} to hand over to {target}"
    with d.fault("handover", old.node, text) as fault:
        fault.start = d.hand_over(target)
        d.wait(lambda: d.leader().node == target, f"{target} to lead")
        fault.took_effect = True
    d.successor(old.token)


def crash(d: Drill) -> None:
    old = d.break_at("before-write")
    with d.fault("kill -9", old.node, f"{old.node} is killed {d.mid_run}") as f:
        f.took_effect = d.kill(old.node)
    # The fault is over, so a successor must come without the help of a restart.
    d.rerun(old)
    d.launch(old.node)


def gc_pause(d: Drill) -> None:
    d.pause("before-write")


def pause_in_transaction(d: Drill) -> None:
    d.pause("in-transaction")


def partition(d: Drill) -> None:
    for direction in _directions(d):
        _cut(d, direction)
        d.settle()


def _directions(d: Drill) -> list[Direction]:
    return ["both"] if Need.ONE_WAY_CUT in d.deployment.lacks else list(_CUTS)


def _cut(d: Drill, direction: Direction) -> None:
    # A one-way cut tests the leader's claims of slots, so it is left to run. A two-way cut lets
    # no claim through, so there it tests a slow write instead.
    old: Stopped = d.break_at("before-write") if direction == "both" else d.leader()
    text = f"{old.node}'s network to the store goes silent ({_CUTS[direction]})"
    with d.fault(_CUTS[direction], old.node, text) as fault:
        d.deployment.cut(old.node, direction)
        try:
            d.successor(old.token)
            if direction == "both":
                d.late_write(old)
        finally:
            d.release(old.node)
            fault.took_effect = d.deployment.heal(old.node)
    d.say(f"{old.node}'s network is healed")


def slow_network(d: Drill) -> None:
    # A lease can be kept through the first delay. With the second, a round trip outlasts it.
    for share in (0.02, 0.6):
        node, delay = d.leader().node, share * d.ttl
        name = f"{delay * 1000:.0f} ms each way"
        with d.fault(name, node, f"{node}'s network slows to {name}") as fault:
            d.deployment.delay(node, delay)
            try:
                d.let_pass(2 * d.ttl)
            finally:
                fault.took_effect = d.deployment.heal(node)
        d.settle()


def store_restart(d: Drill) -> None:
    for outage in (0, 1.25 * d.ttl):
        _lose_members(d, "store down", len(d.deployment.store.members), outage)
        d.settle()


def store_member_loss(d: Drill) -> None:
    _lose_members(d, "1 member down", 1, 2 * d.ttl)


def quorum_loss(d: Drill) -> None:
    _lose_members(d, "quorum lost", 2, 2 * d.ttl)


def _lose_members(d: Drill, name: str, count: int, outage: float) -> None:
    store = d.deployment.store
    leading = store.leader()
    # One loss hurts most if it is the store's own leader. Of several, that one is the last to go,
    # since a leader left alone may go on answering.
    victims = [leading] if count == 1 else sorted(store.members, key=lambda m: m is leading)[:count]
    text = f"{count} of the store's {len(store.members)} members are killed"
    with d.fault(name, None, text if count > 1 else "the store's leading member is killed") as f:
        for member in victims:
            member.kill()
        d.let_pass(outage)
        f.took_effect = not any(member.running for member in victims)
        store.start()
        d.say("the store is whole again")


def clock_skew(d: Drill) -> None:
    """The worst order: a leader runs ahead of time, and its successor is behind."""
    old, skew = d.leader(), 1.5 * d.ttl
    target = _other_than(d, old.node)
    with (
        d.fault(f"clock +{skew:g} s", old.node, f"{old.node}'s clock jumps {skew:g} s ahead") as a,
        _skewed(d, old.node, skew),
    ):
        d.wait(lambda: d.ahead_by(old.node) > skew / 2, f"{old.node} to run a slot early")
        a.took_effect = True
        with (
            d.fault(f"clock -{d.ttl:g} s", target, f"{target}'s falls {d.ttl:g} s behind") as b,
            _skewed(d, target, -d.ttl),
        ):
            _hand_over(d, old, target)
            d.wait(lambda: d.ahead_by(target) < -d.ttl / 2, f"{target} to run a slot late")
            b.took_effect = True
    d.say("the clocks are set right")


@contextmanager
def _skewed(d: Drill, node: str, seconds: float) -> Iterator[None]:
    d.journal.set_skew(node, seconds)
    try:
        yield
    finally:
        d.journal.set_skew(node, 0)


def rolling_restart(d: Drill) -> None:
    waiting = list(NODES)
    while waiting:
        # Each is stopped while it leads, if the queue allows.
        leader = d.leader().node
        node = leader if leader in waiting else waiting[0]
        waiting.remove(node)
        with d.fault("restart", node, f"{node} is stopped (SIGTERM) and started again") as fault:
            d.stop(node)
            fault.took_effect = d.deployment.exit_status(node) in d.clean_exits
        d.launch(node)
        d.settle()


def chaos(d: Drill) -> None:
    alone: list[Callable[[Drill], None]] = [handover, rolling_restart]
    overlapping: list[Callable[[Drill], None]] = [crash, gc_pause]
    if Need.CUT not in d.deployment.lacks:
        overlapping.append(lambda d: _cut(d, d.random.choice(_directions(d))))
    if Need.OWN_STORE not in d.deployment.lacks:
        everything = len(d.deployment.store.members)
        alone.append(
            lambda d: _lose_members(d, "store down", everything, d.random.random() * d.ttl)
        )
    if Need.THREE_MEMBERS not in d.deployment.lacks:
        alone += [store_member_loss, quorum_loss]
    for inject in d.random.sample(alone + overlapping, 4):
        if inject in overlapping and d.random.random() < 0.5:
            standby = d.queue()[1]
            with (
                d.fault("frozen", standby, f"{standby}, next in line, is frozen") as f,
                d.frozen(standby),
            ):
                f.took_effect = d.deployment.exit_status(standby) is None
                inject(d)
        else:
            inject(d)
        d.settle()


@dataclass(frozen=True, slots=True)
class Scenario:
    inject: Callable[[Drill], None]
    summary: str
    needs: tuple[Need, ...] = ()
    uses: tuple[Need, ...] = ()
    """What it makes use of where a deployment has it."""

    @property
    def name(self) -> str:
        return self.inject.__name__.replace("_", "-")


SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Scenario(handover, "The operator moves leadership to another node."),
        Scenario(crash, "The leader gets kill -9 between a debit and its credit."),
        Scenario(gc_pause, "The leader freezes between a read and a write, and wakes replaced."),
        Scenario(
            pause_in_transaction,
            "The leader freezes inside a PostgreSQL transaction, holding row locks.",
            (Need.POSTGRES_BANK,),
        ),
        Scenario(
            partition,
            "The leader's network goes silent: both ways, then each way alone.",
            (Need.CUT,),
        ),
        Scenario(
            slow_network,
            "The leader's network gets slow, then too slow for a lease.",
            (Need.DELAY,),
        ),
        Scenario(
            store_restart,
            "The whole store is killed and restarted: at once, then after more than a TTL.",
            (Need.OWN_STORE,),
        ),
        Scenario(
            store_member_loss, "The store's own leading member is killed.", (Need.THREE_MEMBERS,)
        ),
        Scenario(
            quorum_loss, "Two of the store's three members are killed.", (Need.THREE_MEMBERS,)
        ),
        Scenario(
            clock_skew,
            "The leader's clock jumps ahead, and its successor's falls behind.",
            uses=(Need.CLOCK,),
        ),
        Scenario(rolling_restart, "Each node in turn gets SIGTERM and starts again."),
        Scenario(
            chaos, "Four of these faults, chosen by --seed, some overlapping.", uses=(Need.CUT,)
        ),
    )
}
