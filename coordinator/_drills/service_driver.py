"""Drives the user's service from outside: starts its copies, and steps through its runs."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeAlias

from coordinator._admin import reports
from coordinator._drills.deployment import NODES
from coordinator._drills.election_view import ElectionView, SeenRun
from coordinator._drills.harness import Drill, Injection, Stalled
from coordinator._drills.journal import Attached, Report
from coordinator._drills.observations import Belief
from coordinator._drills.runs import TERM, RunFollower
from coordinator._drills.service import ServiceDeployment
from coordinator._drills.traffic import Request
from coordinator._drills.user_commands import ending
from coordinator._errors import ConfigError
from coordinator._model import some

Step: TypeAlias = tuple[str, int]
"""A request's shape, and how many of that shape the run has sent, counting this one.

A plain count would not do: a node with a cold connection sends more than one with a warm one.
"""

MAX_TASKS = 10
_GRACE = 3.0
"""Seconds for a command to get from one election to the next, or to its first request."""
_MAX_UNREADABLE = 8


@dataclass(slots=True)
class FollowedRun:
    run: SeenRun
    node: str
    began: float
    steps: dict[Step, Request] = field(default_factory=dict)
    held: Request | None = None
    seconds: float = 0.0

    @property
    def token(self) -> int:
        return self.run.token

    @property
    def longest_silence(self) -> float:
        times = [request.delivered or self.began for request in self.steps.values()]
        return max(b - a for a, b in pairwise([self.began, *times, self.began + self.seconds]))


class ServiceDriver(Drill):
    deployment: ServiceDeployment
    clean_exits = (0, 143)

    def __init__(
        self,
        deployment: ServiceDeployment,
        ttl: float,
        seed: int,
        say: Callable[[float, str], None],
    ) -> None:
        super().__init__(deployment, ttl, True, seed, say)
        self.service, self.traffic = deployment.service, deployment.traffic
        self.election = self.service.election
        self.view = ElectionView(deployment.url, self.election, 10, create=True)
        self.runs = RunFollower(self.view, self._term_is_young)
        self.notes: list[str] = []
        self.reported: dict[int, Belief] = {}
        """By token, what the copies themselves believed, if `attach` could be loaded."""
        self._copies: dict[str, str] = {}
        self._held: dict[str, Request] = {}
        self._harmed: set[str] | None = None

    def close(self) -> None:
        self.view.close()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def copy_of(self, name: str) -> str:
        if name not in self._copies and (node := self.deployment.copy_of(name)):
            self._copies[name] = node
        return self._copies.get(name, name)

    def hear(self, report: Report) -> None:
        match report:
            case Belief():
                self.reported[report.token] = report.joined(self.reported.get(report.token, report))
            case Attached(ttl) if ttl != self.ttl:
                self.note(
                    f"The service does not take its TTL from COORDINATOR_TTL: it has {ttl:g} s."
                )
                self.ttl = ttl

    def listen(self) -> None:
        super().listen()
        self.runs.look_if_due()
        for term in self.view.terms.values():
            self.saw(Belief(self.copy_of(term.node), term.token, term.since, term.until))

    def idle(self) -> None:
        self.traffic.arrived.wait(0.03)

    def standing(self) -> list[str]:
        self.runs.look_if_due()
        return list(dict.fromkeys(map(self.copy_of, self.view.candidates)))

    def queue(self) -> list[str]:
        self.runs.look()
        return super().queue()

    def hand_over(self, target: str) -> float:
        names = [name for name in self.view.candidates if self.copy_of(name) == target]
        return super().hand_over(names[0] if names else target)

    @contextmanager
    def fault(self, name: str, node: str | None, text: str) -> Iterator[Injection]:
        self._harmed = {*(self._harmed or ()), *([node] if node else NODES)}
        with super().fault(name, node, text) as fault:
            yield fault

    def exited(self, node: str, status: int) -> None:
        """Many services exit when they lose their term, and count on being started again."""
        if self._harmed is None:
            raise self.refusal(f"copy {node} of the command exited with status {status}", node)
        if node not in self._harmed:
            super().exited(node, status)
        self._harmed.remove(node)
        self.note(f"{node} exited after a fault, with status {status}, and was started again.")
        self.launch(node)

    def shut_down(self, limit: float = 10) -> None:
        """The drill is over, so a copy that is slow to exit is killed, and that is no finding."""
        with suppress(Stalled):
            super().shut_down(limit)

    def refusal(self, problem: str, node: str) -> ConfigError:
        return ConfigError(f"{problem}. {ending(self.deployment.log(node))}")

    def start_copies(self) -> None:
        """The first starts alone, since three might race to create the same tables."""
        for nodes in (NODES[:1], NODES[1:]):
            for node in nodes:
                self.launch(node)
            for node in nodes:
                self._see_join(node)

    def _see_join(self, node: str) -> None:
        elsewhere: list[str] = []
        next_look = 0.0

        def joined() -> bool:
            nonlocal elsewhere, next_look
            if node in self.standing():
                return True
            if time.monotonic() >= next_look:
                before, elsewhere = elsewhere, self.view.ask(reports.election_names)
                next_look = time.monotonic() + _GRACE * (2 if elsewhere else 0.2)
                if before and before == elsewhere and self.election not in elsewhere:
                    raise self.refusal(
                        f"the command joined election {some(elsewhere)}, and not "
                        f"{self.election!r}: correct --election",
                        node,
                    )
            return False

        try:
            self.wait(joined, "", limit=self.service.timeout)
        except Stalled:
            names = [name for name in self.standing() if name not in NODES]
            advice = (
                f"Some candidate is called {names[0]!r}: pass COORDINATOR_NODE as node="
                if names
                else "It must take its store from COORDINATOR_URL"
            )
            raise self.refusal(
                f"copy {node} of the command did not join election {self.election!r} within "
                f"{self.service.timeout:g} s (--timeout). {advice}",
                node,
            ) from None

    def find_tasks(self) -> list[str]:
        """Raises `Stalled` if nobody leads, or no task turns up."""

        def defined() -> list[str] | None:
            time.sleep(0.1)
            tasks = self.view.tasks()
            if not all(task.schedule for task in tasks):
                return None
            return [task.name for task in tasks if task.schedule != "each term"]

        limit, chosen = self.service.timeout, self.service.task
        self.wait(lambda: self.view.leader, "a copy to lead", limit=limit)
        if self.deployment.is_coordinator_run() and not chosen:
            return [TERM]
        tasks = self.wait(defined, f"a task to be defined in {self.election!r}", limit=limit)
        if chosen not in tasks and (chosen or len(tasks) > MAX_TASKS):
            problem = f"no task {chosen!r}" if chosen else f"over {MAX_TASKS} tasks"
            raise ConfigError(f"the service has {problem}: give --task one of {some(tasks)}")
        return [chosen] if chosen else tasks

    def _term_is_young(self, token: int) -> bool:
        """A command's run has no end, so half a TTL from its first request stands for one."""
        term = self.view.terms[token]
        sent = self.traffic.since(term.since, self.copy_of(term.node))
        first = sent[0].delivered if sent else None
        start = first or term.since + 3 * _GRACE * bool(self.service.resources)
        return time.monotonic() < start + self.ttl / 2

    def follow(self, task: str, hold: Callable[[Step], bool] | None) -> FollowedRun:
        """Follow the task's next run to its end, or to the first request that `hold` picks.

        With no `hold`, return as soon as it has begun. A run is in the store before it sends
        anything, so looking there while a request waits tells exactly whether a run sent it.
        """
        followed: FollowedRun | None = None
        counts = Counter[str]()

        def step_of(request: Request) -> Step:
            count = counts[request.shape] + 1
            if task == TERM:  # A command repeats itself for ever.
                count = 1 if request.text else min(count, _MAX_UNREADABLE)
            return request.shape, count

        def probe() -> FollowedRun | None:
            nonlocal followed
            request = self.traffic.take()
            if request and (not followed or (hold and hold(step_of(request)))):
                self.runs.look()
            if not followed and (run := self.runs.next(task, fresh, self.ttl)):
                followed = FollowedRun(run, self.copy_of(run.node), self.runs.found_at[run.id])
            if followed:
                followed.run = self.runs.seen[followed.run.id]
                followed.seconds = time.monotonic() - followed.began
            if request and followed and followed.run.running and followed.node == request.node:
                step = step_of(request)
                counts[request.shape] += 1
                followed.steps.setdefault(step, request)
                if hold and hold(step):
                    followed.held = self._held[request.node] = request
                    return followed
            if request:
                request.release()
            return followed if followed and not (hold and followed.run.running) else None

        def fresh(run: SeenRun) -> bool:
            return run.attempt == 1 and run.id not in known

        self.traffic.step(True)
        try:
            self.runs.look()
            known = set(self.runs.seen)
            what = f"a run of {task!r} to start and end" if task else "the next term"
            return self.wait(
                probe, what, limit=self.service.timeout + 2 * self.ttl * bool(self.faults)
            )
        finally:
            self.traffic.step(False)

    def release(self, node: str) -> None:
        if request := self._held.pop(node, None):
            request.release()
