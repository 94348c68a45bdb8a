"""`coordinator drill`: rehearse a failure, and get a verdict."""

import os
import secrets
import signal
from pathlib import Path

import click
from click.core import ParameterSource

from coordinator._cli import exits, options
from coordinator._cli.output import print_json, table
from coordinator._drills import history as histories
from coordinator._drills import report as reports
from coordinator._drills import terminal
from coordinator._drills.checker import Outcome, check
from coordinator._drills.history import History
from coordinator._drills.local import LocalStage
from coordinator._drills.play import Plan, play
from coordinator._drills.scenarios import SCENARIOS
from coordinator._drills.stage import Stage
from coordinator._errors import ConfigError
from coordinator._model import printable

BACKENDS = ("sqlite", "etcd", "zookeeper", "postgresql", "redis")
INCONCLUSIVE = 3
EXITS: dict[Outcome, int] = {"held": 0, "broke": exits.FAILED, "could not tell": INCONCLUSIVE}

_FILE = click.Path(dir_okay=False, path_type=Path)


def _writable(_ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    """Checked first, so that no drill is played only to be lost."""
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

\b
Exit codes: 0 every promise held, 1 one broke, 3 the drill could not tell.
"""
)
@click.argument(
    "scenario",
    metavar="SCENARIO",
    required=False,
    type=click.Choice(list(SCENARIOS), case_sensitive=False),
)
@click.option("--list", "listing", is_flag=True, help="Describe the scenarios.")
@click.option(
    "--backend",
    type=click.Choice(BACKENDS, case_sensitive=False),
    help="The kind of throwaway store to start.  [default: sqlite]",
)
@options.optional_url
@click.option("--docker", is_flag=True, help="Play in containers.")
@options.ttl("4s")
@click.option(
    "--rounds", type=click.IntRange(1, 100), default=1, help="How often to play the scenario."
)
@click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), help="Repeat an earlier drill's choices."
)
@click.option("--no-fence", is_flag=True, help="Write without the fence, to see what it prevents.")
@click.option("--report", type=_FILE, callback=_writable, help="Write an HTML report here.")
@click.option("--save", type=_FILE, callback=_writable, help="Save the history here, as JSON.")
@click.option("--judge", type=_FILE, help="Judge a saved history, and play nothing.")
@options.as_json
@options.logs("error")
def drill(
    scenario: str | None,
    listing: bool,
    backend: str | None,
    url: str | None,
    docker: bool,
    ttl: float,
    rounds: int,
    seed: int | None,
    no_fence: bool,
    report: Path | None,
    save: Path | None,
    judge: Path | None,
    as_json: bool,
) -> int:
    """Rehearse a failure and get a verdict.

    Three real candidates move money on a schedule. The drill injects the fault, heals it, and
    judges the six promises from what they reported and what the bank holds. With --url it works
    in a throwaway namespace of your own store, and harms only its own processes.
    """
    if [bool(scenario), listing, bool(judge)].count(True) != 1:
        raise click.UsageError("Give one of SCENARIO, --list and --judge.")
    if not scenario:
        _refuse_all_but(*(("--list",) if listing else ("--judge", "--report", "--save")))
    if report and report.resolve() in [path.resolve() for path in (save, judge) if path]:
        raise click.UsageError("The report would overwrite the history: give it another name.")
    if judge:
        history = histories.load(judge)
    elif scenario:
        seed = secrets.randbelow(1_000_000) if seed is None else seed
        plan = Plan(SCENARIOS[scenario], ttl, rounds, seed, fenced=not no_fence)
        stage = stage_for(plan, backend, url, docker=docker)
        plan.check(stage)
        place = "a throwaway namespace of your" if stage.borrowed else "a throwaway"
        click.echo(f"Drilling {scenario} on {place} {stage.backend} store, seed {seed}", err=True)
        history = play(plan, stage, lambda at, text: click.echo(step(at, text), err=True))
        click.echo(err=True)
    else:
        return _list(as_json)
    return _conclude(history, report, save, as_json)


def _refuse_all_but(mode: str, *allowed: str) -> None:
    """Ignoring `--no-fence` or `--backend` would pass one drill's verdict off as another's."""
    ctx = click.get_current_context()
    for param in ctx.command.params:
        flag = param.opts[0]
        typed = ctx.get_parameter_source(param.name or "") is ParameterSource.COMMANDLINE
        if typed and flag not in (mode, *allowed, "--json") and not flag.startswith("--log"):
            raise click.UsageError(f"{mode} plays no drill, so it goes without {flag}.")


def stage_for(plan: Plan, backend: str | None, url: str | None, *, docker: bool = False) -> Stage:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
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
    if docker:
        from coordinator._drills.docker import DockerStage

        return DockerStage(backend or "sqlite", wants)
    return LocalStage(backend or "sqlite", url or None, wants)


def step(seconds: float, text: str) -> str:
    return f"{seconds:6.1f} s  {printable(text)}"


def _list(as_json: bool) -> int:
    lacks = {backend: LocalStage(backend, None, ()).lacks for backend in BACKENDS}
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


def _conclude(history: History, report: Path | None, save: Path | None, as_json: bool) -> int:
    verdict = check(history)
    if as_json:
        facts = ("scenario", "backend", "ttl", "seed", "fenced")
        print_json({**verdict.to_json(), **{name: getattr(history, name) for name in facts}})
    else:
        click.echo("\n".join(terminal.render(history, verdict)))
    if save:
        histories.save(history, save)
    if report:
        try:
            report.write_text(reports.render(history, verdict), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write --report {str(report)!r}: {error.strerror}") from None
    return EXITS[verdict.outcome]
