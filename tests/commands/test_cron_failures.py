"""What `coordinator cron` does about a run that fails: output, retries, pings and hooks."""

import json
import signal
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from tests.commands.test_cron import cron, ms, on_etcd, runs, write
from tests.support import wait_for
from tests.support.wrappers import alive, group_exists, outputs, stored


@pytest.fixture
def monitor():
    """It notes each path. It never finishes its answer to /hang, and refuses /flaky once."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            if "/hang" in self.path:
                with suppress(OSError):
                    while not closing.wait(0.05):
                        self.wfile.write(b"H")
                return
            first = server.paths.count(self.path) == 1
            self.send_response(503 if "/flaky" in self.path and first else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    closing = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}/hush"
        server.of = lambda name: [p[6:] for p in server.paths if p.startswith(f"/hush/{name}")]
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        closing.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def ended(fleet, node, task):
    return [run["outcome"] for run in fleet.events(node, "run ended") if run["task"] == task]


def everything_in(url):
    async def read(client):
        folders = ("definitions/night", "tasks/night", "output")
        return [doc.body for folder in folders for doc in await client.records.read(folder)]

    return stored(url, read)


@on_etcd
def test_a_night_of_failures(fleet, store, monitor):
    told = "$COORDINATOR_TASK $COORDINATOR_ATTEMPT $COORDINATOR_OUTCOME $COORDINATOR_ERROR"
    write(
        fleet,
        f"""
        API_TOKEN=swordfish
        # coordinator: name=broken retries=2 backoff=300ms ping={monitor.url}/broken/?x=1
        # coordinator: on_failure='(echo "{told}"; cat) >>told'
        @reboot echo with $API_TOKEN; echo disk full >&2; exit 3
        # coordinator: name=mends retries=5 backoff=10ms ping=$PING on_failure="echo >>wrongly"
        @reboot echo $PING; [ -e tried ] || {{ touch tried; false; }}
        # coordinator: name=stuck timeout=2s retries=1 backoff=10ms on_failure="echo no >&2; exit 9"
        @reboot trap 'echo heard TERM; exit' TERM; echo working; sleep 600 & wait
        # coordinator: name=plain attempts=3 keep_output=never
        @reboot echo private; false
        # coordinator: name=quiet ping={monitor.url}/flaky
        @reboot echo fine
        # coordinator: name=loud keep_output=always
        @reboot echo fine $PING
        """,
    )
    a = cron(fleet, "a", store, "--ttl=30", env={"PING": f"{monitor.url}/mends"})
    complaint = fleet.logged("a", "on_failure failed")
    assert (complaint["task"], complaint["error"]) == ("stuck", "exit status 9: no")
    wait_for(lambda: len(monitor.paths) == 4 + 3 + 4 and len(fleet.lines("told")) == 3, 60)
    wait_for(lambda: outputs(store, "night", "stuck")[-1].stdout == "working\nheard TERM\n")
    a.terminate()
    assert a.wait(30) == 0

    attempts = runs(fleet, store, "broken")
    assert [(run["attempt"], run["final"]) for run in attempts] == [(1, 0), (2, 0), (3, 1)]
    for (earlier, later), pause in zip(pairwise(attempts), (300, 600), strict=True):
        assert ms(later["started"]) >= ms(earlier["started"]) + earlier["seconds"] * 1000 + pause
    assert monitor.of("broken") == [*["broken/start?x=1"] * 3, "broken/fail?x=1"]
    assert fleet.lines("told") == [
        "broken 3 failed CommandFailed: exit status 3",
        "with ***",
        "disk full",
    ]
    found = outputs(store, "night", "broken")
    assert [(run.stdout, run.stderr, run.traceback) for run in found] == [
        ("with ***\n", "disk full\n", "")
    ] * 3

    assert ended(fleet, "a", "mends") == ["failed", "succeeded"] and not fleet.lines("wrongly")
    assert monitor.of("mends") == ["mends/start", "mends/start", "mends"]
    assert monitor.of("flaky") == ["flaky/start", "flaky/start", "flaky", "flaky"]
    assert (ended(fleet, "a", "stuck"), ended(fleet, "a", "plain")) == (["failed"] * 2, ["failed"])
    assert outputs(store, "night", "plain") == outputs(store, "night", "quiet") == []
    assert outputs(store, "night", "loud")[0].stdout == "fine ***\n"
    text = json.dumps(everything_in(store))
    assert not [word for word in ("hush", "swordfish", "private") if word in text]
    assert "hush" not in (fleet.folder / "a.log").read_text()


@on_etcd
def test_a_ping_or_hook_that_hangs_delays_nothing_and_is_ended(fleet, store, monitor):
    hook = "on_failure='echo $$ >>{}; sleep 600 & wait'"
    write(
        fleet,
        f"""
        # coordinator: name=patient ping={monitor.url}/hang notify_timeout=15s {hook.format("slow")}
        @every 300ms false
        # coordinator: name=hasty ping={monitor.url}/hang notify_timeout=1s {hook.format("hasty")}
        @reboot false
        """,
    )
    a = cron(fleet, "a", store, "--ttl=30")

    def complaints(event):
        return [each["error"] for each in fleet.events("a", event) if each["task"] == "hasty"]

    group = int(wait_for(lambda: fleet.lines("slow"), 60)[0])
    seen = len(ended(fleet, "a", "patient"))
    wait_for(lambda: len(ended(fleet, "a", "patient")) > seen + 3)
    assert alive(group)
    assert wait_for(lambda: complaints("on_failure failed")) == ["timed out after 1s"]
    assert wait_for(lambda: complaints("ping failed"))[0] == "no answer within 0.333s"
    assert not group_exists(int(fleet.lines("hasty")[0]))  # Not even as a zombie.
    # The limit holds even with nobody left to enforce it.
    a.kill()
    wait_for(lambda: not any(alive(int(group)) for group in fleet.lines("slow")), 60)


@on_etcd
def test_the_next_leader_reports_a_lost_run_and_keeps_to_a_backoff(fleet, store, monitor):
    write(
        fleet,
        f"""
        # coordinator: name=lost ping={monitor.url}/lost
        # coordinator: on_failure='echo $NODE $COORDINATOR_OUTCOME >>told'
        @reboot [ $NODE = b ] || sleep 600
        # coordinator: name=waits retries=1 backoff=1h
        @reboot false
        """,
    )
    a = cron(fleet, "a", store, "--fast-failover")
    wait_for(lambda: ended(fleet, "a", "waits") and monitor.paths, 60)
    cron(fleet, "b", store)
    a.kill()
    wait_for(lambda: fleet.lines("told") and len(monitor.paths) == 4, 60)
    assert fleet.lines("told") == ["b interrupted"]
    assert sorted(monitor.of("lost")) == ["lost", "lost/fail", "lost/start", "lost/start"]
    assert [run["attempt"] for run in runs(fleet, store, "waits")] == [1]


@on_etcd
def test_the_store_holds_each_command_the_version_and_a_refused_reload(fleet, store):
    def reload(text, changed):
        before = published()
        write(fleet, text)
        a.send_signal(signal.SIGHUP)
        wait_for(lambda: changed(published()["crontab"], before["crontab"]))
        return published()

    def published():
        return next((body for body in everything_in(store) if "crontab" in body), None)

    def new_version(now, before):
        return now["version"] != before["version"]

    long = "echo " + "x" * 2000
    table = f"# coordinator: name=a\n@yearly PASSWORD=hush a\n# coordinator: name=b\n@yearly {long}"
    write(fleet, table)
    a = cron(fleet, "a", store)
    first = wait_for(published, 60)
    assert first["commands"] == {"a": "PASSWORD=*** a", "b": f"{long[:160]}..."}
    assert (first["crontab"]["file"], first["crontab"]["refused"]) == ("jobs", None)

    unset = reload("# coordinator: ping=$UNSET\n@daily x", lambda now, _: now["refused"])
    assert "jobs, line 2: ping names the variable UNSET" in unset["crontab"]["refused"]
    assert {**unset, "crontab": {**unset["crontab"], "refused": None}} == first

    resaved = reload(
        f"# A comment\n{table}".replace("\n", "\r\n"), lambda now, _: not now["refused"]
    )
    assert resaved["crontab"]["version"] == first["crontab"]["version"]

    hidden = reload(table.replace("hush", "shush") + "y", new_version)
    assert hidden["commands"] == first["commands"]
    assert all(hidden["digests"][name] != first["digests"][name] for name in "ab")
    assert reload("", new_version)["tasks"] == {}
