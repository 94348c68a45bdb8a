"""A command's output, line by line. One that writes faster than we log is made to wait."""

import asyncio
import fcntl
import os
import sys
import termios
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LONGEST_LINE = 8192
"""Bytes. A longer line is passed on in pieces."""

_CHUNK = 4096  # Small, so that one chatty command does not keep the loop from the others.


@contextmanager
def piped_to(take: Callable[[str], None]) -> Iterator[int]:
    """Give a descriptor to write to. Leave the block once the writers are gone."""
    loop = asyncio.get_running_loop()
    source, sink = os.pipe()
    partial = b""

    def read() -> int:
        nonlocal partial
        chunk = os.read(source, _CHUNK)
        *lines, partial = (partial + chunk).split(b"\n")
        if len(partial) >= LONGEST_LINE:
            lines.append(partial)
            partial = b""
        for line in lines:
            take(line.removesuffix(b"\r").decode(errors="backslashreplace"))
        return len(chunk)

    loop.add_reader(source, read)
    try:
        yield sink
    finally:
        loop.remove_reader(source)
        os.close(sink)
        try:
            # Only what is there now: a process that left the group may go on writing forever.
            waiting = fcntl.ioctl(source, termios.FIONREAD, bytes(4))
            left = int.from_bytes(waiting, sys.byteorder)
            while left > 0:
                left -= read()
            if partial:
                take(partial.decode(errors="backslashreplace"))
        finally:
            os.close(source)
