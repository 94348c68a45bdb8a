"""One stream of what happened, for logs, metrics and drills alike."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from coordinator._model import printable
from coordinator._runtime.log_queue import log_queue

log = logging.getLogger("coordinator")

Listener: TypeAlias = Callable[[str, Mapping[str, Any]], None]


class Events:
    """Listeners are our own code, never the host's: they are called on whichever thread emits."""

    def __init__(self, node: str) -> None:
        self.listeners: list[Listener] = []
        self.node = node

    def emit(
        self, level: int, event: str, *, exc_info: BaseException | None = None, **fields: Any
    ) -> None:
        for listener in self.listeners:
            listener(event, fields)
        if log.isEnabledFor(level):
            fields = {"node": self.node, **fields}
            size = sum(len(value) for value in fields.values() if isinstance(value, str))
            log_queue.put(partial(_log, time.time(), level, event, fields, exc_info), size)


def report(
    level: int, event: str, fields: dict[str, Any], error: BaseException | None = None
) -> None:
    """Log at once, for code that has no engine and runs on the host's own thread."""
    if log.isEnabledFor(level):
        _log(time.time(), level, event, fields, error)


def _log(
    when: float, level: int, event: str, fields: dict[str, Any], error: BaseException | None
) -> None:
    """Even the record is made here, since the host may have a factory for those."""
    text = " ".join(f"{k}={printable(str(v), 2000)}" for k, v in fields.items())
    extra = {"coordinator_event": event, "coordinator_fields": fields}
    failure = None if error is None else (type(error), error, error.__traceback__)
    record = log.makeRecord(
        log.name, level, __file__, 0, "%s: %s", (event, text), failure, "emit", extra
    )
    record.relativeCreated -= (record.created - when) * 1000
    record.created, record.msecs = when, when % 1 * 1000 // 1
    log.handle(record)
