"""Freeze a leader before each of its requests to a database in turn, and look for stale writes.

A test calls `sweep` with a module to run. That module's main calls `serve(build)`, where
`build(url)` returns the election's fences and a task's function, which must use `url`.
"""

import asyncio
import json
import os
import re
import select
import signal
import socket
import sys
import threading
import traceback
from collections import Counter
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from sqlalchemy import create_engine, make_url

from coordinator import Coordinator
from coordinator._address import Address
from coordinator._store.entry_points import open_backend
from coordinator.backend import Leave
from tests.support import wait_for

PATIENCE, MAX_REQUESTS = 120, 200
ROOT = Path(__file__).parents[2]


def sweep(sandbox, module, *, store, url, reset, snapshot, env=None):
    """For each request, yield it, `snapshot()` once the successor has run the task to its end, and
    `snapshot()` again once the woken leader has. `reset()` is called before each.

    Leaders of an unfenced task can block their successor for good, so stop at the first difference.
    `store` must be a server: a frozen process could keep a SQLite file locked.
    """
    reading, writing = os.pipe()
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    with open(writing, "w", buffering=1) as orders, open(reading) as stdin:
        log = sandbox.folder / f"{module}.log"
        sandbox.spawn([sys.executable, "-m", module], log, env=environment, stdin=stdin)

        def mark(case, name):
            return sandbox.folder / f"{case}.{name}"

        def start(case, node, url):
            address = url.render_as_string(hide_password=False)
            print(json.dumps([store, case, node, address, str(sandbox.folder)]), file=orders)

        def await_mark(case, name, or_else=lambda: False):
            try:
                wait_for(lambda: mark(case, name).exists() or or_else(), PATIENCE, f"{case} {name}")
            except BaseException as error:
                error.add_note(log.read_text()[-4000:])
                raise

        url, prefix, tried = make_url(url), os.urandom(4).hex(), set()
        for count in range(MAX_REQUESTS):
            case = f"sweep-{prefix}-{count}"
            reset()
            with _Trap((url.host, url.port), mark(case, "leader.began"), tried) as trap:
                start(case, "leader", url.set(port=trap.port))
                await_mark(case, "leader.ended", trap.sprung.is_set)
                if not trap.sprung.is_set():
                    assert mark(case, "leader.ended").read_text() == "", "the task failed unfrozen"
                    return
                start(case, "successor", url)
                asyncio.run(_depose(store, case))
                await_mark(case, "successor.ended")
                assert mark(case, "successor.ended").read_text() == "", trap.request
                replaced = snapshot()
                trap.wake()
                await_mark(case, "leader.ended")
            yield trap.request, replaced, snapshot()
        raise AssertionError(f"the task makes more than {MAX_REQUESTS} different requests")


def serve(build):
    """Fork a node for each order, so that one import serves them all."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    import_module("coordinator.fences._sql")
    for order in map(json.loads, sys.stdin):
        open_backend(Address.parse(order[0]))  # These load the drivers, and do no I/O.
        with suppress(ImportError):
            create_engine(order[3])
        if not os.fork():
            try:
                _stand(build, *order)
            except BaseException:
                traceback.print_exc()
            os._exit(0)


def _stand(build, store, case, node, url, folder):
    fences, function = build(url)
    first, ended = iter([True]), threading.Event()

    def write(name, text):
        Path(folder, f"{case}.tmp.{node}").write_text(text)
        Path(folder, f"{case}.tmp.{node}").rename(Path(folder, f"{case}.{node}.{name}"))

    def task(run):
        if next(first, False):
            write("began", str(os.getpid()))
            try:
                function(run)
                write("ended", "")
            except Exception:
                write("ended", traceback.format_exc())
            ended.set()

    # The lease outlasts the freeze, so the woken leader's own clock gives it no warning.
    co = Coordinator(store, node=node, ttl=2 * PATIENCE)
    co.election(case, fences=fences).task(every="100ms", name="task")(task)
    co.start()
    ended.wait(4 * PATIENCE)


async def _depose(store, election):
    """As the store does when a lease expires, without the wait."""
    backend = open_backend(Address.parse(store))
    try:
        assert await backend.commit([Leave((await backend.queue(election))[0])], [])
    finally:
        await backend.close()


class _Trap:
    """A relay that stops a run's process at the first request that has not been `tried`."""

    def __init__(self, target, began, tried):
        self._target, self._began, self._tried = target, began, tried
        self._seen, self._woken = Counter(), threading.Event()
        self.sprung, self.request = threading.Event(), None

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.wake()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def wake(self):
        if self.sprung.is_set() and not self._woken.is_set():
            self._woken.set()
            os.kill(int(self._began.read_text()), signal.SIGCONT)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _is_new(self, request):
        """By its first words and its turn. A driver may split requests anew in each run."""
        words = re.sub(rb"[0-9a-f]{4,}|[^A-Za-z]", b"", request[5:])[:40]
        self._seen[words] += 1
        if not words or self.sprung.is_set() or (words, self._seen[words]) in self._tried:
            return False
        self._tried.add((words, self._seen[words]))
        return True

    def _relay(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                if source is near and self._began.exists() and self._is_new(data):
                    os.kill(int(self._began.read_text()), signal.SIGSTOP)
                    self.request = data
                    self.sprung.set()
                    self._woken.wait()
                (far if source is near else near).sendall(data)
