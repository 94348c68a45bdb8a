"""A verdict and a compact timeline, as lines of plain ASCII."""

from coordinator._drills.checker import Verdict
from coordinator._drills.observations import History
from coordinator._drills.timeline import (
    Kind,
    headline,
    lanes,
    lines_of,
    sees_writes,
    subject,
    verdict_word,
)
from coordinator._model import printable

_WIDTH = 68
_DETAILS, _OUTPUT = 5, 12
# A later kind is drawn over an earlier one.
_GLYPHS: dict[Kind, str] = {"term": "=", "fault": ".", "refused": "R", "stale": "X"}
_LEGEND = "= leads   . fault   # leads during a fault   R write refused   X stale write landed"


def render(history: History, verdict: Verdict) -> list[str]:
    lines = [f"{headline(history, verdict)} ({subject(history)})", ""]
    if verdict.findings:
        output = next((check.output for check in history.checks if check.broke), "")
        first, *rest = verdict.findings
        lines += [first, *(f"  | {line}" for line in lines_of(output)[-_OUTPUT:]), *rest, ""]
    lines += [*_timeline(history, verdict), ""]
    width = max(len(verdict_word(promise)) for promise in verdict.promises)
    for promise in verdict.promises:
        outcome = "BROKE" if promise.outcome == "broke" else verdict_word(promise)
        head = f"{promise.number} {promise.promise:<28} {outcome:<{width}}  "
        first, *rest = promise.details
        if len(rest) > _DETAILS:
            rest[_DETAILS:] = [f"and {len(rest) - _DETAILS} more, in --json"]
        lines += [head + first, *(" " * len(head) + detail for detail in rest)]
    lines += [f"? {doubt}" for doubt in verdict.doubts]
    failovers = ", ".join(f"{seconds:.2f} s" for seconds in verdict.failover_seconds)
    lines += ["", f"Failover: {failovers or 'none'}"]
    if history.leaderless is not None:
        lines.append(f"No leader for: {history.leaderless:.2f} s")
        lines.append(f"Slots late, rerun or skipped: {len(history.affected) or 'none'}")
        lines += [f"  {s.what:<8} {s.task} {s.slot} ({s.detail})" for s in history.affected]
    if history.scenario != "live":
        landed = f", {len(verdict.stale_entries)} landed" * sees_writes(history)
        lines.append(f"Stale writes: {verdict.stale_writes_refused} refused{landed}")
    if history.freezes:
        lines.append(f"Freezes with a request held: {len(history.freezes)}")
    lines += history.notes
    return [printable(line, 2000) for line in lines]


def _timeline(history: History, verdict: Verdict) -> list[str]:
    length = max(history.end - history.start, 0.001)

    def column(seconds: float) -> int:
        return min(_WIDTH - 1, max(0, int(seconds / length * _WIDTH)))

    lines, found = [], lanes(history, verdict)
    margin = max([5, *map(len, found)])
    for name, marks in found.items():
        cells = [" "] * _WIDTH
        for kind, glyph in _GLYPHS.items():
            for mark in (mark for mark in marks if mark.kind == kind):
                for at in range(column(mark.start), column(mark.end) + 1):
                    cells[at] = "#" if kind == "fault" and cells[at] in "=#" else glyph
        tokens = ", ".join(mark.label.split()[-1] for mark in marks if mark.kind == "term")
        lines.append(f"{name:>{margin}} |{''.join(cells)}|{tokens and ' token '}{tokens}")
    return [
        *lines,
        f"{'':{margin + 1}}0 s{f'{length:.1f} s':>{_WIDTH - 1}}",
        f"{'':{margin + 1}}{_LEGEND}",
    ]
