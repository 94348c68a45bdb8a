"""Run every contestant at once through the same faults, and count what went wrong."""

import json
import os
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import mean

import click

from coordinator._servers import Postgres, ZooKeeper
from tests.comparison import checker, plan, report
from tests.comparison.contestants import CONTESTANTS, Cluster
from tests.support import wait_for

WARM_UP = 30
"""Seconds for the second and third nodes to join."""


@click.command()
@click.option("--seed", default=1, show_default=True, help="Decides the order of the faults.")
@click.option("--faults", "limit", type=click.IntRange(1), help="Stop after this many faults.")
@click.option("--out", type=Path, default="build/comparison", show_default=True)
def main(seed, limit, out):
    """Compare coordinator with its peers, in about nine minutes.

    Exits with 1 if coordinator did bad work, or if a contestant was still behind at the end.
    """
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        postgresql = stack.enter_context(Postgres(settings=checker.SETTINGS))
        zookeeper = stack.enter_context(ZooKeeper())
        clusters = [
            stack.enter_context(Cluster(each, postgresql, zookeeper, out)) for each in CONTESTANTS
        ]
        _start(clusters)
        faults = plan.faults(seed, int(time.time() + WARM_UP) // plan.EVERY)[:limit]
        periods = range(faults[0].period, faults[-1].period + plan.ROUND)
        for cluster in clusters:
            cluster.waiting = list(faults)
        loads = _watch(clusters, faults, periods.stop * plan.EVERY + plan.SETTLE)
        entries_of = {cluster.contestant.title: cluster.entries() for cluster in clusters}

    text = (
        f"{report.tables(entries_of, faults, periods)}\n\n"
        f"Seed {seed}: {len(faults)} faults in {len(periods)} periods. "
        f"Load on {os.cpu_count()} cores: {mean(loads):.1f} on average, {max(loads):.1f} at most.\n"
    )
    (out / "results.md").write_text(text)
    rows = json.dumps({"faults": faults, "entries": entries_of}, default=asdict)
    (out / "rows.json").write_text(rows)
    click.echo(text)
    click.echo(f"Wrote results.md, rows.json and the nodes' logs in {out}", err=True)
    for cluster in clusters:
        title = cluster.contestant.title
        # Work that is only queued would be counted as missed.
        if cluster.waiting or periods[-1] not in checker.delays(entries_of[title], plan.EVERY):
            sys.exit(f"Not comparable: {title} was behind at the end. Is the machine too busy?")
        ours = cluster.contestant.program == "coordinator"
        if ours and checker.count(entries_of[title], periods) != checker.Counts():
            sys.exit(f"Bad work by {title}.")


def _start(clusters):
    """One node of each makes its library's tables, before the others come."""
    click.echo("Starting three nodes of each contestant", err=True)
    for cluster in clusters:
        cluster.add_node()
    for cluster in clusters:
        what = f"the first debit of {cluster.contestant.title}"
        wait_for(lambda cluster=cluster: cluster.check() or cluster.entries(), 120, what)
    for cluster in clusters * 2:
        cluster.add_node()


def _watch(clusters, faults, end):
    """Wait until `end`, and return samples of the machine's load."""
    loads, coming = [], list(faults)
    while time.time() < end:
        time.sleep(1)
        loads.append(os.getloadavg()[0])
        for cluster in clusters:
            cluster.check()
        if coming and time.time() >= coming[0].period * plan.EVERY:
            fault = coming.pop(0)
            count = f"{len(faults) - len(coming)}/{len(faults)}"
            click.echo(f"{count}: {fault.kind} in {fault.place}, for {fault.seconds} s", err=True)
    return loads


if __name__ == "__main__":
    main()
