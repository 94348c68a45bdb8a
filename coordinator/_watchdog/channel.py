"""Lines of JSON and file descriptors over a Unix socket. Neither end ever waits for the other."""

import asyncio
import json
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Frame: TypeAlias = dict[str, Any]

_MAX_FDS = 16


class JsonSocket:
    def __init__(
        self, end: socket.socket, receive: Callable[[Frame], None], hung_up: Callable[[], None]
    ) -> None:
        end.setblocking(False)
        self._socket, self._receive, self._hung_up = end, receive, hung_up
        self._loop = asyncio.get_running_loop()
        self._partial = b""
        self._fds: deque[int] = deque()
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self.open = True
        self._loop.add_reader(end, self.read)

    def send(self, message: Frame, fds: Sequence[int] = ()) -> None:
        """Queue a message. The descriptors become the channel's, and arrive as `fds`."""
        line = json.dumps({**message, "fds": len(fds)}).encode() + b"\n"
        self._outbox.append((line, list(fds)))
        self._flush()

    def read(self) -> bool:
        """Deliver some of what has arrived, and say whether there may be more."""
        if not self.open:
            return False
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, 65536, _MAX_FDS)
        except BlockingIOError:
            return False
        except ConnectionError:
            data, fds = b"", []
        if not data:
            self.close()
            self._hung_up()
            return False
        self._fds.extend(fds)
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            message = json.loads(line)
            # The kernel drops descriptors that would take us past our limit of open files.
            count = min(message["fds"], len(self._fds))
            self._receive({**message, "fds": [self._fds.popleft() for _ in range(count)]})
        return True

    def close(self) -> None:
        if self.open:
            self.open = False
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
            self._flush()
            close_all(self._fds)

    def _flush(self) -> None:
        while self._outbox:
            line, fds = self._outbox[0]
            try:
                sent = socket.send_fds(self._socket, [line], fds) if self.open else len(line)
            except BlockingIOError:
                self._loop.add_writer(self._socket, self._flush)
                return
            except ConnectionError:
                sent = len(line)  # The reader finds the hang-up, after whatever came before it.
            close_all(fds)
            self._outbox.popleft()
            if sent < len(line):
                self._outbox.appendleft((line[sent:], []))
        if self.open:
            self._loop.remove_writer(self._socket)


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
