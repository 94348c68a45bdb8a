"""A pipe to one of our own streams, which notes what passes through it."""

import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress

from coordinator._commands.pipes import unread

_CHUNK = 64 * 1024
_POLL_MS = 100


class Tee:
    """It has a thread, so a slow reader holds up the command alone, as it would with no pipe."""

    def __init__(self, target: int, note: Callable[[bytes], None]) -> None:
        """It closes `target` when it is done."""
        source, self.sink = os.pipe()
        self.copied = threading.Event()
        self._source = open(source, "rb", 0)  # noqa: SIM115
        self._target, self._note = target, note
        self._lock = threading.Lock()
        self._rest: bytes | None = None
        threading.Thread(target=self._copy, name="coordinator-tee", daemon=True).start()

    def finish(self) -> None:
        """Call once the command is gone. All is noted on return, but may be yet to be copied."""
        with self._lock:
            # Only what is there now: a process that left the group may go on writing forever.
            self._rest = b"" if self._source.closed else self._read(unread(self._source.fileno()))
        os.close(self.sink)

    def _copy(self) -> None:
        readable = select.poll()
        readable.register(self._source, select.POLLIN)
        # If our stream is broken, closing the pipe tells the command that its own is.
        with suppress(OSError):
            while True:
                ready = readable.poll(_POLL_MS)
                with self._lock:
                    if (rest := self._rest) is not None:
                        break
                    chunk = self._read(_CHUNK) if ready else b""
                self._write(chunk)
            self._write(rest)
        with self._lock:
            self._source.close()
        os.close(self._target)
        self.copied.set()

    def _read(self, size: int) -> bytes:
        if chunk := os.read(self._source.fileno(), size) if size else b"":
            self._note(chunk)
        return chunk

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:
                select.select([], [self._target], [])
