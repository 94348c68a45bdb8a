"""The library logs through `logging` and configures nothing. The command renders those records."""

import logging
import os
import sys
from typing import Any

import structlog
from structlog.typing import EventDict

from coordinator._engine.events import describe
from coordinator._model import printable

_OURS = ("event", "level", "timestamp", "logger", "exception")


def configure(style: str, level: str) -> None:
    """Send logs to standard error, one line each. Only the debug level shows tracebacks."""
    debug = level == "debug"

    def unpack(_logger: object, _method: str, entry: EventDict) -> EventDict:
        record: logging.LogRecord = entry["_record"]
        entry["event"] = getattr(record, "coordinator_event", entry["event"])
        for key, value in getattr(record, "coordinator_fields", {}).items():
            entry[f"{key}_" if key in _OURS else key] = value
        if not record.name.startswith("coordinator"):
            entry["logger"] = record.name
        if not debug and (failure := entry.pop("exc_info", None)) and failure[1]:
            entry.setdefault("error", describe(failure[1]))
        return entry

    render: list[Any] = [structlog.processors.JSONRenderer(default=str)]
    if style == "text":
        colors = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        render = [_make_printable, structlog.dev.ConsoleRenderer(24, colors, sort_keys=False)]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
                structlog.processors.TimeStamper("iso"),
                structlog.stdlib.add_log_level,
                unpack,
                structlog.processors.format_exc_info,
            ],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    # Drivers repeat what the engine reports, and at their lower levels they log credentials.
    logging.basicConfig(
        handlers=[handler], level=logging.WARNING if debug else logging.CRITICAL, force=True
    )
    for name in ("coordinator", "coordinator_backends"):
        logging.getLogger(name).setLevel(level.upper())


def _make_printable(_logger: object, _method: str, entry: EventDict) -> EventDict:
    return {
        key: value if key == "exception" else printable(str(value), 10_000)
        for key, value in entry.items()
    }
