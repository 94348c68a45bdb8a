"""The queue on MySQL and MariaDB, which have no RETURNING, and reserve the word `key`.

Statements run in a transaction: the caller's, or one from `Connector.alone`. A caller's may be at
REPEATABLE READ, where a locking read that finds nothing holds up other people's inserts. So rows
are found by plain reads, and changed by their primary keys.

A plain account may not create triggers, so changes to groups are noted by statements here.
"""

from collections.abc import Sequence

from sqlalchemy import Connection

from coordinator._sql.mysql import MySqlConnector
from coordinator.queue._tables import (
    FIRST_IN_GROUP,
    HELD,
    IN_LINE,
    SCHEDULE,
    WAITING,
    Move,
    Outgoing,
    Tables,
    writers_of_message,
)

_HOME = "SELECT DATABASE(), @@hostname, @@port, @@datadir"
_KEY = "queue = :queue AND `key` = :key"
_NOTE = "INSERT INTO coordinator_group_change (queue, group_name, due_at, message)"
_ADVANCING = "CONCAT('co.', LEFT(SHA2(CONCAT(DATABASE(), '/groups/', :queue), 256), 32))"
_CANCELLABLE = f"""
    {WAITING} AND (m.error IS NULL OR NOT EXISTS (
        SELECT 1 FROM coordinator_step AS s
        WHERE s.owner = CONCAT('queue:', m.queue) AND s.run = CONCAT(m.id, '@', m.sent_at)))"""


class MySqlTables(Tables):
    db: MySqlConnector

    def is_home(self) -> bool:
        with self.db.alone(write=False, spare=True) as conn:
            return tuple(self.db.execute(conn, _HOME).one()) == tuple(self.execute(_HOME).one())

    def evict(self, id: int, token: int) -> None:
        if self.execute(
            f"SELECT 1 FROM coordinator_message WHERE {HELD}", id=id, token=token
        ).all():
            self.db.evict(self.conn, writers_of_message(id))

    def group_changed(self, id: int) -> None:
        if self.migrated:
            self.execute(
                f"{_NOTE} SELECT queue, group_name, {{now}}, id FROM coordinator_message "
                "WHERE id = :id AND group_name IS NOT NULL",
                id=id,
            )

    def send(self, message: Outgoing) -> bool:
        params, due = message._asdict(), "greatest(:at, {now} + :delay)"
        if message.key is not None:
            # A new key starts at 0, so that the second statement alone decides, under its lock.
            self.execute(
                "INSERT INTO coordinator_message_key (queue, `key`, sent_at) "
                "VALUES (:queue, :key, 0) ON DUPLICATE KEY UPDATE sent_at = sent_at",
                **params,
            )
            claim = (
                f"UPDATE coordinator_message_key AS k SET sent_at = {due} "
                f"WHERE {_KEY} AND (sent_at = 0 OR ({self._key_expired()}))"
            )
            if not self.execute(claim, **params).rowcount:
                return False
        when = f"{due}, NULL" if message.group is None else f"{IN_LINE}, {due}"
        self.execute(
            "INSERT INTO coordinator_message (queue, `key`, body, sent_at, group_name, visible_at, "
            f"due_at) VALUES (:queue, :key, :body, {{now}}, :group, {when})",
            **params,
        )
        if message.group is not None:
            self.execute(
                f"{_NOTE} SELECT queue, group_name, due_at, id FROM coordinator_message "
                "WHERE id = :id",
                id=self.execute("SELECT LAST_INSERT_ID()").scalar(),
            )
        return True

    def prune_keys(self, most: int) -> int:
        query = f"""
            SELECT k.key FROM coordinator_message_key AS k FORCE INDEX (coordinator_message_key_age)
            WHERE queue = :queue AND {self._key_expired()}
            ORDER BY sent_at LIMIT :most {{skip_locked}}"""
        keys = self.execute(query, most=most).all()
        for (key,) in keys:
            self._free(key)
        return len(keys)

    def _free(self, key: str) -> None:
        self.execute(f"DELETE FROM coordinator_message_key WHERE {_KEY}", key=key)

    def cancel(self, key: str) -> Sequence[tuple[int, int, bool]]:
        find = f"""
            SELECT id, sent_at, error IS NOT NULL, group_name, due_at, due_at > {{now}}
            FROM coordinator_message AS m WHERE {_KEY} AND {_CANCELLABLE}"""
        delete = f"DELETE m FROM coordinator_message AS m WHERE m.id = :id AND {_CANCELLABLE}"
        gone = []
        for id, sent_at, has_error, group, due_at, delayed in self.execute(find, key=key).all():
            if group is not None:
                self.require_migration("groups")
            if not self.execute(delete, id=id).rowcount:
                continue
            gone.append((id, sent_at, has_error))
            if delayed:  # Or else its row would be kept until it came due.
                self._forget_change(id, due_at)
            if group is not None:
                self.execute(f"{_NOTE} VALUES (:queue, :group, {{now}}, :id)", group=group, id=id)
        if gone:
            self._free(key)
        return gone

    def _forget_change(self, message: int, due_at: int) -> None:
        find = (
            "SELECT id FROM coordinator_group_change "
            "WHERE queue = :queue AND due_at = :due_at AND message = :message"
        )
        for (id,) in self.execute(find, message=message, due_at=due_at).all():
            self.execute("DELETE FROM coordinator_group_change WHERE id = :id", id=id)

    def _due_messages(self) -> str:
        # With any other plan, it would lock every due message.
        due = "FORCE INDEX (coordinator_message_due) WHERE queue = :queue AND visible_at <= {now}"
        # An account with no grant on the groups' table could not let a group move on.
        return due if self.migrated else f"{due} AND group_name IS NULL"

    def _advance_groups(self) -> bool:
        """One receiver at a time, since two could choose different heads for one group."""
        due = "SELECT 1 FROM coordinator_group_change WHERE queue = :queue AND due_at <= {now}"
        if not self.execute(f"{due} LIMIT 1").all():
            return False
        if not self.execute(f"SELECT GET_LOCK({_ADVANCING}, 0)").scalar():
            return False
        try:
            more = super()._advance_groups()
            self.execute("COMMIT AND CHAIN")  # The lock's next holder must see these heads.
        finally:
            if not (isinstance(self.conn, Connection) and self.conn.invalidated):
                self.execute(f"DO RELEASE_LOCK({_ADVANCING})")
        return more

    def _due_changes(self) -> str:
        return f"FORCE INDEX (coordinator_group_change_due) {super()._due_changes()}"

    def _choose_head(self, group: str, since: int) -> None:
        first = self.execute(
            f"SELECT id, visible_at = {IN_LINE} AND due_at <= {{now}} FROM coordinator_message "
            f"FORCE INDEX (coordinator_message_line) {FIRST_IN_GROUP}",
            group=group,
        ).first()
        if not (first and first[1]):
            return
        lock = "SELECT 1 FROM coordinator_message WHERE id = :id {skip_locked}"
        if self.execute(lock, id=first[0]).all():
            statement = (
                "UPDATE coordinator_message SET visible_at = greatest(due_at, :since) "
                "WHERE id = :id"
            )
        else:  # An open transaction has cancelled it, and may yet roll back.
            statement = f"{_NOTE} VALUES (:queue, :group, {{now}} + 100, :id)"
        self.execute(statement, id=first[0], group=group, since=since)

    def delete(self, id: int, token: int) -> bool:
        self.group_changed(id)
        return super().delete(id, token)

    def send_slots(self, moves: Sequence[Move]) -> None:
        super().send_slots(moves)
        for move in moves:
            self.execute(
                f"{_NOTE} SELECT queue, group_name, {{now}}, 0 FROM coordinator_schedule "
                f"WHERE {SCHEDULE} AND group_name IS NOT NULL",
                name=move.name,
            )
