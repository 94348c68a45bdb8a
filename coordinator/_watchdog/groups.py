"""Process groups, and what the kernel can do to keep hold of them."""

import fcntl
import os
import signal
import sys
from contextlib import suppress

UNKILLABLE = 5.0
"""Seconds after KILL at which we stop waiting: the process is stuck in the kernel, or not ours."""

_PR_SET_CHILD_SUBREAPER = 36


def send(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def adopt_orphans() -> None:
    """Become the parent of our commands' orphans: a container's first process may never reap them,
    and a group exists for as long as it holds a zombie."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def tie_to(kill_switch: int) -> None:
    """In a group's new leader, before exec: have the kernel KILL the whole group when the other
    end of this pipe closes. That covers the watchdog and its parent being killed together."""
    if sys.platform == "linux":
        fcntl.fcntl(kill_switch, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(kill_switch, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(kill_switch, fcntl.F_SETFL, os.O_ASYNC)


def out_of_the_way(fd: int) -> int:
    """Move a descriptor above 9, since a shell script takes the numbers up to there for its own."""
    moved: int = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10)
    os.close(fd)
    return moved
