"""The HTML report, as a real browser lays it out."""

import html
import json
import os
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from coordinator._drills import junit, report, terminal
from coordinator._drills.checker import check
from coordinator._drills.observations import (
    AffectedSlot,
    Attempt,
    Belief,
    CheckResult,
    Fault,
    Freeze,
    History,
    LedgerEntry,
    ObservedWrite,
)
from coordinator._servers.sandbox import find_program

CORRUPT = History(
    "gc-pause",
    "etcd",
    ttl=4,
    start=100,
    end=120,
    nodes=("a", "b", "c"),
    faults=(Fault("frozen", "a", 105, 110, True),),
    beliefs=(Belief("a", 7, 100, 105), Belief("b", 8, 108, 120)),
    attempts=(Attempt("b", 8, "transfer", 0, "key", 1, 109, 109.1, True),),
    writes=(
        ObservedWrite("b", 8, 109, 109.1, "accepted"),
        ObservedWrite("a", 7, 110, 110, "accepted"),
        ObservedWrite("a", 7, 115, 115, "refused", step="later"),
    ),
    ledger=(LedgerEntry("b", 8), LedgerEntry("a", 7)),
)

# The report allows no script, so a page around it does the measuring.
PROBE = """<pre></pre><iframe width="%d" height="900" srcdoc="%s" onload="
const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
const box = element => element.getBoundingClientRect();
const place = mark => [
    mark.closest('.lane').querySelector('b').textContent,
    ...[box(mark).left, box(mark).right].map(
        x => (x - box(mark.parentNode).left) / box(mark.parentNode).width)];
const lettering = element => {
    const range = page.createRange();
    range.selectNodeContents(element);
    return box(range);
};
document.querySelector('pre').textContent = JSON.stringify({
    text: page.body.innerText,
    marks: Object.fromEntries(['term', 'fault', 'stale', 'refused', 'accepted', 'run'].map(
        kind => [kind, all('.mark.' + kind).map(place)])),
    gauges: all('.gauge').map(
        gauge => ({label: lettering(gauge.lastChild), bar: box(gauge.firstChild)})),
    outside: all('script, img, link, iframe, [src], [href], [onmouseover]').length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
});
this.remove();"></iframe>"""


@pytest.fixture
def browse(sandbox):
    def browse(history, width):
        page, dump = sandbox.folder / "page.html", sandbox.folder / "dump.html"
        page.write_text(PROBE % (width, html.escape(report.render(history, check(history)))))
        command = [
            find_program("chromium", "chromium"),
            *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
            *("--disable-background-networking", "--disable-component-update"),
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            *(f"--user-data-dir={sandbox.folder}/profile", "--dump-dom", page.as_uri()),
        ]
        with dump.open("w") as output:
            assert sandbox.spawn(command, sandbox.folder / "log", stdout=output).wait(120) == 0
        return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dump.read_text())[1]))

    return browse


def test_the_verdict_comes_first_and_each_mark_is_at_its_time_in_its_lane(browse):
    def at(lane, start, end):
        return [lane, pytest.approx(start / 20, abs=0.01), pytest.approx(end / 20, abs=0.01)]

    seen = browse(CORRUPT, 1200)
    assert seen["text"].startswith("FAILED")
    assert "3.00 s, 0.75 of the TTL" in seen["text"]
    assert seen["marks"] == {
        "term": [at("a", 0, 5), at("b", 8, 20)],
        "fault": [at("a", 5, 10)],
        "stale": [at("a", 10, 10)],
        "refused": [at("a", 15, 15)],
        "accepted": [at("b", 9.1, 9.1)],
        "run": [at("b", 9, 9.1)],
    }
    assert not seen["outside"]
    assert not seen["overflows"]


def test_the_ttl_can_be_read_when_a_failover_outlasts_it(browse):
    (gauge,) = browse(replace(CORRUPT, ttl=1), 1200)["gauges"]
    label, bar = gauge["label"], gauge["bar"]
    assert bar["left"] < label["left"] < bar["right"]
    assert label["bottom"] <= bar["top"]


def test_a_saved_history_s_text_stays_text_even_on_a_phone(browse):
    text = "\"><img src=x onmouseover='x'></style></title>\x1b[2J"
    fault = Fault(text, text, 105, 110, False)
    result = CheckResult(text, 110, 111, 1, f"{text}\n\x00 and more")
    history = replace(
        CORRUPT,
        scenario=text,
        faults=(fault,),
        doubts=(text,),
        task_names=(text,),
        checks=(result,),
        freezes=(Freeze(text, 7, text, text, 1, text, text, False, text, 3, result, text),),
        affected=(AffectedSlot(text, text, "late", text),),
        leaderless=3,
        notes=(text,),
    )
    seen = browse(history, 400)
    assert "\"><img src=x onmouseover='x'></style></title>\\x1b[2J on etcd" in seen["text"]
    assert not seen["outside"]
    assert not seen["overflows"]
    assert "\\x00 and more" in seen["text"]
    assert ElementTree.fromstring(junit.render(history, check(history)))[0].get("errors") != "0"
    assert all(line.isprintable() for line in terminal.render(history, check(history)))


def test_a_history_in_which_nothing_happened_can_be_shown():
    history = History("crash", "sqlite", ttl=4, start=5, end=5)
    assert "INCONCLUSIVE" in report.render(history, check(history))
    assert terminal.render(history, check(history))[0].startswith("INCONCLUSIVE")
