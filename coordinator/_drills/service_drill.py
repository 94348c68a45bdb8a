"""A drill of the user's own service: what each fault means for it, and the sweep."""

import time
from collections.abc import Callable
from dataclasses import replace

from coordinator._drills.causes import likely_cause
from coordinator._drills.deployment import NODES
from coordinator._drills.election_view import SeenRun, accounts
from coordinator._drills.harness import Stalled, Stopped
from coordinator._drills.journal import Point
from coordinator._drills.observations import Belief, Freeze, History, Unseen
from coordinator._drills.runs import TERM
from coordinator._drills.service import ServiceDeployment
from coordinator._drills.service_driver import FollowedRun, ServiceDriver, Step
from coordinator._model import slot_text

IN_YOUR_DATA = "this lies in your data, which only --check can judge"
_NOT_ATTACHED = "the drill could not attach to the service's Python"
_TRIES = 3


def _worst_step(followed: FollowedRun, point: Point) -> Step | None:
    """The first write, or for a pause inside a transaction, its commit."""
    steps = list(followed.steps.items())
    writes = [n for n, (_, request) in enumerate(steps) if request.has("write")]
    if point == "in-transaction":
        return next((s for s, r in steps[min(writes, default=0) :] if r.has("commit")), None)
    return steps[writes[0] if writes else len(steps) // 2][0] if steps else None


def _writes(followed: FollowedRun) -> bool:
    return any(request.has("write") for request in followed.steps.values())


class ServiceDrill(ServiceDriver):
    mid_run = "in the middle of a run"

    def __init__(
        self,
        deployment: ServiceDeployment,
        ttl: float,
        seed: int,
        say: Callable[[float, str], None],
    ) -> None:
        super().__init__(deployment, ttl, seed, say)
        self._check = deployment.new_check()
        self._clean: dict[str, FollowedRun] = {}
        """Each task's run before any fault."""
        self._task = TERM
        self._freezes: list[Freeze] = []
        self._met_write: dict[str, bool] = {}
        """For each task that a fault was aimed at, whether any met a run that wrote."""

    @property
    def _broke(self) -> bool:
        return bool(self._check and self._check.broke)

    def begin(self) -> None:
        self.start_copies()
        try:
            for task in self.find_tasks():
                self._clean[task] = self._run_cleanly(task)
        except Stalled as stall:
            node = self.copy_of(self.view.candidates[0]) if self.view.candidates else NODES[0]
            raise self.refusal(
                f"the command never ran a task: {stall} (--timeout)",
                node if node in NODES else NODES[0],
            ) from None
        self._task = max(
            self._clean, key=lambda t: (_writes(self._clean[t]), bool(self._clean[t].steps))
        )
        sent = {r.resource for run in self._clean.values() for r in run.steps.values()}
        if self.service.resources and not sent:
            self.doubts.append(
                "no run sent anything through a relay: the service must take the address of "
                f"what it writes to from {', '.join(r.variable for r in self.service.resources)}"
            )
        for resource in self.service.resources:
            if sent and resource.variable not in sent:
                self.note(f"The run before any fault sent nothing to {resource.variable}.")
        if self._check:
            self._check.before_any_fault(self.idle)
            self.say("your check passes before any fault")
        else:
            self.note("There was no --check, so nothing looked at your data.")

    def _run_cleanly(self, task: str) -> FollowedRun:
        followed = self.follow(task, lambda _: False)
        if followed.run.outcome == "failed":
            raise self.refusal(f"task {task!r} fails before any fault", followed.node)
        what, count = f"a run of {task}" if task else "the command", len(followed.steps)
        self.say(f"{what} sends {count} requests" if self.service.resources else f"{what} works")
        return followed

    # Runs.

    def _whole_run(self) -> SeenRun | None:
        if self._task == TERM:
            self.let_pass(self.ttl / 2)
            return None
        return self.follow(self._task, lambda _: False).run

    def work(self) -> None:
        self._whole_run()

    def last_work(self) -> None:
        if (run := self._whole_run()) and run.outcome == "failed":
            self.doubts.append(f"task {run.task} worked before the faults, and fails after them")
        if self._check and not self._check.broke:
            self.say(f"your check {self._check.run('at the end', self.idle).summary} at the end")

    def successor(self, old: int) -> None:
        self._work_after(old, set())

    def rerun(self, old: Stopped) -> None:
        self.successor(old.token)

    def _work_after(self, old: int, but: set[object]) -> tuple[SeenRun, bool]:
        """A later term's run, and whether it ended: it may wait for the old leader's locks."""

        def wanted(run: SeenRun) -> bool:
            return run.token > old and run.id not in but

        run = self.wait(
            lambda: self.runs.next(self._task, wanted, self.ttl, after=old),
            f"a successor to token {old} to start a run",
        )
        enough = self.runs.found_at[run.id] + self._clean[self._task].seconds + 0.75 * self.ttl
        self._wait_for_end(run, lambda: time.monotonic() > enough)
        return run, not self.runs.seen[run.id].running

    def _wait_for_end(self, run: SeenRun, enough: Callable[[], bool] = bool) -> None:
        self.wait(
            lambda: enough() or not self.runs.seen[run.id].running,
            f"{self.copy_of(run.node)}'s run to end",
            longer=self.service.timeout,
        )

    def ahead_by(self, node: str) -> float:
        if not self.reported:
            raise Stalled(f"{_NOT_ATTACHED}, and so cannot move its clock")
        if not (run := self._whole_run()):
            return self.journal.skew(node)
        found = time.time() - (time.monotonic() - self.runs.found_at[run.id])
        return run.started / 1000 - found if run.started and self.copy_of(run.node) == node else 0

    # Holding a request back.

    def break_at(self, point: Point) -> FollowedRun:
        clean = self._clean[self._task]
        if held := self._hold(clean, lambda followed: _worst_step(followed, point)):
            self._aimed_at(held)
            return held
        if point == "in-transaction":
            raise Stalled("no run sent a COMMIT that could be read: use gc-pause --sweep instead")
        if clean.steps:
            raise Stalled(f"{_TRIES} runs in a row did not send the request that was to be held")
        self.note("No request was held, so a short run may have ended before the fault met it.")
        return self.follow(self._task, None)

    def _aimed_at(self, followed: FollowedRun) -> None:
        self._met_write[self._task] = self._met_write.get(self._task) or _writes(followed)

    def _hold(
        self, latest: FollowedRun, choose: Callable[[FollowedRun], Step | None]
    ) -> FollowedRun | None:
        """Hold the step that `choose` finds in the latest whole run, when the next one takes it."""
        for _ in range(_TRIES):
            if not (step := choose(latest)):
                break
            if (latest := self.follow(self._task, step.__eq__)).held:
                return latest
        return None

    def late_write(self, old: Stopped) -> None:
        """Its task may go on writing, so wait until it is silent for longer than a run ever is."""
        clean, start = self._clean[self._task], time.monotonic()
        margin = max(0.3, self.ttl / 4)

        def silent() -> bool:
            last = max(
                (r.delivered or 0 for r in self.traffic.since(start, old.node)), default=start
            )
            return (
                time.monotonic() > min(last + clean.longest_silence, start + clean.seconds) + margin
            )

        self.release(old.node)
        self.wait(silent, f"{old.node} to fall silent", longer=clean.seconds)

    def pause(self, point: Point) -> None:
        if self._broke:
            return
        if self.service.sweep:
            self._sweep()
        else:
            self._freeze(self.break_at(point))

    def _sweep(self) -> None:
        done: set[Step] = set()
        for task, clean in self._clean.items():
            self._task = task
            done.clear()
            while clean.steps:
                followed = self.follow(self._task, lambda step: step not in done)
                last = not followed.held
                # A leader can also freeze with all its work done, before that is recorded.
                if not (held := self._hold(followed, _last_step) if last else followed):
                    self._met_write.setdefault(task, False)
                    self.note("Runs differ too much for a freeze after the last request.")
                    break
                if len(self._freezes) == self.service.max_freezes:
                    self.release(held.node)
                    if any(self._met_write.values()):  # The note tells of what is left.
                        self._met_write[task] = True
                    else:
                        self._met_write = dict.fromkeys(self._clean, False)
                    self.note(
                        f"The sweep stopped at --max-freezes {self.service.max_freezes}, so it did "
                        "not try every request."
                    )
                    return
                self._aimed_at(held)
                done.update(held.steps)
                left = len(clean.steps) + 1 - len(done)
                self.say(
                    f"freeze {len(self._freezes) + 1}"
                    + f", about {left} to go" * (left > 0 and not last)
                )
                self._freeze(held, delivered=last)
                if self._broke:
                    return
                if last:
                    break

    def _freeze(self, old: FollowedRun, *, delivered: bool = False) -> None:
        node, held, run = old.node, old.held, old.run
        freeze = Freeze(
            node=node,
            token=run.token,
            task=run.task,
            slot=slot_text(run.slot) if run.task else "",
            request=len(old.steps),
            resource=held.resource if held else "",
            statement=held.text if held else "",
            delivered=delivered,
            successor="",
            seconds=0,
        )
        text = f"{node} is frozen (SIGSTOP) {freeze.moment if held else self.mid_run}"
        with self.fault("frozen", node, text) as fault:
            with self.frozen(node):
                if delivered:
                    self.release(node)
                new = self._let_successor_work(run)
                self.release(node)
                time.sleep(0.05)
            self.late_write(old)
            fault.took_effect = True
        self.wait(
            lambda: node in self.standing(), f"{node} to stand again", longer=self.service.timeout
        )
        self._wait_for_end(new)
        successor = self.copy_of(new.node)
        freeze = replace(freeze, successor=successor, seconds=time.monotonic() - fault.start)
        if not held:
            return
        if self._check:
            result = self._check.run(f"after freeze {len(self._freezes) + 1}", self.idle)
            self.say(f"{node} has woken, and your check {result.summary}")
            sent = (self.traffic.since(old.began, node), self.traffic.since(fault.start, successor))
            cause = likely_cause(*sent, self.view.terms[new.token].since) if result.broke else ""
            freeze = replace(freeze, check=result, cause=cause)
        self._freezes.append(freeze)

    def _let_successor_work(self, old: SeenRun) -> SeenRun:
        """The rerun shows a repeated write. Only a later run shows one that overwrites."""
        new, ended = self._work_after(old.token, set())
        if not ended:
            self.say(
                f"{self.copy_of(new.node)}'s run is held up, perhaps by the frozen one's locks"
            )
        elif old.task and self._clean[old.task].seconds < self.ttl / 2:
            new, _ = self._work_after(old.token, {new.id})
        return new

    # The result.

    def _attached(self) -> bool:
        return self.view.terms.keys() <= self.reported.keys()

    def beliefs(self) -> tuple[Belief, ...]:
        return tuple(self.reported.values()) if self._attached() else super().beliefs()

    def history(self, scenario: str) -> History:
        _, runs = self.view.history(None)
        tasks, slots = accounts(runs, self.view.tasks())
        unseen = [Unseen(2, IN_YOUR_DATA), Unseen(5, IN_YOUR_DATA)]
        if not self._attached():
            unseen.append(Unseen(3, _NOT_ATTACHED))
        if TERM in self._clean:
            unseen.append(Unseen(4, "`coordinator run` has no slots"))
        self.doubts += [
            f"the first run of {task or 'the command'} wrote, and no fault met a write: give every "
            "run work to do" + ", or raise --max-freezes" * self.service.sweep
            for task, met in self._met_write.items()
            if not met and _writes(self._clean[task]) and not self._broke
        ]
        now = time.monotonic()
        return replace(
            super().history(scenario),
            election=self.election,
            task_names=tuple(task for task in self._clean if task),
            tasks=tasks,
            slots=slots,
            attempts=tuple(
                run.as_attempt(self.copy_of(run.node), self.runs.found_at.get(run.id, now))
                for run in runs
                if run.attempt and not run.running
            ),
            unseen=tuple(unseen),
            checks=tuple(self._check.results if self._check else ()),
            freezes=tuple(self._freezes),
            notes=tuple(self.notes),
        )


def _last_step(followed: FollowedRun) -> Step | None:
    return next(reversed(followed.steps), None)
