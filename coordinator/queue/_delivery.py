"""One delivery of a message, and the right to write that comes with it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from coordinator._engine.events import log
from coordinator._errors import ConfigError, StaleToken
from coordinator._steps import StepRefused, Steps
from coordinator.fences._guard import enclosing
from coordinator.fences._ledger import RUN, SqlLedger
from coordinator.fences._link import Link, Right
from coordinator.fences._transaction import fenced

if TYPE_CHECKING:
    from coordinator.queue._table import QueueTable

HELD = "id = :id AND token = :token"


def steps_of(queue: str, id: int, sent_at: int) -> dict[str, str]:
    """Where a message's steps are recorded. The time tells apart ids from a recreated table."""
    return {"owner": f"queue:{queue}", "run": f"{id}@{sent_at}"}


@dataclass(slots=True, eq=False)
class Delivery:
    table: "QueueTable"
    id: int
    token: int
    key: str | None
    body: str
    sent_at: int
    attempt: int
    may_have_steps: bool
    steps: Steps = field(default_factory=Steps)
    handled: bool = False
    """Whether a handler has it, which can be replayed to undo its steps."""
    deleted: bool = False

    def __str__(self) -> str:
        return f"message {self.id} of queue {self.table.name!r}"

    def delete(self, link: Link) -> None:
        if not self.deleted:
            with fenced(link, Finishing(self)):
                pass

    def extend(self, link: Link, seconds: float) -> None:
        right = Holding(self)
        right.check()
        inside = enclosing(link.identity)
        # On SQLite the open transaction is the only writer, so nobody can receive meanwhile.
        connect: AbstractContextManager[Connection] = (
            nullcontext(inside)
            if inside and link.dialect == "sqlite"
            else link.alone(spare=bool(inside))
        )
        hide = f"UPDATE coordinator_message SET visible_at = {{now}} + :ms WHERE {HELD}"
        with connect as conn:
            held = link.execute(conn, hide, ms=round(seconds * 1000), **right.params).rowcount
        if not held:
            raise right.refused()

    def once(
        self, step: str, fn: Callable[..., Any], undo: Callable[..., Any] | None, *, aio: bool
    ) -> Any:
        if undo is not None and not self.handled:
            raise ConfigError(
                f"step {step!r} has an undo, which after a crash only a handler can run: "
                "use queue.handle(function) in place of receive()"
            )
        self.may_have_steps = True
        ledger = self.ledger()
        take = ledger.once(self.table, self.steps, Holding(self), step, fn, undo, aio=aio)
        return self.table.database.bind(take, aio=aio)()

    def ledger(self) -> SqlLedger:
        # Its records go when the message does, so it needs no watermark.
        place = steps_of(self.table.name, self.id, self.sent_at)
        owner, run = place["owner"], place["run"]
        return SqlLedger(self.table.database, Holding(self), owner, run, "", self.sent_at)


class Holding(Right):
    """Writes that leave the message in the queue."""

    holds = f"SELECT 1 FROM coordinator_message WHERE {HELD}"

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self.params = {"id": delivery.id, "token": delivery.token}
        self.enter = f"SELECT coordinator_enter_message({delivery.id:d}, {delivery.token:d})"

    def check(self) -> None:
        if self.delivery.deleted:
            raise ConfigError(f"{self.delivery} has been deleted: do all of its work before that")

    def refused(self) -> StaleToken:
        self.check()
        delivery = self.delivery
        fields = {"queue": delivery.table.name, "message": delivery.id, "attempt": delivery.attempt}
        report(logging.WARNING, "stale write refused", fields)
        return StaleToken(
            f"{delivery} is no longer this worker's, and nothing was written. If the work takes "
            f"longer than {delivery.table.visibility:g}s, call extend() or raise `visibility`"
        )

    def leave(self, link: Link, conn: Connection) -> str | None:
        return self._leave(finished=False)

    def _leave(self, *, finished: bool) -> str:
        delivery = self.delivery
        return f"CALL coordinator_leave_message({delivery.id:d}, {delivery.token:d}, {finished})"


class Finishing(Holding):
    """Writes that commit together with the message's deletion."""

    def leave(self, link: Link, conn: Connection) -> str | None:
        delivery = self.delivery
        if delivery.may_have_steps:
            place = steps_of(delivery.table.name, delivery.id, delivery.sent_at)
            for table in ("coordinator_run", "coordinator_step"):
                link.execute(conn, f"DELETE FROM {table} WHERE {RUN}", **place)
        if link.dialect == "sqlite":
            link.execute(conn, f"DELETE FROM coordinator_message WHERE {HELD}", **self.params)
        return self._leave(finished=True)

    def check(self) -> None:
        super().check()
        if self.delivery.steps.replaying:
            raise StepRefused(f"{self.delivery} has failed for good, and is being undone")

    def committed(self) -> None:
        self.delivery.deleted = True


def report(
    level: int, event: str, fields: dict[str, Any], error: BaseException | None = None
) -> None:
    text = " ".join(f"{name}={value}" for name, value in fields.items())
    extra = {"coordinator_event": event, "coordinator_fields": fields}
    log.log(level, "%s: %s", event, text, exc_info=error, extra=extra)
