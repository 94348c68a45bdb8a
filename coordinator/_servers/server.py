"""What all throwaway servers share: members that can be killed, frozen and started again."""

import os
import pwd
import shutil
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from coordinator._errors import Unavailable
from coordinator._model import printable
from coordinator._servers.relay import Relay
from coordinator._servers.sandbox import HOST, Sandbox, until


class Member:
    """One server process. Its ports and data outlive a restart."""

    def __init__(self, server: "Server", number: int) -> None:
        self.number = number
        self.name = f"{server.kind}-{number}"
        self.data = server.sandbox.folder / self.name
        self.log = server.sandbox.folder / f"{self.name}.log"
        self.frozen = False
        self._server = server
        self._ports: dict[str, int] = {}
        self._process: subprocess.Popen[bytes] | None = None

    def port_for(self, purpose: str) -> int:
        if purpose not in self._ports:
            self._ports[purpose] = self._server.sandbox.port()
        return self._ports[purpose]

    @property
    def port(self) -> int:
        return self.port_for("client")

    @property
    def endpoint(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def pid(self) -> int:
        assert self._process, f"{self.name} was never started"
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, *, wait: bool = True) -> None:
        """Start unless running. Do not `wait` for a member that will have no quorum."""
        if not self.running:
            command = self._server.prepare(self)
            self._process = self._server.sandbox.spawn(command, self.log, **self._server.options())
        if wait:
            until(self._came_up, f"{self.name} to serve", 180)

    def serving(self) -> bool:
        try:
            return self.running and not self.frozen and self._server.serves(self)
        except OSError:
            return False

    def _came_up(self) -> bool:
        if not self.running:
            raise self.failure("exited as it started")
        return self.serving()

    def failure(self, what: str) -> Unavailable:
        tail = self.log.read_text(errors="replace")[-800:]
        return Unavailable(f"{self.name} {what}: {printable(tail, 1000)}")

    def stop(self) -> None:
        """Shut down in good order."""
        self.end(self._server.stop_signal)

    def kill(self) -> None:
        self.end(signal.SIGKILL)

    def end(self, number: signal.Signals) -> None:
        if self._process and self.running:
            self._process.send_signal(number)
            self.thaw()
            try:
                self._process.wait(20)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()

    def freeze(self) -> None:
        assert self._process, f"{self.name} was never started"
        self._process.send_signal(signal.SIGSTOP)
        self.frozen = True

    def thaw(self) -> None:
        if self._process and self.frozen:
            self._process.send_signal(signal.SIGCONT)
            self.frozen = False

    def wipe(self) -> None:
        """Kill it and delete its data."""
        self.kill()
        shutil.rmtree(self.data, ignore_errors=True)


class Server(ABC):
    """A store on loopback. Entering starts it, and leaving removes every trace."""

    kind: ClassVar[str]
    stop_signal: ClassVar = signal.SIGTERM
    discard_signal: ClassVar = signal.SIGKILL
    runs_as_root: ClassVar = True
    sandbox: Sandbox
    members: list[Member]

    def __init__(self, size: int = 1) -> None:
        self._size = size

    @abstractmethod
    def prepare(self, member: Member) -> Sequence[str]:
        """Write what the member needs on disk, and return its command line."""

    @abstractmethod
    def serves(self, member: Member) -> bool:
        """Whether the member would answer a client now. `OSError` means no."""

    @abstractmethod
    def url(self, namespace: str = "coordinator", *, via: Relay | None = None) -> str: ...

    def leads(self, member: Member) -> bool:
        return True

    def options(self) -> dict[str, Any]:
        """For `Popen`."""
        if self.runs_as_root or os.geteuid() != 0:
            return {}
        nobody = pwd.getpwnam("nobody")
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def write(self, name: str, content: str) -> Path:
        """Make a file that only the server can read."""
        path = self.sandbox.folder / name
        path.touch(0o600)
        path.write_text(content)
        for owned in (self.sandbox.folder, path):
            os.chown(owned, self.options().get("user", -1), -1)
        return path

    def initialize(self, member: Member, command: Sequence[str]) -> None:
        """Run the program that makes a member's data folder."""
        if self.sandbox.spawn(command, member.log, **self.options()).wait(180):
            raise member.failure("could not make its data folder")

    def __enter__(self) -> Self:
        self.sandbox = Sandbox()
        self.members = [Member(self, number + 1) for number in range(self._size)]
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self.sandbox:
            for member in self.members:
                member.end(self.discard_signal)

    def start(self) -> None:
        """Start or thaw whichever members need it, and wait until all serve."""
        for member in self.members:
            member.thaw()
            member.start(wait=False)
        for member in self.members:
            member.start()

    def stop(self) -> None:
        for member in self.members:
            member.stop()

    def kill(self) -> None:
        for member in self.members:
            member.kill()

    def wipe(self) -> None:
        """Kill every member and delete its data. `start` then gives an empty store."""
        for member in self.members:
            member.wipe()

    def leader(self) -> Member:
        """The member that leads the store's own consensus, once there is one."""

        def find() -> Member | None:
            try:
                return next((m for m in self.members if m.serving() and self.leads(m)), None)
            except OSError:
                return None

        return until(find, f"{self.kind} to elect a leader")

    def relay(self) -> Relay:
        """A relay to every member, to be entered and then given to `url` as `via`."""
        return Relay(*(member.port for member in self.members))

    def hosts(self, via: Relay | None = None) -> str:
        ports = via.ports if via else [member.port for member in self.members]
        return ",".join(f"{HOST}:{port}" for port in ports)
