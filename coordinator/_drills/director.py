"""What scenarios are written with: it follows the candidates' reports and records the faults."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from coordinator._drills import access
from coordinator._drills.bank import SAVINGS, Bank
from coordinator._drills.checker import PATIENCE
from coordinator._drills.history import Attempt, Belief, Fault, Write
from coordinator._drills.journal import Caught, Journal, Point
from coordinator._drills.stage import NODES, Stage
from coordinator._errors import CoordinatorError, Unavailable

T = TypeVar("T")

# Seconds added for a busy machine: to every wait, and again where Python has to start or exit.
_SLACK, _START_UP = 20, 90


class Stalled(Exception):
    """What a scenario waited for did not come."""


@dataclass(slots=True)
class Injection:
    """A fault in progress. It counts only if the scenario sees it take effect."""

    start: float
    took_effect: bool = False


class Director:
    def __init__(
        self,
        stage: Stage,
        bank: Bank,
        ttl: float,
        fenced: bool,
        seed: int,
        say: Callable[[str], None],
    ) -> None:
        self.stage, self.ttl = stage, ttl
        self.random = random.Random(seed)
        self.faults: list[Fault] = []
        self.terms: dict[tuple[str, int], Belief] = {}
        self.attempts: dict[tuple[str, float], Attempt] = {}
        self.writes: list[Write] = []
        self._bank, self._fenced, self._say = bank, fenced, say
        self._journal = Journal(stage.folder)
        self._caught: list[Caught] = []
        self._returned: list[Attempt] = []
        self._running: set[str] = set()

    def say(self, text: str) -> None:
        self.listen()
        self._say(text)

    def listen(self) -> None:
        for report in self._journal.news():
            match report:
                case Belief(node, token, since, until):
                    seen = self.terms.get((node, token), report)
                    self.terms[node, token] = replace(
                        seen, since=min(seen.since, since), until=max(seen.until, until)
                    )
                    if seen is report:
                        self._say(f"{node} leads, with token {token}")
                case Attempt():
                    self.attempts[report.node, report.start] = report
                    if report.returned:
                        self._returned.append(report)
                case Write():
                    self.writes.append(report)
                case Caught():
                    self._caught.append(report)

    def wait(self, probe: Callable[[], T | None], what: str, *, longer: float = 0) -> T:
        patience = PATIENCE * self.ttl + _SLACK + longer
        deadline = time.monotonic() + patience
        while True:
            self.listen()
            if value := probe():
                return value
            for node in sorted(self._running):
                if (status := self.stage.exit_status(node)) is not None:
                    self._running.remove(node)
                    last = self.last_words(node)
                    raise Stalled(f"{node} exited by itself, with status {status}: {last}")
            if time.monotonic() > deadline:
                raise Stalled(f"waited {patience:g} s in vain for {what}")
            time.sleep(0.02)

    def last_words(self, node: str) -> str:
        return self.stage.log(node).strip().rpartition("\n")[2] or "it logged nothing"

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

    def successor(self, old: int, *, transfers: int = 1) -> Attempt:
        """Wait until terms after the one with the token `old` have done some work."""

        def done() -> Attempt | None:
            later = [attempt for attempt in self._returned if attempt.token > old]
            return later[-1] if len(later) >= transfers else None

        return self.wait(done, f"a successor to token {old} to make a transfer")

    def rerun(self, caught: Caught) -> None:
        """Wait until somebody has finished the transfer in which a leader was caught."""
        key = [a.key for a in self.attempts.values() if a.token == caught.token][-1]
        self.wait(
            lambda: any(attempt.key == key for attempt in self._returned),
            f"a successor to finish {caught.node}'s transfer",
        )

    def last_transfer(self) -> Attempt | None:
        return self._returned[-1] if self._returned else None

    def queue(self) -> list[str]:
        """The candidates in their order, once all of them stand."""

        def whole() -> list[str] | None:
            try:
                nodes = access.queue(self.stage.url)
            except Unavailable:
                nodes = []
            if sorted(nodes) == list(NODES):
                return nodes
            time.sleep(0.2)
            return None

        return self.wait(whole, "all three candidates to stand", longer=_START_UP)

    def settle(self) -> None:
        """Wait until all stand, and the leader has been at work for a while."""
        self.queue()
        # By chance, so that faults fall anywhere between two renewals.
        self.let_pass(self.ttl * self.random.uniform(1 / 6, 1 / 2))
        now = time.monotonic()
        self.wait(lambda: (last := self.last_transfer()) and last.start > now, "a transfer")

    def balance(self) -> int:
        return self._bank.balance(SAVINGS)

    def launch(self, node: str) -> None:
        self._journal.release(node)
        self.stage.launch(node, self.ttl, self._fenced)
        self._running.add(node)

    def kill(self, node: str) -> bool:
        """Whether this ended a live process."""
        self._running.discard(node)
        alive = self.stage.exit_status(node) is None
        self.stage.kill(node)
        return alive and self.stage.exit_status(node) is not None

    def stop(self, *nodes: str) -> None:
        stopping = self._running.intersection(nodes)
        self._running -= stopping
        for node in stopping:
            self.stage.terminate(node)
        self.wait(
            lambda: all(self.stage.exit_status(node) is not None for node in stopping),
            f"{' and '.join(nodes)} to exit after SIGTERM",
            longer=_START_UP,
        )

    def hand_over(self, target: str) -> float:
        try:
            return access.hand_over(self.stage.url, target, PATIENCE * self.ttl)
        except CoordinatorError as error:
            raise Stalled(f"the handover to {target} failed: {error}") from None

    def catch(self, point: Point) -> Caught:
        """Have the leader wait at `point` in its next transfer, until released."""
        self._caught.clear()
        self._journal.set_trap(point)
        try:
            return self.wait(lambda: self._caught, "the leader to begin a transfer")[0]
        finally:
            self._journal.clear_trap(point)

    def release(self, node: str) -> None:
        self._journal.release(node)

    def held_write(self, caught: Caught) -> Write:
        """What became of the write that a released leader was about to make."""

        def made() -> Write | None:
            return next(
                (w for w in self.writes if w.token == caught.token and w.end > caught.at), None
            )

        return self.wait(made, f"{caught.node} to try its write")

    def skew(self, node: str, seconds: float) -> None:
        self._journal.set_skew(node, seconds)

    def ahead_by(self, node: str) -> float:
        """How long before it was truly due the node's latest transfer began."""
        last = self.last_transfer()
        if not last or last.node != node:
            return 0
        return last.slot / 1000 - (time.time() - (time.monotonic() - last.start))

    @contextmanager
    def fault(self, name: str, node: str | None, story: str) -> Iterator[Injection]:
        self.say(story)
        fault = Injection(time.monotonic())
        try:
            yield fault
        finally:
            self.faults.append(Fault(name, node, fault.start, time.monotonic(), fault.took_effect))
