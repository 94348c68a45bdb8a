"""Optimistic updates of a user's own rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Integer, MetaData, Numeric, Table, and_, exc

from coordinator._errors import ConfigError, Conflict
from coordinator._sql.connector import Connector, Right
from coordinator._sql.statements import reason
from coordinator._sql.transaction import fenced

MAX_RETRIES = 1000


def reflect(db: Connector, name: str) -> Table:
    schema, _, table = name.rpartition(".")
    with db.alone(write=False) as conn, db.within(conn), db.one_session(conn):
        try:
            return Table(table, MetaData(), schema=schema or None, autoload_with=conn)
        except exc.NoSuchTableError:
            raise ConfigError(f"there is no table {name!r:.200} in '{db.name}'") from None


@dataclass(frozen=True, slots=True)
class VersionedRow:
    table: Table
    key: Mapping[str, Any]
    version: str

    def update(
        self, db: Connector, right: Right, fn: Callable[..., Any], retries: int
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
            with fenced(db, right) as conn:
                row = self._read(conn, self.key)
            if row is not None and right.drops_writes():
                return row  # As the pass that is being replayed left it.
            changes = db.call(fn, row and dict(row))
            self._check(changes, "what the function returns")
            if right.drops_writes():
                return {**changes, **self.key, self.version: 1}
            try:
                with fenced(db, right) as conn:
                    written = self._write(db, conn, row, changes)
            except exc.DBAPIError as error:
                if "ON CONFLICT" in reason(error):
                    raise self._not_unique() from error
                if not (db.passing(error) or (row is None and self._appeared(db, right, error))):
                    raise
            else:
                if written is not None:
                    return written
        raise Conflict(
            f"row {dict(self.key)!r:.200} of {self.table.name} changed during each of "
            f"{retries + 1} tries, and nothing was written: try again, or raise `retries`"
        )

    def _appeared(self, db: Connector, right: Right, error: exc.DBAPIError) -> bool:
        """Whether an insert failed because another had been first, as on MySQL it does."""
        if not isinstance(error, exc.IntegrityError):
            return False
        with fenced(db, right) as conn:
            return self._read(conn, self.key) is not None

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

    def _read(self, conn: Connection, key: Mapping[str, Any]) -> dict[str, Any] | None:
        rows = conn.execute(self.table.select().where(self._where(key)).limit(2)).all()
        if len(rows) > 1:
            raise self._not_unique()
        return dict(zip(self.table.c.keys(), rows[0], strict=True)) if rows else None

    def _write(
        self,
        db: Connector,
        conn: Connection,
        row: dict[str, Any] | None,
        changes: Mapping[str, Any],
    ) -> dict[str, Any] | None:
        statement: Any
        if row is None:
            statement = db.insert_new(self.table, list(self.key))
            statement = statement.values({**changes, **self.key, self.version: 1})
        else:
            seen = row[self.version]
            changed = {name: value for name, value in changes.items() if value is not row[name]}
            # A list or dict may have been changed in place.
            changed |= {n: v for n, v in changes.items() if isinstance(v, list | dict)}
            statement = self.table.update().where(self._where({**self.key, self.version: seen}))
            statement = statement.values({**changed, self.version: (seen or 0) + 1})
        if not conn.execute(statement, execution_options={"preserve_rowcount": True}).rowcount:
            return None
        moved = {name: changes[name] for name in self.key if row and name in changes}
        return self._read(conn, {**self.key, **moved})

    def _not_unique(self) -> ConfigError:
        return ConfigError(
            f"{dict(self.key)!r:.200} can match several rows of {self.table.name}: name the row "
            "by its primary key, or by other unique columns"
        )
