"""`coordinator handover`, `cordon` and `uncordon`: steering who leads."""

import click

from coordinator._cli import operating, options
from coordinator._cli.operating import report
from coordinator._cli.printing import cell
from coordinator._model import some
from coordinator.admin import Admin


@click.command(
    epilog="""\b
Examples:
  coordinator handover billing
  coordinator handover billing --to web-2 --reason "web-1 is slow"
"""
)
@options.name
@click.option("--to", metavar="NODE", help="Who should lead.  [default: the next in the queue]")
@operating.timeout("2m", "the drain and the new term")
@operating.reason
@operating.unused_node
@operating.common
def handover(
    admin: Admin, name: str, to: str | None, timeout: float, reason: str | None, as_json: bool
) -> None:
    """Drain the leader of election NAME, move leadership, and wait for the new term to begin."""
    result = admin.handover(name, to=to, timeout=timeout, reason=reason)
    leader = result.leader
    report(as_json, result, f"{name}: led by {cell(leader.node)}, token {leader.token}")


@click.command(
    epilog="""\b
Examples:
  coordinator cordon web-1 --reason "new disk" && ssh web-1 reboot
"""
)
@click.argument("host", metavar="NODE")
@click.option("--force", is_flag=True, help="Even the last candidate, or a node that is not known.")
@operating.timeout("2m", "it to drain and leave")
@operating.reason
@operating.unused_node
@operating.common
def cordon(
    admin: Admin, host: str, force: bool, timeout: float, reason: str | None, as_json: bool
) -> None:
    """Keep NODE from leading any election of the namespace, and wait until it has left them.

    Where it leads, it drains first. The cordon outlasts restarts. For nodes that were started
    without --node, give their host's name.
    """
    result = admin.cordon(host, force=force, timeout=timeout, reason=reason)
    left = f"has left {some(result.elections)}" if result.elections else "stood in no election"
    lines = [f"{cell(host)} is cordoned, and {left}"]
    if result.host:
        lines.append(
            "A restart would give it another name. To keep out every node on its host that has no "
            f"--node, cordon {cell(result.host)}"
        )
    report(as_json, result, *lines)


@click.command(
    epilog="""\b
Examples:
  coordinator uncordon web-1
"""
)
@click.argument("host", metavar="NODE")
@click.option("--force", is_flag=True, help="Succeed even if it is not cordoned.")
@operating.reason
@operating.unused_node
@operating.common
def uncordon(admin: Admin, host: str, force: bool, reason: str | None, as_json: bool) -> None:
    """Let NODE stand again. It joins each of its elections at the back of the queue."""
    result = admin.uncordon(host, force=force, reason=reason)
    report(as_json, result, f"{cell(host)} may stand again")
