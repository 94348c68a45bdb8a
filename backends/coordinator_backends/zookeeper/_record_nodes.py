"""Records: znodes under /NS/records.

A znode's version starts again at 0 when it is recreated, and a version is all that ZooKeeper can
compare. So each life of a record has a random id, kept at the start of its data and as the name of
an empty child. A condition checks the version, and that this child is there.
"""

import re
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from kazoo.protocol.serialization import CheckVersion, Create, Delete, GetChildren, GetData, SetData

from coordinator import ConfigError
from coordinator.backend import Record, Write
from coordinator_backends.zookeeper._connection import ANY_VERSION, Connection, Request

_FORMAT = 1
_HEADER = re.compile(rb"%d ([0-9a-f]{16})\n" % _FORMAT)


class _Version(NamedTuple):
    life: str
    number: int


def _encode(life: str, value: bytes) -> bytes:
    return b"%d %s\n%s" % (_FORMAT, life.encode(), value)


class RecordNodes:
    def __init__(self, root: str) -> None:
        self._root = f"{root}/records"

    def path(self, key: str) -> str:
        return f"{self._root}/{key}"

    async def get(
        self, conn: Connection, keys: Sequence[str], fresh: bool = True
    ) -> list[Record | None]:
        answers = await conn.ask([GetData(self.path(key), None) for key in keys], fresh=fresh)
        return [a and self._decode(key, *a) for key, a in zip(keys, answers, strict=True)]

    async def read(self, conn: Connection, folder: str) -> list[Record]:
        (names,) = await conn.ask([GetChildren(self.path(folder), None)], fresh=True)
        keys = [f"{folder}/{name}" for name in sorted(names or ())]
        return list(filter(None, await self.get(conn, keys, fresh=False)))

    def guard(self, record: Record) -> list[Request]:
        life, number = cast(_Version, record.version)
        path = self.path(record.key)
        return [CheckVersion(f"{path}/.{life}", ANY_VERSION), CheckVersion(path, number)]

    def write(self, write: Write, acl: object) -> tuple[list[Request], Record | None]:
        """The operations of a write, and the record that they leave."""
        path = self.path(write.key)
        if write.replaces is None:
            assert write.value is not None
            life = secrets.token_hex(8)
            node = Create(path, _encode(life, write.value), acl, 0)
            mark = Create(f"{path}/.{life}", b"", acl, 0)
            return [node, mark], Record(write.key, write.value, _Version(life, 0))
        life, number = cast(_Version, write.replaces.version)
        if write.value is None:
            return [Delete(f"{path}/.{life}", ANY_VERSION), Delete(path, number)], None
        mark = CheckVersion(f"{path}/.{life}", ANY_VERSION)
        node = SetData(path, _encode(life, write.value), number)
        following = (number + 1 + 2**31) % 2**32 - 2**31  # as Java counts
        return [mark, node], Record(write.key, write.value, _Version(life, following))

    def _decode(self, key: str, data: bytes | None, stat: Any) -> Record | None:
        if not data:
            return None  # a folder
        if not (header := _HEADER.match(data)):
            raise ConfigError(
                f"znode {self.path(key)} was written by a newer coordinator or by another "
                "program: upgrade this node, or use a namespace of its own"
            )
        return Record(key, data[header.end() :], _Version(header[1].decode(), stat.version))
