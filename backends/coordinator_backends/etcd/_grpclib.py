"""The default link: grpclib, which is pure Python and survives a fork."""

import asyncio
import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from grpclib.client import Channel, Handler, Stream
from grpclib.config import Configuration
from grpclib.const import Cardinality
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError
from grpclib.protocol import H2Protocol

from coordinator._errors import ConfigError
from coordinator.backend import Endpoint
from coordinator_backends._tls import Tls, refusal
from coordinator_backends.etcd._link import Failure, Metadata

# An observer has no renewals to tell it that its member has gone silent, so it needs pings.
_PINGS = Configuration(
    _keepalive_time=15.0,
    _keepalive_timeout=5.0,
    _http2_max_pings_without_data=0,
    _http2_min_sent_ping_interval_without_data=10.0,
)


class _Bytes(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message: bytes, message_type: Any) -> bytes:
        return message

    def decode(self, data: bytes, message_type: Any) -> bytes:
        return data


class _Protocol(H2Protocol):
    """Keeps the cause of a hang-up: TLS 1.3 refuses a client certificate after the handshake."""

    on_lost: Callable[[BaseException | None], None]

    def connection_lost(self, exc: BaseException | None) -> None:
        self.on_lost(exc)
        super().connection_lost(exc)


class _Channel(Channel):
    """A channel over a connection that we made. A plain one would reconnect behind our back."""

    def attach(self) -> _Protocol:
        self.protocol = _Protocol(Handler(), self._config, self._h2_config)
        return self.protocol

    async def __connect__(self) -> H2Protocol:
        return self.protocol


class GrpclibLink:
    """Each call needs a task of its own: grpclib ends a broken one by cancelling its task."""

    def __init__(self, endpoint: Endpoint, tls: Tls | None) -> None:
        self.name = str(endpoint)
        self.closed = False
        self._endpoint = endpoint
        self._tls = tls
        self._transport: asyncio.Transport | None = None
        self._cause: BaseException | None = None
        self._heard = False

    async def open(self) -> None:
        host, port = self._endpoint.host, self._endpoint.port
        context = await asyncio.to_thread(self._tls.context) if self._tls else None
        if context:
            context.set_alpn_protocols(["h2"])
        self._channel = _Channel(host, port, codec=_Bytes(), ssl=context, config=_PINGS)
        protocol = self._channel.attach()
        protocol.on_lost = self._lost
        with self._translated():
            self._transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: protocol, host, port, ssl=context, happy_eyeballs_delay=0.25
            )

    async def call(self, path: str, request: bytes, metadata: Metadata) -> bytes:
        with self._translated():
            async with self._request(path, Cardinality.UNARY_UNARY, metadata) as stream:
                await stream.send_message(request, end=True)
                reply = await stream.recv_message()
        if reply is None:
            raise Failure("UNAVAILABLE", "the call ended without a reply")
        self._heard = True
        return reply

    async def stream(
        self,
        path: str,
        requests: asyncio.Queue[bytes],
        receive: Callable[[bytes], None],
        metadata: Metadata,
    ) -> None:
        async def send() -> None:
            # Whatever stops the sending ends the stream too, and is reported from there.
            with suppress(Exception):
                while True:
                    await stream.send_message(await requests.get())

        with self._translated():
            async with self._request(path, Cardinality.STREAM_STREAM, metadata) as stream:
                await stream.send_request()
                sender = asyncio.create_task(send())
                try:
                    async for reply in stream:
                        receive(reply)
                finally:
                    sender.cancel()
                await stream.end()

    def close(self) -> None:
        self.closed = True
        if transport := self._transport:
            self._transport = None
            # A polite close would wait for a frozen member to read what is buffered.
            transport.abort()

    def _lost(self, cause: BaseException | None) -> None:
        self.closed, self._transport, self._cause = True, None, cause

    def _request(self, path: str, kind: Cardinality, metadata: Metadata) -> Stream[bytes, bytes]:
        if self.closed:
            raise ConnectionError
        return self._channel.request(path, kind, bytes, bytes, metadata=cast(Any, metadata))

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except GRPCError as error:
            self._heard = True
            raise Failure(error.status.name, error.message or error.status.name) from None
        except Exception as error:
            # A dying connection surfaces as errors of grpclib, h2, ssl and asyncio alike.
            self.close()
            cause = self._cause or error
            if isinstance(cause, ssl.SSLError) and (problem := refusal(cause)):
                raise ConfigError(f"cannot connect to etcd at {self.name}: {problem}") from None
            raise Failure("UNAVAILABLE", self._describe(cause)) from cause

    def _describe(self, cause: BaseException) -> str:
        if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ssl.SSLError):
            text = os.strerror(cause.errno) if cause.errno > 0 else str(cause.strerror)
        else:
            text = str(cause) or "the connection was closed"
        if self._heard or not hasattr(self._channel.protocol, "processor"):
            return text
        return f"{text} before any reply; check that the URL's TLS options suit that port"
