"""Fencing on MySQL and MariaDB.

A writer holds a shared lock on the fence's row, and a successor's update waits for it.

DDL, TRUNCATE, LOCK TABLES and BEGIN commit silently, and a deadlock rolls back silently. Either
would drop that lock. So a fenced transaction is an XA transaction, in which the server refuses
those statements, and any that follow a deadlock. It is never prepared, so it ends with its
connection.

A plain account cannot see who holds a row's lock. So a writer also takes named locks, by which a
successor finds its connection and kills it. A check that fails locks the row too, so until its
check has passed, a writer of any term holds a name that every successor knows.
"""

import hashlib
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial

from sqlalchemy import Connection, Insert, Table, UniqueConstraint, exc

from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._model import Stamp
from coordinator._sql import mysql_tables, mysql_urls
from coordinator._sql.connector import PATIENCE, Connector, Right, entering_of, writers_of
from coordinator._sql.cutoff import Cutoff, on_loop
from coordinator._sql.guard import Guard, guards
from coordinator._sql.mysql_tables import DENIED, FENCED, check_engines, code
from coordinator._sql.schema import Migration, path
from coordinator._sql.statements import FAILURES, Conn, driver_of, reason

GRACE = 1
"""Seconds that an older term's open transactions get before they are ended. MySQL has no less."""
IDLE = 5
"""Seconds for which a frozen process can keep a lock that no successor would come to break."""

_CLASHES = (1020, 1205, 1213)
_REFUSED_IN_XA, _ALREADY_BEGUN = 1399, 1400
_ROLLED_BACK = (_REFUSED_IN_XA, 1305, 1402, 1613, 1614)
_NO_SUCH_SESSION, _NOT_OWNER, _NOT_UNDONE = 1094, 1095, 1196

_STORED = """
    SELECT namespace, election, origin, token, term FROM coordinator_fence
    WHERE namespace = :namespace AND election = :election"""
# One statement, so that a successor that freezes is never left holding the lock. Each assignment
# sees those before it, so the columns that the condition reads come last.
_LATER = "(:adopt OR (origin = :origin AND token < :token))"
_RAISE = f"""
    INSERT INTO coordinator_fence VALUES (:namespace, :election, :origin, :token, :term)
    ON DUPLICATE KEY UPDATE term = IF({_LATER}, :term, term),
    token = IF({_LATER}, GREATEST(token, :token), token), origin = IF(:adopt, :origin, origin)"""
_SETTINGS = """
    SELECT CONCAT('autocommit = ', @@autocommit + 0, ', wait_timeout = ', @@wait_timeout,
                  ', innodb_lock_wait_timeout = ', @@innodb_lock_wait_timeout,
                  ', sql_mode = ', QUOTE(@@sql_mode))"""
_OUR_SETTINGS = "SET autocommit = 1, sql_mode = 'PIPES_AS_CONCAT,STRICT_ALL_TABLES'"
_HAS_TABLE = """
    SELECT 1 FROM information_schema.tables
    WHERE table_schema = DATABASE() AND table_name = :name"""


@dataclass(slots=True)
class _Xa:
    """What a fenced transaction has done to its session."""

    name: str
    """As SQL. It names the XA transaction, and a lock that only this transaction ever takes."""
    locks: tuple[str, ...]
    check: str
    """The right's query. If it finds its row, it gives up the name of those who are entering."""
    settings: str = ""
    """Assignments that put the session back as it was."""
    open: bool = True
    committed: bool = False


class MySqlConnector(Connector):
    dialect = "mysql"
    now = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)"
    skip_locked = "FOR UPDATE SKIP LOCKED"
    upsert = "ON DUPLICATE KEY UPDATE"
    configure = staticmethod(mysql_urls.configure)

    _database: str | None = None

    def begin(self, conn: Connection, guard: Guard) -> None:
        """`enter` begins it, since XA needs no help from the driver."""

    def enter(self, guard: Guard, right: Right) -> None:
        conn = guard.conn
        with self.within(conn, min(PATIENCE, max(1, right.time_left() / 2))):
            xa = self._name(guard, right)
            self._start(conn, xa)
            guard.before_rollback = partial(self._roll_back, conn, xa)
            self._take_named_locks(guard)
            lock = "" if right.locked_last else "LOCK IN SHARE MODE"
            if not self.execute(conn, f"{xa.check} {lock}", **right.params).first():
                raise right.refused()
            if right.locked_last:
                # That read took a snapshot, which would hide what commits before a step's lock.
                for verb in ("END", "ROLLBACK", "START"):
                    self.send(conn, f"XA {verb} {xa.name}")
        guard.intact = partial(self._intact, xa)
        guard.watch()

    def join(self, guard: Guard, right: Right) -> None:
        """Without XA, in which the server would refuse the framework's COMMIT.

        So DDL or a deadlock can drop the row's lock, and `guard.verify` takes it each time.
        """

        def lock(statement: str) -> bool:
            if self.execute(guard.conn, f"{xa.check} LOCK IN SHARE MODE", **right.params).first():
                return True
            self.send(guard.conn, "ROLLBACK")  # The row's lock must not outlast the named ones.
            raise right.refused()

        xa = self._name(guard, right)
        self._take_named_locks(guard)
        guard.intact = lock
        guard.watch()

    def _name(self, guard: Guard, right: Right) -> _Xa:
        def among(writers: str) -> str:
            return f"CONCAT('{self._lock_prefix(guard.conn, writers)}', CONNECTION_ID())"

        name = f"'coordinator.{secrets.token_hex(16)}'"
        xa = guard.receipt = _Xa(name, (name, among(right.writers), FENCED), right.holds)
        if right.entering:
            xa.locks += (entering := among(right.entering),)
            xa.check = right.holds.replace("SELECT 1", f"SELECT RELEASE_LOCK({entering})", 1)
        return xa

    def _take_named_locks(self, guard: Guard) -> None:
        conn, xa = guard.conn, guard.receipt
        guard.restore = partial(self._restore, conn, xa)
        self.send(conn, "DO " + " + ".join(f"GET_LOCK({lock}, 0)" for lock in xa.locks))

    def _start(self, conn: Conn, xa: _Xa) -> None:
        try:
            self.send(conn, f"XA START {xa.name}")
        except exc.DBAPIError as error:
            if code(error) != _ALREADY_BEGUN:
                raise
            raise ConfigError(
                f"a transaction on '{self.name}' had begun before the fence could check it: keep "
                "the engine's listeners from sending BEGIN, or from reading a table"
            ) from error

    def _intact(self, xa: _Xa, statement: str) -> bool:
        if xa.committed:
            raise ConfigError(
                "a commit listener sent a statement, which was refused. On MySQL the transaction "
                f"on '{self.name}' has committed by then: send it inside the block"
            )
        return xa.open

    def leave(self, guard: Guard, right: Right) -> None:
        """This commits, since the server refuses a plain COMMIT. The driver's then does nothing."""
        conn, xa = guard.conn, guard.receipt
        try:
            self._check_rollback_would_work(conn)
            if right.locked_last:
                self._set(conn, xa, f"wait_timeout = {IDLE}")
                if not self.execute(conn, f"{right.holds} FOR UPDATE", **right.params).first():
                    raise right.refused()
            right.leave(self, conn)
            self.send(conn, f"XA END {xa.name}")
        except exc.DBAPIError as error:
            if code(error) in _ROLLED_BACK:
                guard.refuse("a database error was swallowed")
            raise
        guard.committing = True
        self.send(conn, f"XA COMMIT {xa.name} ONE PHASE")
        xa.open, xa.committed = False, True

    def _check_rollback_would_work(self, conn: Conn) -> None:
        """The server warns of any rollback in a transaction that has written to MyISAM."""
        self.send(conn, "SAVEPOINT coordinator")
        self.send(conn, "ROLLBACK TO coordinator")
        if any(number == _NOT_UNDONE for _, number, _ in self.execute(conn, "SHOW WARNINGS")):
            check_engines(self, conn, everywhere=True)  # It may be only a temporary table.

    def _roll_back(self, conn: Conn, xa: _Xa) -> None:
        if xa.open and not (isinstance(conn, Connection) and conn.invalidated):
            xa.open = False
            with suppress(exc.DBAPIError):  # After a deadlock it has ended already.
                self.send(conn, f"XA END {xa.name}")
            self.send(conn, f"XA ROLLBACK {xa.name}")
            if driver_of(conn).get_autocommit():  # Nothing more of the block may commit.
                self._set(conn, xa, "autocommit = 0")

    def limit_lock_waits(self, conn: Conn) -> None:
        self._set(conn, guards[conn].receipt, "innodb_lock_wait_timeout = 10")

    def _set(self, conn: Conn, xa: _Xa, assignment: str) -> None:
        """Change the session until `_restore`."""
        xa.settings = xa.settings or self.send(conn, _SETTINGS)
        self.send(conn, f"SET {assignment}")

    def _restore(self, conn: Conn, xa: _Xa) -> None:
        with self.within(conn):
            self.send(conn, "DO " + " + ".join(f"RELEASE_LOCK({lock})" for lock in xa.locks))
            if xa.settings:
                self.send(conn, f"SET {xa.settings}")

    def committed(self, guard: Guard) -> bool:
        return bool(guard.receipt.committed)

    def landed(self, guard: Guard) -> bool | None:
        if guard.receipt.committed:
            return True
        self.end_remains(guard)  # Or else the commit could still arrive, after the caller looked.
        return None

    def refused_commit(self, error: BaseException) -> bool:
        return bool(code(error) == _REFUSED_IN_XA)

    def passing(self, error: BaseException) -> bool:
        return code(error) in _CLASHES

    def within(self, conn: Conn, seconds: float | None = None) -> AbstractContextManager[None]:
        seconds = PATIENCE if seconds is None else seconds
        if self.aio:
            return on_loop(driver_of(conn).close, seconds)
        if not (guard := guards.get(conn)):
            return nullcontext()
        # The blocking drivers do not show their socket, so the server is asked to close it.
        ask = partial(threading.Thread, target=self.end_remains, args=[guard], daemon=True)
        return Cutoff(lambda: ask(name="coordinator-sql").start(), seconds)

    def end_remains(self, guard: Guard) -> None:
        with suppress(CoordinatorError), self.alone(write=False, spare=True) as other:
            self._kill(other, guard.receipt.name)

    def evict(self, conn: Conn, writers: str) -> None:
        """End the open transactions under a right that has ended, of those that we may see."""
        prefix = self._lock_prefix(conn, writers)
        query = (
            "SELECT id FROM information_schema.processlist "
            "WHERE IS_USED_LOCK(CONCAT(:prefix, id)) IS NOT NULL"
        )
        for (session,) in self.execute(conn, query, prefix=prefix).all():
            self._kill(conn, f"'{prefix}{session:d}'")

    def _kill(self, conn: Conn, lock: str) -> None:
        """By its lock, so that a connection that has gone on to other work is left alone."""
        try:
            self.send(conn, f"KILL IS_USED_LOCK({lock})")
        except exc.DBAPIError as error:
            if code(error) not in (_NO_SUCH_SESSION, _NOT_OWNER):
                raise

    def _lock_prefix(self, conn: Conn, writers: str) -> str:
        """Locks are named across the server, in at most 64 characters."""
        self._database = self._database or self.send(conn, "SELECT DATABASE()")
        return f"co.{hashlib.sha256(f'{self._database}/{writers}'.encode()).hexdigest()[:32]}."

    def raise_fence(self, stamp: Stamp, timeout: float, *, adopt: bool) -> Stamp:
        deadline, params = time.monotonic() + timeout, {**asdict(stamp), "adopt": adopt}
        with self.alone(write=False, spare=True) as conn, self.within(conn, timeout + PATIENCE):
            self.install(conn, "fence")
            self.send(conn, f"SET innodb_lock_wait_timeout = {GRACE}")
            # One who is too late must not make the current leader's writers wait.
            while not (stored := self._stored(conn, stamp)) or adopt or stamp.may_replace(stored):
                late = time.monotonic() >= deadline
                try:
                    self.execute(conn, _RAISE, **params)
                    stored = self._stored(conn, stamp)
                    break
                except exc.DBAPIError as error:
                    if not self.passing(error):
                        raise
                if late:
                    raise Unavailable(
                        f"an open transaction kept the fence of {stamp.election!r} in "
                        f"'{self.name}' from being raised for {timeout:g}s: let all nodes use one "
                        "account, or grant this one PROCESS and CONNECTION_ADMIN"
                    )
                if stored:
                    self.evict(conn, entering_of(stored))
                    self.evict(conn, writers_of(stored))
            # Only now, because a predecessor that is frozen in a step holds locks on our tables.
            self.migrate(conn, "fence")
        assert stored
        return stored

    def _stored(self, conn: Conn, stamp: Stamp) -> Stamp | None:
        row = self.execute(conn, _STORED, **asdict(stamp)).first()
        return Stamp(*row) if row else None

    def _connect(self) -> Connection:
        """The server closes idle connections, and SQLAlchemy then replaces all of the pool's."""
        conn = self.engine.connect()
        try:
            with self.within(conn):
                self.send(conn, "DO 0")
            return conn
        except BaseException as error:
            conn.close()
            if not isinstance(error, FAILURES):
                raise
        return self.engine.connect()

    @contextmanager
    def atomic(self, conn: Connection, *, write: bool) -> Iterator[None]:
        """Writes are one transaction, which locks no gaps and does not outlast a freeze."""
        with self.within(conn) if write else nullcontext():
            settings = self.send(conn, _SETTINGS)
            try:
                self.send(conn, _OUR_SETTINGS + (f", wait_timeout = {IDLE}" if write else ""))
                if write:
                    self.send(conn, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                    self.send(conn, "START TRANSACTION")
                yield
                if write:
                    self.send(conn, "COMMIT")
            except BaseException:
                if not conn.invalidated:
                    self.send(conn, "ROLLBACK")
                raise
            finally:
                if not conn.invalidated:
                    self.send(conn, f"SET {settings}")

    def insert_new(self, table: Table, key: list[str]) -> Insert:
        """A plain one, which raises for a duplicate: INSERT IGNORE would also hide bad values."""
        uniques = [each.columns for each in table.constraints if isinstance(each, UniqueConstraint)]
        uniques += [table.primary_key.columns, *(i.columns for i in table.indexes if i.unique)]
        if not any(columns and set(columns.keys()) <= set(key) for columns in uniques):
            raise ConfigError(
                f"{', '.join(key)} can match several rows of {table.name}: name the row by its "
                "primary key, or by other unique columns"
            )
        return table.insert()

    def storable(self, words: str) -> str:
        return words.encode("ascii", "backslashreplace").decode()  # A connection may be latin1.

    def install(self, conn: Conn, part: str) -> None:
        super().install(conn, part)
        check_engines(self, conn)

    def has_table(self, conn: Conn, table: str) -> bool:
        return self.execute(conn, _HAS_TABLE, name=table).first() is not None

    def may_use(self, conn: Conn, table: str, privileges: str) -> bool:
        return mysql_tables.may_use(self, conn, table, privileges)

    def create(self, conn: Conn, part: str) -> None:
        try:
            mysql_tables.run_file(self, conn, part)
        except exc.DBAPIError as error:
            if code(error) not in DENIED:
                raise
            raise ConfigError(
                f"cannot create the coordinator tables in '{self.name}' ({reason(error)}): "
                f"grant CREATE, or apply {path(self.dialect, part)} by hand"
            ) from error

    def apply(self, conn: Conn, migration: Migration) -> None:
        self.send(conn, "SET lock_wait_timeout = 2")  # Every step queues behind one that waits.
        mysql_tables.run_file(self, conn, migration.file)

    def protect(self, table: str | Table, on: bool) -> None:
        self.prepare("fence")
        with self.alone(write=False, spare=True) as conn:
            if on:
                check_engines(self, conn)
            self.send(conn, "SET lock_wait_timeout = 10")
            mysql_tables.protect(self, conn, table, on)

    def explain(self, error: BaseException) -> CoordinatorError:
        if code(error) in DENIED:
            return ConfigError(f"'{self.name}' refused a statement: {reason(error)}")
        return super().explain(error)
