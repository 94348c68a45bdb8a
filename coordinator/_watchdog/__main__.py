"""The watchdog process. Its arguments are two descriptors: a socket, and the parent's pidfd."""

import asyncio
import signal
import socket
import sys
from typing import TYPE_CHECKING

from coordinator._errors import CoordinatorError
from coordinator._model import describe
from coordinator._runtime.clock import now
from coordinator._watchdog import groups
from coordinator._watchdog.channel import Frame, JsonSocket, close_all
from coordinator._watchdog.supervisor import Supervisor
from coordinator.backend import Lease

if TYPE_CHECKING:
    from coordinator._watchdog.revoker import Revoker


class _WatchdogProcess:
    def __init__(self, end: socket.socket, pidfd: int | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._disconnected = asyncio.Event()
        self._parent_dead = asyncio.Event()
        self._channel = JsonSocket(end, self._receive, self._disconnected.set)
        self._supervisor = Supervisor(now, self._channel.send)
        self._revoker: Revoker | None = None
        if pidfd is not None:
            self._loop.add_reader(pidfd, self._parent_died, pidfd)

    async def run(self) -> None:
        await self._disconnected.wait()
        self._supervisor.kill_all("parent gone")
        await self._supervisor.idle.wait()
        if self._revoker:
            try:
                await self._revoke(self._revoker)
            finally:
                await self._revoker.close()

    async def _revoke(self, revoker: "Revoker") -> None:
        if self._supervisor.lease is None or self._supervisor.abandoned:
            return
        # A closed socket proves nothing: only the pidfd says that no thread of the parent is left
        # to believe that it leads. It comes a moment later, or after an exec, not at all.
        try:
            await asyncio.wait_for(self._parent_dead.wait(), self._supervisor.lease.ttl)
        except TimeoutError:
            return
        try:
            await revoker.revoke(self._supervisor.lease)
        except (CoordinatorError, TimeoutError) as error:
            sys.exit(f"coordinator: a dead process's lease was left to expire: {describe(error)}")

    def _parent_died(self, pidfd: int) -> None:
        self._loop.remove_reader(pidfd)
        self._parent_dead.set()
        self._disconnected.set()
        while self._channel.read():  # Its last messages may name a newer lease.
            pass

    def _receive(self, message: Frame) -> None:
        match message["kind"]:
            case "hello" if message["url"]:
                from coordinator._watchdog.revoker import Revoker

                self._revoker = Revoker(message["url"])
            case "lease":
                lease = Lease(**message["lease"]) if message["lease"] else None
                self._supervisor.follow(lease, message["deadline"])
                if lease and self._revoker and not self._disconnected.is_set():
                    self._revoker.prepare(lease)
            case "start" if self._disconnected.is_set():
                close_all(message["fds"])
            case "start":
                self._supervisor.start(
                    message["id"], message["lease"], message["launch"], message["fds"]
                )
            case "signal":
                self._supervisor.signal(message["id"], message["signal"])
            case "stop":
                self._supervisor.stop(
                    message["id"], message["signal"], message["grace"], message["cause"]
                )
            case "bye":
                self._disconnected.set()
        self._channel.send({"kind": "heard"})


async def _main(end: int, pidfd: int | None = None) -> None:
    await _WatchdogProcess(socket.socket(fileno=end), pidfd).run()


if __name__ == "__main__":
    # A service manager signals every process of a unit, and we must outlast the parent's drain.
    # These are handled rather than ignored, because commands would inherit the ignoring.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], lambda *_: None)
    groups.adopt_orphans()
    asyncio.run(_main(*map(int, sys.argv[1:])))
