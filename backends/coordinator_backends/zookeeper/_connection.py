"""One connection to one member, as the event loop sees it. Once broken, it stays broken."""

import asyncio
import math
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from kazoo import exceptions as zk
from kazoo.protocol.serialization import CheckVersion, Create, Exists, GetData, Transaction
from kazoo.security import OPEN_ACL_UNSAFE, make_digest_acl

from coordinator import ConfigError, CoordinatorError, Unavailable
from coordinator.backend import MAX_BATCH, Address, Endpoint, LeaseLost, printable
from coordinator_backends._tls import Tls, refusal
from coordinator_backends.zookeeper._kazoo import (
    EndSession,
    KazooHandler,
    KazooThread,
    Purpose,
    Session,
)

Request: TypeAlias = Any
"""One of kazoo's messages."""

ANY_VERSION = -1

_WINDOW = 400
"""The most that a renewal can find ahead of it, in requests or in units of `_UNIT` bytes."""
_UNIT = 4096

_LONGEST_SILENCE = 8.0

_BROKEN = (
    zk.ConnectionLoss,
    zk.SessionExpiredError,
    zk.SessionMovedError,
    zk.UnknownSessionError,
)

_PROBES = [GetData("/zookeeper/config", None), Exists("/keeper/api_version", None)]


def _is_standalone(zxid: int, config: Any, keeper: Any) -> bool:
    """In Apache ZooKeeper, the upper half of a zxid counts an ensemble's leaders, from 1.

    Other servers count from 0 even in an ensemble, so we also want Apache's list of members, empty.
    ClickHouse Keeper can inherit that list with imported data, but has a znode that gives it away.
    """
    no_members = isinstance(config, tuple) and not config[0]
    no_keeper = keeper is None or isinstance(keeper, zk.NoNodeError)
    return 0 < zxid < 2**32 and no_members and no_keeper


def fault_of(steps: list[Request], outcomes: list[object]) -> tuple[Request, Exception] | None:
    """A refused transaction *returns* its errors. Steps before the culprit say "rolled back"."""
    for step, outcome in zip(steps, outcomes, strict=True):
        if isinstance(outcome, Exception) and not isinstance(outcome, zk.RolledBackError):
            return step, outcome
    return None


@dataclass(frozen=True, slots=True)
class Settings:
    address: Address
    tls: Tls | None
    root: str
    """The namespace's znode."""


class _Burst:
    """Requests that are sent together. ZooKeeper answers in order."""

    __slots__ = ("answered", "future", "requests", "results", "weight")

    def __init__(
        self, requests: Sequence[Request], size: int, answered: Callable[["_Burst"], None]
    ) -> None:
        self.requests, self.answered = requests, answered
        self.weight = len(requests) + size // _UNIT
        self.results: list[Any] = []
        self.future: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    def set(self, value: Any) -> None:
        self.results.append(value)
        if len(self.results) == len(self.requests):
            self.answered(self)

    set_exception = set


class Connection:
    session: Session

    def __init__(
        self, settings: Settings, endpoint: Endpoint, session: Session | float, purpose: Purpose
    ) -> None:
        self.endpoint = endpoint
        self.began = time.monotonic()
        self.greeted = -math.inf
        """When the member answered the handshake."""
        self.acl = OPEN_ACL_UNSAFE
        self.failure: CoordinatorError | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.patience = _LONGEST_SILENCE
        """How long the member may be silent while it owes us a reply."""
        self.standalone = False
        """Known to be Apache ZooKeeper with no other member."""
        self._identified = False
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        """Done when the thread and the socket are gone."""
        self._open = asyncio.Event()
        self._waiting: deque[_Burst] = deque()
        self._sent: set[_Burst] = set()
        self._weight = 0
        self._timer: asyncio.TimerHandle | None = None
        self._barrier = Transaction([CheckVersion(settings.root, ANY_VERSION)])
        self._handler = KazooHandler(settings.tls, self._ended)
        self._kazoo = KazooThread(
            endpoint, session, self._handler, self._login, self._opened, purpose
        )

    def set_patience(self, seconds: float) -> None:
        self.patience = min(seconds, _LONGEST_SILENCE)
        self._check_in(self.patience)

    async def opened(self) -> None:
        """Raises `LeaseLost` if the session to be resumed is over."""
        await self._open.wait()
        if self.failure:
            raise self._error()

    async def ask(
        self, requests: Sequence[Request], *, fresh: bool = False, size: int = 0
    ) -> list[Any]:
        """Each request's answer, or None for a missing node. `fresh` makes reads linearizable.

        Any member answers reads and even `sync` from its own copy, cut off or not. Only a write
        proves a quorum, and a session's reads wait for its earlier writes. A standalone server
        has no other copy to lag behind.
        """
        if fresh and not self.standalone:
            proof, *results = await self._call([self._barrier, *requests], size)
            self._check_barrier(proof)
        else:
            results = await self._call(requests, size)
        for request, result in zip(requests, results, strict=True):
            if isinstance(result, Exception) and not isinstance(result, zk.NoNodeError):
                path = None if isinstance(request, Transaction) else request.path
                raise self.explain(result, path)
        return [None if isinstance(result, zk.NoNodeError) else result for result in results]

    async def touch(self) -> None:
        """Have this member hear from the session, ahead of whatever is waiting."""
        await self._call([Exists("/", None)], urgent=True)

    async def confirm(self) -> None:
        """Have a quorum agree that the session lives, ahead of whatever is waiting."""
        probes = [] if self._identified else _PROBES
        proof, *answers = await self._call([self._barrier, *probes], urgent=True)
        self._check_barrier(proof)
        if answers:
            self._identified = True
            self.standalone = _is_standalone(self._kazoo.last_zxid, *answers)

    async def make_folders(self, paths: Iterable[str]) -> None:
        """Create these znodes and their ancestors, where missing.

        They are not containers: kazoo's `Lock` fails for good once its folder has been reaped.
        """
        needed = set()
        for path in paths:
            while path and path not in needed:
                needed.add(path)
                path = path.rpartition("/")[0]
        ordered = sorted(needed)
        results = await self._call([Create(path, b"", self.acl, 0) for path in ordered])
        errors = {p: r for p, r in zip(ordered, results, strict=True) if isinstance(r, Exception)}
        root = self._settings.root
        for path, error in errors.items():
            if len(path) < len(root) and not isinstance(errors.get(root), zk.NoNodeError):
                continue  # The namespace's parents are there, and we need no right to them.
            # Permission is checked before existence, so a refusal matters only for a missing node.
            if isinstance(error, zk.NoAuthError):
                if await self.ask([Exists(path, None)]) != [None]:
                    continue
            elif isinstance(error, zk.NodeExistsError | zk.NoNodeError):
                continue
            raise self.explain(error, path)

    def end_session(self) -> asyncio.Future[bool]:
        """Close the session after what was asked so far. The result says whether that is sure."""
        return self._submit([EndSession()], 0, False).future

    def fail(self, reason: str | CoordinatorError) -> None:
        """Drop the connection, and leave the session to be resumed or to expire."""
        if self.failure:
            return
        if isinstance(reason, str):
            reason = Unavailable(f"ZooKeeper at {self.endpoint}: {reason}")
        self.failure = reason
        self._handler.abort()
        self._open.set()
        if self._timer:
            self._timer.cancel()
        for burst in (*self._sent, *self._waiting):
            if not burst.future.done():
                burst.future.set_result(False)
        self._sent.clear()
        self._waiting.clear()
        self.on_failure()

    def explain(self, error: Exception, path: str | None) -> CoordinatorError:
        path = path or self._settings.root
        if isinstance(error, _BROKEN):
            # Whether the session is over is for the next handshake to say.
            self.fail(f"the connection was lost ({type(error).__name__})")
            return self._error()
        if isinstance(error, zk.NoAuthError | zk.AuthFailedError):
            user = self._settings.address.user
            who = f"user {user!r}" if user else "a client with no login"
            return ConfigError(
                f"ZooKeeper at {self.endpoint} denied {who} access to {path}: check the user and "
                "password, and that the znode's ACL grants them all permissions"
            )
        if isinstance(error, zk.SessionClosedRequireSaslError):
            return ConfigError(
                f"ZooKeeper at {self.endpoint} demands a login that it did not get: give a user "
                "and password, and allow the digest scheme (SASL is not supported)"
            )
        return Unavailable(f"ZooKeeper at {self.endpoint}: {type(error).__name__} for {path}")

    async def _call(
        self, requests: Sequence[Request], size: int = 0, *, urgent: bool = False
    ) -> list[Any]:
        step = MAX_BATCH + 1
        bursts = [
            self._submit(requests[start : start + step], size, urgent)
            for start in range(0, len(requests), step)
        ]
        try:
            for burst in bursts:
                if not await burst.future:
                    raise self._error()
        finally:
            for burst in bursts:
                burst.future.cancel()
        return [result for burst in bursts for result in burst.results]

    def _submit(self, requests: Sequence[Request], size: int, urgent: bool) -> _Burst:
        burst = _Burst(requests, size, lambda done: self._handler.post(partial(self._got, done)))
        if self.failure:
            burst.future.set_result(False)
        elif urgent:
            self._send(burst)
        else:
            self._waiting.append(burst)
            self._advance()
        return burst

    def _advance(self) -> None:
        while self._waiting and self._weight < _WINDOW:
            if not (burst := self._waiting.popleft()).future.done():
                self._send(burst)

    def _send(self, burst: _Burst) -> None:
        if not self._sent:
            self._handler.heard = time.monotonic()
        if not self._timer:
            self._check_in(self.patience)
        self._sent.add(burst)
        self._weight += burst.weight
        self._kazoo.send(burst.requests, burst)

    def _got(self, burst: _Burst) -> None:
        if isinstance(last := burst.results[-1], _BROKEN):
            self.explain(last, None)
        if self.failure:
            return
        self._sent.remove(burst)
        self._weight -= burst.weight
        if not burst.future.done():
            burst.future.set_result(True)
        self._advance()

    def _check_in(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._check_silence, time.monotonic() + delay)

    def _check_silence(self, due: float) -> None:
        self._timer, now = None, time.monotonic()
        if not self._sent:
            return
        if (left := self._handler.heard + self.patience - now) > 0:
            self._check_in(left)
        elif now - due > self.patience / 2:
            # It was this process that stood still, and the reply may be waiting to be read.
            self._handler.heard = now - self.patience / 2
            self._check_in(self.patience / 2)
        else:
            self.fail(f"no answer within {self.patience:.2g}s")

    def _check_barrier(self, proof: Any) -> None:
        # A check that fails has been through the quorum just the same.
        outcome = proof[0] if isinstance(proof, list) else proof
        if isinstance(outcome, Exception) and not isinstance(outcome, zk.NoNodeError):
            raise self.explain(outcome, None)

    def _login(self) -> str | None:
        address = self._settings.address
        if not address.user:
            return None
        if not (password := address.password()):
            raise address.error(
                "it has a user but no password; write user:password@, or use password_file= "
                "or COORDINATOR_PASSWORD"
            )
        try:
            self.acl = [make_digest_acl(address.user, password, all=True)]
        except UnicodeError:
            raise ConfigError("the ZooKeeper user name and password must be UTF-8 text") from None
        return f"{address.user}:{password}"

    def _opened(self, session: Session) -> None:
        self.session, self.greeted = session, time.monotonic()
        self._open.set()

    def _ended(self, cause: Exception | None) -> None:
        if isinstance(cause, ConfigError):
            self.fail(cause)
        elif isinstance(cause, zk.SessionExpiredError):
            self.fail(LeaseLost(f"ZooKeeper at {self.endpoint} says that the session is over"))
        elif isinstance(cause, zk.AuthFailedError | zk.SessionClosedRequireSaslError):
            self.fail(self.explain(cause, None))
        elif isinstance(cause, ssl.SSLError) and (problem := refusal(cause)):
            self.fail(ConfigError(f"cannot use ZooKeeper at {self.endpoint}: {problem}"))
        elif self._open.is_set():
            self.fail("the connection was lost")
        elif isinstance(cause, ConnectionResetError | ssl.SSLEOFError):
            self.fail("it hung up (no quorum, too many connections, or a TLS mismatch)")
        elif cause:
            # Not its repr, which shows whatever it was given, a password included.
            words = cause.strerror if isinstance(cause, OSError) else None
            self.fail(printable((words or f"{type(cause).__name__} {cause}").strip()))
        else:
            self.fail("the host name does not resolve")
        self.ended.set_result(None)

    def _error(self) -> CoordinatorError:
        assert self.failure
        return type(self.failure)(*self.failure.args)
