"""examples/frameworks under the real servers: four workers, and one run a slot."""

import json
import os
import signal
import sqlite3
import sys
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest

from coordinator.admin import Admin
from tests.support import wait_for

EXAMPLES = Path(__file__).parents[2] / "examples" / "frameworks"
SERVERS = {
    # If a worker exits during a health check, uvicorn replaces it only after the whole timeout.
    "uvicorn": "uvicorn fastapi_app:app --timeout-worker-healthcheck 40 --port {}",
    "gunicorn": "gunicorn wsgi_app:app --timeout 120 --bind 127.0.0.1:{}",
    "gunicorn-preload": "gunicorn wsgi_app:app --timeout 120 --preload --bind 127.0.0.1:{}",
}


@pytest.mark.parametrize("server", SERVERS)
def test_four_workers_run_each_slot_once(server, etcd, namespace, sandbox):
    url, port, database = etcd.url(namespace), sandbox.port(), sandbox.folder / "app.db"
    settings = {"COORDINATOR_URL": url, "DATABASE_URL": f"sqlite:///{database}"}
    log = sandbox.folder / "log"
    master = sandbox.spawn(
        [sys.executable, "-m", *SERVERS[server].format(port).split(), "--workers", "4"],
        log,
        cwd=EXAMPLES,
        env=os.environ | settings | {"HOME": str(sandbox.folder)},
    )

    def standing():
        with Admin(url, timeout=30) as admin:
            (election,) = admin.status("jobs").elections
        return [int(each.node.rpartition("-")[2]) for each in election.candidates]

    def ticks():
        with closing(sqlite3.connect(database, timeout=30)) as db:
            made = db.execute("PRAGMA table_info(ticks)").fetchall()
            return db.execute("SELECT slot, worker FROM ticks").fetchall() if made else []

    workers = wait_for(lambda: len(set(found := standing())) == 4 and found, 120)
    assert master.pid not in workers
    seen = len(ticks())
    wait_for(lambda: len(ticks()) >= seen + 3)
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=30) as reply:
        answer = json.load(reply)
    assert answer["leads"] == (answer["worker"] == workers[0])

    os.kill(workers[0], signal.SIGTERM)
    wait_for(lambda: [worker for _, worker in ticks()].count(workers[1]) >= 2)
    wait_for(lambda: len(now := standing()) == 4 and workers[0] not in now, 120)
    master.terminate()
    master.wait(60)

    assert standing() == [], "every worker resigned, and left no ticket to expire"
    slots = [slot for slot, _ in ticks()]
    assert len(slots) == len(set(slots))
    assert "Traceback" not in log.read_text()
