"""The queue on PostgreSQL.

Our own statements each commit by themselves, so that a frozen worker holds no lock, or on pg8000
only for seconds. Whatever must be atomic is therefore one statement, or one call of a function in
ddl/postgresql/.
"""

import asyncio
import json
import selectors
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, TwoPhaseTransaction

from coordinator._sql.postgresql import PostgresConnector
from coordinator._sql.statements import driver_of
from coordinator.queue._tables import (
    CANCELLABLE,
    CANCELLED,
    HELD,
    Claimed,
    DueSchedule,
    Move,
    Outgoing,
    Place,
    Tables,
)

CHANNEL = "coordinator_queue"
LISTEN_STEP = 0.25
"""Seconds between a listener's looks at whether its worker has ended."""

_HOME = "SELECT concat(current_database(), '/', CAST(to_regclass('coordinator_message') AS oid))"
_HELD_ARRAYS = "CAST(CAST(:ids AS text) AS bigint[]), CAST(CAST(:tokens AS text) AS bigint[])"
_EVICT = f"""
    SELECT coordinator_evict(coordinator_message_lock(id))
    FROM (SELECT id FROM coordinator_message WHERE {HELD} FOR SHARE SKIP LOCKED) AS ours"""
# Transactions that notify commit one at a time, across the whole server. So listeners share a
# lock, and a send notifies only if it finds that lock taken.
_LISTENING = "hashtextextended('listen/' || CAST(:queue AS text), 0)"
_NOTIFY = f"""
    CASE WHEN pg_try_advisory_lock({_LISTENING}) THEN pg_advisory_unlock({_LISTENING})
         ELSE CAST(pg_notify('{CHANNEL}', queue) AS text) = '' END"""


class PostgresTables(Tables):
    db: PostgresConnector

    def is_home(self) -> bool:
        self.db.prepare("queue")
        with self.db.alone(spare=True) as conn:
            home = self.db.execute(conn, _HOME).scalar()
        # A tenant's search_path may hide our table, but must not show another in its place.
        theirs = self.db.send(self.conn, _HOME)
        return theirs in (home, home.rstrip("0123456789")) and self.execute(_HOME).scalar() == home

    def evict(self, id: int, token: int) -> None:
        assert isinstance(self.conn, Connection)
        self.db.evict(self.conn, _EVICT, id=id, token=token)

    def leave(self, id: int, token: int, *, finished: bool) -> str | None:
        return f"CALL coordinator_leave_message({id:d}, {token:d}, {finished})"

    def send(self, message: Outgoing) -> bool:
        insert = self._insert(message)
        if message.key is not None:
            insert = f"WITH fresh AS ({self._claim_key()}) {insert} FROM fresh"
        # The server refuses to prepare a transaction that has notified.
        two_phase = isinstance(self.conn, Connection) and isinstance(
            self.conn.get_transaction(), TwoPhaseTransaction
        )
        wake = "1" if message.at or message.delay or two_phase else _NOTIFY
        return bool(self.execute(f"{insert} RETURNING {wake}", **message._asdict()).all())

    def cancel(self, key: str) -> Sequence[tuple[int, int, bool]]:
        statement = f"""
            WITH gone AS (
                DELETE FROM coordinator_message AS m WHERE {CANCELLABLE} RETURNING {CANCELLED}
            ), freed AS (
                DELETE FROM coordinator_message_key
                WHERE queue = :queue AND key = :key AND EXISTS (SELECT FROM gone)
            ) SELECT * FROM gone"""
        return list(self.execute(statement, key=key).all())

    def claim(self, token: int, ms: int, most: int, after: Place) -> tuple[list[Claimed], bool]:
        params = {"token": token, "ms": ms, "time": after[0], "id": after[1]}
        if self.migrated:
            call = "SELECT coordinator_claim(:queue, :token, :ms, :most, :time, :id)"
            more, rows = json.loads(self.execute(call, most=most, **params).scalar())
            return [Claimed(*row) for row in rows], more
        call = "SELECT coordinator_receive(:queue, :token, :ms, :time, :id)"
        if not (found := self.execute(call, **params).scalar()):
            return [], False
        row = json.loads(found)
        return [Claimed(*row)._replace(has_error=row[-1] is not None)], True

    def finish(self, held: Mapping[int, int]) -> Collection[int]:
        if not self.migrated:
            return super().finish(held)
        call = f"SELECT coordinator_finish({_HELD_ARRAYS})"
        return {id for (id,) in self.execute(call, ids=_array(held), tokens=_array(held.values()))}

    def renew(self, held: Mapping[int, int], ms: int) -> None:
        if not self.migrated:
            return super().renew(held, ms)
        call = f"SELECT coordinator_renew({_HELD_ARRAYS}, {{now}} + :ms) IS NULL"
        self.execute(call, ids=_array(held), tokens=_array(held.values()), ms=ms)

    def due_schedules(self, most: int) -> tuple[int, int | None, list[DueSchedule]]:
        call = "SELECT coordinator_due_schedules(:queue, :most)"
        now, earliest, rows = json.loads(self.execute(call, most=most).scalar())
        return now, earliest, [DueSchedule(*row) for row in rows]

    def send_slots(self, moves: Sequence[Move]) -> None:
        call = "SELECT coordinator_send_slots(:queue, CAST(CAST(:moves AS text) AS json)) IS NULL"
        self.execute(call, moves=json.dumps(list(map(asdict, moves)), ensure_ascii=False))

    def listen(self, wake: Callable[[], None], ended: Callable[[], bool]) -> None:
        driver, kind = driver_of(self.conn), self.db.engine.driver
        if kind == "pg8000":  # It cannot wait for a notification.
            return
        # A pooler such as PgBouncer gives out a process id of its own. LISTEN there would stay on
        # a connection that other clients use next.
        pid = driver.get_server_pid() if kind == "asyncpg" else driver.info.backend_pid
        if self.execute("SELECT pg_backend_pid()").scalar() != pid:
            return

        def hear(queue: str) -> None:
            if queue == self.queue:
                wake()

        if kind == "asyncpg":
            self.db.call(driver.add_listener, CHANNEL, lambda *args: hear(args[-1]))
        else:
            self.execute(f"LISTEN {CHANNEL}")
        self.execute(f"SELECT pg_advisory_lock_shared({_LISTENING}) IS NULL")
        wait = _WAITS[kind, self.db.aio]
        while not ended():
            self.db.call(wait, driver, hear)


def _array(numbers: Iterable[int]) -> str:
    """As text, which every driver passes alike."""
    return "{" + ",".join(map(str, numbers)) + "}"


def _wait_psycopg(driver: Any, hear: Callable[[str], None]) -> None:
    for notification in driver.notifies(timeout=LISTEN_STEP):
        hear(notification.payload)


async def _wait_psycopg_async(driver: Any, hear: Callable[[str], None]) -> None:
    async for notification in driver.notifies(timeout=LISTEN_STEP):
        hear(notification.payload)


def _wait_psycopg2(driver: Any, hear: Callable[[str], None]) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(driver, selectors.EVENT_READ)
        selector.select(LISTEN_STEP)
    driver.poll()
    while driver.notifies:
        hear(driver.notifies.pop().payload)


async def _wait_asyncpg(driver: Any, hear: Callable[[str], None]) -> None:
    await asyncio.sleep(LISTEN_STEP)  # The driver calls `hear` itself.
    if driver.is_closed():
        raise ConnectionError("the connection was closed")


_WAITS: dict[tuple[str, bool], Callable[[Any, Callable[[str], None]], object]] = {
    ("psycopg", False): _wait_psycopg,
    ("psycopg", True): _wait_psycopg_async,
    ("psycopg2", False): _wait_psycopg2,
    ("asyncpg", True): _wait_asyncpg,
}
