"""Run seeds of the simulation: `python -m tests.simulation`, or `make simulate ARGS=...`."""

import gc
import itertools
import secrets
import sys
import time
from pathlib import Path

import click

from coordinator._drills import observations
from tests.simulation.simulation import Simulation

REPORT_EVERY = 1000


@click.command()
@click.option("--seed", type=click.IntRange(0), help="Replay this seed alone, with a trace.")
@click.option("--save", type=click.Path(path_type=Path), help="With --seed: save its history.")
@click.option("--first", type=click.IntRange(0), help="Start from this seed.  [default: random]")
@click.option("--count", type=click.IntRange(1), help="Stop after this many seeds.")
@click.option("--hours", type=click.FloatRange(0), default=4, show_default=True, help="Or this.")
def main(seed, save, first, count, hours):
    """Run the real engine and scheduler through seeded faults. Exit 1 if any seed fails."""
    if seed is not None:
        result = Simulation(seed, trace=click.echo).run()
        if save:
            observations.save(result.history, save)
        click.echo("\n".join(result.failures) or "every promise held")
        sys.exit(bool(result.failures))

    first = secrets.randbelow(10**12) if first is None else first
    # A seed is short-lived and full of cycles. Collecting less often saves a fifth of the time.
    gc.freeze()
    gc.set_threshold(100_000)
    began, failed = time.monotonic(), 0
    for done in itertools.count(1):
        seed = first + done - 1
        if failures := Simulation(seed).run().failures:
            failed += 1
            click.echo(f"FAILED, replay with --seed {seed}: {failures[0]}")
        elapsed = time.monotonic() - began
        over = done == count or elapsed > hours * 3600
        if over or done % REPORT_EVERY == 0:
            click.echo(
                f"{done} seeds, {failed} failed, {elapsed:.0f} s; go on with --first {seed + 1}"
            )
        if over:
            sys.exit(bool(failed))


if __name__ == "__main__":
    main()
