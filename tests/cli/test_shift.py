"""An on-call shift on three `coordinator cron` nodes, through the command."""

import getpass
import socket
from datetime import timedelta

import pytest

from tests.support import wait_for
from tests.support.shift import HOSTILE, Shift
from tests.support.wrappers import group_exists


@pytest.mark.parametrize("store", ["etcd"], indirect=True)
def test_the_shift(url, tmp_path, cli, ask, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    me = f"{getpass.getuser()}@{socket.gethostname()}"

    def do(line, *more, code=0):
        result = cli(*line.split(), *more)
        assert result.code == code, result
        return result.out + result.err

    def all_is_well():
        assert do("status --check") == "Nothing needs attention.\n"

    with Shift(tmp_path, url) as shift:
        fleet, slot = shift.fleet, f"{shift.last_slot:%Y-%m-%dT%H:%M:%SZ}"
        all_is_well()
        status = do("status")
        assert "sh backup.sh" in status and ": host-1, host-2, host-3\n" in status

        # Why did the backup fail?
        assert "no output is kept" in do("logs nightly backup", code=1)
        do(f"trigger nightly backup --slot {slot} --wait", code=1)
        told = do("status --check", code=1)
        assert "'backup' failed on host-1" in told and "exit status 3" in told
        assert "coordinator logs nightly backup" in told and f"--slot {slot}" in told
        output = do("logs nightly backup")
        assert "stdout | dumping orders\nstderr | disk full \\x1b[2J<script>" in output
        assert "\x1b" not in output and output == do(f"logs nightly backup --slot {slot}")
        assert ask("logs", "nightly", "backup")["stderr"] == f"disk full {HOSTILE}\n"

        # Who paused it?
        do("pause nightly backup --reason", "disk is full\x1b[2J")
        assert f"by {me}: disk is full\\x1b[2J" in do("status --check", code=1)
        ends = ask("pause", "nightly", "backup", "--for", "2h")["ends"]
        assert f"paused until {ends[:19]}" in do("status")
        assert "paused" not in do("status --check", code=1)
        do("resume nightly backup")

        # Run last night's slot again, with its own time and key.
        shift.repair()
        assert "succeeded on host-1" in do(f"trigger nightly backup --slot {slot} --wait")
        first, second = fleet.lines("backups")
        assert first == second and first.startswith(slot[:19])
        all_is_well()

        # A slip of the hand changes nothing.
        before = ask("status"), ask("history", "nightly")["actions"]
        assert "Did you mean 'backup'?" in do("cancel nightly bakcup", code=2)
        assert "Did you mean 'nightly'?" in do("logs nigthly backup", code=2)
        assert "Did you mean 'host-1'?" in do("cordon host1", code=2)
        assert "not cordoned" in do("uncordon host-1", code=2)
        assert "no run under way" in do("cancel nightly export", code=1)
        for wrong in (timedelta(minutes=5), timedelta(days=1)):
            when = (shift.last_slot + wrong).isoformat()
            assert slot in do("trigger nightly backup --slot", when, code=2)
            assert slot in do("logs nightly backup --slot", when, code=2)
        assert (ask("status"), ask("history", "nightly")["actions"]) == before

        # A broken edit is refused on one host, and a good one shows as another version.
        good = shift.crontab("host-3").read_text()
        shift.crontab("host-3").write_text(good + "61 * * * * true\n")
        shift.reload("host-3")
        shift.until(lambda election: election.candidates[2].crontab.refused)
        assert "host-3 refused a reload" in do("status --check", code=1)
        assert "host-3 (reload refused)" in do("status")
        shift.crontab("host-3").write_text(good.replace("sleep 600", "sleep 601"))
        shift.reload("host-3")
        shift.until(lambda election: len({c.crontab.version for c in election.candidates}) == 2)
        assert ": host-1, host-2\n" in do("status")

        # Take this host out. It drains first, so stop the run that holds it up.
        do("trigger nightly export")
        (group,) = map(int, wait_for(lambda: fleet.lines("exports")))
        assert "has not left" in do("cordon host-1 --timeout 1s --reason", "new disk", code=1)
        shift.until(lambda election: election.draining)
        assert "led by host-1" in do("status") and "draining since" in do("status")
        assert "on host-1: cancelled" in do("cancel nightly export --reason", "stuck")
        wait_for(lambda: not group_exists(group))
        shift.until_queue("host-2", "host-3")
        all_is_well()

        # It stays out across a restart, and the last candidate is not taken by mistake.
        shift.stop("host-1")
        shift.start("host-1")
        fleet.logged("host-1", "node cordoned", 2)
        assert "new disk" in do("status")
        assert "has left nightly" in do("cordon host-3")
        assert "last candidate" in do("cordon host-2", code=1)
        shift.until_queue("host-2")
        do("cordon host-2 --force")
        assert "has no leader" in do("status --check", code=1)
        do("uncordon host-2")
        shift.until_queue("host-2")
        do("uncordon host-1")
        shift.until_queue("host-2", "host-1")
        assert "led by host-1" in do("handover nightly --to host-1 --reason", "disk is in")

        # The morning after.
        actions = ask("history", "nightly")["actions"]
        assert [(a["action"], a["task"] or a["node"], a["reason"]) for a in actions] == [
            ("trigger", "backup", None),
            ("pause", "backup", "disk is full\x1b[2J"),
            ("pause", "backup", None),
            ("resume", "backup", None),
            ("trigger", "backup", None),
            ("trigger", "export", None),
            ("cordon", "host-1", "new disk"),
            ("cancel", "export", "stuck"),
            ("cordon", "host-3", None),
            ("cordon", "host-2", None),
            ("uncordon", "host-2", None),
            ("uncordon", "host-1", None),
            ("handover", "host-1", "disk is in"),
        ]
        assert {action["by"] for action in actions} == {me} and actions[2]["ends"] == ends
        shown = do("history nightly")
        assert all(each in shown for each in (me, "cancel export", "run again", "cordoned"))
        assert "\x1b" not in shown
