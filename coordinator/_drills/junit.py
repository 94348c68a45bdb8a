"""A verdict as JUnit XML, for the user's CI. Whatever the drill could not tell is an error."""

from collections.abc import Iterator
from typing import Literal, TypeAlias
from xml.etree import ElementTree

from coordinator._drills.checker import Verdict
from coordinator._drills.observations import History
from coordinator._drills.timeline import lines_of, subject
from coordinator._model import printable

_Ending: TypeAlias = Literal["failure", "error", "skipped", None]
_ENDINGS: dict[str, _Ending] = {"held": None, "broke": "failure", "could not tell": "error"}


def render(history: History, verdict: Verdict) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(subject(history)))
    group = printable(f"drill.{history.scenario}")
    for name, ending, lines in _cases(history, verdict):
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=printable(name))
        # XML has no way to hold most control characters.
        shown = [printable(line, 2000) for line in lines]
        attributes = {"message": shown[0]} if ending else {}
        ElementTree.SubElement(case, ending or "system-out", attributes).text = "\n".join(shown)
    counts = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
    for name, path in counts.items():
        suite.set(name, str(len(suite.findall(f"testcase{path}"))))
    suite.set("time", f"{history.end - history.start:.3f}")
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]


def _cases(history: History, verdict: Verdict) -> Iterator[tuple[str, _Ending, list[str]]]:
    for each in verdict.promises:
        ending = _ENDINGS[each.outcome] if each.visible else "skipped"
        yield f"promise {each.number}: {each.promise}", ending, list(each.details)
    for check in history.checks:
        freeze = next((each for each in history.freezes if each.check == check), None)
        lines = [f"Your check {check.summary}", *([freeze.place, freeze.moment] if freeze else [])]
        lines = list(verdict.findings) if check.broke else lines
        ending = "failure" if check.broke else "error" if check.status is None else None
        yield f"check {check.when}", ending, lines + lines_of(check.output)
    if (limit := history.max_failover) is not None and history.leaderless is not None:
        ending = "failure" if history.leaderless > limit else None
        yield f"failover within {limit:g} s", ending, [f"no leader for {history.leaderless:.2f} s"]
    ending = "error" if verdict.doubts else None
    yield "the drill went as planned", ending, [*verdict.doubts, *history.notes]
