"""What goes wrong. Each fault lasts a chosen time, and may strike between any two steps."""

import asyncio
from contextlib import suppress
from functools import partial

from coordinator import CoordinatorError
from coordinator._admin import controls
from coordinator._drills.observations import Fault
from coordinator._election.control import with_pause
from coordinator._store.keys import CORDONS, control
from tests.simulation.service import AUDIT_EVERY

REQUESTS = ("grant", "renew", "revoke", "join", "places", "leave", "raise_to", "control", "state")
WRITES = ("tasks", "term-state", "write", "take", "abort", "undo")


class Nemesis:
    def __init__(self, simulation):
        self.sim, self.world, self.random = simulation, simulation.world, simulation.world.random
        self.faults = []
        ambushes = (self.freeze, self.freeze, self.partition, self.crash, self.bad_weather)
        ambushes += (self.stale_write,)
        requests = (self.handover, self.handover, self.resign, self.leave, self.restart)
        # Leaving kinds out makes the rest meet more often than an even mix ever would.
        self._ambushes = self.random.sample(ambushes, self.random.randint(2, 5))
        operations = (self.pause, self.pause, self.trigger, self.token_floor, self.deploy)
        operations += (self.timed_pause, self.cancel, self.rerun, self.rerun, self.cordon)
        others = (*requests, *operations, self.outage, self.bank_outage, self.skew, self.updates)
        self._others = self.random.sample((*others, self.stale_write), self.random.randint(2, 9))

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

    def stale_write(self, node):
        """Suspend the host as a write leaves it, so that its timers stop too.

        The engine wakes last. It would cancel the run before the run has heard the answer.
        """

        def spring(link):
            if self.world.now < self.sim.storm:
                seconds = self.sim.ttl * 1.5
                self._cut("write held up", node, [link.requests], seconds)
                self.freeze(node, seconds, "suspend")
                self.freeze(node, seconds + 0.1, "starve engine")

        for request in ("write", "take"):
            node.links[-1].traps[request] = partial(spring, node.links[-1])

    def freeze(self, node, seconds=None, kind=None):
        process, seconds = node.process, seconds or self._duration()
        kind = kind or self.random.choice(
            ("freeze", "freeze", "suspend", "starve engine", "block service")
        )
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

    def bank_outage(self, _):
        links = [link for node in self.sim.nodes for link in node.links[1:]]
        seconds = self.sim.ttl + self._duration()
        self._cut("bank outage", None, [link.requests for link in links], seconds)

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

    def deploy(self, node):
        """New nodes audit twice as often, or as before again, while the old ones still stand."""
        self._note("deploy", None)
        self.sim.audit_every = AUDIT_EVERY * 1.5 - self.sim.audit_every
        self.restart(node)
        for other in self.sim.nodes[:-1]:
            if other is not node and self.random.random() < 0.5:
                self.restart(other)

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
        task, end = self.random.choice((None, "transfer", "audit")), -0.01
        for _ in range(self.random.choice((1, 2))):
            start = end + self.random.choice((0.01, 1))
            end = start + self._duration() / 2 + 0.01
            self.world.after(start, self._operate, controls.set_paused, task, True)
            self.world.after(end, self._operate, controls.set_paused, task, False)
        self._note("pause", None, end)

    def timed_pause(self, _):
        task, seconds = self.random.choice(("*", "transfer", "audit")), self._duration()
        now = self.sim.operator._client.wall_ms()
        self._note("timed pause", None, seconds)
        self._edit(lambda old: with_pause(old, task, True, now, now + int(seconds * 1000)))

    def cancel(self, _):
        """The next run to be open, of either task."""
        opened = [
            (task, work) for task in self.sim.options for work in self.sim.ledger(task)["open"]
        ]
        if opened:
            task, work = self.random.choice(opened)
            named = {field: work["entry"].get(field) for field in ("slot", "trigger", "started")}
            self._note("cancel", None)
            self._edit(lambda old: {**old, "cancels": {task: named}})
        elif self.world.now < self.sim.storm:
            self.world.after(0.15, self.cancel, None)

    def rerun(self, _):
        """One of the latest slots, whatever became of it, and even if it is still open."""
        ledger = self.sim.ledger("transfer")
        entries = [*ledger["recent"][-2:], *(work["entry"] for work in ledger["open"])]
        if slots := [entry["slot"] for entry in entries if "trigger" not in entry]:
            slot, client = self.random.choice(slots), self.sim.operator._client
            request = {"id": client.runtime.new_id(), "at": client.wall_ms(), "slot": slot}
            self.sim.reruns.add(slot)
            self._note("rerun", None)
            self._edit(lambda old: {**old, "reruns": {"transfer": request}})
            if self.random.random() < 0.3:
                self.world.after(0.1, self.cancel, None)

    def cordon(self, node):
        """For a while or for good. The first new node is cordoned before it starts."""
        names = [node.name, f"n{len(self.sim.everybody)}"]
        seconds = self.random.choice((0.0, self._duration()))
        self._note("cordon", node, seconds + 0.1)
        self._edit(lambda old: {"nodes": {**old.get("nodes", {}), **dict.fromkeys(names)}}, CORDONS)
        self.world.after(0.05, self.sim.add_node)
        self.world.after(0.06, self.sim.add_node)
        if seconds:
            self.world.after(0.05 + seconds, self._edit, lambda _: {"nodes": {}}, CORDONS)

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

    def _edit(self, change, key=None):
        """Unlike the commands, this refuses nothing: the nodes must cope by themselves."""
        self._operate(
            lambda client, election: client.records.edit(key or control(election), change)
        )

    def _operate(self, command, *args):
        async def operate():
            with suppress(CoordinatorError):
                await client.store.within(command(client, self.sim.election, *args))

        client = self.sim.operator._client
        client.runtime.soon(lambda: client.background.spawn(operate()))
