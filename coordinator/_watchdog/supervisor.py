"""In the watchdog: start commands, and end each one's process group before the lease lapses."""

import asyncio
import errno
import math
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from coordinator._watchdog import groups
from coordinator._watchdog.channel import Frame, close_all
from coordinator.backend import Lease

# As shares of the TTL, ahead of the deadline. Renewals are a third of the TTL apart, so an outage
# of a third of the TTL still ends no command.
TERM_AHEAD = 1 / 6
KILL_AHEAD = 1 / 30

LEFTOVERS = 2.0
"""Seconds from TERM to KILL for what is left of a group once its command has exited."""

# The loop's timers stand still while the host is suspended, and the deadline does not.
_TICK = 0.1


@dataclass(slots=True, eq=False)
class _Group:
    process: "subprocess.Popen[bytes]"
    kill_switch: int
    """Closing it kills the group: see `groups.tie_to`."""
    kill_at: float = math.inf
    killed: bool = False
    cause: str | None = None
    """Why we ended the command, or None if it exited before we had a reason to."""


class Supervisor:
    """Every command runs under the current lease: those of an earlier one have been killed."""

    def __init__(self, now: Callable[[], float], report: Callable[[Frame], None]) -> None:
        self.lease: Lease | None = None
        self.deadline = -math.inf
        self.abandoned = False
        """Whether a group ever outlived KILL."""
        self.idle = asyncio.Event()
        self.idle.set()
        self._now, self._report = now, report
        self._groups: dict[int, _Group] = {}
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._loop.add_signal_handler(signal.SIGCHLD, self._enforce)

    def follow(self, lease: Lease | None, deadline: float) -> None:
        if lease is None or self.lease is None or lease.id != self.lease.id:
            self.kill_all("lease lapsed")
        self.lease, self.deadline = lease, deadline

    def start(self, number: int, lease: str, launch: Frame, stdio: list[int]) -> None:
        try:
            if self.lease is None or self.lease.id != lease or self._now() >= self._at(TERM_AHEAD):
                self._report({"kind": "ended", "id": number, "cause": "lease lapsing"})
                return
            self._groups[number] = group = _spawn(launch, stdio)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            # A shell's codes: 127 for a program that is missing, 126 for one that cannot be run.
            status = 127 if isinstance(error, FileNotFoundError) else 126
            name, why = (error.filename, error.strerror) if isinstance(error, OSError) else ("", "")
            problem = f"cannot run {name or launch['argv'][0]!r}: {why or error}"
            self._report({"kind": "ended", "id": number, "status": status, "problem": problem})
        else:
            self.idle.clear()
            self._report({"kind": "started", "id": number, "pid": group.process.pid})
            self._enforce()
        finally:
            close_all(stdio)

    def signal(self, number: int, which: int) -> None:
        """Signal the command itself. It is our child and not yet reaped, so the pid is its own."""
        if (group := self._groups.get(number)) and group.process.returncode is None:
            with suppress(PermissionError):
                os.kill(group.process.pid, which)

    def stop(self, number: int, which: int, grace: float, cause: str) -> None:
        self._reap()  # A command that has already exited keeps its own result.
        if group := self._groups.get(number):
            self._end(group, which, self._now() + grace, cause)
            self._enforce()

    def kill_all(self, cause: str) -> None:
        self._reap()
        for group in self._groups.values():
            self._end(group, signal.SIGKILL, self._now(), cause)
        self._enforce()

    def _at(self, ahead: float) -> float:
        return self.deadline - ahead * self.lease.ttl if self.lease else -math.inf

    def _end(self, group: _Group, which: int, kill_at: float, cause: str | None) -> None:
        if group.process.returncode is None:
            group.cause = group.cause or cause
        group.kill_at = min(group.kill_at, kill_at)
        groups.send(group.process.pid, which)
        groups.send(group.process.pid, signal.SIGCONT)  # A stopped process handles no signal.

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                for group in self._groups.values():
                    if group.process.pid == child[0] and group.process.returncode is None:
                        group.process.returncode = os.waitstatus_to_exitcode(child[1])
                        first = signal.SIGTERM if group.kill_at == math.inf else 0
                        self._end(group, first, self._now() + LEFTOVERS, None)

    def _enforce(self) -> None:
        """Do whatever is due, and come back when more will be."""
        self._reap()
        now, term_at, kill_at = self._now(), self._at(TERM_AHEAD), self._at(KILL_AHEAD)
        due = [term_at, kill_at, now + _TICK]
        for number, group in list(self._groups.items()):
            if group.process.returncode is not None and not groups.exists(group.process.pid):
                self._forget(number)
            elif now >= group.kill_at + groups.UNKILLABLE and group.killed:
                self.abandoned = True
                self._forget(number, f"process group {group.process.pid} has outlived KILL")
            else:
                if now >= term_at and group.kill_at == math.inf:
                    # Final, even if a renewal follows: the command has been told to exit.
                    self._end(group, signal.SIGTERM, kill_at, "lease lapsing")
                if now >= min(group.kill_at, kill_at) and not group.killed:
                    self._end(group, signal.SIGKILL, now, None)
                    group.kill_at, group.killed = now, True
                due.append(group.kill_at)
        if self._timer:
            self._timer.cancel()
        if self._groups:
            self._timer = self._loop.call_later(min(t for t in due if t > now) - now, self._enforce)
        else:
            self.idle.set()

    def _forget(self, number: int, problem: str | None = None) -> None:
        group = self._groups.pop(number)
        os.close(group.kill_switch)
        code = group.process.returncode
        status = 128 - code if code is not None and code < 0 else code
        result = {"status": status, "cause": group.cause, "problem": problem}
        self._report({"kind": "ended", "id": number, **result})


def _spawn(launch: Frame, stdio: list[int]) -> _Group:
    if len(stdio) < 3:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    uid, gid, extra_groups = launch["identity"] or (None, None, None)
    held, kill_switch = os.pipe()
    try:
        held = groups.out_of_the_way(held)
        # A session of its own, so that a terminal's job control cannot stop it for reading.
        process = subprocess.Popen(
            launch["argv"],
            env=launch["env"],
            cwd=launch["cwd"],
            stdin=stdio[0],
            stdout=stdio[1],
            stderr=stdio[2],
            user=uid,
            group=gid,
            extra_groups=extra_groups,
            start_new_session=True,
            pass_fds=[held],
            preexec_fn=partial(groups.tie_to, held),
        )
    except BaseException:
        os.close(kill_switch)
        raise
    finally:
        os.close(held)
    return _Group(process, kill_switch)
