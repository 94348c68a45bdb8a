"""Back ends to call directly, with the conformance suite's own helpers."""

import asyncio
import contextlib
import functools
import time

from coordinator.testing.conformance._harness import (
    LONG,
    SHORT,
    Watcher,
    join,
    open_url,
    put,
    until,
)

__all__ = ["LONG", "SHORT", "Watcher", "join", "open_url", "put", "until"]

_opened = []


def connect(url):
    """A back end that is closed when the `on_a_loop` test ends."""
    _opened.append(open_url(url))
    return _opened[-1]


def on_a_loop(test):
    async def run(*args, **kwargs):
        try:
            await asyncio.wait_for(test(*args, **kwargs), 150)
        finally:
            while _opened:
                await _opened.pop().close()

    @functools.wraps(test)
    def plain(*args, **kwargs):
        asyncio.run(run(*args, **kwargs))

    return plain


async def findings(url):
    return {finding.check: finding for finding in await connect(url).inspect()}


async def gone(backend, ticket):
    """When a watch led us to see that the ticket had left."""
    await Watcher(backend, ticket).sees(lambda: backend.places([ticket]), [None])
    return time.monotonic()


class Switch:
    """A loopback proxy that can silence the connections it has, while new ones go on working."""

    def __init__(self, port):
        self._target = port
        self._writers = []
        self._silent = set()
        self._marker = None
        self.silenced = asyncio.Event()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.close()

    def silence(self):
        self._silent.update(self._writers)
        self.silenced.set()

    def cut_at(self, marker):
        """Pass the next message that holds `marker` up to there, and then go silent."""
        self._marker = marker

    async def _serve(self, client_reader, client):
        server_reader, server = await asyncio.open_connection("127.0.0.1", self._target)
        self._writers += [client, server]
        with contextlib.suppress(asyncio.CancelledError, OSError):
            await asyncio.gather(
                self._pump(client_reader, server), self._pump(server_reader, client)
            )

    async def _pump(self, reader, writer):
        while data := await reader.read(1 << 16):
            if writer not in self._silent:
                if self._marker and self._marker in data:
                    data, self._marker = data.partition(self._marker)[0], None
                    self.silence()
                writer.write(data)
        if writer not in self._silent:
            writer.close()
