"""Every lease here outlasts the test's patience, so only the watchdog can explain a successor."""

import logging
import os
import signal
import sys
from pathlib import Path

import pytest

from coordinator import Coordinator
from tests.support import wait_for
from tests.support.wrappers import STUBBORN, alive, watchdog_of

TTL, PATIENCE = 40, 15
on_etcd = pytest.mark.parametrize("store", ["etcd"], indirect=True)

LEADER = """
import os, signal, sys
from coordinator import Coordinator

def note(name, value):
    with open(name, "a") as file:
        print(value, file=file)

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
co = Coordinator(os.environ["STORE"], node="a", ttl=float(sys.argv[1]), fast_failover=True)
co.election("job").on_elected(lambda term: note("terms", term.token))
co.start()
signal.sigwait([signal.SIGUSR1])
exec(sys.argv[2])
note("done", "")
signal.pause()
"""


def lead(fleet, store, then="pass", first=""):
    leader = fleet.spawn("a", sys.executable, "-c", first + LEADER, TTL, then, env={"STORE": store})
    wait_for(lambda: fleet.lines("terms"), 60)
    return leader


@pytest.fixture
def standby(store):
    with Coordinator(store, node="b") as co:
        yield lambda: co.election("job")


def test_a_killed_leader_is_replaced_long_before_its_ttl(fleet, store, standby):
    leader = lead(fleet, store)
    dog = watchdog_of(leader)
    job = standby()
    os.killpg(leader.pid, signal.SIGKILL)
    assert job.wait(PATIENCE).token > int(fleet.lines("terms")[0])
    wait_for(lambda: not alive(dog), what="the watchdog to exit")
    assert fleet.lines("a.log") == []


@pytest.mark.parametrize("store", ["etcd", "zookeeper"], indirect=True)
def test_the_commands_are_gone_before_the_lease_is(fleet, store):
    for node in "ab":
        fleet.start(
            node, "run", "job", "--url", store, "--ttl", TTL, "--fast-failover", "--", *STUBBORN
        )
        fleet.logged(node, "joined")
    fleet.started(1)
    fleet.processes["a"].kill()
    wait_for(lambda: len(fleet.lines("starts")) == 2, PATIENCE)
    assert fleet.lines("overlaps") == []


@on_etcd
def test_a_child_that_holds_the_socket_does_not_hide_the_death(fleet, store, standby):
    leader = lead(fleet, store, "os.fork() or (note('child', os.getpid()), signal.pause())")
    leader.send_signal(signal.SIGUSR1)
    child = int(wait_for(lambda: fleet.lines("child"))[0])
    try:
        leader.kill()
        standby().wait(PATIENCE)
    finally:
        os.kill(child, signal.SIGKILL)


@on_etcd
@pytest.mark.parametrize(
    "act",
    [
        "os.wait() if os.fork() else os._exit(0)",
        "note('done', ''); os.kill(os.getpid(), signal.SIGSTOP)",
        "import socket; co._watchdog._channel._socket.shutdown(socket.SHUT_WR)",
    ],
    ids=["a child dies", "frozen", "the socket closes"],
)
def test_a_leader_that_is_alive_keeps_its_lease(fleet, store, standby, act):
    leader = lead(fleet, store, act)
    job = standby()
    leader.send_signal(signal.SIGUSR1)
    wait_for(lambda: fleet.lines("done"))
    with pytest.raises(TimeoutError):
        job.wait(2)
    assert job.leader().token == int(fleet.lines("terms")[0])


@pytest.mark.parametrize("store", ["etcd", "zookeeper"], indirect=True)
def test_it_follows_the_lease_when_that_changes(fleet, store, standby):
    lapse = "k = co._engine.keeper; co._runtime.soon(lambda: k.lose(k.hold))"
    leader = lead(fleet, store, lapse)
    leader.send_signal(signal.SIGUSR1)
    wait_for(lambda: len(fleet.lines("terms")) == 2, 60)
    leader.kill()
    standby().wait(PATIENCE)


@on_etcd
def test_a_watchdog_that_dies_is_replaced_by_one_that_knows_the_lease(fleet, store, standby):
    ready = "co._client.runtime.run(co._watchdog.ready())"
    leader = lead(fleet, store, ready)
    dog = watchdog_of(leader)
    os.kill(dog, signal.SIGKILL)
    watchdog_of(leader, but=dog)
    leader.send_signal(signal.SIGUSR1)
    wait_for(lambda: fleet.lines("done"))
    assert len(fleet.lines("terms")) == 1
    leader.kill()
    standby().wait(PATIENCE)


@on_etcd
def test_the_url_is_not_on_its_command_line_and_stop_ends_it(store, namespace):
    class Us:
        pid = os.getpid()

    with Coordinator(store, fast_failover=True) as co:
        co.election("job").wait(30)
        dog = watchdog_of(Us)
        for place in ("cmdline", "environ"):
            assert namespace.encode() not in Path(f"/proc/{dog}/{place}").read_bytes()
    assert not os.path.exists(f"/proc/{dog}")


@on_etcd
def test_it_works_on_a_python_that_was_built_without_pidfd(fleet, store, standby):
    leader = lead(fleet, store, first="import os; vars(os).pop('pidfd_open', None)")
    watchdog_of(leader)
    job = standby()
    os.killpg(leader.pid, signal.SIGKILL)
    assert job.wait(PATIENCE).active


@on_etcd
def test_without_pidfd_it_says_so_once_and_carries_on(store, monkeypatch, caplog):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.setattr("coordinator._watchdog.parent._SYS_PIDFD_OPEN", -1)
    with caplog.at_level(logging.WARNING), Coordinator(store, fast_failover=True) as co:
        job = co.election("job")
        job.wait(30)
        job.resign()
        job.wait(30)
    assert caplog.text.count("fast failover is off") == 1


@on_etcd
def test_a_watchdog_that_cannot_start_does_not_keep_us_from_leading(store, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with Coordinator(store, fast_failover=True) as co:
        assert co.election("job").wait(30).active
    assert "cannot run '/no/such/python'" in caplog.text
