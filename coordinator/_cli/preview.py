"""`coordinator preview`: when a crontab would fire."""

import sys
from datetime import UTC, datetime
from functools import cache
from urllib.parse import urlsplit

import click
from cronsim import CronSim

from coordinator._cli import options, wrapping
from coordinator._cli.printing import cell, print_json
from coordinator._commands import crontab
from coordinator._errors import ConfigError
from coordinator._model import printable, to_datetime, to_ms
from coordinator._tasks.schedule import Cron, EachTerm, Every, Schedule, zone

MAX_COUNT = 1000
MAX_TIMES = 200_000


@click.command(
    epilog="""\b
Examples:
  coordinator preview nightly.crontab
  crontab -l | coordinator preview - --tz Europe/Rome
  coordinator preview /etc/crontab --user-column --from 2030-03-30T12:00Z --count 5 --json
"""
)
@click.argument("file", type=click.Path(readable=False, allow_dash=True))
@click.option(
    "--from",
    "start",
    metavar="TIME",
    help="Start after this ISO 8601 time, not now. With no offset it is in the zone of --tz.",
)
@click.option(
    "--count",
    type=click.IntRange(1, MAX_COUNT),
    default=3,
    show_default=True,
    help="How many times to show for each entry.",
)
@wrapping.tz
@wrapping.user_column
@options.as_json
def preview(
    file: str, start: str | None, count: int, tz: str | None, user_column: bool, as_json: bool
) -> None:
    """Show each entry of a crontab in words, with its next times. This needs no store."""
    if file == "-":
        if sys.stdin is None:
            raise ConfigError("standard input is closed: pipe a crontab in, or name its file")
        table = crontab.read(sys.stdin.buffer, "standard input", tz=tz, user_column=user_column)
    else:
        table = crontab.load(file, tz=tz, user_column=user_column)
    if len(table.entries) * count > MAX_TIMES:
        raise ConfigError(f"that is over {MAX_TIMES:,} times to show: give a lower --count")
    after = _read_time(start, tz or "UTC")
    for warning in table.warnings:
        click.echo(f"Warning: {warning}", err=True)

    @cache
    def times(schedule: Schedule | None) -> list[datetime]:
        found: list[datetime] = []
        slot = after
        while schedule and len(found) < count and (later := schedule.after(slot)) is not None:
            found.append(to_datetime(slot := later))
        return found

    if as_json:
        print_json(
            [
                {"line": entry.line, "command": entry.command, "times": times(entry.schedule)}
                for entry in table.entries
            ]
        )
    else:
        shown = "\n\n".join(_show(entry, times(entry.schedule)) for entry in table.entries)
        click.echo(shown or f"{printable(table.source)} has no entries")


def _read_time(text: str | None, tz: str) -> int:
    if text is None:
        return to_ms(datetime.now(UTC))
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        if not 1970 <= moment.year < 9000:
            raise ValueError
    except ValueError:
        raise ConfigError(
            f"bad --from {text!r:.80}: write a time from 1970 to 8999, such as 2030-03-30T12:00Z"
        ) from None
    return to_ms(moment if moment.tzinfo else moment.replace(tzinfo=zone(tz)))


def _show(entry: crontab.CrontabEntry, times: list[datetime]) -> str:
    rows = [("when", _in_words(entry)), ("user", entry.user), ("runs", entry.command)]
    retry = f"up to {entry.retries} times, first after {entry.backoff:g}s" if entry.retries else ""
    ping = entry.ping and (urlsplit(entry.ping).hostname or entry.ping)
    rows += [("input", entry.stdin), ("retry", retry), ("ping", ping), ("hook", entry.on_failure)]
    for index, moment in enumerate(times):
        local = f"{moment.astimezone(zone(entry.tz)):%a %Y-%m-%d %H:%M:%S %Z}"
        rows.append(("" if index else "next", f"{cell(moment)}  {local}"))
    details = (f"  {label:6}{printable(text, crontab.MAX_LINE)}" for label, text in rows if text)
    return "\n".join([f"line {entry.line}: {entry.name}", *details])


def _in_words(entry: crontab.CrontabEntry) -> str:
    match entry.schedule:
        case Cron(expression=expression):
            return f"{CronSim(expression, datetime.min).explain()} ({entry.tz})"
        case Every():
            return f"Every {entry.when.split()[1]}"
        case EachTerm():
            return "Once at the start of each term"
    return "Never: there is no such date"
