"""`coordinator drill`: rehearse a failure, and get a verdict."""

import os
import secrets
import signal
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from coordinator._cli import exits, options
from coordinator._cli.printing import print_json, table
from coordinator._drills import checker, observations, terminal
from coordinator._drills import junit as xml
from coordinator._drills import report as html
from coordinator._drills.checker import Outcome
from coordinator._drills.deployment import Deployment
from coordinator._drills.live import LiveDrill, LivePlan
from coordinator._drills.local import LocalDeployment
from coordinator._drills.observations import History
from coordinator._drills.plan import Plan, run_drill
from coordinator._drills.scenarios import SCENARIOS
from coordinator._drills.service import Resource, Service, ServiceDeployment
from coordinator._errors import ConfigError
from coordinator._model import check_election, printable

BACKENDS = ("sqlite", "etcd", "zookeeper", "postgresql", "mysql", "redis")
INCONCLUSIVE = 3
EXITS: dict[Outcome, int] = {"held": 0, "broke": exits.FAILED, "could not tell": INCONCLUSIVE}

LIVE, LIVE_TTL = "live", 10.0

_RESULTS = ("--report", "--junit", "--save")
_REHEARSAL = (*_RESULTS, "--backend", "--url", "--ttl", "--rounds", "--seed")
_YOURS = ("--election", "--check", "--timeout")
_FACTS = ("scenario", "backend", "ttl", "seed", "fenced")
_OWN_FACTS = ("election", "checks", "freezes", "leaderless", "affected", "notes")
_FILE = click.Path(dir_okay=False, path_type=Path)


def _writable(_ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    """Checked first, so that no drill is run only to be lost."""
    if path and not (
        path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise ConfigError(
            f"cannot write {param.opts[0]} {str(path)!r}: its folder is missing or read-only"
        )
    return path


@click.command(
    epilog="""\b
Examples:
  coordinator drill --list
  coordinator drill partition --backend etcd --report partition.html
  coordinator drill gc-pause --no-fence --save corrupt.json
  coordinator drill --judge corrupt.json
  coordinator drill crash --url zk://a:2181,b:2181,c:2181 --ttl 10s
  coordinator drill gc-pause --election billing --sweep --resource DATABASE_URL \\
      --check ./no-double-invoice.sh -- python -m shop.worker
  coordinator drill live --election billing --max-failover 15s \\
      --inject 'kubectl delete pod "$COORDINATOR_LEADER"'

\b
Exit codes: 0 every promise held, 1 one broke or a check failed, 3 the drill could not tell.
"""
)
@click.argument(
    "scenario",
    metavar="SCENARIO",
    required=False,
    type=click.Choice([*SCENARIOS, LIVE], case_sensitive=False),
)
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--list", "listing", is_flag=True, help="Describe the scenarios.")
@click.option(
    "--backend",
    type=click.Choice(BACKENDS, case_sensitive=False),
    help="The kind of throwaway store to start. It overrides COORDINATOR_URL.  [default: sqlite]",
)
@options.optional_url
@click.option("--docker", is_flag=True, help="Run in containers.")
@options.ttl("4s")
@click.option(
    "--rounds", type=click.IntRange(1, 100), default=1, help="Times to run it, for one verdict."
)
@click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), help="Repeat an earlier drill's choices."
)
@click.option("--no-fence", is_flag=True, help="Write without the fence, to see what it prevents.")
@click.option("--election", metavar="NAME", help="The election of your COMMAND, or the live one.")
@click.option("--check", metavar="CMD", help="A shell command that exits 0 if your data is sound.")
@click.option(
    "--resource",
    "resources",
    metavar="VAR[=URL]",
    multiple=True,
    help="Give COMMAND this variable, pointed through a relay. Up to 20.",
)
@click.option("--task", metavar="NAME", help="Drill only this task of COMMAND.")
@click.option("--sweep", is_flag=True, help="With gc-pause: freeze at each request of a run.")
@click.option(
    "--max-freezes",
    type=click.IntRange(1, 10_000),
    default=100,
    show_default=True,
    help="End a sweep after this many.",
)
@click.option(
    "--timeout",
    type=options.Duration(),
    default="60s",
    show_default=True,
    help="How long COMMAND gets to join, and each run or command of yours to end.",
)
@click.option(
    "--inject", metavar="CMD", help="With live: harm $COORDINATOR_LEADER, by a shell command."
)
@click.option("--heal", metavar="CMD", help="With live: undo --inject. It runs even after Ctrl-C.")
@click.option(
    "--max-failover", type=options.Duration(), help="With live: fail if nobody leads for longer."
)
@click.option("--yes", is_flag=True, help="With live: do not ask first.")
@click.option("--report", type=_FILE, callback=_writable, help="Write an HTML report here.")
@click.option("--junit", type=_FILE, callback=_writable, help="Write JUnit XML here.")
@click.option("--save", type=_FILE, callback=_writable, help="Save the history here, as JSON.")
@click.option("--judge", type=_FILE, help="Judge a saved history, and run nothing.")
@options.as_json
@options.logs("error")
def drill(
    scenario: str | None,
    listing: bool,
    report: Path | None,
    junit: Path | None,
    save: Path | None,
    judge: Path | None,
    as_json: bool,
    **given: Any,
) -> int:
    """Rehearse a failure and get a verdict.

    Three real candidates move money on a schedule. The drill injects the fault, heals it, and
    judges the six promises from what they reported and what the bank holds. With --url it works
    in a throwaway namespace of your own store, and harms only its own processes.

    With COMMAND, the candidates are three copies of your own service. Their writes are real, so
    give them a scratch database. The scenario `live` drills a running deployment instead.
    """
    if [bool(scenario), listing, bool(judge)].count(True) != 1:
        raise click.UsageError("Give one of SCENARIO, --list and --judge.")
    files = [path.resolve() for path in (report, junit, judge or save) if path]
    if len(set(files)) < len(files) or (judge and save and save.resolve() in files[:-1]):
        raise click.UsageError(
            "A report would overwrite the history, or the other report: give it another name."
        )
    for name in ("check", "inject", "heal", "election", "task"):
        if given[name] is not None and not given[name].strip():
            raise click.UsageError(f"--{name} is empty.")
    if listing:
        _refuse_all_but("--list runs no drill", "--list")
        return _list(as_json)
    if judge:
        _refuse_all_but("--judge runs no drill", "--judge", *_RESULTS)
        history = observations.load(judge)
    else:
        assert scenario
        history = _live(given) if scenario == LIVE else _rehearse(scenario, given)
        click.echo(err=True)
    return _conclude(history, report, junit, save, as_json)


def _typed() -> list[str]:
    """The options that were given on the command line."""
    ctx = click.get_current_context()
    return [
        param.opts[0]
        for param in ctx.command.params
        if isinstance(param, click.Option)
        and ctx.get_parameter_source(param.name or "") is ParameterSource.COMMANDLINE
    ]


def _refuse_all_but(why: str, *allowed: str) -> None:
    """Ignoring `--no-fence` or `--check` would pass one drill's verdict off as another's."""
    for flag in _typed():
        if flag not in (*allowed, "--json") and not flag.startswith("--log"):
            raise click.UsageError(f"{why}, so it goes without {flag}.")


def _election(given: dict[str, Any]) -> str:
    if not given["election"]:
        raise click.UsageError("Name the election to drill, with --election.")
    return check_election(given["election"])


def _progress(seconds: float, text: str) -> None:
    click.echo(step(seconds, text), err=True)


def _rehearse(scenario: str, given: dict[str, Any]) -> History:
    service = _service(scenario, given) if given["command"] else None
    if not service:
        why = "With no `-- COMMAND`, this drills the built-in bank"
        _refuse_all_but(why, *_REHEARSAL, "--docker", "--no-fence")
    seed = secrets.randbelow(1_000_000) if given["seed"] is None else given["seed"]
    plan = Plan(SCENARIOS[scenario], given["ttl"], given["rounds"], seed, not given["no_fence"])
    deployment = deployment_for(plan, given["backend"], given["url"], given["docker"], service)
    plan.check(deployment)
    place = "a throwaway namespace of your" if deployment.borrowed else "a throwaway"
    click.echo(f"Drilling {scenario} on {place} {deployment.backend} store, seed {seed}", err=True)
    if service:
        click.echo("Starting three copies of your command. Their writes are real.", err=True)
    return run_drill(plan, deployment, _progress)


def _service(scenario: str, given: dict[str, Any]) -> Service:
    own = ("--resource", "--task", "--sweep", "--max-freezes")
    _refuse_all_but("This drills copies of your command", *_REHEARSAL, *_YOURS, *own)
    if given["sweep"] and not (scenario == "gc-pause" and given["resources"]):
        raise click.UsageError("--sweep goes with the scenario gc-pause, and needs a --resource.")
    if "--max-freezes" in _typed() and not given["sweep"]:
        raise click.UsageError("--max-freezes goes with --sweep.")
    return Service(
        election=_election(given),
        resources=[Resource.parse(text) for text in given["resources"]],
        **{k: given[k] for k in ("command", "check", "task", "sweep", "max_freezes", "timeout")},
    )


def _live(given: dict[str, Any]) -> History:
    own = ("--url", "--ttl", "--inject", "--heal", "--max-failover", "--yes")
    _refuse_all_but("`live` drills what is running already", *_RESULTS, *_YOURS, *own)
    if given["command"]:
        raise click.UsageError("`live` starts no command. Quote those of --inject and --heal.")
    if given["heal"] and not given["inject"]:
        raise click.UsageError("--heal goes with --inject.")
    if not given["url"]:
        raise click.UsageError("Name the deployment's store, with --url or COORDINATOR_URL.")
    default = click.get_current_context().get_parameter_source("ttl") is ParameterSource.DEFAULT
    plan = LivePlan(
        election=_election(given),
        ttl=LIVE_TTL if default else given["ttl"],
        **{k: given[k] for k in ("url", "inject", "heal", "check", "max_failover", "timeout")},
    )
    _interrupt_on_signals()
    with closing(LiveDrill(plan, _progress)) as live:
        leader = live.leader()
        click.echo("\n".join(printable(line, 2000) for line in live.describe(leader)), err=True)
        if not given["yes"]:
            click.echo("Go ahead? [y/N] ", nl=False, err=True)
            if sys.stdin.readline(100).strip().lower() not in ("y", "yes"):
                raise ConfigError("not confirmed, so nothing was done: answer y, or give --yes")
        return live.run(leader)


def _interrupt_on_signals() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under nohup, it stays ignored.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def deployment_for(
    plan: Plan,
    backend: str | None,
    url: str | None,
    docker: bool = False,
    service: Service | None = None,
) -> Deployment:
    _interrupt_on_signals()
    if url and (backend or docker):
        # A flag outranks COORDINATOR_URL, which an operator's shell may always have set.
        if click.get_current_context().get_parameter_source("url") is ParameterSource.COMMANDLINE:
            raise click.UsageError(
                "--url names a store, so it goes without --backend and --docker."
            )
        url = None
    if not url:
        os.environ.pop("COORDINATOR_PASSWORD", None)
    wants = plan.scenario.needs + plan.scenario.uses
    if service:
        return ServiceDeployment(backend or "sqlite", url or None, wants, service)
    if docker:
        from coordinator._drills.docker import DockerDeployment

        return DockerDeployment(backend or "sqlite", wants)
    return LocalDeployment(backend or "sqlite", url or None, wants)


def step(seconds: float, text: str) -> str:
    return f"{seconds:6.1f} s  {printable(text)}"


def _list(as_json: bool) -> int:
    lacks = {backend: LocalDeployment(backend, None, ()).lacks for backend in BACKENDS}
    stores = {
        name: [backend for backend in BACKENDS if lacks[backend].keys().isdisjoint(scenario.needs)]
        for name, scenario in SCENARIOS.items()
    }
    if as_json:
        print_json(
            [{"name": n, "summary": s.summary, "backends": stores[n]} for n, s in SCENARIOS.items()]
        )
        return 0
    words = {len(BACKENDS): "all", len(BACKENDS) - 1: "not sqlite"}
    rows = [
        (name, words.get(len(stores[name]), ", ".join(stores[name])), scenario.summary)
        for name, scenario in SCENARIOS.items()
    ]
    click.echo("\n".join(table(("SCENARIO", "STORES", "WHAT HAPPENS"), rows)))
    return 0


def _conclude(
    history: History, report: Path | None, junit: Path | None, save: Path | None, as_json: bool
) -> int:
    verdict = checker.check(history)
    if as_json:
        facts = _FACTS + _OWN_FACTS * bool(history.election)
        print_json(verdict.to_json() | {k: v for k, v in asdict(history).items() if k in facts})
    else:
        click.echo("\n".join(terminal.render(history, verdict)))
    if save:
        observations.save(history, save)
    for flag, path, render in (("--report", report, html.render), ("--junit", junit, xml.render)):
        try:
            if path:
                path.write_text(render(history, verdict), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write {flag} {str(path)!r}: {error.strerror}") from None
    return EXITS[verdict.outcome]
