"""One delivery of a message, and the right to write that comes with it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, exc

from coordinator._errors import ConfigError, StaleToken, Unavailable
from coordinator._runtime.events import report
from coordinator._sql.connector import Connector, Right
from coordinator._sql.guard import enclosing
from coordinator._sql.statements import Conn, reason
from coordinator._sql.transaction import fenced
from coordinator._steps.passes import Steps, drops_writes
from coordinator._steps.sql_store import RUN, SqlStepStore
from coordinator.queue._settings import QueueSettings
from coordinator.queue._tables import HELD, Claimed, Tables, writers_of_message

DELETE_TRIES = 5
NO_ERROR = "not deleted in time"
"""The stored error of a message whose handler has raised none."""
_ERROR = f"error = coalesce(error, '{NO_ERROR}')"


def run_of(queue: str, id: int, sent_at: int) -> dict[str, str]:
    """Where a message's steps are recorded. The time tells apart ids from a recreated table."""
    return {"owner": f"queue:{queue}", "run": f"{id}@{sent_at}"}


@dataclass(slots=True, eq=False)
class Delivery:
    queue: QueueSettings
    id: int
    token: int
    key: str | None
    body: str
    sent_at: int
    attempt: int
    may_have_steps: bool
    steps: Steps = field(default_factory=Steps)
    group: str | None = None
    schedule: str | None = None
    slot: int | None = None
    handled: bool = False
    """Whether a handler has it, which can be replayed to undo its steps."""
    deleted: bool = False
    given_back: bool = False
    """Whether its latest `extend` was by zero, which lets others receive it."""
    undoing: bool = False
    taken_away: str | None = None
    """Why its worker has given up on the handler, which may still be running."""

    @classmethod
    def of(cls, queue: QueueSettings, token: int, row: Claimed) -> "Delivery":
        again = row.attempt > 0 or bool(row.has_error)  # A resent message has an error.
        stored = row.key, row.body, row.sent_at, row.attempt + 1
        steps = Steps(None if again else set())
        return cls(queue, row.id, token, *stored, again, steps, row.group, row.schedule, row.slot)

    def __str__(self) -> str:
        return f"message {self.id} of queue {self.queue.name!r}"

    @property
    def held(self) -> dict[str, int]:
        """The parameters of `HELD`."""
        return {"id": self.id, "token": self.token}

    @property
    def run(self) -> dict[str, str]:
        return run_of(self.queue.name, self.id, self.sent_at)

    def report(
        self, level: int, event: str, cause: BaseException | None = None, **more: Any
    ) -> None:
        report(level, event, {"queue": self.queue.name, "message": self.id, **more}, cause)

    def delete(self, db: Connector) -> None:
        """The transaction holds no work of the user's, so it can be repeated after a clash."""
        if self.deleted or drops_writes(self.steps):
            return
        for tries_left in reversed(range(DELETE_TRIES)):
            try:
                with fenced(db, Finishing(self)):
                    return
            except exc.DBAPIError as error:
                if not db.passing(error):
                    raise db.explain(error) from error
                if not tries_left:
                    raise Unavailable(
                        f"{self} was not deleted ({reason(error)}): try again, or it comes back"
                    ) from error

    def extend(self, db: Connector, seconds: float) -> None:
        right = Holding(self)
        right.check()
        if drops_writes(self.steps) and seconds < self.queue.visibility:
            return  # A replay must not give away the message that is being undone.
        inside = enclosing(db.identity)
        # On SQLite the open transaction is the only writer, so nobody can receive meanwhile.
        connect: AbstractContextManager[Connection] = (
            nullcontext(inside) if inside and db.one_writer else db.alone(spare=bool(inside))
        )
        hide = f"UPDATE coordinator_message SET visible_at = {{now}} + :ms WHERE {HELD}"
        with connect as conn:
            held = db.execute(conn, hide, ms=round(seconds * 1000), **right.params).rowcount
        if not held:
            raise right.refused()
        self.given_back = not seconds

    def note(self, db: Connector, error: str) -> None:
        with self.queue.connect(db) as tables:
            tables.change(self.id, self.token, "error = :error", error=db.storable(error))

    def release(self, tables: Tables, error: str, delay: float | None = None) -> None:
        """End a failed attempt. The message is due after `delay`, or else as it was."""
        changes = "token = 0, error = :error" + ", visible_at = {now} + :ms" * (delay is not None)
        ms = round((delay or 0) * 1000)
        tables.change(self.id, self.token, changes, error=tables.db.storable(error), ms=ms)

    def put_back(self, tables: Tables) -> None:
        """Use no attempt, unless the last has failed and its steps are being undone.

        The error tells the next holder that the message may have steps.
        """
        attempt = "attempt" if self.undoing else "attempt - 1"
        changes = f"visible_at = {{now}}, attempt = {attempt}, token = 0, {_ERROR}"
        tables.change(self.id, self.token, changes)

    def make_dead_letter(self, db: Connector, problems: list[str]) -> None:
        for problem in problems:
            self.report(logging.ERROR, "undo failed", problem=problem)
        read = f"SELECT error FROM coordinator_message WHERE {HELD}"
        changes = "visible_at = NULL, token = 0, error = :error"
        with self.queue.connect(db) as tables:
            first = tables.execute(read, **self.held).scalar() or NO_ERROR
            error = "; ".join([first, *map(db.storable, problems)])
            marked = tables.change(self.id, self.token, changes, error=error)
            tables.group_changed(self.id)
        if marked:
            self.report(logging.ERROR, "dead letter", error=error)

    def once(
        self, step: str, fn: Callable[..., Any], undo: Callable[..., Any] | None, *, aio: bool
    ) -> Any:
        if undo is not None and not self.handled:
            raise ConfigError(
                f"step {step!r} has an undo, which after a crash only a handler can run: "
                "use queue.handle(function) in place of receive()"
            )
        self.may_have_steps = True
        take = self.step_store(aio=aio).once(self.steps, Holding(self), step, fn, undo, aio=aio)
        return self.queue.database.bind(take, aio=aio)()

    def step_store(self, *, aio: bool) -> SqlStepStore:
        # Its records go when the message does, so it needs no watermark.
        return SqlStepStore(
            id(self.queue),
            self.queue.database,
            "queue",
            Holding(self),
            self.run["owner"],
            self.run["run"],
            task="",
            due_at=self.sent_at,
            # Without a handler, a crash cannot be told from a wish to try a step again.
            records_failures=self.handled,
            aio=aio,
        )


class Holding(Right):
    """Writes that leave the message in the queue."""

    holds = f"SELECT 1 FROM coordinator_message WHERE {HELD}"
    locked_last = True

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self.params, self.writers = delivery.held, writers_of_message(delivery.id)
        self.enter = f"SELECT coordinator_enter_message({delivery.id:d}, {delivery.token:d})"

    def check(self) -> None:
        if self.delivery.deleted:
            raise ConfigError(f"{self.delivery} has been deleted: do all of its work before that")
        if why := self.delivery.taken_away:
            raise StaleToken(f"{self.delivery} is no longer this handler's: {why}")

    def drops_writes(self) -> bool:
        return drops_writes(self.delivery.steps)

    def refused(self) -> StaleToken:
        self.check()
        delivery = self.delivery
        delivery.report(logging.WARNING, "stale write refused", attempt=delivery.attempt)
        return StaleToken(
            f"{delivery} is no longer this worker's, and nothing was written. If the work takes "
            f"longer than {delivery.queue.visibility:g}s, call extend() or raise `visibility`"
        )

    def leave(self, db: Connector, conn: Conn) -> str | None:
        delivery, finished = self.delivery, isinstance(self, Finishing)
        return delivery.queue.tables(db, conn).leave(delivery.id, delivery.token, finished=finished)


class Finishing(Holding):
    """Writes that commit together with the message's deletion."""

    def leave(self, db: Connector, conn: Conn) -> str | None:
        delivery = self.delivery
        if delivery.may_have_steps:
            for table in ("coordinator_run", "coordinator_step"):
                db.execute(conn, f"DELETE FROM {table} WHERE {RUN}", **delivery.run)
        return super().leave(db, conn)

    def committed(self) -> None:
        self.delivery.deleted = True
