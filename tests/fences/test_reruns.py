"""A rerun of a slot skips the steps that stand, and takes again those that were undone."""

from contextlib import closing, suppress
from datetime import timedelta

import pytest

from coordinator.fences import SqlFence
from tests.support.controls import Controls


class Shop:
    def __init__(self, cluster, db, fence):
        self.cluster, self.db, self.fence = cluster, db, fence
        self.controls = Controls(cluster)
        self.slot = cluster.now + timedelta(hours=1)
        self.body = None
        self.nodes = [cluster.coordinator(node) for node in "ab"]
        for co in self.nodes:
            co.election("e", fences=[fence]).task(every="1h", name="t")(lambda run: self.body(run))

    def step(self, run, name, *, fails=False, undo=True):
        def note(tx, text):
            count = tx.exec_driver_sql("SELECT count(*) FROM entry").scalar()
            tx.exec_driver_sql(f"INSERT INTO entry (note) VALUES ('{count} {text}')")

        def take(tx):
            if fails:
                raise ValueError(name)
            note(tx, name)

        self.fence.once(
            run, name, take, undo=(lambda tx, _: note(tx, f"-{name}")) if undo else None
        )

    def first(self, body):
        self.body = body
        self.cluster.advance("1h1s")

    def again(self, body):
        self.body = body
        self.controls.rerun(self.slot)
        self.cluster.advance(1)

    @property
    def effects(self):
        return [note.partition(" ")[2] for note in self.db.notes()]

    @property
    def outcomes(self):
        return [entry["outcome"] for entry in self.controls.ledger["recent"]]


@pytest.fixture
def shop(coordinator_cluster, db):
    with closing(SqlFence(db.url)) as fence:
        yield Shop(coordinator_cluster, db, fence)


def test_undone_steps_are_taken_again_and_the_rest_are_not(shop):
    def body(run, fails=False):
        shop.step(run, "mail", undo=False)
        shop.step(run, "charge")
        shop.step(run, "ship", fails=fails)

    shop.first(lambda run: body(run, fails=True))
    shop.again(lambda run: body(run, fails=True))
    shop.again(body)
    shop.again(body)
    assert shop.effects == ["mail", "charge", "-charge", "charge", "-charge", "charge", "ship"]
    assert shop.outcomes == ["failed", "failed", "succeeded", "succeeded"]


def test_a_rerun_that_fails_undoes_its_own_steps_only_even_after_a_crash(shop):
    def longer(run):
        shop.step(run, "charge")
        shop.step(run, "fee")
        run.sleep(5)
        raise ValueError

    shop.first(lambda run: shop.step(run, "charge"))
    shop.again(longer)
    shop.cluster.crash(shop.nodes[0])
    shop.cluster.advance(30)
    assert shop.outcomes == ["succeeded", "interrupted", "failed"]
    assert shop.effects == ["charge", "fee", "-fee"]


@pytest.mark.parametrize(("undo", "then"), [(False, []), (True, ["-wallet", "card"])])
def test_a_step_that_failed_is_tried_again_only_if_no_fallback_stands(shop, undo, then):
    def pay(run, fails=False):
        try:
            shop.step(run, "card", fails=fails)
        except ValueError:
            shop.step(run, "wallet", undo=undo)
        if fails:
            raise KeyError

    shop.first(lambda run: pay(run, fails=True))
    shop.again(pay)
    assert shop.effects == ["wallet", *then]


def test_a_slot_whose_steps_were_pruned_is_not_run(shop):
    calls = []

    def body(run):
        calls.append(run.key)
        with suppress(Exception):
            shop.step(run, "charge")

    shop.first(body)
    (row,) = shop.db.sql("SELECT owner, task, due_at FROM coordinator_run")
    shop.db.sql("DELETE FROM coordinator_step")
    shop.db.sql("DELETE FROM coordinator_run")
    shop.db.sql(
        "INSERT INTO coordinator_watermark VALUES (:a, :b, :c)",
        **dict(zip("abc", row, strict=True)),
    )
    shop.again(body)
    assert (len(calls), shop.effects, shop.outcomes) == (1, ["charge"], ["succeeded", "failed"])
    assert "older than the step records" in shop.controls.ledger["recent"][-1]["error"]


def test_a_cancelled_run_is_undone(shop):
    shop.first(lambda run: (shop.step(run, "charge"), run.sleep(600)))
    shop.controls.cancel()
    assert (shop.effects, shop.outcomes) == (["charge", "-charge"], ["failed"])
