"""`coordinator run`, as real processes on real stores."""

import fcntl
import os
import signal
import subprocess
import sys
import termios

import pytest

from tests.support import wait_for
from tests.support.wrappers import (
    POLITE,
    STUBBORN,
    STUBBORN_GRANDCHILD,
    alive,
    group_exists,
    watchdog_of,
)

TTL = "4s"
networked = pytest.mark.parametrize("store", ["etcd", "zookeeper"], indirect=True)
on_etcd = pytest.mark.parametrize("store", ["etcd"], indirect=True)


def run(fleet, node, url, command, *options, ttl=TTL, **popen):
    return fleet.start(
        node, "run", "job", "--url", url, "--ttl", ttl, *options, "--", *command, **popen
    )


def pair(fleet, url, command, *options, leader_url=None, ttl=TTL):
    """A leads and B waits."""
    a = run(fleet, "a", leader_url or url, command, *options, ttl=ttl)
    first = fleet.started(1)
    run(fleet, "b", url, command, *options, ttl=ttl)
    fleet.logged("b", "joined")
    assert len(fleet.lines("starts")) == 1
    return a, first


def assert_clean_succession(fleet, first, node="b", count=2):
    second = fleet.started(count)
    assert second.node == node
    assert second.token > first.token
    assert fleet.lines("overlaps") == []
    return second


@networked
def test_a_stopped_wrapper_keeps_its_lease_until_the_group_is_gone(fleet, store):
    a, first = pair(fleet, store, STUBBORN, "--drain", "5s")  # Longer than the TTL.
    a.terminate()
    assert_clean_succession(fleet, first)
    assert a.wait(30) == 128 + signal.SIGKILL


@networked
def test_a_killed_wrapper_takes_the_group_with_it(fleet, store):
    a, first = pair(fleet, store, STUBBORN)
    os.killpg(a.pid, signal.SIGKILL)
    assert_clean_succession(fleet, first)


@networked
def test_a_frozen_wrapper_loses_its_command_in_time_and_rejoins(fleet, store):
    a, first = pair(fleet, store, STUBBORN)
    os.killpg(a.pid, signal.SIGSTOP)
    second = assert_clean_succession(fleet, first)
    os.killpg(a.pid, signal.SIGCONT)
    fleet.logged("a", "joined", 2)
    fleet.processes["b"].kill()
    assert_clean_succession(fleet, second, "a", 3)


@pytest.mark.parametrize("kind", ["etcd", "zookeeper"])
def test_a_wrapper_that_is_cut_off_ends_its_command_and_rejoins(fleet, request, kind, namespace):
    server = request.getfixturevalue(kind)
    with server.relay() as relay:
        via = server.url(namespace, via=relay)
        _, first = pair(fleet, server.url(namespace), STUBBORN_GRANDCHILD, leader_url=via)
        relay.cut()
        second = assert_clean_succession(fleet, first)
        relay.heal()
        fleet.logged("a", "joined", 2)
        fleet.processes["b"].terminate()
        assert_clean_succession(fleet, second, "a", 3)


def test_a_renewal_just_after_the_watchdogs_term_means_rejoining_not_exiting(
    fleet, etcd, namespace
):
    with etcd.relay() as relay:
        a = run(fleet, "a", etcd.url(namespace, via=relay), POLITE, ttl="9s")
        first = fleet.started(1)
        relay.cut()
        wait_for(lambda: not group_exists(first.group))
        relay.heal()
        assert_clean_succession(fleet, first, "a")
        assert a.poll() is None


def test_a_ticket_removed_from_outside_ends_the_command(fleet, etcd, namespace):
    run(fleet, "a", etcd.url(namespace), STUBBORN)
    first = fleet.started(1)
    tickets = f"/{namespace}/elections/job/"
    subprocess.run(["etcdctl", "--endpoints", etcd.hosts(), "del", "--prefix", tickets], check=True)
    assert_clean_succession(fleet, first, "a")


@networked
def test_a_handover_ends_the_command_first(fleet, store):
    a, first = pair(fleet, store, STUBBORN_GRANDCHILD)
    assert fleet.call("handover", "job", "--url", store).returncode == 0
    assert_clean_succession(fleet, first)
    fleet.logged("a", "joined", 2)
    assert a.poll() is None


@on_etcd
def test_a_higher_priority_takes_over(fleet, store):
    run(fleet, "a", store, POLITE)
    first = fleet.started(1)
    run(fleet, "b", store, POLITE, "--priority", "5")
    assert_clean_succession(fleet, first)


@on_etcd
def test_a_killed_watchdog_takes_the_group_with_it_and_is_replaced(fleet, store):
    a, first = pair(fleet, store, STUBBORN)
    dog = watchdog_of(a)
    os.kill(dog, signal.SIGKILL)
    second = assert_clean_succession(fleet, first)
    watchdog_of(a, but=dog)
    fleet.processes["b"].kill()
    assert_clean_succession(fleet, second, "a", 3)


@on_etcd
def test_the_group_dies_even_if_wrapper_and_watchdog_are_killed_together(fleet, store):
    a = run(fleet, "a", store, STUBBORN)
    first = fleet.started(1)
    both = [a.pid, watchdog_of(a)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in both:
            os.kill(pid, number)
    wait_for(lambda: not alive(first.group))


def test_the_wrapper_kills_the_group_itself_if_the_watchdog_is_frozen(fleet, etcd, namespace):
    with etcd.relay() as relay:
        a = run(fleet, "a", etcd.url(namespace, via=relay), POLITE)
        first = fleet.started(1)
        fleet.logged("a", "command started")
        dog = watchdog_of(a)
        os.kill(dog, signal.SIGSTOP)
        try:
            relay.cut()
            wait_for(lambda: not alive(first.group), 15)
        finally:
            os.kill(dog, signal.SIGCONT)


@on_etcd
def test_a_term_for_every_process_of_the_service_still_drains(fleet, store):
    script = "trap 'echo >draining; read _ <gate; exit 0' TERM; echo >up; sleep 600 & wait"
    os.mkfifo(fleet.folder / "gate")
    a = run(fleet, "a", store, ["sh", "-c", script])
    wait_for(lambda: fleet.lines("up"))
    os.kill(watchdog_of(a), signal.SIGTERM)
    a.terminate()
    wait_for(lambda: fleet.lines("draining"))
    (fleet.folder / "gate").write_text("\n")
    assert a.wait(30) == 0


@on_etcd
def test_a_stopped_command_is_woken_to_hear_the_term(fleet, store):
    a = run(fleet, "a", store, POLITE, "--drain", "10m")
    os.killpg(fleet.started(1).group, signal.SIGSTOP)
    a.terminate()
    assert a.wait(30) == 128 + signal.SIGTERM


@on_etcd
def test_other_signals_reach_the_command_and_leave_a_standby_alone(fleet, store):
    traps = "".join(f"trap 'echo {s} >>heard' {s}; " for s in ("HUP", "USR1", "USR2"))
    a, _ = pair(fleet, store, ["sh", "-c", traps + POLITE[2]])
    b = fleet.processes["b"]
    for count, number in enumerate((signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2), 1):
        b.send_signal(number)
        a.send_signal(number)
        wait_for(lambda count=count: len(fleet.lines("heard")) == count)
    assert fleet.lines("heard") == ["HUP", "USR1", "USR2"]
    b.terminate()
    assert b.wait(30) == 0
    assert a.poll() is None


@on_etcd
def test_at_a_terminal_the_command_reads_input_and_hears_ctrl_c_once(fleet, store):
    keyboard, terminal = os.openpty()
    script = "trap 'echo INT >>heard; exit 7' INT; read line; echo $line >typed; sleep 600 & wait"
    a = run(
        fleet,
        "a",
        store,
        ["sh", "-c", script],
        stdin=terminal,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    try:
        os.write(keyboard, b"hello\n")
        assert wait_for(lambda: fleet.lines("typed")) == ["hello"]
        os.write(keyboard, b"\x03")
        assert a.wait(30) == 7
        assert fleet.lines("heard") == ["INT"]
    finally:
        os.close(keyboard)
        os.close(terminal)


@networked
def test_a_command_that_exits_hands_on_at_once_and_leaves_nothing(fleet, store):
    a, first = pair(fleet, store, STUBBORN_GRANDCHILD, ttl="30s")
    dog = watchdog_of(a)
    os.kill(first.group, signal.SIGUSR1)
    assert a.wait(20) == 128 + signal.SIGUSR1
    assert_clean_succession(fleet, first)
    assert not os.path.exists(f"/proc/{dog}")


@on_etcd
def test_the_command_gets_its_arguments_streams_and_term(fleet, store, namespace):
    script = 'cat; printf "[%s]" "$@"; echo; env | grep ^COORDINATOR_; echo oops >&2; exit 42'
    done = fleet.call(
        "run", "job", "--url", store, "--", "sh", "-c", script, "sh", "a b", "$X", "--ttl", "é",
        input="piped\n",
    )  # fmt: skip
    assert done.returncode == 42
    piped, arguments, *variables = done.stdout.splitlines()
    assert (piped, arguments) == ("piped", "[a b][$X][--ttl][é]")
    told = dict(line.removeprefix("COORDINATOR_").split("=") for line in variables)
    assert int(told.pop("TOKEN")) > 0
    assert told.pop("TERM")
    assert told == {"NAMESPACE": namespace, "ELECTION": "job"}
    assert "oops" in done.stderr.splitlines()


@on_etcd
def test_the_fence_is_raised_before_the_command_starts(fleet, store):
    dump = "import sqlite3; print(*sqlite3.connect('bank.db').iterdump())"
    script = f'echo $COORDINATOR_TERM; "$0" -c "{dump}"'
    done = fleet.call(
        "run", "job", "--url", store, "--fence", "sqlite:///bank.db", "--",
        "sh", "-c", script, sys.executable,
    )  # fmt: skip
    term, tables = done.stdout.split("\n", 1)
    assert term and term in tables


@pytest.mark.parametrize(
    ("program", "status"), [("no-such-program", 127), ("./text", 126), ("./bad-shebang", 127)]
)
def test_a_command_that_cannot_run_says_why(fleet, program, status):
    (fleet.folder / "text").write_text("words")
    (fleet.folder / "bad-shebang").write_text("#!/no/such/shell\n")
    (fleet.folder / "bad-shebang").chmod(0o755)
    done = fleet.call("run", "job", "--url", "sqlite:///store.db", "--", program)
    assert done.returncode == status
    assert f"cannot run '{program}'" in done.stderr
    assert "Traceback" not in done.stderr


def test_with_the_store_down_nothing_runs_and_a_term_still_stops_it(fleet, sandbox):
    a = run(fleet, "a", f"etcd://127.0.0.1:{sandbox.port()}", POLITE)
    wait_for(lambda: any('"warning"' in line for line in fleet.lines("a.log")))
    a.terminate()
    assert a.wait(30) == 0
    assert fleet.lines("starts") == []
