"""The connection that users are given: it lives for one transaction, and cannot end it.

A fence is checked once, at the start, and holds by locks that last until the transaction ends. So
whatever followed a commit or a rollback in mid-job would be unfenced.
"""

import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from operator import attrgetter
from typing import Any, NoReturn

from sqlalchemy import Connection, Engine, TextClause

from coordinator._errors import ConfigError

_OPAQUE = re.compile(
    r"""--[^\n\r]* | /\*.*?\*/ | "[^"]*" | (?<![\w$])E'(?:[^'\\]|\\.|'')*' | '[^']*'
    | (?<![\w$])(\$(?:[^\W\d]\w*)?\$).*?\1""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_ENDING = re.compile(
    r"\s*(?:COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!(?:\s+\w+)?\s+TO\b))\b", re.IGNORECASE
)
_SUSPECT = re.compile(r"\b(?:COMMIT|END|ABORT|PREPARE|ROLLBACK)\b", re.IGNORECASE)
_BODY = re.compile(
    r"(\bCREATE\b[^;]*?\b(?:TRIGGER|FUNCTION|PROCEDURE)\b[^;]*?)\bBEGIN\b.*?;\s*END\b",
    re.DOTALL | re.IGNORECASE,
)

_WATCHING = attrgetter("watching")
_open: ContextVar[tuple["Guarded", ...]] = ContextVar("coordinator_transactions", default=())


class Guarded(Connection):
    watching = False
    broken: str | None = None
    """What the user's code did that keeps this transaction from committing."""
    intact: Callable[[], bool]
    """Whether the driver is still in the transaction, which can end behind SQLAlchemy."""
    receipt: Any
    """What the database can be asked about, should the reply to COMMIT be lost."""

    def __init__(self, engine: Engine, identity: object) -> None:
        self.identity = identity
        self.pid = os.getpid()
        Connection.__init__(self, engine)
        self._muted = mute_error_listeners(self)

    def watch(self) -> None:
        """Hand the connection to the user's code."""
        self._root = self.get_transaction()
        pooled: Any = self.connection
        # Both `tx.commit()` and `tx.connection.commit()` end here, on this checkout's own proxy.
        pooled.commit = lambda: self.refuse("commit() was called")
        pooled.close = self.close
        self._pooled = pooled
        if self._muted:
            self.execution_options(skip_user_error_events=False)
        self.watching = True
        _open.set((*filter(_WATCHING, _open.get()), self))

    def unwatch(self) -> None:
        self.watching = False
        del self._pooled.commit, self._pooled.close
        if self._muted:
            mute_error_listeners(self)

    def commit_with(self, finish: Callable[[], object]) -> None:
        """Commit by `finish`, in the driver's place, so that the engine's listeners come first."""
        self._pooled.commit = finish
        try:
            self.commit()
        finally:
            del self._pooled.commit  # Whoever keeps the proxy must not commit the pool's next user.

    def close(self) -> None:
        if self.watching:
            self.refuse("close() was called")
        self._root = None  # It refers to us, and a cycle would be left to the garbage collector.
        Connection.close(self)

    def execute(
        self, statement: Any, parameters: Any = None, *, execution_options: Any = None
    ) -> Any:
        self._screen(statement)
        return Connection.execute(self, statement, parameters, execution_options=execution_options)

    def scalar(self, statement: Any, *args: Any, **named: Any) -> Any:
        self._screen(statement)
        return super().scalar(statement, *args, **named)

    def exec_driver_sql(self, statement: str, *args: Any, **named: Any) -> Any:
        self._screen(statement)
        return super().exec_driver_sql(statement, *args, **named)

    def _screen(self, statement: object) -> None:
        if self.watching:
            self.verify()
            sql = statement.text if isinstance(statement, TextClause) else statement
            if isinstance(sql, str) and (_remembered if len(sql) < 2000 else ends_transaction)(sql):
                self.refuse("COMMIT or ROLLBACK was sent")

    def verify(self) -> None:
        """Raise unless this is still the transaction in which the fence was checked."""
        if self.pid != os.getpid():
            self.refuse("the process forked")
        if self.broken or not (self._root and self._root.is_active):
            self.refuse("a rollback happened")
        if not self.invalidated and not self.intact():
            self.refuse("a rollback happened")

    def refuse(self, what: str) -> NoReturn:
        self.broken = self.broken or what
        raise misuse(self.broken)


def mute_error_listeners(conn: Connection) -> bool:
    """Only the driver's own errors tell what became of our statements, and a `handle_error`
    listener may replace them. Returns whether there is such a listener.
    """
    if not conn.dialect.dispatch.handle_error:
        return False
    conn.execution_options(skip_user_error_events=True)
    return True


def misuse(what: str) -> ConfigError:
    return ConfigError(
        f"{what} inside a fenced transaction, so none of it is committed. It commits when its "
        "block ends: open one block for each commit, raise to roll back, and use "
        "tx.begin_nested() around a statement that may fail"
    )


def enclosing(identity: object) -> Guarded | None:
    """The fenced transaction on that database that the caller is inside, if any."""
    for conn in _open.get():
        if conn.watching and conn.identity == identity and conn.pid == os.getpid():
            return conn
    return None


def ends_transaction(sql: str) -> bool:
    if not _SUSPECT.search(sql):
        return False
    code = _BODY.sub(r"\1", _OPAQUE.sub(" ", sql))
    return any(map(_ENDING.match, code.split(";")))


_remembered = lru_cache(maxsize=512)(ends_transaction)
