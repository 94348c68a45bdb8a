"""One node of the simulated service. It uses the public interface, and notes what it sees."""

from contextlib import contextmanager, suppress
from dataclasses import replace

from coordinator import Conflict, CoordinatorError, StaleToken, Unavailable
from coordinator._drills.observations import Attempt, LedgerEntry, ObservedWrite
from coordinator._model import to_ms
from coordinator.testing._cluster import VirtualAioCoordinator
from coordinator.testing._process import Process
from tests.simulation.banks import CardDeclined
from tests.simulation.network import BadLink

STEPS = ("debit", "credit")
TRANSFER_EVERY, AUDIT_EVERY = 3, 5


class Declined(Exception):
    """Fails a run for good."""


class Node:
    def __init__(self, simulation, name):
        self.sim, self.name, self.ttl = simulation, name, simulation.ttl
        self.world, self.random = simulation.world, simulation.world.random
        self.trace = simulation.trace and (lambda text: simulation.trace(f"{name} {text}"))
        # Belief ends a tenth early, so it is safe on any clock that is less slow than that.
        self.process = Process(self.world, rate=self.random.choice((0.905, 0.98, 1, 1.02, 1.1)))
        self.process.clock.skew = self.world.now * (1 - self.process.clock.rate)
        self.skewed = False
        self.cordoned_from_start = name in simulation.cordoned()
        self.audit_every = simulation.audit_every
        link = BadLink(self.process, simulation.store, self.ttl, self.trace)
        self.teller = simulation.bank and simulation.bank.connect(self)
        self.links = [link, self.teller.link] if self.teller and self.teller.link else [link]
        self.co = VirtualAioCoordinator(link, node=name, ttl=self.ttl, drain=simulation.drain)
        self.co._client.events.listeners.append(self._heard)
        self.stand()

    def stand(self):
        sim, fences = self.sim, [self.teller.fence] if self.teller else []
        if sim.sharded:
            self.election = self.co.shards("bank", 2, fences=fences)[0]
        else:
            priority = self.random.choice(sim.priorities)
            self.election = self.co.election("bank", fences=fences, priority=priority)
        self.election.on_elected(self.elected)
        self.election.task(every=TRANSFER_EVERY, **sim.options["transfer"])(self.transfer)
        self.election.task(every=self.audit_every, **sim.options["audit"])(self.audit)

    def spawn(self, work):
        """Do something as the service would, expecting only the library's own errors."""

        async def do():
            with suppress(CoordinatorError, TimeoutError):
                await work()

        if not self.process.dead:
            self.process.app_loop.create_task(do())

    async def elected(self, term):
        with suppress(Unavailable):
            await self._sign(term)

    async def transfer(self, run):
        with self._attempt(run, "transfer") as slot:
            # Decided by the slot, since a replay must get as far as the first pass did.
            fails_after = (*STEPS, None, None, None, None, None)[hash((self.sim.seed, slot)) % 7]
            for step in STEPS:
                if self.teller:
                    await self._step(run, step)
                    if step == STEPS[0] and self.sim.branching:
                        await self._pay(run, slot)
                if step == fails_after:
                    raise Declined
                await run.sleep(0.2)

    async def _pay(self, run, slot):
        """A fee that each attempt pays once, and then a step that may fail, and its fallback."""
        fee = [self.name, run.token, "write", f"{run.key}#{run.attempt}", "fee"]
        if slot % 2000:
            await self.teller.write(run, LedgerEntry(*fee))
        else:
            await run.term.state.put(f"{slot}-{run.attempt}-signed", fee)
        try:
            await self._step(run, "card", declines=self.random.random() < 0.5)
        except CardDeclined:
            await self._step(run, "wallet")

    async def _step(self, run, step, declines=False):
        with self._write(run.token, run.key, step):
            await self.teller.once(
                run, LedgerEntry(self.name, run.token, "write", run.key, step), declines
            )

    async def audit(self, run):
        with self._attempt(run, "audit"):
            if self.world.now < self.sim.storm and self.random.random() < 0.3:
                await run.sleep(self.random.uniform(0, 2 * self.ttl))
            await self._sign(run.term)
            if self.random.random() < 0.3:
                raise Declined

    async def tally(self):
        mark = f"update-{next(self.world.count)}"
        try:
            with self._write(0, mark, "update"):
                await self.co.state.update("tally", lambda marks: [*(marks or ()), mark])
        except Conflict:
            self.sim.conflicts.append(mark)

    async def _sign(self, term):
        with self._write(term.token):
            # A key of its own, so that the ticket alone stops a stale write, and no version does.
            await term.state.put(f"{self.name}-signed", [self.name, term.token])
        if self.teller:
            with self._write(term.token):
                await self.teller.write(term, LedgerEntry(self.name, term.token))

    @contextmanager
    def _attempt(self, run, task):
        attempts, slot, returned = self.sim.attempts, to_ms(run.scheduled_at), False
        if run.attempt > self.sim.options[task]["attempts"]:
            self.sim.problems.append(f"{self.name} made attempt {run.attempt} at {run.key}")
        if not run.key.endswith("Z"):
            task += " (triggered)"  # No slot of the schedule, though its effects count.
        # Another node's clock may have brought the slot that an operator runs again.
        elif run.attempt == 1 and not (
            self.skewed or run._run.steps.replaying or slot in self.sim.reruns
        ):
            early = slot / 1000 - self.process.wall()
            if early > 0.001:
                self.sim.problems.append(f"{self.name} began {run.key} {early:.3f} s early")
        attempt = Attempt(self.name, run.token, task, slot, run.key, run.attempt, self.world.now)
        index = len(attempts)
        attempts.append(attempt)
        try:
            yield slot
            returned = True
        except self.sim.options[task.split()[0]]["retry_on"]:
            self.sim.retried.add(run.key)
            raise
        finally:
            if not self.process.dead:
                attempts[index] = replace(attempt, end=self.world.now, returned=returned)

    @contextmanager
    def _write(self, token, run="", step=""):
        start, outcome = self.world.now, "failed"
        try:
            yield
            outcome = "accepted"
        except StaleToken:
            outcome = "refused"
            raise
        finally:
            self.sim.writes.append(
                ObservedWrite(self.name, token, start, self.world.now, outcome, run, step)
            )

    def _heard(self, event, fields):
        if self.process.dead:
            return
        if self.trace:
            self.trace(f"{event} {dict(fields)}")
        if event == "joined" and self.cordoned_from_start and not self.sim.store.uncordoned:
            self.sim.problems.append(f"{self.name} joined despite a cordon")
        elif event == "term began":
            self.sim.look()
            self.world.after(1e-6, self.sim.look)
        elif event == "cannot undo yet" and fields["task"] == "audit":
            # Only a run that another term began might have had a step.
            first = (fields["run"], 1, self.election._candidate.term.stamp.token)
            if any((each.key, each.number, each.token) == first for each in self.sim.attempts):
                self.sim.problems.append(f"{fields['run']} took no step, and waits for the bank")
        elif event in ("internal error", "cannot stand", "cannot schedule", "callback failed"):
            self.sim.problems.append(f"{self.name}: {event}: {fields['error']}")
