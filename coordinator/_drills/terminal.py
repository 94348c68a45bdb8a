"""A verdict and a compact timeline, as lines of plain ASCII."""

from coordinator._drills.checker import Verdict
from coordinator._drills.history import History
from coordinator._drills.timeline import HEADLINES, Kind, lanes, subject
from coordinator._model import printable

_WIDTH = 68
_DETAILS = 5
# A later kind is drawn over an earlier one.
_GLYPHS: dict[Kind, str] = {"term": "=", "fault": ".", "refused": "R", "stale": "X"}
_LEGEND = "= leads   . fault   # leads during a fault   R write refused   X stale write landed"


def render(history: History, verdict: Verdict) -> list[str]:
    lines = [f"{HEADLINES[verdict.outcome]} ({subject(history)})", ""]
    lines += [*_timeline(history, verdict), ""]
    width = max(len(promise.outcome) for promise in verdict.promises)
    for promise in verdict.promises:
        outcome = promise.outcome.upper() if promise.outcome == "broke" else promise.outcome
        head = f"{promise.number} {promise.promise:<28} {outcome:<{width}}  "
        first, *rest = promise.details
        if len(rest) > _DETAILS:
            rest[_DETAILS:] = [f"and {len(rest) - _DETAILS} more, in --json"]
        lines += [head + first, *(" " * len(head) + detail for detail in rest)]
    lines += [f"? {doubt}" for doubt in verdict.doubts]
    failovers = ", ".join(f"{seconds:.2f} s" for seconds in verdict.failover_seconds)
    stale = f"{verdict.stale_writes_refused} refused, {len(verdict.stale_entries)} landed"
    lines += ["", f"Failover: {failovers or 'none'}", f"Stale writes: {stale}"]
    return [printable(line, 2000) for line in lines]


def _timeline(history: History, verdict: Verdict) -> list[str]:
    length = max(history.end - history.start, 0.001)

    def column(seconds: float) -> int:
        return min(_WIDTH - 1, max(0, int(seconds / length * _WIDTH)))

    lines = []
    for name, marks in lanes(history, verdict).items():
        cells = [" "] * _WIDTH
        for kind, glyph in _GLYPHS.items():
            for mark in (mark for mark in marks if mark.kind == kind):
                for at in range(column(mark.start), column(mark.end) + 1):
                    cells[at] = "#" if kind == "fault" and cells[at] in "=#" else glyph
        tokens = ", ".join(mark.label.split()[-1] for mark in marks if mark.kind == "term")
        lines.append(f"{name:>5} |{''.join(cells)}|{tokens and ' token '}{tokens}")
    return [*lines, f"{'':6}0 s{f'{length:.1f} s':>{_WIDTH - 1}}", f"{'':6}{_LEGEND}"]
