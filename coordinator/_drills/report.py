"""A drill as one HTML file, with no script and nothing to fetch."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from html import escape
from importlib.resources import files
from itertools import pairwise

from coordinator._drills.checker import Verdict
from coordinator._drills.observations import CheckResult, History
from coordinator._drills.timeline import (
    Kind,
    Mark,
    headline,
    lanes,
    lines_of,
    sees_writes,
    subject,
    verdict_word,
)
from coordinator._model import printable

_LEGEND: dict[Kind, str] = {
    "term": "term",
    "fault": "fault",
    "run": "run",
    "broken-run": "run cut short",
    "accepted": "write accepted",
    "failed": "write failed",
    "refused": "write refused",
    "stale": "stale write landed",
}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class _Html(str):
    """Markup. Anything else that is put into an element is escaped."""


def _tag(name: str, *children: object, **attributes: str) -> _Html:
    inside = "".join(c if isinstance(c, _Html) else _text(c) for c in children)
    pairs = "".join(f' {key.rstrip("_")}="{_text(value)}"' for key, value in attributes.items())
    return _Html(f"<{name}{pairs}>{inside}</{name}>")


def _text(value: object) -> str:
    return escape(printable(str(value), 2000))


def _table(header: Iterable[str], rows: Iterable[Iterable[object]], **attributes: str) -> _Html:
    head = _tag("tr", *(_tag("th", title) for title in header))
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("table", head, *body, **attributes)


def render(history: History, verdict: Verdict) -> str:
    marks = lanes(history, verdict)
    style = files("coordinator._drills").joinpath("report.css").read_text(encoding="utf-8")
    head = _tag(
        "head",
        _Html('<meta charset="utf-8">'),
        _Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        _Html(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        _tag("title", f"Drill: {subject(history)}"),
        _tag("style", _Html(style)),
    )
    body = _tag(
        "body",
        _banner(history, verdict),
        *_own_service(history),
        _tag("h2", "Timeline"),
        _timeline(history, marks),
        _tag("h2", "Promises"),
        _promises(verdict),
        _tag("h2", "Failover against the TTL"),
        _failovers(history, verdict),
        _tag("h2", "What happened"),
        _table(("Time", "Where", "Event", "Lasted"), _events(marks), id="events"),
    )
    return f"<!doctype html>\n{_tag('html', head, body, lang='en')}\n"


def _banner(history: History, verdict: Verdict) -> _Html:
    slowest = max(verdict.failover_seconds, default=None)
    figures = {
        "slowest failover": "none" if slowest is None else f"{slowest:.2f} s",
        "stale writes refused": verdict.stale_writes_refused,
        "stale writes landed": len(verdict.stale_entries),
        "runs completed": sum(attempt.returned for attempt in history.attempts),
    }
    if not sees_writes(history):
        del figures["stale writes landed"]
    if history.freezes:
        figures["freezes"] = len(history.freezes)
    if history.scenario == "live":
        del figures["stale writes refused"]
    if history.leaderless is not None:
        figures["no leader for"] = f"{history.leaderless:.2f} s"
    reasons = [
        f"Promise {promise.number}: {detail}"
        for promise in verdict.promises
        if promise.visible and promise.outcome != "held"
        for detail in promise.details[:2]
    ]
    return _tag(
        "header",
        _tag("h1", headline(history, verdict)),
        _tag("p", subject(history), history.date and f", {history.date}"),
        _tag(
            "ul", *(_tag("li", reason) for reason in (*verdict.findings, *reasons, *verdict.doubts))
        ),
        *(_tag("p", note, class_="note") for note in history.notes),
        _tag("dl", *(_tag("div", _tag("dt", k), _tag("dd", v)) for k, v in figures.items())),
        class_=verdict.outcome.split()[0],
    )


def _own_service(history: History) -> Iterator[_Html]:
    """The sections that only a drill of the user's service or deployment has."""
    if history.freezes:
        yield _tag("h2", "Freezes")
        rows = (
            (
                number,
                f"{freeze.node}, then {freeze.successor}",
                _tag("div", freeze.task or "the command", _tag("small", freeze.slot)),
                _tag(
                    "div",
                    _tag("code", freeze.statement) if freeze.statement else "cannot be read",
                    _tag("small", replace(freeze, statement="").moment),
                ),
                f"{freeze.seconds:.1f} s",
                _outcome(freeze.check) if freeze.check else "none",
            )
            for number, freeze in enumerate(history.freezes, 1)
        )
        yield _table(("#", "Nodes", "Task and slot", "Request", "Took", "Check"), rows, id="sweep")
    if history.checks:
        yield _tag("h2", "Your check")
    for check in history.checks:
        lines = (_tag("span", line) for line in lines_of(check.output) or ["(it printed nothing)"])
        summary = _tag("summary", _outcome(check), f" {check.when}")
        yield _tag(
            "details", summary, _tag("pre", *lines), **{"open": ""} if check.status != 0 else {}
        )
    if history.leaderless is not None:
        yield _tag("h2", "Slots that were late, rerun or skipped")
        slots = [(each.task, each.slot, each.what, each.detail) for each in history.affected]
        header = ("Task", "Slot", "Was", "Detail")
        yield _table(header, slots, id="affected") if slots else _tag("p", "None.")
    if history.task_names:
        yield _tag("h2", "Your tasks")
        titles = ("Task", "Succeeded", "Failed", "Interrupted", "Skipped ranges")
        yield _table(titles, (_tally(history, name) for name in history.task_names), id="tasks")


def _outcome(check: CheckResult) -> _Html:
    style = "could" if check.status is None else "broke" if check.broke else "held"
    return _tag("b", check.summary, class_=style)


def _tally(history: History, task: str) -> tuple[object, ...]:
    ended = Counter(each.outcome for each in history.slots if each.task.partition(" ")[0] == task)
    return task, ended["succeeded"], ended["failed"], ended["interrupted"], ended["skipped"]


def _timeline(history: History, marks: dict[str, list[Mark]]) -> _Html:
    length = max(history.end - history.start, 0.001)

    def place(mark: Mark) -> _Html:
        left, width = mark.start / length, (mark.end - mark.start) / length
        return _tag(
            "div",
            _tag("span", mark.label),
            class_=f"mark {mark.kind}",
            style=f"left:{left:.3%};width:{width:.3%}",
            title=f"{mark.start:.3f} s: {mark.text}",
        )

    rows = [
        _tag(
            "div",
            _tag("b", name, title=name),
            _tag("div", *map(place, lane), class_="track"),
            class_="lane",
        )
        for name, lane in marks.items()
    ]
    # A long drill scrolls, so that a TTL never gets too narrow to read.
    width = min(length / history.ttl * 70, 50_000)
    unit = 10 ** math.floor(math.log10(length / max(12, width / 100)))
    step = next(unit * n for n in (1, 2, 5, 10) if length / (unit * n) <= max(12, width / 100))
    ticks = (
        _tag("span", f"{n * step:g} s", style=f"left:{n * step / length:.3%}")
        for n in range(int(length * 0.97 / step) + 1)
    )
    chart = _tag("div", *rows, _tag("div", *ticks, class_="axis"), style=f"min-width:{width:.0f}px")
    keys = (_tag("span", _tag("i", class_=kind), text) for kind, text in _LEGEND.items())
    return _tag(
        "section",
        _tag("div", chart, class_="scroll"),
        _tag("p", *keys, class_="legend"),
        id="timeline",
    )


def _promises(verdict: Verdict) -> _Html:
    rows = (
        (
            f"{promise.number}. {promise.promise}",
            _tag("b", verdict_word(promise), class_=verdict_word(promise).split()[0]),
            _tag("div", *(_tag("div", detail) for detail in promise.details)),
        )
        for promise in verdict.promises
    )
    return _table(("Promise", "Verdict", "Evidence"), rows, id="promises")


def _failovers(history: History, verdict: Verdict) -> _Html:
    if not verdict.failover_seconds:
        return _tag("p", "Leadership never moved.")
    scale = 1.15 * max(history.ttl, *verdict.failover_seconds)
    rows = (
        (
            f"{old.node} (token {old.token}) to {new.node} (token {new.token})",
            f"{seconds:.2f} s, {seconds / history.ttl:.2f} of the TTL",
            _tag(
                "div",
                _tag("i", style=f"width:{seconds / scale:.1%}"),
                _tag("span", f"TTL {history.ttl:g} s", style=f"left:{history.ttl / scale:.1%}"),
                class_="gauge",
            ),
        )
        for (old, new), seconds in zip(
            pairwise(verdict.terms), verdict.failover_seconds, strict=True
        )
    )
    return _table(("Leadership moved", "Fault to new leader", ""), rows, id="failovers")


def _events(marks: dict[str, list[Mark]]) -> Iterator[tuple[str, ...]]:
    every = [(mark, name) for name, lane in marks.items() for mark in lane]
    for mark, name in sorted(every, key=lambda pair: pair[0].start):
        if mark.kind not in ("run", "accepted"):
            lasted = f"{mark.end - mark.start:.3f} s" if mark.end > mark.start else ""
            yield f"{mark.start:.3f} s", name, mark.text, lasted
