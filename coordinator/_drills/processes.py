"""Somebody else's command, with every process that it starts. It needs only the standard library.

Run as a script, this is the command's parent. It adopts whatever the command leaves behind, so that
even a daemon stays among its descendants. SIGTERM is passed on, and SIGINT kills them all.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE = 10
"""Seconds for signals to take hold. They never do on a process of another user."""


def supervised(command: Sequence[str]) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, *command]


def descendants(root: int) -> dict[int, str]:
    """The state of each live one, as the letter that `ps` shows."""
    children: dict[int, list[tuple[int, str]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
            state, parent = stat.read().rpartition(b")")[2].split()[:2]
            children.setdefault(int(parent), []).append((int(name), state.decode()))
    found = children.get(root, [])
    for pid, _ in found:
        found += children.get(pid, [])
    return {pid: state for pid, state in found if state != "Z"}


def command_lines(root: int) -> list[list[str]]:
    lines = []
    for pid in descendants(root):
        with suppress(OSError):
            lines.append(os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0"))
    return lines


def _send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _send_until(root: int, number: int, settled: str) -> None:
    """More than once, since a process may fork before the signal reaches it."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        if not (rest := [pid for pid, state in descendants(root).items() if state not in settled]):
            return
        _send(rest, number)
        time.sleep(0.005)


def freeze(root: int) -> None:
    # A parent in the middle of vfork shows "D" for as long as its child is stopped.
    _send(descendants(root), signal.SIGSTOP)
    _send_until(root, signal.SIGSTOP, "TtD")


def thaw(root: int) -> None:
    _send(descendants(root), signal.SIGCONT)


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _supervise(command: list[str]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    heard = {signal.SIGINT, signal.SIGTERM, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, {*heard, signal.SIGHUP})
    usual = (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ)
    try:
        child = os.posix_spawnp(
            command[0], command, os.environ, setsid=True, setsigmask=(), setsigdef=usual
        )
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127
    status, stopping = None, False
    # After SIGTERM, a wrapper may exit while the service that it started is still draining.
    while status is None or (stopping and _signal_group(child, 0)):
        if (number := signal.sigwait(heard)) == signal.SIGINT:
            break
        if number == signal.SIGTERM:
            stopping = True
            _signal_group(child, signal.SIGTERM)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    status = os.waitstatus_to_exitcode(ended[1])
    _send_until(os.getpid(), signal.SIGKILL, "")
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    status = -signal.SIGKILL if status is None else status
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_supervise(sys.argv[1:]))
