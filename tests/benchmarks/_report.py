"""Rows as JSON, as a Markdown table and as a plot."""

import dataclasses
import json
import math
import os
import platform
from html import escape


def write(rows, folder, *, quick):
    folder.mkdir(parents=True, exist_ok=True)
    machine = {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "load": round(os.getloadavg()[1], 1),
    }
    results = [dataclasses.asdict(row) | {"score": row.score, "met": row.met} for row in rows]
    document = {"format": 1, "quick": quick, "machine": machine, "rows": results}
    (folder / "results.json").write_text(json.dumps(document, indent=2) + "\n")
    (folder / "results.md").write_text(table(rows))
    (folder / "results.svg").write_text(plot(rows))


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cells(row):
    def figure(of):
        tail = f" (p99 {number(of.p99)}, n={of.samples:,})" if of.samples > 1 else ""
        return f"{number(of.median)} {row.unit}".strip() + tail

    scale = "x" if row.theirs and row.at_most != 0 else row.unit
    target = ""
    for word, bound in (("at most", row.at_most), ("at least", row.at_least)):
        if bound is not None:
            target = f"{word} {number(bound)} {scale}".strip() + (" at p99" * (row.by == "p99"))
    return [
        row.what,
        row.store,
        figure(row.ours),
        f"{row.peer}: {figure(row.theirs)}" if row.theirs else "",
        f"{number(row.score)} x" if row.theirs and row.score else "",
        target,
        {True: "met", False: "**missed**", None: ""}[row.met],
    ]


def table(rows):
    head = ["Measure", "Store", "Ours, median", "Beside", "Ratio", "Target", "Result"]
    lines = [head, ["---"] * len(head), *map(cells, rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(rows):
    """Each ratio that has a target, on a logarithmic axis that points the way of better."""
    rows = [row for row in rows if row.theirs and row.score and row.met is not None]
    left, right, top, step = 560, 940, 56, 22
    bottom = top + step * len(rows)

    def x(row_or_none, ratio):
        lower_is_better = row_or_none and row_or_none.at_most is not None
        decades = math.log10(ratio) * (-1 if lower_is_better else 1)
        return round(left + (right - left) * (min(max(decades, -1.3), 2.7) + 1.3) / 4, 1)

    def text(at, y, words, anchor="middle"):
        return f'<text x="{at}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1000 {bottom + 16}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(
            12, 22, "Ours against its comparison. The tick is the target; red misses it.", "start"
        ),
    ]
    for ratio, label in (
        (0.1, "10x worse"),
        (1, "equal"),
        (10, "10x better"),
        (100, "100x better"),
    ):
        at = x(None, ratio)
        parts += [f'<path d="M{at} {top - 6}V{bottom}" stroke="#ccc"/>', text(at, top - 12, label)]
    for index, row in enumerate(rows):
        y = top + step * index
        start, end = sorted((x(None, 1), x(row, row.score)))
        bound = x(row, row.at_least if row.at_most is None else row.at_most)
        label = ", ".join(filter(None, (row.what, row.store))) + f", against {row.peer}"
        parts += [
            text(left - 8, y + 15, label, "end"),
            f'<rect x="{start}" y="{y + 5}" width="{max(end - start, 1):.1f}" height="12" '
            f'fill="{"#2b7bba" if row.met else "#d1392c"}"/>',
            f'<path d="M{bound} {y + 2}v18" stroke="#222" stroke-width="2"/>',
            text(990, y + 15, f"{number(row.score)} x", "end"),
        ]
    return "\n".join([*parts, "</svg>\n"])
