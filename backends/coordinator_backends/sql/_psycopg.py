"""One connection to PostgreSQL. psycopg and its exceptions go no further than this file."""

import asyncio
import re
import selectors
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

from coordinator import ConfigError, CoordinatorError, Unavailable
from coordinator.backend import Endpoint, how_to_install, printable
from coordinator_backends._pool import ClosedWhileIdle
from coordinator_backends.sql import _tables
from coordinator_backends.sql._backend import NoTables, Rows

try:
    import psycopg
except ImportError as error:
    raise ConfigError(f"a PostgreSQL store needs psycopg: {how_to_install('postgres')}") from error

T = TypeVar("T")

STAY_OPEN = (
    "SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'"
)
"""For a session whose job is to wait. PostgreSQL 13 lacks the setting."""

# libpq gives no SQLSTATE for a failure to connect, only its own words or the server's.
_REFUSALS = {
    r"authentication failed|no password supplied|no such user|role .* does not exist"
    r"|not permitted to log in": "check the user and the password",
    r"database .* does not exist|no such database|permission denied for database": (
        "check the database's name, and that the user may connect to it"
    ),
    r"pg_hba\.conf": "allow this host and user in pg_hba.conf, and check whether it demands TLS",
    r"certificate|private key|alert unknown ca|does not support SSL": "check the URL's TLS options",
    r"invalid \S+ value|invalid integer value|bad value for|unsupported startup": (
        "check the URL's options"
    ),
}


class Connection:
    pooled: bool
    """Whether a pooler stands in between, so that the session may not be ours alone."""

    def __init__(self, raw: "psycopg.AsyncConnection[Any]", name: str) -> None:
        self._raw = raw
        self._name = name

    @classmethod
    async def open(cls, endpoint: Endpoint, settings: Mapping[str, Any]) -> Self:
        name = f"PostgreSQL at {endpoint}"
        try:
            raw = await psycopg.AsyncConnection.connect(
                host=endpoint.host,
                port=endpoint.port,
                autocommit=True,
                prepare_threshold=None,
                **settings,
            )
        except psycopg.Error as error:
            raise _explain_login(error, name) from None
        self = cls(raw, name)
        try:
            query = "SELECT pg_backend_pid(), to_regclass('coordinator_store_format') IS NOT NULL"
            ((pid, exists),) = (await self.send([query]))[0]
            # A pooler makes up the process id that it announces at login.
            self.pooled = pid != raw.info.backend_pid
            if exists:
                _tables.check_format((await self.send([_tables.READ_FORMAT]))[0][0][0], name)
        except BaseException:
            await self.close()
            raise
        return self

    def check_open(self) -> None:
        """An idle session is sent next to nothing but the news of its end."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._raw.fileno(), selectors.EVENT_READ)
            if selector.select(0):
                raise ClosedWhileIdle(f"{self._name} closed the connection")

    async def send(self, statements: Sequence[str]) -> list[Rows]:
        """Run statements as one transaction. Each gives its rows, or else one row: its row count.

        They travel as a single message of the simple protocol. The server starts only once it has
        all of it, and commits with no further word from us.
        """

        async def exchange() -> list[Rows]:
            cursor = await self._raw.execute(";\n".join(statements).encode())
            answers = []
            for _ in statements:
                has_rows = cursor.description is not None
                answers.append(await cursor.fetchall() if has_rows else [(cursor.rowcount,)])
                cursor.nextset()
            return answers

        return await self._guard(exchange)

    async def listen(self, channel: str, payload: str, notify: Callable[[], None]) -> None:
        async def hear() -> None:
            async for notification in self._raw.notifies():
                if notification.payload == payload:
                    notify()

        await self.send([STAY_OPEN, f"LISTEN {channel}"])
        notify()
        await self._guard(hear)

    async def close(self) -> None:
        await self._raw.close()

    async def _guard(self, work: Callable[[], Awaitable[T]]) -> T:
        # Cancelled, psycopg would wait for the server to agree. So we break its socket instead.
        task = asyncio.ensure_future(work())
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            with (
                suppress(OSError, psycopg.Error),
                socket.socket(fileno=socket.dup(self._raw.fileno())) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)
            await _outlast(task)
            raise
        try:
            return task.result()
        except psycopg.Error as error:
            raise _explain(error, self._name) from None


async def _outlast(task: "asyncio.Future[Any]") -> None:
    """The loop must let go of a socket before it is closed, even if we are cancelled again."""
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    if not task.cancelled():
        task.exception()


def _words(error: psycopg.Error) -> str:
    return printable(error.diag.message_primary or " ".join(str(error).split()))


def _explain_login(error: psycopg.Error, name: str) -> CoordinatorError:
    words = _words(error)
    for pattern, advice in _REFUSALS.items():
        if re.search(pattern, words):
            return ConfigError(f"cannot log in to {name} ({words}): {advice}")
    return Unavailable(f"cannot reach {name}: {words}")


def _explain(error: psycopg.Error, name: str) -> CoordinatorError:
    match error:
        case psycopg.errors.UndefinedTable():
            return NoTables(f"{name} lacks a table: {_words(error)}")
        case psycopg.errors.InsufficientPrivilege() | psycopg.errors.InvalidSchemaName():
            return ConfigError(
                f"{name} refused ({_words(error)}): the user needs SELECT, INSERT, UPDATE and "
                "DELETE on the tables coordinator_store_*, and CREATE on the schema to make them"
            )
    return Unavailable(f"{name} failed: {_words(error)}")
