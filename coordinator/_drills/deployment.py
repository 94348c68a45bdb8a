"""What a drill runs on: the store, the candidates, and the means to harm them."""

import json
import signal
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Protocol, Self

from coordinator._address import Address
from coordinator._servers.relay import Direction

NODES = ("a", "b", "c")
ELECTION = "bank"
SETTINGS = "COORDINATOR_DRILL"
CANDIDATE = ("-P", "-m", "coordinator._drills.bank_service")
"""Python's arguments for a candidate, which reads its `BankSettings` from the variable SETTINGS."""


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For clearing up, which Ctrl-C would leave half done. Children would inherit SIG_IGN."""
    with ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            handlers.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield


class Need(Enum):
    """What a scenario may ask of a deployment, besides starting, ending and freezing candidates."""

    CUT = auto()
    ONE_WAY_CUT = auto()
    DELAY = auto()
    OWN_STORE = auto()
    THREE_MEMBERS = auto()
    POSTGRES_BANK = auto()
    CLOCK = auto()


@dataclass(frozen=True, slots=True, repr=False)
class BankSettings:
    """All that a candidate is told, with URLs and paths as that candidate sees them."""

    node: str
    url: str
    bank: str
    folder: str
    ttl: float
    fenced: bool

    def environment(self) -> dict[str, str]:
        return {SETTINGS: json.dumps(asdict(self))}


class StoreMember(Protocol):
    @property
    def running(self) -> bool: ...

    def kill(self) -> None: ...


class StoreServers(Protocol):
    @property
    def members(self) -> Sequence[StoreMember]: ...

    def leader(self) -> StoreMember: ...

    def start(self) -> None:
        """Start whichever members are down, and wait until all serve."""


class Deployment(ABC):
    """The constructor does no I/O. Entering starts the store; leaving removes every trace.

    A fault is in force when its method returns. Candidates must share the drill's monotonic clock.
    """

    backend: str
    borrowed = False
    """Whether the store is the operator's own."""
    lacks: Mapping[Need, str]
    """What this deployment cannot offer, each with the reason and what to do instead."""

    # The rest is known once entered, and is as the drill's own process sees it.
    url: str
    """The store, in a namespace that only this drill uses."""
    bank: str
    """An empty database."""
    folder: Path
    """An empty folder, which candidates read and write too."""
    store: StoreServers
    """Only with `Need.OWN_STORE`."""

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        try:
            self._open(self._stack)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with uninterrupted():
            self._stack.close()

    @abstractmethod
    def _open(self, stack: ExitStack) -> None:
        """Make the store, the bank and the folder, and leave their removal on `stack`."""

    @contextmanager
    def outside_transactions(self) -> Iterator[None]:
        """Hold the write lock of each SQLite file, so that nobody is frozen holding it."""
        with ExitStack() as locks:
            for address in map(Address.parse, (self.bank, self.url)):
                if address.scheme == "sqlite":
                    file = sqlite3.connect(address.path, timeout=30)
                    locks.enter_context(closing(file)).execute("BEGIN EXCLUSIVE")
            yield

    @abstractmethod
    def launch(self, node: str, ttl: float, fenced: bool) -> None:
        """Start the candidate, for the first time or again."""

    @abstractmethod
    def exit_status(self, node: str) -> int | None:
        """None while it runs."""

    @abstractmethod
    def log(self, node: str) -> str:
        """What it has written to standard error."""

    @abstractmethod
    def terminate(self, node: str) -> None:
        """Send SIGTERM, without waiting."""

    @abstractmethod
    def kill(self, node: str) -> None: ...

    @abstractmethod
    def freeze(self, node: str) -> None: ...

    @abstractmethod
    def thaw(self, node: str) -> None: ...

    @abstractmethod
    def cut(self, node: str, direction: Direction) -> None:
        """Silently part it from the store, but not from the bank."""

    def delay(self, node: str, seconds: float) -> None:
        """Only with `Need.DELAY`."""
        raise NotImplementedError

    @abstractmethod
    def heal(self, node: str) -> bool:
        """End a cut or a delay, and say whether it was really in the candidate's way."""
