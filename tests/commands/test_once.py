"""`coordinator once`, as the processes that several hosts' crons would start."""

import asyncio
import json
import os
import signal
from datetime import UTC, datetime

import pytest

from coordinator._commands.once import run_once
from coordinator._model import to_ms
from coordinator._tasks.schedule import Cron, Every
from coordinator.aio import Coordinator
from tests.support import wait_for
from tests.support.wrappers import POLITE, STUBBORN, group_exists

on_etcd = pytest.mark.parametrize("store", ["etcd"], indirect=True)
ONE_SLOT = ("--every", "36500d")
HOUR = 3_600_000


def once(fleet, node, url, command, *options):
    return fleet.start(node, "once", "job", "--url", url, *options, "--", *command)


def arrive(url, moment, schedule, script='echo "$COORDINATOR_SCHEDULED_AT" >>slots'):
    """A host whose clock says `moment`."""
    return asyncio.run(run_once(Coordinator(url), "job", schedule, moment, ["sh", "-c", script]))


def runs(fleet, url):
    done = fleet.call("history", "job", "--url", url, "--json", "--limit", "1000")
    return sorted(json.loads(done.stdout)["runs"], key=lambda run: run["slot"])


@pytest.fixture
def here(fleet, monkeypatch):
    monkeypatch.chdir(fleet.folder)


@pytest.mark.parametrize("store", ["sqlite", "etcd", "zookeeper"], indirect=True)
def test_of_hosts_that_come_together_one_runs_and_the_rest_leave_at_once(fleet, store):
    os.mkfifo(fleet.folder / "gate")
    command = ["sh", "-c", "echo $NODE >>ran; read _ <gate; exit 3"]
    hosts = {
        node: once(fleet, node, store, command, *ONE_SLOT, "--log-level=error") for node in "abc"
    }
    winner = hosts.pop(wait_for(lambda: fleet.lines("ran"), 60)[0])
    for node, host in hosts.items():
        assert host.wait(60) == 0
        assert fleet.lines(f"{node}.log") == []
    (fleet.folder / "gate").write_text("\n")
    assert winner.wait(30) == 3
    assert len(fleet.lines("ran")) == 1


@on_etcd
def test_a_host_that_comes_after_the_winner_has_finished_says_nothing(fleet, store, namespace):
    script = "echo $COORDINATOR_RUN_KEY $COORDINATOR_SCHEDULED_AT; [ $COORDINATOR_TOKEN -gt 0 ]"
    arguments = ("once", "job", "--url", store, *ONE_SLOT, "--", "sh", "-c", script)
    first, second = fleet.call(*arguments), fleet.call(*arguments)
    assert (first.returncode, first.stderr) == (0, "")
    assert first.stdout.split() == [
        f"{namespace}/job/once/1970-01-01T00:00:00.000Z",
        "1970-01-01T00:00:00+00:00",
    ]
    assert (second.returncode, second.stdout, second.stderr) == (0, "", "")
    status = json.loads(fleet.call("status", "--url", store, "--json").stdout)
    assert [election["name"] for election in status["elections"]] == ["job"]


@on_etcd
def test_every_slot_is_accounted_for_and_a_slow_clock_reruns_none(fleet, here, store):
    for hour in [1, 1, 4, 3, *range(5, 21)]:
        assert arrive(store, hour * HOUR + 59_000, Every(HOUR)) == 0
    assert arrive(store, 21 * HOUR, Every(HOUR), "exit 9") == 9
    assert [int(slot[11:13]) for slot in fleet.lines("slots")] == [1, *range(4, 21)]
    history = runs(fleet, store)
    assert [run["outcome"] for run in history] == [
        "succeeded",
        "skipped",
        *["succeeded"] * 17,
        "failed",
    ]
    assert history[-1]["error"] == "exit status 9"


@on_etcd
@pytest.mark.parametrize(
    ("arrivals", "slots"),
    [
        (["03-30T00:45", "03-30T01:00", "03-30T01:30"], ["03-29T01:30", "03-30T01:00"]),
        (["10-26T00:30", "10-26T01:30", "10-27T01:30"], ["10-26T00:30", "10-27T01:30"]),
    ],
    ids=["spring", "autumn"],
)
def test_a_change_of_clocks_neither_drops_nor_doubles_a_slot(fleet, here, store, arrivals, slots):
    for arrival in arrivals:
        moment = to_ms(datetime.fromisoformat(f"2031-{arrival}").replace(tzinfo=UTC))
        arrive(store, moment, Cron.parse("30 2 * * *", "Europe/Rome"))
    assert [slot[5:16] for slot in fleet.lines("slots")] == slots


@on_etcd
def test_a_killed_winner_is_recorded_as_interrupted_and_a_live_one_is_not(fleet, store):
    options = ("--every", "10ms", "--ttl", "4s")
    killed = once(fleet, "a", store, STUBBORN, *options)
    group = fleet.started(1).group
    live = once(fleet, "b", store, POLITE, *options)
    fleet.started(2)
    killed.kill()
    wait_for(lambda: not group_exists(group))

    def outcomes():
        fleet.call("once", "job", "--url", store, "--node", "c", *options, "--", "true")
        return {run["node"]: run["outcome"] for run in runs(fleet, store) if run["attempt"]}

    wait_for(lambda: outcomes()["a"] == "interrupted", 60)
    assert outcomes()["b"] == "running"
    live.terminate()
    assert live.wait(30) == 128 + signal.SIGTERM


def test_a_winner_that_is_cut_off_ends_its_command_and_fails(fleet, etcd, namespace):
    with etcd.relay() as relay:
        host = once(fleet, "a", etcd.url(namespace, via=relay), STUBBORN, *ONE_SLOT, "--ttl=4s")
        group = fleet.started(1).group
        relay.cut()
        assert host.wait(60) == 69
    assert not group_exists(group)


@on_etcd
def test_a_paused_job_is_skipped(fleet, here, store):
    arrive(store, HOUR, Every(HOUR))
    assert fleet.call("pause", "job", "--url", store).returncode == 0
    assert arrive(store, 2 * HOUR, Every(HOUR)) == 0
    assert len(fleet.lines("slots")) == 1
    assert runs(fleet, store)[-1]["error"] == "paused"


def test_with_the_store_down_nothing_runs(fleet, sandbox):
    endpoint = f"127.0.0.1:{sandbox.port()}"
    options = ("--url", f"etcd://{endpoint}", "--ttl", "1s", *ONE_SLOT)
    done = fleet.call("once", "job", *options, "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (69, "")
    assert endpoint in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "true"], 2, "give one schedule"),
        (["--every=1h", "--cron=@daily", "--", "true"], 2, "give one schedule"),
        (["--every=1d", "--tz=Europe/Rome", "--", "true"], 2, "takes no --tz"),
        (["--cron=0 0 * *", "--", "true"], 2, "bad cron expression"),
        (["--every=1h", "--", "no-such-program"], 127, "no such program"),
    ],
)
def test_bad_input_takes_no_slot(fleet, arguments, status, message):
    done = fleet.call("once", "job", "--url", "sqlite:///store.db", *arguments)
    assert done.returncode == status
    assert message in done.stderr
    assert not (fleet.folder / "store.db").exists()
