"""What goes wrong. Each fault lasts a chosen time, and may strike between any two steps."""

import asyncio
from contextlib import suppress
from functools import partial

from coordinator import CoordinatorError
from coordinator._drills.history import Fault
from coordinator._operator import controls

REQUESTS = ("grant", "renew", "revoke", "join", "places", "leave", "raise_to", "control", "state")
WRITES = ("tasks", "term-state", "write", "take", "abort", "undo")


class Nemesis:
    def __init__(self, simulation):
        self.sim, self.world, self.random = simulation, simulation.world, simulation.world.random
        self.faults = []
        ambushes = (self.freeze, self.freeze, self.partition, self.crash, self.bad_weather)
        requests = (self.handover, self.handover, self.resign, self.leave, self.restart)
        # Leaving kinds out makes the rest meet more often than an even mix ever would.
        self._ambushes = self.random.sample(ambushes, self.random.randint(2, 5))
        operations = (self.pause, self.trigger, self.token_floor)
        others = (*requests, *operations, self.outage, self.skew, self.updates)
        self._others = self.random.sample(others, self.random.randint(2, 6))

    def wait_for_calm(self):
        self.world.run(self.sim.storm)
        while (left := self._last_trouble() - self.world.now) > 0:
            self.world.run(left + 0.02)
        self.faults.append(Fault("storm", None, 0, self.world.now, took_effect=True))

    def _last_trouble(self):
        late = [link.last_late for node in self.sim.everybody for link in node.links]
        return max(*late, *(fault.end for fault in self.faults))

    def plan(self, start):
        self.world.after(start, self.bad_weather, self.random.choice(self.sim.nodes))
        for _ in range(self.random.randint(3, 7)):
            self.world.after(self.random.uniform(start, self.sim.storm), self._strike)

    def _strike(self):
        random, live = self.random, [node for node in self.sim.nodes if not node.process.dead]
        if not live:
            return
        leaders = [node for node in live if node.election._candidate.term]
        node = random.choice(leaders if leaders and random.random() < 0.7 else live)
        other = random.choice(self._others) if random.random() < 0.6 else None
        if other:
            other(node)
        if (luck := random.random()) < 0.4:
            stepping_down = other in (self.handover, self.resign, self.leave)
            self._trap(node, "leave" if stepping_down else random.choice(REQUESTS + 3 * WRITES))
        elif luck < 0.8 or not other:
            self._ambush(node, random.choice(self._ambushes), random.randrange(120))

    def _trap(self, node, request):
        """Freeze the node once it has decided on such a request, which leaves when it wakes."""

        def spring(link):
            if self.world.now < self.sim.storm:
                seconds = max(self._duration(), self._duration())
                self._cut(f"{request} held up", node, [link.requests], seconds)
                self.freeze(node, seconds)

        for link in node.links:
            link.traps[request] = partial(spring, link)

    def _ambush(self, node, fault, steps):
        """Strike just before one of the node's next steps, wherever in the code that is."""

        def count_down():
            nonlocal steps
            if (steps := steps - 1) < 0:
                for loop in node.process.loops:
                    loop.before_step = None
                if self.world.now < self.sim.storm:
                    fault(node)

        for loop in node.process.loops:
            loop.before_step = count_down

    def removed(self, ticket):
        """No believer should lose its ticket. If one does, it is not to find out in time."""
        for node in self.sim.nodes:
            term = node.election._candidate.term
            if term and term.ticket == ticket and term.active:
                self._cut("deafened", node, [node.links[0].replies], self.sim.ttl)

    def _duration(self):
        low, high = self.random.choice(((0, 0.6), (0.6, 1.2), (1.2, 2.5)))
        return self.random.uniform(low, high) * self.sim.ttl

    def _note(self, name, node, seconds=0.0):
        now = self.world.now
        self.faults.append(Fault(name, node and node.name, now, now + seconds, took_effect=True))
        if self.sim.trace:
            self.sim.trace(f"FAULT {name} on {node.name if node else 'all'} for {seconds:.3f}")

    def freeze(self, node, seconds=None):
        process, seconds = node.process, seconds or self._duration()
        kind = self.random.choice(("freeze", "freeze", "suspend", "starve engine", "block service"))
        only = {"starve engine": [process.engine_loop], "block service": [process.app_loop]}
        self._note(kind, node, seconds)
        for loop in only.get(kind, process.loops):
            loop.stops += 1
            loop.asleep += seconds * process.clock.rate if kind == "suspend" else 0
            self.world.after(seconds, lambda loop=loop: loop.dead or loop.release())

    def partition(self, node):
        wires = [wire for link in node.links for wire in (link.requests, link.replies)]
        self._cut("partition", node, self.random.sample(wires, self.random.randint(1, len(wires))))

    def outage(self, _):
        links = [node.links[0] for node in self.sim.nodes]
        self._cut("outage", None, [w for link in links for w in (link.requests, link.replies)])

    def _cut(self, name, node, wires, seconds=None):
        seconds = seconds or self._duration()
        self._note(name, node, seconds)
        for wire in wires:
            wire.cuts += 1
            self.world.after(seconds, wire.mend)

    def bad_weather(self, node):
        seconds, trouble = self._duration(), self.random.choice((0.05, 0.15, 0.4))
        everybody = self.random.random() < 0.3
        self._note("bad weather", None if everybody else node, seconds)
        for each in self.sim.nodes if everybody else [node]:
            for link in each.links:
                link.trouble = trouble
                self.world.after(seconds, setattr, link, "trouble", 0.0)

    def crash(self, node):
        seconds = self._duration()
        self._note("crash", node, seconds)
        node.process.crash()
        self.sim.nodes.remove(node)
        self.world.after(seconds, self.sim.add_node)

    def restart(self, node):
        self._note("restart", node)
        node.spawn(node.co.stop)
        self.sim.add_node()

    def skew(self, node):
        self._note("skew", node)
        node.skewed = True
        node.process.clock.skew += self.random.uniform(-5, 5)

    def resign(self, node):
        self._note("resign", node)
        node.spawn(node.election.resign)

    def leave(self, node):
        async def leave(seconds):
            node.spawn(election.leave)
            await asyncio.sleep(seconds)
            if node.election is election and self.random.random() < 0.6:
                node.stand()

        if not self.sim.sharded:
            election, seconds = node.election, self.random.choice((0.001, self._duration()))
            self._note("leave", node, seconds)
            node.spawn(partial(leave, seconds))
            self.sim.add_node()

    def handover(self, node):
        self._note("handover", node)
        tickets = {each.name: each.election._candidate.ticket for each in self.sim.nodes}
        last = max(tickets, key=lambda name: tickets[name].token if tickets[name] else 0)
        target = self.random.choice((last, last, last, None, self.random.choice(list(tickets))))
        self._operate(controls.handover, target)

    def pause(self, _):
        task, seconds = self.random.choice((None, "transfer")), self._duration()
        self._note("pause", None, seconds)
        self._operate(controls.set_paused, task, True)
        self.world.after(seconds + 0.01, self._operate, controls.set_paused, task, False)

    def trigger(self, _):
        self._operate(controls.trigger, "transfer")

    def token_floor(self, _):
        """On a store that lost nothing. It is needless, and must be harmless."""
        if self.sim.bank:
            self._note("token-floor", None)
            self._operate(controls.token_floor, [self.sim.bank.for_operator()])

    def updates(self, _):
        for node in self.sim.nodes:
            node.spawn(node.tally)

    def _operate(self, control, *args):
        async def operate():
            with suppress(CoordinatorError):
                await engine.store.within(control(engine, self.sim.election, *args))

        engine = self.sim.operator._engine
        engine.runtime.soon(lambda: engine.background.spawn(operate()))
