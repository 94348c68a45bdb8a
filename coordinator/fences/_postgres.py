"""Fencing on PostgreSQL. The locks themselves are taken by the functions in ddl/postgresql/."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection, exc

from coordinator._errors import ConfigError, Unavailable
from coordinator._model import Stamp
from coordinator.fences._guard import Guarded, misuse, mute_error_listeners
from coordinator.fences._link import FAILURES, TABLES, Link, Right, checkout, reason
from coordinator.fences._wire import Libpq, Wire, wire_of

T = TypeVar("T")

STALE, DENIED, LOCK_TIMEOUT = "CF001", "42501", "55P03"
NOT_SERIALIZED, SERIALIZE_TRIES = "40001", 20
CLASHES = (NOT_SERIALIZED, "40P01", LOCK_TIMEOUT)
DUPLICATES = ("23505", "42P07", "42710", "42723")
_MISUSES = {"25P02": "a database error was swallowed", "34000": "the driver ended the transaction"}

GRACE = 0.5
"""Seconds at most that an older term's open transactions get before they are ended."""
SETTLE = 5.0
"""Seconds spent finding out whether a COMMIT landed."""

# A held cursor is run by COMMIT, and this one raises. So the transaction cannot commit until we
# close the cursor, and a transaction that has taken its place has no cursor to close.
_SEAL = "DECLARE coordinator_seal CURSOR WITH HOLD FOR SELECT coordinator_refuse_commit()"
_UNSEAL = "CLOSE coordinator_seal"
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
_XID = "CAST(CAST(:xid AS text) AS xid8)"


def sqlstate(error: BaseException | None) -> str | None:
    cause: Any = getattr(error, "orig", None)
    if cause is not None and cause.args and isinstance(cause.args[0], dict):
        return cause.args[0].get("C")  # pg8000
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)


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


class PostgresLink(Link):
    dialect = "postgresql"
    now = "CAST(floor(date_part('epoch', statement_timestamp()) * 1000) AS bigint)"
    skip_locked = "FOR UPDATE SKIP LOCKED"

    def execute(self, conn: Connection, sql: str, /, **params: Any) -> Any:
        driver: Any = conn.connection.dbapi_connection
        statement = partial(super().execute, conn, sql, **params)
        return _until_serialized(statement) if driver.autocommit else statement()

    def ask(self, sql: str) -> str | None:
        """Commit one statement that gives one text."""
        try:
            return _until_serialized(partial(self._ask, sql))
        except FAILURES as error:
            raise self.explain(error) from error

    def _ask(self, sql: str) -> str | None:
        engine, pooled = self.engine, checkout(self.engine.pool, self.engine.dialect)
        wire = wire_of(pooled, engine.dialect)
        # A Connection is slow to make, and only a listener or an error has a use for one.
        if isinstance(wire, Libpq) and not (wire.still_open() or engine.dispatch.engine_connect):
            try:
                value = wire.exchange(sql)
            except BaseException as error:
                with Connection(engine, pooled) as conn:
                    mute_error_listeners(conn)
                    wire.fail(conn, error)
            pooled.close()
            return value
        with Connection(engine, pooled) as conn, self.atomic(conn, write=True):
            mute_error_listeners(conn)
            return wire.send(conn, [sql])

    def begin(self, conn: Guarded, right: Right) -> bool:
        wire = wire_of(conn.connection, conn.dialect)
        if wire.dbapi.autocommit:
            wire.suspended_autocommit = True
            level = conn.default_isolation_level
            usable = level if level and level != "AUTOCOMMIT" else "READ COMMITTED"
            conn.dialect.set_isolation_level(wire.dbapi, usable)
        try:
            xid = wire.begin(conn, [right.enter, _SEAL])
        except exc.DBAPIError as error:
            if sqlstate(error) == STALE:
                return False
            raise
        if wire.epoch is None:
            wire.epoch = self.execute(conn, _EPOCH).scalar()
        conn.intact = wire.still_open
        conn.receipt = wire, xid
        return True

    def commit(self, conn: Guarded, right: Right) -> None:
        wire, _ = conn.receipt
        try:
            last = right.leave(self, conn)
            conn.commit_with(partial(wire.commit, conn, [_UNSEAL, last] if last else [_UNSEAL]))
        except exc.DBAPIError as error:
            if (state := sqlstate(error)) == STALE:
                raise right.refused() from None
            if state in _MISUSES:
                raise misuse(_MISUSES[state]) from None
            raise
        self._restore(wire)

    def rollback(self, conn: Connection) -> None:
        # SQLAlchemy sends nothing for a transaction that it believes to be over.
        conn.rollback()
        conn.connection.rollback()
        self._restore(wire_of(conn.connection, conn.dialect))

    def _restore(self, wire: Wire) -> None:
        if wire.suspended_autocommit:
            wire.suspended_autocommit = False
            self.engine.dialect.set_isolation_level(wire.dbapi, "AUTOCOMMIT")

    def landed(self, conn: Guarded) -> bool | None:
        wire, xid = conn.receipt
        deadline = time.monotonic() + SETTLE
        while time.monotonic() < deadline:
            with suppress(Unavailable, ConfigError), self.alone(spare=True) as other:
                status = self.execute(other, f"SELECT pg_xact_status({_XID})", xid=xid).scalar()
                if status == "aborted":
                    return False
                if self.execute(other, _EPOCH).scalar() != wire.epoch:
                    return None
                if status == "committed":
                    return True
                # The server has not noticed the loss, and COMMIT could still reach it.
                self.execute(
                    other,
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE "
                    f"backend_xid = CAST({_XID} AS xid) AND state = 'idle in transaction'",
                    xid=xid,
                )
            self.sleep(0.1)
        return None

    @contextmanager
    def atomic(self, conn: Connection, *, write: bool) -> Iterator[None]:
        # With no transaction left open between statements, a frozen process holds no lock.
        wire = wire_of(conn.connection, conn.dialect)
        driver = wire.dbapi
        if wire.still_open():
            # One of the engine's listeners has left it open, and our statement would join it.
            try:
                driver.commit()
            except conn.dialect.loaded_dbapi.Error as error:
                conn.invalidate()
                raise exc.OperationalError(None, None, error) from None
        before, driver.autocommit = driver.autocommit, True
        try:
            yield
        finally:
            if not conn.invalidated:
                driver.autocommit = before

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
                    )
                    return Stamp(*stored.one())
                except exc.DBAPIError as error:
                    if not self.passing(error):
                        raise
                if time.monotonic() >= deadline:
                    raise Unavailable(
                        f"an open transaction kept the fence of {stamp.election!r} in "
                        f"'{self.name}' from being raised for {timeout:g}s: {advice}"
                    )
                if not self.evict(conn, _EVICT, **params):
                    advice = "let all nodes use one role, or GRANT pg_signal_backend to this one"

    def evict(self, conn: Connection, statement: str, /, **params: Any) -> bool:
        """Run a statement that ends superseded writers, and say whether this role may."""
        try:
            self.execute(conn, statement, **params)
        except exc.DBAPIError as error:
            if sqlstate(error) not in (DENIED, *CLASHES):
                raise
            return sqlstate(error) != DENIED
        return True

    def has_table(self, conn: Connection, table: str) -> bool:
        return bool(self.execute(conn, "SELECT to_regclass(:t) IS NOT NULL", t=table).scalar())

    def apply(self, conn: Connection, part: str) -> None:
        script = f"DO $do$ BEGIN EXECUTE $ddl${self.ddl(part)}$ddl$; END $do$"
        try:
            conn.exec_driver_sql(script, execution_options={"no_parameters": True})
        except exc.DBAPIError as error:
            if sqlstate(error) == DENIED:
                raise ConfigError(
                    f"cannot create the coordinator tables in '{self.name}' ({reason(error)}): "
                    f"grant CREATE, or apply coordinator/fences/ddl/postgresql/{part}.sql by hand"
                ) from error
            # Each file starts by creating its table, so of several creators all but one fail there.
            if sqlstate(error) not in DUPLICATES or not self.has_table(conn, TABLES[part]):
                raise

    def passing(self, error: BaseException) -> bool:
        return sqlstate(error) in CLASHES
