"""Tables in MySQL: making ours, and checking and protecting the user's."""

import re
import secrets
from typing import Any

from sqlalchemy import Table, exc

from coordinator._errors import ConfigError
from coordinator._sql.connector import Connector
from coordinator._sql.schema import script
from coordinator._sql.statements import Conn, origin, reason

DENIED = (1044, 1142, 1143)
FENCED = "CONCAT('coordinator.', CONNECTION_ID())"
"""The name of a lock that a connection holds for as long as its transaction is fenced."""

_ALREADY_THERE = (1050, 1060, 1061, 1359)
_NEEDS_SUPER = 1419
_WITHOUT_TRANSACTIONS = """
    SELECT t.table_schema, t.table_name, t.engine FROM information_schema.tables AS t
    JOIN information_schema.engines AS e ON e.engine = t.engine AND e.transactions <> 'YES'
    WHERE t.table_type <> 'VIEW' AND {schemas} ORDER BY 1, 2 LIMIT 1"""
_ANY_SCHEMA = "t.table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')"
_FIND = """
    SELECT table_schema, table_name FROM information_schema.tables WHERE table_type = 'BASE TABLE'
    AND table_schema = coalesce(:schema, DATABASE()) AND table_name = :name"""
_TRIGGERS = """
    SELECT event_manipulation, trigger_name FROM information_schema.triggers
    WHERE event_object_schema = :schema AND event_object_table = :name
    AND trigger_name LIKE 'coordinator!_protects!_%' ESCAPE '!'"""
_REFUSE = f"""
    IF IS_USED_LOCK({FENCED}) IS NULL AND NOT coalesce(@coordinator_unfenced, FALSE) THEN
        SIGNAL SQLSTATE 'CF003' SET MESSAGE_TEXT = 'this table is protected, and the transaction '
            'is not fenced. In a migration: SET @coordinator_unfenced = 1';
    END IF"""
_COLUMN = """
    SELECT column_name FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = :name ORDER BY ordinal_position"""
# An account cannot ask what its roles allow. So it tries a statement that touches no row.
_TRIALS = {
    "SELECT": "SELECT 1 FROM {table} WHERE FALSE",
    "INSERT": "INSERT INTO {table} SELECT * FROM {table} WHERE FALSE",
    "UPDATE": "UPDATE {table} SET {column} = {column} WHERE FALSE LIMIT 1",
    "DELETE": "DELETE FROM {table} WHERE FALSE LIMIT 1",
}


def code(error: BaseException) -> Any:
    """The server's number for an error."""
    cause = origin(error)
    return cause.args[0] if cause.args else None


def run_file(db: Connector, conn: Conn, file: str) -> None:
    """Each statement commits by itself, so a file may have been begun by another process."""
    for statement in re.split(r"(?m);$", re.sub(r"(?m)^--.*", "", script(db.dialect, file))):
        try:
            if statement.strip():
                db.send(conn, statement)
        except exc.DBAPIError as error:
            if code(error) not in _ALREADY_THERE:
                raise


def may_use(db: Connector, conn: Conn, table: str, privileges: str) -> bool:
    column = _quoted(db.execute(conn, _COLUMN, name=table).scalar() or "hidden")
    try:
        for privilege in privileges.split(", "):
            db.send(conn, _TRIALS[privilege].format(table=table, column=column))
    except exc.DBAPIError as error:
        if code(error) not in DENIED:
            raise
        return False
    return True


def check_engines(db: Connector, conn: Conn, *, everywhere: bool = False) -> None:
    """Refuse a table that a rollback would not reach: in this database, or in any."""
    schemas = _ANY_SCHEMA if everywhere else "t.table_schema = DATABASE()"
    for schema, table, engine in db.execute(conn, _WITHOUT_TRANSACTIONS.format(schemas=schemas)):
        name = f"{_quoted(schema)}.{_quoted(table)}"
        raise ConfigError(
            f"table {name!r} of '{db.name}' is {engine}, which keeps the writes of a transaction "
            "that is refused or rolled back: convert it, with ALTER TABLE ... ENGINE=InnoDB"
        )


def protect(db: Connector, conn: Conn, table: str | Table, on: bool) -> None:
    schema, name = _find(db, conn, table)
    triggers = db.execute(conn, _TRIGGERS, schema=schema, name=name).all()
    if not on:
        for _, trigger in triggers:
            db.send(conn, f"DROP TRIGGER IF EXISTS {_quoted(schema)}.{_quoted(trigger)}")
        return
    for event in sorted({"INSERT", "UPDATE", "DELETE"} - {event for event, _ in triggers}):
        # Random, since a trigger keeps its name when its table is renamed.
        trigger = f"{_quoted(schema)}.coordinator_protects_{secrets.token_hex(8)}"
        where = f"BEFORE {event} ON {_quoted(schema)}.{_quoted(name)} FOR EACH ROW"
        try:
            db.send(conn, f"CREATE TRIGGER {trigger} {where} {_REFUSE}")
        except exc.DBAPIError as error:
            if code(error) not in (*DENIED, _NEEDS_SUPER):
                raise
            raise ConfigError(
                f"cannot protect {name!r} in '{db.name}' ({reason(error)}): call protect() once as "
                "a user with TRIGGER, and with SUPER if the server keeps a binary log"
            ) from error


def _find(db: Connector, conn: Conn, table: str | Table) -> tuple[str, str]:
    """By the name as it is spelt, or else as DATABASE.TABLE."""
    if isinstance(table, Table):
        spellings = [(table.schema, table.name)]
    else:
        spellings = [(None, table), table.partition(".")[::2]]
    for schema, name in spellings:
        if found := db.execute(conn, _FIND, schema=schema, name=name).first():
            return found[0], found[1]
    raise ConfigError(f"there is no table {str(table)!r:.200} in '{db.name}': create it first")


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
