"""`coordinator run`: keep a command running on the leader only."""

from typing import Any

import click

from coordinator._cli import options, wrapping


@click.command(
    epilog="""\b
Examples:
  coordinator run mailer --url etcd://a:2379,b:2379,c:2379/prod -- ./mailer --queue out
  coordinator run billing --fence postgresql://db/bank --fast-failover -- ./charge.sh

CMD gets COORDINATOR_NAMESPACE, COORDINATOR_ELECTION, COORDINATOR_TOKEN and COORDINATOR_TERM.
"""
)
@options.name
@wrapping.command
@wrapping.candidate
@options.logs()
def run(name: str, command: tuple[str, ...], **settings: Any) -> int:
    """Keep CMD running on the leader of election NAME, and nowhere else.

    Signals are passed on. On losing leadership, this ends CMD's whole process group and stands
    again. When CMD exits by itself, this resigns and exits with CMD's status.
    """
    import asyncio

    from coordinator._commands.service import keep_running

    wrapping.require_program(command[0])
    with wrapping.standing(name, **settings) as (co, election):
        return asyncio.run(keep_running(co, election, command))
