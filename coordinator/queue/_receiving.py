"""Taking messages, and the upkeep that receivers do on the way: sending slots, and pruning keys."""

import time

from sqlalchemy import Connection

from coordinator._backoff import backoff
from coordinator._model import Duration, seconds
from coordinator._sql.connector import Connector
from coordinator._steps.passes import drops_writes
from coordinator.queue._dead_letters import steps_left_standing
from coordinator.queue._delivery import Delivery
from coordinator.queue._schedules import SlotSender
from coordinator.queue._settings import QueueSettings
from coordinator.queue._tables import START, Claimed, Tables, new_token

PRUNE_BATCH, PRUNE_EVERY = 1000, 60.0
FIRST_POLL, SLOWEST_POLL = 0.01, 0.25
REWIND_EVERY = 0.1
"""Seconds at most that later messages overtake one whose send committed late."""
CLAIM_AT_ONCE = 100
OVERTIME = 5.0
"""Seconds past its `wait` in which a receiver may work off a backlog of slots or group changes."""

_FROM_THE_START = (START, 0.0)


class Receiver:
    """Threads may share one. It holds only hints, and the database decides who gets what."""

    def __init__(self, queue: QueueSettings) -> None:
        self.queue = queue
        self.slots = SlotSender()
        self._next_prune = 0.0
        self._place = _FROM_THE_START
        """Where to go on from, and until when. They are stored together, so that a slow thread
        cannot bring back an old place with a new expiry."""

    def receive(self, db: Connector, wait: Duration, *, spent: bool = False) -> Delivery | None:
        """The next delivery. With `spent` it may be one past the attempts, only for undoing."""
        deadline = time.monotonic() + seconds(wait, "wait", zero=True)

        def take_one(conn: Connection) -> tuple[list[Delivery], float]:
            return self.take(self.queue.tables(db, conn), 1)

        pauses = backoff(SLOWEST_POLL, FIRST_POLL)
        while True:
            db.prepare("queue")
            # An undo replay would use up an attempt, and could not finish the work.
            taken, patience = ([], SLOWEST_POLL) if drops_writes(None) else db.repeatably(take_one)
            if taken:
                if spent or taken[0].attempt <= self.queue.attempts:
                    return taken[0]
                taken[0].make_dead_letter(db, steps_left_standing(db, taken[0]))
            elif (left := deadline - time.monotonic()) <= (0 if patience else -OVERTIME):
                return None
            elif patience:
                db.sleep(min(next(pauses), patience, left))

    def take(self, tables: Tables, most: int) -> tuple[list[Delivery], float]:
        """Up to `most` deliveries, and the seconds within which to call again."""
        if time.monotonic() >= self._next_prune and tables.prune_keys(PRUNE_BATCH) < PRUNE_BATCH:
            self._next_prune = time.monotonic() + PRUNE_EVERY
        patience = SLOWEST_POLL
        if tables.migrated:
            if time.monotonic() >= self.slots.next_look and self.slots.look(tables):
                patience = 0
            else:
                patience = max(0.001, self.slots.next_look - time.monotonic())
        if not most:
            return [], patience
        token = new_token()
        rows, more = self._claim(tables, token, min(most, CLAIM_AT_ONCE))
        taken = [Delivery.of(self.queue, token, row) for row in rows]
        for delivery in taken:
            # An earlier holder can commit nothing now, but it may be frozen on rows that we need.
            if delivery.may_have_steps:
                tables.evict(delivery.id, token)
        return taken, 0 if more or len(rows) == CLAIM_AT_ONCE else patience

    def _claim(self, tables: Tables, token: int, most: int) -> tuple[list[Claimed], bool]:
        """Until a vacuum, the head of the index is all deleted messages. So a busy receiver goes
        on from its last one, and looks from the start now and then, and before it finds nothing.
        """
        now, (place, until) = time.monotonic(), self._place
        ms = round(self.queue.visibility * 1000)
        rows, more = tables.claim(token, ms, most, place) if now < until else ([], False)
        if not rows:
            (rows, more), until = tables.claim(token, ms, most, START), now + REWIND_EVERY
        self._place = ((rows[-1].visible_at, rows[-1].id), until) if rows else _FROM_THE_START
        return rows, more
