"""Candidate processes on one store, and the promises that every scenario must keep."""

import json
import multiprocessing
import os
import signal
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from coordinator import Coordinator
from coordinator._admin import reports
from coordinator._servers import Sandbox
from tests.failures import node
from tests.failures.node import ELECTION
from tests.support import wait_for

SHORT = 3
"""The TTL of a node whose lease is meant to expire."""
LONG = 30
"""The TTL of the others, which a loaded machine does not disturb."""

# Imports are most of a candidate's cost, so each is forked from a process that has done them.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        *("pytest", "psycopg", "sqlalchemy.dialects.postgresql", "tests.failures.fleet"),
        *("coordinator._api.sync", "coordinator.fences._sql"),
        *(
            f"coordinator_backends.{s}"
            for s in ("etcd", "zookeeper", "sql.postgresql", "sql.mysql", "redis")
        ),
    ]
)


def lose_reply_to_join(fleet, relay, name):
    """SQL sends a ticket's value in hexadecimal."""
    marker = name.encode()
    in_hex = fleet.server.kind in ("postgresql", "mysql")
    relay.drop_next_reply(to=marker.hex().encode() if in_hex else marker)


class Node:
    def __init__(self, sandbox, journal, name, service, **settings):
        self.name, self._events = name, []
        journal.touch()
        self._journal = journal.open()
        self._pipe, theirs = _processes.Pipe()
        self.process = _processes.Process(
            target=node.main,
            args=(theirs, sandbox._cleaner.pid, service),
            kwargs={"journal": journal, "name": name, **settings},
        )
        self.process.start()
        theirs.close()
        self._partial = ""

    def __repr__(self):
        return self.name

    def events(self, kind=None, **fields):
        *lines, self._partial = (self._partial + self._journal.read()).split("\n")
        self._events += map(json.loads, lines)
        wanted = fields.items() | ({("kind", kind)} if kind else set())
        return [event for event in self._events if all(event.get(k) == v for k, v in wanted)]

    def sees(self, kind, count=1, **fields):
        """Wait for the `count`th such event, and return it."""
        what = f"{self} to note {kind!r} {fields or ''}"
        return wait_for(lambda: self.events(kind, **fields)[count - 1 :], 60, what)[0]

    def leads(self):
        """Wait until it believes that it leads, from now on. Returns the token."""
        asked = node.now()

        def fresh():
            return [e for e in self.events("believes")[-1:] if e["since"] > asked]

        return wait_for(fresh, 60, f"{self} to lead")[0]["token"]

    def tell(self, function, *arguments):
        self._pipe.send((function, arguments))

    def answer(self):
        assert self._pipe.poll(60), f"{self} did not answer"
        if isinstance(answer := self._pipe.recv(), Exception):
            raise answer
        return answer

    def do(self, function, *arguments):
        """Call `function(me, *arguments)` in its process."""
        self.tell(function, *arguments)
        return self.answer()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        self.until_frozen()

    def until_frozen(self):
        stat = Path(f"/proc/{self.process.pid}/stat")
        wait_for(lambda: stat.read_text().rpartition(")")[2].split()[0] == "T", 60)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()

    def stop(self):
        self.do(node.is_leader)
        self.signal(signal.SIGTERM)
        self.until_stopped()

    def until_stopped(self):
        self.process.join(60)
        if self.process.is_alive():
            stacks = Path(f"{self._journal.name}.stacks")
            self.signal(signal.SIGUSR1)
            wait_for(lambda: "node.py" in stacks.read_text())
            raise AssertionError(f"{self} did not stop:\n{stacks.read_text()}")
        assert self.process.exitcode == 0

    def close(self):
        self.kill()
        for event in self.events():
            if event["kind"] != "believes":
                print(self, event)
        self._journal.close()
        self._pipe.close()


class Fleet(ExitStack):
    def __init__(self, server, namespace):
        super().__init__()
        self.server, self.namespace = server, namespace
        self.url = server.url(namespace)
        self.nodes = []
        self.tampered = False
        """Set by a test that removes a live ticket from outside, which promise 3 excludes."""
        self._sandbox = self.enter_context(Sandbox())
        self.onlooker = self.enter_context(Coordinator(self.url, ttl=LONG))

    def relay(self):
        return self.enter_context(self.server.relay())

    def start(self, name, service=None, *, ttl=LONG, via=None, fence=None):
        """Start a candidate. `service(me)` adds its tasks and callbacks."""
        journal = self._sandbox.folder / f"{len(self.nodes)}.jsonl"
        url = self.server.url(self.namespace, via=via)
        started = Node(self._sandbox, journal, name, service, url=url, ttl=ttl, fence=fence)
        self.nodes.append(started)
        self.callback(started.close)
        return started

    def join(self, name, service=None, **settings):
        """Start a candidate, and wait until it has a ticket."""
        started = self.start(name, service, **settings)
        wait_for(lambda: name in self.queue(), 60, f"{name} to join")
        return started

    def ask(self, work):
        """Await `work(client)` on a coordinator that stands in no election."""
        client = self.onlooker._client
        return client.runtime.run(client.store.within(work(client)))

    def queue(self):
        tickets = self.ask(lambda client: reports.queue_of(client, ELECTION))
        return [json.loads(ticket.value)["node"] for ticket in tickets]

    def until_queue(self, *names):
        wait_for(lambda: self.queue() == list(names), 60, f"the queue to be {names}")

    def history(self, task):
        """What `coordinator history` shows."""
        return self.ask(lambda client: reports.runs(client, ELECTION, task))

    def judge(self):
        """Promise 1: tokens rise. Promise 3: no two believers. And nothing crashed."""
        terms = {}
        for each in self.nodes:
            for event in each.events("believes"):
                term = terms.setdefault((each, event["token"]), {"began": event["at"]})
                term["last"] = event["since"]
            assert not each.events("log", level="ERROR"), "something else logged an error"
        for earlier, later in pairwise(sorted(terms, key=lambda term: terms[term]["began"])):
            assert earlier[1] < later[1], f"the token went from {earlier} to {later}"
            overlap = terms[earlier]["last"] - terms[later]["began"]
            assert self.tampered or overlap <= 0, f"{earlier} and {later} both led for {overlap}s"


def accounted(history, every):
    """Promise 4: from the first slot to the last that has ended, each has one final record."""
    step, slots = round(every * 1000), []
    for entry in history:
        if "state" not in entry and not entry.get("retried"):
            assert entry["outcome"] in ("succeeded", "failed", "interrupted", "skipped")
            slots += range(entry["slot"], entry.get("until", entry["slot"]) + 1, step)
    assert slots == list(range(slots[0], slots[-1] + 1, step)), history
    return slots
