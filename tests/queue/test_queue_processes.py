"""Workers as real processes."""

import os
import signal
import sys

from coordinator.queue import SqlQueue
from tests.support import wait_for
from tests.support.databases import add, on_servers, only_postgresql

FREEZES = """
import os, signal
from coordinator import StaleToken
from coordinator.queue import SqlQueue

try:
    with SqlQueue(os.environ["URL"], "jobs", visibility=0.5).receive().transaction() as tx:
        tx.exec_driver_sql("INSERT INTO entry (note) VALUES ('stale'), ('contested')")
        signal.raise_signal(signal.SIGSTOP)
except StaleToken:
    raise SystemExit(42)
"""


@on_servers
def test_a_frozen_worker_keeps_neither_its_message_nor_its_locks(db, sandbox):
    queue = SqlQueue(db.url, "jobs")
    queue.send(1)
    command, environment = [sys.executable, "-c", FREEZES], {**os.environ, "URL": db.url}
    worker = sandbox.spawn(command, sandbox.folder / "log", env=environment)
    assert os.WIFSTOPPED(os.waitpid(worker.pid, os.WUNTRACED)[1])
    with queue.receive(wait=60).transaction() as tx:
        add(tx, "contested")
    worker.send_signal(signal.SIGCONT)
    assert (worker.wait(60), db.notes()) == (42, ["contested"])
    queue.close()


@only_postgresql
def test_the_image_workers_make_each_thumbnail_once(db, sandbox, tmp_path, pytestconfig):
    for n in range(6):
        (tmp_path / f"{n}.pgm").write_bytes(b"P5 128 64 255\n" + bytes([n]) * 128 * 64)
    (tmp_path / "broken.pgm").write_bytes(b"GIF89a")
    command = [sys.executable, pytestconfig.rootpath / "examples" / "image_worker.py", tmp_path]
    environment = {**os.environ, "COORDINATOR_URL": "sqlite:///store.db", "DATABASE_URL": db.url}
    log = sandbox.folder / "log"
    nodes = [sandbox.spawn(command, log, env=environment) for _ in range(2)]
    wait_for(lambda: log.read_text().count("made a thumbnail") >= 6, 120)
    wait_for(lambda: "not an 8-bit" in log.read_text(), 120)
    for node in nodes:
        node.terminate()
        node.wait(120)
    made = db.sql("SELECT thumbnail FROM image WHERE thumbnail IS NOT NULL ORDER BY name")
    assert made == [(b"P5 64 32 255\n" + bytes([n]) * 64 * 32,) for n in range(6)]
    assert log.read_text().count("made a thumbnail") == 6
