"""`coordinator drill` and `coordinator demo`, run as a user runs them. `make drills` runs all."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest

from coordinator._servers import Etcd
from tests.drills.conftest import COMMAND, leftovers
from tests.support import wait_for


@pytest.mark.parametrize(
    ("scenario", "backend", "failovers"),
    [
        ("crash", "sqlite", 1),
        ("partition", "etcd", 3),
        ("gc-pause", "zookeeper", 1),
        ("pause-in-transaction", "redis", 1),
        ("handover", "postgresql", 1),
        ("crash", "mysql", 1),
    ],
)
def test_a_drill_passes(run, scenario, backend, failovers):
    result = json.loads(run("drill", scenario, "--backend", backend, "--ttl", "3s", "--json"))
    assert result["passed"]
    assert len(result["failover_seconds"]) >= failovers
    assert result["stale_writes_landed"] == 0
    assert result["stale_writes_refused"] >= (scenario == "gc-pause")


def test_without_the_fence_a_pause_corrupts_and_the_saved_history_says_so_again(run, tmp_path):
    text = run("drill", "gc-pause", "--no-fence", "--ttl", "2s", "--save", "h.json", status=1)
    assert text.startswith("FAILED")
    assert re.search(r"account savings holds \d+, and its ledger makes it \d+", text)
    assert re.search(r"^ +[abc] \|.*X.*\|", text, re.M)
    assert run("drill", "--judge", "h.json", "--report", "r.html", status=1) == text
    assert "stale credit with token" in (tmp_path / "r.html").read_text()
    assert run("drill", "--judge", "h.json", "--report", "/dev/full", status=2) == text


def test_the_demo_corrupts_one_balance_and_keeps_the_other(run):
    audits = re.findall(r"(\w+): .* make (\d+), and the balance is (\d+)", run("demo"))
    assert [(word, due == held) for word, due, held in audits] == [
        ("CORRUPTED", False),
        ("RIGHT", True),
    ]


def test_the_demo_names_a_store_that_the_environment_chose(environment, tmp_path):
    url = f"sqlite:///{tmp_path}/missing/store.db"
    chosen = environment | {"COORDINATOR_URL": url}
    done = subprocess.run([*COMMAND, "demo"], env=chosen, capture_output=True, text=True)
    assert done.stderr.startswith(f"Playing in throwaway namespaces of {url}, from COORDINATOR_URL")
    assert done.returncode == 2


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_drill_that_is_cut_short_leaves_nothing_in_a_borrowed_store(ending, environment, sandbox):
    def keys():
        command = ["etcdctl", "--endpoints", etcd.hosts(), "get", "--prefix", "--keys-only", ""]
        return subprocess.check_output(command, text=True).split()

    log = sandbox.folder / "log"
    with Etcd() as etcd:
        command = [*COMMAND, "drill", "gc-pause", "--url", etcd.url("prod"), "--ttl", "10s"]
        drill = sandbox.spawn(command, log, env=environment)
        wait_for(lambda: "is frozen" in log.read_text(), 180)
        assert {key[:7] for key in keys()} == {"/drill-"}
        drill.send_signal(ending)
        assert drill.wait(60) == {signal.SIGINT: 130, signal.SIGKILL: -9}[ending]
        wait_for(lambda: not leftovers(environment), 60)
        assert keys() == []
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give one of SCENARIO"),
        ("earthquake", "is not one of"),
        ("partition", "SQLite is a file"),
        ("pause-in-transaction", "one writer at a time"),
        ("quorum-loss --backend redis", "one server"),
        ("store-restart --url etcd://127.0.0.1:1", "never harms the store"),
        ("crash --url etcd://127.0.0.1:1 --backend etcd", "goes without --backend"),
        ("crash --url memory://", "private to one process"),
        ("crash --url nonsense", "bad store URL"),
        ("crash --ttl 1h", "from 1 to 120 s"),
        ("crash --rounds 0", "--rounds"),
        ("crash --report missing/report.html", "cannot write --report"),
        ("--judge h.json --report h.json", "would overwrite the history"),
        ("--judge missing.json", "cannot judge"),
        ("--judge h.json --no-fence", "goes without --no-fence"),
        ("--list --report r.html", "goes without --report"),
        ("crash -- true", "with --election"),
        ("crash --check true", "goes without --check"),
        ("crash --election e --no-fence -- true", "goes without --no-fence"),
        ("crash --election e -- no-such-program", "no such program"),
        ("gc-pause --election e --sweep -- true", "needs a --resource"),
        ("pause-in-transaction --election e -- true", "with --resource"),
        ("crash --election e --resource NOT_SET -- true", "has no URL"),
        ("crash --election e --resource DB=sqlite:///file.db -- true", "one TCP host"),
        ("live --election e", "with --url"),
        ("live --election e --url sqlite:///s.db --heal true", "goes with --inject"),
        ("crash --url etdc://127.0.0.1:1", "no back end handles"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = subprocess.run([*COMMAND, "drill", *arguments.split()], capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def test_the_list_and_the_manual_name_the_same_scenarios(run):
    listed = [scenario["name"] for scenario in json.loads(run("drill", "--list", "--json"))]
    page = (Path(__file__).parents[2] / "docs" / "drills.md").read_text()
    section = page.partition("## Scenarios")[2].partition("## Options")[0]
    assert re.findall(r"^\| `([a-z-]+)`", section, re.M) == listed
