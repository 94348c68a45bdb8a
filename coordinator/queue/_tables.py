"""One queue's tables on one connection. Each kind of database has a subclass, in its own module.

A message is due once `visible_at` has passed, which is all that workers of any release look at.
Each change of holder gives it a new random `token`, and 0 means that nobody holds it.

Only the head of a group has a real `visible_at`. The others are `IN_LINE`, in the order of
`due_at`. Whatever may leave a group in need of a head also adds a row to coordinator_group_change,
in the same transaction, and receivers choose the heads of those groups before they claim.

The statements here are written for a connection on which they commit together.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from coordinator._errors import ConfigError
from coordinator._sql.connector import Connector
from coordinator._sql.statements import Conn

MIGRATION = "groups_and_schedules"
IN_LINE = 2**62
"""The `visible_at` of a message that waits for its turn in a group: a time that never comes."""
KEY_RETENTION_MS = 7 * 86_400_000
CHANGES_AT_ONCE = 1000

HELD = "id = :id AND token = :token"
# The steps of message `m`. It names their run as `Delivery.run` does.
STEPS = "s.owner = 'queue:' || m.queue AND s.run = m.id || '@' || m.sent_at"
# A resent message keeps the token of whoever resent it, until its first attempt.
WAITING = "(m.token = 0 OR m.attempt = 0) AND m.visible_at IS NOT NULL"
CANCELLABLE = f"""
    m.queue = :queue AND m.key = :key AND {WAITING}
    AND NOT EXISTS (SELECT 1 FROM coordinator_step AS s WHERE {STEPS})"""
CANCELLED = "id, sent_at, error IS NOT NULL"
FIRST_IN_GROUP = """
    WHERE queue = :queue AND group_name = :group AND visible_at IS NOT NULL
    ORDER BY visible_at, due_at, id LIMIT 1"""
"""Finds a group's head, or else the message that is next in line."""
SCHEDULE = "queue = :queue AND name = :name"

Place: TypeAlias = tuple[int, int]
"""A `visible_at` and an id, in the order in which messages are delivered."""
START: Place = (-1, 0)


class Outgoing(NamedTuple):
    body: str
    key: str | None
    group: str | None
    at: int
    delay: int
    """It is due at `at` or after `delay`, whichever is later. Both are 0 for a message due now."""


class Claimed(NamedTuple):
    """A message as it was just before its delivery."""

    visible_at: int
    id: int
    key: str | None
    body: str
    sent_at: int
    attempt: int
    has_error: bool
    group: str | None = None
    schedule: str | None = None
    slot: int | None = None


class DueSchedule(NamedTuple):
    name: str
    rule: str
    catch_up: str
    done_until: int
    version: int


@dataclass(frozen=True, slots=True)
class Move:
    """A schedule's next state, and the slots to send with it if it is still at `version`."""

    name: str
    version: int
    done_until: int
    next_at: int | None
    slots: Sequence[int] = ()


def new_token() -> int:
    return (int.from_bytes(os.urandom(8)) >> 2) + 1


def writers_of_message(id: int) -> str:
    return f"message {id}"


class Tables(ABC):
    greatest: ClassVar[str] = "greatest"

    def __init__(self, db: Connector, conn: Conn, queue: str) -> None:
        self.db, self.conn, self.queue = db, conn, queue
        self.migrated = db.migrated(MIGRATION)

    def execute(self, sql: str, /, **params: Any) -> Any:
        return self.db.execute(self.conn, sql, queue=self.queue, **params)

    def require_migration(self, feature: str) -> None:
        if not self.migrated:
            raise ConfigError(f"{feature} cannot be used yet. {self.db.missing(MIGRATION)}")

    def now(self) -> int:
        return int(self.execute("SELECT {now}").scalar())

    @abstractmethod
    def is_home(self) -> bool:
        """Whether this connection, which is a caller's, is to the queue's own database."""

    def join(self) -> None:
        """Make the tables ready for use inside a caller's transaction."""
        self.db.prepare("queue")
        self.migrated = self.db.migrated(MIGRATION)

    def evict(self, id: int, token: int) -> None:
        """If the message still has this token, end the open transactions of earlier holders."""
        return None

    def group_changed(self, id: int) -> None:
        """Note that a message has died or been resent, where no trigger does."""
        return None

    def leave(self, id: int, token: int, *, finished: bool) -> str | None:
        """The end of a holder's transaction, as `Right.leave`."""
        if finished:
            self.delete(id, token)
        return None

    def listen(self, wake: Callable[[], None], ended: Callable[[], bool]) -> None:
        """Call `wake` for each send, until `ended`. Return at once if sends cannot be heard."""
        return None

    # Sending

    def send(self, message: Outgoing) -> bool:
        params = message._asdict()
        if message.key is not None and not self.execute(self._claim_key(), **params).all():
            return False
        self.execute(self._insert(message), **params)
        return True

    def _due(self) -> str:
        return f"{self.greatest}(CAST(:at AS bigint), {{now}} + :delay)"

    def _insert(self, message: Outgoing) -> str:
        columns, values = "visible_at", self._due()
        if message.group is not None:
            columns = "visible_at, group_name, due_at"
            values = f"{IN_LINE}, CAST(:group AS text), {values}"
        return f"""
            INSERT INTO coordinator_message (queue, key, body, sent_at, {columns}) SELECT
            CAST(:queue AS text), CAST(:key AS text), CAST(:body AS text), {{now}}, {values}"""

    def _claim_key(self) -> str:
        # Its age counts from the due time, so that earlier releases too keep it through a delay.
        return f"""
            INSERT INTO coordinator_message_key AS k (queue, key, sent_at)
            VALUES (:queue, :key, {self._due()}) ON CONFLICT (queue, key)
            DO UPDATE SET sent_at = excluded.sent_at WHERE {self._key_expired()} RETURNING 1"""

    def _key_expired(self) -> str:
        old = f"k.sent_at < {{now}} - {KEY_RETENTION_MS}"
        if not self.migrated:  # Without its index, each look for the message would read them all.
            return old
        return f"""{old} AND NOT EXISTS (
            SELECT 1 FROM coordinator_message AS m
            WHERE m.queue = k.queue AND m.key = k.key AND m.visible_at IS NOT NULL)"""

    def prune_keys(self, most: int) -> int:
        statement = f"""
            DELETE FROM coordinator_message_key WHERE queue = :queue AND key IN (
                SELECT k.key FROM coordinator_message_key AS k WHERE queue = :queue
                AND {self._key_expired()} ORDER BY sent_at LIMIT :most {{skip_locked}})"""
        return int(self.execute(statement, most=most).rowcount)

    def cancel(self, key: str) -> Sequence[tuple[int, int, bool]]:
        """Delete the waiting message and its key. Returns the `CANCELLED` columns of what went."""
        delete = f"DELETE FROM coordinator_message AS m WHERE {CANCELLABLE} RETURNING {CANCELLED}"
        gone: Sequence[tuple[int, int, bool]] = self.execute(delete, key=key).all()
        if gone:
            free = "DELETE FROM coordinator_message_key WHERE queue = :queue AND key = :key"
            self.execute(free, key=key)
        return gone

    # Receiving

    def claim(self, token: int, ms: int, most: int, after: Place) -> tuple[list[Claimed], bool]:
        """Hide up to `most` due messages for `ms`, and say whether to call again at once.

        A database whose index keeps deleted messages may pass over those up to `after`.
        """
        more = self.migrated and self._advance_groups()
        query = f"""
            SELECT visible_at, id, m.key, body, sent_at, attempt, error IS NOT NULL
            {", group_name, schedule, slot" if self.migrated else ""}
            FROM coordinator_message AS m {self._due_messages()}
            ORDER BY visible_at, id LIMIT :most {{skip_locked}}"""
        rows = [Claimed(*row) for row in self.execute(query, most=most).all()]
        for row in rows:
            self.execute(
                "UPDATE coordinator_message SET visible_at = {now} + :ms, attempt = attempt + 1, "
                "token = :token WHERE id = :id",
                id=row.id,
                token=token,
                ms=ms,
            )
        return rows, more

    def _due_messages(self) -> str:
        return "WHERE queue = :queue AND visible_at <= {now}"

    def _due_changes(self) -> str:
        return "WHERE queue = :queue AND due_at <= {now}"

    def _advance_groups(self) -> bool:
        changes = self.execute(
            f"SELECT id, group_name, due_at FROM coordinator_group_change {self._due_changes()} "
            "ORDER BY due_at LIMIT :most {skip_locked}",
            most=CHANGES_AT_ONCE,
        ).all()
        # A new head is due from the earliest change, so that groups take turns with the others.
        for group, since in {group: since for _, group, since in reversed(changes)}.items():
            self._choose_head(group, since)
        for id, _, _ in changes:
            self.execute("DELETE FROM coordinator_group_change WHERE id = :id", id=id)
        return len(changes) == CHANGES_AT_ONCE

    def _choose_head(self, group: str, since: int) -> None:
        statement = f"""
            UPDATE coordinator_message SET visible_at = {self.greatest}(due_at, :since)
            WHERE visible_at = {IN_LINE} AND due_at <= {{now}}
            AND id = (SELECT id FROM coordinator_message {FIRST_IN_GROUP})"""
        self.execute(statement, group=group, since=since)

    def delete(self, id: int, token: int) -> bool:
        statement = f"DELETE FROM coordinator_message WHERE {HELD}"
        return bool(self.execute(statement, id=id, token=token).rowcount)

    def finish(self, held: Mapping[int, int]) -> Collection[int]:
        """Delete the messages with these ids and tokens. Returns the ids of those deleted."""
        return [id for id, token in held.items() if self.delete(id, token)]

    def renew(self, held: Mapping[int, int], ms: int) -> None:
        """Keep these messages hidden for at least `ms` more."""
        for id, token in held.items():
            self.change(
                id, token, f"visible_at = {self.greatest}(visible_at, {{now}} + :ms)", ms=ms
            )

    def change(self, id: int, token: int, changes: str, /, **params: Any) -> bool:
        """Update a message, and say whether it still had this token."""
        statement = f"UPDATE coordinator_message SET {changes} WHERE {HELD}"
        return bool(self.execute(statement, id=id, token=token, **params).rowcount)

    # Schedules

    def save_schedule(self, **row: Any) -> None:
        """An unchanged rule keeps its place. A new one never goes back over slots that are done."""
        s = "coordinator_schedule"
        # The rule is assigned after it is compared, since MySQL reads what it has just assigned.
        statement = f"""
            INSERT INTO {s}
                (queue, name, rule, catch_up, body, group_name, done_until, next_at, version)
            VALUES (:queue, :name, :rule, :catch_up, :body, :group, :now, :next_at, :version)
            {self.db.upsert.format(key="queue, name")}
                next_at = CASE WHEN {s}.rule = :rule THEN {s}.next_at ELSE :next_at END,
                done_until = CASE WHEN {s}.rule = :rule THEN {s}.done_until
                                  ELSE {self.greatest}({s}.done_until, :now) END,
                rule = :rule, catch_up = :catch_up, body = :body, group_name = :group,
                version = :version"""
        self.execute(statement, version=new_token(), **row)

    def due_schedules(self, most: int) -> tuple[int, int | None, list[DueSchedule]]:
        """The time, the earliest time at which a schedule is due, and some that are due now."""
        now, earliest = self.execute(
            "SELECT {now}, (SELECT min(next_at) FROM coordinator_schedule WHERE queue = :queue)"
        ).one()
        if earliest is None or earliest > now:
            return now, earliest, []
        query = (
            "SELECT name, rule, catch_up, done_until, version FROM coordinator_schedule "
            "WHERE queue = :queue AND next_at <= :now ORDER BY next_at LIMIT :most {skip_locked}"
        )
        return now, earliest, [DueSchedule(*r) for r in self.execute(query, now=now, most=most)]

    def send_slots(self, moves: Sequence[Move]) -> None:
        update = (
            "UPDATE coordinator_schedule SET done_until = :done_until, next_at = :next_at, "
            f"version = version + 1 WHERE {SCHEDULE} AND version = :version"
        )
        insert = f"""
            INSERT INTO coordinator_message
                (queue, body, sent_at, visible_at, group_name, due_at, schedule, slot)
            SELECT queue, body, {{now}},
                   CASE WHEN group_name IS NULL THEN {{now}} ELSE {IN_LINE} END,
                   group_name, CASE WHEN group_name IS NOT NULL THEN {{now}} END, name, :slot
            FROM coordinator_schedule WHERE {SCHEDULE}"""
        for move in moves:
            if self.execute(update, **asdict(move)).rowcount:
                for slot in move.slots:
                    self.execute(insert, name=move.name, slot=slot)
