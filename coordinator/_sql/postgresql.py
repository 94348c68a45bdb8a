"""Fencing on PostgreSQL. The locks themselves are taken by the functions in ddl/postgresql/."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Insert, Table, exc
from sqlalchemy.dialects.postgresql import insert

from coordinator._errors import ConfigError, Unavailable
from coordinator._model import Stamp
from coordinator._sql import postgresql_urls
from coordinator._sql.connector import PATIENCE, SETTLE, Connector, Right
from coordinator._sql.cutoff import Cutoff, on_loop, shut_down
from coordinator._sql.guard import Guard, exempt, guards
from coordinator._sql.schema import PARTS, Migration, path, script
from coordinator._sql.statements import (
    FAILURES,
    Conn,
    dbapi_of,
    driver_errors,
    driver_of,
    origin,
    reason,
)

T = TypeVar("T")

STALE, DENIED, LOCK_TIMEOUT, STATEMENT_TIMEOUT = "CF001", "42501", "55P03", "57014"
NOT_SERIALIZED, SERIALIZE_TRIES = "40001", 20
CLASHES = (NOT_SERIALIZED, "40P01", LOCK_TIMEOUT)
DUPLICATES = ("23505", "42P07", "42P06", "42710", "42723")
_NOT_A_NAME = ("42601", "42602", "0A000")
_MISUSES = {"25P02": "a database error was swallowed", "34000": "a rollback happened"}

GRACE = 0.5
"""Seconds at most that an older term's open transactions get before they are ended."""
FROZEN = 5.0
"""Seconds that the server waits for the COMMIT of a lone statement of ours, on pg8000."""

# A held cursor is run by COMMIT, and this one raises. So the transaction cannot commit until we
# close the cursor, and a transaction that has taken its place has no cursor to close.
_FORBID_COMMIT = "DECLARE coordinator_open CURSOR WITH HOLD FOR SELECT coordinator_refuse_commit()"
_ALLOW_COMMIT = "CLOSE coordinator_open"
_OUR_NAME = re.compile(r"\bcoordinator_(?!open\b)\w+")
# With `schema=`, a file is run there, and its functions then look there whoever calls them.
_INTO_SCHEMA = """
    IF to_regnamespace('"{0}"') IS NULL THEN CREATE SCHEMA "{0}"; END IF;
    SET LOCAL search_path = "{0}";"""
_PIN_FUNCTIONS = """
    EXECUTE (
        SELECT string_agg(
            format('ALTER ROUTINE %s SET search_path FROM CURRENT', CAST(oid AS regprocedure)), ';')
        FROM pg_proc WHERE pronamespace = to_regnamespace('"{0}"')
        AND proname ~ '^coordinator_');"""
# The only reading of users' SQL, for what the server cannot refuse: a ROLLBACK, a COMMIT after an
# error (which rolls back) and the closing of our cursor. Whatever came next could commit unfenced.
# Comments, quoted text and a routine's body are passed over. Only a nested comment leaves a `*/`.
_ENDING = re.compile(
    r"(?:^|;|\*/)\s*(?:ABORT|COMMIT|END|PREPARE\s+TRANSACTION|CLOSE\s+ALL"
    r"|ROLLBACK(?!(?:\s+\w+)?\s+TO\b))\b",
    re.IGNORECASE,
)
_SUSPECT = re.compile(r"\b(?:ABORT|COMMIT|END|PREPARE|CLOSE|ROLLBACK)\b", re.IGNORECASE)
_BODY = re.compile(r"\bBEGIN\s+ATOMIC\b.*?;\s*END\b", re.IGNORECASE | re.DOTALL)
_QUOTED = re.compile(
    r"""--[^\n\r]* | /\*.*?\*/ | "[^"]*" | (?<![\w$])E'(?:[^'\\]|\\.|'')*' | '[^']*'
    | (?<![\w$])(\$(?:[^\W\d]\w*)?\$).*?\1""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
# The row lock keeps a later term from starting between the comparison and the eviction.
_EVICT = """
    SELECT coordinator_evict(coordinator_fence_lock(namespace, election)) FROM (
        SELECT * FROM coordinator_fence WHERE namespace = :namespace AND election = :election
        AND (:adopt OR (origin = :origin AND token < :token)) FOR SHARE SKIP LOCKED
    ) AS superseded"""
# A crash resets the statistics, and a failover changes the start time. After either, a
# transaction's id may have been given out again.
_EPOCH = """
    SELECT concat(extract(epoch FROM pg_postmaster_start_time()), '/',
                  extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()))"""
# Nodes migrate in turn. Every step queues behind one that waits for a table, so it soon gives up.
_TAKE_TURNS = """
    SET LOCAL lock_timeout = '2s';
    PERFORM pg_advisory_xact_lock(hashtextextended('migrate', 'coordinator_run'::regclass::bigint));
    SET LOCAL lock_timeout = '500ms';"""
_SESSION = """
    SELECT current_setting('search_path'), current_setting('role'), CAST(session_user AS text),
           current_setting('server_encoding')"""
# A block may switch to a tenant's schema or role. Our statements switch to ours, and back again.
# The columns are evaluated in order. Only the user who logged in as we do can take our role.
_TO_OURS = """
    SELECT set_config('coordinator.search_path', current_setting('search_path'), true),
           set_config('coordinator.role', current_setting('role'), true),
           set_config('search_path', :path, true),
           set_config('role', CASE session_user WHEN :user THEN :role
                              ELSE current_setting('role') END, true)"""
_TO_THEIRS = """
    SELECT set_config('search_path', current_setting('coordinator.search_path'), true),
           set_config('role', current_setting('coordinator.role'), true)"""
_XID = "CAST(CAST(:xid AS text) AS xid8)"
_STATUS = f"SELECT pg_xact_status({_XID})"
_END = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE backend_xid = CAST({_XID} AS xid)"""

_epochs: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""Which life of the server each of the driver's connections belongs to."""


def sqlstate(error: BaseException) -> str | None:
    cause = origin(error)
    if cause.args and isinstance(cause.args[0], dict):
        return cause.args[0].get("C")  # pg8000
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)


def literal(value: str | int) -> str:
    if isinstance(value, int):
        return str(value)
    return "E'" + value.replace("\\", "\\\\").replace("'", "''") + "'"


def _spelt(sql: str, params: Mapping[str, Any]) -> str:
    """With its parameters written out, since statements that travel together can have none."""
    return re.sub(r":(\w+)", lambda found: literal(params[found[1]]), sql)


def _ends_transaction(sql: str) -> bool:
    return bool(_SUSPECT.search(sql) and _ENDING.search(_BODY.sub(" ", _QUOTED.sub(" ", sql))))


def _until_serialized(statement: Callable[[], T]) -> T:
    """Where the server's default is above READ COMMITTED, even a lone statement can fail to
    serialize. Nothing else is lost with it, so it can be sent again.
    """
    for _ in range(SERIALIZE_TRIES):
        try:
            return statement()
        except exc.DBAPIError as error:
            if sqlstate(error) != NOT_SERIALIZED:
                raise
    return statement()


class PostgresConnector(Connector):
    dialect = "postgresql"
    now = "CAST(floor(date_part('epoch', statement_timestamp()) * 1000) AS bigint)"
    skip_locked = "FOR UPDATE SKIP LOCKED"
    has_schemas = True
    configure = staticmethod(postgresql_urls.configure)

    _to_ours: dict[str, str] | None = None
    """For `_TO_OURS`: the settings of our own sessions, once one has been seen."""
    _any_text = False
    """Whether the database is known to hold every character."""

    def execute(self, conn: Conn, sql: str, /, **params: Any) -> Any:
        execute, sql = self._execute, self._placed(sql)
        if dbapi_of(conn).autocommit:

            def alone() -> Any:
                with self.one_session(conn):
                    return execute(conn, sql, **params)

            with self.within(conn):
                return _until_serialized(alone)
        if not self._to_ours or (conn in guards and not guards[conn].lent):
            return execute(conn, sql, **params)
        settings = execute(conn, _TO_OURS, **self._to_ours).one()
        result = execute(conn, sql, **params)
        if settings[:2] != settings[2:]:
            execute(conn, _TO_THEIRS)
        return result

    def _execute(self, conn: Conn, sql: str, /, **params: Any) -> Any:
        try:
            return super().execute(conn, sql, **params)
        except UnicodeEncodeError as error:
            if self.engine.driver == "pg8000" and isinstance(conn, Connection):
                conn.invalidate()  # A reply is left unread, and would answer the next statement.
            raise ConfigError(
                f"the connection to '{self.name}' has the encoding {error.encoding}, which lacks "
                f"{error.object[error.start]!a}: keep keys and step names to its characters"
            ) from None

    def _placed(self, sql: str) -> str:
        """One of our own statements, with our schema before each of our tables and functions."""
        return _OUR_NAME.sub(rf'"{self.schema}".\g<0>', sql) if self.schema else sql

    def _learn_session(self, conn: Conn) -> None:
        if self._to_ours is None:
            schemas, role, user, encoding = self.execute(conn, _SESSION).one()
            self._any_text = encoding in ("UTF8", "SQL_ASCII")
            self._to_ours = {"path": schemas, "role": role, "user": user}

    def install(self, conn: Conn, part: str) -> None:
        self._learn_session(conn)
        super().install(conn, part)

    def storable(self, words: str) -> str:
        return words if self._any_text else words.encode("ascii", "backslashreplace").decode()

    def within(self, conn: Conn, seconds: float | None = None) -> AbstractContextManager[None]:
        driver, seconds = driver_of(conn), PATIENCE if seconds is None else seconds
        if self.engine.driver == "pg8000":  # It does not show its socket.
            return nullcontext()
        if self.engine.driver != "asyncpg":
            return Cutoff(partial(shut_down, driver.fileno), seconds)
        return on_loop(driver.terminate, seconds)

    def one_session(self, conn: Conn) -> AbstractContextManager[None]:
        # Only on a connection of our own: on the user's, COMMIT could end their transaction.
        if self.engine.driver == "pg8000" and conn in exempt:
            return self._briefly_in_transaction(conn)
        return nullcontext()

    @contextmanager
    def _briefly_in_transaction(self, conn: Any) -> Iterator[None]:
        """Outside a transaction, pg8000 sends a statement and its parameters as two, and a pooler
        may give the parameters to another client's statement. The timeout frees the locks of a
        process that freezes in here.
        """
        if not conn.in_transaction():
            conn.begin()  # What a `begin` listener sets with SET LOCAL must not reach our BEGIN.
        self.send(conn, f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = '{FROZEN:g}s'")
        try:
            yield
        except BaseException as error:
            if not isinstance(error, exc.DBAPIError):
                conn.invalidate()  # The server did not refuse it, so a reply may be left unread.
            elif not conn.invalidated:
                self.send(conn, "ROLLBACK")
            raise
        self.send(conn, "COMMIT")

    def _login_errors(self) -> tuple[type[Exception], ...]:
        """With SQLAlchemy 2.0, a server that is starting or stopping answers with one of these."""
        if self.engine.driver != "asyncpg":
            return ()
        import asyncpg  # type: ignore[import-untyped]

        return asyncpg.PostgresError, asyncpg.InternalClientError

    def _connect(self) -> Connection:
        """A pooled connection is tried first, since a send that fails cannot safely be repeated.

        When one is found dead, SQLAlchemy replaces the pool's others too.
        """
        conn = self.engine.connect()
        try:
            with self.atomic(conn, write=False), self.within(conn):
                self.send(conn, "SELECT 1")
            return conn
        except BaseException as error:
            conn.invalidate()
            conn.close()
            if not isinstance(error, FAILURES):
                raise
        return self.engine.connect()

    def repeatably(self, work: Callable[[Connection], T], *, again: bool = True) -> T:
        """This saves the round trip with which `alone` tries its connection."""
        try:
            with self.engine.connect() as conn, self.atomic(conn, write=True):
                exempt.add(conn)
                return work(conn)
        except self.failures as error:
            if again and isinstance(error, exc.DBAPIError) and error.connection_invalidated:
                return self.repeatably(work, again=False)
            raise self.explain(error) from error

    def begin(self, conn: Connection, guard: Guard) -> None:
        if (dbapi := dbapi_of(conn)).autocommit:
            set_level, level = conn.dialect.set_isolation_level, conn.default_isolation_level
            guard.restore = partial(set_level, dbapi, "AUTOCOMMIT")
            with driver_errors(conn.dialect, conn):
                set_level(dbapi, level if level and level != "AUTOCOMMIT" else "READ COMMITTED")

    def enter(self, guard: Guard, right: Right) -> None:
        self._enter(guard, right, self._placed(_FORBID_COMMIT))

    def join(self, guard: Guard, right: Right) -> None:
        self._enter(guard, right)

    def _enter(self, guard: Guard, right: Right, *then: str) -> None:
        conn, driver = guard.conn, driver_of(guard.conn)
        # Half of a run's time is kept for a second try, on a new connection.
        with self.within(conn, min(PATIENCE, max(1, right.time_left() / 2))):
            check = _spelt(self._placed(right.enter), right.params)
            xid = self._present(guard, right, check, *then)
            if driver not in _epochs:
                _epochs[driver] = self.send(conn, _EPOCH)
            self._learn_session(conn)
        guard.receipt = xid, _epochs[driver]
        guard.intact = lambda sql: self._still_open(driver, xid) and not _ends_transaction(sql)
        guard.watch()

    def leave(self, guard: Guard, right: Right) -> None:
        guard.leaving = True
        last = [self._placed(call)] if (call := right.leave(self, guard.conn)) else []
        if last and guard.lent and self._to_ours:
            last = [_spelt(_TO_OURS, self._to_ours), *last, _TO_THEIRS]
        self._present(guard, right, _ALLOW_COMMIT, *last)
        guard.committing = True

    def _present(self, guard: Guard, right: Right, *script: str) -> Any:
        """Send statements that check the right, and return the value of the first."""
        together = self.engine.driver == "psycopg"  # It takes several, and answers the first.
        try:
            values = [
                self.send(guard.conn, s) for s in ([";".join(script)] if together else script)
            ]
        except exc.DBAPIError as error:
            if (state := sqlstate(error)) == STALE:
                raise right.refused() from None
            if state in _MISUSES:
                guard.refuse(_MISUSES[state])
            raise
        return values[0]

    def _still_open(self, driver: Any, xid: str) -> bool:
        if self.engine.driver == "asyncpg":
            return bool(driver.is_closed() or driver.is_in_transaction())
        if self.engine.driver != "pg8000":
            return bool(driver.info.transaction_status)  # 0 is idle.
        try:  # pg8000 does not say, so the server is asked.
            (cursor := driver.cursor()).execute("SELECT CAST(pg_current_xact_id() AS text)")
        except self.driver_error:
            return True  # It has failed or is lost, and so can commit nothing.
        return bool(cursor.fetchone()[0] == xid)

    def refused_commit(self, error: BaseException) -> bool:
        # pg8000 has no code for its own refusal, after an error that was swallowed.
        return sqlstate(error) == "CF002" or reason(error) == "in failed transaction block"

    def committed(self, guard: Guard) -> bool:
        status = self.send(guard.conn, _spelt(_STATUS, {"xid": guard.receipt[0]}))
        dbapi_of(guard.conn).rollback()
        return bool(status == "committed")

    def landed(self, guard: Guard) -> bool | None:
        xid, epoch = guard.receipt
        deadline = time.monotonic() + SETTLE
        while time.monotonic() < deadline:
            with suppress(Unavailable, ConfigError), self.alone(spare=True) as other:
                status = self.execute(other, _STATUS, xid=xid).scalar()
                if status == "aborted":
                    return False
                if self.execute(other, _EPOCH).scalar() != epoch:
                    return None
                if status == "committed":
                    return True
                # The server has not noticed the loss, and COMMIT could still reach it.
                self.execute(other, f"{_END} AND state = 'idle in transaction'", xid=xid)
            self.sleep(0.1)
        return None

    def end_remains(self, guard: Guard) -> None:
        xid, epoch = guard.receipt
        with suppress(Unavailable, ConfigError), self.alone(spare=True) as other:
            if self.execute(other, _EPOCH).scalar() == epoch:
                self.execute(other, _END, xid=xid)

    @contextmanager
    def atomic(self, conn: Connection, *, write: bool) -> Iterator[None]:
        # With no transaction left open between statements, a frozen process holds no lock.
        # On pg8000, `one_session` opens one for each statement, which the server ends in time.
        dbapi = dbapi_of(conn)
        if not (before := dbapi.autocommit):
            if self.engine.driver == "pg8000":  # It would send COMMIT with no transaction open.
                self.send(conn, "SELECT 1")
            with driver_errors(conn.dialect, conn):
                dbapi.commit()  # What one of the engine's listeners may have left open.
        dbapi.autocommit = True
        try:
            yield
        finally:
            if not conn.invalidated:
                dbapi.autocommit = before

    def limit_lock_waits(self, conn: Conn) -> None:
        self.send(conn, "SET LOCAL lock_timeout = '10s'")

    def insert_new(self, table: Table, key: list[str]) -> Insert:
        return insert(table).on_conflict_do_nothing(index_elements=key)

    def protect(self, table: str | Table, on: bool) -> None:
        self.prepare("fence")
        if isinstance(table, Table):
            names = filter(None, (table.schema, table.name))
            table = ".".join('"' + name.replace('"', '""') + '"' for name in names)
        function = "coordinator_protect" if on else "coordinator_unprotect"
        call = f"SELECT {function}(CAST(CAST(:oid AS bigint) AS regclass))"
        with self.alone() as conn:
            oid = self._find_table(conn, table)
            try:
                self.execute(conn, call, oid=oid)
            except exc.DBAPIError as error:
                # Nodes that start together all protect their tables.
                if sqlstate(error) not in DUPLICATES:
                    raise
                self.execute(conn, call, oid=oid)

    def _find_table(self, conn: Connection, name: str) -> int:
        """By the name as it is spelt, or else as SQL reads it: folded, or with a schema."""
        for spelling in ("quote_ident(:name)", ":name"):
            find = f"SELECT CAST(CAST(to_regclass({spelling}) AS oid) AS bigint)"
            try:
                if oid := self.execute(conn, find, name=name).scalar():
                    return int(oid)
            except exc.DBAPIError as error:
                if sqlstate(error) not in _NOT_A_NAME:
                    raise
        raise ConfigError(f"there is no table {name!r:.200} in '{self.name}': create it first")

    def raise_fence(self, stamp: Stamp, timeout: float, *, adopt: bool) -> Stamp:
        deadline = time.monotonic() + timeout
        params = {**asdict(stamp), "adopt": adopt}
        wait = f"{max(1, round(min(GRACE, timeout / 4) * 1000))}ms"
        advice = "look in pg_locks for who holds coordinator_fence"
        with self.alone(spare=True) as conn:
            self.install(conn, "fence")
            while True:
                try:
                    stored = self.execute(
                        conn,
                        "SELECT namespace, election, origin, token, term FROM coordinator_raise("
                        ":namespace, :election, :origin, :token, :term, :adopt, :wait)",
                        **params,
                        wait=wait,
                    ).one()
                    break
                except exc.DBAPIError as error:
                    # The role's statement_timeout may be shorter than our wait for the lock.
                    if not self.passing(error) and sqlstate(error) != STATEMENT_TIMEOUT:
                        raise
                if time.monotonic() >= deadline:
                    raise Unavailable(
                        f"an open transaction kept the fence of {stamp.election!r} in "
                        f"'{self.name}' from being raised for {timeout:g}s: {advice}"
                    )
                if not self.evict(conn, _EVICT, **params):
                    advice = "let all nodes use one role, or GRANT pg_signal_backend to this one"
            # Only now, because a predecessor that is frozen in a step holds locks on our tables.
            self.migrate(conn, "fence")
            return Stamp(*stored)

    def evict(self, conn: Connection, statement: str, /, **params: Any) -> bool:
        """Run a statement that ends superseded writers, and say whether this role may."""
        try:
            self.execute(conn, statement, **params)
        except exc.DBAPIError as error:
            if sqlstate(error) not in (DENIED, STATEMENT_TIMEOUT, *CLASHES):
                raise
            return sqlstate(error) != DENIED
        return True

    def has_table(self, conn: Conn, table: str) -> bool:
        return bool(
            self.execute(conn, "SELECT to_regclass(:t) IS NOT NULL", t=self._placed(table)).scalar()
        )

    def may_use(self, conn: Conn, table: str, privileges: str) -> bool:
        query = (
            "SELECT bool_and(has_table_privilege(to_regclass(:t), privilege)) "
            "FROM unnest(string_to_array(:privileges, ', ')) AS privilege"
        )
        return bool(
            self.execute(conn, query, t=self._placed(table), privileges=privileges).scalar()
        )

    def apply(self, conn: Conn, migration: Migration) -> None:
        self._run_file(conn, migration.file, first=_TAKE_TURNS)

    def _run_file(self, conn: Conn, file: str, first: str = "") -> None:
        body = f"{first} EXECUTE $ddl${script(self.dialect, file)}$ddl$;"
        if self.schema:
            body = _INTO_SCHEMA.format(self.schema) + body + _PIN_FUNCTIONS.format(self.schema)
        self.send(conn, f"DO $do$ BEGIN {body} END $do$")

    def create(self, conn: Conn, part: str) -> None:
        try:
            self._run_file(conn, part)
        except exc.DBAPIError as error:
            if sqlstate(error) == DENIED:
                raise ConfigError(
                    f"cannot create the coordinator tables in '{self.name}' ({reason(error)}): "
                    f"grant CREATE, or apply {path(self.dialect, part)} by hand"
                ) from error
            # Each file starts by creating its table, so of several creators all but one fail there.
            if sqlstate(error) not in DUPLICATES or not self.has_table(conn, PARTS[part]):
                raise

    def passing(self, error: BaseException) -> bool:
        return sqlstate(error) in CLASHES
