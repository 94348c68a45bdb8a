"""A TCP relay that stands for a network, and fails as one does."""

import asyncio
import contextlib
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

from coordinator._servers.sandbox import HOST

Direction = Literal["both", "requests", "replies"]
_DIRECTIONS = ("requests", "replies")
# How long a connection lives on after its reply is dropped. The first bytes back may be only an
# acknowledgement, and an earlier reset could cancel the request that is meant to take effect.
_LINGER = 0.3

Tap = Callable[[bytes, bool], Future[None] | None]
"""Sees each piece that one client sends, and whether a reply came since the piece before.

If it returns a future, that piece and all behind it wait for it. It runs on the relay's thread.
"""


_Piece = tuple[float, bytes, Future[None] | None]
"""When it is due, its bytes (none at the end of the stream), and what else it waits for."""


@dataclass(eq=False, slots=True)
class _Relayed:
    writers: list[asyncio.StreamWriter]
    task: "asyncio.Task[None]"
    tap: Tap | None
    loses_replies: bool = False
    answered: bool = False

    def observe(self, direction: str, data: bytes) -> Future[None] | None:
        answered, self.answered = self.answered, direction == "replies"
        return self.tap(data, answered) if self.tap and direction == "requests" else None

    def reset(self) -> None:
        self.abort()
        self.task.cancel()

    def abort(self) -> None:
        for writer in self.writers:
            with contextlib.suppress(OSError):
                linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, linger
                )
            writer.transport.abort()


class Relay:
    """Listens on loopback, on one of `ports` for each target: a local port, or (host, port).

    It runs on a thread of its own. A fault is in force when the call that sets it returns.
    `tap` is called for each new connection.
    """

    def __init__(
        self, *targets: int | tuple[str, int], tap: Callable[[], Tap] | None = None
    ) -> None:
        self._new_tap = tap
        self.ports: list[int] = []
        self.hindered = 0
        """How many pieces of traffic a cut or a delay has held up."""
        self.dropped = 0
        """How many replies `drop_next_reply` has dropped."""
        self._targets = [(HOST, t) if isinstance(t, int) else t for t in targets]
        self._open = {direction: asyncio.Event() for direction in _DIRECTIONS}
        self._delay = 0.0
        self._refusing = False
        self._marker: bytes | None = None
        self._connections: set[_Relayed] = set()
        self._closing = asyncio.Event()

    @property
    def port(self) -> int:
        return self.ports[0]

    def __enter__(self) -> Self:
        listeners = [socket.create_server((HOST, 0)) for _ in self._targets]
        self.ports = [listener.getsockname()[1] for listener in listeners]
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete,
            args=[self._serve(listeners)],
            name="relay",
            daemon=True,
        )
        self._thread.start()
        self.heal()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._loop.close()

    def cut(self, direction: Direction = "both") -> None:
        """Go silent: no data, no close, no error. As with TCP, healing delivers it all late."""
        for name in _DIRECTIONS:
            if direction in (name, "both"):
                self._on_loop(self._open[name].clear)

    def delay(self, seconds: float) -> None:
        """Add this latency in each direction."""
        self._delay = seconds

    def reset(self) -> None:
        """Break the connections that are open now."""
        self._on_loop(self._reset)

    def refuse(self) -> None:
        """Break every connection, new ones too, until healed."""
        self._refusing = True
        self.reset()

    def drop_next_reply(self, to: bytes = b"") -> None:
        """Deliver the next request that contains `to`, lose its reply, and break the connection."""
        self._marker = to

    def heal(self) -> None:
        self._delay, self._refusing, self._marker = 0.0, False, None
        for gate in self._open.values():
            self._on_loop(gate.set)

    def _on_loop(self, action: Callable[[], None]) -> None:
        async def act() -> None:
            action()

        asyncio.run_coroutine_threadsafe(act(), self._loop).result(30)

    def _reset(self) -> None:
        for connection in self._connections:
            connection.reset()

    async def _serve(self, listeners: list[socket.socket]) -> None:
        servers = [
            await asyncio.start_server(partial(self._accept, target), sock=listener)
            for target, listener in zip(self._targets, listeners, strict=True)
        ]
        await self._closing.wait()
        self._refusing = True
        for server in servers:
            server.close()
        self._reset()
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )

    async def _accept(
        self, target: tuple[str, int], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        task = asyncio.current_task()
        assert task
        connection = _Relayed([writer], task, self._new_tap() if self._new_tap else None)
        self._connections.add(connection)
        try:
            if self._refusing:
                raise ConnectionRefusedError
            await self._pass("requests")
            far_reader, far_writer = await asyncio.open_connection(*target)
            connection.writers.append(far_writer)
            async with asyncio.TaskGroup() as group:
                for name, source, sink in (
                    ("requests", reader, far_writer),
                    ("replies", far_reader, writer),
                ):
                    in_transit: asyncio.Queue[_Piece] = asyncio.Queue(256)
                    group.create_task(self._receive(connection, name, source, in_transit))
                    group.create_task(self._deliver(name, in_transit, sink))
        except* (OSError, asyncio.CancelledError):
            connection.abort()
        finally:
            self._connections.discard(connection)
            for each in connection.writers:
                each.close()

    async def _receive(
        self,
        connection: _Relayed,
        direction: str,
        source: asyncio.StreamReader,
        in_transit: "asyncio.Queue[_Piece]",
    ) -> None:
        # An error is passed on as an end of stream, so that a cut hides it too.
        with contextlib.suppress(OSError):
            while data := await source.read(65536):
                if direction == "requests" and self._marker is not None and self._marker in data:
                    self._marker, connection.loses_replies = None, True
                if direction == "replies" and connection.loses_replies:
                    self.dropped += 1
                    await asyncio.sleep(_LINGER)
                    connection.reset()
                    return
                gate = connection.observe(direction, data)
                await in_transit.put((self._loop.time() + self._delay, data, gate))
        await in_transit.put((self._loop.time() + self._delay, b"", None))

    async def _deliver(
        self,
        direction: str,
        in_transit: "asyncio.Queue[_Piece]",
        sink: asyncio.StreamWriter,
    ) -> None:
        while True:
            due, data, gate = await in_transit.get()
            if gate:
                await asyncio.wrap_future(gate)
            if (wait := due - self._loop.time()) > 0:
                self.hindered += 1
                await asyncio.sleep(wait)
            await self._pass(direction)
            if not data:
                sink.write_eof()
                return
            sink.write(data)
            await sink.drain()

    async def _pass(self, direction: str) -> None:
        if not self._open[direction].is_set():
            self.hindered += 1
            await self._open[direction].wait()
