"""The signals that stop `run()`. They are ours only while it runs, and only in this process."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

STOPPING = (signal.SIGTERM, signal.SIGINT)

_replaced: list[tuple[dict[signal.Signals, Any], asyncio.AbstractEventLoop | None]] = []
"""For each `run()` in progress, the handlers that it found and the loop that it listens on."""
_forking = threading.local()


@contextmanager
def stopping_on_signals(
    stop: Callable[..., None], loop: asyncio.AbstractEventLoop | None = None
) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            found = {number: signal.getsignal(number) or signal.SIG_DFL for number in STOPPING}
            _replaced.append(ours := (found, loop))
            stack.callback(lambda: _replaced.remove(ours) if ours in _replaced else None)
            for number in STOPPING:
                stack.callback(signal.signal, number, found[number])
                if loop:
                    loop.add_signal_handler(number, stop)
                    stack.callback(loop.remove_signal_handler, number)
                else:
                    signal.signal(number, stop)
        yield


def _before_fork() -> None:
    # Held back until the child has its handlers, or an early `terminate()` would be lost on ours.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING) if _replaced else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    while _replaced:
        found, loop = _replaced.pop()
        for number, handler in found.items():
            signal.signal(number, handler)
        if loop:  # Its socket is shared, so the parent would take the child's signals for its own.
            signal.set_wakeup_fd(-1)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
