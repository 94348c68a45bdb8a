"""`coordinator cron`, as real processes on real stores."""

import asyncio
import json
import os
import pwd
import re
import signal
import subprocess
import time
from collections import Counter
from contextlib import closing
from datetime import datetime
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import pytest

from coordinator import ConfigError
from coordinator._commands import crontab, environment
from coordinator._commands.jobs import MAX_RUNNING, run_crontab
from coordinator._commands.pipes import LONGEST_LINE
from coordinator.aio import Coordinator
from tests.support import wait_for
from tests.support.wrappers import COORDINATOR, STUBBORN, group_exists, watchdog_of

DEPLOY = Path(__file__).parents[2] / "deploy"

networked = pytest.mark.parametrize("store", ["etcd", "zookeeper"], indirect=True)
on_etcd = pytest.mark.parametrize("store", ["etcd"], indirect=True)


def write(fleet, text):
    (fleet.folder / "stubborn").write_text(STUBBORN[2])
    (fleet.folder / "jobs").write_text(text)


def cron(fleet, node, url, *options, **popen):
    return fleet.start(node, "cron", "night", "jobs", "--url", url, "--ttl=4s", *options, **popen)


def runs(fleet, url, task):
    done = fleet.call("history", "night", "--url", url, "--json", "--task", task, "--limit", "1000")
    assert done.returncode == 0, done.stderr
    return sorted(
        json.loads(done.stdout)["runs"], key=lambda run: (run["slot"], run["attempt"] or 0)
    )


def ms(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


@networked
def test_three_hosts_through_kills_and_handovers_account_for_every_slot(fleet, store):
    note = "echo $NODE $COORDINATOR_SCHEDULED_AT"
    write(
        fleet,
        f"# coordinator: name=quick\n@every 500ms {note} >>quick\n"
        f"# coordinator: name=slow\n@every 500ms {note} >>slow; sleep 0.7\n"
        "@reboot echo $COORDINATOR_TOKEN >>terms\n",
    )

    def join(node):
        before = len(fleet.events(node, "joined"))
        cron(fleet, node, store, *(["--fast-failover"] if node == "b" else []))
        fleet.logged(node, "joined", before + 1)

    def next_leader(old):
        """As soon as it has started a slow run, so that what follows cuts into one."""
        wait_for(lambda: len(fleet.lines("terms")) > len(leaders), 60)
        seen = len(fleet.lines("slow"))
        nodes = lambda: [line[0] for line in fleet.lines("slow")[seen:] if line[0] != old]  # noqa: E731
        leaders.append(wait_for(nodes, 60)[0])
        return leaders[-1]

    leaders = []
    for node in "abc":
        join(node)
    leader = next_leader(None)
    for fault in ["kill", "kill", "handover", "kill", "handover", "handover"]:
        if fault == "kill":
            fleet.processes[leader].kill()
            join(leader)
        else:
            assert fleet.call("handover", "night", "--url", store).returncode == 0
        leader = next_leader(leader)
    for node in sorted("abc", key=lambda node: node == leader):
        fleet.processes[node].terminate()
        assert fleet.processes[node].wait(30) == 0

    for task in ("quick", "slow"):
        started = Counter(ms(line.split()[1]) for line in fleet.lines(task))
        assert max(started.values()) == 1
        outcomes = {}
        for run in runs(fleet, store, task):
            for slot in range(ms(run["slot"]), ms(run.get("until") or run["slot"]) + 1, 500):
                assert slot not in outcomes
                outcomes[slot] = run["outcome"]
        assert list(outcomes) == list(range(min(outcomes), max(outcomes) + 1, 500))
        assert set(outcomes.values()) <= {"succeeded", "interrupted", "skipped"}
        assert {outcomes[slot] for slot in started} <= {"succeeded", "interrupted"}
        assert all(slot in started for slot, how in outcomes.items() if how == "succeeded")
    assert "interrupted" in outcomes.values()
    tokens = list(map(int, fleet.lines("terms")))
    assert tokens == sorted(set(tokens))


@pytest.mark.parametrize(
    ("day", "hops", "daily", "hourly"),
    [
        ("2031-03-30", ["00:30", "01:00", "01:30"], ["01:00"], ["00:30", "01:30"]),
        ("2031-10-26", ["00:30", "01:30", "02:30"], ["00:30"], ["00:30", "01:30", "02:30"]),
    ],
    ids=["spring", "autumn"],
)
@on_etcd
def test_a_night_on_which_the_clocks_change(fleet, store, monkeypatch, day, hops, daily, hourly):
    note = "echo $COORDINATOR_SCHEDULED_AT"
    write(
        fleet,
        f"HOME={fleet.folder}\nCRON_TZ=Europe/Rome\n@reboot echo >up\n"
        f"30 2 * * * {note} >>daily\n30 * * * * {note} >>hourly\n*/30 * * * * {note} >>ticks\n",
    )
    monkeypatch.setattr("coordinator._tasks.runner.LONGEST_SLEEP", 0.05)
    co = Coordinator(store)

    def set_clock(moment):
        ahead = ms(f"{day}T{moment}Z") / 1000 - time.time()
        co._runtime.wall = lambda: time.time() + ahead

    def pass_the_night():
        wait_for(lambda: fleet.lines("up"))
        for count, hop in enumerate(hops, 1):
            set_clock(hop)
            wait_for(lambda count=count: len(fleet.lines("ticks")) == count)
            for name, expected in (("daily", daily), ("hourly", hourly)):
                due = sum(moment <= hop for moment in expected)
                wait_for(lambda name=name, due=due: len(fleet.lines(name)) >= due)

    async def main():
        load = partial(crontab.load, str(fleet.folder / "jobs"))
        running = asyncio.create_task(run_crontab(co, co.election("night"), load))
        try:
            await asyncio.to_thread(pass_the_night)
        finally:
            await co.stop()
            await running

    set_clock("00:10")
    asyncio.run(main())
    assert [line[11:16] for line in fleet.lines("daily")] == daily
    assert [line[11:16] for line in fleet.lines("hourly")] == hourly


@on_etcd
def test_a_command_gets_what_cron_gives_and_its_output_is_logged(fleet, store, namespace):
    write(
        fleet,
        "MAILTO=ops\nSHELL=/bin/bash\nWORDS = 'a  $b'\nMAILTO=dev\n# coordinator: name=show\n"
        '@reboot echo "$0 $PWD $WORDS 5\\%"; cat >&2; printf "\\xff\\e[2J\\n\\%20000s" x; exit 4'
        "%one%two\n0 0 1 1 * true",
    )
    cron(fleet, "a", store, env={"TZ": "Asia/Tokyo"})
    assert fleet.logged("a", "run ended")["outcome"] == "failed"
    output = fleet.events("a", "output")
    printed = lambda stream: [e["line"] for e in output if e["stream"] == stream]  # noqa: E731
    (first, binary, *pieces), (one, two) = printed("stdout"), printed("stderr")
    assert first == f"/bin/bash {fleet.folder} a  $b 5%"
    assert (one, two, binary) == ("one", "two", "\\xff\x1b[2J")
    assert "".join(pieces) == "x".rjust(20000) and max(map(len, pieces)) < 2 * LONGEST_LINE
    assert {event["task"] for event in output} == {"show"}
    assert all(event["run"].startswith(f"{namespace}/night/show/") for event in output)
    mail, zone = (event["detail"] for event in fleet.events("a", "crontab warning"))
    assert "MAILTO" in mail and "in UTC, not in this host's zone (JST)" in zone
    assert "exit status 4" in runs(fleet, store, "show")[0]["error"]


@on_etcd
def test_sighup_loads_a_good_file_and_refuses_a_broken_one(fleet, store):
    kept, dropped = "@every 200ms echo >>kept\n", "@every 200ms echo >>dropped\n"

    def goes_on(name):
        seen = len(fleet.lines(name))
        wait_for(lambda: len(fleet.lines(name)) > seen + 2)

    write(fleet, kept + dropped)
    a = cron(fleet, "a", store)
    goes_on("dropped")
    write(fleet, kept + "\n61 * * * * never\n")
    a.send_signal(signal.SIGHUP)
    assert "jobs, line 3" in fleet.logged("a", "crontab refused")["error"]
    goes_on("dropped")

    write(fleet, "@every 200ms echo >>added\n# moved\n" + kept)
    a.send_signal(signal.SIGHUP)
    goes_on("added")
    last = len(fleet.lines("dropped"))
    goes_on("kept")
    assert len(fleet.lines("dropped")) == last
    assert len({event["task"] for event in fleet.events("a", "run ended")}) == 3


@on_etcd
def test_an_interrupted_command_is_run_again_only_if_asked(fleet, store):
    hang = "echo $NODE $COORDINATOR_RUN_KEY >>{}; [ $NODE = b ] || sleep 600"
    write(
        fleet,
        f"# coordinator: name=plain\n0 0 1 1 * {hang.format('plain')}\n"
        f"# coordinator: name=again attempts=2\n0 0 1 1 * {hang.format('again')}\n"
        "@reboot echo >up\n",
    )
    a = cron(fleet, "a", store, "--fast-failover")
    wait_for(lambda: fleet.lines("up"), 60)
    cron(fleet, "b", store)
    for task in ("plain", "again"):
        assert fleet.call("trigger", "night", task, "--url", store).returncode == 0
        wait_for(partial(fleet.lines, task))
    a.kill()
    outcomes = lambda task: [run["outcome"] for run in runs(fleet, store, task)]  # noqa: E731
    wait_for(lambda: outcomes("again") == ["interrupted", "succeeded"], 60)
    assert outcomes("plain") == ["interrupted"]
    assert len(fleet.lines("plain")) == 1
    first, second = (line.split()[1] for line in fleet.lines("again"))
    assert first == second


@on_etcd
def test_a_timeout_ends_the_whole_group_before_the_next_run(fleet, store):
    write(fleet, "# coordinator: name=stuck timeout=1s\n@every 200ms . ./stubborn\n")
    cron(fleet, "a", store)
    fleet.started(2)
    assert fleet.lines("overlaps") == []
    assert "timed out" in runs(fleet, store, "stuck")[0]["error"]


@on_etcd
def test_a_crowd_of_commands_fits_the_usual_limit_of_open_files(fleet, store):
    write(fleet, "")
    limited = ["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", COORDINATOR]
    # With a stopped watchdog and long messages, the launches queue up with their descriptors.
    a = fleet.spawn(
        "a", *limited, "cron", "x", "jobs", "--url", store, "--ttl=60", env={"PAD": "x" * 30_000}
    )
    fleet.logged("a", "term began")
    os.kill(dog := watchdog_of(a), signal.SIGSTOP)
    crowd = MAX_RUNNING + 10
    write(fleet, "".join(f"@reboot : {number}\n" for number in range(crowd)))
    a.send_signal(signal.SIGHUP)

    def ended():
        return [run["outcome"] for run in fleet.events("a", "run ended")]

    try:
        wait_for(lambda: len(os.listdir(f"/proc/{a.pid}/fd")) > 4.7 * MAX_RUNNING or ended(), 60)
    finally:
        os.kill(dog, signal.SIGCONT)
    wait_for(lambda: len(ended()) == crowd, 120)
    assert set(ended()) == {"succeeded"}


@on_etcd
def test_a_drain_that_runs_out_ends_the_commands_before_the_successor_starts(fleet, store):
    write(
        fleet,
        "# coordinator: name=stuck\n@reboot . ./stubborn\n"
        "@reboot trap 'echo TERM >heard; exit' TERM; echo >up; sleep 600 & wait\n",
    )
    a = cron(fleet, "a", store, "--drain=2s")
    first = fleet.started(1)
    wait_for(lambda: fleet.lines("up"))
    cron(fleet, "b", store)
    fleet.logged("b", "joined")
    a.terminate()
    assert fleet.started(2).node == "b"
    assert not group_exists(first.group) and fleet.lines("overlaps") == []
    assert a.wait(30) == 0
    assert fleet.lines("heard") == ["TERM"]
    assert runs(fleet, store, "stuck")[0]["outcome"] == "interrupted"


@on_etcd
def test_a_process_that_leaves_the_group_does_not_hold_up_the_run(fleet, store):
    leave = "setsid sh -c 'echo $$ >left; exec sleep 600' &"
    write(fleet, f"@reboot {leave} until [ -s left ]; do sleep 0.05; done\n")
    cron(fleet, "a", store)
    try:
        assert fleet.logged("a", "run ended")["outcome"] == "succeeded"
    finally:
        os.kill(int(fleet.lines("left")[0]), signal.SIGKILL)


@on_etcd
def test_a_command_runs_as_its_stated_user_or_not_at_all(fleet, store):
    nobody = pwd.getpwnam("nobody")
    other = "nobody" if os.geteuid() == 0 else "root"
    write(fleet, f"@reboot {other} echo $(id -u) $(id -G) $LOGNAME [$SECRET] >/dev/stdout\n")
    a = cron(fleet, "a", store, "--user-column", env={"SECRET": "hush"})
    if os.geteuid() == 0:
        line = fleet.logged("a", "output")["line"]
        assert line == f"{nobody.pw_uid} {nobody.pw_gid} nobody []"
    else:
        assert a.wait(30) == 2


def test_only_root_can_be_another_user(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: pwd.getpwnam("nobody").pw_uid)
    assert environment.account("nobody").pw_name == "nobody"
    with pytest.raises(ConfigError, match="cannot run as 'root'"):
        environment.account("root")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n@daily no-such-user true", "jobs, line 2: there is no user 'no-such-user'"),
        ("\n\n0 25 * * * root true", "jobs, line 3: bad cron expression"),
        (None, "cannot read the crontab 'jobs': No such file"),
    ],
)
def test_a_bad_file_stops_it_from_starting(fleet, text, message):
    if text:
        write(fleet, text)
    done = fleet.call("cron", "night", "jobs", "--url", "sqlite:///store.db", "--user-column")
    assert done.returncode == 2
    assert message in done.stderr


@on_etcd
def test_a_log_that_nobody_reads_stops_neither_the_jobs_nor_sigterm(fleet, store):
    write(fleet, "@every 1s seq 2000\n@every 200ms echo done; echo >>quiet\n")
    a = cron(fleet, "a", store, stderr=subprocess.PIPE)
    with a.stderr:
        wait_for(lambda: len(fleet.lines("quiet")) > 20, 60)
        a.terminate()
        assert a.wait(30) == 0


@on_etcd
def test_output_is_whole_when_it_comes_faster_than_it_is_logged(fleet, store):
    write(fleet, "@reboot seq 35000; echo >done\n")
    a = cron(fleet, "a", store)
    wait_for(lambda: fleet.lines("done"), 120)
    a.terminate()
    assert a.wait(60) == 0
    assert [int(event["line"]) for event in fleet.events("a", "output")] == [*range(1, 35001)]
    assert fleet.events("a", "term ended")


@on_etcd
def test_sighup_during_start_up_is_a_reload(fleet, store):
    write(fleet, "@reboot true\n")
    # A fence's module is imported before the crontab is read.
    (fleet.folder / "early.py").write_text(
        "import os, pathlib, signal\nfrom coordinator.fences import FileFence\n"
        "pathlib.Path('jobs').write_text('@reboot kill -HUP $$')\n"
        "os.kill(os.getpid(), signal.SIGHUP)\nfence = FileFence('.')\n"
    )
    a = cron(fleet, "a", store, "--fence=python:early:fence", env={"PYTHONPATH": "."})
    wait_for(lambda: a.poll() is not None or fleet.events("a", "run ended"), 60)
    assert a.poll() is None
    assert "exit status 129" in fleet.logged("a", "run failed")["error"]


@on_etcd
def test_status_shows_a_changed_command_or_variable(fleet, store):
    def table(command, secret):
        return (
            "# coordinator: name=same\n@yearly true\n"
            f"# coordinator: name=command\n@yearly {command}\n"
            f"SECRET={secret}\n# coordinator: name=variable\n@yearly true\n"
        )

    def differing():
        report = json.loads(fleet.call("status", "night", "--url", store, "--json").stdout)
        return [task["name"] for task in report["elections"][0]["tasks"] if task["differs"]]

    write(fleet, table("true", "hunter2"))
    for node in "ab":
        cron(fleet, node, store)
        fleet.logged(node, "joined")
    assert differing() == []
    write(fleet, table("false", "hunter3"))
    fleet.processes["b"].send_signal(signal.SIGHUP)
    wait_for(lambda: differing() == ["command", "variable"])
    shown = fleet.call("status", "night", "--url", store).stdout
    assert "variant 2" in shown and "hunter" not in shown
    fleet.processes["a"].send_signal(signal.SIGHUP)
    wait_for(lambda: differing() == [])


def test_the_manifests_probes_tell_a_node_that_has_no_store(fleet, etcd, namespace, sandbox):
    manifest, port = (DEPLOY / "kubernetes.yaml").read_text(), sandbox.port()

    def probe(kind):
        path = re.search(rf"{kind}Probe:\s+httpGet: {{path: (\S+),", manifest)[1]
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    write(fleet, "")
    with etcd.relay() as relay:
        relay.cut()
        cron(fleet, "a", etcd.url(namespace, via=relay), f"--listen=127.0.0.1:{port}")
        fleet.logged("a", "store unavailable")
        assert (probe("liveness"), probe("readiness")) == (200, 503)
        relay.heal()
        wait_for(lambda: probe("readiness") == 200)


def test_the_unit_outlives_a_command_that_runs_out_of_memory():
    assert "OOMPolicy=continue" in (DEPLOY / "coordinator-cron.service").read_text().splitlines()


def test_it_runs_with_standard_error_closed(fleet):
    write(fleet, "@reboot echo said; echo >ran\n")
    script = 'exec "$0" cron night jobs --url sqlite:///store.db --log-format text 2>&-'
    a = fleet.spawn("a", "sh", "-c", script, COORDINATOR)
    wait_for(lambda: fleet.lines("ran") or a.poll() is not None, 60)
    a.terminate()
    assert a.wait(30) == 0
