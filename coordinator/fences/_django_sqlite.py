"""SQLite cannot commit while INSERT ... RETURNING has rows unread, and Django reads them later."""

from collections.abc import Iterator
from itertools import islice
from typing import Any


class Fetched:
    """Stands in for a cursor, whose rows it has read."""

    def __init__(self, cursor: Any) -> None:
        self._cursor, self._rows = cursor, iter(cursor.fetchall())

    @classmethod
    def of(cls, cursor: Any) -> "Fetched":
        return cls(cursor._cursor if isinstance(cursor, cls) else cursor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        yield from self._rows
        yield from self._cursor  # It may have been used again, inside a transaction.

    def execute(self, *args: Any) -> "Fetched":
        self._rows = iter(())
        self._cursor.execute(*args)
        return self

    def fetchone(self) -> Any:
        return next(self._rows, None) or self._cursor.fetchone()

    def fetchmany(self, size: int = 1) -> list[Any]:
        return list(islice(self._rows, size)) or self._cursor.fetchmany(size)

    def fetchall(self) -> list[Any]:
        return [*self._rows, *self._cursor.fetchall()]
