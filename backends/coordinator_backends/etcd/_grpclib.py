"""The default transport: grpclib, which is pure Python and survives a fork."""

import asyncio
import os
import ssl
from contextlib import suppress
from typing import Any, cast

from grpclib.client import Channel, Stream
from grpclib.config import Configuration
from grpclib.const import Cardinality
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError
from grpclib.protocol import H2Protocol

from coordinator import ConfigError
from coordinator.backend import Endpoint
from coordinator_backends._tls import Tls, refusal
from coordinator_backends.etcd._transport import GrpcFailure, Metadata, Receive, Requests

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


class _FixedChannel(Channel):
    """A channel over a connection that we made. A plain one would reconnect behind our back."""

    def __init__(self, endpoint: Endpoint, context: ssl.SSLContext | None) -> None:
        super().__init__(endpoint.host, endpoint.port, codec=_Bytes(), ssl=context, config=_PINGS)
        self.protocol = self._protocol_factory()

    async def __connect__(self) -> H2Protocol:
        return self.protocol


class GrpclibTransport:
    """Each call needs a task of its own: grpclib ends a broken one by cancelling its task."""

    def __init__(self, endpoint: Endpoint, tls: Tls | None) -> None:
        self.name = str(endpoint)
        self._endpoint = endpoint
        self._tls = tls
        self._context: ssl.SSLContext | None = None
        self._transport: asyncio.Transport | None = None
        self._closed = self._heard = False

    @property
    def closed(self) -> bool:
        return self._closed or bool(self._transport and self._transport.is_closing())

    async def open(self) -> None:
        if self._tls:
            self._context = await asyncio.to_thread(self._tls.context)
            self._context.set_alpn_protocols(["h2"])
        channel = self._channel = _FixedChannel(self._endpoint, self._context)
        host, port = self._endpoint.host, self._endpoint.port
        try:
            self._transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: channel.protocol, host, port, ssl=self._context, happy_eyeballs_delay=0.25
            )
        except (OSError, UnicodeError) as error:
            raise await self._explain(error) from None

    async def call(self, path: str, request: bytes, metadata: Metadata) -> bytes:
        try:
            async with self._request(path, Cardinality.UNARY_UNARY, metadata) as stream:
                await stream.send_message(request, end=True)
                reply = await stream.recv_message()
        except Exception as error:
            raise await self._explain(error) from None
        if reply is None:
            raise GrpcFailure("UNAVAILABLE", "the call ended without a reply")
        self._heard = True
        return reply

    async def stream(self, path: str, sent: Requests, receive: Receive, metadata: Metadata) -> None:
        async def send() -> None:
            # Whatever stops the sending ends the stream too, and is reported from there.
            with suppress(Exception):
                while (request := await sent.get()) is not None:
                    await stream.send_message(request)
                await stream.end()

        try:
            async with self._request(path, Cardinality.STREAM_STREAM, metadata) as stream:
                await stream.send_request()
                sender = asyncio.create_task(send())
                try:
                    async for reply in stream:
                        receive(reply)
                finally:
                    sender.cancel()
                if not sender.done():
                    await stream.end()
        except Exception as error:
            raise await self._explain(error) from None

    def close(self) -> None:
        self._closed = True
        if transport := self._transport:
            self._transport = None
            # A polite close would wait for a frozen member to read what is buffered. Python
            # 3.11.2, which is Debian 12's, raises if grpclib has closed a TLS transport already.
            with suppress(AttributeError):
                transport.abort()

    def _request(self, path: str, kind: Cardinality, metadata: Metadata) -> Stream[bytes, bytes]:
        if self.closed:
            raise ConnectionError
        return self._channel.request(path, kind, bytes, bytes, metadata=cast(Any, metadata))

    async def _explain(self, error: Exception) -> Exception:
        if isinstance(error, GRPCError):
            self._heard = True
            return GrpcFailure(error.status.name, error.message or error.status.name)
        # Anything else is a dying connection, as grpclib, h2, ssl or asyncio happened to see it.
        hung_up = self._transport is not None or isinstance(error, ConnectionResetError)
        self.close()
        if hung_up and self._context and not self._heard:
            error = await self._alert() or error
        if isinstance(error, ssl.SSLError) and (problem := refusal(error)):
            return ConfigError(f"cannot connect to etcd at {self.name}: {problem}")
        if hung_up and not self._heard:
            text = "it hung up before any reply; check that the URL's TLS options suit that port"
        elif isinstance(error, ConnectionError) and error.errno:
            text = os.strerror(error.errno)
        else:
            text = str(error) or "the connection was closed"
        return GrpcFailure("UNAVAILABLE", text)

    async def _alert(self) -> ssl.SSLError | None:
        """TLS 1.3 refuses a client certificate after the handshake, and a client that is already
        writing sees only a reset. So connect once more, and just listen.
        """
        host, port = self._endpoint.host, self._endpoint.port
        try:
            async with asyncio.timeout(1):
                reader, writer = await asyncio.open_connection(host, port, ssl=self._context)
                try:
                    await reader.read(1)
                finally:
                    writer.transport.abort()
        except OSError as error:
            return error if isinstance(error, ssl.SSLError) else None
        return None
