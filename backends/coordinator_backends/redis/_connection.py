"""One connection to Redis. redis-py and its exceptions go no further than this file."""

import asyncio
import hashlib
import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any, Self

from coordinator import ConfigError, CoordinatorError, Unavailable
from coordinator._sentinels import ADVICE, Primary
from coordinator.backend import Endpoint, how_to_install, printable
from coordinator_backends._tls import Tls, refusal

try:
    import redis.asyncio
    from redis import exceptions
except ImportError as error:
    raise ConfigError(f"a Redis store needs redis-py: {how_to_install('redis')}") from error

_SCRIPT = files(__package__).joinpath("store.lua").read_bytes()
_DIGEST = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_DENIED = re.compile("ACL: |.*The user executing the script")  # from Redis 7.2, and before


class _PlainConnection(redis.asyncio.Connection):
    """redis-py's plainest connection, which never repeats a command, with our TLS context."""

    tls: ssl.SSLContext | None = None

    def _connection_arguments(self) -> dict[str, Any]:
        return {"host": self.host, "port": self.port, "ssl": self.tls}


class Connection:
    def __init__(
        self,
        endpoint: Endpoint,
        database: int,
        user: str | None,
        password: str | None,
        *,
        sentinel: bool = False,
    ) -> None:
        self.endpoint = endpoint
        self.named: Primary | None = None
        """What the Sentinels said, if they led us here."""
        self._sentinel = sentinel
        self._name = f"{'the Sentinel' if sentinel else 'Redis'} at {endpoint}"
        self._raw = _PlainConnection(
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
                self._raw.tls = await asyncio.to_thread(tls.context)
            with self._explained():
                await self._raw.connect()  # type: ignore[no-untyped-call]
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
                await self._raw.read_response()

    async def close(self) -> None:
        await self._raw.disconnect(nowait=True)

    async def _exchange(self, *words: str | bytes | int) -> Any:
        await self._raw.send_command(*words)
        return await self._raw.read_response()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.RedisError, OSError) as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> CoordinatorError:
        # Redis quotes the arguments of a command that it does not know, and AUTH's is a password.
        text = str(error).replace("ACL failure in script: ", "ACL: ")
        words = printable(re.split(" script: |, with args ", text)[0].rstrip("."))
        cause = error if isinstance(error, ssl.SSLError) else error.__context__
        if isinstance(cause, ssl.SSLError) and (problem := refusal(cause)):
            return ConfigError(f"cannot connect to {self._name}: {problem}")
        if isinstance(error, exceptions.ReadOnlyError) or "READONLY" in words:
            return Unavailable(f"{self._name} is a replica: the URL must lead to the primary")
        if self._sentinel and isinstance(
            error, exceptions.AuthenticationError | exceptions.ResponseError
        ):
            advice = ADVICE
        elif isinstance(error, exceptions.AuthenticationError):
            advice = "check the user and the password"
        elif isinstance(error, exceptions.NoPermissionError) or _DENIED.match(words):
            advice = "the user needs to run scripts, and to read and write the keys coordinator:*"
        elif words.startswith("unknown command"):
            advice = "enable that command or, if this is a Sentinel, add ?sentinel=NAME to the URL"
        elif words.startswith("FORMAT"):
            advice = "upgrade coordinator on this node"
        elif "DB index" in words or "cluster mode" in words:
            advice = "check the database's number in the URL"
        elif isinstance(error, exceptions.AskError) or "MOVED" in words or "Hash slot" in words:
            advice = "Redis Cluster is not supported; use a single primary"
        else:
            return Unavailable(f"{self._name} failed: {words}")
        return ConfigError(f"{self._name} refused ({words}): {advice}")
