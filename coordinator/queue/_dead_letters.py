"""Messages that have used up their attempts: listing, resending and discarding them."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from coordinator._errors import ConfigError
from coordinator._model import to_datetime
from coordinator._sql.connector import Connector
from coordinator._sql.transaction import fenced
from coordinator._steps.sql_store import FAILURES, RUN
from coordinator.queue._delivery import NO_ERROR, Delivery, Holding
from coordinator.queue._settings import QueueSettings, check_count
from coordinator.queue._tables import HELD, IN_LINE, STEPS, new_token

MAX_LISTED = 10_000

_STANDING = f"{STEPS} AND s.undoable AND NOT s.undone"
# A message is also dead if it has used its attempts and no receiver has marked it yet, unless it
# has steps to undo: discarding it then would drop them unreported.
DEAD = f"""(visible_at IS NULL OR (attempt >= :attempts AND visible_at <= {{now}}
    AND NOT EXISTS (SELECT 1 FROM coordinator_step AS s WHERE {_STANDING})))"""


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A message that has used up its attempts."""

    id: int
    key: str | None
    body: Any
    sent_at: datetime
    error: str | None
    """What its handler last raised, and any step that could not be undone."""


def steps_left_standing(db: Connector, delivery: Delivery) -> list[str]:
    query = (
        "SELECT step FROM coordinator_message AS m, coordinator_step AS s "
        f"WHERE id = :id AND {_STANDING} ORDER BY turn DESC"
    )
    with delivery.queue.connect(db, write=False) as tables:
        steps = tables.execute(query, id=delivery.id).all()
    return [f"step {step!r} was not undone: receive() has no handler" for (step,) in steps]


def dead_letters(db: Connector, queue: QueueSettings, limit: int, after: int) -> list[DeadLetter]:
    params = {"limit": check_count(limit, "limit", MAX_LISTED), "after": _id(after)}
    query = (
        "SELECT id, m.key, body, sent_at, error FROM coordinator_message AS m "
        f"WHERE queue = :queue AND {DEAD} AND id > :after ORDER BY id LIMIT :limit"
    )
    with queue.connect(db, write=False) as tables:
        rows = tables.execute(query, attempts=queue.attempts, **params).all()
    return [
        DeadLetter(id, key, json.loads(body), to_datetime(sent_at), error)
        for id, key, body, sent_at, error in rows
    ]


def resend(db: Connector, queue: QueueSettings, letter: DeadLetter | int) -> bool:
    """Steps that were undone will be taken again. Those that still stand will be replayed."""
    if not (delivery := _claim(db, queue, letter)):
        return False
    with fenced(db, Holding(delivery)) as conn:
        tables = queue.tables(db, conn)
        for statement in (
            f"UPDATE coordinator_run SET aborted = false WHERE {RUN}",
            f"DELETE FROM coordinator_step WHERE {RUN} AND undone",
            f"UPDATE coordinator_step SET problem = NULL WHERE {RUN}",
        ):
            tables.execute(statement, **delivery.run)
        if db.migrated(FAILURES):
            tables.execute(f"DELETE FROM coordinator_step_failure WHERE {RUN}", **delivery.run)
        due = "visible_at = {now}"
        if tables.migrated:  # In a group it joins the line at the back.
            due = f"""visible_at = CASE WHEN group_name IS NULL THEN {{now}} ELSE {IN_LINE} END,
                      due_at = CASE WHEN group_name IS NOT NULL THEN {{now}} END"""
        tables.change(delivery.id, delivery.token, f"{due}, attempt = 0, error = '{NO_ERROR}'")
        tables.group_changed(delivery.id)
    return True


def discard(db: Connector, queue: QueueSettings, letter: DeadLetter | int) -> bool:
    if delivery := _claim(db, queue, letter):
        delivery.delete(db)
    return delivery is not None


def _claim(db: Connector, queue: QueueSettings, letter: DeadLetter | int) -> Delivery | None:
    """Take a dead letter's token, and leave it a dead letter until that token is used."""
    id, token = _id(letter.id if isinstance(letter, DeadLetter) else letter), new_token()
    take = (
        "UPDATE coordinator_message AS m SET visible_at = NULL, token = :token "
        f"WHERE id = :id AND queue = :queue AND {DEAD}"
    )
    read = f"SELECT m.key, body, sent_at, attempt FROM coordinator_message AS m WHERE {HELD}"
    with queue.connect(db) as tables:
        tables.execute(take, attempts=queue.attempts, id=id, token=token)
        if not (row := tables.execute(read, id=id, token=token).first()):
            return None
        tables.group_changed(id)
        tables.evict(id, token)
    key, body, sent_at, attempt = row
    return Delivery(queue, id, token, key, body, sent_at, attempt, may_have_steps=True)


def _id(value: int) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ConfigError(f"bad message id {value!r:.200}: use the `id` of a dead letter")
    return value
