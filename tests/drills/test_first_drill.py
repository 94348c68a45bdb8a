"""The walk-through in examples/first_drill, followed to the letter."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("cured", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_one_line_cures_the_double_charge(cured, database, environment, tmp_path):
    for name in ("first_drill", "django_shop"):
        shutil.copytree(EXAMPLES / name, tmp_path / name)
    folder = tmp_path / "first_drill"
    blocks = re.findall(r"^```\w+\n(.*?)^```", (folder / "README.md").read_text(), re.M | re.S)
    set_up, drill, failure, change, success = blocks
    if cured:
        kept, added = (line[1:] for line in change.splitlines(keepends=True))
        worker = folder / "worker.py"
        worker.write_text(worker.read_text().replace(kept, kept + added))

    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["sh", "-ec", set_up + drill],
        cwd=folder,
        env=environment | {"DATABASE_URL": database, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == (0 if cured else 1), done.stderr + done.stdout
    expected = re.split(r"\n|\.\.\.", success if cured else failure)
    assert [line for line in expected if line not in done.stdout] == []
    assert "INSERT INTO &quot;shop_invoice&quot;" in (folder / "drill.html").read_text()
