"""What one release left in the store and in the fences opens whole in the other."""

import pytest
import redis as redis_client
from sqlalchemy.exc import DBAPIError

from tests.support import wait_for
from tests.support.databases import Db, only_postgresql
from tests.upgrade.releases import Raised, missing

STATE = {
    "cursor": 41,
    "a/b %2F ключ": {"nested": [1.5, None, True, "é\n"], "big": 2**62},
    "..": "x" * 100_000,
}
PAGE = 16


def test_state_history_and_pauses_open_whole(old, new, service, store):
    before, after = service(old), service(new)
    where = ("billing", "--url", store)
    before.start("a", store, ["tick", "yearly"])
    first = before.lead("a")
    before.put("a", STATE)
    wait_for(lambda: len(before.slots_run()) > 2 * PAGE + 1, 60)
    old.ask("pause", *where, "tick")
    before.stop("a")

    history = old.ask("history", *where)
    assert len(history["runs"]) > 2 * PAGE
    assert {"succeeded", "failed"} <= {run["outcome"] for run in history["runs"]}
    assert missing(history, new.ask("history", *where)) == []

    after.start("b", store, ["tick", "yearly"])
    second = after.lead("b")
    assert second["token"] > first["token"]
    assert second["origin"] == first["origin"]
    assert after.get("b", list(STATE)) == {
        key: [["shared", value], ["fenced", value]] for key, value in STATE.items()
    }
    (status,) = new.ask("status", *where)["elections"]
    assert [task["name"] for task in status["tasks"] if task["paused"]] == ["tick"]
    assert after.slots_run() == []
    new.ask("resume", *where, "tick")
    wait_for(lambda: len(after.slots_run()) > PAGE + 1, 60)
    after.put("b", {"cursor": 42})
    after.stop("b")

    # And back: the old release reads its own entries, and those that followed them.
    longer = old.ask("history", *where)
    # Its last range of paused slots has grown since, so only the runs that started are compared.
    started = [run for run in history["runs"] if run["attempt"]]
    assert missing(started, [r for r in longer["runs"] if r["attempt"]][: len(started)]) == []
    assert len([run for run in longer["runs"] if run["node"] == "b"]) > PAGE
    assert [term["node"] for term in longer["terms"]] == ["a", "b"]
    before.start("a", store)
    assert before.get("a", ["cursor"]) == {"cursor": [["shared", 42], ["fenced", 42]]}


# A run is open in the store and its steps are in the database, and neither knows the other's kind.
@pytest.mark.parametrize(
    ("both_ways", "store", "db"),
    [
        ("upgrade", "etcd", "postgresql"),
        ("upgrade", "zookeeper", "sqlite"),
        ("upgrade", "postgresql", "postgresql"),
        ("upgrade", "sqlite", "sqlite"),
        ("upgrade", "redis", "postgresql"),
        ("rollback", "etcd", "postgresql"),
        ("rollback", "etcd", "sqlite"),
    ],
    indirect=True,
)
def test_open_runs_are_finished_or_undone_and_no_step_repeats(both_ways, store, db, service):
    before, after = map(service, both_ways)
    was, now = (release.name for release in both_ways)
    before.use_fence("SqlFence", db.url)
    before.hang_runs()
    before.start("a", store, ["payments"], fast_failover=True)
    wait_for(lambda: len(before.hung_runs()) == 4, 60, "each task to commit its first step")
    keys = before.hung_runs()
    before.crash()

    after.use_fence("SqlFence", db.url)
    after.start("b", store, ["payments"])

    def effects(task):
        key = keys[task] + " "
        return [note.removeprefix(key) for note in db.notes() if note.startswith(key)]

    wait_for(lambda: all(len(effects(task)) > 1 for task in keys), 60, "each run to go on")
    after.stop("b")
    assert {task: effects(task) for task in keys} == {
        "finished": [f"debit {was}", f"credit {was}-€ 900 {now}"],
        "declined": [f"debit {was}", f"refund {was}-€ 900 {now}"],
        "spent": [f"debit {was}", f"refund {was}-€ 900 {now}"],
        "fallback": [f"debit {was}", f"receipt wallet {now}"],
    }

    runs = after.release.ask("history", "billing", "--url", store)["runs"]

    def attempts(task):
        ours = [run for run in runs if run["task"] == task and run["attempt"]]
        return [(r["outcome"], r["final"]) for r in ours if r["slot"] == ours[0]["slot"]]

    assert {task: attempts(task) for task in keys} == {
        "finished": [("interrupted", False), ("succeeded", True)],
        "declined": [("interrupted", False), ("failed", True)],
        "spent": [("interrupted", True)],
        "fallback": [("interrupted", False), ("succeeded", True)],
    }
    assert [run for run in runs if run["undo_errors"]] == []


@pytest.fixture
def resource(request, namespace, tmp_path):
    """A fence's class and argument, and a function that lists what was written through it."""
    if request.param == "file":
        (folder := tmp_path / "reports").mkdir()
        files = lambda: sorted(path for path in folder.iterdir() if path.is_file())  # noqa: E731
        yield "FileFence", str(folder), lambda: [f"{f.name} {f.read_text()}" for f in files()]
    elif request.param == "redis":
        url = f"redis://{request.getfixturevalue('redis').members[0].endpoint}/0"
        with redis_client.from_url(url, decode_responses=True) as client:
            yield "RedisFence", url, lambda: client.lrange(namespace, 0, -1)
    else:
        database = Db(
            f"sqlite:///{tmp_path}/bank.db"
            if request.param == "sqlite"
            else request.getfixturevalue("database")
        )
        yield "SqlFence", database.url, database.notes


@pytest.mark.parametrize("resource", ["postgresql", "sqlite", "redis", "file"], indirect=True)
def test_each_release_reads_the_others_fence_and_is_refused_by_it(
    old, new, resource, namespace, tmp_path, service
):
    kind, where, written = resource
    store = f"sqlite:///{tmp_path}/store.db?namespace={namespace}"
    services = service(old), service(new)
    for number, (leader, successor) in enumerate([services, services[::-1], services]):
        leader.use_fence(kind, where)
        leader.start("a", store)
        stamp = leader.lead("a")
        leader.write("a", f"write-{number}")

        successor.use_fence(kind, where)
        assert successor.raise_to({**stamp, "token": 0, "term": "earlier"}) == stamp
        foreign = {**stamp, "token": stamp["token"] + 1, "origin": "another", "term": "foreign"}
        assert successor.raise_to(foreign) == stamp
        # As a successor does while the leader is frozen, and goes on believing.
        later = {**stamp, "token": stamp["token"] + 1, "term": "later"}
        assert successor.raise_to(later) == later
        with pytest.raises(Raised, match=r"^StaleToken"):
            leader.write("a", "stale")
        leader.stop("a")
        # The store never gave out the later token, so its own must pass that before the next term.
        for _ in range(2):
            leader.use_fence(None, None)
            leader.start("a", store)
            leader.lead("a")
            leader.stop("a")
    assert written() == ["write-0 old", "write-1 new", "write-2 old"]


@only_postgresql
def test_a_protected_table_stays_protected_and_open_to_both(old, new, db, tmp_path, service):
    store = f"sqlite:///{tmp_path}/store.db"
    before, after = service(old), service(new)
    for number, node in enumerate([before, after, before]):
        node.use_fence("SqlFence", db.url)
        node.start("a", store)
        node.lead("a")
        if number == 0:
            node.protect()
        node.write("a", f"write-{number}")
        node.stop("a")
        with pytest.raises(DBAPIError) as refused:
            db.sql("DELETE FROM entry")
        assert refused.value.orig.sqlstate == "CF003"
    assert db.notes() == ["write-0 old", "write-1 new", "write-2 old"]
