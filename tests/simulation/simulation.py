"""One seed: the real engine and scheduler through a storm and a calm, and the checker's verdict."""

import json
import logging
from dataclasses import dataclass
from traceback import format_exception

from coordinator import Unavailable
from coordinator._admin import reports
from coordinator._drills.checker import PATIENCE, Verdict, check
from coordinator._drills.observations import Belief, History, LedgerEntry, ObservedTask, Slots
from coordinator._election.tickets import TicketInfo
from coordinator._store import keys
from coordinator.testing._cluster import VirtualCoordinator
from coordinator.testing._network import VirtualBackend
from coordinator.testing._process import Process
from coordinator.testing._world import World
from coordinator_backends.memory import MemoryStore
from tests.simulation.banks import ModelBank
from tests.simulation.faults import Nemesis
from tests.simulation.operators import CancelWitness, without_reruns, wrong_reruns
from tests.simulation.pauses import PauseWitness
from tests.simulation.service import AUDIT_EVERY, STEPS, TRANSFER_EVERY, Node

EPOCH = 1_900_000_200


@dataclass(frozen=True)
class Result:
    history: History
    verdict: Verdict
    problems: list[str]
    """What went wrong besides the promises, such as an exception that nobody caught."""

    @property
    def failures(self):
        broken = [each for each in self.verdict.promises if each.outcome != "held"]
        lines = [f"promise {p.number} {p.outcome}: {line}" for p in broken for line in p.details]
        return lines + self.problems + list(self.verdict.doubts)


class WitnessedStore(MemoryStore):
    """Keeps a ledger of the election's fenced state, as the bank does of its rows."""

    def __init__(self, now, removed, problems):
        super().__init__(now)
        self.ledger, self._removed = [], removed
        self._witnesses = PauseWitness(problems), CancelWitness(problems)
        self.uncordoned = False

    def _remove(self, ticket):
        self._removed(ticket)
        super()._remove(ticket)

    def _write(self, key, value):
        for witness in self._witnesses:
            witness.saw(key, value)
        if key == keys.CORDONS and not json.loads(value)["body"]["nodes"]:
            self.uncordoned = True
        if key.endswith("-signed"):
            self.ledger.append(LedgerEntry(*json.loads(value)["body"]["value"], resource="state"))
        return super()._write(key, value)

    def body(self, key):
        record = self._folders.get(key.rpartition("/")[0], {}).get(key)
        return json.loads(record.value)["body"] if record else {}


def _in_every_schedule(run):
    """A deploy only adds slots between the audit's own, so each of its own must have a record."""
    every = AUDIT_EVERY * 1000 if run["task"] == "audit" else 1
    first, last = -(-run["slot"] // every), run.get("until", run["slot"]) // every
    return Slots(run["task"], first * every, last * every, run["outcome"])


class Simulation:
    ttl = 4.0
    storm = 13.0
    """No fault begins after this."""

    def __init__(self, seed, bank=None, trace=None):
        self.seed = seed
        self.world = world = World(seed, EPOCH)
        self.trace = trace and (lambda text: trace(f"{world.now:10.6f} {text}"))
        random = world.random
        self.nemesis = Nemesis(self)
        self.problems = []
        self.store = WitnessedStore(lambda: world.now, self.nemesis.removed, self.problems)
        self.audit_every = AUDIT_EVERY
        self.branching = random.random() < 0.6
        self.bank = bank or (ModelBank() if random.random() < 0.85 else None)
        self.sharded = random.random() < 0.1
        self.election = "bank@0" if self.sharded else "bank"
        self.priorities = (0, 1, 2) if random.random() < 0.15 else (0,)
        self.drain = random.choice((0, 0.3, 2, 6))
        self.options = {
            task: {
                "catch_up": random.choice(("latest", "all", "none")),
                "overlap": random.random() < 0.3,
                "attempts": random.choice((1, 2, 3)),
                "timeout": random.choice((None, None, 3)),
                "retry_on": random.choice(((), Unavailable)),
                "jitter": random.choice((0, 0, 0.5, 10)),
            }
            for task in ("transfer", "audit")
        }
        self.beliefs, self.attempts, self.writes = [], [], []
        self.conflicts, self.nodes, self.everybody = [], [], []
        self.retried = set()
        """The runs in which `retry_on` may have had a failed step run again."""
        self.reruns = set()
        """The slots of `transfer` that an operator has asked to run again."""
        self._highest = 0
        self.operator = VirtualCoordinator(VirtualBackend(Process(world), self.store), ttl=self.ttl)

    def add_node(self):
        self.nodes.append(Node(self, f"n{len(self.everybody)}"))
        self.everybody.append(self.nodes[-1])

    def ledger(self, task):
        return self.store.body(f"tasks/{self.election}/{task}") or {"open": [], "recent": []}

    def cordoned(self):
        return self.store.body(keys.CORDONS).get("nodes", {})

    def look(self):
        """Ask every node whether it leads, a frozen one too: it might wake at this instant."""
        now = self.world.now
        for node in self.nodes:
            if term := node.election.term:
                self.beliefs.append(Belief(node.name, term.token, now, now))
                if term.token > self._highest:
                    self._highest = term.token
                    self.store.ledger.append(
                        LedgerEntry(node.name, term.token, "raise", resource="state")
                    )

    def _keep_looking(self):
        self.look()
        self.world.after(self.ttl / 4, self._keep_looking)

    def run(self):
        logger = logging.getLogger("coordinator")
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            return self._play()
        except Exception as error:
            error.add_note(f"replay with: python -m tests.simulation --seed {self.seed}")
            raise
        finally:
            for process in (self.operator._runtime, *(node.process for node in self.everybody)):
                process.crash()
            self.world.run(0)
            logger.setLevel(level)

    def _play(self):
        world = self.world
        for _ in range(world.random.choice((2, 3, 3, 3, 4))):
            self.add_node()
        self._quiet_start = world.random.random() < 0.8
        self.nemesis.plan(start=0.5 if self._quiet_start else 0)
        self._keep_looking()
        self.nemesis.wait_for_calm()
        calm = world.now
        self.nodes[-1].spawn(self.nodes[-1].tally)
        # Most seeds are settled soon. Only a failure needs all the patience.
        while True:
            world.run(self.ttl * 1.25)
            result = self._judge(calm)
            if not result.failures or world.now > calm + 2 * PATIENCE * self.ttl:
                return result

    def _judge(self, calm):
        runs = self.operator._runtime.run(reports.runs(self.operator._client, self.election))
        final = (run for run in runs if not run.keys() & {"state", "retried", "trigger", "rerun"})
        slots = [each for each in map(_in_every_schedule, final) if each.first <= each.last]
        tasks = []
        for name, every in (("transfer", TRANSFER_EVERY * 1000), ("audit", AUDIT_EVERY * 1000)):
            last = int((EPOCH + calm) * 1000) // every * every + every
            # A task starts when it first has a leader, and an early storm may put that off.
            first = EPOCH * 1000 + every
            if not self._quiet_start:
                first = min((each.first for each in slots if each.task == name), default=last)
                last = max(first, last)
            steps = STEPS if self.bank and name == "transfer" else ()
            tasks.append(ObservedTask(name, every, first, last, steps, undoes=bool(self.bank)))
        marks = self.operator.state.get("tally") or []
        updates = [LedgerEntry("", 0, run=mark, step="update", resource="tally") for mark in marks]
        history = History(
            scenario="simulation",
            backend="memory",
            ttl=self.ttl,
            start=0.0,
            end=self.world.now,
            seed=self.seed,
            nodes=tuple(node.name for node in self.everybody),
            tasks=tuple(tasks),
            faults=tuple(self.nemesis.faults),
            beliefs=tuple(self.beliefs),
            attempts=tuple(self.attempts),
            writes=tuple(self.writes),
            slots=tuple(slots),
            ledger=(*(self.bank.read() if self.bank else ()), *self.store.ledger, *updates),
        )
        problems = self.problems + ["".join(format_exception(e)) for e in self.world.errors]
        problems += [
            f"{mark} raised Conflict and landed" for mark in self.conflicts if mark in marks
        ]
        for slot in sorted(self.reruns) if self.bank else ():
            problems += wrong_reruns(history, self.election, slot, runs, self.retried)
        history = without_reruns(history, self.election, self.reruns)
        paid = {(entry.run, entry.step) for entry in history.ledger if entry.kind == "write"}
        problems += [
            f"{run} was paid by card and by wallet"
            for run, step in sorted(paid)
            if step == "card" and (run, "wallet") in paid and run not in self.retried
        ]
        return Result(history, check(history), problems + list(self._unrecovered(calm)))

    def _unrecovered(self, calm):
        """A leader alone is not enough: a cluster could skip every slot and keep each promise."""
        for task in self.options:
            if not any(each.task == task and each.start > calm for each in self.attempts):
                yield f"{task} has not run since the storm"
        standing = []
        for node in self.nodes:
            if node.co._engine.stopping and not node.process.dead:
                yield f"{node.name} has not finished stopping"
            elif node.election._candidate.standing and node.name not in self.cordoned():
                standing.append(node.name)
        queue = [
            TicketInfo.of(each).node for each in self.store.step(MemoryStore.queue, self.election)
        ]
        if sorted(queue) != sorted(standing) and not self.sharded:
            yield f"{standing} stand, and the queue is {queue}"
