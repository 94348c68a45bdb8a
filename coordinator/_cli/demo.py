"""`coordinator demo`: the gc-pause drill, told as a story, without the fence and then with it."""

import click
from click.core import ParameterSource

from coordinator._address import redact
from coordinator._cli import options
from coordinator._cli.drill import EXITS, INCONCLUSIVE, deployment_for, step
from coordinator._drills import terminal
from coordinator._drills.bank import AMOUNT, OPENING, SAVINGS
from coordinator._drills.checker import check
from coordinator._drills.observations import History
from coordinator._drills.plan import Plan, run_drill
from coordinator._drills.scenarios import SCENARIOS

_INTRODUCTION = f"""\
Three real processes, a, b and c, elect a leader. An account opens at {OPENING[SAVINGS]},
and the leader keeps paying {AMOUNT} into it. We freeze the leader, as a long
garbage collection would."""


@click.command(
    epilog="""\b
Examples:
  coordinator demo
  coordinator demo --url etcd://localhost:2379
"""
)
@options.optional_url
@options.ttl("2s")
@options.logs("error")
def demo(url: str | None, ttl: float) -> int:
    """Freeze a leader, with and without the fence.

    It needs no server. With --url or COORDINATOR_URL it works in throwaway namespaces of that
    store. It exits non-zero unless the fence kept the balance right.
    """
    plans = [Plan(SCENARIOS["gc-pause"], ttl, fenced=fenced) for fenced in (False, True)]
    deployments = [deployment_for(plan, None, url) for plan in plans]
    if url:
        given = click.get_current_context().get_parameter_source("url")
        source = "--url" if given is ParameterSource.COMMANDLINE else "COORDINATOR_URL"
        click.echo(f"Playing in throwaway namespaces of {redact(url)}, from {source}", err=True)
    click.echo(_INTRODUCTION)
    for number, (plan, deployment) in enumerate(zip(plans, deployments, strict=True), 1):
        title = f"{number}. {'With' if plan.fenced else 'Without'} the fence"
        click.secho(f"\n{title}", bold=True)
        history = run_drill(plan, deployment, lambda at, text: click.echo(step(at, text)))
        verdict = check(history)
        if verdict.doubts or (plan.fenced and not verdict.passed):
            click.echo("\n".join(["", *terminal.render(history, verdict)]))
            return EXITS[verdict.outcome] if plan.fenced else INCONCLUSIVE
        _audit(history)
    click.echo(
        "\nA frozen process cannot know that it was replaced, so the database has to check.\n"
        "More failures to rehearse: coordinator drill --list"
    )
    return 0


def _audit(history: History) -> None:
    (account,) = (account for account in history.accounts if account.name == SAVINGS)
    payments = [entry.amount for entry in history.ledger if entry.account == SAVINGS]
    due = account.opening + sum(payments)
    right = account.closing == due
    click.secho(
        f"  {'RIGHT' if right else 'CORRUPTED'}: in the end there are {len(payments)} payments, "
        f"which make {due}, and the balance is {account.closing}.",
        fg="green" if right else "red",
        bold=True,
    )
