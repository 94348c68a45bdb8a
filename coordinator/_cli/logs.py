"""`coordinator logs`: the output of a run, from any host."""

import re
from datetime import datetime

import click

from coordinator._cli import operating, options
from coordinator._cli.printing import cell
from coordinator._model import printable
from coordinator.admin import Admin


@click.command(
    epilog="""\b
Examples:
  coordinator logs nightly backup
  coordinator logs nightly backup --slot 2030-01-31T03:00
  coordinator logs nightly backup --json | jq -r .stderr
"""
)
@options.name
@click.argument("task")
@operating.slot("Of this slot.  [default: the newest run that has output]")
@operating.unused_node
@operating.common
def logs(admin: Admin, name: str, task: str, slot: datetime | None, as_json: bool) -> None:
    """Show the end of what a run of TASK wrote, or its traceback.

    Each line starts with its stream, and control characters are shown as escapes. --json gives the
    text as it was written. This exits with 1 if no output is kept.
    """
    result = admin.logs(name, task, slot=slot)
    lines = [
        f"{name}: {task}, slot {cell(result.slot)}, attempt {result.attempt} on "
        f"{cell(result.node)}: {result.outcome}"
        + (f": {cell(result.error)}" if result.error else "")
    ]
    if result.truncated:
        lines.append("(earlier output was left out)")
    streams = {"stdout": result.stdout, "stderr": result.stderr, "traceback": result.traceback}
    for stream, text in streams.items():
        for line in re.split(r"\r?\n", text.rstrip("\r\n")) if text else ():
            spaced = line.expandtabs()
            lines.append(f"{stream} | {printable(spaced, len(spaced))}")
    if not any(streams.values()):
        lines.append("(it wrote nothing)")
    operating.report(as_json, result, *lines)
