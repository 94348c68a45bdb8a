"""The docs' Python examples run. `make docs` checks their links."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from tests.support.databases import Db

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
# The tutorial has a test of its own, among the drills'.
EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text()) and page.stem != "tutorial"]

# `run()` would never return, so it stands until it leads everywhere, and runs each task once.
PRELUDE = """
import time, coordinator
from coordinator._admin import controls
from coordinator._admin import reports as _reports

def _run_each_task_once(co):
    with co:
        for name, election in co._elections.items():
            election.wait(60)
            ask = lambda function, *args: co._runtime.run(function(co._client, name, *args))
            for task in election._task_names or ():
                while task not in ask(_reports.ledgers_of):
                    time.sleep(0.02)
                ask(controls.trigger, task)
                while not (ended := [r for r in ask(_reports.runs, task) if "outcome" in r]):
                    time.sleep(0.02)
                assert ended[0]["outcome"] == "succeeded", ended

coordinator.Coordinator.run = _run_each_task_once
"""
DJANGO = """
import os, sys, django, django.core.management
sys.path.append({shop!r})
os.environ.update(DJANGO_SETTINGS_MODULE="shop.settings", DATABASE_URL={url!r})
django.setup()
django.core.management.call_command("migrate")
"""


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, database, request, tmp_path):
    code = "\n".join(BLOCK.findall(page.read_text()))
    if "RedisFence(" in code:
        redis = request.getfixturevalue("redis").members[0].endpoint
        code = re.sub(r'RedisFence\("[^"]*"', f'RedisFence("redis://{redis}/0"', code)
    code = re.sub(r'Coordinator\(\s*"(?!sqlite)[^"]*"', 'Coordinator("memory://"', code)
    code = re.sub(r'(postgresql(?:\+\w+)?)://[^"]*', rf"\1://{database.partition('://')[2]}", code)
    if "mysql://" in code:
        shop = Db(request.getfixturevalue("mysql_database"))
        shop.sql("CREATE TABLE invoice (due date, late boolean)")
        code = re.sub(r'mysql://[^"]*', shop.url, code)
    if page.name == "README.md":
        with psycopg.connect(database) as connection:
            connection.execute("CREATE TABLE accounts (balance int)")
    if page.name == "django.md":
        code = DJANGO.format(shop=str(ROOT / "examples" / "django_shop"), url=database) + code
        code += "\ntesting.run(remind, fences=[fence])"
    tests = "[test() for name, test in list(globals().items()) if name.startswith('test_')]"
    (tmp_path / "page.py").write_text("\n".join([PRELUDE, code, tests]))
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize(
    "name", ["", ".fences", ".queue", ".admin", ".testing", ".metrics", ".dashboard", ".django"]
)
def test_the_reference_has_every_public_name(name):
    module = importlib.import_module("coordinator" + name)
    pages = "".join(page.read_text() for page in PAGES if page.parent.name == "reference")
    shown = set(re.findall(r"^::: (.*)", pages, re.M))
    public = {f"{module.__name__}.{each}" for each in module.__all__}
    assert module.__name__ in shown or public <= shown


def test_no_example_hides_from_this_test():
    assert not [page.name for page in PAGES if re.search(r"^```py$", page.read_text(), re.M)]


def test_nobody_is_told_to_install_it_by_name():
    folders = ("coordinator", "backends", "deploy", "examples")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.*")]
    by_name = re.compile(r"(?:install|upgrade)\W+fenced-coordinator|fenced-coordinator\[")
    texts = [
        path for path in [*PAGES, *files] if path.suffix in (".md", ".py", ".yaml", ".service")
    ]
    assert [path.name for path in texts if by_name.search(path.read_text())] == ["install.md"]
