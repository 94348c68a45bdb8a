"""A drill of a running deployment: one fault, watched through the store."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from coordinator._admin.names import require
from coordinator._admin.results import TermRecord
from coordinator._drills import urls
from coordinator._drills.checker import PATIENCE
from coordinator._drills.deployment import uninterrupted
from coordinator._drills.election_view import ElectionView, SeenRun, accounts
from coordinator._drills.observations import AffectedSlot, Fault, History, Unseen, today
from coordinator._drills.service_drill import IN_YOUR_DATA
from coordinator._drills.user_commands import Redactor, UserCheck, ending
from coordinator._errors import ConfigError, CoordinatorError
from coordinator._model import Leader, slot_text, some, to_ms
from coordinator._servers.sandbox import Errand, Sandbox

LATE = 1.0
"""A run is late if its slot came before its term, or this many seconds before its start."""
_POLL = 0.05
_NOT_GRACEFUL = (None, "node lost", "lease lapsed", "ticket removed", "superseded")


@dataclass(frozen=True, slots=True, repr=False)
class LivePlan:
    url: str
    election: str
    ttl: float
    inject: str | None
    heal: str | None
    check: str | None
    max_failover: float | None
    timeout: float
    """Seconds for a drain, and for each of the operator's commands."""


class LiveDrill:
    def __init__(self, plan: LivePlan, say: Callable[[float, str], None]) -> None:
        self._plan, self._say = plan, say
        self._redact = Redactor([plan.url, plan.inject or "", plan.heal or "", plan.check or ""])
        self._view = ElectionView(plan.url, plan.election, plan.ttl, create=False)
        self._start = time.monotonic()
        self._doubts: list[str] = []
        self._notes: list[str] = []

    def close(self) -> None:
        self._view.close()

    def leader(self) -> Leader:
        """Refuses unless somebody leads, and another node could take over."""
        view, election = self._view, self._plan.election
        view.ask(lambda client: require(client, election))
        view.look()
        if not view.leader:
            raise ConfigError(f"nobody leads election {election!r}, so nothing was done")
        if set(view.candidates) == {view.leader.node}:
            raise ConfigError(
                f"election {election!r} has no standby, so a drill would be an outage: start "
                f"another node beside {view.leader.node!r}. Nothing was done"
            )
        return view.leader

    def describe(self, old: Leader) -> list[str]:
        plan, others = self._plan, [node for node in self._view.candidates if node != old.node]
        steps = [f"ask {old.node} to finish its runs and hand over to {others[0]}"]
        if plan.inject:
            steps = [f"run, with COORDINATOR_LEADER={old.node}: {plan.inject}"]
        steps.append("watch the store until another node leads")
        steps += [f"run, even after Ctrl-C: {plan.heal}"] * bool(plan.heal)
        steps += [f"run, before and after all that: {plan.check}"] * bool(plan.check)
        head = (
            f"Election {plan.election!r} on {self._view.client.store.where} is live: {old.node} "
            f"leads, with {some(others)} standing by. This drill will"
        )
        return [head, *(f"  - {self._redact.command(step)}" for step in steps)]

    def run(self, old: Leader) -> History:
        plan, view = self._plan, self._view
        told = {"COORDINATOR_LEADER": old.node, "COORDINATOR_ELECTION": plan.election}
        with Sandbox() as sandbox:
            check = plan.check and UserCheck(plan.check, told, plan.timeout, sandbox, self._redact)
            if check:
                check.before_any_fault(self._look)
            view.terms.clear()
            if self.leader() != old:
                raise ConfigError("leadership has moved meanwhile, so nothing was done: try again")
            began, defined = view.client.wall_ms(), view.tasks()
            # Slots that are open or overdue already may be hit by the fault too.
            owed = [run.slot for task in defined for run in task.running]
            owed += [task.next for task in defined if task.next and not task.paused]
            earliest = min([began, *map(to_ms, owed)])
            over = {r.run for r in view.history(earliest)[1] if r.final and (r.until or 0) < began}
            view.look()
            self._start, nodes = view.terms[old.token].since, len(view.candidates)
            fault = self._inject(old, told) if plan.inject else self._hand_over(old)
            self._let_recover(nodes)
            if check:
                self._tell(f"your check {check.run('at the end', self._look).summary}")
        terms, every = view.history(earliest, plan.timeout)
        tasks, slots = accounts(every, view.tasks())
        runs = [run for run in every if run.run not in over or (run.until or 0) >= began]
        unseen = [Unseen(2, IN_YOUR_DATA), Unseen(5, IN_YOUR_DATA)]
        unseen.append(Unseen(3, "the store does not show what a node believes"))
        unseen += [Unseen(4, "no slot ended during the drill")] * (not tasks)
        return History(
            scenario="live",
            backend=urls.backend_of(plan.url),
            ttl=plan.ttl,
            start=self._start,
            end=time.monotonic(),
            nodes=tuple(dict.fromkeys([old.node, *(term.node for term in view.terms.values())])),
            tasks=tasks,
            faults=(fault,),
            beliefs=tuple(view.terms.values()),
            attempts=tuple(
                run.as_attempt(run.node, self._start + max(0, run.started - began) / 1000)
                for run in every
                if run.started and not run.running
            ),
            slots=slots,
            date=today(),
            doubts=tuple(self._doubts),
            election=plan.election,
            task_names=tuple(sorted({run.task for run in runs})),
            unseen=tuple(unseen),
            checks=tuple(check.results if check else ()),
            affected=tuple(_affected(runs, old, terms)),
            leaderless=self._leaderless(old, fault, terms) if fault.took_effect else None,
            max_failover=plan.max_failover,
            notes=tuple(self._notes),
        )

    def _tell(self, text: str) -> None:
        # A terminal that has gone must not keep the fault from being healed.
        with suppress(OSError):
            self._say(time.monotonic() - self._start, text)

    def _look(self) -> None:
        time.sleep(_POLL)
        known = len(self._view.terms)
        # Whatever the fault has done to the store, an error here must not cut --heal short.
        with suppress(CoordinatorError):
            self._view.look(2)
        if (leader := self._view.leader) and len(self._view.terms) > known:
            self._tell(f"{leader.node} leads, with token {leader.token}")

    def _watch(self, done: Callable[[], object], limit: float) -> bool:
        deadline = time.monotonic() + limit
        while not done():
            if time.monotonic() > deadline:
                return False
            self._look()
        return True

    def _hand_over(self, old: Leader) -> Fault:
        self._tell(f"{old.node} is asked to hand over")
        start, limit = time.monotonic(), self._plan.timeout + PATIENCE * self._plan.ttl
        request = self._view.hand_over(limit)
        self._watch(request.done, 2 * limit)
        try:
            request.result()
        except CoordinatorError as error:
            self._doubts.append(f"the handover failed: {error}")
        end = time.monotonic()
        self._look()
        return Fault("handover", old.node, start, end, self._view.leader != old)

    def _inject(self, old: Leader, told: dict[str, str]) -> Fault:
        plan, view = self._plan, self._view
        assert plan.inject

        def decided() -> bool:
            """An outage is not made to last once it has failed the drill."""
            if view.leader:
                return view.leader != old
            return time.monotonic() > view.terms[old.token].until + (
                plan.max_failover or plan.timeout
            )

        with self._healing(told) as sandbox:
            start = time.monotonic()
            if self._command("--inject", plan.inject, told, sandbox):
                limit = max(plan.max_failover or 0, PATIENCE * plan.ttl)
                self._watch(decided, limit)
            took_effect = view.leader != old
        return Fault("--inject", old.node, start, time.monotonic(), took_effect)

    @contextmanager
    def _healing(self, told: dict[str, str]) -> Iterator[Sandbox]:
        """--heal runs however the block ends, and even if the drill is killed."""
        heal = self._plan.heal
        with Sandbox(
            if_orphaned=Errand(["/bin/sh", "-c", heal], told) if heal else None
        ) as sandbox:
            try:
                yield sandbox
            finally:
                if heal:
                    with uninterrupted():
                        self._command("--heal", heal, told, sandbox)

    def _command(self, flag: str, command: str, told: dict[str, str], sandbox: Sandbox) -> bool:
        """It has its own session: Ctrl-C does not reach it, and a node that it starts lives on."""
        self._tell(f"running {flag}")
        log = sandbox.folder / flag
        with log.open("wb") as output:
            process = subprocess.Popen(
                ["/bin/sh", "-c", command],
                env=os.environ | told,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            ended = self._watch(lambda: process.poll() is not None, self._plan.timeout)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        if status := process.wait():
            problem = f"did not end within {self._plan.timeout:g} s (--timeout)"
            problem = f"exited with status {status}" if ended else problem
            advice = ", so the fault may still be in force" * (flag == "--heal")
            self._doubts.append(f"{flag} {problem}{advice}. {ending(self._redact.tail(log))}")
            self._tell(self._doubts[-1])
        return not status

    def _let_recover(self, nodes: int) -> None:
        """Wait for a leader, for the slots that it owes, and for the harmed node to stand again."""
        view, ttl = self._view, self._plan.ttl
        calm = time.monotonic()

        def leads() -> bool:
            term = view.leader and view.terms[view.leader.token]
            return bool(term and (term.since >= calm or term.until >= calm + ttl))

        if not self._watch(leads, (PATIENCE + 1) * ttl):
            return
        now = datetime.now(UTC)

        def owed() -> list[str]:
            time.sleep(0.25)
            return [
                task.name
                for task in view.tasks()
                if any(run.attempt != 1 for run in task.running)
                or (task.next and task.next <= now and not task.paused)
            ]

        if not self._watch(lambda: not owed(), 2 * ttl):
            self._notes.append(f"Still catching up when the drill ended: {some(owed())}.")
        if not self._watch(lambda: len(view.candidates) >= nodes, 2 * ttl * bool(self._plan.heal)):
            self._notes.append(
                f"Candidates: {nodes} before the drill, and {len(view.candidates)} after it."
            )

    def _leaderless(self, old: Leader, fault: Fault, terms: Iterable[TermRecord]) -> float:
        """An upper bound. The store cannot see a leader die, so that counts from the fault."""
        reason = next((term.reason for term in terms if term.token == old.token), None)
        since = fault.start if reason in _NOT_GRACEFUL else self._view.terms[old.token].until
        later = (term.since for token, term in self._view.terms.items() if token != old.token)
        return min(later, default=time.monotonic()) - since


def _affected(
    runs: list[SeenRun], old: Leader, terms: Iterable[TermRecord]
) -> Iterator[AffectedSlot]:
    began = {term.token: to_ms(term.began) for term in terms}
    for run in runs:
        slot, late = slot_text(run.slot), ((run.started or 0) - run.slot) / 1000
        if run.outcome == "skipped":
            until = f" to {slot_text(run.until)}" if run.until and run.until != run.slot else ""
            yield AffectedSlot(run.task, slot + until, "skipped", run.error or "")
        elif run.outcome == "interrupted" and run.final:
            yield AffectedSlot(run.task, slot, "interrupted", "it has no attempt left")
        elif run.token != old.token and run.attempt != 1:
            detail = f"attempt {run.attempt} on {run.node}: {run.outcome}"
            yield AffectedSlot(run.task, slot, "rerun", detail)
        elif run.token != old.token and (late >= LATE or run.slot < began.get(run.token, 0)):
            yield AffectedSlot(run.task, slot, "late", f"by {late:.2f} s, on {run.node}")
