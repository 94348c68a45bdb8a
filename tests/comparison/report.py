"""The tables of docs/comparison.md."""

from dataclasses import astuple
from itertools import product
from math import inf
from statistics import median

from tests.comparison import checker, plan


def tables(entries_of, faults, periods):
    """`entries_of` has each contestant's title and rows."""
    cases = list(product(plan.LENGTHS, plan.KINDS))
    work = [["", "Stale", "Doubled", "Half-done", "Missed", "Late", "Longest delay"]]
    speed = [["", "No fault", *(f"{kind.title()}, {seconds} s" for seconds, kind in cases)]]
    for title, entries in entries_of.items():
        invoiced = checker.delays(entries, plan.EVERY)
        delays = {period: invoiced.get(period, inf) for period in periods}
        late = sum(delay > plan.EVERY for delay in delays.values())
        counts = astuple(checker.count(entries, periods))
        work.append([title, *counts, late, _seconds(max, delays.values())])

        rounds = {f: [delays[f.period + n] for n in range(plan.ROUND)] for f in faults}
        quiet = [each[-1] for each in rounds.values()]
        worst = [[max(rounds[f]) for f in faults if (f.seconds, f.kind) == case] for case in cases]
        speed.append([title, *(_seconds(median, each) for each in [quiet, *worst])])
    return f"{_table(work)}\n\n{_table(speed)}"


def _seconds(summary, delays):
    if not delays:
        return ""
    return "never" if summary(delays) == inf else f"{summary(delays):.1f} s"


def _table(rows):
    head, *body = ["|" + "".join(f" {cell} |" for cell in row) for row in rows]
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])
