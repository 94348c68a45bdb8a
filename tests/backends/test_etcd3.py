"""etcd3 needs an old protobuf, so its tests run in an environment of their own."""

import subprocess
from pathlib import Path

import pytest

from coordinator import ConfigError
from coordinator_backends.etcd import Etcd3Backend

ROOT = Path(__file__).parents[2]


def test_the_back_end_over_an_etcd3_client():
    python = ROOT / ".tools/etcd3/bin/python"
    assert python.exists(), "run `make .tools/etcd3/.done` first"
    command = [python, "-m", "pytest", "-q", "--disable-warnings", "tests/backends/etcd3_cases.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_something_that_is_not_a_client_is_refused():
    with pytest.raises(ConfigError, match=r"given a str.*\.\[etcd3\]"):
        Etcd3Backend("etcd://localhost")
