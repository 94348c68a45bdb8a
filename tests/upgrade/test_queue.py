"""Workers of both releases share one queue."""

import pytest

from tests.upgrade.releases import Raised, missing

BODY = {"order": 7, "lines": [1.5, None, "é\n"]}


def test_messages_and_dead_letters_open_whole(both_ways, db, service):
    before, after = map(service, both_ways)
    was, now = (release.name for release in both_ways)
    before.open_queue(db.url, attempts=1)
    for key in ("resent", "discarded"):
        before.send(BODY, key)
        assert before.handle("fail")
    letters = before.dead_letters()
    assert [(letter["key"], "no stock" in letter["error"]) for letter in letters] == [
        ("resent", True),
        ("discarded", True),
    ]
    before.send("in flight", "held")
    assert before.receive()["key"] == "held"
    before.send(BODY, "first")
    before.send([])

    after.open_queue(db.url, attempts=1)
    assert missing(letters, after.dead_letters()) == []
    assert [after.send("again", key) for key in ("resent", "held", "first")] == [False] * 3
    waiting = [after.receive(), after.receive()]
    assert [(each["key"], each["body"], each["attempt"]) for each in waiting] == [
        ("first", BODY, 1),
        (None, [], 1),
    ]
    assert after.receive() is None

    assert after.discard(letters[1]["id"])
    assert after.resend(letters[0]["id"])
    assert after.handle("ship")
    assert after.dead_letters() == []
    assert [note for note in db.notes() if note.startswith("resent")] == [
        f"resent debit {was}",
        f"resent refund {was}-€ 900 {was}",
        f"resent debit {now}",
        f"resent ship {now}-€ 900 {now}",
    ]


def test_workers_of_both_releases_take_over_from_each_other(old, new, db, service):
    before, after = service(old), service(new)
    # Enough work for the driver to prepare its statements, before new code touches the tables.
    before.open_queue(db.url)
    for number in range(8):
        before.send(BODY, f"warm-{number}")
        assert before.handle("ship")

    for first, second in [(before, after), (after, before)]:
        was, now = first.release.name, second.release.name
        seen = len(db.notes())
        after.open_queue(db.url)

        # A delivery is a token, whichever release holds it.
        first.send(BODY, f"late-{was}")
        message = first.receive(30)
        first.give_back()
        assert second.receive(30) == {**message, "attempt": 2}
        with pytest.raises(Raised, match=r"^StaleToken"):
            first.finish()
        second.finish()

        first.send(BODY, f"shipped-{was}")
        assert first.handle("hang")
        assert second.handle("ship")
        assert db.notes()[seen:] == [
            f"late-{was} done {now}",
            f"shipped-{was} debit {was}",
            f"shipped-{was} ship {was}-€ 900 {now}",
        ]

    # Each opens the tables afresh, and undoes what the other's last attempt left.
    for first, second in [(before, after), (after, before)]:
        was, now = first.release.name, second.release.name
        seen = len(db.notes())
        for worker in (first, second):
            worker.open_queue(db.url, f"refunds-{was}", attempts=1)
        first.send(BODY, f"undone-{was}")
        assert first.handle("hang")
        assert second.handle("ship")
        assert db.notes()[seen:] == [
            f"undone-{was} debit {was}",
            f"undone-{was} refund {was}-€ 900 {now}",
        ]
        assert [letter["key"] for letter in first.dead_letters()] == [f"undone-{was}"]
