"""A command's output, line by line. One that writes faster than we log is made to wait.

Nobody waits for a log that has stalled: the commands go on, and their output may be dropped.
"""

import asyncio
import fcntl
import os
import sys
import termios
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import BinaryIO

from coordinator._runtime.log_queue import POLL, log_queue

LONGEST_LINE = 8192
"""Bytes. A longer line is passed on in pieces."""

_CHUNK = 4096  # Small, so that one chatty command does not keep the loop from the others.


def unread(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


@asynccontextmanager
async def piped_to(
    take: Callable[[str], None], note: Callable[[bytes], None]
) -> AsyncIterator[BinaryIO]:
    """Give a file to write to, which may be closed early. Leave once the writers are gone."""
    loop = asyncio.get_running_loop()
    source, sink = os.pipe()
    partial = b""
    pause: asyncio.TimerHandle | None = None

    def read() -> int:
        nonlocal partial
        chunk = os.read(source, _CHUNK)
        note(chunk)
        *lines, partial = (partial + chunk).split(b"\n")
        if len(partial) >= LONGEST_LINE:
            lines.append(partial)
            partial = b""
        for line in lines:
            take(line.removesuffix(b"\r").decode(errors="backslashreplace"))
        return len(chunk)

    def read_and_pause() -> None:
        if not read():
            loop.remove_reader(source)
        elif log_queue.behind:
            loop.remove_reader(source)
            resume()

    def resume() -> None:
        nonlocal pause
        if log_queue.behind:
            pause = loop.call_later(POLL, resume)
        else:
            loop.add_reader(source, read_and_pause)

    loop.add_reader(source, read_and_pause)
    try:
        with open(sink, "wb", 0) as file:
            yield file
    finally:
        if pause:
            pause.cancel()
        loop.remove_reader(source)
        # Only what is there now: a process that left the group may go on writing forever.
        left = unread(source)
        with open(source, "rb", 0):  # Closes it.
            try:
                while left > 0:
                    left -= read()
                    while left > 0 and log_queue.behind:
                        await asyncio.sleep(POLL)
            finally:
                while left > 0:  # We were cancelled, and cannot wait.
                    left -= read()
                if partial:
                    take(partial.decode(errors="backslashreplace"))
