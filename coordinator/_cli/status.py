"""`coordinator status`: who leads, who waits and what is due."""

import asyncio
import shutil
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import click

from coordinator._cli import operating, options
from coordinator._cli.operating import LIMIT
from coordinator._cli.output import cell, print_json, table
from coordinator._engine.engine import Engine
from coordinator._errors import Unavailable
from coordinator._operator import reports

FLAGS = ("paused", "overdue", "differs", "retired")


@click.command(
    epilog="""\b
Examples:
  coordinator status --url etcd://a:2379,b:2379,c:2379/prod
  coordinator status billing --watch
  coordinator status billing --json | jq -r '.elections[0].leader.node'
"""
)
@options.optional_name
@click.option("--watch", is_flag=True, help="Keep looking. With --json, one line for each change.")
@operating.unused_node
@operating.common
def status(name: str | None, watch: bool, url: str, ttl: float, as_json: bool) -> None:
    """Show the leader, candidates and tasks of election NAME, or of every election.

    A task is flagged if it is paused, overdue (by more than --ttl), defined differently by the
    candidates (differs), or defined by none of them any more (retired).
    """

    async def look(engine: Engine) -> dict[str, Any]:
        names = [name] if name else await engine.store.within(reports.election_names(engine), LIMIT)
        return {"elections": await reports.each_election(engine, names, reports.status, LIMIT)}

    async def show(engine: Engine) -> None:
        report = await look(engine)
        _print(report, engine, as_json=as_json, watch=watch)
        while watch:
            await asyncio.sleep(1)
            try:
                fresh = await look(engine)
            except Unavailable as error:
                # Old news would be taken for the present, and an outage is worth watching.
                fresh = {"error": str(error)}
            if fresh != report:
                _print(report := fresh, engine, as_json=as_json, watch=watch)

    operating.operate(url, ttl, show)


def _print(report: dict[str, Any], engine: Engine, *, as_json: bool, watch: bool) -> None:
    if as_json:
        return print_json(report, indent=None if watch else 2)
    blocks = ["\n".join(_election(each)) for each in report.get("elections", ())]
    text = "\n\n".join(blocks) or cell(report.get("error", f"No elections in {engine.store.where}"))
    if watch:
        text = f"As of {cell(datetime.now(UTC).replace(microsecond=0))}\n{text}\n"
        if sys.stdout.isatty():
            click.clear()
            lines, room = text.splitlines(), shutil.get_terminal_size().lines - 2
            if len(lines) > room:
                text = "\n".join([*lines[:room], f"({len(lines) - room} more lines)"])
    click.echo(text)


def _election(election: dict[str, Any]) -> Iterator[str]:
    leader, tasks = election["leader"], election["tasks"]
    who = f"led by {cell(leader['node'])}, token {leader['token']}" if leader else "no candidates"
    yield click.style(f"{election['name']}: {who}{', paused' * election['paused']}", bold=True)
    if waiting := election["candidates"][1:]:
        yield f"  waiting: {', '.join(map(_candidate, waiting))}"
    if tasks:
        header = ("TASK", "SCHEDULE", "LAST", "OUTCOME", "NEXT", "NOTES")
        yield from (f"  {line}" for line in table(header, map(_task, tasks)))
    for task in tasks:
        for each in task["definitions"]:
            definition = cell(each["definition"] or "missing")
            yield f"  {task['name']} on {cell(each['node'])}: {definition}"


def _candidate(candidate: dict[str, Any]) -> str:
    note = f" (priority {candidate['priority']})" if candidate["priority"] else ""
    return cell(candidate["node"]) + (" (another program)" if candidate["foreign"] else note)


def _task(task: dict[str, Any]) -> tuple[object, ...]:
    last = task["last"] or {"slot": task["last_success"], "outcome": None}
    notes = [flag for flag in FLAGS if task[flag]]
    notes += [f"running since {cell(run['started'])}" for run in task["running"][:1]]
    due = None if task["paused"] else task["next"]
    return task["name"], task["schedule"], last["slot"], last["outcome"], due, ", ".join(notes)
