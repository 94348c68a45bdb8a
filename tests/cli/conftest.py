import json
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from coordinator import Coordinator
from coordinator._cli import log_format, main
from tests.support import wait_for


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    """The command in this process, which saves a start-up. `test_frame.py` runs the real thing."""
    monkeypatch.setattr(log_format, "configure", lambda style, level: None)

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(arg) for arg in args])
        return Result(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def ask(cli):
    """The JSON result of a command that must succeed."""

    def run(*args):
        result = cli(*args, "--json")
        assert result.code == 0, result
        return json.loads(result.out)

    return run


@pytest.fixture
def url(store, monkeypatch):
    monkeypatch.setenv("COORDINATOR_URL", store)
    return store


@pytest.fixture
def service():
    """Start a service that embeds the library, and wait until it stands in `billing`."""

    def start(url, node, define=lambda election: None, *, ttl=30, **options):
        co = stack.enter_context(Coordinator(url, node=node, ttl=ttl))
        election = co.election("billing", **options)
        define(election)
        wait_for(lambda: election._candidate.has_stood, what=f"{node} to stand")
        return co, election

    with ExitStack() as stack:
        yield start
