"""`history` reads about what it shows."""

from datetime import UTC, datetime, timedelta

import pytest

from coordinator.testing import Cluster
from coordinator_backends import memory

TASKS = 6


@pytest.fixture
def pages_read(namespace, monkeypatch):
    """Two minutes of history, in which slots end out of order. Gives the pages that are read."""
    with Cluster(start=datetime.now(UTC) - timedelta(hours=1)) as cluster:
        billing = cluster.coordinator("a").election("billing")
        for number in range(TASKS - 2):
            billing.task(name=f"task{number}", every="1s")(lambda run: None)
        billing.task(name="broken", every="3s")(lambda run: 1 / 0)

        @billing.task(every="1s", overlap=True)
        def uneven(run):
            run.sleep(25 if run.scheduled_at.second % 2 else 0.1)

        cluster.advance(120)
        monkeypatch.setitem(memory._stores, namespace, cluster._store)
    monkeypatch.setenv("COORDINATOR_URL", f"memory://{namespace}")
    pages = []

    def count(name):
        real = getattr(memory.MemoryBackend, name)

        async def counted(self, what):
            records = await real(self, what)
            pages.extend(r.key for r in records if r and r.key.startswith("runs/"))
            return records

        monkeypatch.setattr(memory.MemoryBackend, name, counted)

    count("get")
    count("read")
    return pages


def test_a_limit_or_a_start_spares_older_pages_and_changes_no_result(pages_read, ask, cli):
    def runs(*options):
        pages_read.clear()
        return ask("history", "billing", *options)["runs"]

    everything = runs()
    assert len(pages_read) > 5 * TASKS and len(everything) > 600
    assert runs("--limit", 1) == everything[-1:]
    assert len(pages_read) <= TASKS

    since = everything[-60]["slot"]
    assert runs("--since", since) == [run for run in everything if run["slot"] >= since]
    assert len(pages_read) <= 2 * TASKS

    uneven = [run for run in everything if run["task"] == "uneven"]
    failed = [run for run in everything if run["outcome"] == "failed"]
    for limit in (5, 17, 30, 70, 200, 10_000):
        assert runs("--limit", limit) == everything[-limit:]
        assert runs("--limit", limit, "--task", "uneven") == uneven[-limit:]
        assert runs("--limit", limit, "--outcome", "failed") == failed[-limit:]

    assert f"the newest 50 of {len(everything)} runs" in cli("history", "billing").out
    assert "the newest 50 runs" in cli("history", "billing", "--node", "a").out
    assert "newest" not in cli("history", "billing", "--task", "broken", "--since", since).out
