"""Real `coordinator` processes that wrap commands, and a command that notices any overlap."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from coordinator import Coordinator
from coordinator._tasks import output
from tests.support import wait_for

COORDINATOR = str(Path(sys.executable).with_name("coordinator"))

# Each start first looks for any process, even a zombie, in the groups of all earlier starts.
_NOTE_START = """
for group in $(cut -d' ' -f2 starts); do kill -0 -$group 2>/dev/null && echo $group >>overlaps; done
"""
_STAY = """echo "$NODE $$ $COORDINATOR_TOKEN" >>starts; while :; do sleep 600 & wait; done"""
POLITE = ["sh", "-c", _NOTE_START + _STAY]
STUBBORN = ["sh", "-c", f"{_NOTE_START} trap '' TERM; (sleep 600 & wait) & {_STAY}"]
STUBBORN_GRANDCHILD = [
    "sh",
    "-c",
    f"{_NOTE_START} trap '' TERM; (sleep 600 & wait) & trap - TERM; {_STAY}",
]


@dataclass
class Start:
    node: str
    group: int
    token: int


def lines(path):
    """The whole lines of a file that may be missing, or half written."""
    return path.read_text(errors="replace").split("\n")[:-1] if path.exists() else []


def stored(url, read):
    """The result of `read(client)`, by a client of its own."""
    with Coordinator(url) as co:
        return co._runtime.run(read(co._client))


def outputs(url, election, task):
    return stored(url, lambda client: output.read_all(client, election, task))


def group_exists(group):
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    return True


def alive(group):
    """The group's processes, less zombies: nobody can be relied on to reap those of orphans."""
    stats = (
        _read_if_there(Path("/proc", pid, "stat")).rpartition(")")[2].split()
        for pid in os.listdir("/proc")
        if pid.isdigit()
    )
    return [stat for stat in stats if stat and int(stat[2]) == group and stat[0] != "Z"]


def children(pid):
    return [
        int(child)
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in _read_if_there(task / "children").split()
    ]


def _read_if_there(path):
    with suppress(FileNotFoundError, ProcessLookupError):
        return path.read_text()
    return ""


def watchdog_of(process, but=None):
    def find():
        for child in children(process.pid):
            if child != but and "_watchdog" in _read_if_there(Path(f"/proc/{child}/cmdline")):
                return child

    return wait_for(find, what="a watchdog")


class Fleet:
    """Processes that share a folder, each in a session of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = {}
        self._all = []
        (folder / "starts").touch()

    def spawn(self, node, *argv, env=None, **options):
        env = {**os.environ, "HOME": str(self.folder), "NODE": node, **(env or {})}
        env |= {"COORDINATOR_NODE": node, "COORDINATOR_LOG_FORMAT": "json"}
        env.setdefault("COORDINATOR_LOG_LEVEL", "debug")
        with (self.folder / f"{node}.log").open("ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **options}
            process = subprocess.Popen(
                list(map(str, argv)), env=env, cwd=self.folder, start_new_session=True, **options
            )
        self.processes[node] = process
        self._all.append(process)
        return process

    def start(self, node, *arguments, **options):
        return self.spawn(node, COORDINATOR, *arguments, **options)

    def call(self, *arguments, **options):
        argv = [COORDINATOR, *map(str, arguments)]
        return subprocess.run(
            argv, cwd=self.folder, capture_output=True, text=True, timeout=120, **options
        )

    def lines(self, name):
        return lines(self.folder / name)

    def events(self, node, event):
        logged = [json.loads(line) for line in self.lines(f"{node}.log") if line.startswith("{")]
        return [entry for entry in logged if entry["event"] == event]

    def logged(self, node, event, count=1):
        wait_for(lambda: len(self.events(node, event)) >= count, 60, f"{node} to log {event!r}")
        return self.events(node, event)[count - 1]

    def started(self, count):
        """Wait for the nth start of one of the commands above."""
        wait_for(lambda: len(self.lines("starts")) >= count, 60, f"start number {count}")
        node, group, token = self.lines("starts")[count - 1].split()
        return Start(node, int(group), int(token))

    def close(self):
        for process in self._all:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for node in self.processes:
            print(f"--- {node}", *self.lines(f"{node}.log")[-60:], sep="\n")
