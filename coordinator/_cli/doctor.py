"""`coordinator doctor`: check the store and the candidates."""

from dataclasses import asdict

import click

from coordinator._cli import exits, operating, options
from coordinator._cli.output import print_json
from coordinator._model import printable
from coordinator._operator.doctor import examine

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
def doctor(name: str | None, url: str, ttl: float, as_json: bool) -> int:
    """Check the store, and the candidates of election NAME or of every election.

    It checks reachability, quorum, the right to write, the TTL that is really granted, the
    candidates' clocks and the store's settings. It exits with 1 on an error, but not on a warning.
    """
    findings = operating.operate(url, ttl, lambda engine: examine(engine, name, operating.LIMIT))
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": [asdict(finding) for finding in findings]})
    else:
        width = max(len(finding.check) for finding in findings)
        for finding in findings:
            level = click.style(finding.level.ljust(7), fg=COLOURS[finding.level])
            click.echo(f"{level}  {finding.check:{width}}  {printable(finding.detail, 2000)}")
            if finding.advice:
                click.echo(f"{'':{width + 9}}  -> {printable(finding.advice, 2000)}")
    return 0 if healthy else exits.FAILED
