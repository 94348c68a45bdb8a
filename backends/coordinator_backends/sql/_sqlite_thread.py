"""A SQLite connection on a thread of its own, which no fork carries into a child."""

import asyncio
import os
import sqlite3
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

_Job: TypeAlias = tuple[Future[Any], Callable[[sqlite3.Connection], Any]]


class SqliteThread:
    """Not an executor: those refuse work once the main thread ends, before a service resigns."""

    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection]) -> None:
        self._path = path
        self._connect = connect
        self._connection: sqlite3.Connection | None = None
        self._file: tuple[int, int] | None = None
        self._in_use = threading.Lock()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._ended: Future[None] | None = None

    async def call(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._ended is None:
            self._ended = Future()
            self._ended.set_running_or_notify_cancel()
            arguments = self._jobs, self._ended
            name = "coordinator-sqlite"
            threading.Thread(target=self._serve, args=arguments, name=name, daemon=True).start()
        future: Future[T] = Future()
        self._jobs.put((future, work))
        return await asyncio.wrap_future(future)

    async def close(self) -> None:
        if ended := self._ended:
            self._jobs.put(None)
            self._jobs, self._ended = SimpleQueue(), None
            await asyncio.wait([asyncio.wrap_future(ended)], timeout=1)

    def _serve(self, jobs: "SimpleQueue[_Job | None]", ended: Future[None]) -> None:
        with _forking:
            _workers.add(self)
        while job := jobs.get():
            future, work = job
            if future.set_running_or_notify_cancel():
                # Passing through `_forking` keeps a busy worker from starving a fork.
                with _forking:
                    self._in_use.acquire()
                try:
                    future.set_result(work(self._connected()))
                except Exception as error:
                    future.set_exception(error)
                finally:
                    self._in_use.release()
        with _forking:
            self._disconnect()
            _workers.discard(self)
        ended.set_result(None)

    def _connected(self) -> sqlite3.Connection:
        # Were we to stay on a deleted file, we would lead there while others led in its successor.
        if self._connection is None or self._file != self._identify():
            self._disconnect()
            self._connection = self._connect()
            self._file = self._identify()
        return self._connection

    def _identify(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


_workers: set[SqliteThread] = set()
_forking = threading.Lock()


def _before_fork() -> None:
    """A child inherits SQLite's memory of its file locks, but not the locks themselves.

    Even a new connection there would trust that memory, so none may be open across a fork.
    """
    _forking.acquire()
    for worker in _workers:
        with worker._in_use:
            worker._disconnect()


os.register_at_fork(
    before=_before_fork, after_in_parent=_forking.release, after_in_child=_forking.release
)
