"""In the parent: keep a watchdog running, and told of the lease. Call this on the engine's loop."""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from logging import DEBUG, ERROR, WARNING

from coordinator._backoff import backoff
from coordinator._election.lease import LeaseKeeper
from coordinator._election.term import HeldLease
from coordinator._store.client import Client
from coordinator._watchdog import groups
from coordinator._watchdog.channel import Frame, JsonSocket, close_all

_STUCK_AFTER = 20.0
"""Seconds of silence after which a watchdog is taken for stuck, and replaced."""
_restart_pauses = partial(backoff, 60.0, 0.05)
_SYS_PIDFD_OPEN = 434


@dataclass(frozen=True, slots=True)
class Launch:
    argv: Sequence[str]
    env: dict[str, str] = field(repr=False)
    cwd: str | None = None
    identity: tuple[int, int, Sequence[int]] | None = None
    """The user, group and further groups to run as, if not ours."""


@dataclass(frozen=True, slots=True)
class CommandResult:
    """How a command ended. By now its whole process group is gone, unless `problem` says not."""

    status: int | None = None
    """As a shell gives it (128 + N for a signal), or None if unknown."""
    cause: str | None = None
    """Why it was ended, or never started. None if it ended by itself, or could not be run."""
    problem: str | None = None


@dataclass(slots=True, eq=False)
class Command:
    _watchdog: "Watchdog"
    _id: int
    _pid: int | None = None
    _killed_for: str | None = None
    _result: asyncio.Future[CommandResult] = field(default_factory=asyncio.Future)

    async def wait(self) -> CommandResult:
        return await asyncio.shield(self._result)

    def signal(self, which: int) -> None:
        """Signal the command alone, not its group."""
        self._watchdog._send({"kind": "signal", "id": self._id, "signal": which})

    def stop(self, which: int, grace: float, cause: str) -> None:
        """Signal the whole group, and KILL it after `grace`, or sooner if the lease runs out."""
        self._watchdog._send(
            {"kind": "stop", "id": self._id, "signal": which, "grace": grace, "cause": cause}
        )

    def kill(self, cause: str) -> None:
        """KILL the whole group now, even if the watchdog is frozen."""
        self._watchdog._catch_up()  # After a long pause of ours, the pid may have been reused.
        if not self._result.done():
            self.stop(signal.SIGKILL, 0, cause)
            self._killed_for = self._killed_for or cause
            if self._pid:
                groups.send(self._pid, signal.SIGKILL)

    def _finish(self, result: CommandResult) -> None:
        # The watchdog may see the death before our message, and take it for the command's own.
        if result.cause is None and result.status == 128 + signal.SIGKILL:
            result = CommandResult(result.status, self._killed_for, result.problem)
        self._result.set_result(result)


class Watchdog:
    def __init__(self, client: Client, keeper: LeaseKeeper, *, fast_failover: bool = False) -> None:
        self._client, self._keeper, self._fast_failover = client, keeper, fast_failover
        self._emit = client.events.emit
        self._url: str | None = None
        self._hold: HeldLease | None = None
        self._ids = itertools.count()
        self._commands: dict[int, Command] = {}
        self._channel: JsonSocket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._keeping: asyncio.Task[None] | None = None
        self._silence: asyncio.TimerHandle | None = None
        self._tried = asyncio.Event()
        self._ready = asyncio.Event()

    async def start(self, *, commands: bool = False) -> None:
        """Call before the first lease. Without `commands`, it starts only if it can revoke."""
        if self._keeping:
            return
        if self._fast_failover:
            if obstacle := self._obstacle():
                advice = "after a crash, the next leader waits for the TTL"
                self._emit(WARNING, "fast failover is off", reason=f"{obstacle}; {advice}")
            elif self._client.address:
                self._url = self._client.address.url
            self._fast_failover = False
        if self._url or commands:
            self._keeper.listeners.append(self._follow)
            self._keeping = asyncio.create_task(self._keep())
            await self._tried.wait()

    async def close(self) -> None:
        """Call after the last lease. Any command still running is killed."""
        if keeping := self._keeping:
            self._keeping = None
            self._keeper.listeners.remove(self._follow)
            self._follow(None)
            keeping.cancel()
            await asyncio.wait([keeping])

    async def ready(self) -> None:
        """Wait until there is a watchdog to `launch` with."""
        await self._ready.wait()

    def launch(self, launch: Launch, stdio: Sequence[int], hold: HeldLease) -> Command:
        """Start a command that may live only as long as `hold`. The caller keeps `stdio`."""
        command = Command(self, next(self._ids))
        if not self._channel:
            command._finish(CommandResult(cause="watchdog lost"))
            return command
        copies: list[int] = []
        try:
            copies.extend(os.dup(fd) for fd in stdio)
        except OSError:
            close_all(copies)
            raise
        self._commands[command._id] = command
        start = {"id": command._id, "lease": hold.lease.id, "launch": asdict(launch)}
        self._send({"kind": "start", **start}, copies)
        return command

    def _obstacle(self) -> str | None:
        if self._client.address is None or self._client.address.scheme == "memory":
            return "another process cannot reach this store by URL"
        if not sys.executable or getattr(sys, "frozen", False):
            return "this program has no Python interpreter to start a watchdog with"
        if (pidfd := _own_pidfd()) is None:
            return "this system has no pidfd (Linux 5.3 and later do)"
        os.close(pidfd)
        return None

    def _follow(self, hold: HeldLease | None) -> None:
        self._hold = hold
        if hold is None:
            for command in list(self._commands.values()):
                command.kill("lease lapsed")
        lease, deadline = (asdict(hold.lease), hold.deadline) if hold else (None, 0.0)
        self._send({"kind": "lease", "lease": lease, "deadline": deadline})

    def _send(self, message: Frame, fds: Sequence[int] = ()) -> None:
        if self._channel and self._process:
            self._channel.send(message, fds)
            loop = asyncio.get_running_loop()
            self._silence = self._silence or loop.call_later(_STUCK_AFTER, self._process.kill)

    def _catch_up(self) -> None:
        while self._channel and self._channel.read():
            pass

    def _receive(self, message: Frame) -> None:
        self._stop_timer()
        self._tried.set()
        self._ready.set()
        if message["kind"] == "started":
            self._commands[message["id"]]._pid = message["pid"]
            self._emit(DEBUG, "command started", pid=message["pid"])
        elif message["kind"] == "ended":
            result = CommandResult(
                message.get("status"), message.get("cause"), message.get("problem")
            )
            self._commands.pop(message["id"])._finish(result)

    def _stop_timer(self) -> None:
        if self._silence:
            self._silence.cancel()
            self._silence = None

    async def _keep(self) -> None:
        loop, pauses, pause = asyncio.get_running_loop(), _restart_pauses(), 0.0
        while True:
            born = loop.time()
            try:
                reason = f"it exited with status {await self._serve()}"
            except OSError as error:
                reason = f"cannot run {sys.executable!r}: {error.strerror}"
            self._tried.set()
            if loop.time() - born > pause + _STUCK_AFTER:  # It had been working.
                pauses = _restart_pauses()
            self._emit(ERROR, "watchdog lost", reason=reason, restart_in=(pause := next(pauses)))
            await asyncio.sleep(pause)

    async def _serve(self) -> int:
        """Run one watchdog until it exits, and then kill whatever it started."""
        ours, process = _spawn()
        hung_up = asyncio.Event()
        self._process, self._channel = process, JsonSocket(ours, self._receive, hung_up.set)
        try:
            self._send({"kind": "hello", "url": self._url})
            self._follow(self._hold)
            await hung_up.wait()
        finally:
            self._send({"kind": "bye"})
            self._channel.close()
            self._channel = None
            self._ready.clear()
            self._stop_timer()
            await self._clean_up(process)
        return process.returncode

    async def _clean_up(self, process: "subprocess.Popen[bytes]") -> None:
        orphans, self._commands = list(self._commands.values()), {}
        try:
            for command in orphans:
                command.kill("watchdog lost")
            await _until(lambda: process.poll() is not None, 1.0)
            process.kill()
            await _until(lambda: process.poll() is not None, groups.UNKILLABLE)
            await _until(lambda: all(_gone(c._pid) for c in orphans), groups.UNKILLABLE)
        finally:
            for command in orphans:
                command._finish(CommandResult(cause="watchdog lost"))


def _own_pidfd() -> int | None:
    """Opened by the process that it names, so a reused pid cannot be mistaken for it."""
    with suppress(OSError, ImportError):
        if hasattr(os, "pidfd_open"):
            return os.pidfd_open(os.getpid())
        # A Python built for old kernels, such as conda-forge's, lacks it on new ones too.
        if sys.platform == "linux":
            from ctypes import CDLL, c_long

            pidfd: int = CDLL(None).syscall(*map(c_long, (_SYS_PIDFD_OPEN, os.getpid(), 0)))
            return pidfd if pidfd >= 0 else None
    return None


def _spawn() -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
    ours, theirs = socket.socketpair()
    pidfd = _own_pidfd()
    fds = [theirs.detach(), *([] if pidfd is None else [pidfd])]
    try:
        # A session of its own, so that freezing or killing our process group spares it.
        return ours, subprocess.Popen(
            [sys.executable, "-P", "-m", "coordinator._watchdog", *map(str, fds)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=fds,
            start_new_session=True,
        )
    except BaseException:
        ours.close()
        raise
    finally:
        close_all(fds)


def _gone(group: int | None) -> bool:
    if group is None:
        return True
    with suppress(ChildProcessError):  # The orphans may have become our children.
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
    return not groups.exists(group)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.005)
