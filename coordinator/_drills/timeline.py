"""A history laid out in lanes, for the terminal and the report alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from coordinator._drills.checker import Judgement, Verdict
from coordinator._drills.observations import History

Kind: TypeAlias = Literal[
    "term", "fault", "run", "broken-run", "accepted", "failed", "refused", "stale"
]
STORE = "store"


@dataclass(frozen=True, slots=True)
class Mark:
    kind: Kind
    start: float
    end: float
    """Both in seconds since the drill began."""
    label: str
    text: str


def headline(history: History, verdict: Verdict) -> str:
    seen = sum(promise.visible for promise in verdict.promises)
    if verdict.outcome == "could not tell":
        return "INCONCLUSIVE: the drill could not tell"
    if verdict.passed and seen == len(verdict.promises):
        return "PASSED: all six promises held"
    if verdict.passed:
        check = "your check and " * bool(history.checks)
        return f"PASSED: {check}the {seen} promises that can be seen held"
    if any(check.broke for check in history.checks):
        return "FAILED: your check broke"
    return "FAILED: the failover took too long" if verdict.findings else "FAILED: a promise broke"


def verdict_word(promise: Judgement) -> str:
    return promise.outcome if promise.visible else "not seen"


def sees_writes(history: History) -> bool:
    return all(each.promise != 2 for each in history.unseen)


def lines_of(output: str) -> list[str]:
    return [line.expandtabs(4) for line in output.splitlines()]


def subject(history: History) -> str:
    parts = [f"{history.scenario} on {history.backend}", f"TTL {history.ttl:g} s"]
    if history.election:
        parts.insert(1, f"election {history.election}")
    if history.seed is not None:
        parts.append(f"seed {history.seed}")
    return ", ".join(parts if history.fenced else [*parts, "no fence"])


def lanes(history: History, verdict: Verdict) -> dict[str, list[Mark]]:
    """The marks of each node, and of the store if it was harmed; the most important last."""
    found: dict[str, list[Mark]] = {node: [] for node in history.nodes}
    for lane, kind, start, end, label, text in _marks(history, verdict):
        mark = Mark(kind, start - history.start, max(start, end) - history.start, label, text)
        found.setdefault(lane, []).append(mark)
    return found


def _marks(
    history: History, verdict: Verdict
) -> Iterator[tuple[str, Kind, float, float, str, str]]:
    for term in verdict.terms:
        label = f"token {term.token}"
        yield term.node, "term", term.since, term.until, label, f"leads with {label}"
    for fault in history.faults:
        text = fault.name + ("" if fault.took_effect else " (did not take effect)")
        yield fault.node or STORE, "fault", fault.start, fault.end, fault.name, text
    for run in history.attempts:
        text = (
            f"attempt {run.number} at {run.key} {'returned' if run.returned else 'was cut short'}"
        )
        kind: Kind = "run" if run.returned else "broken-run"
        yield run.node, kind, run.start, run.end or run.start, "", text

    stale = {(entry.node, entry.token, entry.run, entry.step) for entry in verdict.stale_entries}
    for write in sorted(history.writes, key=lambda write: write.outcome != "accepted"):
        what = f"{write.step or 'write'} with token {write.token}"
        if (write.node, write.token, write.run, write.step) in stale:
            kind, label = "stale", "stale write landed"
            text = f"stale {what} landed, after a successor had written"
        else:
            kind, label = write.outcome, f"write {write.outcome}"
            text = f"{what} {write.outcome}"
        yield write.node, kind, write.end, write.end, label, text
