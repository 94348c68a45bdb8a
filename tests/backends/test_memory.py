"""`memory://` as users' tests meet it, and as the proof that the conformance suite can fail."""

import multiprocessing

import pytest

from coordinator import ConfigError, Coordinator
from coordinator.backend import Record
from coordinator.testing import conformance
from coordinator.testing.conformance import _harness
from coordinator_backends.memory import MemoryBackend, MemoryStore


def test_coordinators_share_a_namespace_however_it_is_spelt(namespace):
    with Coordinator(f"memory://{namespace}") as co:
        co.state.put("k", 1)
    for url, expected in (("/{}", 1), ("?namespace={}", 1), ("{}-other", None)):
        with Coordinator("memory://" + url.format(namespace)) as co:
            assert co.state.get("k") == expected


@pytest.mark.parametrize("url", ["memory://a/b", "memory://a,b", "memory://a:1", "memory://u@a"])
def test_a_url_with_more_than_a_namespace_is_refused(url):
    with pytest.raises(ConfigError, match="write memory://"):
        Coordinator(url)


def _leads(url):
    with Coordinator(url) as co:
        co.election("e").wait(30)


def test_a_forked_child_has_a_store_of_its_own(namespace):
    url = f"memory://{namespace}"
    with Coordinator(url, ttl=600) as co:
        co.election("e").wait(30)
        child = multiprocessing.get_context("fork").Process(target=_leads, args=[url])
        child.start()
        child.join()
    assert child.exitcode == 0


def key_alone_names_a_ticket(store, ticket):
    keys = [other.key for other in store.queue(ticket.election)]
    return keys.index(ticket.key) if ticket.key in keys else None


def versions_restart(store, key, value, write=MemoryStore._write):
    old = store._record(key)
    if record := write(store, key, value):
        record = Record(key, value, old.version + 1 if old else 0)
        store._folders[key.rpartition("/")[0]][key] = record
    return record


def commit_in_pieces(store, changes, guards, commit=MemoryStore.commit):
    results = [commit(store, [change], guards) for change in changes]
    return None if None in results else [result[0] for result in results]


@pytest.mark.parametrize(
    ("owner", "method", "flaw", "case"),
    [
        (
            MemoryStore,
            "_index",
            key_alone_names_a_ticket,
            "a_rejoin_does_not_revive_the_old_ticket",
        ),
        (MemoryStore, "_write", versions_restart, "a_version_never_recurs"),
        (MemoryStore, "commit", commit_in_pieces, "one_failed_condition_stops_the_whole_commit"),
        (MemoryStore, "renew", lambda *_: None, "a_revoked_lease_is_lost_and_stays_lost"),
        (MemoryStore, "_changed", lambda *_: None, "a_record_watch_sees_each_change"),
        (MemoryBackend, "_sweep", lambda _: None, "a_ticket_watch_sees_an_expiry_in_an_idle_store"),
    ],
)
def test_the_conformance_suite_catches_a_flawed_store(owner, method, flaw, case, monkeypatch):
    monkeypatch.setattr(_harness, "PATIENCE", 3)
    monkeypatch.setattr(owner, method, flaw)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        getattr(conformance.Conformance(), f"test_{case}")("memory://{}".format)
