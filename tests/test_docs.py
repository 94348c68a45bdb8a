"""The docs' Python examples run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)

# `run()` would never return, so it stands until it leads everywhere, and runs each task once.
PRELUDE = """
import time, coordinator
from coordinator._operator import controls, reports

def _run_each_task_once(co):
    with co:
        for name, election in co._elections.items():
            election.wait(60)
            ask = lambda function, *args: co._runtime.run(function(co._engine, name, *args))
            for task in election._task_names or ():
                while task not in ask(reports.ledgers_of):
                    time.sleep(0.02)
                ask(controls.trigger, task)
                while not (ended := [r for r in ask(reports.runs, task) if "outcome" in r]):
                    time.sleep(0.02)
                assert ended[0]["outcome"] == "succeeded", ended

coordinator.Coordinator.run = _run_each_task_once
"""


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, database, request, tmp_path):
    code = "\n".join(BLOCK.findall(page.read_text()))
    if "RedisFence(" in code:
        redis = request.getfixturevalue("redis").members[0].endpoint
        code = re.sub(r'RedisFence\("[^"]*"', f'RedisFence("redis://{redis}/0"', code)
    code = re.sub(r'Coordinator\(\s*"(?!sqlite)[^"]*"', 'Coordinator("memory://"', code)
    code = re.sub(r'(postgresql(?:\+\w+)?)://[^"]*', rf"\1://{database.partition('://')[2]}", code)
    if page.name == "README.md":
        with psycopg.connect(database) as connection:
            connection.execute("CREATE TABLE accounts (balance int)")
    tests = "[test() for name, test in list(globals().items()) if name.startswith('test_')]"
    (tmp_path / "page.py").write_text("\n".join([PRELUDE, code, tests]))
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_no_example_hides_from_this_test():
    assert not [page.name for page in PAGES if re.search(r"^```py$", page.read_text(), re.M)]
