"""Each contestant as three processes on a database of its own, and how a fault strikes one."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGUSR1

import psycopg

from coordinator._servers import Relay, Sandbox
from tests.comparison import checker, plan

PROGRAMS = Path(__file__).with_name("programs")
PEERS_PYTHON = str(Path(__file__).parents[2] / ".tools/queue-peers/bin/python")


@dataclass(frozen=True)
class Contestant:
    title: str
    program: str
    variant: str
    python: str = sys.executable
    unique_key: bool = False

    @property
    def name(self):
        return f"{self.program}_{self.variant}"


CONTESTANTS = [
    Contestant("coordinator, on ZooKeeper", "coordinator", "zookeeper"),
    Contestant("coordinator, on PostgreSQL alone", "coordinator", "postgresql"),
    Contestant("kazoo and APScheduler", "kazoo", "plain"),
    Contestant("kazoo, with a unique key", "kazoo", "keyed", unique_key=True),
    Contestant("DBOS", "dbos", "plain", PEERS_PYTHON),
    Contestant("DBOS, one run at a time", "dbos", "queue", PEERS_PYTHON),
]


class Cluster(ExitStack):
    def __init__(self, contestant, postgresql, zookeeper, logs):
        super().__init__()
        self.contestant = contestant
        self.waiting = []
        """The faults still to strike, in order."""
        self._servers = (postgresql, zookeeper)
        self._logs = logs
        self._lock = threading.Lock()
        self._hurt = False
        self._nodes = []

    def __enter__(self):
        postgresql, name = self._servers[0], self.contestant.name
        with psycopg.connect(postgresql.database_url(), autocommit=True) as admin:
            admin.execute(f"CREATE ROLE {name} LOGIN")
            admin.execute(f"CREATE DATABASE {name} OWNER {name}")
        url = f"postgresql://{name}@{postgresql.hosts()}/{name}"
        self._bank = self.enter_context(psycopg.connect(url, autocommit=True))
        self._bank.execute(checker.TABLE)
        if self.contestant.unique_key:
            self._bank.execute("CREATE UNIQUE INDEX ON entry (period, step)")
        return self

    def entries(self):
        return checker.read(self._bank)

    def add_node(self):
        name = f"node-{len(self._nodes) + 1}"
        relay = self.enter_context(Relay(*(server.members[0].port for server in self._servers)))
        log = self._logs / f"{self.contestant.name}-{name}.log"
        log.write_text("")
        node = Node(self.contestant, name, relay, self.enter_context(Sandbox()), log, self._reached)
        self._nodes.append(node)
        node.start()

    def check(self):
        """A node that ended by itself would make its contestant look worse than it is."""
        for node in self._nodes:
            if node.supervisor.poll() is not None:
                raise RuntimeError(f"a node ended by itself: see {node.log}")

    def _reached(self, node, place, period):
        """The first node to reach the next fault's place, in its period or later, is struck.

        Returns the kind of fault, if there was one.
        """
        with self._lock:
            if self._hurt or not self.waiting:
                return None
            fault = self.waiting[0]
            if place != fault.place or period < fault.period:
                return None
            strike, heal = node.fault(fault.kind)
            strike()
            self._hurt = True
            del self.waiting[0]
            timer = threading.Timer(fault.seconds, self._heal, [heal])
            self.callback(timer.cancel)
            timer.start()
            return fault.kind

    def _heal(self, heal):
        with self._lock:
            heal()
            self._hurt = False


@dataclass
class Node:
    """A process that reaches both servers through one relay, as a host does through one cable."""

    contestant: Contestant
    name: str
    relay: Relay
    sandbox: Sandbox
    log: Path
    on_place: Callable

    def start(self):
        contestant, (database, zookeeper) = self.contestant, self.relay.ports
        settings = {
            "NODE": self.name,
            "DATABASE": f"postgresql://{contestant.name}@127.0.0.1:{database}/{contestant.name}",
            "ZOOKEEPER": f"127.0.0.1:{zookeeper}",
            "EVERY": str(plan.EVERY),
            "TTL": str(plan.TTL),
        }
        # A developer's own settings must not aim a node at anything real.
        ours = {k: v for k, v in os.environ.items() if not k.startswith(("COORDINATOR_", "DBOS"))}
        program = str(PROGRAMS / f"on_{contestant.program}.py")
        self.supervisor = self.sandbox.spawn(
            [contestant.python, program, contestant.variant],
            self.log,
            env=ours | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        threading.Thread(target=self._follow, daemon=True).start()

    def fault(self, kind):
        """How to cause it, and how to end it."""
        pid, supervisor = self._pid, self.supervisor
        return {
            "kill": (lambda: os.kill(pid, SIGKILL), lambda: supervisor.send_signal(SIGUSR1)),
            "freeze": (lambda: os.kill(pid, SIGSTOP), lambda: os.kill(pid, SIGCONT)),
            "partition": (self.relay.cut, self.relay.heal),
        }[kind]

    def _follow(self):
        for line in self.supervisor.stdout:
            place, period, pid = line.split()
            self._pid = int(pid)
            # A killed process would leave its answer for the next one to read.
            if self.on_place(self, place.decode(), int(period)) != "kill":
                os.write(self.supervisor.stdin.fileno(), b"\n")
