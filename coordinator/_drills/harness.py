"""A drill in progress: what every scenario needs, whichever program is being drilled."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from coordinator._drills import access
from coordinator._drills.checker import PATIENCE
from coordinator._drills.deployment import NODES, Deployment
from coordinator._drills.journal import Journal, Point, Report
from coordinator._drills.observations import Belief, Fault, History, ObservedWrite, today
from coordinator._errors import CoordinatorError, Unavailable

T = TypeVar("T")

# Seconds added for a busy machine: to every wait, and again where Python has to start or exit.
_SLACK, _START_UP = 20, 90


class Stalled(Exception):
    """What a scenario waited for did not come."""


class Stopped(Protocol):
    """A leader that was stopped in the middle of a run."""

    @property
    def node(self) -> str: ...

    @property
    def token(self) -> int: ...


@dataclass(slots=True)
class Injection:
    """A fault in progress. It counts only if the scenario sees it take effect."""

    start: float
    took_effect: bool = False


class Drill(ABC):
    election: str
    mid_run: str
    """Where `break_at` stops a leader, in words."""
    clean_exits: tuple[int, ...] = (0,)
    """The statuses with which a candidate may answer SIGTERM."""

    def __init__(
        self,
        deployment: Deployment,
        ttl: float,
        fenced: bool,
        seed: int,
        say: Callable[[float, str], None],
    ) -> None:
        self.deployment, self.journal = deployment, Journal(deployment.folder)
        self.ttl = access.granted_ttl(deployment.url, ttl)
        """The drill is timed and judged by the TTL that the store grants, which may be another."""
        self.random = random.Random(seed)
        self.faults: list[Fault] = []
        self.doubts: list[str] = []
        self.terms: dict[tuple[str, int], Belief] = {}
        self.writes: list[ObservedWrite] = []
        self._fenced, self._seed, self._say = fenced, seed, say
        self._running: set[str] = set()

    # What depends on the program.

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def hear(self, report: Report) -> None: ...

    @abstractmethod
    def begin(self) -> None:
        """Start the candidates, and see them work. If they do not, there is no verdict: raise."""

    @abstractmethod
    def work(self) -> None:
        """Wait for the end of a run that begins after this is called."""

    @abstractmethod
    def last_work(self) -> None:
        """See that work goes on, now that the faults are over."""

    @abstractmethod
    def successor(self, old: int) -> None:
        """Wait until a term after the one with the token `old` has done some work."""

    @abstractmethod
    def break_at(self, point: Point) -> Stopped:
        """Have the leader wait at `point` in its next run, until released."""

    @abstractmethod
    def release(self, node: str) -> None: ...

    @abstractmethod
    def rerun(self, old: Stopped) -> None:
        """Wait until a successor has dealt with the run in which a leader was killed."""

    @abstractmethod
    def late_write(self, old: Stopped) -> None:
        """Release a leader that has been replaced, and see what becomes of its write."""

    @abstractmethod
    def pause(self, point: Point) -> None:
        """Freeze the leader at `point`, and wake it once a successor has worked."""

    @abstractmethod
    def ahead_by(self, node: str) -> float:
        """How far ahead the node's clock was in its latest run, or 0. It is asked repeatedly."""

    def exited(self, node: str, status: int) -> None:
        raise Stalled(f"{node} exited by itself, with status {status}: {self.last_log_line(node)}")

    def beliefs(self) -> tuple[Belief, ...]:
        """Those that will be judged."""
        return tuple(self.terms.values())

    def history(self, scenario: str) -> History:
        return History(
            scenario=scenario,
            backend=self.deployment.backend,
            ttl=self.ttl,
            start=min(term.since for term in self.beliefs()),
            end=time.monotonic(),
            seed=self._seed,
            fenced=self._fenced,
            nodes=NODES,
            faults=tuple(self.faults),
            beliefs=self.beliefs(),
            writes=tuple(self.writes),
            date=today(),
            doubts=tuple(self.doubts),
        )

    # Watching and waiting.

    def say(self, text: str) -> None:
        self.listen()
        self._tell(text)

    def _tell(self, text: str) -> None:
        first = min((term.since for term in self.terms.values()), default=time.monotonic())
        self._say(time.monotonic() - first, text)

    def listen(self) -> None:
        for report in self.journal.news():
            if isinstance(report, ObservedWrite):
                self.writes.append(report)
            else:
                self.hear(report)

    def saw(self, belief: Belief) -> None:
        seen = self.terms.get((belief.node, belief.token))
        self.terms[belief.node, belief.token] = belief.joined(seen or belief)
        if not seen:
            self._tell(f"{belief.node} leads, with token {belief.token}")

    def idle(self) -> None:
        time.sleep(0.02)

    def wait(
        self, probe: Callable[[], T | None], what: str, *, longer: float = 0, limit: float = 0
    ) -> T:
        patience = limit or PATIENCE * self.ttl + _SLACK + longer
        deadline = time.monotonic() + patience
        while True:
            self.listen()
            if value := probe():
                return value
            for node in sorted(self._running):
                if (status := self.deployment.exit_status(node)) is not None:
                    self._running.remove(node)
                    self.exited(node, status)
            if time.monotonic() > deadline:
                raise Stalled(f"waited {patience:g} s in vain for {what}")
            self.idle()

    def last_log_line(self, node: str) -> str:
        return self.deployment.log(node).strip().rpartition("\n")[2] or "it logged nothing"

    def let_pass(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait(lambda: time.monotonic() >= end, "time to pass", longer=seconds)

    def leader(self) -> Belief:
        """The term that is seen to be active after this is called."""
        now = time.monotonic()
        return self.wait(
            lambda: next((term for term in self.terms.values() if term.until >= now), None),
            "a leader",
        )

    def standing(self) -> list[str]:
        time.sleep(0.1)
        try:
            return access.queue(self.deployment.url)
        except Unavailable:
            return []

    def queue(self) -> list[str]:
        """The candidates in their order, once all of them stand."""
        return self.wait(
            lambda: nodes if sorted(nodes := self.standing()) == list(NODES) else None,
            "all three candidates to stand",
            longer=_START_UP,
        )

    def settle(self) -> None:
        """Wait until all stand, and the leader has been at work for a while."""
        self.queue()
        # By chance, so that faults fall anywhere between two renewals.
        self.let_pass(self.ttl * self.random.uniform(1 / 6, 1 / 2))
        self.work()

    # Acting.

    def launch(self, node: str) -> None:
        self.deployment.launch(node, self.ttl, self._fenced)
        self._running.add(node)

    def kill(self, node: str) -> bool:
        """Whether this ended a live process."""
        self._running.discard(node)
        alive = self.deployment.exit_status(node) is None
        self.deployment.kill(node)
        self.release(node)
        return alive and self.deployment.exit_status(node) is not None

    def stop(self, *nodes: str, limit: float = 0) -> None:
        stopping = self._running.intersection(nodes)
        self._running -= stopping
        for node in stopping:
            self.deployment.terminate(node)
        self.wait(
            lambda: all(self.deployment.exit_status(node) is not None for node in stopping),
            f"{' and '.join(nodes)} to exit after SIGTERM",
            longer=_START_UP,
            limit=limit,
        )

    def shut_down(self, limit: float = 0) -> None:
        """Standbys first, so that stopping causes no failover of its own."""
        leader = self.leader().node
        self.stop(*(node for node in NODES if node != leader), limit=limit)
        self.stop(leader, limit=limit)

    def hand_over(self, target: str) -> float:
        try:
            return access.hand_over(self.deployment.url, self.election, target, PATIENCE * self.ttl)
        except CoordinatorError as error:
            raise Stalled(f"the handover to {target} failed: {error}") from None

    @contextmanager
    def frozen(self, node: str) -> Iterator[None]:
        self.deployment.freeze(node)
        try:
            yield
        finally:
            self.release(node)
            self.deployment.thaw(node)

    @contextmanager
    def fault(self, name: str, node: str | None, text: str) -> Iterator[Injection]:
        self.say(text)
        fault = Injection(time.monotonic())
        try:
            yield fault
        finally:
            self.faults.append(Fault(name, node, fault.start, time.monotonic(), fault.took_effect))
