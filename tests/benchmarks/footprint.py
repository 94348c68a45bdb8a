"""What it costs to have: `is_leader`, an idle candidate's memory, and the command's start."""

import subprocess
import sys
import time
import timeit
from pathlib import Path

from coordinator import Coordinator
from tests.benchmarks._processes import ENVIRONMENT, Contest


def run(bench):
    kazoo = _idle(bench, "zookeeper", "kazoo")
    for store in bench.stores:
        bench.record("is_leader", _is_leader(bench, store), "ns", store=store, at_most=1000)
        ours = _idle(bench, store, "ours")
        what = "Memory of an idle candidate"
        bench.record(what, ours, "MiB", store=store, peer=("kazoo", kazoo), at_most=1.5)

    commands = (
        [Path(sys.executable).with_name("coordinator"), "--help"],
        [sys.executable, "-c", "import click"],
    )
    turns = [[_time(command) for command in commands] for _ in range(bench.size(41, 4))]
    ours, click = zip(*turns[1:], strict=True)
    bench.record("coordinator --help", ours, "ms", peer=("import click", click), at_most=2)


def _is_leader(bench, store):
    """The store is frozen meanwhile, so a call that did any I/O would not return."""
    server, calls = bench.server(store), 10_000
    with Coordinator(server.url(bench.namespace()), ttl=60) as co:
        election = co.election("e")
        election.wait(60)
        server.members[0].freeze()
        try:
            names = {"election": election}
            times = timeit.repeat(
                "assert election.is_leader", number=calls, repeat=100, globals=names
            )
        finally:
            server.members[0].thaw()
    return [each / calls * 1e9 for each in times]


def _idle(bench, store, kind):
    """Resident memory of a standby, once it has renewed. The leader has cached the bytecode."""
    leader, _, standby = Contest(bench, store, kind, 4).pair()
    time.sleep(2)
    used = standby.mebibytes
    leader.end()
    standby.end()
    return used


def _time(command):
    began = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=ENVIRONMENT)
    return (time.monotonic() - began) * 1000
