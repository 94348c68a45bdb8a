"""Looking at and steering services that embed the library."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
import time
from datetime import datetime, timedelta

import pytest

from coordinator.admin import AsyncAdmin
from tests.support import wait_for

one_store = pytest.mark.parametrize("store", ["etcd"], indirect=True)
YEARLY = "0 0 29 2 *"


def task(function, name="charge", **options):
    return lambda election: election.task(name=name, **options or {"cron": YEARLY})(function)


def nothing(run):
    pass


@pytest.fixture
def charge(ask):
    """The status of the task, once the leader has taken it up."""

    def look():
        tasks = ask("status", "billing")["elections"][0]["tasks"]
        return tasks[0] if tasks and tasks[0]["schedule"] else None

    return lambda: wait_for(look)


def test_handover_status_and_terms(url, service, cli, ask):
    a, b, c = (service(url, node)[1] for node in "abc")
    first = a.wait(30)
    (status,) = ask("status")["elections"]
    assert status["leader"] == {"node": "a", "token": first.token}
    assert [candidate["node"] for candidate in status["candidates"]] == ["a", "b", "c"]

    refused = cli("handover", "billing", "--to", "d")
    assert refused.code == 2 and "a, b, c" in refused.err
    assert ask("handover", "billing", "--to", "a")["leader"] == status["leader"]
    assert first.active

    leader = ask("handover", "billing", "--to", "c")["leader"]
    assert c.is_leader and leader == {"node": "c", "token": c.term.token}
    wait_for(lambda: len(ask("status")["elections"][0]["candidates"]) == 3)
    assert cli("handover", "billing").code == 0
    assert a.is_leader or b.is_leader

    def reasons():
        return [term["reason"] for term in ask("history", "billing")["terms"]]

    wait_for(lambda: reasons() == ["handover", "handover", None])
    (term,) = ask("history", "billing", "--node", "c")["terms"]
    assert term["token"] == leader["token"] > first.token and term["seconds"] > 0


def test_a_pause_survives_failover_and_every_slot_is_accounted_for(url, service, ask, charge):
    ran = []
    define = task(lambda run: ran.append(run.scheduled_at), every="200ms")
    old, _ = service(url, "a", define)
    service(url, "b", define)
    wait_for(lambda: ran)

    assert ask("pause", "billing", "charge")["paused_tasks"] == ["charge"]
    wait_for(lambda: not charge()["running"])
    before = list(ran)
    old.stop()
    wait_for(lambda: ask("history", "billing", "--node", "b", "--outcome", "skipped")["runs"])
    assert ran == before and charge()["paused"] and not charge()["overdue"]

    assert ask("resume", "billing", "charge")["paused_tasks"] == []
    wait_for(lambda: len(ran) > len(before))
    runs = ask("history", "billing")["runs"]
    expected = datetime.fromisoformat(runs[0]["slot"])
    for run in runs:
        assert datetime.fromisoformat(run["slot"]) == expected
        expected += run["count"] * timedelta(milliseconds=200)
    assert "paused" in {run["error"] for run in runs}


def test_trigger_runs_once_on_the_leader(url, service, ask, charge):
    ran = []
    for node in "ab":
        service(url, node, task(lambda run, node=node: ran.append(node)))
    due = charge()["next"]
    assert ask("pause", "billing")["paused"]
    assert ask("trigger", "billing", "charge", "--wait")["outcome"] == "succeeded"
    ask("handover", "billing")
    assert ask("trigger", "billing", "charge", "--wait")["node"] == "b"
    assert ran == ["a", "b"]
    assert (charge()["next"], charge()["last"]["node"]) == (due, "b")


@one_store
class TestHandover:
    def test_it_waits_for_the_drain(self, url, service, cli, ask, charge):
        release = threading.Event()
        _, old = service(url, "a", task(lambda run: release.wait(60)))
        _, new = service(url, "b", task(nothing))
        charge()
        ask("trigger", "billing", "charge")
        late = cli("handover", "billing", "--timeout", "2s")
        assert late.code == 1 and "draining" in late.err and old.is_leader
        release.set()
        wait_for(lambda: charge()["last"])
        assert charge()["last"]["outcome"] == "succeeded"
        new.wait(30)

    def test_an_ambiguous_or_missing_target_changes_nothing(self, url, service, cli):
        term = service(url, "a")[1].wait(30)
        assert "nobody to hand over to" in cli("handover", "billing").err
        service(url, "twin")
        service(url, "twin")
        result = cli("handover", "billing", "--to", "twin")
        assert result.code == 2 and "several" in result.err
        assert cli("handover", "biling").code == 2
        assert term.active

    def test_a_target_that_cannot_lead_is_a_failure(self, url, service, cli):
        class Broken:
            def raise_to(self, stamp, timeout):
                raise OSError("no route")

        service(url, "a")
        service(url, "b", fences=[Broken()])
        result = cli("handover", "billing", "--to", "b")
        assert result.code == 1 and "'b' did not take over, and 'a' leads" in result.err

    def test_another_program_is_shown_and_never_removed(
        self, url, service, cli, ask, etcd, namespace, sandbox
    ):
        term = service(url, "a")[1].wait(30)
        elect = ["etcdctl", "--endpoints", etcd.hosts(), "elect", f"/{namespace}/elections/billing"]
        sandbox.spawn([*elect, "\x1b[2Jold"], sandbox.folder / "log", stdout=subprocess.DEVNULL)
        wait_for(lambda: len(ask("status")["elections"][0]["candidates"]) == 2)
        service(url, "c")
        assert "waiting: \\x1b[2Jold (another program), c" in cli("status").out
        assert cli("handover", "billing", "--to", "c").code == 1
        assert term.active


@one_store
class TestTrigger:
    def test_a_failure_is_reported(self, url, service, cli, charge):
        service(url, "a", task(lambda run: int("\x1b[2J")))
        charge()
        result = cli("trigger", "billing", "charge", "--wait")
        assert result.code == 1 and "failed on a: ValueError" in result.out
        shown = cli("history", "billing", "--outcome", "FAILED").out
        assert "ValueError" in shown and "triggered" in shown and "\x1b" not in shown

    def test_one_that_timed_out_never_runs(self, url, service, cli, ask, charge):
        release, ran = threading.Event(), []
        service(url, "a", task(lambda run: ran.append(run.key) or release.wait(60)))
        charge()
        ask("trigger", "billing", "charge")
        late = cli("trigger", "billing", "charge", "--timeout", "1s")
        assert late.code == 1 and "withdrawn" in late.err
        release.set()
        wait_for(lambda: charge()["last"])
        ask("trigger", "billing", "charge", "--wait")
        assert len(ran) == 2

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
    def test_one_whose_command_was_signalled_never_runs(
        self, url, service, ask, charge, sandbox, etcd, namespace, number
    ):
        release = threading.Event()
        service(url, "a", task(lambda run: release.wait(120)))
        charge()
        ask("trigger", "billing", "charge")

        def pending():
            get = ["etcdctl", "--endpoints", etcd.hosts(), "get", "--print-value-only"]
            record = subprocess.check_output([*get, f"/{namespace}/records/control/:billing"])
            return json.loads(record)["body"].get("triggers")

        command = ["trigger", "billing", "charge", "--url", url, "--timeout", "2m"]
        asking = sandbox.spawn(
            ["env", "--default-signal", sys.executable, "-m", "coordinator", *command],
            sandbox.folder / "log",
        )
        try:
            wait_for(pending)
            asking.send_signal(number)
            assert (asking.wait(60), pending()) == (128 + number, {})
        finally:
            release.set()

    def test_waiting_ends_if_nobody_takes_up_an_interrupted_run(
        self, url, service, cli, charge, etcd, namespace
    ):
        release = threading.Event()
        with etcd.relay() as relay:
            define = task(lambda run: (relay.cut(), release.wait(60)))
            service(etcd.url(namespace, via=relay), "a", define, ttl=4)
            charge()
            result = cli("trigger", "billing", "charge", "--wait", "--timeout", "3s")
            release.set()
            relay.heal()
        assert result.code == 1 and "no leader took it up" in result.err

    def test_two_at_once_are_not_merged_in_silence(self, url, service, ask, charge):
        release = threading.Event()
        service(url, "a", task(lambda run: release.wait(60)))
        charge()
        ask("trigger", "billing", "charge")

        async def both():
            async with AsyncAdmin(url) as admin:
                asking = [asyncio.create_task(admin.trigger("billing", "charge")) for _ in "12"]
                await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
                release.set()
                return await asyncio.gather(*asking, return_exceptions=True)

        outcomes = sorted(type(each).__name__ for each in asyncio.run(both()))
        assert outcomes == ["Conflict", "RunRecord"]

    def test_it_needs_a_leader_and_a_known_task(self, url, service, cli, charge):
        co, _ = service(url, "a", task(nothing))
        charge()
        for command in ("trigger", "pause", "resume"):
            result = cli(command, "billing", "chrage")
            assert result.code == 2 and "it has charge" in result.err
        co.stop()
        assert "no leader" in cli("trigger", "billing", "charge").err


@one_store
class TestReports:
    def test_an_empty_store(self, url, cli, ask):
        assert ask("status")["elections"] == []
        assert ask("status", "billing")["elections"][0]["leader"] is None
        assert "No elections" in cli("status").out
        assert cli("history", "billing").code == 2

    def test_resume_says_what_is_still_paused(self, url, service, cli, charge):
        service(url, "a", task(nothing))
        charge()
        cli("pause", "billing")
        assert "whole election is still paused" in cli("resume", "billing", "charge").out
        cli("pause", "billing", "charge")
        assert "Still paused" in cli("resume", "billing").out

    def test_differing_and_retired_tasks_are_flagged(self, url, service, cli, charge):
        old, _ = service(url, "a", task(nothing))
        twin, _ = service(url, "b", task(nothing))
        wait_for(lambda: not charge()["differs"])
        other, _ = service(url, "c", task(nothing, cron=YEARLY, tz="Europe/Rome"))
        wait_for(lambda: "charge on c: cron 0 0 29 2 * Europe/Rome" in cli("status").out)
        assert charge()["differs"]
        service(url, "d")
        for co in (other, twin, old):
            co.stop()
        assert (charge()["retired"], charge()["next"]) == (True, None)

    def test_a_stuck_task_is_overdue(self, url, service, cli, ask):
        release = threading.Event()
        service(url, "a", task(lambda run: release.wait(60), every="100ms"))
        wait_for(lambda: "overdue, running since" in cli("status", "--ttl", "2s").out)
        assert not ask("status", "--ttl", "1h")["elections"][0]["tasks"][0]["overdue"]
        release.set()

    def test_the_work_of_a_dead_leader_is_not_shown_as_running(
        self, url, service, ask, charge, etcd, namespace
    ):
        release = threading.Event()
        with etcd.relay() as relay:
            define = task(lambda run: release.wait(60))
            service(etcd.url(namespace, via=relay), "a", define, ttl=4)
            charge()
            ask("trigger", "billing", "charge")
            relay.cut()
            wait_for(lambda: not ask("status")["elections"][0]["leader"])
            past = ask("history", "billing")
            release.set()
            relay.heal()
        assert past["terms"][-1]["reason"] == "node lost"
        assert (past["runs"][-1]["outcome"], past["runs"][-1]["final"]) == ("interrupted", False)

    def test_history_filters(self, url, service, cli, ask):
        def define(election):
            task(nothing, every="20ms", catch_up="all")(election)
            task(lambda run: 1 / 0, "broken", every="100ms")(election)

        co, _ = service(url, "a", define)
        wait_for(lambda: len(ask("history", "billing")["runs"]) > 60 or time.sleep(0.2))
        co.stop()

        def runs(*filters):
            return ask("history", "billing", *filters)["runs"]

        everything, good = runs(), runs("--task", "charge")
        assert good == [run for run in everything if run["task"] == "charge"]
        assert {run["task"] for run in runs("--outcome", "failed")} == {"broken"}
        assert runs("--limit", "3") == everything[-3:]
        between = "--since", good[5]["slot"], "--until", good[9]["slot"]
        assert runs("--task", "charge", *between) == good[5:10]
        assert runs("--since", "20200131") == everything
        assert runs("--since", "1h") == everything and runs("--until", "1h") == []
        assert f"the newest 50 of {len(everything)} runs" in cli("history", "billing").out
