"""Effects that commit once for an idempotency key, from any process."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from sqlalchemy import exc

from coordinator._errors import ConfigError, StaleToken, Unavailable
from coordinator._model import to_json
from coordinator._runtime.events import report
from coordinator._sql.connector import Connector, Right
from coordinator._sql.guard import enclosing
from coordinator._sql.statements import Conn, reason
from coordinator._steps.passes import RETENTION_MS, drops_writes
from coordinator._steps.sql_store import PRUNE_BATCH, PRUNE_EVERY, perform

MIGRATION = "once_for"
CLAIM_TRIES = 3

# The row stays locked until the effect commits, so a second caller waits and then reads its value.
_CLAIM = """
    INSERT INTO coordinator_once (name, calls, done_at) VALUES (:name, 1, {now})
    {upsert} calls = coordinator_once.calls + 1"""
_OLDEST = """
    SELECT name, done_at FROM coordinator_once WHERE done_at < {now} - :retention
    ORDER BY done_at LIMIT :batch"""


class NoTerm(Right):
    """The right of a process that does not lead. It never ends, and opens protected tables."""

    holds = "SELECT 1 FROM coordinator_format"
    enter = "SELECT set_config('coordinator.fenced', CAST(pg_current_xact_id() AS text), true)"

    def __init__(self) -> None:
        self.params = {}

    def check(self) -> None:
        pass

    def refused(self) -> StaleToken:
        return StaleToken("the table coordinator_format is empty: insert the version 1 again")

    def drops_writes(self) -> bool:
        return drops_writes(None)


class _Dropped(Exception):
    """Rolls back an undo replay's effect."""


class SqlKeys:
    def __init__(self, fenced: Callable[[Connector, Right], AbstractContextManager[Conn]]) -> None:
        self._fenced = fenced
        self._next_prune = 0.0

    def once(self, db: Connector, right: Right, key: str, fn: Callable[..., Any]) -> Any:
        if not enclosing(db.identity):  # Or else the transaction is about to be refused.
            db.prepare("fence")
            if not db.migrated(MIGRATION):
                raise ConfigError(f"once_for cannot be used, because {db.missing(MIGRATION)}")
            self._prune(db)
        for _ in range(CLAIM_TRIES):
            claimed = False
            try:
                with suppress(_Dropped), self._fenced(db, right) as conn:
                    text, claimed = self._claim(db, conn, key), True
                    if not text:
                        text = to_json(perform(db, fn, conn), f"the value for key {key!r}")
                        keep = "UPDATE coordinator_once SET value = :text WHERE name = :name"
                        db.execute(conn, keep, name=key, text=text)
                    if right.drops_writes():
                        raise _Dropped
                return json.loads(text)
            except exc.DBAPIError as error:
                if claimed or not db.passing(error):
                    raise
        raise Unavailable(
            f"another process is still at work on key {key!r} in '{db.name}', and nothing was "
            "written: try again later"
        )

    def _claim(self, db: Connector, conn: Conn, key: str) -> str:
        """The key's stored value, which is empty if this transaction is the first."""
        db.limit_lock_waits(conn)
        db.execute(conn, _CLAIM.replace("{upsert}", db.upsert.format(key="name")), name=key)
        query = "SELECT value FROM coordinator_once WHERE name = :name"
        return db.execute(conn, query, name=key).scalar() or ""

    def _prune(self, db: Connector) -> None:
        if time.monotonic() < self._next_prune:
            return
        self._next_prune = time.monotonic() + PRUNE_EVERY
        try:
            with self._fenced(db, NoTerm()) as conn:
                db.limit_lock_waits(conn)
                old = db.execute(conn, _OLDEST, retention=RETENTION_MS, batch=PRUNE_BATCH).all()
                for name, done_at in old:  # One by one: MySQL would lock the gaps of a range.
                    forget = "DELETE FROM coordinator_once WHERE name = :name AND done_at = :at"
                    db.execute(conn, forget, name=name, at=done_at)
            if len(old) == PRUNE_BATCH:
                self._next_prune = 0.0
        except exc.DBAPIError as error:
            report(logging.WARNING, "keys not pruned", {"error": reason(error)})
