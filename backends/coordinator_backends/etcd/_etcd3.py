"""The same back end over the gRPC channel of an `etcd3` client."""

import asyncio
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

from coordinator import ConfigError
from coordinator.backend import check_name, how_to_install
from coordinator_backends.etcd._backend import EtcdBackend
from coordinator_backends.etcd._connection import Login
from coordinator_backends.etcd._messages import LOGIN
from coordinator_backends.etcd._transport import GrpcFailure, Metadata, Receive, Requests


@runtime_checkable
class _Etcd3Client(Protocol):
    channel: Any
    metadata: Metadata | None


class Etcd3Backend(EtcdBackend):
    """Give this to `Coordinator` in place of a URL. The client stays yours to close.

    `etcd3` logs in once and forgets the password, so pass `user` and `password` again if its
    token can expire.
    """

    def __init__(
        self,
        client: Any,
        namespace: str = "coordinator",
        *,
        user: str | None = None,
        password: str | None = None,
    ) -> None:
        if not isinstance(client, _Etcd3Client):
            raise ConfigError(
                f"Etcd3Backend was given a {type(client).__name__}: pass what etcd3.client() "
                f"returns. To get that package, {how_to_install('etcd3')}"
            )
        login = Login(user, lambda: password) if user else None
        self._attach(check_name(namespace, "namespace"), [lambda: _Etcd3Transport(client)], login)


class _Etcd3Transport:
    def __init__(self, client: _Etcd3Client) -> None:
        self.name = str(getattr(client, "_url", "the etcd3 client's endpoint"))
        self.closed = False
        self._client = client
        self._calls: set[Any] = set()

    async def open(self) -> None:
        """The channel connects, and reconnects, by itself."""

    async def call(self, path: str, request: bytes, metadata: Metadata) -> bytes:
        call = self._start(
            path, lambda channel: channel.unary_unary(path).future, request, metadata
        )
        await self._finish(call, lambda end: call.add_done_callback(lambda _: end()))
        reply: bytes | None = call.result()
        if reply is None:
            raise GrpcFailure("UNAVAILABLE", "the call ended without a reply")
        return reply

    async def stream(self, path: str, sent: Requests, receive: Receive, metadata: Metadata) -> None:
        import grpc

        loop = asyncio.get_running_loop()
        outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        requests = iter(outbox.get, None)
        call = self._start(path, lambda channel: channel.stream_stream(path), requests, metadata)

        async def send() -> None:
            while True:
                outbox.put(await sent.get())

        def deliver(reply: bytes) -> None:
            if call in self._calls:
                receive(reply)

        def read(end: Callable[[], None]) -> None:
            with suppress(grpc.RpcError, RuntimeError):
                for reply in call:
                    loop.call_soon_threadsafe(deliver, reply)
            end()

        def start_reading(end: Callable[[], None]) -> None:
            threading.Thread(target=read, args=[end], name="coordinator-etcd3", daemon=True).start()

        sender = asyncio.create_task(send())
        try:
            await self._finish(call, start_reading)
        finally:
            sender.cancel()
            outbox.put(None)

    def close(self) -> None:
        self.closed = True
        for call in self._calls:
            call.cancel()

    def _start(
        self, path: str, method: Callable[[Any], Any], request: Any, metadata: Metadata
    ) -> Any:
        if self.closed:
            raise GrpcFailure("UNAVAILABLE", "the connection was closed")
        # Our own token takes the place of the client's, which once expired spoils even a login.
        theirs = self._client.metadata if path != LOGIN.path else None
        merged = dict(theirs or ()) | dict(metadata)
        try:
            return method(self._client.channel)(request, metadata=tuple(merged.items()))
        except ValueError:
            raise ConfigError(
                "the etcd3 client has been closed: stop the coordinator before closing it"
            ) from None

    async def _finish(self, call: Any, follow: Callable[[Callable[[], None]], None]) -> None:
        """Wait until `follow` reports, from any thread, that the call has ended."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def end() -> None:
            with suppress(RuntimeError):  # The loop may have closed meanwhile.
                loop.call_soon_threadsafe(ended.set)

        self._calls.add(call)
        try:
            follow(end)
            await ended.wait()
        finally:
            self._calls.discard(call)
            call.cancel()
        if call.code().name != "OK":
            raise GrpcFailure(call.code().name, call.details() or call.code().name)
