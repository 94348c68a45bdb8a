"""Terms and runs laid out in a lane for each node, as in a drill's report."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from coordinator.admin import HistoryResult

SPANS = {"10m": 600, "1h": 3600, "1d": 86_400, "7d": 604_800}
TICKS = 4


@dataclass(frozen=True, slots=True)
class Mark:
    kind: str
    left: float
    width: float
    """Both in hundredths of the lane."""
    label: str
    text: str


@dataclass(frozen=True, slots=True)
class Timeline:
    lanes: dict[str, list[Mark]]
    ticks: list[tuple[float, str]]


def lay_out(history: HistoryResult, now: datetime, seconds: float) -> Timeline:
    """The last `seconds`, or less if the history does not reach back so far."""
    firsts = [term.began for term in history.terms] + [r.started or r.slot for r in history.runs]
    seconds = min(seconds, max(1.0, (now - min(firsts, default=now)).total_seconds()))
    start = now - timedelta(seconds=seconds)
    lanes: dict[str, list[Mark]] = {}

    def place(moment: datetime) -> float:
        return round(100 * min(1.0, max(0.0, (moment - start).total_seconds() / seconds)), 2)

    def add(node: str, kind: str, began: datetime, end: datetime, label: str, text: str) -> None:
        if end >= start:
            left = min(place(began), 99.5)
            mark = Mark(kind, left, round(max(0.5, place(end) - left), 2), label, text)
            lanes.setdefault(node, []).append(mark)

    following = [*(term.began for term in history.terms[1:]), now]
    for term, latest in zip(history.terms, following, strict=False):
        # A leader that crashed never says when its term ended, but it had by the next one.
        kind = "term" if term.ended or term.reason is None else "lost"
        label = f"token {term.token}"
        text = f"{label}: {term.reason or 'leads'}"
        add(term.node, kind, term.began, term.ended or latest, label, text)
    # Drawn last, so that no success hides a failure.
    for run in sorted(history.runs, key=lambda run: run.outcome != "succeeded"):
        began, text = run.started or run.slot, f"{run.task} {run.outcome}"
        end = run.until or began + timedelta(seconds=run.seconds or 0)
        add(run.node, run.outcome, began, now if run.outcome == "running" else end, "", text)

    form = "%H:%M:%S" if seconds < 1800 else "%H:%M" if seconds <= 86_400 else "%a %H:%M"
    moments = (start + timedelta(seconds=seconds * tick / TICKS) for tick in range(TICKS))
    return Timeline(dict(sorted(lanes.items())), [(place(m), f"{m:{form}}") for m in moments])
