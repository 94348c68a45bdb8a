"""The scenarios. Each begins with three candidates at work, and heals all that it harms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from coordinator._drills.bank import AMOUNT
from coordinator._drills.director import Director
from coordinator._drills.history import Belief
from coordinator._drills.journal import Caught, Point
from coordinator._drills.stage import NODES, Need
from coordinator._lab.relay import Direction

_CUTS: dict[Direction, str] = {
    "both": "cut both ways",
    "requests": "requests cut",
    "replies": "replies cut",
}


def handover(d: Director) -> None:
    old = d.leader()
    _hand_over(d, old, _other_than(d, old.node))


def _other_than(d: Director, node: str) -> str:
    return d.random.choice([other for other in NODES if other != node])


def _hand_over(d: Director, old: Belief, target: str) -> None:
    story = f"the operator asks {old.node} to hand over to {target}"
    with d.fault("handover", old.node, story) as fault:
        fault.start = d.hand_over(target)
        d.wait(lambda: d.leader().node == target, f"{target} to lead")
        fault.took_effect = True
    d.successor(old.token)


def crash(d: Director) -> None:
    old = d.catch("before-write")
    with d.fault("kill -9", old.node, f"{old.node} is killed between a debit and its credit") as f:
        f.took_effect = d.kill(old.node)
    # The fault is over, so a successor must come without the help of a restart.
    d.rerun(old)
    d.launch(old.node)


def gc_pause(d: Director) -> None:
    _pause(d, "before-write", "frozen", "just before it writes")


def pause_in_transaction(d: Director) -> None:
    _pause(d, "in-transaction", "frozen in a transaction", "inside its transaction, holding locks")


def _pause(d: Director, point: Point, name: str, where: str) -> None:
    old = d.catch(point)
    node = old.node
    d.say(f"{node} reads the balance, {old.balance}, and checks that it still leads: it does")
    with d.fault(name, node, f"{node} is frozen (SIGSTOP) {where}") as fault:
        with _frozen(d, node):
            new = d.successor(old.token, transfers=3)
            d.say(f"{new.node} pays in {AMOUNT} at a time: the balance is {d.balance()}")
            d.say(f"{node} wakes, knows nothing of that, and writes {old.balance + AMOUNT}")
        write = d.held_write(old)
        fault.took_effect = True
    d.say(
        {
            "accepted": f"the database ACCEPTS it: the balance is now {d.balance()}",
            "refused": f"the database REFUSES it: token {old.token} is older than {new.token}",
            "failed": "the write fails: its transaction was ended",
        }[write.outcome]
    )


@contextmanager
def _frozen(d: Director, node: str) -> Iterator[None]:
    d.stage.freeze(node)
    try:
        yield
    finally:
        d.release(node)
        d.stage.thaw(node)


def partition(d: Director) -> None:
    for direction in _directions(d):
        _cut(d, direction)
        d.settle()


def _directions(d: Director) -> list[Direction]:
    return ["both"] if Need.ONE_WAY_CUT in d.stage.lacks else list(_CUTS)


def _cut(d: Director, direction: Direction) -> None:
    # A leader that is left to run meets a one-way cut with its claims. A two-way cut stops those
    # anyway, so there it has a slow write under way instead.
    old = d.catch("before-write") if direction == "both" else d.leader()
    story = f"{old.node}'s network to the store goes silent ({_CUTS[direction]})"
    with d.fault(_CUTS[direction], old.node, story) as fault:
        d.stage.cut(old.node, direction)
        try:
            d.successor(old.token)
            if isinstance(old, Caught):
                d.release(old.node)
                d.say(f"{old.node}'s slow write reaches the bank: {d.held_write(old).outcome}")
        finally:
            d.release(old.node)
            fault.took_effect = d.stage.heal(old.node)
    d.say(f"{old.node}'s network is healed")


def slow_network(d: Director) -> None:
    # A lease can be kept through the first delay. With the second, a round trip outlasts it.
    for share in (0.02, 0.6):
        node, delay = d.leader().node, share * d.ttl
        name = f"{delay * 1000:.0f} ms each way"
        with d.fault(name, node, f"{node}'s network slows to {name}") as fault:
            d.stage.delay(node, delay)
            try:
                d.let_pass(2 * d.ttl)
            finally:
                fault.took_effect = d.stage.heal(node)
        d.settle()


def store_restart(d: Director) -> None:
    for outage in (0, 1.25 * d.ttl):
        _lose_members(d, "store down", len(d.stage.store.members), outage)
        d.settle()


def store_member_loss(d: Director) -> None:
    _lose_members(d, "1 member down", 1, 2 * d.ttl)


def quorum_loss(d: Director) -> None:
    _lose_members(d, "quorum lost", 2, 2 * d.ttl)


def _lose_members(d: Director, name: str, count: int, outage: float) -> None:
    store = d.stage.store
    chief = store.leader()
    # One loss hurts most if it is the store's own leader. Of several, that one is the last to go,
    # since a leader left alone may go on answering.
    victims = [chief] if count == 1 else sorted(store.members, key=lambda m: m is chief)[:count]
    story = f"{count} of the store's {len(store.members)} members are killed"
    with d.fault(name, None, story if count > 1 else "the store's leading member is killed") as f:
        for member in victims:
            member.kill()
        d.let_pass(outage)
        f.took_effect = not any(member.running for member in victims)
        store.start()
        d.say("the store is whole again")


def clock_skew(d: Director) -> None:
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
def _skewed(d: Director, node: str, seconds: float) -> Iterator[None]:
    d.skew(node, seconds)
    try:
        yield
    finally:
        d.skew(node, 0)


def rolling_restart(d: Director) -> None:
    waiting = list(NODES)
    while waiting:
        # Each is stopped while it leads, if the queue allows.
        leader = d.leader().node
        node = leader if leader in waiting else waiting[0]
        waiting.remove(node)
        with d.fault("restart", node, f"{node} is stopped (SIGTERM) and started again") as fault:
            d.stop(node)
            fault.took_effect = d.stage.exit_status(node) == 0
        d.launch(node)
        d.settle()


def chaos(d: Director) -> None:
    alone: list[Callable[[Director], None]] = [handover, rolling_restart]
    overlapping: list[Callable[[Director], None]] = [crash, gc_pause]
    if Need.CUT not in d.stage.lacks:
        overlapping.append(lambda d: _cut(d, d.random.choice(_directions(d))))
    if Need.OWN_STORE not in d.stage.lacks:
        everything = len(d.stage.store.members)
        alone.append(
            lambda d: _lose_members(d, "store down", everything, d.random.random() * d.ttl)
        )
    if Need.THREE_MEMBERS not in d.stage.lacks:
        alone += [store_member_loss, quorum_loss]
    for play in d.random.sample(alone + overlapping, 4):
        if play in overlapping and d.random.random() < 0.5:
            heir = d.queue()[1]
            with d.fault("frozen", heir, f"{heir}, next in line, is frozen") as f, _frozen(d, heir):
                f.took_effect = d.stage.exit_status(heir) is None
                play(d)
        else:
            play(d)
        d.settle()


@dataclass(frozen=True, slots=True)
class Scenario:
    play: Callable[[Director], None]
    summary: str
    needs: tuple[Need, ...] = ()
    uses: tuple[Need, ...] = ()
    """What it makes use of where a stage has it."""

    @property
    def name(self) -> str:
        return self.play.__name__.replace("_", "-")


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
        Scenario(clock_skew, "The leader's clock jumps ahead, and its successor's falls behind."),
        Scenario(rolling_restart, "Each node in turn gets SIGTERM and starts again."),
        Scenario(
            chaos, "Four of these faults, chosen by --seed, some overlapping.", uses=(Need.CUT,)
        ),
    )
}
