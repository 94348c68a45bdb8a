"""The other tests mean nothing unless the old release is really what runs."""

import json
import os

import pytest

from tests.support import wait_for
from tests.upgrade.releases import install

# Python imports a module of this name as it starts, in child processes too.
SITECUSTOMIZE = """
import atexit, json, os, sys

@atexit.register
def report():
    files = {n: m.__file__ for n, m in sys.modules.items() if n.startswith("coordinator")}
    path = os.path.join(os.path.dirname(__file__), str(os.getpid()))
    with open(path, "w") as out:
        json.dump(files, out)
    os.rename(path, path + ".json")
"""


def test_the_old_command_and_its_watchdog_import_only_old_code(old, new, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    done = old.command(
        *("run", "jobs", "--url", f"sqlite:///{tmp_path}/store.db", "--fast-failover", "true"),
        env={"PYTHONPATH": os.pathsep.join([old.env["PYTHONPATH"], str(tmp_path)])},
    )
    assert done.returncode == 0, done.stderr
    wait_for(lambda: len(list(tmp_path.glob("*.json"))) == 2, what="both processes to exit")
    for report in tmp_path.glob("*.json"):
        files = json.loads(report.read_text())
        assert {"coordinator", "coordinator_backends"} <= set(files)
        assert [file for file in files.values() if new.owns(file) or not old.owns(file)] == []


def test_a_commit_that_the_clone_lacks_fails_and_says_what_to_do(tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"commit 1234567 .* `git fetch --unshallow`"):
        install("1234567" + "0" * 33, tmp_path)
    assert not (tmp_path / "release-1234567").exists()
