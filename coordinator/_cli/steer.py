"""`coordinator handover`, `pause`, `resume` and `trigger`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any, TypeVar

import click

from coordinator._cli import exits, operating, options
from coordinator._cli.operating import LIMIT
from coordinator._cli.output import cell, print_json, span
from coordinator._engine.engine import Engine
from coordinator._errors import Conflict
from coordinator._model import Leader
from coordinator._operator import controls, reports

T = TypeVar("T")


def _timeout(default: str, what: str) -> Callable[[Any], Any]:
    return click.option(
        "--timeout",
        type=options.Duration(),
        default=default,
        show_default=True,
        help=f"How long to wait for {what}.",
    )


async def _wait(work: Awaitable[T], timeout: float, otherwise: str) -> T:
    try:
        async with asyncio.timeout(timeout):
            return await work
    except TimeoutError:
        raise Conflict(otherwise) from None


def _report(as_json: bool, result: dict[str, Any], text: str) -> None:
    if as_json:
        print_json(result)
    else:
        click.echo(text)


@click.command(
    epilog="""\b
Examples:
  coordinator handover billing
  coordinator handover billing --to web-2
"""
)
@options.name
@click.option("--to", metavar="NODE", help="Who should lead.  [default: the next in the queue]")
@_timeout("2m", "the drain and the new term")
@operating.unused_node
@operating.common
def handover(
    name: str, to: str | None, timeout: float, url: str, ttl: float, as_json: bool
) -> None:
    """Drain the leader of election NAME, move leadership, and wait for the new term to begin."""

    async def move(engine: Engine) -> Leader:
        await engine.store.within(reports.require(engine, name), LIMIT)
        late = (
            f"no new term of election {name!r} began within {span(timeout)}. The request is "
            "withdrawn, but a leader that is draining already will still hand over: see "
            f"`coordinator status {name}`"
        )
        return await _wait(controls.handover(engine, name, to), timeout, late)

    leader = operating.operate(url, ttl, move)
    text = f"{name}: led by {cell(leader.node)}, token {leader.token}"
    _report(as_json, {"election": name, "leader": asdict(leader)}, text)


def _set_paused(
    paused: bool, name: str, task: str | None, url: str, ttl: float, as_json: bool
) -> None:
    async def change(engine: Engine) -> dict[str, Any]:
        await engine.store.within(reports.require(engine, name, task), LIMIT)
        await engine.store.within(controls.set_paused(engine, name, task, paused), LIMIT)
        return await engine.store.within(reports.status(engine, name), LIMIT)

    status = operating.operate(url, ttl, change)
    tasks = [each for each in status["tasks"] if task in (None, each["name"])]
    halted = [each["name"] for each in tasks if each["paused"]]
    running = [each["name"] for each in tasks if each["running"]]
    lines = [f"{name}: {'paused' if paused else 'resumed'} {task or 'the election'}"]
    if paused and running:
        lines.append(f"Still finishing a run: {reports.some(running)}")
    if paused and not tasks:
        lines.append("It has no tasks, and a pause stops neither its leader nor a command.")
    if not paused and status["paused"]:
        lines.append(f"The whole election is still paused: run `coordinator resume {name}`")
    elif not paused and halted:
        lines.append(f"Still paused, each by its own name: {reports.some(halted)}")
    result = {"election": name, "paused": status["paused"], "paused_tasks": halted}
    _report(as_json, {**result, "running": running}, "\n".join(lines))


@click.command(
    epilog="""\b
Examples:
  coordinator pause billing
  coordinator pause billing charge
"""
)
@options.name
@click.argument("task", required=False)
@operating.unused_node
@operating.common
def pause(**given: Any) -> None:
    """Start no more runs of TASK, or of any task of election NAME.

    A run that has started finishes. The pause outlasts failovers and restarts, and its slots are
    recorded as skipped.
    """
    _set_paused(True, **given)


@click.command(
    epilog="""\b
Examples:
  coordinator resume billing
  coordinator resume billing charge
"""
)
@options.name
@click.argument("task", required=False)
@operating.unused_node
@operating.common
def resume(**given: Any) -> None:
    """Undo the pause of TASK, or of election NAME. Paused slots are not caught up."""
    _set_paused(False, **given)


@click.command(
    epilog="""\b
Examples:
  coordinator trigger billing charge
  coordinator trigger billing charge --wait && echo charged
"""
)
@options.name
@click.argument("task")
@click.option("--wait", is_flag=True, help="Wait for the run to end. Exit with 1 if it fails.")
@_timeout("30s", "the run to start, or to start again if it is interrupted")
@operating.unused_node
@operating.common
def trigger(
    name: str, task: str, wait: bool, timeout: float, url: str, ttl: float, as_json: bool
) -> int:
    """Run TASK now, once, on the leader of election NAME, even if it is paused.

    Unless the task may overlap, a run that is under way ends first.
    """

    async def start(engine: Engine) -> dict[str, Any]:
        await engine.store.within(reports.require(engine, name, task), LIMIT)
        late = (
            f"task {task!r} did not start within {span(timeout)}, so the trigger is withdrawn. "
            f"An earlier run may still be going: see `coordinator status {name}`"
        )
        ours = await _wait(controls.trigger(engine, name, task), timeout, late)
        alive = engine.runtime.now()
        while True:
            past = await engine.store.within(reports.history(engine, name, task), LIMIT + ttl)
            attempts: list[dict[str, Any]] = [r for r in past["runs"] if r["trigger"] == ours]
            if not attempts:
                raise Conflict("the run started, but has already dropped out of the history")
            if attempts[-1]["final"] or not wait:
                return attempts[-1]
            if attempts[-1]["outcome"] != "interrupted":
                alive = engine.runtime.now()
            elif engine.runtime.now() - alive > timeout:
                raise Conflict(
                    f"the run of task {task!r} was interrupted, and no leader took it up within "
                    f"{span(timeout)}. The next may yet: see `coordinator history {name}`"
                )
            await asyncio.sleep(0.5)

    run = operating.operate(url, ttl, start)
    text = f"{name}: {task} {run['outcome'] if wait else 'started'} on {cell(run['node'])}"
    _report(as_json, run, f"{text}: {cell(run['error'])}" if wait and run["error"] else text)
    return exits.FAILED if wait and run["outcome"] != "succeeded" else 0
