"""Reads what a client sends on one connection, as far as it can be sure, to name its requests.

Nothing depends on this: a request that cannot be read, as under TLS, is held like any other.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

from coordinator._drills.statements import SETUP, UNKNOWN, Statement, of_sql

Decoder: TypeAlias = Callable[[bytes], list[Statement]]
"""Given each piece of the stream in turn, it returns the statements that begin in that piece."""

_MAX_PREPARED = 1000


def decoder_for(scheme: str) -> Decoder:
    if scheme.startswith(("postgres", "postgis", "pgsql", "psql")):
        return _PostgresDecoder().read
    if scheme.startswith(("mysql", "mariadb")):
        return _MysqlDecoder().read
    return {"redis": _read_redis, "http": _read_http}.get(scheme, lambda _: [UNKNOWN])


class _Messages(ABC):
    """Follows the lengths from the first byte on, so data is never taken for a statement."""

    def __init__(self) -> None:
        self._rest = b""
        self._skip = 0
        self._lost = False

    def read(self, data: bytes) -> list[Statement]:
        skipped = min(self._skip, len(data))
        data, self._skip = self._rest + data[skipped:], self._skip - skipped
        found, at = [], 0
        while not self._lost and len(data) - at >= 5:
            if (size := self._size(data[at : at + 5])) < 4:
                self._lost = True
                break
            found += self._message(data[at : at + size])
            at += size
        self._rest, self._skip = (
            b"" if self._lost else data[at:],
            self._skip + max(0, at - len(data)),
        )
        return found or [UNKNOWN]

    @abstractmethod
    def _size(self, head: bytes) -> int:
        """Of the message that begins with these five bytes, or 0 if they begin none."""

    @abstractmethod
    def _message(self, message: bytes) -> list[Statement]: ...


class _PostgresDecoder(_Messages):
    def __init__(self) -> None:
        super().__init__()
        self._started = False
        self._prepared: dict[bytes, list[Statement]] = {}

    def _size(self, head: bytes) -> int:
        if self._started:
            return 1 + int.from_bytes(head[1:])
        # The first bytes of TLS read as a length that no start-up message has.
        return size if (size := int.from_bytes(head[:4])) <= 10_000 else 0

    def _message(self, message: bytes) -> list[Statement]:
        if not self._started:
            self._started = message[4:6] == b"\0\3"
            return [SETUP]
        first, second, *_ = (*message[5:].split(b"\0", 2), b"")
        match message[:1]:
            case b"Q":
                return of_sql(first, quotes_names=True)
            case b"P":
                if len(self._prepared) >= _MAX_PREPARED:
                    del self._prepared[next(iter(self._prepared))]
                self._prepared[first] = of_sql(second, quotes_names=True)
                return [SETUP]
            case b"B":
                return self._prepared.get(second, [UNKNOWN])
            case b"p" | b"X" | b"D" | b"S" | b"H" | b"C":
                return [SETUP]
        return [UNKNOWN]


class _MysqlDecoder(_Messages):
    _TLS_OR_COMPRESSED = 0x800 | 0x20 | 0x4000000

    def __init__(self) -> None:
        super().__init__()
        self._greeted = self._started = False

    def _size(self, head: bytes) -> int:
        return 4 + int.from_bytes(head[:3], "little")

    def _message(self, message: bytes) -> list[Statement]:
        if not self._greeted:
            self._greeted = True
            self._lost = bool(int.from_bytes(message[4:8], "little") & self._TLS_OR_COMPRESSED)
            return [SETUP]
        if message[3]:  # Only a command has the sequence number 0.
            return [UNKNOWN if self._started else SETUP]
        self._started = True
        match message[4:5]:
            case b"\x03":
                return of_sql(message[5:].removeprefix(b"\0\1"), quotes_names=False)
            case b"\x01":
                return [SETUP]
            case b"\x0e":
                return [Statement("other", "a ping")]
        return [UNKNOWN]


# Only names from this table are shown, so a value that looks like a command gives nothing away.
_REDIS = {
    **dict.fromkeys(["AUTH", "HELLO", "CLIENT", "SELECT", "QUIT"], SETUP),
    **{
        name: Statement("write", name)
        for name in re.findall(
            r"\w+",
            "SET SETNX SETEX MSET GETSET APPEND DEL UNLINK INCR INCRBY INCRBYFLOAT DECR DECRBY "
            "HSET HSETNX HDEL HINCRBY LPUSH RPUSH LPOP RPOP SADD SREM ZADD ZINCRBY XADD PUBLISH",
        )
    },
    **{
        name: Statement("other", name)
        for name in re.findall(
            r"\w+",
            "GET MGET EXISTS HGET HGETALL LRANGE LLEN SISMEMBER SMEMBERS ZRANGE EXPIRE PING "
            "WATCH UNWATCH MULTI EXEC EVAL EVALSHA",
        )
    },
}


def _read_redis(data: bytes) -> list[Statement]:
    names = re.findall(rb"(?:^|\r\n)\*\d+\r\n\$\d+\r\n([A-Za-z]+)(?=\r\n)", data)
    return [_REDIS.get(name.decode().upper(), UNKNOWN) for name in names] or [UNKNOWN]


def _read_http(data: bytes) -> list[Statement]:
    line = re.match(rb"(GET|HEAD|POST|PUT|PATCH|DELETE) (/[^\s?#]*)\S* HTTP/1\.[01]\r\n", data)
    if not line:
        return [UNKNOWN]
    method, path = line[1].decode(), line[2].decode("latin-1")
    # Past its first word, a path often holds ids, or a webhook's secret.
    head = re.match(r"(?:/api)?(?:/v\d)?(?:/[a-z]{0,16})?(?=/|$)", path)
    shown = head[0] if head else ""
    text = f"{method} {shown}{'/...' * (shown != path)}"
    return [Statement("other" if method in ("GET", "HEAD") else "write", text)]
