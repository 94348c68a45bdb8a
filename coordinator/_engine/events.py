"""One stream of what happened, for logs, metrics and drills alike."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from coordinator._model import printable

log = logging.getLogger("coordinator")

Listener: TypeAlias = Callable[[str, Mapping[str, Any]], None]


class Events:
    """Listeners are called on whichever thread emits, and must not block."""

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
            text = " ".join(f"{k}={printable(str(v), 2000)}" for k, v in fields.items())
            extra = {"coordinator_event": event, "coordinator_fields": fields}
            log.log(level, "%s: %s", event, text, exc_info=exc_info, extra=extra)


def describe(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error}".removesuffix(": "), 1000)
