"""Somebody else's back end, built as a wheel and found through its entry point."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "backend"


def python(*args, cwd, **env):
    done = subprocess.run(
        [sys.executable, *args], cwd=cwd, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_back_end_passes_the_published_suite(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=EXAMPLE)
    (wheel,) = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    shutil.copy(EXAMPLE / "test_jsonfile.py", tmp_path)
    output = python(
        *("-m", "pytest", "-q", "test_jsonfile.py"),
        cwd=tmp_path,
        PYTHONPATH=str(tmp_path / "site"),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    assert int(output.splitlines()[-1].split(" passed")[0]) > 40


def test_the_testing_package_needs_no_pytest(tmp_path):
    code = "import sys; sys.modules['pytest'] = None; import coordinator.testing"
    python("-c", code, cwd=tmp_path)
