"""The host's logging can block for any length of time, and the engine does not notice."""

import logging
import subprocess
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from coordinator import Coordinator
from coordinator.fences import SqlFence
from coordinator.testing import Cluster
from tests.support import wait_for


class Gate(logging.Handler):
    """Keeps records, but only while it is open."""

    def __init__(self):
        super().__init__()
        self.open, self.records, self.threads = threading.Event(), [], set()

    def handle(self, record):
        self.threads.add((threading.current_thread().name, record.name))
        self.open.wait(60)
        self.records.append(record)

    def of(self, event):
        return [r for r in self.records if getattr(r, "coordinator_event", None) == event]


@pytest.fixture
def gate():
    root, gate = logging.getLogger(), Gate()
    level = root.level
    root.setLevel(logging.DEBUG)
    root.addHandler(gate)
    yield gate
    gate.open.set()
    root.removeHandler(gate)
    root.setLevel(level)


def test_a_handler_that_blocks_for_longer_than_the_ttl_costs_no_term(gate, namespace):
    co, runs = Coordinator(f"memory://{namespace}", ttl=2), []
    co.election("e").task(every="100ms", name="t")(runs.append)
    gate.open.set()
    with co:
        term = co.election("e").wait(30)
        gate.open.clear()
        try:
            wait_for(lambda: len(runs) > 30, 20)
            assert term.active
        finally:
            opened = time.time()
            gate.open.set()
    assert sum(record.created < opened for record in gate.of("run started")) >= 30
    assert gate.of("term ended")


def test_no_record_of_ours_or_of_a_driver_is_handled_on_the_engines_thread(gate, store):
    gate.open.set()
    with Coordinator(store) as co:
        co.election("e").wait(30).state.put("k", 1)
    assert gate.of("term began")
    assert not [logger for thread, logger in gate.threads if thread == "coordinator"]


class Watched(Exception):
    """Showing an error is the host's code too. One that holds a Django queryset runs a query."""

    def __str__(self):
        self.args[0].add(threading.current_thread().name)
        return "watched"


@pytest.mark.parametrize("by", ["task", "async task", "exit", "undo", "callback", "fence"])
def test_no_error_of_the_hosts_is_shown_on_the_engines_thread(gate, namespace, tmp_path, by):
    threads, bank = set(), SqlFence(f"sqlite:///{tmp_path}/bank.db")

    def fail(*_):
        raise SystemExit(Watched(threads)) if by == "exit" else Watched(threads)

    async def afail(run):
        fail()

    def undone(run):
        bank.once(run, "charge", lambda tx: None, undo=fail)
        raise KeyError

    gate.open.set()
    with closing(bank), Coordinator(f"memory://{namespace}") as co:
        fence = SimpleNamespace(raise_to=fail, adopt=fail) if by == "fence" else bank
        election = co.election("e", fences=[fence])
        if by == "callback":
            election.on_elected(fail)
        else:
            function = {"async task": afail, "undo": undone}.get(by, fail)
            election.task(every="100ms", name="t")(function)
        wait_for(lambda: any("watched" in record.getMessage() for record in gate.records))
        if by == "fence":
            with pytest.raises(TimeoutError, match="Watched: watched"):
                election.wait(0.1)
    assert threads and "coordinator" not in threads


def test_records_past_the_bound_are_dropped_and_counted(gate, namespace, monkeypatch):
    monkeypatch.setattr("coordinator._runtime.log_queue.MAX_BYTES", 10_000)
    gate.open.set()
    with Coordinator(f"memory://{namespace}") as co:
        co.election("first").wait(30)
        gate.open.clear()
        for number in range(30):
            co.election(f"e{number}").wait(30)
        gate.open.set()
    dropped = sum(record.coordinator_fields["count"] for record in gate.of("logs dropped"))
    assert 0 < 31 - len(gate.of("term began")) <= dropped


def test_a_filter_that_raises_loses_only_its_own_record(gate, namespace):
    def refuse(record):
        return 1 / (record.coordinator_event != "term began")

    gate.open.set()
    logging.getLogger("coordinator").addFilter(refuse)
    try:
        with Coordinator(f"memory://{namespace}") as co:
            co.election("e").wait(30)
    finally:
        logging.getLogger("coordinator").removeFilter(refuse)
    assert gate.of("term ended") and not gate.of("term began")


def test_what_waits_is_written_before_the_process_exits():
    code = """if True:
        import logging, time
        from coordinator import Coordinator

        logging.basicConfig(level="INFO")
        logging.root.handlers[0].addFilter(lambda record: not time.sleep(0.2))
        co = Coordinator("memory://")
        co.start()
        co.election("e").wait(30)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "term began" in done.stderr


def test_a_cluster_logs_with_no_thread(gate):
    gate.open.set()
    with Cluster() as cluster:
        cluster.coordinator("a").election("e").wait()
        assert gate.of("term began")
    assert "coordinator-log" not in dict(gate.threads)
