"""What the commands that look and steer share: their options, and an `Admin` to ask."""

import functools
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import click

from coordinator._cli import options
from coordinator._cli.printing import print_json
from coordinator._errors import ConfigError
from coordinator.admin import Admin

LIMIT = 5.0
"""Seconds for the store to answer. With start-up, a command gives up on it within ten."""


def common(command: Any) -> Any:
    """Pass `admin` and `as_json`. Put it nearest the function."""

    @functools.wraps(command)
    def connected(url: str, ttl: float, **given: Any) -> Any:
        # Leaving the block withdraws a request that would otherwise fire later.
        with _exiting_on_signals(), Admin(url, ttl=ttl, timeout=LIMIT) as admin:
            return command(admin=admin, **given)

    return options.url(options.ttl()(options.as_json(options.logs("warning")(connected))))


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    # Under nohup, HUP stays ignored.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


# These commands never stand, but a script may give every command the same options.
unused_node = click.option("--node", hidden=True, expose_value=False)
reason = click.option(
    "--reason", metavar="TEXT", help="Why, for `coordinator history`. Up to 500 characters."
)


def timeout(default: str, what: str) -> Callable[[Any], Any]:
    return click.option(
        "--timeout",
        type=options.Duration(),
        default=default,
        show_default=True,
        help=f"How long to wait for {what}.",
    )


def parse_time(text: str) -> datetime:
    """UTC, unless it has an offset. Raises `ValueError`."""
    moment = datetime.fromisoformat(text.strip().upper())
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError(text) from None


def _slot(_ctx: click.Context, _option: click.Parameter, text: str | None) -> datetime | None:
    try:
        return None if text is None else parse_time(text)
    except ValueError:
        raise ConfigError(
            f"bad --slot {text!r:.100}: give a slot's time as `coordinator history` shows it, such "
            "as 2030-01-31T03:00 (UTC unless it has an offset)"
        ) from None


def slot(summary: str) -> Callable[[Any], Any]:
    return click.option("--slot", metavar="TIME", callback=_slot, help=summary)


def report(as_json: bool, result: object, *lines: str) -> None:
    if as_json:
        print_json(result)
    else:
        click.echo("\n".join(lines))
