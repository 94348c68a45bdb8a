"""One connection to MySQL or MariaDB. asyncmy and its exceptions go no further than this file."""

import asyncio
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from coordinator import ConfigError, CoordinatorError, Unavailable
from coordinator.backend import Address, Endpoint, how_to_install, printable
from coordinator_backends._pool import ClosedWhileIdle
from coordinator_backends._tls import Tls, refusal
from coordinator_backends.sql import _mysql_tables, _tables
from coordinator_backends.sql._backend import NoTables, Rows

try:
    import asyncmy
    from asyncmy.constants import CLIENT
    from asyncmy.errors import MySQLError
except ImportError as error:
    raise ConfigError(f"a MySQL store needs asyncmy: {how_to_install('mysql')}") from error

# Whatever the server's defaults: the standard's quotes and ||, names that keep their case, and
# statements that see what the last holder of a lock wrote.
_SESSION = (
    "SET NAMES ascii COLLATE ascii_bin",
    """SET sql_mode = 'ANSI_QUOTES,PIPES_AS_CONCAT,STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION',
    innodb_lock_wait_timeout = 10, lock_wait_timeout = 10, foreign_key_checks = 1,
    completion_type = 0, sql_safe_updates = 0, sql_select_limit = 18446744073709551615""",
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
)
_ENGINES = """SELECT table_name, engine FROM information_schema.tables
    WHERE table_schema = DATABASE() AND table_name LIKE 'coordinator_store_%'"""

# A statement that fails ends the message and leaves the transaction open. Should we freeze just
# then, the server closes the connection after these seconds, and so frees the namespace.
_BEGIN = ("SET wait_timeout = 2", "START TRANSACTION")
_END = ("COMMIT", "SET wait_timeout = @@global.wait_timeout")

_NO_SUCH_TABLE, _DEADLOCK = 1146, 1213
_DEADLOCK_TRIES = 10
_SURELY_OPEN = 0.5
"""Seconds for which no `wait_timeout` can have closed an idle connection."""

_LOGIN = "check the user and the password, and whether the account demands TLS"
_ADVICE = {
    1044: "check the database's name, and that the user has rights in it",
    1045: _LOGIN,
    1049: "check the database's name",
    1130: "make an account for this host",
    1142: "the user needs SELECT, INSERT, UPDATE and DELETE on the tables coordinator_store_*, "
    "and CREATE and REFERENCES to make them",
    1153: "set max_allowed_packet to 4M or more",
    1665: "set binlog_format to ROW or MIXED",
    1698: _LOGIN,
    2059: "give the account another authentication plugin",
    3159: "add tls=true or ca= to the URL",
}


class Deadlock(Unavailable):
    """The server rolled the whole transaction back."""


def _cancel(task: "asyncio.Future[Any]") -> None:
    """Again until it ends: the driver uses `wait_for`, which in Python 3.11 can lose a cancel."""
    if task.cancel():
        task.get_loop().call_later(0.01, _cancel, task)


class Connection:
    def __init__(self, raw: asyncmy.Connection, name: str) -> None:
        self._raw, self._name = raw, name
        self._answered = time.monotonic()

    @classmethod
    async def open(cls, address: Address, endpoint: Endpoint, tls: Tls | None) -> Self:
        """An endpoint without a port is a Unix socket."""
        raw = asyncmy.Connection(  # type: ignore[no-untyped-call]
            host=endpoint.host,
            port=endpoint.port,
            unix_socket=None if endpoint.port else endpoint.host,
            user=address.user,
            password=(await asyncio.to_thread(address.password) or "").encode(),
            database=address.path,
            ssl=await asyncio.to_thread(tls.context) if tls else None,
            allow_public_key_retrieval=True,  # how MySQL 8 takes a password without TLS
            client_flag=CLIENT.FOUND_ROWS,
            autocommit=True,
            program_name="coordinator",
        )
        self = cls(raw, f"MySQL at {endpoint if endpoint.port else endpoint.host}")
        connecting = asyncio.ensure_future(raw.connect())
        try:
            await asyncio.shield(connecting)
            await self._check_server()
        except BaseException as error:
            _cancel(connecting)
            raw.close()
            if isinstance(error, MySQLError):
                raise self._explain(error) from None
            raise
        return self

    async def _check_server(self) -> None:
        await self.send(_SESSION)
        (engines,) = await self.select([_ENGINES])
        for table, engine in engines:
            if engine not in ("InnoDB", None):  # None while it is being made
                raise ConfigError(
                    f"table {table} of {self._name} is {engine}, which has no transactions: "
                    f"run ALTER TABLE {table} ENGINE=InnoDB"
                )
        for (version,) in (await self.select([_tables.READ_FORMAT]))[0]:
            _tables.check_format(version, self._name)

    async def check_open(self) -> None:
        if time.monotonic() - self._answered > _SURELY_OPEN:
            try:
                await self.send(["DO 0"])
            except Unavailable:
                raise ClosedWhileIdle(f"{self._name} closed the connection") from None

    async def select(self, queries: Sequence[str]) -> list[Rows]:
        """A replica answers from the past, and this server may have become one."""
        try:
            ((read_only,),), *answers = await self.send(["SELECT @@read_only + 0", *queries])
        except NoTables:
            return [[] for _ in queries]
        if read_only:
            raise Unavailable(f"{self._name} is read-only: the URL must lead to the primary")
        return answers

    async def transact(self, script: Sequence[str]) -> bool:
        """Run a script as one transaction, and say whether its last statement changed a row."""
        for _ in range(_DEADLOCK_TRIES):
            with suppress(Deadlock):
                try:
                    return await self._transact(script)
                except NoTables:
                    await self.send(["ROLLBACK", *_mysql_tables.CREATE])
        return await self._transact(script)

    async def _transact(self, script: Sequence[str]) -> bool:
        answers = await self.send([*_BEGIN, *script, *_END])
        return bool(answers[-len(_END) - 1][0][0])

    async def send(self, statements: Sequence[str]) -> list[Rows]:
        """Each statement gives its rows, or else one row: its row count.

        They travel as one message, which the server starts only once it has all of it.
        """
        answers: list[Rows] = []
        try:
            cursor = self._raw.cursor()
            await cursor.execute(";\n".join(statements))
            for _ in statements:
                has_rows = cursor.description is not None
                answers.append(list(await cursor.fetchall()) if has_rows else [(cursor.rowcount,)])
                await cursor.nextset()
        except (MySQLError, OSError) as error:
            raise self._explain(error) from None
        self._answered = time.monotonic()
        return answers

    async def close(self) -> None:
        self._raw.close()

    def _explain(self, error: Exception) -> CoordinatorError:
        code, *_, text = error.args if len(error.args) > 1 else (0, error)
        words = printable(str(text))
        if isinstance(cause := error.__cause__, ssl.SSLError) and (problem := refusal(cause)):
            return ConfigError(f"cannot connect to {self._name}: {problem}")
        if code in _ADVICE:
            return ConfigError(f"{self._name} refused ({words}): {_ADVICE[code]}")
        kind = {_NO_SUCH_TABLE: NoTables, _DEADLOCK: Deadlock}.get(code, Unavailable)
        return kind(f"{self._name} failed: {words}")
