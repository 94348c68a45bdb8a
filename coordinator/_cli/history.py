"""`coordinator history`: past terms and runs."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from coordinator._cli import operating, options
from coordinator._cli.operating import LIMIT
from coordinator._cli.output import cell, print_json, span, table
from coordinator._engine.engine import Engine
from coordinator._errors import ConfigError
from coordinator._model import seconds
from coordinator._operator import reports

OUTCOMES = ("succeeded", "failed", "interrupted", "skipped", "running", "undoing")
SHOWN = 50
READING = 120.0
"""For all the pages of a store that has just answered. An election can have thousands of tasks."""


def _moment(_ctx: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except ValueError:
        pass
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
@click.option("--task", metavar="TASK", help="Only this task's runs.")
@click.option("--node", metavar="NODE", help="Only this node's terms and runs.")
@click.option(
    "--outcome",
    "outcomes",
    type=click.Choice(OUTCOMES, case_sensitive=False),
    multiple=True,
    help="Only runs with this outcome. Repeatable.",
)
@click.option("--since", metavar="TIME", callback=_moment, help="A time, or how long ago.")
@click.option("--until", metavar="TIME", callback=_moment, help="A time, or how long ago.")
@click.option(
    "--limit",
    type=click.IntRange(1),
    metavar="N",
    help=f"Only the newest N.  [default: {SHOWN}, or all with --json]",
)
@operating.common
def history(
    name: str,
    task: str | None,
    node: str | None,
    outcomes: Sequence[str],
    since: datetime | None,
    until: datetime | None,
    limit: int | None,
    url: str,
    ttl: float,
    as_json: bool,
) -> None:
    """Show the terms and runs of election NAME, oldest first. Times are in UTC."""

    async def read(engine: Engine) -> dict[str, Any]:
        await engine.store.within(reports.require(engine, name, task), LIMIT)
        return await engine.store.within(reports.history(engine, name, task), READING)

    def wanted(row: dict[str, Any], first: datetime, last: datetime | None) -> bool:
        outside = (since and last and last < since) or (until and first > until)
        return node in (None, row["node"]) and not outside

    report = operating.operate(url, ttl, read)
    # A term whose end was never recorded was over by the time that the next began.
    following = [term["began"] for term in report["terms"][1:]] + [None]
    terms = [
        term
        for term, next_began in zip(report["terms"], following, strict=False)
        if wanted(term, term["began"], term["ended"] or next_began)
    ]
    runs = [
        run
        for run in report["runs"]
        if wanted(run, run["slot"], run["until"] or run["slot"])
        and run["outcome"] in (outcomes or OUTCOMES)
    ]
    if as_json:
        start = -limit if limit else 0
        return print_json({**report, "terms": terms[start:], "runs": runs[start:]})
    limit = limit or SHOWN
    header = ("NODE", "TOKEN", "BEGAN", "LASTED", "WHY IT ENDED")
    _section("terms", header, [_term(term) for term in terms], limit)
    click.echo()
    columns = ("TASK", "SLOT", "NODE", "ATTEMPT", "TOOK", "OUTCOME", "DETAIL")
    _section("runs", columns, [_run(run) for run in runs], limit)


def _section(what: str, header: Sequence[str], rows: list[tuple[object, ...]], limit: int) -> None:
    click.echo("\n".join(table(header, rows[-limit:])) if rows else f"No {what}.")
    if len(rows) > limit:
        click.echo(f"(the newest {limit:,} of {len(rows):,} {what}; raise --limit for more)")


def _took(row: dict[str, Any]) -> str | None:
    return None if row["seconds"] is None else span(row["seconds"])


def _term(term: dict[str, Any]) -> tuple[object, ...]:
    return term["node"], term["token"], term["began"], _took(term), term["reason"] or "(leads now)"


def _run(run: dict[str, Any]) -> tuple[object, ...]:
    details = [run["error"], *(f"undo failed: {error}" for error in run["undo_errors"])]
    if run["count"] != 1:
        details.append(f"{run['count'] or 'over 1,000'} slots, to {cell(run['until'])}")
    if run["trigger"]:
        details.append("at the term's start" if run["trigger"].startswith("term-") else "triggered")
    detail = "; ".join(filter(None, details))
    return run["task"], run["slot"], run["node"], run["attempt"], _took(run), run["outcome"], detail
