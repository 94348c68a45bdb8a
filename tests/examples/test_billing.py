"""examples/billing on three real processes, through a kill and a freeze."""

import os
import signal
import sys
from pathlib import Path

import psycopg

from coordinator import Coordinator
from tests.support import wait_for
from tests.support.billing import audit, invoices

SERVICE = Path(__file__).parents[2] / "examples" / "billing" / "service.py"


def test_each_customer_is_invoiced_once_in_every_period(etcd, namespace, database, sandbox):
    settings = {
        "COORDINATOR_URL": etcd.url(namespace),
        "COORDINATOR_TTL": "3s",
        "BILLING_DATABASE": database,
        "BILLING_PERIOD": "1s",
    }
    command, log = [sys.executable, SERVICE], sandbox.folder / "log"
    nodes = [sandbox.spawn(command, log, env=os.environ | settings) for _ in range(3)]

    with Coordinator(etcd.url(namespace)) as co, psycopg.connect(database, autocommit=True) as db:

        def working(after):
            leader = co.observe("billing").leader()
            if leader and leader.token > after:
                return leader.token in {token for *_, token in invoices(db)} and leader

        leader = wait_for(lambda: working(0), 90)
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            (victim,) = [node for node in nodes if leader.node.endswith(f"-{node.pid}")]
            victim.send_signal(fault)
            leader = wait_for(lambda old=leader: working(old.token), 90)
        victim.send_signal(signal.SIGCONT)
        seen = len(invoices(db))
        wait_for(lambda: len(invoices(db)) >= seen + 6)
        for node in nodes:
            node.terminate()
        assert sorted(node.wait(60) for node in nodes) == [-signal.SIGKILL, 0, 0]
        audit(db, period=1)
