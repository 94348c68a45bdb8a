"""The requests that the copies of a service send to its resources, and the means to hold one."""

import re
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from coordinator._drills.decoders import decoder_for
from coordinator._drills.statements import Statement

_BURST = 0.05
"""Bytes belong to the request before them, unless a reply or this many seconds lie between."""
_MAX_KEPT = 20_000


@dataclass(slots=True, eq=False)
class SeenTransaction:
    """As far as its statements can be read. Statements in autocommit share one that never began."""

    begun: bool = False
    fenced: bool = False
    has_step: bool = False
    commit: "Request | None" = None
    rolled_back: bool = False


@dataclass(slots=True, eq=False)
class Request:
    node: str
    resource: str
    """The name of its variable."""
    connection: object
    statements: list[tuple[Statement, SeenTransaction]] = field(default_factory=list)
    delivered: float | None = None
    gate: Future[None] = field(default_factory=Future)

    @property
    def text(self) -> str:
        """Empty if it cannot be read."""
        return "; ".join([each.text for each, _ in self.statements if each.text][:4])

    @property
    def shape(self) -> str:
        """The same for the same request of another run, though a table's name may hold a date."""
        return f"{self.resource} {re.sub(r'[0-9]+', '', self.text)}"

    def has(self, kind: str) -> bool:
        return any(statement.kind == kind for statement, _ in self.statements)

    def release(self) -> None:
        if self.delivered is None:
            self.delivered = time.monotonic()
            with suppress(InvalidStateError):  # Its connection has closed.
                self.gate.set_result(None)


class Traffic:
    """The relays' threads add requests. The drill's thread does all the rest."""

    def __init__(self) -> None:
        self.arrived = threading.Event()
        """Set while a request waits to be taken."""
        self._lock = threading.Lock()
        self._sent: deque[Request] = deque(maxlen=_MAX_KEPT)
        self._waiting: deque[Request] = deque()
        self._stepping = False

    def add(self, request: Request) -> None:
        with self._lock:
            self._sent.append(request)
            if self._stepping:
                self._waiting.append(request)
                self.arrived.set()
            else:
                request.release()

    def step(self, stepping: bool) -> None:
        """While stepping, each request waits until the drill has taken and released it."""
        with self._lock:
            self._stepping = stepping
        while not stepping and (request := self.take()):
            request.release()

    def take(self) -> Request | None:
        with self._lock:
            if len(self._waiting) <= 1:
                self.arrived.clear()
            return self._waiting.popleft() if self._waiting else None

    def since(self, moment: float, node: str) -> list[Request]:
        with self._lock:
            return [r for r in self._sent if r.node == node and (r.delivered or 0) >= moment]


class ConnectionTap:
    """Turns one connection's bytes into requests. It is a relay's `Tap`."""

    def __init__(self, traffic: Traffic, node: str, resource: str, scheme: str) -> None:
        self._traffic, self._node, self._resource = traffic, node, resource
        self._read = decoder_for(scheme)
        self._transaction = SeenTransaction()
        self._burst_ends = 0.0

    def __call__(self, data: bytes, answered: bool) -> Future[None] | None:
        statements = [each for each in self._read(data) if each.kind != "setup"]
        if not statements:
            self._burst_ends = 0.0
            return None
        request = Request(self._node, self._resource, self)
        for statement in statements:
            self._follow(statement, request)
        now = time.monotonic()
        continues, self._burst_ends = not answered and now < self._burst_ends, now + _BURST
        if continues and not request.text:
            return None
        self._traffic.add(request)
        return request.gate

    def _follow(self, statement: Statement, request: Request) -> None:
        if statement.kind == "begin" and not self._transaction.begun:
            self._transaction = SeenTransaction(begun=True)
        transaction = self._transaction
        request.statements.append((statement, transaction))
        transaction.fenced |= statement.kind == "fence"
        transaction.has_step |= statement.kind == "step"
        if statement.kind in ("commit", "rollback"):
            transaction.commit = request if statement.kind == "commit" else None
            transaction.rolled_back = statement.kind == "rollback"
            self._transaction = SeenTransaction()
