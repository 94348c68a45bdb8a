"""One kazoo client, held to one TCP connection and one thread. All use of its insides is here.

Left to itself kazoo reconnects, pings and replaces sessions unasked, runs three threads, and gives
up the GIL nine times a request. So it gets a handler of ours, which buffers its reads and writes,
hands results straight to the event loop, and allows it no second connection.
"""

import asyncio
import logging
import math
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias

from kazoo.client import KazooClient
from kazoo.exceptions import ConnectionDropped, SessionExpiredError
from kazoo.protocol.connection import AUTH_XID
from kazoo.protocol.serialization import Auth, Close
from kazoo.retry import KazooRetry

from coordinator import ConfigError
from coordinator.backend import Endpoint
from coordinator_backends._tls import Tls

# kazoo logs passwords and values at DEBUG, and warns of each reconnect. Our errors say enough.
_NO_LOG = logging.Logger("kazoo")
_NO_LOG.disabled = True

_NO_PINGS = 86_400_000

Purpose: TypeAlias = Literal["no lease", "lease", "end"]
"""Only renewals keep a lease alive. kazoo's pings keep any other session. `end` ends one."""


@dataclass(frozen=True, slots=True, repr=False)
class Session:
    id: int
    password: bytes
    timeout: float
    """Seconds, as granted. The server silently clamps what is asked for."""


class EndSession(Close):  # type: ignore[misc]
    """kazoo's `Close` does not expect anybody to wait for the reply."""

    def __bool__(self) -> bool:
        return True

    @classmethod
    def deserialize(cls, *_: object) -> type:
        return cls


class _SessionEnd:
    """Hears the reply to a session's end, which is then the reason that the connection ends."""

    def __init__(self, handler: "KazooHandler") -> None:
        self._handler = handler

    def set(self, value: object) -> None:
        if value is EndSession:
            self._handler.failure = SessionExpiredError()

    def set_exception(self, error: Exception) -> None:
        self._handler.failure = self._handler.failure or error


class Replies(Protocol):
    """Told of each request's outcome, in order, on kazoo's thread."""

    def set(self, value: Any) -> None: ...
    def set_exception(self, error: Exception) -> None: ...


class _Stream:
    """What kazoo takes for a socket. Only `KazooHandler.select` does I/O."""

    def __init__(self) -> None:
        self.unsent = bytearray()
        self.received = b""
        self.position = 0

    def pending(self) -> int:
        return len(self.received) - self.position

    def recv(self, size: int) -> bytes:
        data = self.received[self.position : self.position + size]
        self.position += len(data)
        return data

    def send(self, data: memoryview) -> int:
        self.unsent += data
        return len(data)

    def setblocking(self, flag: int) -> None: ...
    def close(self) -> None: ...


class _RequestCount(deque[bytes]):
    """What kazoo takes for the socket pair that counts queued requests. It never fills up."""

    send = deque.append

    def recv(self, size: int) -> bytes:
        return self.pop()


class KazooHandler:
    """kazoo's `IHandler`. Only `wake` and `abort` are for the loop's thread."""

    timeout_exception = TimeoutError
    sleep_func = staticmethod(time.sleep)
    event_object = threading.Event

    def __init__(self, tls: Tls | None, ended: Callable[[Exception | None], None]) -> None:
        self.heard = time.monotonic()
        self.failure: Exception | None = None
        self._tls, self._ended = tls, ended
        self._loop = asyncio.get_running_loop()
        self._stream, self._queued = _Stream(), _RequestCount()
        self._posted: list[Callable[[], None]] = []
        self._spent = self._asleep = False
        self._lock = threading.Lock()  # so that nobody uses a descriptor as it is closed
        self._socket: socket.socket | None = None
        self._wake_out, self._wake_in = socket.socketpair()

    def start(self) -> None: ...
    def stop(self) -> None: ...

    def spawn(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self.failure = self.failure or error
            with self._lock:
                self._spent = True
                for each in filter(None, (self._socket, self._wake_out, self._wake_in)):
                    each.close()
            self.post(partial(self._ended, self.failure))
            self._deliver()

        threading.Thread(target=run, name="coordinator-zookeeper", daemon=True).start()

    def create_socket_pair(self) -> tuple[_RequestCount, _RequestCount]:
        return self._queued, self._queued

    def create_connection(self, address: tuple[str, int], hostname: str, **_: object) -> _Stream:
        """kazoo calls this for each address that the host's name resolves to now."""
        context = self._tls.context() if self._tls and not self._spent else None
        with self._lock:
            if self._spent:
                raise ConnectionDropped
            if self._socket:
                self._socket.close()
            sock = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
            self._socket = context.wrap_socket(sock, server_hostname=hostname) if context else sock
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.settimeout(None)
            self._socket.connect(address)
        except OSError as error:
            # A failed handshake says more than the next address's refusal.
            self.failure = (self.failure or error) if isinstance(error, ConnectionError) else error
            raise
        with self._lock:
            aborted, self._spent, self.failure = self._spent, True, None
        if aborted:
            raise ConnectionDropped
        return self._stream

    def select(
        self, readers: list[Any], writers: list[Any], _: list[Any], timeout: float
    ) -> tuple[list[Any], list[Any], list[Any]]:
        if writers:
            return [], writers, []
        # The connection sets the limit on a reply. kazoo's timer is only for its pings.
        listening = len(readers) > 1
        deadline = time.monotonic() + (timeout if listening else math.inf)
        while True:
            ready: list[Any] = [self._stream] if self._stream.pending() else []
            if listening and self._queued:
                ready.append(self._queued)
            if ready or (left := deadline - time.monotonic()) <= 0:
                return ready, [], []
            try:
                self._exchange(left, listening)
            except OSError as error:
                self.failure = self.failure or error
                raise

    def dispatch_callback(self, callback: Any) -> None:
        (event,) = callback.args
        if event.path:
            self.post(partial(callback.func, event))

    def post(self, function: Callable[[], None]) -> None:
        """Call `function` on the loop, in order, once kazoo has run out of input."""
        self._posted.append(function)

    def wake(self) -> None:
        if self._asleep:
            self._asleep = False
            with self._lock, suppress(OSError):
                self._wake_out.send(b"!")

    def abort(self) -> None:
        with self._lock, suppress(OSError):
            self._spent = True
            if self._socket:
                # Not SSLSocket's method, after which the other thread would send plain text.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def _exchange(self, timeout: float, listening: bool) -> None:
        stream, sock = self._stream, self._socket
        assert sock
        self._deliver()
        if stream.unsent:
            sock.sendall(stream.unsent)
            stream.unsent.clear()
        poll = select.poll()
        poll.register(sock, select.POLLIN)
        poll.register(self._wake_in, select.POLLIN)
        self._asleep = listening  # first, so that a request is seen here or else wakes us
        ready = dict(poll.poll(0 if listening and self._queued else min(timeout, 3600) * 1000))
        self._asleep = False
        if self._wake_in.fileno() in ready:
            self._wake_in.recv(4096)
        if sock.fileno() in ready:
            # More than a TLS record, so that nothing stays behind where `poll` cannot see it.
            stream.received, stream.position = sock.recv(65536), 0
            if not stream.received:
                raise ConnectionResetError("it closed the connection")
            self.heard = time.monotonic()

    def _deliver(self) -> None:
        if self._posted:
            posted, self._posted = self._posted, []
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_call_all, posted)


def _call_all(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()


class KazooThread:
    """Starts a session, or resumes one. `login` runs on kazoo's thread, and `opened` on the loop.

    The last zxid seen is not carried over, because a server that has lost its data would refuse
    us for ever. Reads do not rely on it.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        session: Session | float,
        handler: KazooHandler,
        login: Callable[[], str | None],
        opened: Callable[[Session], None],
        purpose: Purpose,
    ) -> None:
        timeout = session.timeout if isinstance(session, Session) else session
        self._handler = handler
        self._kazoo = kazoo = KazooClient(
            str(endpoint),
            client_id=(session.id, session.password) if isinstance(session, Session) else None,
            handler=handler,
            connection_retry=KazooRetry(max_tries=1),
            logger=_NO_LOG,
        )
        kazoo._session_timeout = min(round(timeout * 1000), 2**31 - 1)
        handshake = kazoo._connection._connect

        def connect(*where: object) -> tuple[float, float]:
            try:
                secret = login()
                if purpose == "end":
                    self._end_behind_handshake(secret)
                elif secret:
                    kazoo.auth_data = {("digest", secret)}
                silence, granted = handshake(*where)
            except ConnectionDropped:
                raise
            except Exception as error:
                handler.failure = error
                handler.abort()
                raise
            # With one host these are two thirds of the granted timeout, and all of it.
            if not granted > 0 or abs(silence * 1.5 - granted) > 1:
                raise ConfigError(
                    "cannot read the granted session timeout from this version of kazoo, and "
                    "it is not safe to lead without: install kazoo 2.11"
                )
            if purpose != "end":
                number, password = kazoo.client_id
                handler.post(partial(opened, Session(number, password, granted / 1000)))
            return silence if purpose == "no lease" else _NO_PINGS, granted

        kazoo._connection._connect = connect
        kazoo.start_async()

    @property
    def last_zxid(self) -> int:
        return int(self._kazoo.last_zxid)

    def send(self, requests: Iterable[Any], replies: Replies) -> None:
        for request in requests:
            self._kazoo._call(request, replies)
        self._handler.wake()

    def _end_behind_handshake(self, secret: str | None) -> None:
        """Resuming a session renews it, so the request to end it must not wait for any reply.

        Otherwise a node that can send but not hear would keep its ticket by trying to give it up.
        """
        connection = self._kazoo._connection
        submit = connection._submit
        ending = _SessionEnd(self._handler)
        behind = [(Auth(0, "digest", secret), ending, AUTH_XID)] if secret else []
        behind.append((EndSession(), ending, 1))

        def submit_all(handshake: object, timeout: float, xid: int | None) -> None:
            connection._submit = submit
            submit(handshake, timeout, xid)
            for request, _, xid in behind:
                submit(request, timeout, xid)
            self._kazoo._pending.extend(behind)

        connection._submit = submit_all
