"""Runs a scenario on a deployment, and returns the history of what happened."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

from sqlalchemy.exc import DBAPIError

from coordinator._drills.bank_drill import BankDrill
from coordinator._drills.deployment import NODES, Deployment, Need
from coordinator._drills.harness import Drill, Stalled
from coordinator._drills.observations import History
from coordinator._drills.scenarios import Scenario
from coordinator._drills.service import ServiceDeployment
from coordinator._drills.service_drill import ServiceDrill
from coordinator._errors import ConfigError, CoordinatorError, Unavailable, how_to_install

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

    def check(self, deployment: Deployment) -> None:
        for need in self.scenario.needs:
            if reason := deployment.lacks.get(need):
                raise ConfigError(f"{self.scenario.name} cannot be drilled here: {reason}")
        banks = not isinstance(deployment, ServiceDeployment)
        if banks and Need.POSTGRES_BANK in self.scenario.needs and not find_spec("psycopg"):
            raise ConfigError(f"this scenario's bank needs psycopg: {how_to_install('postgres')}")


def run_drill(plan: Plan, deployment: Deployment, say: Callable[[float, str], None]) -> History:
    """`say` is told each step, with the seconds since the first term began."""
    try:
        with deployment, closing(_drill_for(plan, deployment, say)) as d:
            d.begin()
            with _unless_stalled(d):
                for number in range(plan.rounds):
                    if plan.rounds > 1:
                        d.say(f"round {number + 1} of {plan.rounds}")
                    plan.scenario.inject(d)
                    d.settle()
            _wind_down(d)
            return d.history(plan.scenario.name)
    except (ConfigError, Unavailable):
        raise
    except (CoordinatorError, OSError, DBAPIError, sqlite3.Error) as error:
        # Trouble of the drill's own, such as a full disk, must not exit like a broken promise.
        raise Unavailable(f"the drill could not go on: {error}") from error


def _drill_for(plan: Plan, deployment: Deployment, say: Callable[[float, str], None]) -> Drill:
    if isinstance(deployment, ServiceDeployment):
        return ServiceDrill(deployment, plan.ttl, plan.seed, say)
    return BankDrill(deployment, plan.ttl, plan.fenced, plan.seed, say)


@contextmanager
def _unless_stalled(d: Drill) -> Iterator[None]:
    try:
        yield
    except Stalled as stall:
        d.doubts.append(f"the drill stalled: {stall}")
        d.say(d.doubts[-1])


def _wind_down(d: Drill) -> None:
    """See leadership last and work go on, and then stop."""
    if d.doubts and Need.OWN_STORE not in d.deployment.lacks:
        d.deployment.store.start()
    with _unless_stalled(d):
        if d.faults:
            calm = max(fault.end for fault in d.faults)
            d.wait(
                lambda: any(t.since >= calm or t.until >= calm + d.ttl for t in d.beliefs()),
                "a leader after the last fault",
            )
            d.last_work()
            d.shut_down()
    for node in NODES:
        d.kill(node)
    d.listen()
