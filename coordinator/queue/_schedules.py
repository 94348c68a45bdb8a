"""Stored schedules, and how their slots become messages.

Any receiver may do that. It reads the schedules that are due, and works out their slots with no
lock held. One transaction then sends the slots and moves each schedule on, but only if nobody has
written it since. So a slot is sent once, however many receivers try and whichever of them die.
"""

import json
import logging
import math
import time
from dataclasses import dataclass
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import Any, get_args

from coordinator._errors import ConfigError
from coordinator._model import CatchUp, Duration, seconds, to_datetime, to_json
from coordinator._runtime.events import report
from coordinator._sql.connector import Connector
from coordinator._steps.sql_store import check_label
from coordinator._tasks.ledger import MAX_CATCH_UP
from coordinator._tasks.schedule import from_text, parse_schedule
from coordinator.queue._joining import Joiner
from coordinator.queue._settings import QueueSettings, check_count
from coordinator.queue._tables import SCHEDULE, DueSchedule, Move, Tables

SCHEDULES_AT_ONCE, SLOTS_AT_ONCE = 200, 1000
LOOK_EVERY = 0.25
"""Seconds within which a receiver learns of a schedule that another process has stored."""
AWAY_AFTER = 2.0
"""Seconds without a look after which a receiver counts as having been away."""
UNREADABLE_RETRY_MS = 10_000

_rule = lru_cache(maxsize=1024)(from_text)


@dataclass(frozen=True, slots=True)
class StoredSchedule:
    name: str
    body: Any
    every: float | None
    """In seconds. Either this or `cron` is None."""
    cron: str | None
    tz: str
    catch_up: CatchUp
    group: str | None
    next_at: datetime | None
    """Its first slot that has not become a message."""


@dataclass(frozen=True, slots=True)
class ScheduleRequest:
    """The arguments of `schedule`, not yet checked."""

    name: str
    body: object
    every: Duration | None
    cron: str | None
    tz: str | tzinfo
    catch_up: CatchUp
    group: str | None


def save(db: Connector, joiner: Joiner, tx: object, wanted: ScheduleRequest) -> None:
    check_label(wanted.name, "schedule name")
    if wanted.group is not None:
        check_label(wanted.group, "group")
    if wanted.catch_up not in get_args(CatchUp):
        raise ConfigError(f"bad catch_up {wanted.catch_up!r:.200}: use 'latest', 'all' or 'none'")
    rule = parse_schedule(wanted.every, wanted.cron, wanted.tz)
    body = to_json(wanted.body, f"the body of schedule {wanted.name!r}")
    with joiner.tables(db, tx) as tables:
        tables.require_migration("schedules")
        now = tables.now()
        tables.save_schedule(
            name=wanted.name,
            rule=str(rule),
            catch_up=wanted.catch_up,
            body=body,
            group=wanted.group,
            now=now,
            next_at=rule.after(now),
        )


def remove(db: Connector, joiner: Joiner, tx: object, name: str) -> bool:
    check_label(name, "schedule name")
    with joiner.tables(db, tx) as tables:
        tables.require_migration("schedules")
        delete = f"DELETE FROM coordinator_schedule WHERE {SCHEDULE}"
        return bool(tables.execute(delete, name=name).rowcount)


def listed(
    db: Connector, queue: QueueSettings, limit: int | None, after: str | None
) -> list[StoredSchedule]:
    most = 2**31 - 1 if limit is None else check_count(limit, "limit", 2**31 - 1)
    if after is not None:
        check_label(after, "schedule name")
    query = (
        "SELECT name, rule, body, catch_up, group_name, next_at FROM coordinator_schedule "
        "WHERE queue = :queue AND name > :after ORDER BY name LIMIT :most"
    )
    with queue.connect(db, write=False) as tables:
        tables.require_migration("schedules")
        rows = tables.execute(query, after=after or "", most=most).all()
    return [
        StoredSchedule(
            name, json.loads(body), *_shown(rule), catch_up, group, at and to_datetime(at)
        )
        for name, rule, body, catch_up, group, at in rows
    ]


def _shown(rule: str) -> tuple[float | None, str | None, str]:
    """`every`, `cron` and `tz`. They are read from the text, since this host may lack the zone."""
    kind, _, rest = rule.partition(" ")
    if kind == "every":
        return seconds(rest, "interval"), None, "UTC"
    cron, _, tz = rest.rpartition(" ")
    return None, cron, tz


class SlotSender:
    """One receiver's share in sending a queue's slots."""

    def __init__(self) -> None:
        self.next_look = 0.0
        """By `time.monotonic`."""
        self._last_look = -math.inf
        self._present_since = 0

    def look(self, tables: Tables) -> bool:
        """Send some of the slots that are due, and say whether there may be more."""
        now, earliest, due = tables.due_schedules(SCHEDULES_AT_ONCE)
        looked = time.monotonic()
        if looked - self._last_look > AWAY_AFTER:
            self._present_since = now
        self._last_look = looked
        moves, room = [], SLOTS_AT_ONCE
        for schedule in due:
            moves.append(self._move(tables.queue, schedule, now))
            if (room := room - len(moves[-1].slots)) <= 0:
                break
        if moves:
            tables.send_slots(moves)
            self.next_look = looked
        elif earliest is None:
            self.next_look = looked + LOOK_EVERY
        else:  # One that is due and was not given to us is locked by somebody else.
            left = (earliest - now) / 1000 if earliest > now else LOOK_EVERY / 10
            self.next_look = looked + min(left, LOOK_EVERY)
        return room <= 0 or len(due) == SCHEDULES_AT_ONCE

    def _move(self, queue: str, due: DueSchedule, now: int) -> Move:
        about = {"queue": queue, "schedule": due.name}
        if (rule := _rule(due.rule)) is None:
            advice = "install tzdata on this host, or upgrade it"
            report(
                logging.ERROR, "cannot read schedule", {**about, "rule": due.rule, "fix": advice}
            )
            return Move(due.name, due.version, due.done_until, now + UNREADABLE_RETRY_MS)
        first = rule.after(due.done_until)
        if first is None or first > now:
            return Move(due.name, due.version, due.done_until, first)
        slots = [rule.oldest_kept(first, now, MAX_CATCH_UP if due.catch_up == "all" else 1)]
        while (following := rule.after(slots[-1])) is not None and following <= now:
            slots.append(following)
        done_until = slots[-1]
        if due.catch_up == "none" and done_until < self._present_since:
            slots = []
        if first not in slots:
            report(logging.WARNING, "slots skipped", {**about, "first": to_datetime(first)})
        return Move(due.name, due.version, done_until, following, slots)
