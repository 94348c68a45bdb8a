"""Plays a scenario on a stage, and gathers the history from the candidates, store and bank."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy.exc import DBAPIError

from coordinator._drills import access
from coordinator._drills.bank import STEPS, TASK, Bank, interval_ms
from coordinator._drills.director import Director, Stalled
from coordinator._drills.history import History, Slots, Task
from coordinator._drills.scenarios import Scenario
from coordinator._drills.stage import NODES, Need, Stage
from coordinator._errors import ConfigError, CoordinatorError, Unavailable

MIN_TTL, MAX_TTL = 1, 120


@dataclass(frozen=True, slots=True)
class Plan:
    scenario: Scenario
    ttl: float
    rounds: int = 1
    seed: int = 0
    fenced: bool = True

    def __post_init__(self) -> None:
        if not MIN_TTL <= self.ttl <= MAX_TTL:
            raise ConfigError(
                f"bad --ttl for a drill, {self.ttl:g} s: give from {MIN_TTL} to {MAX_TTL} s"
            )

    def check(self, stage: Stage) -> None:
        for need in self.scenario.needs:
            if reason := stage.lacks.get(need):
                raise ConfigError(f"{self.scenario.name} cannot be drilled here: {reason}")


def play(plan: Plan, stage: Stage, say: Callable[[float, str], None]) -> History:
    """`say` is told each step of the story, with the seconds since the first term began."""
    plan.check(stage)
    try:
        with stage, closing(Bank(stage.bank)) as bank:
            bank.create()
            return _Performance(plan, stage, bank, say).run()
    except (ConfigError, Unavailable):
        raise
    except (CoordinatorError, OSError, DBAPIError, sqlite3.Error) as error:
        # Trouble of the drill's own, such as a full disk, must not exit like a broken promise.
        raise Unavailable(f"the drill could not go on: {error}") from error


class _Performance:
    def __init__(
        self, plan: Plan, stage: Stage, bank: Bank, say: Callable[[float, str], None]
    ) -> None:
        self._plan, self._stage, self._bank, self._say = plan, stage, bank, say
        # The drill is timed and judged by the TTL that the store grants, which may be another.
        ttl = access.granted_ttl(stage.url, plan.ttl)
        self._d = Director(stage, bank, ttl, plan.fenced, plan.seed, self._tell)
        self._every = interval_ms(ttl)
        self._doubts: list[str] = []
        self._slots: list[Slots] = []

    def _tell(self, text: str) -> None:
        first = min((term.since for term in self._d.terms.values()), default=time.monotonic())
        self._say(time.monotonic() - first, text)

    @contextmanager
    def _unless_stalled(self) -> Iterator[None]:
        try:
            yield
        except Stalled as stall:
            self._doubts.append(f"the drill stalled: {stall}")
            self._d.say(self._doubts[-1])

    def run(self) -> History:
        d, plan = self._d, self._plan
        self._begin()
        with self._unless_stalled():
            for number in range(plan.rounds):
                if plan.rounds > 1:
                    d.say(f"round {number + 1} of {plan.rounds}")
                plan.scenario.play(d)
                d.settle()
                self._read_slots()
        last = self._wind_down()
        self._read_slots()
        first = min(attempt.slot for attempt in d.attempts.values())
        return History(
            scenario=plan.scenario.name,
            backend=self._stage.backend,
            ttl=d.ttl,
            start=min(term.since for term in d.terms.values()),
            end=time.monotonic(),
            seed=plan.seed,
            fenced=plan.fenced,
            nodes=NODES,
            tasks=(Task(TASK, self._every, first, last, tuple(STEPS)),),
            faults=tuple(d.faults),
            beliefs=tuple(d.terms.values()),
            attempts=tuple(d.attempts.values()),
            writes=tuple(d.writes),
            slots=tuple(self._slots),
            ledger=self._bank.ledger(),
            accounts=self._bank.accounts(),
            date=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            doubts=tuple(self._doubts),
        )

    def _begin(self) -> None:
        """A drill that never gets going has found nothing out, so it gives no verdict."""
        for node in NODES:
            self._d.launch(node)
        try:
            self._d.settle()
        except Stalled as stall:
            logs = "; ".join(f"{node}: {self._d.last_words(node)}" for node in NODES)
            raise Unavailable(f"the drill could not begin: {stall} ({logs})") from None

    def _wind_down(self) -> int:
        """See leadership last and work go on, then stop. Return the last slot that must be over."""
        d, last = self._d, 0
        if self._doubts and Need.OWN_STORE not in self._stage.lacks:
            self._stage.store.start()
        with self._unless_stalled():
            if d.faults:
                calm = max(fault.end for fault in d.faults)
                d.wait(
                    lambda: any(
                        t.since >= calm or t.until >= calm + d.ttl for t in d.terms.values()
                    ),
                    "a leader after the last fault",
                )
                last = int(time.time() * 1000) // self._every * self._every
                d.wait(lambda: (t := d.last_transfer()) and t.slot > last, "the next transfer")
                # Standbys first, so that stopping causes no failover of its own.
                leader = d.leader().node
                d.stop(*(node for node in NODES if node != leader))
                d.stop(leader)
        for node in NODES:
            d.kill(node)
        d.listen()
        return last

    def _read_slots(self) -> None:
        """Keep what the store has since forgotten, and otherwise take its word, doubles and all."""
        if fresh := access.slots(self._stage.url):
            self._slots = [old for old in self._slots if old.first < fresh[0].first] + fresh
