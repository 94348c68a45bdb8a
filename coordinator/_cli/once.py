"""`coordinator once`: from each host's own cron, run a slot on one host."""

import time
from typing import Any

import click

from coordinator._cli import options, wrapping
from coordinator._errors import ConfigError
from coordinator._model import check_name


@click.command(
    epilog="""\b
Examples:
  coordinator once digest --every 1h -- ./send-digest
  coordinator once backup --cron '30 2 * * *' --tz Europe/Rome -- ./backup.sh

Give each job its own NAME, and the schedule that the host's cron calls it on.
"""
)
@options.name
@wrapping.command
@click.option("--every", metavar="DURATION", help="Slots are multiples of this since 1970, in UTC.")
@click.option("--cron", metavar="EXPR", help="Slots are the times of this cron expression.")
@wrapping.tz
@options.store
@wrapping.drain
@wrapping.keep_output
@options.logs("error")
def once(
    name: str,
    command: tuple[str, ...],
    every: str | None,
    cron: str | None,
    tz: str | None,
    **settings: Any,
) -> int:
    """Run CMD, unless some host has already taken the latest slot of NAME.

    The host that takes the slot exits with CMD's status. The others exit with 0 and no output,
    however late they come. If the store cannot be reached, nothing runs and the exit code is 69.
    """
    arrived = time.time_ns() // 1_000_000
    import asyncio

    from coordinator._commands.once import run_once
    from coordinator._tasks.schedule import parse_schedule
    from coordinator.aio import Coordinator

    check_name(name, "election")
    if (every is None) == (cron is None):
        raise ConfigError("give one schedule: --every (such as 1h) or --cron ('0 * * * *')")
    if every is not None and tz is not None:
        raise ConfigError("--every counts from 1970 in UTC, and takes no --tz: use --cron for that")
    schedule = parse_schedule(every, cron, tz or "UTC")
    wrapping.require_program(command[0])
    return asyncio.run(run_once(Coordinator(**settings), name, schedule, arrived, command))
