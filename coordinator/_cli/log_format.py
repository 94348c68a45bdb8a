"""The library logs through `logging` and configures nothing. The command renders those records."""

import logging
import os
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import structlog
from structlog.typing import EventDict

from coordinator._model import describe, printable

_OURS = ("event", "level", "timestamp", "logger", "exception")


class _StandardError(logging.Handler):
    """Blocked on a full pipe, it holds no lock that `logging` or `sys.stderr` needs at exit."""

    _turn = threading.RLock()

    def acquire(self) -> None:
        pass

    def release(self) -> None:
        pass

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n".encode(sys.stderr.encoding, "backslashreplace")
        with self._turn, suppress(OSError):  # There is nowhere left to report that.
            while line:
                line = line[os.write(sys.stderr.fileno(), line) :]


def configure(style: str, level: str) -> None:
    """Send logs to standard error, one line each. Only the debug level shows tracebacks."""
    debug = level == "debug"

    def unpack(_logger: object, _method: str, entry: EventDict) -> EventDict:
        record: logging.LogRecord = entry["_record"]
        entry["timestamp"] = f"{datetime.fromtimestamp(record.created, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        entry["event"] = getattr(record, "coordinator_event", entry["event"])
        for key, value in getattr(record, "coordinator_fields", {}).items():
            entry[f"{key}_" if key in _OURS else key] = value
        if not record.name.startswith("coordinator"):
            entry["logger"] = record.name
        if not debug and (failure := entry.pop("exc_info", None)) and failure[1] is not None:
            entry.setdefault("error", describe(failure[1]))
        return entry

    render: list[Any] = [structlog.processors.JSONRenderer(default=str)]
    if style == "text":
        colors = os.isatty(2) and not os.environ.get("NO_COLOR")
        plain = structlog.dev.plain_traceback
        text = structlog.dev.ConsoleRenderer(24, colors, sort_keys=False, exception_formatter=plain)
        render = [_make_printable, text]
    handler = _StandardError() if sys.stderr else logging.NullHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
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
