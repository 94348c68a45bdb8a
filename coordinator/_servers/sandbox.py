"""A folder, ports and processes that last no longer than the process that made them."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from coordinator._errors import ConfigError, Unavailable

HOST = "127.0.0.1"
# Below the range that the kernel gives to clients, one of which could take a stopped server's port.
_PORTS = range(15000, 32000)

T = TypeVar("T")


def until(probe: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    """The first true value of `probe`."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise Unavailable(f"waited {timeout:g} s in vain for {what}")
        time.sleep(0.05)
    return value


def missing(what: str, package: str) -> ConfigError:
    return ConfigError(f"cannot find {what}; on Debian, run: sudo apt-get install {package}")


def find_program(name: str, package: str, *folders: Path) -> str:
    path = os.pathsep.join([*os.get_exec_path(), *map(str, folders)])
    if found := shutil.which(name, path=path):
        return os.path.abspath(found)
    raise missing(f"the program {name!r}", package)


@dataclass(frozen=True, slots=True, repr=False)
class Errand:
    command: Sequence[str]
    environment: Mapping[str, str]
    """Added to our own. Secrets go here."""


class Sandbox:
    """Closing it ends its processes and removes its folder. So does `kill -9` of its owner,
    and then `if_orphaned` is run, to clear up whatever lies outside."""

    def __init__(self, *, if_orphaned: Errand | None = None) -> None:
        errand = if_orphaned or Errand([], {})
        self.folder = Path(tempfile.mkdtemp(prefix="coordinator-lab-"))
        self._reservations: list[socket.socket] = []
        self._processes: list[subprocess.Popen[Any]] = []
        script = Path(__file__).with_name("cleaner.py")
        self._cleaner = subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(os.getpid()), self.folder, *errand.command],
            env={**os.environ, **errand.environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def port(self) -> int:
        """A free TCP port that no other sandbox takes, even while nothing listens on it.

        The reservation is the UDP port of the same number, which the kernel frees with us.
        """
        for _ in range(1000):
            port = secrets.choice(_PORTS)
            reservation = socket.socket(type=socket.SOCK_DGRAM)
            try:
                reservation.bind((HOST, port))
                with socket.socket() as probe:
                    probe.bind((HOST, port))
            except OSError:
                reservation.close()
            else:
                self._reservations.append(reservation)
                return port
        raise Unavailable(f"found no free port on {HOST} from {_PORTS.start} to {_PORTS.stop}")

    def spawn(self, command: Sequence[str], log: Path, **options: Any) -> "subprocess.Popen[Any]":
        """Start a process, out of reach of the terminal's Ctrl-C. `options` are `Popen`'s."""
        with log.open("ab") as output:
            defaults: dict[str, Any] = {
                "stdin": subprocess.DEVNULL,
                "stdout": output,
                "stderr": output,
                "cwd": self.folder,
            }
            process = subprocess.Popen(
                command, process_group=self._cleaner.pid, **(defaults | options)
            )
        self._processes.append(process)
        return process

    def close(self) -> None:
        if self._cleaner.returncode is not None:
            return
        # The cleaner goes last, so that it finishes the job if we are killed on the way.
        for process in self._processes:
            process.kill()
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
        os.killpg(self._cleaner.pid, signal.SIGKILL)
        self._cleaner.wait()
        for reservation in self._reservations:
            reservation.close()
