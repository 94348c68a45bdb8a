"""What the back end needs of a gRPC library: bytes to and from one member."""

import asyncio
from collections.abc import Callable
from typing import Protocol, TypeAlias

Metadata: TypeAlias = list[tuple[str, str]]
Requests: TypeAlias = asyncio.Queue[bytes | None]
"""What to send on a stream. `None` ends our half of it."""
Receive: TypeAlias = Callable[[bytes], None]


class GrpcFailure(Exception):
    """A call ended with a gRPC status. A broken connection is UNAVAILABLE."""

    def __init__(self, status: str, text: str) -> None:
        super().__init__(text)
        self.status = status
        self.text = text


class Transport(Protocol):
    """One connection, which is never reopened. Its calls raise `GrpcFailure` or `ConfigError`."""

    name: str

    @property
    def closed(self) -> bool: ...

    async def open(self) -> None: ...

    async def call(self, path: str, request: bytes, metadata: Metadata) -> bytes: ...

    async def stream(self, path: str, sent: Requests, receive: Receive, metadata: Metadata) -> None:
        """Send whatever is queued and pass on each reply, until the stream ends."""

    def close(self) -> None:
        """Fail the calls in flight, at once."""
