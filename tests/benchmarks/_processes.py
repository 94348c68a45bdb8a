"""The programs in _programs/, and the peers, as processes that are all driven and timed alike."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path

from coordinator._store.entry_points import open_backend
from coordinator.backend import Address
from tests.support import wait_for
from tests.support.etcd import Driver

PROGRAMS = Path(__file__).with_name("_programs")
BUILD = Path(__file__).parents[2] / "build"
JARS = "curator-client curator-framework curator-recipes zookeeper zookeeper-jute guava slf4j-nop"
PEERS = {"etcd": ["etcdctl"], "zookeeper": ["kazoo", "Curator"]}

# Bytecode is cached, as after any install. Compiling would count as time and memory.
ENVIRONMENT = os.environ | {
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(BUILD / "bytecode"),
}


class Process:
    """Lines are stamped as they arrive here, so every program pays for the same pipe."""

    def __init__(self, bench, command):
        self._log = bench.sandbox.folder / f"{bench.namespace()}.log"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = bench.sandbox.spawn(
            [str(part) for part in command], self._log, env=ENVIRONMENT, **pipes
        )
        self.lines = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with open(self.process.stdout.fileno(), closefd=False) as output:
            for line in output:
                self.lines.put((time.monotonic(), line.rstrip("\n")))
        self.lines.put((time.monotonic(), None))

    def tell(self, line=""):
        sent = time.monotonic()
        self.process.stdin.write(f"{line}\n".encode())
        return sent

    def signal(self, number):
        sent = time.monotonic()
        self.process.send_signal(number)
        return sent

    def expect(self, *starts, timeout=120):
        """When the next line with one of these beginnings came, and the line."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                when, line = self.lines.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                line = None
            if line is None:
                log = self._log.read_text(errors="replace")[-2000:]
                raise RuntimeError(f"{self.process.args} never said {starts}:\n{log}")
            if line.startswith(starts):
                return when, line

    def end(self):
        self.process.kill()
        self.process.wait()

    def status(self, field):
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))

    @property
    def mebibytes(self):
        return self.status("VmRSS") / 1024


def program(bench, name, *args):
    return Process(bench, [sys.executable, PROGRAMS / f"{name}.py", *args])


class Candidate(Process):
    def leads(self):
        return self.expect("lead")[0]

    def resign(self):
        return self.tell("resign")

    def believes(self):
        self.tell("ask")
        return self.expect("yes", "no")[1] == "yes"


class Etcdctl(Candidate):
    """It prints its key when it leads, and can say that it no longer does only by exiting."""

    def leads(self):
        return self.expect("/")[0]

    def resign(self):
        return self.signal(signal.SIGINT)

    def believes(self):
        return self.process.poll() is None


@cache
def _java():
    jars = [f"/usr/share/java/{name}.jar" for name in JARS.split()]
    path = os.pathsep.join([str(BUILD / "java"), *jars])
    compile_it = ["javac", "-nowarn", "-cp", path, "-d", BUILD / "java", PROGRAMS / "Latch.java"]
    subprocess.run(compile_it, check=True, capture_output=True)
    return ["java", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx64m", "-cp", path, "Latch"]


class Contest:
    """One election among candidates of one kind: "ours", "ours, fast" or a peer."""

    def __init__(self, bench, store, kind, ttl):
        self.bench, self.store, self.kind, self.ttl = bench, store, kind, ttl
        self.server, self.namespace = bench.server(store), bench.namespace()
        url = self.server.url(self.namespace)
        self._reader = bench.enter_context(Driver(open_backend(Address.parse(url))))
        if kind == "Curator":
            _java()

    def enter(self, via=None):
        hosts, path = self.server.hosts(via), f"/{self.namespace}/elections/e"
        if self.kind == "etcdctl":
            # `elect` has a fixed TTL of 60 s. `lock` is the same queue with a choice of TTL.
            verb = ["elect", path, "x"] if self.ttl == 60 else ["lock", f"--ttl={self.ttl}", path]
            return Etcdctl(self.bench, ["etcdctl", f"--endpoints={hosts}", *verb])
        given = [hosts, self.namespace, self.ttl]
        if self.kind == "Curator":
            return Candidate(self.bench, _java() + given)
        if self.kind == "kazoo":
            return Candidate(self.bench, [sys.executable, PROGRAMS / "kazoo_lock.py", *given])
        fast = ["fast"] * (self.kind == "ours, fast")
        command = [sys.executable, PROGRAMS / "ours.py", *given, self.store, *fast]
        return Candidate(self.bench, command)

    def pair(self, via=None):
        """A leader, when it won, and a standby that is queued behind it."""
        leader = self.enter(via)
        won = leader.leads()
        standby = self.enter()
        self.until_queued(2)
        return leader, won, standby

    def until_queued(self, count):
        wait_for(lambda: len(self._reader.queue("e")) == count, 120, f"{count} tickets")
