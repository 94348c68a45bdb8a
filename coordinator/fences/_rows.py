"""Optimistic updates of a user's own rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Integer, MetaData, Numeric, Table, and_, exc
from sqlalchemy.dialects import postgresql, sqlite

from coordinator._errors import ConfigError, Conflict
from coordinator.fences._link import Link, Right, reason
from coordinator.fences._transaction import fenced

MAX_RETRIES = 1000


def reflect(link: Link, name: str) -> Table:
    schema, _, table = name.rpartition(".")
    with link.alone(write=False) as conn:
        try:
            return Table(table, MetaData(), schema=schema or None, autoload_with=conn)
        except exc.NoSuchTableError:
            raise ConfigError(f"there is no table {name!r:.200} in '{link.name}'") from None


@dataclass(frozen=True, slots=True)
class VersionedRow:
    table: Table
    key: Mapping[str, Any]
    version: str

    def update(
        self, link: Link, right: Right, fn: Callable[..., Any], retries: int
    ) -> dict[str, Any]:
        if type(retries) is not int or not 0 <= retries <= MAX_RETRIES:
            raise ConfigError(f"bad retries {retries!r:.200}: use 0 to {MAX_RETRIES}")
        self._check(self.key, "the row's key")
        self._check({self.version: 0}, "the version")
        if not isinstance(self.table.c[self.version].type, Integer | Numeric):
            raise ConfigError(
                f"{self.table.name}.{self.version} cannot be the version: name an integer column"
            )
        for _ in range(retries + 1):
            # No transaction is open while `fn` runs, so it holds no lock however long it takes.
            with fenced(link, right) as conn:
                row = self._read(conn)
            changes = link.call(fn, row and dict(row))
            self._check(changes, "what the function returns")
            try:
                with fenced(link, right) as conn:
                    written = self._write(link, conn, row, changes)
            except exc.DBAPIError as error:
                if "ON CONFLICT" in reason(error):
                    raise self._not_unique() from error
                if not link.passing(error):
                    raise
            else:
                if written is not None:
                    return written
        raise Conflict(
            f"row {dict(self.key)!r:.200} of {self.table.name} changed during each of "
            f"{retries + 1} tries, and nothing was written: try again, or raise `retries`"
        )

    def _check(self, values: object, what: str) -> None:
        if not isinstance(values, Mapping) or not values:
            raise ConfigError(f"{what} must be a dict of columns and values, not {values!r:.200}")
        if unknown := [name for name in values if name not in self.table.c.keys()]:  # noqa: SIM118
            raise ConfigError(
                f"{what} names {unknown[0]!r:.200}, but the columns of {self.table.name} are "
                f"{', '.join(self.table.c.keys())}"
            )

    def _where(self, values: Mapping[str, Any]) -> ColumnElement[bool]:
        return and_(*(self.table.c[name] == value for name, value in values.items()))

    def _read(self, conn: Connection) -> dict[str, Any] | None:
        return self._only(conn.execute(self.table.select().where(self._where(self.key)).limit(2)))

    def _write(
        self, link: Link, conn: Connection, row: dict[str, Any] | None, changes: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        statement: Any
        if row is None:
            insert = (sqlite if link.dialect == "sqlite" else postgresql).insert(self.table)
            statement = insert.values({**changes, **self.key, self.version: 1})
            statement = statement.on_conflict_do_nothing(index_elements=list(self.key))
        else:
            seen = row[self.version]
            changed = {name: value for name, value in changes.items() if value is not row[name]}
            # A list or dict may have been changed in place.
            changed |= {n: v for n, v in changes.items() if isinstance(v, list | dict)}
            statement = self.table.update().where(self._where({**self.key, self.version: seen}))
            statement = statement.values({**changed, self.version: (seen or 0) + 1})
        return self._only(conn.execute(statement.returning(self.table)))

    def _only(self, result: Any) -> dict[str, Any] | None:
        rows = result.all()
        if len(rows) > 1:
            raise self._not_unique()
        return dict(zip(self.table.c.keys(), rows[0], strict=True)) if rows else None

    def _not_unique(self) -> ConfigError:
        return ConfigError(
            f"{dict(self.key)!r:.200} can match several rows of {self.table.name}: name the row "
            "by its primary key, or by other unique columns"
        )
