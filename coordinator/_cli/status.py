"""`coordinator status`: who leads, who waits, what is due and what needs a person."""

import gc
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import click

from coordinator._cli import exits, operating, options
from coordinator._cli.printing import cell, print_json, table
from coordinator._errors import ConfigError, Unavailable
from coordinator._model import printable
from coordinator.admin import (
    Admin,
    CandidateStatus,
    Concern,
    ElectionStatus,
    PauseStatus,
    StatusResult,
    TaskStatus,
)

CONCERNS_SHOWN = 10


@click.command(
    epilog="""\b
Examples:
  coordinator status --url etcd://a:2379,b:2379,c:2379/prod
  coordinator status billing --watch
  coordinator status --check || page-somebody
  coordinator status billing --json | jq -r '.elections[0].leader.node'
"""
)
@options.optional_name
@click.option("--watch", is_flag=True, help="Keep looking. With --json, one line for each change.")
@click.option(
    "--check", is_flag=True, help="Show only what needs a person, and exit with 1 if any."
)
@operating.unused_node
@operating.common
def status(admin: Admin, name: str | None, watch: bool, check: bool, as_json: bool) -> int:
    """Show the leader, candidates and tasks of election NAME, or of every election.

    A task is flagged as `paused` if it or its election is; `overdue` if a slot has been due for
    longer than --ttl; `ahead` if it has been claimed up to over a minute past this host's clock,
    and waits for that time; `differs` if the candidates define it differently, or some lack it; and
    `retired` if none defines it any more.

    It also shows a leader that is draining, each node's crontab version, each entry's command, the
    cordons, and the first ten things that need a person. --check shows all of those things.

    --watch looks every second, and prints each change. If the store goes away meanwhile, it shows
    the error (with --json, as {"error": ...}) and keeps looking.
    """
    if watch and check:
        raise ConfigError("--check ends with a verdict, and --watch never ends: give one of them")
    # Thousands of tasks are many objects and no garbage, and looking for some takes a fifth longer.
    gc.set_threshold(200_000)
    result = admin.status(name)
    if watch:
        _watch(admin, name, result, as_json)
    elif as_json:
        print_json(result)
    elif check:
        click.echo("\n".join(_concerns(result.attention)) or "Nothing needs attention.")
    else:
        click.echo(_text(result))
    return exits.FAILED if check and result.attention else 0


def _watch(admin: Admin, name: str | None, first: StatusResult, as_json: bool) -> None:
    fresh: StatusResult | str = first
    shown = None
    while True:
        if fresh != shown and as_json:
            print_json({"error": fresh} if isinstance(fresh, str) else fresh, indent=None)
        elif fresh != shown:
            _redraw(cell(fresh) if isinstance(fresh, str) else _text(fresh))
        shown = fresh
        time.sleep(1)
        try:
            fresh = admin.status(name)
        except Unavailable as error:
            # The last report must not be taken for the present one.
            fresh = str(error)


def _redraw(text: str) -> None:
    text = f"As of {cell(datetime.now(UTC).replace(microsecond=0))}\n{text}\n"
    if sys.stdout.isatty():
        click.clear()
        lines, room = text.splitlines(), shutil.get_terminal_size().lines - 2
        if len(lines) > room:
            text = "\n".join([*lines[:room], f"({len(lines) - room} more lines)"])
    click.echo(text)


def _text(result: StatusResult) -> str:
    blocks = [[*_election(each)] for each in result.elections] or [["No elections."]]
    if result.cordons:
        rows = [(each.node, each.since, each.by, each.reason) for each in result.cordons]
        blocks.append(table(("CORDONED", "SINCE", "BY", "REASON"), rows))
    if result.attention:
        lines = [f"  {line}" for line in _concerns(result.attention[:CONCERNS_SHOWN])]
        if more := len(result.attention[CONCERNS_SHOWN:]):
            lines.append(f"  ({more:,} more: see `coordinator status --check`)")
        blocks.append([click.style("Needs attention:", bold=True), *lines])
    return "\n\n".join(map("\n".join, blocks))


def _concerns(concerns: Sequence[Concern]) -> Iterator[str]:
    for each in concerns:
        where = f"{each.election}: " if each.task or each.node else ""
        yield f"{where}{printable(each.detail, 2000)}"
        yield f"  -> {printable(each.advice, 2000)}"


def _election(election: ElectionStatus) -> Iterator[str]:
    leader, tasks = election.leader, election.tasks
    notes = [f"led by {cell(leader.node)}, token {leader.token}" if leader else "no candidates"]
    if election.blocked:
        notes = ["blocked by a fence"]
    if election.draining:
        notes.append(f"draining since {cell(election.draining)}")
    if election.pause:
        notes.append(_paused(election.pause))
    yield click.style(f"{election.name}: {', '.join(notes)}", bold=True)
    if waiting := election.candidates[1:]:
        yield f"  waiting: {', '.join(map(_candidate, waiting))}"
    versions: dict[str, list[str]] = {}
    for each in election.candidates:
        if each.crontab:
            refused = " (reload refused)" if each.crontab.refused else ""
            versions.setdefault(each.crontab.version, []).append(cell(each.node) + refused)
    for version, nodes in versions.items():
        yield f"  crontab {cell(version)}: {', '.join(nodes)}"
    if tasks:
        header = ("TASK", "SCHEDULE", "LAST", "OUTCOME", "NEXT", "NOTES", "COMMAND")
        width = len(header) if any(task.command for task in tasks) else -1
        rows = (_task(task)[:width] for task in tasks)
        yield from (f"  {line}" for line in table(header[:width], rows))
    for task in tasks:
        for defined in task.definitions:
            yield f"  {task.name} on {cell(defined.node)}: {cell(defined.definition or 'missing')}"


def _paused(pause: PauseStatus | None) -> str:
    until = f" until {cell(pause.ends)}" if pause and pause.ends else ""
    return f"paused{until}" + (f" by {cell(pause.by)}" if pause and pause.by else "")


def _candidate(candidate: CandidateStatus) -> str:
    note = f" (priority {candidate.priority})" if candidate.priority else ""
    return cell(candidate.node) + (" (another program)" if candidate.foreign else note)


def _task(task: TaskStatus) -> tuple[object, ...]:
    flags = {
        _paused(task.pause): task.paused,
        "overdue": task.overdue,
        "ahead": task.ahead,
        "differs": task.differs,
        "retired": task.retired,
    }
    notes = [flag for flag, raised in flags.items() if raised]
    notes += [f"running since {cell(run.started)}" for run in task.running[:1]]
    slot, outcome = (task.last.slot, task.last.outcome) if task.last else (task.last_success, None)
    due = None if task.paused else task.next
    return task.name, task.schedule, slot, outcome, due, ", ".join(notes), task.command
