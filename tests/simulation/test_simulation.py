"""A thousand seeds, and the proof that they would catch a missing guard."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import sqlalchemy

from coordinator._drills import observations
from coordinator._drills.checker import check
from coordinator._election import control, handover
from coordinator._election.cordon import Cordon
from coordinator._election.term import TermState
from coordinator._steps import passes
from coordinator._steps.passes import Steps
from coordinator._steps.sql_store import SqlStepStore
from coordinator._store.store import Store
from coordinator._tasks import ledger
from coordinator.backend import Leave, Ticket
from tests.simulation.banks import ModelBank, SqliteBank
from tests.simulation.simulation import Simulation

BATCH = 125


@pytest.fixture
def on_sqlite(tmp_path):
    def simulate(seed):
        with closing(SqliteBank(tmp_path / f"{seed}.db")) as bank:
            return Simulation(seed, bank).run()

    return simulate


def on_model(seed):
    return Simulation(seed).run()


@pytest.mark.parametrize("first", range(0, 1000, BATCH))
def test_every_promise_holds(first):
    seen = Counter()
    for seed in range(first, first + BATCH):
        result = on_model(seed)
        assert not result.failures, f"replay with: python -m tests.simulation --seed {seed}"
        seen.update(fault.name for fault in result.history.faults)
        seen.update(record.outcome for record in result.history.slots)
        seen.update(write.outcome for write in result.history.writes)
        seen.update(entry.kind for entry in result.history.ledger)
    # A storm that had grown too mild would pass as well.
    faults = {"freeze", "suspend", "partition", "outage", "crash", "handover", "resign", "skew"}
    faults |= {"bank outage", "deploy", "pause", "timed pause", "cancel", "rerun", "cordon"}
    assert faults | {"interrupted", "skipped", "refused", "undo"} <= seen.keys()


def test_every_promise_holds_through_the_real_sql_fence(on_sqlite):
    for seed in range(10):
        assert not on_sqlite(seed).failures, seed


def no_fence_check(patch):
    patch.setattr(ModelBank, "admits", lambda bank, stamp: True)


def no_deadline(patch):
    """Belief becomes a flag, which stays up until the engine gets round to lowering it."""
    patch.setattr(TermState, "active", property(lambda t: not t.hold.lapsed and not t.ended))


def no_ticket_guard_on_commits(patch):
    def commit(store, changes, guards=(), real=Store.commit):
        if not isinstance(changes[0], Leave):
            guards = [guard for guard in guards if not isinstance(guard, Ticket)]
        return real(store, changes, guards)

    patch.setattr(Store, "commit", commit)


def no_guard_on_handover(patch):
    patch.setattr(handover, "removal_guards", lambda own, target: [target])


def no_step_record(patch):
    def claim(ledger, link, conn, step, *args, real=SqlStepStore._claim):
        forget = sqlalchemy.text("DELETE FROM coordinator_step WHERE run = :run AND step = :step")
        conn.execute(forget, {"run": ledger.run, "step": step})
        return real(ledger, link, conn, step, *args)

    patch.setattr(SqlStepStore, "_claim", claim)


@pytest.mark.parametrize(
    ("switch_off", "promise", "words"),
    [
        (no_fence_check, 2, "the bank took"),
        (no_deadline, 3, "both believed"),
        (no_ticket_guard_on_commits, 2, "the state took"),
        (no_guard_on_handover, 3, "both believed"),
        (no_step_record, 5, "committed 2 times"),
    ],
)
def test_a_missing_guard_is_caught(switch_off, promise, words, monkeypatch, on_sqlite):
    simulate = on_sqlite if switch_off is no_step_record else on_model
    switch_off(monkeypatch)
    for seed in range(1000):
        judged = simulate(seed).verdict.promises[promise - 1]
        if judged.outcome == "broke" and words in "".join(judged.details):
            print(f"caught by seed {seed}")
            return
    pytest.fail("a thousand seeds did not notice")


def no_failure_is_followed(patch):
    patch.setattr(Steps, "follow", lambda steps, step: None)


def a_replay_commits_its_writes(patch):
    patch.setattr(passes, "_doing", SimpleNamespace(get=lambda: "undo", set=id, reset=id))


def every_failure_needs_the_bank(patch):
    patch.setattr(Steps, "close", lambda steps: setattr(steps, "stores", None))


def a_pause_skips_the_backlog(patch):
    def pauses_of(record, task):
        return [p if p["until"] else {**p, "since": 0} for p in control.pauses_of(record, task)]

    patch.setattr(ledger, "pauses_of", pauses_of)


def only_the_latest_pause_counts(patch):
    def pauses_of(record, task):
        return control.pauses_of({**record, "earlier_pauses": []}, task)

    patch.setattr(ledger, "pauses_of", pauses_of)


def a_new_schedule_forgets_the_old(patch):
    patch.setattr(ledger, "from_text", lambda text: None)


def a_cancelled_run_is_retried(patch):
    patch.setattr(ledger, "is_cancelled", lambda control, task, entry: False)


def a_rerun_may_undo_a_success(patch):
    patch.setattr(ModelBank, "without_undos", lambda bank, steps: steps)


def a_node_joins_before_it_reads_the_cordons(patch):
    patch.setattr(Cordon, "allows", property(lambda cordon: not cordon.applies))


@pytest.mark.parametrize(
    ("switch_off", "words"),
    [
        (no_failure_is_followed, "paid by card and by wallet"),
        (a_replay_commits_its_writes, "step fee of run"),
        (every_failure_needs_the_bank, "took no step, and waits for the bank"),
        (a_pause_skips_the_backlog, "was skipped with no pause"),
        (only_the_latest_pause_counts, "was claimed despite a pause"),
        (a_new_schedule_forgets_the_old, "audit has no record from slot"),
        (a_cancelled_run_is_retried, "went on despite a cancel"),
        (a_rerun_may_undo_a_success, "a rerun took back its steps"),
        (a_node_joins_before_it_reads_the_cordons, "joined despite a cordon"),
    ],
)
def test_a_missing_rule_of_steps_or_slots_is_caught(switch_off, words, monkeypatch):
    switch_off(monkeypatch)
    for seed in range(1000):
        if words in "".join(on_model(seed).failures):
            print(f"caught by seed {seed}")
            return
    pytest.fail("a thousand seeds did not notice")


def test_a_seed_replays_exactly_in_another_process():
    code = (
        "from tests.simulation.simulation import Simulation\n"
        "for seed in reversed(range(20)): print(Simulation(seed).run().history)"
    )
    there = python("-c", code).splitlines()[::-1]
    here = [str(on_model(seed).history) for seed in range(20)]
    assert [seed for seed in range(20) if here[seed] != there[seed]] == []
    assert len(set(here)) == 20


def test_the_command_traces_a_seed_and_saves_its_history(tmp_path):
    output = python("-m", "tests.simulation", "--seed", "7", "--save", tmp_path / "seed.json")
    assert "FAULT" in output and output.endswith("every promise held\n")
    saved = observations.load(tmp_path / "seed.json")
    assert saved == on_model(7).history and check(saved).passed
    assert "3 seeds, 0 failed" in python("-m", "tests.simulation", "--first", "0", "--count", "3")


def python(*args):
    env, root = os.environ | {"PYTHONHASHSEED": "random"}, Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, *args], cwd=root, env=env, text=True)
