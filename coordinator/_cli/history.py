"""`coordinator history`: past terms, runs and what operators did."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import get_args

import click

from coordinator._cli import operating, options
from coordinator._cli.printing import cell, print_json, span, table
from coordinator._errors import ConfigError
from coordinator._model import seconds
from coordinator.admin import ActionRecord, Admin, RunOutcome, RunRecord, TermRecord

SHOWN = 50


def _moment(_ctx: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        return operating.parse_time(text)
    except ValueError:
        pass
    if re.fullmatch(r"\d{8,}(\.\d*)?", text.strip()):
        raise ConfigError(
            f"bad {option.opts[0]} {text!r:.100}: it looks like a date or a Unix time, and not "
            "like seconds ago. Give a time such as 2030-01-31T03:00, or a unit, as in 120d"
        )
    try:
        return datetime.now(UTC) - timedelta(seconds=seconds(text, "time", zero=True))
    except ConfigError:
        raise ConfigError(
            f"bad {option.opts[0]} {text!r:.100}: give a time such as 2030-01-31T03:00 (UTC unless "
            "it has an offset), or how long ago, such as 2h"
        ) from None


@click.command(
    epilog="""\b
Examples:
  coordinator history billing
  coordinator history billing --task charge --outcome failed --since 12h
  coordinator history billing --json
"""
)
@options.name
@click.option("--task", metavar="TASK", help="Only this task's runs and actions.")
@click.option("--node", metavar="NODE", help="Only this node's terms, runs and actions.")
@click.option(
    "--outcome",
    "outcomes",
    type=click.Choice(get_args(RunOutcome), case_sensitive=False),
    multiple=True,
    help="Only runs with this outcome. Repeatable.",
)
@click.option("--since", metavar="TIME", callback=_moment, help="A time, or how long ago.")
@click.option("--until", metavar="TIME", callback=_moment, help="A time, or how long ago.")
@click.option(
    "--limit",
    type=click.IntRange(1),
    metavar="N",
    help=f"Only the newest N of each kind.  [default: {SHOWN}, or all with --json]",
)
@operating.common
def history(
    admin: Admin,
    name: str,
    task: str | None,
    node: str | None,
    outcomes: Sequence[RunOutcome],
    since: datetime | None,
    until: datetime | None,
    limit: int | None,
    as_json: bool,
) -> None:
    """Show the terms and runs of election NAME, and what operators did to it, oldest first.

    Times are in UTC. --since and --until take a time, or how long ago, such as 2h. A bare number is
    seconds ago, but one of eight digits or more is a date (20300131) or is refused. With --limit or
    --since, older runs are read only as far back as they are shown.
    """
    limit = limit or (None if as_json else SHOWN)
    past = admin.history(
        name, task=task, node=node, outcomes=outcomes, since=since, until=until, limit=limit
    )
    if as_json:
        return print_json(past)
    header = "NODE", "TOKEN", "BEGAN", "LASTED", "WHY IT ENDED"
    _section("terms", header, [*map(_term, past.terms)], past.older_terms)
    click.echo()
    columns = "TASK", "SLOT", "NODE", "ATTEMPT", "TOOK", "OUTCOME", "DETAIL"
    _section("runs", columns, [*map(_run, past.runs)], past.older_runs)
    if past.actions:
        click.echo()
        header = "WHEN", "WHO", "DID", "DETAIL", "REASON"
        _section("actions", header, [*map(_action, past.actions)], past.older_actions)


def _section(
    what: str, header: Sequence[str], rows: list[tuple[object, ...]], older: int | None
) -> None:
    click.echo("\n".join(table(header, rows)) if rows else f"No {what}.")
    if older != 0:
        among = f" of {len(rows) + older:,}" if older else ""
        click.echo(f"(the newest {len(rows):,}{among} {what}; raise --limit for more)")


def _took(row: TermRecord | RunRecord) -> str | None:
    return None if row.seconds is None else span(row.seconds)


def _term(term: TermRecord) -> tuple[object, ...]:
    return term.node, term.token, term.began, _took(term), term.reason or "(leads now)"


def _run(run: RunRecord) -> tuple[object, ...]:
    details = [run.error, *(f"undo failed: {error}" for error in run.undo_errors)]
    if run.count != 1:
        details.append(f"{run.count or 'over 1,000'} slots, to {cell(run.until)}")
    if run.trigger:
        details.append("at the term's start" if run.trigger.startswith("term-") else "triggered")
    if run.rerun:
        details.append("run again")
    detail = "; ".join(filter(None, details))
    return run.task, run.slot, run.node, run.attempt, _took(run), run.outcome, detail


def _action(action: ActionRecord) -> tuple[object, ...]:
    details = [
        f"slot {cell(action.slot)}" if action.slot else None,
        f"until {cell(action.ends)}" if action.ends else None,
        "withdrawn" if action.withdrawn else None,
    ]
    did = " ".join(filter(None, (action.action, action.task, action.node)))
    return action.at, action.by, did, "; ".join(filter(None, details)), action.reason
