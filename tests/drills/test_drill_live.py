"""`coordinator drill live`, on nodes that each test starts. Its commands touch only those."""

import os
import signal
import sys
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace

import pytest

from coordinator import ConfigError, Coordinator
from coordinator._drills.election_view import ElectionView
from coordinator._drills.live import LiveDrill, LivePlan
from coordinator.admin import Admin
from tests.drills.conftest import COMMAND
from tests.support import wait_for

NODE = """
import sys, time
from coordinator import Coordinator
co = Coordinator(sys.argv[1], node=sys.argv[2], ttl=3)
election = co.election("billing")
election.task(name="tick", every="250ms")(lambda run: None)
election.task(name="long", every="100ms")(lambda run: time.sleep(0.5))
co.run()
"""
FREEZE, THAW = (f'kill -{name} "$(cat "$COORDINATOR_LEADER.pid")"' for name in ("STOP", "CONT"))


@pytest.fixture
def url(redis, namespace):
    return redis.url(namespace)


@pytest.fixture
def live(url, sandbox, tmp_path, run):
    """Two nodes stand, and the second's name is no shell word. Returns the drill's arguments."""

    def works(name):
        with suppress(ConfigError):
            (status,) = admin.status("billing").elections
            names = [each.node for each in status.candidates]
            return name in names and status.tasks and all(task.last for task in status.tasks)

    with Admin(url) as admin:
        for name in ("one", "t;wo"):
            node = sandbox.spawn([sys.executable, "-c", NODE, url, name], sandbox.folder / name)
            (tmp_path / f"{name}.pid").write_text(str(node.pid))
            wait_for(partial(works, name), 60)
    return ["live", "--url", url, "--election", "billing", "--ttl", "1s"]


def wait_for_a_logged_term(url):
    """A drill knows a leader by its term in the log, which is written just after it begins."""
    with Admin(url) as admin:
        wait_for(lambda: admin.history("billing").terms)


def test_it_asks_first_and_then_hands_over(run, drill, live):
    said = run("drill", *live, status=2)
    assert "ask one to finish its runs and hand over to t;wo" in said
    assert "nothing was done" in said
    result = drill(*live, "--max-failover", "20s", answer="y\n")
    assert 0 < result["leaderless"] < 20
    assert [each["number"] for each in result["promises"] if each["outcome"] == "held"] == [1, 4, 6]

    result = drill(*live, "--yes", "--inject", 'echo "$COORDINATOR_LEADER"; false', status=3)
    assert "--inject exited with status 1. Its output ends: t;wo" in result["doubts"]


def test_a_freeze_fails_a_limit_below_the_ttl_and_each_slot_it_touched_is_listed(drill, live):
    commands = ["--inject", FREEZE, "--heal", THAW, "--ttl", "3s"]
    result = drill(*live, "--yes", *commands, "--max-failover", "1s", status=1)
    assert result["leaderless"] > 1
    assert "past the limit of 1 s" in result["findings"][0]
    assert ("tick", "skipped") in [(each["task"], each["what"]) for each in result["affected"]]


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.thorough)]
)
def test_it_heals_however_it_ends(live, sandbox, tmp_path, ending):
    commands = ["--inject", "touch injected", "--heal", "sleep 1; touch healed", "--ttl", "60s"]
    log = sandbox.folder / "log"
    drill = sandbox.spawn([*COMMAND, "drill", *live, "--yes", *commands], log, cwd=tmp_path)
    wait_for((tmp_path / "injected").exists, 60)
    os.kill(drill.pid, ending)
    if ending == signal.SIGINT:
        wait_for(lambda: "running --heal" in log.read_text(), 60)
        drill.send_signal(ending)
    assert drill.wait(60) != 0
    wait_for((tmp_path / "healed").exists, 60)


def test_it_heals_although_the_store_has_come_to_refuse_it(tmp_path, monkeypatch):
    def look(view, limit=10, real=ElectionView.look):
        if injected.exists():
            raise ConfigError("the store refused the password")
        real(view, limit)

    url, injected, healed = f"sqlite:///{tmp_path}/store.db", tmp_path / "in", tmp_path / "healed"
    monkeypatch.setattr(ElectionView, "look", look)
    commands = f"touch {injected}", f"sleep 1; touch {healed}"
    plan = LivePlan(url, "billing", 0.2, *commands, check=None, max_failover=None, timeout=60)
    with Coordinator(url, node="one") as one, Coordinator(url, node="two") as two:
        one.election("billing").wait(60)
        two.election("billing")
        with Admin(url) as admin:
            wait_for(lambda: len(admin.status("billing").elections[0].candidates) == 2)
        wait_for_a_logged_term(url)
        with closing(LiveDrill(plan, print)) as drill:
            leader = drill.leader()
            with suppress(ConfigError):
                drill.run(leader)
    assert healed.exists()


def test_its_plan_shows_no_secret_of_a_command(tmp_path):
    commands = "mysql -phunter2 -e 'KILL 7'", "kubectl --token hunter2 uncordon x"
    plan = LivePlan(f"sqlite:///{tmp_path}/store.db", "billing", 1, *commands, None, None, 60)
    with closing(LiveDrill(plan, print)) as drill:
        drill._view.candidates = ["one", "two"]
        said = "\n".join(drill.describe(SimpleNamespace(node="one")))
    assert "mysql -p*** -e 'KILL 7'" in said and "--token *** uncordon x" in said


def test_it_refuses_when_there_is_no_standby(run, url, tmp_path):
    with Coordinator(url) as co:
        co.election("billing").wait(60)
        wait_for_a_logged_term(url)
        arguments = ["live", "--url", url, "--election", "billing", "--yes"]
        assert "has no standby" in run("drill", *arguments, "--inject", "touch ran", status=2)
    assert not (tmp_path / "ran").exists()
