"""One connection to Redis. redis-py and its exceptions go no further than this file."""

import asyncio
import hashlib
import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any, Self

from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._model import printable
from coordinator.backend import Endpoint
from coordinator_backends._tls import Tls, refusal

try:
    import redis.asyncio
    from redis import exceptions
except ImportError as error:
    raise ConfigError(
        "a Redis store needs redis-py: install 'fenced-coordinator[redis]'"
    ) from error

_SCRIPT = files(__package__).joinpath("store.lua").read_bytes()
_DIGEST = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()


class _Wire(redis.asyncio.Connection):
    """redis-py's plainest connection, which never repeats a command, with our TLS context."""

    tls: ssl.SSLContext | None = None

    def _connection_arguments(self) -> dict[str, Any]:
        return {"host": self.host, "port": self.port, "ssl": self.tls}


class Connection:
    def __init__(self, endpoint: Endpoint, database: int, user: str | None, password: str | None):
        self._name = f"Redis at {endpoint}"
        self._wire = _Wire(
            host=endpoint.host,
            port=endpoint.port,
            db=database,
            username=user,
            password=password,
            protocol=2,
            socket_timeout=None,
            socket_connect_timeout=None,
            socket_keepalive=True,
        )

    async def open(self, tls: Tls | None) -> Self:
        try:
            if tls:
                self._wire.tls = await asyncio.to_thread(tls.context)
            with self._explained():
                await self._wire.connect()  # type: ignore[no-untyped-call]
        except BaseException:
            await self.close()
            raise
        return self

    async def command(self, *words: str | bytes | int) -> Any:
        with self._explained():
            return await self._exchange(*words)

    async def script(self, root: str, *arguments: str | bytes | int) -> Any:
        with self._explained():
            try:
                return await self._exchange("EVALSHA", _DIGEST, 1, root, *arguments)
            except exceptions.NoScriptError:
                return await self._exchange("EVAL", _SCRIPT, 1, root, *arguments)

    async def listen(self, channel: str, notify: Callable[[], None]) -> None:
        """Returns only if this user may not subscribe."""
        with self._explained(), suppress(exceptions.NoPermissionError):
            await self._exchange("SUBSCRIBE", channel)
            while True:
                notify()
                await self._wire.read_response()

    async def close(self) -> None:
        await self._wire.disconnect(nowait=True)

    async def _exchange(self, *words: str | bytes | int) -> Any:
        await self._wire.send_command(*words)
        return await self._wire.read_response()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.RedisError, OSError) as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> CoordinatorError:
        # Redis quotes the arguments of a command that it does not know, and AUTH's is a password.
        words = printable(re.split(" script: |, with args ", str(error))[0].rstrip("."))
        cause = error if isinstance(error, ssl.SSLError) else error.__context__
        if isinstance(cause, ssl.SSLError) and (problem := refusal(cause)):
            return ConfigError(f"cannot connect to {self._name}: {problem}")
        if isinstance(error, exceptions.ReadOnlyError) or "READONLY" in words:
            return Unavailable(f"{self._name} is a replica: the URL must lead to the primary")
        if isinstance(error, exceptions.AuthenticationError):
            advice = "check the user and the password"
        elif isinstance(error, exceptions.NoPermissionError) or "executing the script" in words:
            advice = "the user needs to run scripts, and to read and write the keys coordinator:*"
        elif words.startswith("unknown command"):
            advice = "check that the URL names a server, not a Sentinel, with that command enabled"
        elif words.startswith("FORMAT"):
            advice = "upgrade fenced-coordinator on this node"
        elif "DB index" in words or "cluster mode" in words:
            advice = "check the database's number in the URL"
        elif isinstance(error, exceptions.AskError) or "MOVED" in words or "Hash slot" in words:
            advice = "Redis Cluster is not supported; use a single primary"
        else:
            return Unavailable(f"{self._name} failed: {words}")
        return ConfigError(f"{self._name} refused ({words}): {advice}")
