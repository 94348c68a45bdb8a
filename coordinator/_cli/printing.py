"""Results on standard output: as JSON, or as plain columns that `grep` and `awk` can read."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import fields
from datetime import datetime
from functools import cache
from typing import Any

import click

from coordinator._model import printable, time_text

MAX_INDENTED = 1_000_000
"""Characters. Indenting is five times as slow, and nobody reads so much without `jq`."""


def print_json(value: Any, *, indent: int | None = 2) -> None:
    """Times become ISO 8601, and dataclasses objects."""
    text = json.dumps(value, default=_plain)
    if indent and len(text) <= MAX_INDENTED:
        text = json.dumps(value, default=_plain, indent=indent)
    click.echo(text)


def _plain(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    return {name: getattr(value, name) for name in _field_names(value.__class__)}


@cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Lines of aligned columns. Cells may hold anybody's text."""
    cells = [list(header), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def cell(value: object) -> str:
    if isinstance(value, datetime):
        return time_text(value)
    return "-" if value is None or value == "" else printable(str(value))


def span(seconds: float) -> str:
    """A duration, to the precision that a person wants."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d{hours}h" if days else f"{hours}h{minutes}m" if hours else f"{minutes}m{rest}s"
