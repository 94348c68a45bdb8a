"""A fence for the keys of one Redis database.

The check and the writes are one Lua script. WATCH would tie the check to a connection, which the
driver may replace without a word.
"""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from coordinator._address import Address, redact
from coordinator._errors import ConfigError, CoordinatorError, Unavailable, how_to_install
from coordinator._model import Duration, Stamp, seconds
from coordinator._sentinels import Sentinels
from coordinator.fences._block import Block
from coordinator.fences._holder import is_replay, term_of
from coordinator.fences._swapping import SwappingFence
from coordinator.fences.protocol import Holder

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.commands import CoreCommands
    from redis.retry import Retry
except ImportError:
    raise ConfigError(f"RedisFence needs redis: {how_to_install('redis')}") from None

from coordinator.fences._redis_sentinels import SentinelClient

MAX_COMMANDS = 100_000
MAX_ARGUMENTS = 7_000  # Lua cannot unpack 8,000, and would find that out half-way through.
_FORMAT = 1
_DENIED = re.compile("ACL failure in script|The user executing the script")  # from 7.2, and before

# ARGV is the stamp that the fence must hold ('' for none), then each command after its length.
_GUARDED = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return {'refused'} end
local replies, at = {}, 2
while at <= #ARGV do
    local last = at + tonumber(ARGV[at])
    local reply = redis.pcall(unpack(ARGV, at + 1, last))
    if type(reply) == 'table' and reply.err then return {'failed', #replies, reply.err} end
    replies[#replies + 1] = reply
    at = last + 1
end
return {'done', replies}
"""


class Batch(CoreCommands):
    """Has the command methods of `redis.Redis`, but only collects them, as a pipeline does."""

    _event_dispatcher: Any = None  # The base class declares it, and no command uses it.

    def __init__(self) -> None:
        self.replies: list[Any] = []
        """Redis's raw reply to each command, once the block has ended."""
        self._commands: list[list[Any]] = []
        self._open = True

    def execute_command(self, *args: Any, **options: Any) -> "Batch":
        if not self._open:
            raise ConfigError("this Redis transaction has ended: start another")
        command = [*args[0].split(), *args[1:]]
        if len(command) > MAX_ARGUMENTS or len(self._commands) >= MAX_COMMANDS:
            raise ConfigError(
                f"a Redis transaction holds up to {MAX_COMMANDS:,} commands of up to "
                f"{MAX_ARGUMENTS:,} arguments each: split this {args[0]}"
            )
        self._commands.append(command)
        return self


class RedisFence(SwappingFence):
    """Writes to Redis for the current term only.

    The URL is one that `redis.from_url` takes. With `?sentinel=NAME`, its hosts are Sentinels.
    """

    def __init__(self, url: str, *, timeout: Duration = 10) -> None:
        if not isinstance(url, str):
            raise ConfigError(f"RedisFence takes a redis:// URL, not {type(url).__name__}")
        self._url = url.strip()
        address = Address.parse(url)
        one_server = len(address.hosts) == 1 or "sentinel" in address.options
        if address.scheme not in ("redis", "rediss") or not one_server:
            raise ConfigError(
                f"bad URL for {self!r}: write redis://host:6379/0 or rediss://..., or list "
                "Sentinels and add ?sentinel=NAME"
            )
        if "#" in url:  # The driver would take what precedes it for a port, and quote that.
            raise ConfigError(f"bad URL for {self!r}: percent-encode '#' as %23")
        if address.path and not address.path.isdecimal():
            raise ConfigError(f"bad URL for {self!r}: the path is the database's number")
        self._timeout = seconds(timeout, "timeout")
        sentinels = Sentinels.of(address)
        self._sentinels, first = None, self._url
        if sentinels:
            self._sentinels = SentinelClient(sentinels, self._url, self._connect, self._timeout)
            first = self._sentinels.url(sentinels.endpoints[0])  # only to check its options
        self._kept = first, self._connect(first, self._timeout)
        """The URL of the server that was last written to, and its client."""

    def __repr__(self) -> str:
        return f"RedisFence({redact(self._url)!r})"

    def transaction(self, term_or_run: Holder | None) -> Block[Batch]:
        """Collect the block's commands, then check the fence and run them in one atomic step.

        Use `with` or `async with`. If the block raises, nothing is sent.
        """
        return Block(self._transaction(term_or_run))

    def close(self) -> None:
        """Close the idle connections."""
        self._kept[1].close()
        if self._sentinels:
            self._sentinels.close()

    @contextmanager
    def _transaction(self, holder: Holder | None) -> Iterator[Batch]:
        term_of(holder, self)
        batch = Batch()
        try:
            yield batch
        finally:
            batch._open = False
        term = term_of(holder, self)
        if is_replay(holder):
            batch.replies = [None] * len(batch._commands)
            return
        # A term that is over still asks, with nothing to write, so that Redis names the refusal.
        active = term.active
        with self._translated(), self._primary() as url:
            commands = batch._commands if active else []
            replies = self._run(self._client(url), term.stamp, _encode(term.stamp), commands)
        if replies is None:
            raise term.refused(repr(self))
        if not active:
            term.check()
        batch.replies = replies

    def _swap(self, stamp: Stamp, timeout: float, choose: Callable[[Stamp], Stamp]) -> Stamp:
        """Tokens are compared here, since Lua's numbers cannot hold all 64 bits."""
        deadline = time.monotonic() + timeout
        with (
            self._translated(),
            self._primary() as url,
            self._connect(url, timeout) as client,
        ):
            while time.monotonic() < deadline:
                text: Any = client.get(_key(stamp)) or ""
                stored = self._decode(text, stamp) if text else None
                chosen = choose(stored) if stored else stamp
                write = [["SET", _key(stamp), _encode(chosen)]]
                if chosen == stored or self._run(client, stamp, text, write) is not None:
                    return chosen
        raise Unavailable(f"could not raise {self!r} within {timeout:g} s")

    def _run(
        self, client: redis.Redis, stamp: Stamp, expected: str | bytes, commands: list[list[Any]]
    ) -> list[Any] | None:
        arguments = [part for command in commands for part in (len(command), *command)]
        answer: Any = client.eval(_GUARDED, 1, _key(stamp), expected, *arguments)
        outcome, *rest = (client.get_encoder().decode(part, force=True) for part in answer)  # type: ignore[no-untyped-call]
        if outcome == "failed":
            done, reason = rest
            if done == 0 and "READONLY" in str(reason):
                raise Unavailable(f"{self!r} leads to a replica, and nothing was written")
            raise (ConfigError if _DENIED.search(str(reason)) else CoordinatorError)(
                f"{self!r}: command {done + 1} ({commands[done][0]}) failed: {reason}. Redis has "
                f"no rollback: the {done} before it took effect, and none after it"
            )
        return rest[0] if outcome == "done" else None

    def _primary(self) -> AbstractContextManager[str]:
        return self._sentinels.primary() if self._sentinels else nullcontext(self._url)

    def _client(self, url: str) -> redis.Redis:
        # Another thread may still be using the last client. It closes when that lets go of it.
        if (kept := self._kept)[0] != url:
            kept = self._kept = url, self._connect(url, self._timeout)
        return kept[1]

    def _connect(self, url: str, timeout: float) -> redis.Redis:
        try:
            client = redis.Redis.from_url(
                url, socket_timeout=timeout, socket_connect_timeout=timeout
            )
            pool = client.connection_pool
            # After a lost reply, a retry would run the writes a second time.
            pool.connection_kwargs["retry"] = Retry(NoBackoff(), 0)
            pool.connection_class(**pool.connection_kwargs)  # Refuses unknown options; no I/O.
        except (ValueError, TypeError, redis.RedisError) as error:
            raise ConfigError(f"bad URL for {self!r}: {error}") from None
        return client

    @contextmanager
    def _translated(self) -> Iterator[None]:
        errors = redis.exceptions
        try:
            yield
        except (errors.AuthenticationError, errors.NoPermissionError) as error:
            raise ConfigError(f"{self!r} refused us ({error}): check the URL's login") from None
        except errors.DataError as error:
            raise ConfigError(f"{self!r}: nothing was written. {error}") from None
        except errors.RedisError as error:
            # Redis quotes the arguments of a command that it does not know, a login's too.
            words = str(error).partition(", with args ")[0]
            if _DENIED.search(words):
                advice = "the user needs to read and write the keys coordinator/fence:*"
                raise ConfigError(f"{self!r} refused us ({words}): {advice}") from None
            raise Unavailable(f"{self!r} is unavailable: {words}") from None

    def _decode(self, text: str | bytes, like: Stamp) -> Stamp:
        try:
            version, origin, token, term = json.loads(text)
            if version == _FORMAT:
                return replace(like, origin=origin, token=int(token), term=term)
        except (ValueError, TypeError):
            pass
        raise ConfigError(
            f"{self!r} cannot read the fence at {_key(like)}: if a newer coordinator wrote it, "
            "upgrade this one"
        )


def _key(stamp: Stamp) -> str:
    return f"coordinator/fence:{stamp.namespace}:{stamp.election}"


def _encode(stamp: Stamp) -> str:
    return json.dumps([_FORMAT, stamp.origin, stamp.token, stamp.term])
