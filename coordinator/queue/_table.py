"""What a queue does to its table. Every change of holder gives the message a new token."""

import json
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from weakref import WeakSet

from sqlalchemy import Connection

from coordinator._errors import ConfigError
from coordinator._model import Duration, check_name, seconds, to_datetime, to_json
from coordinator.fences._database import Database, Source
from coordinator.fences._engines import file_of
from coordinator.fences._ledger import RUN, SqlLedger, check_label
from coordinator.fences._link import Link
from coordinator.fences._postgres import PostgresLink
from coordinator.fences._transaction import fenced
from coordinator.fences._wire import literal
from coordinator.queue._delivery import HELD, Delivery, Holding, report, steps_of

KEY_RETENTION_MS = 7 * 86_400_000
MAX_ATTEMPTS = 1000
MAX_LISTED = 10_000
PRUNE_BATCH, PRUNE_EVERY = 1000, 60.0
FIRST_POLL, SLOWEST_POLL = 0.01, 0.25
REWIND_EVERY = 0.1
"""Seconds at most that later messages overtake one whose send committed late."""

_NOWHERE = ("", 0.0)
_decode = json.JSONDecoder().raw_decode  # Cheaper than `loads`, and the text is the server's.
_COLUMNS = "id, key, body, sent_at, attempt, error"
_INSERT = """
    INSERT INTO coordinator_message (queue, key, body, sent_at, visible_at)
    SELECT CAST(:queue AS text), CAST(:key AS text), CAST(:body AS text), {now}, {now}"""
_CLAIM_KEY = """
    INSERT INTO coordinator_message_key AS k (queue, key, sent_at) VALUES (:queue, :key, {now})
    ON CONFLICT (queue, key) DO UPDATE SET sent_at = excluded.sent_at
    WHERE k.sent_at < excluded.sent_at - :retention RETURNING 1"""
_PRUNE_KEYS = """
    DELETE FROM coordinator_message_key WHERE queue = :queue AND key IN (
        SELECT key FROM coordinator_message_key WHERE queue = :queue
        AND sent_at < {now} - :retention ORDER BY sent_at LIMIT :batch {skip_locked})"""
_RECEIVE_SQLITE = f"""
    UPDATE coordinator_message
    SET visible_at = {{now}} + :ms, attempt = attempt + 1, token = :token WHERE id = (
        SELECT id FROM coordinator_message WHERE queue = :queue AND visible_at <= {{now}}
        ORDER BY visible_at, id LIMIT 1
    ) RETURNING {_COLUMNS}"""
_EVICT = f"""
    SELECT coordinator_evict(coordinator_message_lock(id))
    FROM (SELECT id FROM coordinator_message WHERE {HELD} FOR SHARE SKIP LOCKED) AS ours"""
# The steps of message `m` that await their undo. It names their run as `steps_of` does.
_STANDING = """
    s.owner = 'queue:' || m.queue AND s.run = m.id || '@' || m.sent_at
    AND s.undoable AND NOT s.undone"""
# The second kind has used its attempts, and no receiver has come across it since. While it has
# steps to undo it is still a handler's, or else discarding it would drop them unreported.
_DEAD = f"""
    queue = :queue AND (visible_at IS NULL OR (attempt >= :attempts AND visible_at <= {{now}}
        AND NOT EXISTS (SELECT 1 FROM coordinator_step AS s WHERE {_STANDING})))"""
_HOME = "SELECT current_database(), CAST(to_regclass('coordinator_message') AS oid)"


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A message that has used up its attempts."""

    id: int
    key: str | None
    body: Any
    sent_at: datetime
    error: str | None
    """What its handler last raised, and any step that could not be undone."""


class QueueTable:
    def __init__(self, source: Source, name: str, visibility: Duration, attempts: int) -> None:
        self.name = check_name(name, "queue")
        self.visibility = seconds(visibility, "visibility")
        self.attempts = _count(attempts, "attempts", MAX_ATTEMPTS)
        self.database = Database(source)
        self._same_database: WeakSet[object] = WeakSet()
        self._next_prune = 0.0
        self._place = _NOWHERE

    def send(self, link: Link, body: Any, key: str | None) -> bool:
        params = self._outgoing(body, key)
        link.prepare("queue")
        with link.alone() as conn:
            return self._insert(link, conn, params)

    def send_in(self, link: Link, tx: Connection, body: Any, key: str | None) -> bool:
        params = self._outgoing(body, key)
        if tx.engine.pool not in self._same_database:
            if not self._is_home(link, tx):
                raise ConfigError(
                    f"`tx` is not a transaction on '{link.name}', where queue {self.name!r} "
                    "lives: keep the queue in the fenced database, or send without `tx`"
                )
            self._same_database.add(tx.engine.pool)
        if link.dialect == "sqlite":
            link.install(tx, "queue")  # No other connection can write while `tx` is open.
        return self._insert(link, tx, params)

    def _is_home(self, link: Link, tx: Connection) -> bool:
        if self.database.path or tx.dialect.name != link.dialect:
            return file_of(tx.engine.url) == self.database.path
        link.prepare("queue")
        with link.alone(spare=True) as conn:
            return bool(link.execute(conn, _HOME).one() == link.execute(tx, _HOME).one())

    def _outgoing(self, body: Any, key: str | None) -> dict[str, Any]:
        if key is not None:
            check_label(key, "message key")
        text = to_json(body, f"the body of a message for queue {self.name!r}")
        return {"queue": self.name, "key": key, "body": text, "retention": KEY_RETENTION_MS}

    def _insert(self, link: Link, conn: Connection, params: dict[str, Any]) -> bool:
        insert = _INSERT
        if params["key"] is not None:
            if link.dialect == "postgresql":
                insert = f"WITH fresh AS ({_CLAIM_KEY}) {_INSERT} FROM fresh"
            elif not link.execute(conn, _CLAIM_KEY, **params).all():
                return False
        return bool(link.execute(conn, insert, **params).rowcount)

    def receive(self, link: Link, wait: Duration, *, spent: bool = False) -> Delivery | None:
        """The next delivery. With `spent` it may be one past the attempts, only for undoing."""
        deadline = time.monotonic() + seconds(wait, "wait", zero=True)
        link.prepare("queue")
        pause = FIRST_POLL
        while True:
            if delivery := self._take(link):
                if spent or delivery.attempt <= self.attempts:
                    return delivery
                self.bury(link, delivery, self._left_standing(link, delivery))
            elif (left := deadline - time.monotonic()) > 0:
                link.sleep(min(pause, left))
                pause = min(2 * pause, SLOWEST_POLL)
            else:
                return None

    def _take(self, link: Link) -> Delivery | None:
        if time.monotonic() >= self._next_prune:
            self._prune_keys(link)
        token, ms = _new_token(), round(self.visibility * 1000)
        row: Sequence[Any] | None
        if isinstance(link, PostgresLink):
            row = self._take_postgresql(link, token, ms)
        else:
            with link.alone() as conn:
                params = {"queue": self.name, "token": token, "ms": ms}
                row = link.execute(conn, _RECEIVE_SQLITE, **params).first()
        if not row:
            return None
        id, key, body, sent_at, attempt, error = row
        again = attempt > 1 or error is not None  # One that was resent keeps an error.
        # An earlier holder can commit nothing now, but it may be frozen on rows that we need.
        if again and isinstance(link, PostgresLink):
            with link.alone(spare=True) as conn:
                link.evict(conn, _EVICT, id=id, token=token)
        return Delivery(self, id, token, key, body, sent_at, attempt, again)

    def _take_postgresql(self, link: PostgresLink, token: int, ms: int) -> Sequence[Any] | None:
        """Until a vacuum, the head of the index is all deleted messages. So a busy receiver goes
        on from its last one, and looks from the start now and then, and before it finds nothing.
        """
        call = f"SELECT coordinator_receive({literal(self.name)}, {token:d}, {ms:d}, "
        now, (place, until) = time.monotonic(), self._place
        if not (now < until and (found := link.ask(f"{call}{place})"))):
            found, until = link.ask(f"{call}-1, 0)"), now + REWIND_EVERY
        if not found:
            self._place = _NOWHERE
            return None
        visible_at, id, key, body, sent_at, attempt, error = _decode(found)[0]
        # A place carries its own expiry, so that a slow receiver cannot undo another's rewind.
        self._place = f"{visible_at:d}, {id:d}", until
        return id, key, body, sent_at, attempt + 1, error

    def _prune_keys(self, link: Link) -> None:
        params = {"queue": self.name, "retention": KEY_RETENTION_MS, "batch": PRUNE_BATCH}
        with link.alone() as conn:
            if link.execute(conn, _PRUNE_KEYS, **params).rowcount < PRUNE_BATCH:
                self._next_prune = time.monotonic() + PRUNE_EVERY

    def note(self, link: Link, delivery: Delivery, error: str) -> None:
        with link.alone() as conn:
            statement = f"UPDATE coordinator_message SET error = :error WHERE {HELD}"
            link.execute(conn, statement, error=error, id=delivery.id, token=delivery.token)

    def _left_standing(self, link: Link, delivery: Delivery) -> list[str]:
        query = (
            "SELECT step FROM coordinator_message AS m, coordinator_step AS s "
            f"WHERE id = :id AND {_STANDING} ORDER BY turn DESC"
        )
        with link.alone(write=False) as conn:
            steps = link.execute(conn, query, id=delivery.id).scalars().all()
        return [f"step {step!r} was not undone: receive() has no handler" for step in steps]

    def bury(self, link: Link, delivery: Delivery, problems: list[str]) -> None:
        about = {"queue": self.name, "message": delivery.id}
        for problem in problems:
            report(logging.ERROR, "undo failed", {**about, "problem": problem})
        statement = (
            "UPDATE coordinator_message SET visible_at = NULL, token = 0, "
            "error = coalesce(error, 'not deleted in time') || :problems "
            f"WHERE {HELD} RETURNING error"
        )
        held = {"id": delivery.id, "token": delivery.token}
        appended = "".join(f"; {problem}" for problem in problems)
        with link.alone() as conn:
            rows = link.execute(conn, statement, problems=appended, **held).all()
        for (error,) in rows:
            report(logging.ERROR, "dead letter", {**about, "error": error})

    def dead_letters(self, link: Link, limit: int, after: int) -> list[DeadLetter]:
        params = {"limit": _count(limit, "limit", MAX_LISTED), "after": _id(after)}
        link.prepare("queue")
        query = (
            f"SELECT {_COLUMNS} FROM coordinator_message AS m WHERE {_DEAD} AND id > :after "
            "ORDER BY id LIMIT :limit"
        )
        with link.alone(write=False) as conn:
            rows = link.execute(conn, query, queue=self.name, attempts=self.attempts, **params)
            return [
                DeadLetter(id, key, json.loads(body), to_datetime(sent_at), error)
                for id, key, body, sent_at, _, error in rows
            ]

    def claim_dead(self, link: Link, letter: DeadLetter | int) -> Delivery | None:
        """Take a dead letter's token, and leave it a dead letter until that token is used."""
        id, token = _id(letter.id if isinstance(letter, DeadLetter) else letter), _new_token()
        link.prepare("queue")
        statement = (
            "UPDATE coordinator_message AS m SET visible_at = NULL, token = :token "
            f"WHERE id = :id AND {_DEAD} RETURNING key, body, sent_at, attempt"
        )
        params = {"queue": self.name, "attempts": self.attempts, "id": id, "token": token}
        with link.alone() as conn:
            rows = link.execute(conn, statement, **params).all()
            if rows and isinstance(link, PostgresLink):
                link.evict(conn, _EVICT, id=id, token=token)
        if not rows:
            return None
        key, body, sent_at, attempt = rows[0]
        return Delivery(self, id, token, key, body, sent_at, attempt, may_have_steps=True)

    def _ledger(self, delivery: Delivery) -> SqlLedger:
        return delivery.ledger()

    def resend(self, link: Link, letter: DeadLetter | int) -> bool:
        """Steps that were undone will be taken again. Those that still stand will be replayed."""
        if not (delivery := self.claim_dead(link, letter)):
            return False
        right = Holding(delivery)
        place = steps_of(self.name, delivery.id, delivery.sent_at)
        with fenced(link, right) as conn:
            for statement in (
                f"UPDATE coordinator_run SET aborted = false WHERE {RUN}",
                f"DELETE FROM coordinator_step WHERE {RUN} AND undone",
                f"UPDATE coordinator_step SET problem = NULL WHERE {RUN}",
                "UPDATE coordinator_message SET visible_at = {now}, attempt = 0, "
                f"error = 'not deleted in time' WHERE {HELD}",
            ):
                link.execute(conn, statement, **place, **right.params)
        return True

    def discard(self, link: Link, letter: DeadLetter | int) -> bool:
        if delivery := self.claim_dead(link, letter):
            delivery.delete(link)
        return delivery is not None


def _new_token() -> int:
    return (int.from_bytes(os.urandom(8)) >> 2) + 1


def _count(value: int, what: str, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ConfigError(f"bad {what} {value!r:.200}: use a whole number from 1 to {most:,}")
    return value


def _id(value: int) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ConfigError(f"bad message id {value!r:.200}: use the `id` of a dead letter")
    return value
