"""A leader's clock was far ahead for a moment, and its tasks wait for that time to come."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import wait_for

YEAR = 365 * 86_400


def far_ahead(moment):
    return moment > datetime.now(UTC) + timedelta(days=1)


@pytest.fixture
def put_off(url, service, ask, monkeypatch):
    """Start a leader whose clock jumps, and stays wrong until it has run `count` slots."""

    def idle():
        return not ask("status")["elections"][0]["tasks"][0]["running"]

    def start(count=1, **options):
        ran = []

        def charge(run):
            ran.append(run.scheduled_at)

        co, _ = service(url, "a", lambda e: e.task(every="200ms", **options)(charge))
        wait_for(lambda: ran)
        with monkeypatch.context() as patch:
            patch.setattr(co._runtime, "wall", lambda: time.time() + YEAR)
            wait_for(lambda: sum(map(far_ahead, ran)) >= count)
            # One that catches up is never idle, and would outrun the history that is kept.
            wait_for(lambda: options.get("catch_up") == "all" or idle())
        wait_for(idle)
        return co, ran

    return start


def test_it_is_reported_and_the_task_goes_on_under_its_name(put_off, cli, ask):
    _, ran = put_off()
    assert ask("status")["elections"][0]["tasks"][0]["ahead"]
    assert "coordinator realign billing" in cli("status").out
    doctor = cli("doctor")
    assert doctor.code == 1 and "coordinator realign billing" in doctor.out

    early = list(filter(far_ahead, ran))
    (moved,) = ask("realign", "billing")["tasks"]
    assert list(map(datetime.fromisoformat, moved["ran_early"])) == early
    wait_for(lambda: not far_ahead(ran[-1]))
    assert len(set(ran)) == len(ran)
    assert not ask("status")["elections"][0]["tasks"][0]["ahead"]
    assert "nothing was changed" in cli("realign", "billing", "charge").out
    assert_each_slot_has_one_entry(ask)


def assert_each_slot_has_one_entry(ask):
    runs = ask("history", "billing")["runs"]
    expected = datetime.fromisoformat(runs[0]["slot"])
    for run in runs:
        if far_ahead(slot := datetime.fromisoformat(run["slot"])):
            assert run["outcome"] != "skipped"
        else:
            assert slot == expected
            expected += run["count"] * timedelta(milliseconds=200)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
class TestRealign:
    def test_slots_that_ran_early_are_named_even_from_older_pages(self, put_off, cli, ask):
        co, ran = put_off(40, catch_up="all")
        co.stop()
        said = cli("realign", "billing", "charge").out
        count = int(said.splitlines()[1].split()[0].replace(",", ""))
        assert count >= sum(map(far_ahead, ran)) and "again with the same run.key" in said
        assert_each_slot_has_one_entry(ask)
        runs = ask("history", "billing", "--outcome", "skipped")["runs"]
        assert not any(far_ahead(datetime.fromisoformat(run["until"])) for run in runs)

    def test_a_task_that_never_catches_up_goes_on_too(self, put_off, ask):
        _, ran = put_off(catch_up="none", attempts=1)
        ask("realign", "billing")
        wait_for(lambda: not far_ahead(ran[-1]), 15)

    def test_nothing_moves_while_the_clocks_disagree(self, put_off, cli, ask, monkeypatch):
        co, _ = put_off()
        monkeypatch.setattr(co._runtime, "wall", lambda: time.time() + YEAR)
        refused = cli("realign", "billing")
        assert refused.code == 1 and "put the clocks right first" in refused.err
        assert ask("status")["elections"][0]["tasks"][0]["ahead"]
