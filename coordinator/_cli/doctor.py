"""`coordinator doctor`: check the store and the candidates."""

import click

from coordinator._cli import exits, operating, options
from coordinator._cli.printing import print_json
from coordinator._model import printable
from coordinator.admin import Admin

COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command(
    epilog="""\b
Examples:
  coordinator doctor --url etcd://a:2379,b:2379,c:2379/prod
  coordinator doctor billing --ttl 4s --json
"""
)
@options.optional_name
@operating.unused_node
@operating.common
def doctor(admin: Admin, name: str | None, as_json: bool) -> int:
    """Check the store, and the candidates of election NAME or of every election.

    It does what a leader does, in a scratch election: it takes a lease, renews it, joins and
    writes. It checks quorum, members, the store's settings and the TTL that is really granted, and
    warns of more than 1 s between any two clocks of the candidates and this host. A fence that
    blocks an election, and a task that a wrong clock has put off, are errors.

    Every finding that is not ok says what to do. It exits with 1 on an error, but not on a warning.
    """
    result = admin.doctor(name)
    if as_json:
        print_json(result)
    else:
        width = max(len(finding.check) for finding in result.findings)
        for finding in result.findings:
            level = click.style(finding.level.ljust(7), fg=COLOURS[finding.level])
            click.echo(f"{level}  {finding.check:{width}}  {printable(finding.detail, 2000)}")
            if finding.advice:
                click.echo(f"{'':{width + 9}}  -> {printable(finding.advice, 2000)}")
    return 0 if result.ok else exits.FAILED
