"""Breaking a connection at a deadline, so that whoever waits on it gets an error.

A proxy that swallows traffic still answers TCP's keepalives, and the server's own timeouts cannot
reach us through it. The drivers have no timeout for a reply, so one thread keeps the time.
"""

import asyncio
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakSet

TICK = 0.1


class Cutoff:
    """Calls `cut`, on another thread, unless the `with` block has ended within `seconds`."""

    def __init__(self, cut: Callable[[], object], seconds: float) -> None:
        self.cut, self.deadline = cut, time.monotonic() + seconds

    def __enter__(self) -> None:
        if self.deadline < math.inf:
            _timer.add(self)

    def __exit__(self, *_: object) -> None:
        with _timer.lock:
            _timer.running.discard(self)

    @property
    def running(self) -> bool:
        return self in _timer.running


def on_loop(cut: Callable[[], object], seconds: float) -> Cutoff:
    """For a driver that only its event loop may touch. By its turn, the block may have ended."""
    soon = asyncio.get_running_loop().call_soon_threadsafe
    cutoff: Cutoff = Cutoff(lambda: soon(lambda: cutoff.running and cut()), seconds)
    return cutoff


def shut_down(fileno: Callable[[], int]) -> None:
    with socket.socket(fileno=socket.dup(number := fileno())) as duplicate:
        if fileno() == number:  # Or else it was closed, and its number may be another socket's.
            duplicate.shutdown(socket.SHUT_RDWR)


class _Timer:
    """Cuts under the lock, so never a connection that has gone back to its pool."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()  # The collector can end an abandoned block at any point.
        self.running: WeakSet[Cutoff] = WeakSet()
        self._ticking = False

    def add(self, cutoff: Cutoff) -> None:
        with self.lock:
            if not self._ticking:
                # From Python 3.12 no thread starts at exit, where a last message may be sent.
                with suppress(RuntimeError):
                    threading.Thread(target=self._tick, name="coordinator-sql", daemon=True).start()
                    self._ticking = True
            self.running.add(cutoff)

    def _tick(self) -> None:
        while True:
            time.sleep(TICK)
            with self.lock:
                if not self.running:
                    self._ticking = False
                    return
                self._cut_overdue()

    def _cut_overdue(self) -> None:
        """Apart from `_tick`, whose variables would keep a dropped connection alive."""
        for cutoff in self.running.copy():
            if cutoff.deadline <= time.monotonic():
                cutoff.deadline = math.inf
                with suppress(Exception):  # The connection may be closed already.
                    cutoff.cut()


_timer = _Timer()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_timer.reset)
