"""What `drill --docker` says with no engine. The rest is in on_an_engine.py."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("scenario", "status", "words"),
    [("crash", 69, "cannot reach Docker at unix://"), ("slow-network", 2, "can only disconnect")],
)
def test_a_drill_that_cannot_be_played_says_why(scenario, status, words, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "coordinator", "drill", scenario, "--docker", "--backend", "etcd"],
        env=os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/none"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
    assert "Traceback" not in done.stderr
