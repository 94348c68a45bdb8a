"""The checker, on a sound history and on that history with one thing wrong."""

import json
from dataclasses import replace

import pytest

from coordinator._drills import observations as files
from coordinator._drills.checker import check
from coordinator._drills.observations import (
    Account,
    Attempt,
    Belief,
    CheckResult,
    Fault,
    History,
    LedgerEntry,
    ObservedTask,
    ObservedWrite,
    Slots,
    Unseen,
)
from coordinator._errors import ConfigError

# A freezes between the steps of its first run. B finishes that run, and undoes one that fails.
SOUND = History(
    scenario="gc-pause",
    backend="memory",
    ttl=4,
    start=0,
    end=40,
    nodes=("a", "b"),
    tasks=(ObservedTask("pay", 1000, 1000, 7000, ("debit", "credit"), undoes=True),),
    faults=(Fault("freeze", "a", 1.5, 8, took_effect=True),),
    beliefs=(Belief("a", 1, 0.1, 0.09), Belief("a", 1, 1.41, 1.4), Belief("b", 2, 5, 40)),
    attempts=(
        Attempt("a", 1, "pay", 1000, "k1", 1, 1, 8.1),
        Attempt("b", 2, "pay", 1000, "k1", 2, 5, 5.1, returned=True),
        Attempt("b", 2, "pay", 7000, "k7", 1, 7, 7.1),
    ),
    writes=(
        ObservedWrite("a", 1, 1, 1.1, "accepted", "k1", "debit"),
        ObservedWrite("a", 1, 8, 8.1, "refused", "k1", "credit"),
    ),
    slots=(
        Slots("pay", 1000, 1000, "succeeded"),
        Slots("pay", 2000, 6000, "skipped"),
        Slots("pay", 7000, 7000, "failed"),
    ),
    ledger=(
        LedgerEntry("a", 1, "write", "k1", "debit", "x", -5),
        LedgerEntry("b", 2, "write", "k1", "credit", "y", 5),
        LedgerEntry("b", 2, "write", "k7", "debit", "x", -5),
        LedgerEntry("b", 2, "write", "k7", "credit", "y", 5),
        LedgerEntry("b", 2, "undo", "k7", "credit", "y", -5),
        LedgerEntry("b", 2, "undo", "k7", "debit", "x", 5),
    ),
    accounts=(Account("x", 100, 95), Account("y", 0, 5)),
)


def plus(part, *items):
    return replace(SOUND, **{part: getattr(SOUND, part) + items})


def pick(part, *indexes):
    return replace(SOUND, **{part: tuple(getattr(SOUND, part)[n] for n in indexes)})


def edit(part, index, **changes):
    items = list(getattr(SOUND, part))
    items[index] = replace(items[index], **changes)
    return replace(SOUND, **{part: tuple(items)})


def test_a_sound_history_passes():
    report = check(SOUND).to_json()
    assert [promise["outcome"] for promise in report["promises"]] == ["held"] * 6
    assert (report["passed"], report["failover_seconds"]) == (True, [3.5])
    assert (report["stale_writes_refused"], report["stale_writes_landed"]) == (1, 0)


@pytest.mark.parametrize(
    ("promise", "history", "words"),
    [
        (1, plus("beliefs", Belief("c", 2, 41, 42)), "token 2 after b's 2"),
        (1, plus("beliefs", Belief("c", 1, 41, 42)), "token 1 after b's 2"),
        (2, plus("ledger", LedgerEntry("a", 1)), "took a's write with token 1"),
        (
            2,
            plus("ledger", LedgerEntry("c", 3, "raise"), LedgerEntry("b", 2)),
            "after c's with token 3",
        ),
        (2, plus("ledger", LedgerEntry("a", 1, account="x", amount=1)), "holds 95"),
        (2, edit("writes", 1, outcome="accepted"), "began after b led"),
        (2, edit("writes", 0, outcome="refused"), "debit of run k1 with token 1 was refused"),
        (3, plus("beliefs", Belief("a", 1, 8.01, 8)), "both believed for 3 s"),
        (3, plus("beliefs", Belief("c", 3, 6, 7), Belief("d", 4, 8, 9)), "d (token 4)"),
        (4, pick("slots", 1, 2), "no record from slot 1000 until"),
        (4, edit("slots", 1, last=5000), "no record from slot 6000 until"),
        (4, pick("slots", 0, 1), "no record from slot 7000 on"),
        (4, plus("slots", Slots("pay", 3000, 3000, "failed")), "both skipped and failed"),
        (4, plus("attempts", Attempt("a", 1, "pay", 3000, "k3", 1, 3)), "skipped, and a ran it"),
        (4, edit("attempts", 1, number=1), "started 2 times"),
        (4, edit("attempts", 1, key="other"), "one key"),
        (4, edit("attempts", 1, returned=False), "no attempt returned"),
        (5, plus("ledger", LedgerEntry("b", 2, "write", "k1", "debit")), "committed 2 times"),
        (5, plus("ledger", LedgerEntry("b", 2, "undo", "k7", "debit")), "committed 2 times"),
        (5, plus("ledger", LedgerEntry("b", 2, "undo", "k1", "debit")), "k1 succeeded"),
        (5, pick("ledger", 0, 2, 3, 4, 5), "k1 succeeded, with steps ['debit']"),
        (5, pick("ledger", 0, 1, 2, 3, 4), "k7 failed"),
        (5, pick("ledger", 0, 1, 2, 3, 5, 4), "k7 failed"),
        (5, plus("writes", ObservedWrite("b", 2, 9, 9, "accepted", "k9", "debit")), "acknowledged"),
        (5, edit("accounts", 0, closing=100), "holds 100, and its ledger makes it 95"),
        (6, edit("beliefs", 2, until=9), "nobody led"),
    ],
)
def test_each_breach_breaks_its_own_promise_and_no_other(promise, history, words):
    verdict = check(history)
    assert (verdict.outcome, verdict.passed) == ("broke", False)
    (broken,) = (each for each in verdict.promises if each.outcome == "broke")
    assert broken.number == promise
    assert words in "\n".join(broken.details)


@pytest.mark.parametrize(
    "history",
    [
        plus("beliefs", Belief("a", 1, since=8.0, until=1.49)),
        replace(SOUND, beliefs=(Belief("a", 1, since=8.0, until=1.49), SOUND.beliefs[2])),
        plus("attempts", Attempt("b", 2, "pay", 7000, "k7", 1, 7.2, 7.3)),
        plus("ledger", LedgerEntry("a", 1, resource="files"), LedgerEntry("c", 0)),
    ],
    ids=["frozen after asking", "and never seen before", "a replay to undo", "another resource"],
)
def test_what_only_looks_like_a_breach_passes(history):
    assert check(history).passed


@pytest.mark.parametrize(
    "history",
    [
        edit("faults", 0, took_effect=False),
        replace(SOUND, faults=()),
        replace(edit("beliefs", 2, until=9), end=10),
        replace(SOUND, tasks=()),
        History("empty", "memory", 4, 0, 1, faults=SOUND.faults),
    ],
    ids=["a fault missed", "no fault", "ended too soon", "no slots", "nothing happened"],
)
def test_no_evidence_is_not_a_pass(history):
    verdict = check(history)
    assert (verdict.outcome, verdict.passed) == ("could not tell", False)


@pytest.mark.parametrize("outcome", ["accepted", "failed"])
def test_a_refused_write_may_have_landed_at_an_earlier_try(outcome):
    first = replace(SOUND.writes[0], outcome=outcome)
    again = replace(first, start=8, end=8.1, outcome="refused")
    assert check(replace(SOUND, writes=(first, again))).passed


@pytest.mark.parametrize(
    "history",
    [
        plus("ledger", LedgerEntry("c", 3)),
        plus("writes", ObservedWrite("c", 3, 41, 42, "accepted")),
    ],
    ids=["in the ledger", "acknowledged"],
)
def test_a_term_that_wrote_and_was_never_seen_is_a_doubt(history):
    verdict = check(history)
    assert verdict.outcome == "could not tell"
    assert verdict.doubts == ("c wrote with token 3, and was never seen to lead with it",)


def test_a_winner_may_raise_the_fence_and_never_lead():
    assert check(plus("ledger", LedgerEntry("c", 3, "raise"))).passed


def test_a_promise_that_cannot_be_seen_counts_for_nothing_unless_it_is_seen_to_break():
    unseen = (Unseen(2, "why"), Unseen(5, "why"))
    verdict = check(
        replace(SOUND, ledger=(), writes=(), accounts=(), tasks=(), unseen=(*unseen, Unseen(4, "")))
    )
    assert verdict.passed
    assert [each.number for each in verdict.promises if each.outcome == "held"] == [1, 3, 6]
    assert check(replace(plus("ledger", LedgerEntry("a", 1)), unseen=unseen)).outcome == "broke"


@pytest.mark.parametrize(
    ("status", "outcome"), [(0, "held"), (1, "broke"), (None, "could not tell")]
)
def test_the_users_check_decides_too(status, outcome):
    assert check(plus("checks", CheckResult("at the end", 1, 2, status, ""))).outcome == outcome


@pytest.mark.parametrize(("slot", "outcome"), [(7000, "held"), (6500, "broke"), (8000, "broke")])
def test_each_listed_slot_needs_a_record(slot, outcome):
    assert check(edit("tasks", 0, every=None, listed=(1000, slot))).outcome == outcome


def test_a_breach_outweighs_a_doubt():
    assert check(replace(plus("ledger", LedgerEntry("a", 1)), faults=())).outcome == "broke"


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "history.json"
    files.save(SOUND, path)
    return path


def test_a_saved_history_loads_as_it_was_even_through_an_editor(saved):
    assert files.load(saved) == SOUND
    pretty = json.dumps(json.loads(saved.read_text()) | {"added": "later"}, indent="\t")
    saved.write_text(pretty, encoding="utf-8-sig", newline="\r\n")
    assert files.load(saved) == SOUND


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "version 2.*upgrade"),
        ("coordinator-history", "other", "not a history"),
        ("]}\n", "", "not JSON"),
        ('"ttl": 4, ', "", "history has no ttl"),
        ('"ttl": 4', '"ttl": NaN', "ttl cannot be nan"),
        ('"every": 1000', '"every": 0', "must be positive"),
        ('"token": 2', '"token": "2"', r"beliefs\[2\].token cannot be '2'"),
        ('"token": 2', '"token": true', "token cannot be True"),
        ('"skipped"', '"lost"', "outcome cannot be 'lost'"),
        ('["a", "b"]', "null", "nodes cannot be None"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(saved, old, new, words):
    saved.write_text(saved.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=f"history.json.*{words}"):
        files.load(saved)


def test_a_path_that_will_not_do_is_named(saved, tmp_path):
    with pytest.raises(ConfigError, match=r"missing\.json.*No such file"):
        files.load(tmp_path / "missing.json")
    with pytest.raises(ConfigError, match="cannot save"):
        files.save(SOUND, tmp_path)
    with saved.open("ab") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(ConfigError, match="over the limit of 64 MiB"):
        files.load(saved)


def test_only_skipped_slots_may_share_a_record():
    slots = (Slots("pay", 1000, 6000, "succeeded"), SOUND.slots[-1])
    assert check(replace(SOUND, slots=slots)).promises[3].outcome == "broke"
