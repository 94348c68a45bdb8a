"""Leases, tickets and records in SQL that SQLite, PostgreSQL and MySQL all accept.

Every write is a *script*: statements that the database runs to the end, as one transaction, with
no turn for Python in between. So a client that stalls is not holding a lock when it does.

Scripts take turns on their namespace's row, whose revision numbers both tokens and the change log.
Only renewals go past it. A lease ends by a committed deletion, never by a reader's opinion of the
time, and its row decides a race between that and a renewal.
"""

import math
import secrets
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from coordinator import Unavailable
from coordinator.backend import (
    Backend,
    Change,
    Guard,
    Join,
    Lease,
    LeaseLost,
    Leave,
    Place,
    Record,
    Ticket,
    Topic,
    Write,
)
from coordinator_backends._changes import KEPT, Changes, Follower, entry, written
from coordinator_backends.sql._tables import text

Rows: TypeAlias = list[tuple[Any, ...]]

MICROSECONDS = 1_000_000


class NoTables(Unavailable):
    """Nobody has written to this database yet. The failed statements changed nothing."""


class SqlBackend(Backend):
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self._ns = text(namespace)
        self._ours = f"namespace = {self._ns}"
        self._revision = f"(SELECT revision FROM coordinator_store_namespaces WHERE {self._ours})"
        self._passed = f"(SELECT passed FROM coordinator_store_namespaces WHERE {self._ours})"
        self._follower = Follower(self._poll, self._listen)

    @abstractmethod
    async def _select(self, queries: Sequence[str]) -> list[Rows]:
        """Run queries in order, each on a snapshot of its own."""

    @abstractmethod
    async def _run(self, script: Sequence[str]) -> bool:
        """Run a script durably, and say whether its last statement changed a row."""

    @abstractmethod
    async def _run_renewal(self, statement: str, ttl: float) -> bool:
        """The same, ahead of all other work."""

    @abstractmethod
    def _now(self) -> str:
        """SQL for the store's clock, in microseconds."""

    @abstractmethod
    def _bytes(self, value: bytes) -> str:
        """SQL for these bytes."""

    @abstractmethod
    def _poll_interval(self, advisory: bool) -> float:
        """Seconds between polls, given whether any lease is tied to an advisory lock."""

    def _rows(self, items: Sequence[Sequence[str]]) -> str:
        """Literals as a table `v`, with the columns column1, column2 and so on."""
        listed = ", ".join(f"({', '.join(item)})" for item in items)
        return f"(VALUES {listed}) AS v"

    def _or_update(self, key: str) -> str:
        """After an INSERT, and before the assignments to a row that is already there."""
        return f"ON CONFLICT ({key}) DO UPDATE SET"

    def _new_value(self) -> str:
        """In those assignments, the value that a record was to be inserted with."""
        return "excluded.value"

    def _or_keep(self, table: str) -> str:
        """The end of an INSERT that leaves such a row as it is."""
        return "ON CONFLICT DO NOTHING"

    def _dead(self) -> str:
        """The condition under which a lease's row is due for deletion."""
        return f"expires < {self._now()}"

    async def _listen(self, notify: Callable[[], None]) -> None:
        """Call `notify` after other clients' scripts, if the database can tell of them."""

    async def grant(self, ttl: float) -> Lease:
        return await self._grant(ttl, advisory=None)

    async def _grant(self, ttl: float, advisory: int | None) -> Lease:
        lease, span = Lease(secrets.token_hex(12), ttl), math.ceil(ttl * MICROSECONDS)
        await self._write(
            f"""INSERT INTO coordinator_store_leases VALUES ({text(lease.id)}, {self._ns},
            {span}, {self._now()} + {span}, {"NULL" if advisory is None else advisory})"""
        )
        return lease

    async def renew(self, lease: Lease) -> None:
        # An abandoned renewal may land after a later one, and must not shorten it.
        until = f"{self._now()} + ttl"
        statement = f"""UPDATE coordinator_store_leases
            SET expires = CASE WHEN expires > {until} THEN expires ELSE {until} END
            WHERE {self._is(lease)} AND NOT ({self._dead()})"""
        if not await self._run_renewal(statement, lease.ttl):
            raise LeaseLost(f"lease {lease.id} has ended")

    async def revoke(self, lease: Lease) -> None:
        await self._write(ending=f"id = {text(lease.id)}")

    async def join(self, lease: Lease, joins: Sequence[Join]) -> list[Ticket]:
        if not joins:
            return []
        wanted = self._rows([(text(join.election), self._bytes(join.value)) for join in joins])
        alive = f"SELECT 1 FROM coordinator_store_leases WHERE {self._is(lease)}"
        await self._write(
            f"""INSERT INTO coordinator_store_tickets
            SELECT column1, {self._ns}, {self._revision}, {text(lease.id)}, column2 FROM {wanted}
            WHERE EXISTS ({alive}) {self._or_keep("coordinator_store_tickets")}""",
            self._log([f"queue:{join.election}" for join in joins], f"EXISTS ({alive})"),
        )
        # Read afterwards: a long answer that we were slow to take would keep the script's lock.
        found, lives = await self._select(
            [
                f"""SELECT election, lease, token, value FROM coordinator_store_tickets
                WHERE lease = {text(lease.id)} AND {self._ours}
                AND election IN ({", ".join(text(join.election) for join in joins)})""",
                alive,
            ]
        )
        if not lives:
            raise LeaseLost(f"lease {lease.id} has ended")
        tickets = {row[0]: _ticket(*row) for row in found}
        if any(join.election not in tickets for join in joins):
            raise Unavailable(f"a ticket of lease {lease.id} was removed as it joined")
        return [tickets[join.election] for join in joins]

    async def places(self, tickets: Sequence[Ticket]) -> list[Place | None]:
        if not tickets:
            return []
        found = await self._select_live(
            f"""SELECT t.election, t.lease, t.token, ahead.lease, ahead.token, ahead.value
            FROM {self._rows(_ticket_rows(tickets))} CROSS JOIN coordinator_store_tickets t
            LEFT JOIN coordinator_store_tickets ahead
            ON ahead.election = t.election AND ahead.{self._ours} AND ahead.token = (
                SELECT max(token) FROM coordinator_store_tickets
                WHERE election = t.election AND {self._ours} AND token < t.token)
            WHERE t.{self._ours} AND {_SAME_TICKET}"""
        )
        places = {row[:3]: Place(_ticket(row[0], *row[3:]) if row[3] else None) for row in found}
        return [places.get((ticket.election, ticket.key, ticket.token)) for ticket in tickets]

    async def queue(self, election: str) -> list[Ticket]:
        found = await self._select_live(
            f"""SELECT election, lease, token, value FROM coordinator_store_tickets
            WHERE election = {text(election)} AND {self._ours} ORDER BY token"""
        )
        return [_ticket(*row) for row in found]

    async def elections(self) -> list[str]:
        query = f"SELECT DISTINCT election FROM coordinator_store_tickets WHERE {self._ours}"
        return sorted(name for (name,) in await self._select_live(query))

    async def get(self, keys: Sequence[str]) -> list[Record | None]:
        if not keys:
            return []
        found = await self._records(f'"key" IN ({", ".join(map(text, keys))})')
        return [found.get(key) for key in keys]

    async def read(self, folder: str) -> list[Record]:
        found = await self._records(f"folder = {text(folder)}")
        return [found[key] for key in sorted(found)]

    async def _records(self, condition: str) -> dict[str, Record]:
        query = f"""SELECT "key", value, version FROM coordinator_store_records
            WHERE {condition} AND {self._ours}"""
        (found,) = await self._select([query])
        return {row[0]: Record(*row) for row in found}

    async def commit(
        self, changes: Sequence[Change], guards: Sequence[Guard]
    ) -> list[Record | None] | None:
        # Random, so that a version does not recur even in a store that was restored from backup.
        version = secrets.token_hex(12)
        writes = [change for change in changes if isinstance(change, Write)]
        leaving = [change.ticket for change in changes if isinstance(change, Leave)]
        script = [self._check(writes, [*guards, *leaving])]
        if puts := [
            (text(write.key), text(write.key.rpartition("/")[0]), self._bytes(write.value))
            for write in writes
            if write.value is not None
        ]:
            script.append(
                f"""INSERT INTO coordinator_store_records
                SELECT column1, {self._ns}, column2, {text(version)}, column3
                FROM {self._rows(puts)} WHERE {self._passed}
                {self._or_update('"key", namespace')}
                version = {text(version)}, value = {self._new_value()}"""
            )
        if deleted := [text(write.key) for write in writes if write.value is None]:
            script.append(
                f"""DELETE FROM coordinator_store_records
                WHERE "key" IN ({", ".join(deleted)}) AND {self._ours} AND {self._passed}"""
            )
        script += [
            f"""DELETE FROM coordinator_store_tickets WHERE election = {text(ticket.election)}
            AND {self._ours} AND token = {ticket.token:d} AND {self._passed}"""
            for ticket in leaving
        ]
        entries = [*(entry(write.key) for write in writes), *map(entry, leaving)]
        passed = await self._write(*script, self._log(entries, self._passed))
        return written(changes, version) if passed else None

    def _check(self, writes: Sequence[Write], guards: Sequence[Guard]) -> str:
        """Judge every condition once, and leave the verdict where the later statements see it."""
        conditions = []
        records = [guard for guard in guards if isinstance(guard, Record)]
        versions = [(record.key, record.version) for record in records]
        versions += [(write.key, write.replaces and write.replaces.version) for write in writes]
        if versions:
            expected = [(text(key), text(str(version or ""))) for key, version in versions]
            conditions.append(
                f"""NOT EXISTS (SELECT 1 FROM {self._rows(expected)}
                WHERE column2 <> coalesce((SELECT version FROM coordinator_store_records
                    WHERE "key" = column1 AND {self._ours}), ''))"""
            )
        if tickets := [guard for guard in guards if isinstance(guard, Ticket)]:
            conditions.append(
                f"""{len(tickets)} = (SELECT count(*)
                FROM {self._rows(_ticket_rows(tickets))} CROSS JOIN coordinator_store_tickets t
                WHERE {self._ours} AND {_SAME_TICKET})"""
            )
        verdict = " AND ".join(conditions)
        return f"UPDATE coordinator_store_namespaces SET passed = ({verdict}) WHERE {self._ours}"

    def watch(self, topic: Topic, wake: Callable[[], None]) -> Callable[[], None]:
        return self._follower.watch(topic, wake)

    async def erase(self) -> None:
        await self._write(
            *(
                f"DELETE FROM coordinator_store_{table} WHERE {self._ours}"
                for table in ("leases", "records", "changes", "namespaces")
            )
        )

    async def close(self) -> None:
        await self._follower.close()

    def _is(self, lease: Lease) -> str:
        return f"id = {text(lease.id)} AND {self._ours}"

    def _log(self, entries: Sequence[str], condition: str) -> str:
        return f"""INSERT INTO coordinator_store_changes
            SELECT {self._ns}, {self._revision}, column1
            FROM {self._rows([[text(each)] for each in entries])}
            WHERE {condition} {self._or_keep("coordinator_store_changes")}"""

    async def _write(self, *statements: str, ending: str = "FALSE") -> bool:
        """Take the namespace's turn, end the leases that are due, then run the statements."""
        changed = await self._run(
            [
                f"""INSERT INTO coordinator_store_namespaces
                VALUES ({self._ns}, {text(secrets.token_hex(8))}, 1, FALSE)
                {self._or_update("namespace")}
                revision = coordinator_store_namespaces.revision + 1""",
                f"""DELETE FROM coordinator_store_changes
                WHERE {self._ours} AND revision = {self._revision} - {KEPT}""",
                # Marked first, so that the tickets logged are exactly the tickets deleted.
                f"""UPDATE coordinator_store_leases SET expires = -1
                WHERE {self._ours} AND ({ending} OR {self._dead()})""",
                f"""INSERT INTO coordinator_store_changes
                SELECT {self._ns}, {self._revision}, 'queue:' || election || '#' || token
                FROM coordinator_store_tickets WHERE {self._ours} AND lease IN (
                    SELECT id FROM coordinator_store_leases WHERE {self._ours} AND expires = -1)""",
                f"DELETE FROM coordinator_store_leases WHERE {self._ours} AND expires = -1",
                *statements,
            ]
        )
        self._follower.hurry()
        return changed

    async def _select_live(self, query: str) -> Rows:
        """Query the tickets, once any lease that is due has been ended."""
        due = f"SELECT 1 FROM coordinator_store_leases WHERE {self._ours} AND ({self._dead()})"
        overdue, found = await self._select([due, query])
        if overdue:
            await self._write()
            (found,) = await self._select([query])
        return found

    async def _poll(self, seen: int | None) -> Changes:
        after = "n.revision" if seen is None else seen
        leases, log = await self._select(
            [
                f"""SELECT count(CASE WHEN {self._dead()} THEN 1 END), count(advisory),
                min(expires) - {self._now()} FROM coordinator_store_leases WHERE {self._ours}""",
                f"""SELECT epoch, n.revision, entry FROM coordinator_store_namespaces n
                LEFT JOIN coordinator_store_changes c ON c.{self._ours} AND c.revision > {after}
                WHERE n.{self._ours}""",
            ]
        )
        overdue, advisory, left = leases[0] if leases else (0, 0, None)
        if overdue:
            await self._write()
        pause = self._poll_interval(advisory > 0)
        if left is not None:
            pause = min(pause, left / MICROSECONDS)
        epoch, revision, _ = log[0] if log else ("", 0, None)
        return Changes(epoch, revision, [row[2] for row in log if row[2]], pause)


_SAME_TICKET = "t.election = column1 AND t.lease = column2 AND t.token = column3"


def _ticket_rows(tickets: Sequence[Ticket]) -> list[tuple[str, str, str]]:
    return [(text(t.election), text(t.key), f"{t.token:d}") for t in tickets]


def _ticket(election: str, lease: str, token: int, value: bytes) -> Ticket:
    return Ticket(election, lease, token, lease, value)
