"""`coordinator pause`, `resume`, `trigger`, `cancel` and `realign`: steering tasks."""

from datetime import datetime

import click

from coordinator._cli import exits, operating, options
from coordinator._cli.operating import report
from coordinator._cli.printing import cell
from coordinator._model import some
from coordinator.admin import Admin


@click.command(
    epilog="""\b
Examples:
  coordinator pause billing
  coordinator pause billing charge --for 2h --reason "the bank is down"
"""
)
@options.name
@click.argument("task", required=False)
@click.option(
    "--for", "duration", type=options.Duration(), help="End by itself.  [default: until `resume`]"
)
@operating.reason
@operating.unused_node
@operating.common
def pause(
    admin: Admin,
    name: str,
    task: str | None,
    duration: float | None,
    reason: str | None,
    as_json: bool,
) -> None:
    """Start no more runs of TASK, or of any task of election NAME.

    A run that has started finishes. The pause outlasts failovers and restarts, and its slots are
    recorded as skipped.
    """
    result = admin.pause(name, task, duration=duration, reason=reason)
    until = f" until {cell(result.ends)}" if result.ends else ""
    lines = [f"{name}: paused {task or 'the election'}{until}"]
    if result.running:
        lines.append(f"Still finishing a run: {some(result.running)}")
    if not result.paused_tasks and not task:
        lines.append("It has no tasks, and a pause stops neither its leader nor a command.")
    report(as_json, result, *lines)


@click.command(
    epilog="""\b
Examples:
  coordinator resume billing
  coordinator resume billing charge --reason "the bank is back"
"""
)
@options.name
@click.argument("task", required=False)
@operating.reason
@operating.unused_node
@operating.common
def resume(admin: Admin, name: str, task: str | None, reason: str | None, as_json: bool) -> None:
    """Undo the pause of TASK, or of election NAME. Paused slots are not caught up."""
    result = admin.resume(name, task, reason=reason)
    lines = [f"{name}: resumed {task or 'the election'}"]
    if result.paused:
        lines.append(f"The whole election is still paused: run `coordinator resume {name}`")
    elif result.paused_tasks:
        lines.append(f"Still paused, each by its own name: {some(result.paused_tasks)}")
    report(as_json, result, *lines)


@click.command(
    epilog="""\b
Examples:
  coordinator trigger billing charge
  coordinator trigger billing charge --wait && echo charged
  coordinator trigger billing charge --slot 2030-01-31T03:00 --reason "the bank was down"
"""
)
@options.name
@click.argument("task")
@operating.slot("Run this past slot again, with its own time and key.")
@click.option("--wait", is_flag=True, help="Wait for the run to end. Exit with 1 if it fails.")
@operating.timeout("30s", "the run to start, or to start again if it is interrupted")
@operating.reason
@operating.unused_node
@operating.common
def trigger(
    admin: Admin,
    name: str,
    task: str,
    slot: datetime | None,
    wait: bool,
    timeout: float,
    reason: str | None,
    as_json: bool,
) -> int:
    """Run TASK now, once, on the leader of election NAME, even if it is paused.

    Unless the task may overlap, a run that is under way ends first.
    """
    run = admin.trigger(name, task, slot=slot, wait=wait, timeout=timeout, reason=reason)
    text = f"{name}: {task} {run.outcome if wait else 'started'} on {cell(run.node)}"
    report(as_json, run, f"{text}: {cell(run.error)}" if wait and run.error else text)
    return exits.FAILED if wait and run.outcome != "succeeded" else 0


@click.command(
    epilog="""\b
Examples:
  coordinator cancel nightly backup --reason "it is filling the disk"
"""
)
@options.name
@click.argument("task")
@operating.timeout("30s", "the run to stop")
@operating.reason
@operating.unused_node
@operating.common
def cancel(
    admin: Admin, name: str, task: str, timeout: float, reason: str | None, as_json: bool
) -> int:
    """Stop the run of TASK that is under way in election NAME, or each of them if they overlap.

    It is stopped as by a timeout: it counts as failed, is not tried again, and its steps are
    undone. Later slots run as usual. This exits with 1 if there was no run to stop.
    """
    result = admin.cancel(name, task, timeout=timeout, reason=reason)
    lines = [
        f"{name}: {task}, slot {cell(run.slot)} on {cell(run.node)}: "
        + ("cancelled" if run.cancelled else f"not cancelled, but {run.outcome} first")
        for run in result.runs
    ]
    report(as_json, result, *lines)
    return 0 if any(run.cancelled for run in result.runs) else exits.FAILED


@click.command(
    epilog="""\b
Examples:
  coordinator realign billing
  coordinator realign billing charge
"""
)
@options.name
@click.argument("task", required=False)
@operating.reason
@operating.unused_node
@operating.common
def realign(admin: Admin, name: str, task: str | None, reason: str | None, as_json: bool) -> None:
    """Have TASK, or each task of election NAME that `status` flags as ahead, go on from now.

    Put the clocks right first. A slot that ran early, by the wrong clock, runs again when its time
    comes, with the same run.key.
    """
    result, lines = admin.realign(name, task, reason=reason), []
    for each in result.tasks:
        lines.append(f"{name}: {each.task} is next due at {cell(each.next)}")
        if early := each.ran_early:
            which = cell(early[0]) + (f" to {cell(early[-1])}" if early[1:] else "")
            lines.append(
                f"  {len(early):,} slot(s) ran early, and will run again with the same run.key "
                f"when their time comes: {which}"
            )
    on_time = f"{name}: {task or 'every task'} is on time, so nothing was changed"
    report(as_json, result, *lines or [on_time])
