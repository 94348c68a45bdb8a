"""`coordinator.admin`, beside services that embed the library."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, asdict
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text

from coordinator import ConfigError, Conflict, Coordinator, Unavailable, _cli
from coordinator.admin import Admin, AsyncAdmin
from coordinator.fences import SqlFence
from tests.support import wait_for

one_store = pytest.mark.parametrize("store", ["etcd"], indirect=True)
OPPOSITE = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=12)
DAILY = f"0 {OPPOSITE.hour} * * *"
"""Its last slot was `OPPOSITE`, and the next is far from any test."""
BEFORE_YEAR_1 = datetime.fromisoformat("0001-01-01T00:00+05:00")


@pytest.fixture
def admin(url):
    with Admin(url, timeout=30) as admin:
        yield admin


@pytest.fixture
def lead(url, service, admin):
    """Start a node with the task `charge`, and wait until a leader has taken that up."""

    def start(function=lambda run: None, node="a", fences=(), **options):
        options = options if "every" in options else {"cron": DAILY, **options}
        define = lambda election: election.task(name="charge", **options)(function)  # noqa: E731
        co, _ = service(url, node, define, fences=fences)
        wait_for(lambda: any(task.schedule for task in admin.status().elections[0].tasks))
        return co

    return start


def charge(admin):
    return admin.status("billing").elections[0].tasks[0]


def concerns(admin):
    return [(each.kind, each.task) for each in admin.status().attention]


def queue(admin):
    return [each.node for each in admin.status("billing").elections[0].candidates]


def hang(run):
    run.sleep(600)


def fail(run):
    raise ValueError("no funds")


def test_each_operators_command_has_its_method():
    commands = {name.replace("-", "_") for s in ("Look", "Steer") for name in _cli.SECTIONS[s]}
    for kind in (Admin, AsyncAdmin):
        methods = {name for name in dir(kind) if not name.startswith("_")}
        assert methods - {"close"} == commands - {"dashboard"}


def test_every_control_on_every_store(lead, admin, ask):
    failing = [False]
    for node in "ab":
        lead(lambda run: fail(run) if failing[0] else run.sleep(600), node)

    admin.trigger("billing", "charge", slot=OPPOSITE, by="ada", reason="why not")
    with pytest.raises(Conflict, match="still open"):
        admin.trigger("billing", "charge", slot=OPPOSITE)
    (run,) = admin.cancel("billing", "charge").runs
    assert (run.slot, run.outcome, run.cancelled, run.final) == (OPPOSITE, "failed", True, True)

    assert admin.cordon("a").elections == ("billing",) and queue(admin) == ["b"]
    failing[0] = True
    wait_for(lambda: [t.reason for t in admin.history("billing").terms] == ["cordoned", None])
    assert admin.trigger("billing", "charge", wait=True).node == "b"
    output = admin.logs("billing", "charge")
    assert "in fail" in output.traceback and output.error == "ValueError: no funds"
    admin.pause("billing", duration="1h")

    def as_json(result):
        return json.loads(json.dumps(asdict(result), default=datetime.isoformat))

    past = admin.history("billing", node="a")
    assert ask("status") == as_json(admin.status())
    assert ask("history", "billing", "--node", "a") == as_json(past)
    assert ask("logs", "billing", "charge") == as_json(output)
    first = admin.history("billing").actions[0]
    assert (first.action, first.by, first.reason) == ("trigger", "ada", "why not")
    with pytest.raises(FrozenInstanceError):
        first.by = "somebody else"

    admin.uncordon("a")
    wait_for(lambda: queue(admin) == ["b", "a"])


@pytest.mark.parametrize("name", ["etcd", "zookeeper", "postgresql", "redis"])
def test_one_client_fails_in_an_outage_and_works_after_it(name, request, namespace, service):
    server = request.getfixturevalue(name)
    service(server.url(namespace), "a")

    def answers():
        try:
            return queue(admin) == ["a"]
        except Unavailable:
            return False

    with server.relay() as relay:
        with Admin(server.url(namespace, via=relay), ttl=2, timeout=0.5) as admin:
            wait_for(answers, 60)
            relay.cut()
            with pytest.raises(Unavailable, match="gave up"):
                admin.status()
            relay.heal()
            wait_for(answers, 60)
        with pytest.raises(ConfigError, match="is closed"):
            admin.status()


@one_store
class TestControls:
    def test_cancelling_an_async_trigger_withdraws_it(self, url, lead, admin):
        release, ran = threading.Event(), []
        lead(lambda run: ran.append(run.key) or release.wait(60))
        admin.trigger("billing", "charge")

        async def change_of_mind():
            async with AsyncAdmin(url) as other:
                asking = asyncio.create_task(other.trigger("billing", "charge"))
                while len((await other.history("billing")).actions) < 2:
                    await asyncio.sleep(0.05)
                asking.cancel()

        asyncio.run(change_of_mind())
        assert [each.withdrawn for each in admin.history("billing").actions] == [False, True]
        release.set()
        admin.trigger("billing", "charge", wait=True)
        assert len(ran) == 2

    def test_a_trigger_that_ran_is_not_reported_withdrawn_after_another(
        self, url, lead, admin, monkeypatch
    ):
        release, ran = threading.Event(), []
        lead(lambda run: ran.append(run.key) or release.wait(60))
        admin.trigger("billing", "charge")

        async def look_away():
            async with AsyncAdmin(url) as slow:
                with monkeypatch.context() as patch:
                    patch.setattr("coordinator._admin.controls.POLL", 600)
                    asking = asyncio.create_task(slow.trigger("billing", "charge"))
                    while len((await slow.history("billing")).actions) < 2:
                        await asyncio.sleep(0.05)
                    await slow.status()
                release.set()
                wait_for(lambda: len(ran) == 2)
                admin.trigger("billing", "charge")
                asking.cancel()

        asyncio.run(look_away())
        assert [each.withdrawn for each in admin.history("billing").actions] == [False] * 3

    def test_a_slot_in_the_history_runs_again_after_its_schedule_has_changed(self, lead, admin):
        with lead(fail, every="100ms"):
            failed = wait_for(lambda: charge(admin).last)
        keys = []
        lead(lambda run: keys.append(run.scheduled_at), cron="0 0 29 2 *")
        wait_for(lambda: charge(admin).schedule.startswith("cron"))
        assert admin.trigger("billing", "charge", slot=failed.slot, wait=True).rerun
        assert keys[-1] == failed.slot
        with pytest.raises(ConfigError, match="not a past slot"):
            admin.trigger("billing", "charge", slot=failed.slot + timedelta(milliseconds=1))

    def test_mending_an_older_slot_does_not_hide_a_newer_failure(self, lead, admin):
        broken = {OPPOSITE, older := OPPOSITE - timedelta(days=1)}
        lead(lambda run: run.scheduled_at in broken and fail(run))
        for slot in (OPPOSITE, older):
            admin.trigger("billing", "charge", slot=slot, wait=True)
        for slot, left in ((older, [("failed", "charge")]), (OPPOSITE, [])):
            broken.remove(slot)
            admin.trigger("billing", "charge", slot=slot, wait=True)
            assert (charge(admin).last.slot, concerns(admin)) == (OPPOSITE, left)

    def test_a_pause_ends_by_itself(self, lead, admin):
        ran = []
        lead(lambda run: ran.append(run.scheduled_at), every="100ms")
        ends = admin.pause("billing", "charge", duration="1500ms").ends
        since = datetime.now(UTC) + timedelta(milliseconds=50)
        wait_for(lambda: ran and ran[-1] > ends)
        assert not [slot for slot in ran if since < slot < ends]
        assert (charge(admin).paused, charge(admin).pause) == (False, None)

    def test_a_cancel_stops_overlapping_runs_and_one_that_waits_for_a_retry(self, lead, admin):
        def work(run):
            return fail(run) if run.scheduled_at == OPPOSITE else run.sleep(600)

        lead(work, overlap=True, attempts=1000, retry_on=[ValueError])
        for slot in (None, None, OPPOSITE):
            admin.trigger("billing", "charge", slot=slot)
        wait_for(lambda: admin.history("billing", outcomes=["failed"]).runs[3:])
        stopped = admin.cancel("billing", "charge").runs
        assert [(run.cancelled, run.final) for run in stopped] == [(True, True)] * 3
        assert not charge(admin).running and concerns(admin) == []

    def test_a_rerun_repeats_no_step_and_an_old_slot_is_refused(self, lead, admin, tmp_path):
        bank, steps = SqlFence(f"sqlite:///{tmp_path}/bank.db"), []

        def work(run):
            bank.once(run, "debit", lambda tx: steps.append(tx.scalar(text("SELECT 1"))))

        lead(work, fences=[bank])
        for _ in range(2):
            run = admin.trigger("billing", "charge", slot=OPPOSITE, wait=True)
            assert run.outcome == "succeeded"
        with pytest.raises(Conflict, match="may have been pruned"):
            admin.trigger("billing", "charge", slot=OPPOSITE - timedelta(days=30))
        assert steps == [1]

    def test_two_operators_cannot_each_cordon_one_of_the_last_two(self, url, lead, admin):
        for node in "ab":
            lead(node=node)

        async def both():
            async with AsyncAdmin(url) as one, AsyncAdmin(url) as other:
                await asyncio.gather(one.status(), other.status())
                asking = one.cordon("a", wait=False), other.cordon("b", wait=False)
                return await asyncio.gather(*asking, return_exceptions=True)

        assert sorted(type(each).__name__ for each in asyncio.run(both())) == [
            "Conflict",
            "CordonResult",
        ]
        assert len(admin.status().cordons) == 1

    def test_nodes_with_default_names_are_cordoned_by_their_host(self, lead, admin, cli):
        lead(node="a")
        lead(node=None)
        unnamed = admin.status().elections[0].candidates[1]
        assert f"cordon {unnamed.host}" in cli("cordon", unnamed.node).out
        admin.uncordon(unnamed.node)
        wait_for(lambda: len(queue(admin)) == 2)
        assert admin.cordon(unnamed.host).host is None and queue(admin) == ["a"]

    def test_the_log_of_actions_is_bounded_and_loses_none_to_a_race(self, lead, admin):
        lead()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: admin.resume("billing", reason=str(n)), range(12)))
        assert {each.reason for each in admin.history("billing").actions} == {*map(str, range(12))}
        for number in range(25):
            admin.resume("billing", by=str(number), reason="\N{FIRE}" * 500)
        kept = [each.by for each in admin.history("billing").actions]
        assert 10 < len(kept) < 25 and kept == [str(n) for n in range(25 - len(kept), 25)]

    def test_bad_input_changes_nothing(self, lead, admin):
        lead()
        before = admin.status()
        for call, message in [
            (lambda: admin.pause("billing", reason="x" * 501), "bad reason"),
            (lambda: admin.pause("billing", duration="soon"), "bad duration"),
            (lambda: admin.pause("billing", ""), "no task"),
            (lambda: admin.pause("billing", "../../control/billing"), "no task"),
            (lambda: admin.pause("billing", "CHARGE"), "Did you mean 'charge'"),
            (lambda: admin.pause("a/b"), "bad election name"),
            (lambda: admin.cordon("a\n", force=True), "bad node"),
            (lambda: admin.trigger("billing", "charge", slot=datetime(2030, 1, 1)), "time zone"),
            (lambda: admin.logs("billing", "charge", slot=BEFORE_YEAR_1), "bad slot"),
            (lambda: admin.history("billing", outcomes="failed"), "bad outcomes"),
            (lambda: admin.history("billing", limit=0), "bad limit"),
            (lambda: admin.token_floor("billing", ["file:///tmp"]), "bad fences"),
        ]:
            with pytest.raises(ConfigError, match=message):
                call()
        assert admin.status() == before and admin.history("billing").actions == ()


@one_store
class TestAttention:
    def test_no_election_and_no_leader(self, lead, admin, cli):
        assert cli("status", "--check").code == cli("status", "typo", "--check").code == 1
        co = lead()
        assert cli("status", "--check", "--json").code == 0
        co.stop()
        assert concerns(admin) == [("no leader", None)] and cli("status").code == 0
        admin.pause("billing", duration="1h")
        assert concerns(admin) == []
        admin.pause("billing")
        assert concerns(admin) == [("no leader", None), ("paused", None)]

    def test_a_task_is_overdue_though_it_never_succeeded(self, url, lead):
        lead(hang, every="100ms")
        with Admin(url, ttl=1, timeout=30) as impatient:
            wait_for(lambda: ("overdue", "charge") in concerns(impatient))
            assert charge(impatient).last_success is None
            impatient.pause("billing")
            impatient.cancel("billing", "charge")

    def test_missed_slots_count_until_somebody_acts(self, lead, admin):
        release = threading.Event()
        # The second run goes on until the test has seen the slots that the first made it miss.
        runs = iter([lambda run: run.sleep(0.5), lambda run: release.wait(60)])
        lead(lambda run: next(runs, lambda run: None)(run), every="100ms")
        wait_for(lambda: ("skipped", "charge") in concerns(admin))
        admin.pause("billing", duration="1h")
        release.set()
        wait_for(lambda: not charge(admin).running)
        assert concerns(admin) == [("skipped", "charge")]
        admin.trigger("billing", "charge", wait=True)
        assert concerns(admin) == []

    def test_an_interrupted_run(self, url, lead, admin):
        with Coordinator(url, node="a", drain=0) as co:
            co.election("billing").task(name="charge", cron=DAILY, attempts=1)(hang)
            wait_for(lambda: queue(admin))
            lead(node="b", attempts=1)
            admin.trigger("billing", "charge")
        wait_for(lambda: charge(admin).last and charge(admin).last.final)
        assert concerns(admin) == [("interrupted", "charge")]

    def test_a_failure_is_seen_behind_a_page_that_has_just_been_turned(self, url, service, admin):
        _, election = service(url, "a")
        admin.pause("billing", duration="1h")
        election.task(name="charge", every="50ms")(fail)
        # Skipped slots and failures alternate, so the 17th entry is left alone in the ledger.
        for failures in range(10):
            wait_for(lambda n=failures: len(admin.history("billing").runs) > 2 * n)
            assert concerns(admin) == [("failed", "charge")] * (failures > 0)
            admin.trigger("billing", "charge", wait=True)
