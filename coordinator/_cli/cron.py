"""`coordinator cron`: run a crontab on the leader only."""

from functools import partial
from typing import Any

import click

from coordinator._cli import options, wrapping


@click.command(
    epilog="""\b
Examples:
  coordinator cron nightly nightly.crontab --url etcd://a:2379,b:2379,c:2379/prod
  coordinator cron system /etc/coordinator/crontab --user-column --tz Europe/Rome

\b
A comment above an entry names it, or sets its options:
  # coordinator: name=backup timeout=2h attempts=3 catch_up=none overlap=true
  # coordinator: retries=3 backoff=1m keep_output=always
  # coordinator: ping=$BACKUP_PING on_failure="mail -s 'backup failed' ops"
"""
)
@options.name
@click.argument("file", type=click.Path(readable=False))
@wrapping.tz
@wrapping.user_column
@wrapping.candidate
@wrapping.keep_output
@options.logs()
def cron(name: str, file: str, tz: str | None, user_column: bool, **settings: Any) -> None:
    """Run the crontab FILE on the leader of election NAME, and nowhere else.

    Output goes to the log. SIGHUP loads the file again; if it is broken, the old schedule stays.
    Check a file first with `coordinator preview`.
    """
    import asyncio

    from coordinator._commands import crontab
    from coordinator._commands.jobs import run_crontab

    load = partial(crontab.load, file, tz=tz, user_column=user_column)
    with wrapping.standing(name, **settings) as (co, election):
        asyncio.run(run_crontab(co, election, load))
