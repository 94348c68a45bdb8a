"""A logged-in connection to one member. etcd's errors become ours here."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from coordinator import ConfigError, CoordinatorError, Unavailable
from coordinator.backend import LeaseLost, printable
from coordinator_backends.etcd._messages import LOGIN, Method
from coordinator_backends.etcd._transport import GrpcFailure, Metadata, Receive, Requests, Transport

# etcd gives these before it changes anything, so even a write can be sent again.
_NEEDS_LOGIN = ("invalid auth token", "user name is empty", "revision of auth store is old")

MAKE_ROOM = (
    "compact and defragment etcd, or raise --quota-backend-bytes, then run `etcdctl alarm disarm`"
)

_ADVICE = {
    "authentication failed": "check the user name and the password",
    "user name is empty": "it wants a login; write etcd://USER:PASSWORD@HOST, or give cert=",
    "invalid auth token": "the login has expired; give a user and a password to renew it with",
    "permission denied": "grant the user's role readwrite on the prefix {prefix}",
    "too many operations": "run etcd with --max-txn-ops of at least its default, 128",
    "request is too large": "run etcd with --max-request-bytes of at least its default, 1.5 MiB",
    "Received message larger": "make the etcd3 client with "
    "grpc_options=[('grpc.max_receive_message_length', -1)]",
}


class MemberTrouble(Unavailable):
    """Another member may do better."""


class Learner(MemberTrouble):
    """The member copies the data, but has no vote and serves no clients."""


class Denied(ConfigError):
    """The user's roles do not allow the call."""


class Full(Unavailable):
    """The database is past its quota."""


class Compacted(Unavailable):
    """The revision that was asked for is no longer kept."""


@dataclass(frozen=True, slots=True)
class Login:
    user: str
    password: Callable[[], str | None]
    """Asked at every login, off the loop."""


class Connection:
    def __init__(self, transport: Transport, login: Login | None, prefix: str) -> None:
        self.transport, self.name = transport, transport.name
        self.retired = asyncio.Event()
        """Set once new work goes to another connection."""
        self._login = login
        self._prefix = prefix
        self._logging_in = asyncio.Lock()
        self._opened = False
        self._metadata: Metadata | None = None

    async def call(self, method: Method, fields: dict[str, Any]) -> Any:
        request = method.encode(fields)
        try:
            metadata = self._metadata or await self._log_in(None)
            try:
                return method.decode(await self._exchange(method, request, metadata))
            except GrpcFailure as failure:
                if not (self._login and any(text in failure.text for text in _NEEDS_LOGIN)):
                    raise
            metadata = await self._log_in(metadata)
            return method.decode(await self._exchange(method, request, metadata))
        except GrpcFailure as failure:
            raise self._translate(failure) from None
        except DecodeError:
            raise MemberTrouble(f"etcd at {self.name}: the reply is not etcd's") from None

    async def stream(self, method: Method, requests: Requests, receive: Receive) -> None:
        """A stream keeps the token that it began with, so make a call first to refresh it."""
        try:
            await self.transport.stream(method.path, requests, receive, self._metadata or [])
        except GrpcFailure as failure:
            raise self._translate(failure) from None

    def close(self) -> None:
        self.retired.set()
        self.transport.close()

    async def _exchange(self, method: Method, request: bytes, metadata: Metadata) -> bytes:
        if not method.streams:
            return await self.transport.call(method.path, request, metadata)
        # etcd's gRPC proxy cancels a stream as soon as our half ends. So that half stays open
        # until the reply has come, and how the stream ends after that does not matter.
        requests, replies = Requests(), []

        def receive(reply: bytes) -> None:
            replies.append(reply)
            requests.put_nowait(None)

        requests.put_nowait(request)
        try:
            await self.transport.stream(method.path, requests, receive, metadata)
        except GrpcFailure:
            if not replies:
                raise
        if not replies:
            raise GrpcFailure("UNAVAILABLE", "the call ended without a reply")
        return replies[0]

    async def _log_in(self, refused: Metadata | None) -> Metadata:
        """Many calls meet an expired token together, and one of them replaces it.

        Tokens are not shared between connections: a wiped store leaves a request with an old one
        hanging, as it waits for the Raft index in the token.
        """
        async with self._logging_in:
            if not self._opened:
                await self.transport.open()
                self._opened = True
            if self._metadata is None or self._metadata is refused:
                # Without `hasleader`, a member that is cut off from the rest just stays silent.
                self._metadata = [("hasleader", "true"), *await self._token()]
            return self._metadata

    async def _token(self) -> Metadata:
        if not self._login:
            return []
        password = await asyncio.to_thread(self._login.password)
        if password is None:
            raise ConfigError(
                f"etcd user {self._login.user!r} has no password: give it in the URL, with "
                "?password_file=, or in COORDINATOR_PASSWORD"
            )
        try:
            request = LOGIN.encode({"name": self._login.user, "password": password})
        except ValueError:
            raise ConfigError("the etcd user name and password must be UTF-8 text") from None
        try:
            reply = await self.transport.call(LOGIN.path, request, [("hasleader", "true")])
        except GrpcFailure as failure:
            # Clients get their passwords before authentication is switched on, not after.
            if "authentication is not enabled" in failure.text:
                return []
            raise
        return [("token", LOGIN.decode(reply).token)]

    def _translate(self, failure: GrpcFailure) -> CoordinatorError:
        reason = printable(failure.text.removeprefix("etcdserver: "))
        text = f"etcd at {self.name}: {reason}"
        if "requested lease not found" in reason:
            return LeaseLost(text)
        if "has been compacted" in reason:
            return Compacted(text)
        if "database space exceeded" in reason:
            return Full(f"{text}. It has reached its quota and refuses writes: {MAKE_ROOM}")
        if "not supported for learner" in reason:
            return Learner(text)
        if self._login and any(sign in reason for sign in _NEEDS_LOGIN):
            return Unavailable(text)  # The login worked, and its token was outrun.
        for sign, advice in _ADVICE.items():
            if sign in reason:
                who = f" user {self._login.user!r}" if self._login else " us"
                advice = advice.format(prefix=self._prefix)
                kind = Denied if sign == "permission denied" else ConfigError
                return kind(f"etcd at {self.name} refused{who} ({reason}): {advice}")
        if failure.status == "UNIMPLEMENTED":
            return ConfigError(f"{text}. Check that this is the client port of etcd 3.4 or later")
        return MemberTrouble(text)
