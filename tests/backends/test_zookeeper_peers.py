"""One election with kazoo's Lock, and with the real Curator LeaderLatch, ahead and behind."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from kazoo.exceptions import LockTimeout

from coordinator import Coordinator
from tests.support import wait_for
from tests.support.zookeeper import kazoo

JARS = "curator-client curator-framework curator-recipes guava zookeeper slf4j-api slf4j-nop"


def watched(zookeeper, path):
    """How many watches are set on an election's tickets: a waiter has looked, and waits."""
    lines = zookeeper.ask(zookeeper.members[0], "wchp").splitlines()
    total, counting = 0, False
    for line in lines:
        if line.startswith("/"):
            counting = line.startswith(path)
        elif line.strip():
            total += counting
    return total


def test_kazoos_lock_stands_ahead_and_behind(zookeeper, namespace):
    path = f"/{namespace}/elections/e"
    with kazoo(zookeeper.hosts()) as client, Coordinator(zookeeper.url(namespace)) as co:
        lock = client.Lock(path, "old-service")
        lock.acquire()
        theirs = client.exists(f"{path}/{lock.node}").czxid
        election = co.election("e")
        wait_for(lambda: watched(zookeeper, path))
        assert not election.is_leader
        assert (election.leader().node, election.leader().token) == ("old-service", theirs)

        lock.release()
        assert election.wait(30).token > theirs
        with pytest.raises(LockTimeout):
            lock.acquire(timeout=0.5)
        with ThreadPoolExecutor() as pool:
            acquired = pool.submit(lock.acquire, timeout=30)
            wait_for(lambda: len(lock.contenders()) == 2)
            election.resign()
            assert acquired.result()
        assert not election.is_leader


@pytest.fixture
def curator(zookeeper, namespace, sandbox):
    command = [
        "java",
        "-Xmx128m",
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-XX:-UsePerfData",
    ]
    command += ["-cp", os.pathsep.join(f"/usr/share/java/{jar}.jar" for jar in JARS.split())]
    command += [str(Path(__file__).with_name("Latch.java")), zookeeper.hosts()]
    command += [f"/{namespace}/elections/e"]
    log = sandbox.folder / "curator.log"
    process = sandbox.spawn(command, log, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(line):
        print(line, file=process.stdin, flush=True)
        answer = process.stdout.readline().strip()
        assert answer, log.read_text()
        return answer

    with process.stdin, process.stdout:
        yield ask


def test_curators_latch_stands_ahead_and_behind(zookeeper, namespace, curator):
    path = f"/{namespace}/elections/e"
    curator("join")
    wait_for(lambda: curator("leads") == "true")
    with Coordinator(zookeeper.url(namespace), node="python") as co:
        election = co.election("e", layout="curator")
        wait_for(lambda: watched(zookeeper, path) >= 2)
        assert not election.is_leader
        assert election.leader().node == "java"

        curator("leave")
        election.wait(30)
        curator("join")
        wait_for(lambda: watched(zookeeper, path) == 2, what="Curator to watch our ticket")
        assert curator("leads") == "false"
        assert "python" in curator("leader")

        election.resign()
        wait_for(lambda: curator("leads") == "true")
        assert not election.is_leader
