"""Drills of the user's own command, run as a user runs them. `make service-drills` has more."""

import json
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.drills.conftest import COMMAND, leftovers
from tests.support import wait_for

CHARGER = [sys.executable, str(Path(__file__).with_name("charger.py"))]
OPTIONS = ["--election", "charges", "--resource", "GATEWAY_URL"]
ONCE_EACH = ["--check", 'echo "at $GATEWAY_URL"; ! sort charges | uniq -d | grep .']


def test_a_sweep_finds_the_double_charge_and_shows_no_secret(run, gateway, tmp_path):
    files = ["--report", "r.html", "--junit", "j.xml", "--save", "h.json"]
    arguments = ["gc-pause", "--sweep", *OPTIONS, *ONCE_EACH, *files, "--", *CHARGER, "24h"]
    text = run("drill", *arguments, status=1)
    assert text.startswith("FAILED: your check broke")
    assert "before request 1 to GATEWAY_URL: POST /charges/..." in text
    assert "Likely cause: an unfenced write" in text
    assert "does not take its TTL from COORDINATOR_TTL: it has 2 s" in text

    history = json.loads((tmp_path / "h.json").read_text())
    (freeze,) = history["freezes"]
    assert f"node {freeze['node']}, task charge, slot {freeze['slot']}" in text
    assert gateway.read_text().count(freeze["slot"].removesuffix("Z")) == 2
    assert [check["status"] for check in history["checks"]] == [0, 1]
    assert run("drill", "--judge", "h.json", status=1) == text

    suite = ElementTree.parse(tmp_path / "j.xml").find("testsuite")
    assert [suite.get(name) for name in ("failures", "errors", "skipped")] == ["1", "0", "2"]
    assert freeze["slot"] in suite.find("testcase/failure").get("message")
    for shown in (text, *((tmp_path / name).read_text() for name in files[1::2])):
        assert "shop:***@" in shown
        assert not [secret for secret in ("hunter2", "card-4242", "pin=") if secret in shown]


def test_a_crontab_passes_a_capped_sweep(drill, gateway, tmp_path):
    (tmp_path / "crontab").write_text(f"0 3 * * * {' '.join(CHARGER)} post\n")
    cron = [*COMMAND, "cron", "charges", "crontab"]
    sweep = [
        "gc-pause",
        "--sweep",
        "--max-freezes",
        "1",
        "--ttl",
        "2s",
        "--check",
        "test -s charges",
    ]
    result = drill(*sweep, *OPTIONS, "--", *cron)
    assert result["ttl"] == 2
    assert [each["number"] for each in result["promises"] if not each["visible"]] == [2, 5]
    assert [each["check"]["status"] for each in result["freezes"]] == [0]
    assert result["notes"] == [
        "The sweep stopped at --max-freezes 1, so it did not try every request."
    ]


@pytest.mark.thorough
def test_a_run_that_goes_round_the_relay_is_inconclusive(drill, gateway, environment):
    unused = ["--resource", f"UNUSED={environment['GATEWAY_URL']}", "--election", "charges"]
    result = drill("gc-pause", "--sweep", *unused, "--", *CHARGER, "1s", status=3)
    assert "no run sent anything through a relay" in result["doubts"][0]


@pytest.mark.thorough
def test_a_crash_in_a_run_with_no_work_left_is_inconclusive(drill, gateway):
    result = drill("crash", *OPTIONS, *ONCE_EACH, "--", *CHARGER, "24h", "only-once", status=3)
    assert result["doubts"] == [
        "the first run of charge wrote, and no fault met a write: give every run work to do"
    ]


@pytest.mark.parametrize(
    ("options", "command", "message"),
    [
        ([], ["sh", "-c", 'echo "no $GATEWAY_URL"; exit 7'], "status 7. Its output ends: no http"),
        (["--timeout", "1s"], ["sleep", "600"], "did not join election 'charges' within 1 s"),
        (["--election", "other"], [*CHARGER, "1s"], "joined election charges, and not 'other'"),
        pytest.param(
            ["--timeout", "30s"],
            [*CHARGER, "never"],
            "never ran a task: waited 30 s",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            ["--task", "refund"],
            [*CHARGER, "1s"],
            "no task 'refund': give --task one of charge",
            marks=pytest.mark.thorough,
        ),
        (["--check", "echo bad; false"], [*CHARGER, "1s"], "status 1 before any fault"),
    ],
    ids=["exits", "never joins", "another election", "no task", "another task", "a bad check"],
)
def test_a_command_that_cannot_be_drilled_is_bad_input(run, gateway, options, command, message):
    error = run("drill", "crash", *OPTIONS, *options, "--", *command, status=2)
    assert message in error
    assert "hunter2" not in error


def test_no_process_outlives_a_drill_that_is_killed(gateway, environment, sandbox, tmp_path):
    log = sandbox.folder / "log"
    command = [*COMMAND, "drill", "gc-pause", *OPTIONS, "--", *CHARGER, "1s"]
    drill = sandbox.spawn(command, log, env=environment, cwd=tmp_path)
    wait_for(lambda: "is frozen" in log.read_text(), 120)
    drill.send_signal(signal.SIGKILL)
    drill.wait()
    wait_for(lambda: not leftovers(environment), 60)
