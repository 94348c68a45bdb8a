"""Logging for threads that must never wait: the host's handlers run on a thread of their own.

A handler can block for any length of time, as on a full pipe or a stalled syslog. Other threads,
and the simulation, log as any code does.
"""

import asyncio
import atexit
import contextvars
import logging
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

MAX_BYTES = 32 * 2**20
"""Roughly the memory that waiting records may take. Past it, new ones are dropped."""
RECORD_BYTES = 1024
"""What a record counts for, besides its text."""
BEHIND_BYTES = 256 * 1024
STALLED_AFTER = 2.0
"""Seconds in one record's handlers, after which nobody waits for the log."""
LONGEST_FLUSH = 5.0
POLL = 0.005

_LOGGERS_ON_THE_LOOP = (
    "coordinator",
    "asyncio",
    "grpclib.protocol",
    "hpack.hpack",
    "hpack.table",
    "psycopg",
    "psycopg.pq",
    "psycopg.transaction",
    "psycopg.waiting",
    "push_response",
    "redis._parsers.base",
    "redis.asyncio.client",
    "redis.asyncio.connection",
    "redis.asyncio.maint_notifications",
)
"""Ours and the drivers'. Each is named, since a logger's filter does not see its children."""

_thread = threading.local()


class LogQueue:
    """Its thread lives only while records wait."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._waiting: deque[tuple[Callable[[], object], int] | _Gap] = deque()
        self._bytes = 0
        self._writing = False
        self._moved = 0.0

    def put(self, write: Callable[[], object], text_bytes: int = 0) -> None:
        """Call `write`: later and in order if this thread must not wait, and otherwise now."""
        if not _must_not_wait():
            write()
            return
        size = RECORD_BYTES + text_bytes
        with self._lock:
            if self._bytes + size <= MAX_BYTES:
                self._bytes += size
                self._waiting.append((partial(contextvars.copy_context().run, write), size))
            elif self._waiting and isinstance(gap := self._waiting[-1], _Gap):
                gap.count += 1
            else:
                self._waiting.append(_Gap())
            if not self._writing:
                with suppress(RuntimeError):  # No thread can be had. The next record tries again.
                    self._moved = time.monotonic()
                    threading.Thread(
                        target=self._write, name="coordinator-log", daemon=True
                    ).start()
                    self._writing = True

    @property
    def behind(self) -> bool:
        """Whether a writer that can wait should, so that its records are not dropped."""
        return self._bytes > BEHIND_BYTES and self._moving()

    async def flush(self) -> None:
        if _must_not_wait():
            for pause in self._until_written():
                await asyncio.sleep(pause)

    def flush_at_exit(self) -> None:
        for pause in self._until_written():
            time.sleep(pause)

    def _until_written(self) -> Iterator[float]:
        deadline = time.monotonic() + LONGEST_FLUSH
        while self._moving() and time.monotonic() < deadline:
            yield POLL

    def _moving(self) -> bool:
        return self._writing and time.monotonic() < self._moved + STALLED_AFTER

    def _write(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._writing = False
                    return
                item = self._waiting.popleft()
                write, size = (item.report, 0) if isinstance(item, _Gap) else item
                self._bytes -= size
                self._moved = time.monotonic()
            try:
                write()
            except BaseException:  # A filter's error, which `logging` leaves to its caller.
                with suppress(Exception):
                    traceback.print_exc()


class _Gap:
    """Stands in the queue where records were dropped."""

    count = 1

    def report(self) -> None:
        extra = {"coordinator_event": "logs dropped", "coordinator_fields": {"count": self.count}}
        logging.getLogger("coordinator").error("logs dropped: count=%d", self.count, extra=extra)


log_queue = LogQueue()
atexit.register(log_queue.flush_at_exit)
os.register_at_fork(after_in_child=log_queue.reset)


@contextmanager
def queued_logs() -> Iterator[None]:
    """Within the block, this thread's records go through the queue."""
    for name in _LOGGERS_ON_THE_LOOP:
        # In front, because the host's filters are its code too.
        if _divert not in (filters := logging.getLogger(name).filters):
            filters.insert(0, _divert)
    before, _thread.queued = _must_not_wait(), True
    try:
        yield
    finally:
        _thread.queued = before


def _must_not_wait() -> bool:
    return getattr(_thread, "queued", False)


def _divert(record: logging.LogRecord) -> bool:
    if not _must_not_wait():
        return True
    log_queue.put(partial(logging.getLogger(record.name).handle, record))
    return False
