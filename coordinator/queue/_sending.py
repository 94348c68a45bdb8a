"""Sending a message, and cancelling one. Bad input is refused before anything is connected to."""

import math
from datetime import UTC, datetime, timedelta

from coordinator._errors import ConfigError
from coordinator._model import MAX_DURATION, Duration, seconds, to_json, to_ms
from coordinator._sql.connector import Connector
from coordinator._steps.sql_store import RUN, check_label
from coordinator.queue._delivery import run_of
from coordinator.queue._joining import Joiner
from coordinator.queue._tables import Outgoing


def outgoing(
    queue: str,
    body: object,
    key: str | None,
    group: str | None,
    at: datetime | None,
    delay: Duration | None,
) -> Outgoing:
    if key is not None:
        check_label(key, "message key")
    if group is not None:
        check_label(group, "group")
    if at is not None and delay is not None:
        raise ConfigError("give either `at` or `delay`, not both")
    return Outgoing(
        to_json(body, f"the body of a message for queue {queue!r}"),
        key,
        group,
        0 if at is None else _due_time(at),
        0 if delay is None else math.ceil(seconds(delay, "delay", zero=True) * 1000),
    )


def _due_time(at: object) -> int:
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise ConfigError(
            f"bad `at` {at!r:.200}: give a datetime with a time zone, such as "
            "datetime(2030, 1, 31, 9, tzinfo=ZoneInfo('Europe/Rome')), or use `delay`"
        )
    if at - datetime.now(UTC) > timedelta(seconds=MAX_DURATION):
        raise ConfigError(f"bad `at` {at.isoformat()}: give a time within 100 years")
    return max(0, to_ms(at) + bool(at.microsecond % 1000))  # Rounded up, so that it is never early.


def send(db: Connector, joiner: Joiner, tx: object, message: Outgoing) -> bool:
    with joiner.tables(db, tx) as tables:
        if message.group is not None:
            tables.require_migration("groups")
        return tables.send(message)


def cancel(db: Connector, joiner: Joiner, tx: object, key: str) -> bool:
    check_label(key, "message key")
    with joiner.tables(db, tx) as tables:
        gone = tables.cancel(key)
        for id, sent_at, has_error in gone:
            if has_error:  # It has no steps, but if it was resent it may still have this row.
                run = run_of(tables.queue, id, sent_at)
                tables.execute(f"DELETE FROM coordinator_run WHERE {RUN}", **run)
    return bool(gone)
