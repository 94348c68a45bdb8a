"""The options that `run`, `cron`, `once` and `preview` share."""

from typing import Any

import click

from coordinator._cli import options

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
