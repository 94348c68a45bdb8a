"""Seconds in a cron expression, jitter and manual tasks, on the manual clock."""

import pytest

from tests.support.controls import Controls


def serve(cluster, node="a", election="e", runs=None, **options):
    """Notes each run as the seconds of its slot, the seconds of its start, and its key."""
    start, runs = (
        cluster.now.replace(minute=0, second=0, microsecond=0),
        [] if runs is None else runs,
    )
    co = cluster.coordinator(node)

    @co.election(election).task(name="t", **options)
    def task(run):
        times = ((moment - start).total_seconds() for moment in (run.scheduled_at, cluster.now))
        runs.append((*times, run.key))

    cluster.advance()
    return co, runs


@pytest.mark.parametrize(
    ("cron", "slots"),
    [
        ("*/40 * * * * *", [40, 60, 100, 120]),
        ("15 1 0 ? * TUE", [75]),
        ("0 * * * * *", [60, 120]),
        ("0 */2 * * * ?", [120]),
    ],
)
def test_a_leading_field_is_seconds(cluster, cron, slots):
    _, runs = serve(cluster, cron=cron)
    cluster.advance(130)
    assert [run[:2] for run in runs] == [(slot, slot) for slot in slots]


@pytest.mark.parametrize(("catch_up", "slots"), [("latest", [200]), ("all", range(5, 201, 5))])
def test_slots_of_seconds_are_caught_up(cluster, catch_up, slots):
    serve(cluster, cron="*/5 * * * * *", catch_up=catch_up)[0].stop()
    cluster.advance(202)
    _, runs = serve(cluster, "b", cron="*/5 * * * * *", catch_up=catch_up)
    assert [slot for slot, _, _ in runs] == list(slots)


@pytest.mark.parametrize("catch_up", ["latest", "all", "none"])
@pytest.mark.parametrize(("jitter", "most"), [("30s", 30), ("1h", 54)])
def test_jitter_delays_the_start_and_nothing_else(cluster, catch_up, jitter, most):
    _, runs = serve(cluster, cron="* * * * *", jitter=jitter, catch_up=catch_up)
    cluster.advance("30m59s")
    assert [slot for slot, _, _ in runs] == list(range(60, 1801, 60))
    assert runs[0][2] == "coordinator/e/t/2030-01-01T00:01:00.000Z"
    delays = [began - slot for slot, began, _ in runs]
    assert 0 <= min(delays) < most / 3 and most * 2 / 3 < max(delays) <= most


def test_jitter_spreads_elections_and_survives_a_failover(cluster):
    a, runs = serve(cluster, every="10m", jitter="5m", catch_up="none")
    serve(cluster, "b", runs=runs, every="10m", jitter="5m", catch_up="none")
    _, others = serve(cluster, "c", "other", every="10m", jitter="5m")
    cluster.advance("10m")
    assert not runs
    cluster.crash(a)
    cluster.advance("5m")
    assert [slot for slot, _, _ in runs + others] == [600, 600]
    assert runs[0][1] != others[0][1]


def test_a_manual_task_runs_only_when_it_is_triggered(cluster):
    controls, (_, runs) = Controls(cluster), serve(cluster, manual=True)
    cluster.advance("2d")
    assert not runs and not controls.ledger["recent"]
    controls.edit(lambda old: {**old, "triggers": {"t": {"id": "x", "at": controls.ms()}}})
    cluster.advance("2d")
    assert len(runs) == 1
