"""The GC-pause examples, each run alone, print what their page says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "gc_pause"


@pytest.mark.parametrize(
    ("name", "story"),
    [
        ("1_naive_lock", r"A holds.*B holds.*B writes 150\nA writes 110\n.* = 110\n"),
        ("2_check_then_write", r"A reads 100 and checks.*B writes 150\nA writes 110\n.* = 110\n"),
        (
            "3_fence_holds",
            r".*B writes 150\nA's longest collection.*A gets StaleToken.*A writes 160\n.* = 160\n",
        ),
    ],
    ids=["naive lock", "check then write", "fence"],
)
def test_the_example_tells_its_story(name, story, tmp_path):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=200)
    assert re.fullmatch(story, output, re.S), output
