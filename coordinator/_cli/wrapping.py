"""The options that `run`, `cron`, `once` and `preview` share."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from coordinator._cli import options

if TYPE_CHECKING:
    from coordinator.aio import Coordinator, Election

_NO_PROGRAM = "there is no such program; check its name and PATH"

command = click.argument("command", metavar="-- CMD...", nargs=-1, required=True)
tz = click.option("--tz", metavar="ZONE", help="The schedule's time zone.  [default: UTC]")
user_column = click.option(
    "--user-column", is_flag=True, help="Entries name a user, as in /etc/crontab and /etc/cron.d."
)
drain = click.option(
    "--drain",
    type=options.Duration(zero=True),
    default="30s",
    show_default=True,
    help="How long commands get to finish, at a stop or a handover.",
)
keep_output = click.option(
    "--keep-output",
    type=click.Choice(["failed", "always", "never"], case_sensitive=False),
    default="failed",
    show_default=True,
    envvar="COORDINATOR_KEEP_OUTPUT",
    show_envvar=True,
    help="Which runs leave the end of their output in the store, for `coordinator logs`.",
)
_priority = click.option(
    "--priority", type=int, default=0, help="A candidate with a higher one takes over."
)
_fast_failover = click.option(
    "--fast-failover", is_flag=True, help="If this process is killed, free its lease at once."
)


def candidate(function: Any) -> Any:
    """Pass `url`, `ttl`, `node`, `drain`, `fences`, `priority`, `fast_failover` and `listen`."""
    stack = (options.store, drain, options.fences, _priority, _fast_failover, options.listen)
    for option in reversed(stack):
        function = option(function)
    return function


def require_program(program: str) -> None:
    """Exit as a shell would. It is checked at the start, not when a standby takes over."""
    if shutil.which(program):
        return
    found = os.path.exists(program) if os.sep in program else shutil.which(program, os.F_OK)
    why = "it is not an executable file; see chmod +x" if found else _NO_PROGRAM
    error = click.ClickException(f"cannot run {program!r}: {why}")
    error.exit_code = 126 if found else 127  # type: ignore[misc, unused-ignore]
    raise error


@contextmanager
def standing(
    name: str, *, fences: Sequence[str], priority: int, listen: str | None, **settings: Any
) -> "Iterator[tuple[Coordinator, Election]]":
    """A coordinator and its election, not yet started, from what `candidate` passes."""
    from coordinator._cli.fences import open_fence
    from coordinator._runtime.log_queue import queued_logs
    from coordinator._watchdog.groups import adopt_orphans
    from coordinator.aio import Coordinator

    adopt_orphans()  # If the watchdog is killed, its commands are then ours to reap.
    co = Coordinator(**settings)
    election = co.election(name, fences=[open_fence(url) for url in fences], priority=priority)
    # This thread hears the signals and sees to the jobs, so it must not wait for the log either.
    with queued_logs(), options.listening(co, listen):
        yield co, election
