"""Old and new nodes stand in one election."""

import sys
import time
from datetime import datetime, timedelta
from itertools import groupby, pairwise

import pytest

from tests.support import wait_for


@pytest.mark.parametrize(
    ("store", "db"),
    [
        ("etcd", "sqlite"),
        ("zookeeper", "postgresql"),
        ("postgresql", "postgresql"),
        ("sqlite", "sqlite"),
        ("redis", "postgresql"),
    ],
    indirect=True,
)
def test_a_rolling_upgrade_and_back_doubles_and_loses_no_slot(old, new, store, db, service):
    before, after = service(old), service(new)
    hosts = {}

    def start(node, host):
        hosts[node] = host
        host.use_fence("SqlFence", db.url)
        host.start(node, store, ["charge"])

    def works(node):
        hosts[node].lead(node)
        enough = len(hosts[node].slots_run()) + 3

        def charged():
            assert before.believers() + after.believers() == [node]
            return len(hosts[node].slots_run()) >= enough

        wait_for(charged, 60, f"{node} to run three slots")

    start("a", before)
    works("a")
    start("b", before)
    for host in (after, before):
        for node, other in ("ab", "ba"):
            hosts[node].stop(node)
            hosts[other].lead(other)
            start(node, host)
            works(other)
    hosts["b"].stop("b")
    hosts["a"].stop("a")

    rows = [note.split() for note in db.notes()]
    slots = [datetime.fromisoformat(slot) for slot, _, _ in rows]
    assert {later - slot for slot, later in pairwise(slots)} == {timedelta(milliseconds=200)}
    terms = [term for term, _ in groupby((int(token), release) for _, token, release in rows)]
    assert [release for _, release in terms] == ["old", "old", "new", "new", "old"]
    assert terms == sorted(terms)
    history = old.ask("history", "billing", "--url", store)
    runs = [run for run in history["runs"] if run["final"]]
    assert [(datetime.fromisoformat(run["slot"]), run["outcome"]) for run in runs] == [
        (slot, "succeeded") for slot in slots
    ]
    assert [term["token"] for term in history["terms"]] == [token for token, _ in terms]


@pytest.mark.parametrize("store", ["etcd"], indirect=True)
def test_each_command_steers_the_other_releases_nodes(both_ways, store, service):
    ours, theirs = both_ways
    leader, standby = service(theirs), service(ours)
    where = ("billing", "--url", store)
    leader.start("a", store, ["tick", "yearly"])
    leader.lead("a")
    standby.start("b", store, ["tick", "yearly"])

    def two_candidates():
        (election,) = ours.ask("status", *where)["elections"]
        return len(election["candidates"]) == 2 and election

    assert not any(task["differs"] for task in wait_for(two_candidates)["tasks"])
    wait_for(leader.slots_run)

    ours.ask("pause", *where)
    paused = time.time() + 0.05  # A slot may have been claimed just ahead of its time.
    triggered = ours.ask("trigger", *where, "yearly", "--wait")
    assert (triggered["node"], triggered["outcome"]) == ("a", "succeeded")
    assert max(leader.slots_run()) < paused
    ours.ask("resume", *where)
    wait_for(lambda: max(leader.slots_run()) > paused)

    assert ours.ask("handover", *where, "--to", "b")["leader"]["node"] == "b"
    assert (leader.believers(), standby.believers()) == ([], ["b"])


@pytest.mark.parametrize("store", ["etcd"], indirect=True)
def test_a_slot_of_once_that_one_release_took_is_taken_for_the_other(both_ways, store):
    # Slots count from 1970, so the test cannot straddle two of these.
    once = ("once", "digest", "--url", store, "--every", "3650d", "echo", "sent")
    results = [release.command(*once) for release in both_ways]
    assert [(done.returncode, done.stdout) for done in results] == [(0, "sent\n"), (0, "")]


@pytest.mark.parametrize("store", ["etcd"], indirect=True)
def test_a_crontab_keeps_its_entries_names_and_definitions(old, new, fleet, store, tmp_path):
    (tmp_path / "crontab").write_text(
        "GREETING=hello\n0 3 1 1 * echo $GREETING\n@yearly printf 'a\\\\b' % input\n"
    )
    cron = ("-m", "coordinator", "cron", "nightly", "crontab", "--url", store, "--ttl", "30s")
    for release in (old, new):
        fleet.spawn(release.name, sys.executable, *cron, env=release.env)
    wait_for(lambda: fleet.lines("old.log") and fleet.lines("new.log"), 60, "both to start")

    def both_stand():
        found = new.ask("status", "--url", store)["elections"]
        return found and len(found[0]["candidates"]) == 2 and found[0]["tasks"]

    tasks = wait_for(both_stand, 60)
    assert [task["differs"] for task in tasks] == [False, False], tasks
