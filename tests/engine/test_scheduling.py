"""Every task option, on the manual clock."""

import asyncio
from datetime import timedelta

import pytest

from coordinator import NotLeader
from coordinator._admin import controls, reports
from coordinator._tasks import pages as history


def second(cluster_start, run):
    return (run.scheduled_at - cluster_start).total_seconds()


class Service:
    """Nodes with one task, `t`, that note each call as (node, second of the slot, attempt)."""

    def __init__(self, cluster):
        self.cluster, self.start, self.calls = cluster, cluster.now, []
        self.operator = cluster.coordinator("operator")

    def add(self, node, body=lambda run: None, drain=30, **options):
        co = self.cluster.coordinator(node, drain=drain)

        @co.election("e").task(**{"every": 10, "name": "t", **options})
        def task(run):
            self.calls.append((node, second(self.start, run), run.attempt))
            body(run)

        self.cluster.advance()
        return co

    def ask(self, function, *args):
        return self.operator._runtime.run(function(self.operator._client, "e", *args))

    @property
    def slots(self):
        return [slot for _, slot, _ in self.calls]

    @property
    def history(self):
        zero = self.start.timestamp()
        return [
            (run["slot"] / 1000 - zero, run.get("outcome"), run.get("attempt", run.get("count")))
            for run in self.ask(reports.runs)
        ]


@pytest.fixture
def service(cluster):
    return Service(cluster)


def test_only_the_leader_runs_and_nothing_is_backfilled(cluster, service):
    cluster.advance(25)
    service.add("a")
    service.add("b")
    cluster.advance(20)
    assert service.calls == [("a", 30, 1), ("a", 40, 1)]


def test_cron_in_a_zone(cluster, service):
    service.add("a", every=None, cron="35 5 * * *", tz="Asia/Kolkata")
    cluster.advance("6m")
    assert service.slots == [300]


@pytest.mark.parametrize(
    ("catch_up", "ran", "skipped"),
    [
        ("latest", [10, 50, 60], [(20, "skipped", 3)]),
        ("all", [10, 20, 30, 40, 50, 60], []),
        ("none", [10, 60], [(20, "skipped", 4)]),
    ],
)
@pytest.mark.parametrize("cause", ["no leader", "a long run"])
def test_catch_up(cluster, service, cause, catch_up, ran, skipped):
    if cause == "no leader":
        first = service.add("a", catch_up=catch_up)
        cluster.advance(15)
        first.stop()
        cluster.advance(40)
        service.add("b", catch_up=catch_up)
        cluster.advance(6)
    else:
        service.add("a", lambda run: run.sleep(45 * (len(service.calls) == 1)), catch_up=catch_up)
        cluster.advance(61)
    assert service.slots == ran
    assert service.history == sorted([(slot, "succeeded", 1) for slot in ran] + skipped)


def test_catching_up_on_all_is_bounded_and_so_is_history(cluster, service):
    service.add("a", every=1, catch_up="all").stop()
    cluster.advance(5000.5)
    service.add("b", every=1, catch_up="all")
    cluster.advance(0.1)
    assert service.slots == list(range(4001, 5001))
    assert service.history[0] == (1, "skipped", 4000)
    cluster.advance(200)
    kept = [slot for slot, _, _ in service.history]
    assert 1000 < len(kept) <= history.PAGE_SIZE * (history.PAGES + 1)
    assert kept == list(range(5201 - len(kept), 5201))


def test_overlap(cluster, service):
    service.add("a", lambda run: run.sleep(25), overlap=True)
    cluster.advance(36)
    assert service.history == [(10, "succeeded", 1), (20, None, 1), (30, None, 1)]


def test_a_failure_is_final_unless_retry_on_lists_it(cluster, service):
    def body(run):
        raise KeyError("no") if len(service.calls) == 1 else OSError("later")

    service.add("a", body, retry_on=[OSError], attempts=2)
    cluster.advance(25)
    assert service.history == [(10, "failed", 1), (20, "failed", 1), (20, "failed", 2)]
    assert service.ask(reports.runs)[0]["error"] == "KeyError: 'no'"


def test_system_exit_is_only_a_failure(cluster, service):
    service.add("a", lambda run: exit(3))
    cluster.advance(21)
    assert service.history == [(10, "failed", 1), (20, "failed", 1)]


def test_an_interrupted_run_is_rerun_under_its_key_up_to_attempts(cluster, service):
    keys = []

    def body(run):
        keys.append(run.key)
        run.sleep(1000)

    nodes = [service.add(name, body, every=100, attempts=2) for name in "abc"]
    cluster.advance(101)
    for co in nodes[:2]:
        cluster.crash(co)
        cluster.advance(15)
    assert service.calls == [("a", 100, 1), ("b", 100, 2)]
    assert keys[0] == keys[1] and keys[0].endswith("/e/t/2030-01-01T00:01:40.000Z")
    assert service.history == [(100, "interrupted", 1), (100, "interrupted", 2)]


def test_a_timeout_fails_the_run_and_stops_its_writes(cluster, service):
    stopped = []

    def body(run):
        for call in (lambda: run.sleep(100), run.check, lambda: run.term.state.put("k", 1)):
            with pytest.raises(NotLeader, match="timeout"):
                call()
            stopped.append(cluster.now - service.start)

    co = service.add("a", body, timeout=3)
    cluster.advance(15)
    assert stopped == [timedelta(seconds=13)] * 3
    assert service.history == [(10, "failed", 1)]
    assert co.election("e").is_leader


def test_a_task_that_will_not_return_holds_up_only_itself(cluster, service):
    election, ticks = cluster.coordinator("a").election("e"), []

    @election.task(every=10, timeout=1)
    async def stubborn(run):
        service.calls.append(("a", second(service.start, run), 1))
        try:
            await asyncio.sleep(100)
        except asyncio.CancelledError:
            await asyncio.sleep(24)

    election.task(every=1, name="tick")(lambda run: ticks.append(cluster.now == run.scheduled_at))
    cluster.advance(35.5)
    assert service.slots == [10, 30]
    assert ticks == [True] * 35


def test_async_sleep_raises_on_deposal(cluster):
    co, raised = cluster.aio_coordinator("a"), []

    @co.election("e").task(every=10)
    async def task(run):
        try:
            await run.sleep(1000)
        except NotLeader as error:
            raised.append(error)

    cluster.advance(11)
    cluster.partition(co)
    cluster.advance(10)
    assert len(raised) == 1


@pytest.mark.parametrize(
    ("drain", "expected"),
    [(30, [(100, "succeeded", 1)]), (5, [(100, "interrupted", 1), (100, None, 2)])],
)
def test_stopping_drains_up_to_the_limit(cluster, service, drain, expected):
    a = service.add("a", lambda run: run.sleep(25), every=100, drain=drain)
    service.add("b", lambda run: run.sleep(25), every=100)
    cluster.advance(101)
    a.stop()
    cluster.advance(1)
    assert service.history == expected


def test_a_task_may_resign_without_waiting_for_itself(cluster, service):
    a = service.add("a", lambda run: a.election("e").resign())
    service.add("b")
    cluster.advance(21)
    assert service.calls == [("a", 10, 1), ("b", 20, 1)]
    assert service.history == [(10, "succeeded", 1), (20, "succeeded", 1)]


def test_a_new_schedule_starts_afresh(cluster, service):
    service.add("a", every=100).stop()
    cluster.advance(55)
    service.add("b", catch_up="all")
    cluster.advance(10)
    assert service.slots == [60]


def test_paused_slots_are_skipped_even_if_no_leader_saw_the_pause(cluster, service):
    service.add("a", catch_up="all").stop()
    for wait, paused in ((15, True), (30, False)):
        cluster.advance(wait)
        service.ask(controls.set_paused, "t", paused)
    cluster.advance(10)
    service.add("b", catch_up="all")
    assert service.history == [(10, "succeeded", 1), (20, "skipped", 3), (50, "succeeded", 1)]


def test_slots_that_the_old_schedule_left_are_recorded(cluster, service):
    service.add("a", every=None, cron="* * * * *").stop()
    cluster.advance(130)
    service.add("b", every=None, cron="*/3 * * * *")
    cluster.advance(60)
    assert service.history == [(60, "skipped", 2), (180, "succeeded", 1)]
    assert service.ask(reports.runs)[0]["error"] == "rescheduled"


@pytest.mark.parametrize("leader", ["busy", "away"])
def test_pauses_skip_only_their_own_slots_and_keep_the_backlog(cluster, service, leader):
    def body(run):
        run.sleep(75 * (leader == "busy" and len(service.calls) == 1))

    a = service.add("a", body, catch_up="all")
    cluster.advance(11)
    if leader == "away":
        a.stop()
    for wait in (22, 1, 5, 2, 18, 2):  # Pauses over no slot, over 40 and over 60.
        cluster.advance(wait)
        service.ask(controls.set_paused, "t", wait > 2)
    service.add("b", body, catch_up="all")
    cluster.advance(25)
    assert service.slots == [10, 20, 30, 50, 70, 80]
    skipped = [run for run in service.ask(reports.runs) if run["outcome"] == "skipped"]
    assert [(run["count"], run["error"]) for run in skipped] == [(1, "paused")] * 2


def test_a_claim_that_is_in_flight_fails_once_pause_has_returned(cluster, service):
    a = service.add("a")
    cluster.advance(9.9)
    cluster.partition(a)
    cluster.advance(0.09)
    service.ask(controls.set_paused, "t", True)
    cluster.heal(a)
    cluster.advance(5)
    assert (service.calls, service.history) == ([], [(10, "skipped", 1)])


@pytest.mark.parametrize("job", [35, 500])
def test_a_long_run_starves_no_other_task_while_it_drains(cluster, service, caplog, job):
    caplog.set_level("INFO", "coordinator")
    nodes = [service.add(name, lambda run: run.sleep(1), every=5, drain=60) for name in "ab"]
    for co in nodes:
        co.election("e").task(every=100, name="long")(lambda run: run.sleep(job))
    cluster.advance(100.5)
    nodes[0].stop()
    assert (cluster.now - service.start).seconds == min(101 + job, 160)
    cluster.advance(20)
    assert service.slots == list(range(5, int(service.slots[-1]) + 1, 5))
    assert {attempt for _, _, attempt in service.calls} == {1} and service.calls[-1][0] == "b"
    assert "drain waits" in caplog.text and "/e/long/2030-01-01T00:01:40" in caplog.text


class Empty(Exception):
    def __len__(self):
        return 0


class Unspeakable(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize("error", [Empty, Unspeakable])
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_any_exception_fails_its_run(cluster, service, error, kind):
    def fail(run):
        raise error

    async def afail(run):
        raise error

    election = cluster.coordinator("a").election("e")
    election.task(every=10)(fail if kind == "sync" else afail)
    cluster.advance(21)
    assert service.history == [(10, "failed", 1), (20, "failed", 1)]
    assert service.ask(reports.runs)[0]["error"].startswith(error.__name__)


def test_a_task_that_hands_back_a_generator_has_not_succeeded(cluster, service):
    cluster.coordinator("a").election("e").task(every=10, name="t")(lambda run: (n for n in "a"))
    cluster.advance(11)
    assert service.history == [(10, "failed", 1)]


def test_a_leader_whose_clock_is_behind_repeats_no_slot(cluster, service):
    a, b = service.add("a"), service.add("b")
    cluster.skew(b, -25)
    cluster.advance(31)
    a.stop()
    cluster.advance(40)
    assert service.slots == [10, 20, 30, 40]


def test_the_history_of_a_removed_task_is_forgotten_once_cold(cluster, service):
    old = service.add("a", name="old", every=1)
    cluster.advance(40)
    old.stop()
    for days, expected in ((1, {"old", "t"}), (30, {"t"})):
        new = service.add("b", every=1000)
        cluster.skew(new, days * 86_400)
        cluster.advance("10m1s")
        new.stop()
        assert set(service.ask(reports.ledgers_of)) == expected
    assert not service.operator._runtime.run(service.operator._client.records.read("runs/e/old"))
