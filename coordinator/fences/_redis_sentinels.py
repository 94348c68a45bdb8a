"""How a `RedisFence` asks the Sentinels, without an event loop."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

import redis

from coordinator._address import Endpoint
from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._model import printable
from coordinator._sentinels import ADVICE, OPTIONS, Primary, Sentinels

_PATIENCE = 1.0
"""The longest that a silent Sentinel holds up the next."""


class SentinelClient:
    def __init__(
        self,
        sentinels: Sentinels,
        url: str,
        connect: Callable[[str, float], redis.Redis],
        timeout: float,
    ) -> None:
        self._sentinels, self._connect = sentinels, connect
        self._timeout = min(timeout, _PATIENCE)
        self._clients: dict[Endpoint, redis.Redis] = {}
        parts = re.fullmatch(r"([^/]*//)([^/?]*@|)[^/?]*([^?]*)\?(.*)", url)
        assert parts
        self._scheme, self._login, self._path, query = parts.groups()
        self._options = [o for o in query.split("&") if o.partition("=")[0] not in OPTIONS]

    def url(self, server: Endpoint) -> str:
        """The fence's URL, as it would be written for that one server."""
        return f"{self._scheme}{self._login}{server}{self._path}?{'&'.join(self._options)}"

    @contextmanager
    def primary(self) -> Iterator[str]:
        """The primary's URL. The block counts only if the Sentinels still name it afterwards."""
        named = self._named()
        yield self.url(named.endpoint)
        self._sentinels.confirm(named, self._named())

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def _named(self) -> Primary:
        answers: dict[Endpoint, Primary | CoordinatorError] = {}
        waiting = iter(self._sentinels.endpoints)
        while not (primary := self._sentinels.verdict(answers)):
            endpoint = next(waiting)
            answers[endpoint] = self._ask(endpoint)
        return primary

    def _ask(self, endpoint: Endpoint) -> Primary | CoordinatorError:
        client = self._clients.get(endpoint) or self._open(endpoint)
        try:
            # In one word, the command's name has no parser in redis-py, so the replies stay raw.
            replies = [client.execute_command(*words) for words in self._sentinels.questions]  # type: ignore[no-untyped-call]
        except redis.RedisError as error:
            self._clients.pop(endpoint, None)  # The next one reads the password again.
            words = printable(str(error).partition(", with args ")[0])
            if isinstance(error, redis.AuthenticationError | redis.ResponseError):
                return ConfigError(f"the Sentinel at {endpoint} refused ({words}): {ADVICE}")
            return Unavailable(f"the Sentinel at {endpoint} failed: {words}")
        self._clients[endpoint] = client
        return Primary.of(*replies)

    def _open(self, endpoint: Endpoint) -> redis.Redis:
        login = ":".join(quote(part or "", safe="") for part in self._sentinels.login())
        options = ["protocol=2", *(option for option in self._options if option.startswith("ssl_"))]
        return self._connect(f"{self._scheme}{login}@{endpoint}?{'&'.join(options)}", self._timeout)
