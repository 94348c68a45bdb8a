"""What runs leave in the store for `coordinator logs`."""

import asyncio
import json
import os
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from coordinator import ConfigError, Coordinator
from coordinator._address import Address
from coordinator._sentinels import Sentinels
from coordinator._tasks import output
from coordinator._tasks.masking import mask, mask_command
from coordinator._tasks.tail import MAX_RUN_BYTES, Tail
from coordinator.admin import Admin
from coordinator.backend import Write
from tests.support import wait_for
from tests.support.wrappers import outputs, stored

ONE_SLOT = ("--every", "36500d")


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


def fail(run):
    raise ValueError(f"no luck at {run.scheduled_at:%M:%S}")


def kept(co, task, election="e"):
    return co._runtime.run(output.read_all(co._client, election, task))


def recorded(co, task):
    ledger = co._runtime.run(co._client.records.get(f"tasks/e/{task}")).body
    return [entry["outcome"] for entry in ledger["recent"]]


def before_output_writes(co, step):
    backend = co._client.store.backend
    commit = backend.commit

    async def slowly(changes, guards):
        if any(isinstance(c, Write) and c.key.startswith("output/") for c in changes):
            await step()
        return await commit(changes, guards)

    backend.commit = slowly


def test_a_traceback_can_be_read_from_another_node_without_the_password(store, monkeypatch):
    def leak(run):
        raise OSError("cannot log in with hunter2, or as postgresql://me:swordfish@db/x\0")

    with Coordinator(store, node="a") as co:
        election = co.election("e")
        election.wait(30)
        monkeypatch.setattr(type(co._client.address), "passwords", lambda _: {"hunter2"})
        election.task(every="200ms")(leak)
        found = wait_for(lambda: kept(co, "leak"))[0]
    assert "with ***" in str(stored(store, lambda client: client.records.get("tasks/e/leak")).body)
    with Admin(store) as admin:
        slot = datetime.fromtimestamp(found.slot / 1000, UTC)
        assert admin.logs("e", "leak", slot=slot).traceback == found.traceback
    assert (found.node, found.attempt, found.outcome, found.stdout) == ("a", 1, "failed", "")
    heading, frame, *_, message = found.traceback.splitlines()
    assert heading.startswith("Traceback") and frame.endswith("in leak")
    assert message == "OSError: cannot log in with ***, or as postgresql://me:***@db/x\0"


def test_every_spelling_of_the_stores_password_is_known(tmp_path, monkeypatch):
    def known(url):
        address = Coordinator(url)._client.address
        address.password()
        return address.passwords()

    (tmp_path / "secret").write_text("from-file\n")
    assert known("etcd://me:p%40ss@127.0.0.1/x") == {"p@ss", "p%40ss"}
    assert known(f"etcd://me@127.0.0.1/x?password_file={tmp_path}/secret") == {"from-file"}
    monkeypatch.setenv("COORDINATOR_PASSWORD", "from-variable")
    assert known("etcd://me@127.0.0.1/x") == {"from-variable"}


def test_the_sentinels_password_is_known_too(tmp_path):
    (tmp_path / "secret").write_text("from-file\n")
    for option, password in [("=p%40ss", "p@ss"), (f"_file={tmp_path}/secret", "from-file")]:
        address = Address.parse(f"redis://127.0.0.1/0?sentinel=main&sentinel_password{option}")
        Sentinels(address).login()
        assert address.passwords() == {password}


@pytest.mark.parametrize("option", ["password", "sentinel_password", "sslpassword"])
def test_a_password_among_the_options_of_any_url_is_masked(option):
    assert mask(f"x://h?a=1&{option}=p%40ss&b=2", []) == f"x://h?a=1&{option}=***&b=2"


def test_it_can_be_turned_off_for_a_node_or_a_task():
    with Coordinator("memory://", keep_output="never") as co:
        election = co.election("e")
        election.task(every="20ms", name="off")(fail)
        election.task(every="20ms", name="on", keep_output="failed")(fail)
        wait_for(lambda: len(kept(co, "on")) > 2 and recorded(co, "off"))
        assert kept(co, "off") == []
        with pytest.raises(ConfigError, match="bad keep_output False"):
            election.task(every="1s", keep_output=False)
    with pytest.raises(ConfigError, match="'failed', 'always' or 'never'"):
        Coordinator("memory://", keep_output="off")


def test_a_failure_is_recorded_only_after_its_output(cluster):
    co = cluster.coordinator("a")
    co.election("e").task(every="1m")(fail)
    before_output_writes(co, lambda: asyncio.sleep(1))
    cluster.advance(60.5)
    assert recorded(co, "fail") == []
    cluster.advance(0.6)
    assert (recorded(co, "fail"), len(kept(co, "fail"))) == (["failed"], 1)


@pytest.mark.parametrize("trouble", ["hangs", "is refused"])
def test_output_that_cannot_be_stored_delays_no_run(cluster, caplog, trouble):
    async def step():
        if trouble == "hangs":
            await asyncio.sleep(3600)
        raise ConfigError("the store is full")

    def often(run):
        late.append(cluster.now - run.scheduled_at)
        fail(run)

    co, late = cluster.coordinator("a"), []
    co.election("e").task(every="1s")(often)
    co.election("e").task(every="20s", name="seldom")(fail)
    before_output_writes(co, step)
    cluster.advance(23.5)
    assert len(late) == 23 and max(late) < timedelta(milliseconds=10)
    assert recorded(co, "seldom") == ["failed"]
    wait_for(lambda: "output not stored" in caplog.text)


def test_a_task_keeps_its_newest_runs_until_they_are_old_or_unwanted(cluster):
    a = cluster.coordinator("a", ttl=600)
    a.election("e").task(every="1m")(fail)
    a.election("e").task(every="1m", name="secret")(fail)
    cluster.advance("12m")
    assert [run.traceback[-6:-1] for run in kept(a, "fail")] == [f"{n:02}:00" for n in range(3, 13)]
    a.stop()
    b = cluster.coordinator("b", ttl="24h")
    b.election("e").task(cron="@yearly", name="secret", keep_output="never")(fail)
    cluster.advance("11m")
    assert (len(kept(b, "fail")), kept(b, "secret")) == (10, [])
    cluster.skew(b, 32 * 86400)
    cluster.advance("1m")
    assert kept(b, "fail") == []


def test_the_namespace_is_bounded_and_a_chatty_task_gives_way(cluster, monkeypatch):
    def chatter(run):
        raise ExceptionGroup("all", [ValueError(f"{n} " + "x" * 900) for n in range(12)])

    monkeypatch.setattr(output, "RECORDS", 1)
    co = cluster.coordinator("a")
    co.election("other").task(cron="1 0 * * *")(fail)
    for number in range(4):
        co.election("e").task(every="1m", name=f"chatty{number}")(chatter)
    cluster.advance("6m")
    [record] = co._runtime.run(co._client.records.read("output"))
    assert 0.8 < len(record.record.value) / output.MAX_RECORD_BYTES < 1.01
    assert len(kept(co, "fail", "other")) == 1
    assert all(kept(co, f"chatty{number}")[-1].truncated for number in range(4))


@pytest.mark.parametrize("flood", [b"x", "\N{PILE OF POO}".encode(), b"\xff", b"\0", b"hunter2"])
def test_a_flood_is_cut_and_leaves_the_other_stream_and_no_piece_of_a_secret(flood):
    tail = Tail()
    tail.add("stderr", b"disk full: hun")
    tail.add("stdout", flood * 20_000 + b"end")
    tail.add("stderr", b"ter2\n")
    texts, truncated = tail.texts(["hunter2"])
    assert truncated and texts["stderr"] == "disk full: ***\n"
    assert texts["stdout"].endswith("end") and "2" not in texts["stdout"]
    assert sum(len(json.dumps(text)) for text in texts.values()) <= MAX_RUN_BYTES


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("PGPASSWORD='a b' pg_dump -p 5432 shop", "PGPASSWORD=*** pg_dump -p 5432 shop"),
        ("psql postgres://me:a%40b@db/x", "psql postgres://me:***@db/x"),
        ("mysqldump -uroot -phush shop; mkdir -pv x", "mysqldump -uroot -p*** shop; mkdir -pv x"),
        ("sync --api-key hush --token=hush -v", "sync --api-key *** --token=*** -v"),
        ("curl -u me:hush -H 'A: Bearer hush' x", "curl -u me:*** -H 'A: Bearer ***' x"),
        ("curl https://a.example/b/0c1e7b1c-56d6-4f0e-9d/fail", "curl https://a.example/b/***"),
        ('sync --token="$T" http://a.example:80/b', 'sync --token="$T" http://a.example:80/b'),
    ],
)
def test_a_command_is_stored_without_its_passwords(command, shown):
    assert mask_command(command, []) == shown


def once(url, name, script, *options):
    return ["once", name, "--url", url, *ONE_SLOT, *options, "--", "sh", "-c", script]


def test_once_passes_its_output_on_and_keeps_the_end(fleet, url):
    script = 'seq 100000; echo "with $COORDINATOR_PASSWORD" >&2; exit 3'
    done = fleet.call(*once(url, "e", script), env={**os.environ, "COORDINATOR_PASSWORD": "hush"})
    assert (done.returncode, done.stderr) == (3, "with hush\n")
    assert done.stdout.split() == [str(n) for n in range(1, 100_001)]
    [found] = outputs(url, "e", "once")
    assert found.truncated and done.stdout.endswith(found.stdout) and len(found.stdout) > 5000
    assert (found.stderr, found.traceback) == ("with ***\n", "")

    assert fleet.call(*once(url, "off", "echo a; false", "--keep-output=never")).stdout == "a\n"
    assert outputs(url, "off", "once") == []


def test_once_records_its_run_while_its_reader_stalls_and_hears_one_that_leaves(fleet, url):
    arguments = once(url, "e", "head -c 100000 /dev/zero; echo end", "--keep-output=always")
    slow = fleet.start("a", *arguments, stdout=subprocess.PIPE)
    fleet.logged("a", "run ended")
    assert outputs(url, "e", "once")[0].stdout.endswith("\0end\n")
    with slow.stdout:
        assert len(slow.stdout.read()) == 100_004
    assert slow.wait(30) == 0

    left = fleet.start("b", *once(url, "yes", "exec yes"), stdout=subprocess.PIPE)
    left.stdout.close()
    assert left.wait(60) == 141
