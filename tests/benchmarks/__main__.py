"""Run topics, and write their figures."""

import importlib
import pkgutil
import sys
import time
import traceback
from pathlib import Path

import click

from coordinator._cli.options import Duration
from tests.benchmarks import _report
from tests.benchmarks._bench import STORES, Bench

TOPICS = [m.name for m in pkgutil.iter_modules([str(Path(__file__).parent)]) if m.name[0] != "_"]
ONLY_BY_NAME = {"endurance"}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(TOPICS))
@click.option("--quick", is_flag=True, help="Small sizes: shows that they run, not how fast.")
@click.option("--store", "stores", multiple=True, type=click.Choice(STORES), default=STORES)
@click.option("--duration", type=Duration(), help="Of the endurance run.  [default: 20m]")
@click.option("--out", type=Path, default="build/benchmarks", show_default=True)
def main(names, quick, stores, duration, out):
    """Run the named topics, or all but endurance.

    Exits with 1 if a topic could not run. A missed target is a result, and is marked in the table.
    """
    rows, broken = [], []

    def on_row(row):
        rows.append(row)
        click.echo("  " + " | ".join(filter(None, _report.cells(row))), err=True)

    for name in names or [topic for topic in TOPICS if topic not in ONLY_BY_NAME]:
        click.echo(name, err=True)
        began = time.monotonic()
        try:
            with Bench(name, quick=quick, stores=stores, duration=duration, on_row=on_row) as bench:
                importlib.import_module(f"tests.benchmarks.{name}").run(bench)
        except Exception:
            traceback.print_exc()
            broken.append(name)
        click.echo(f"  took {time.monotonic() - began:.0f} s", err=True)
        _report.write(rows, out, quick=quick)
    click.echo(_report.table(rows))
    click.echo(f"Wrote results.json, results.md and results.svg in {out}", err=True)
    if broken:
        sys.exit(f"These could not run: {', '.join(broken)}")


if __name__ == "__main__":
    main()
