"""What is particular to the embedded store: its file, its lock and its clock."""

import asyncio
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing

import pytest

from coordinator import ConfigError, Unavailable
from coordinator.backend import Address, LeaseLost
from coordinator_backends import _changes
from coordinator_backends.sql import _backend, sqlite
from coordinator_backends.sql.sqlite import SqliteBackend
from tests.support.stores import LONG, Watcher, connect, findings, join, on_a_loop, put

PRELUDE = """
import asyncio, os, sys
from coordinator.backend import Address, Join, Write
from coordinator_backends.sql.sqlite import SqliteBackend
def connect(): return SqliteBackend(Address.parse(sys.argv[1]))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


def python(code, url):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), url]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


async def look(url):
    backend = SqliteBackend(Address.parse(url, create=False))
    try:
        return await backend.elections()
    finally:
        await backend.close()


@on_a_loop
async def test_a_relative_path_is_fixed_at_construction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backend = connect("sqlite:///a b%3F%23é.db?namespace=prod")
    monkeypatch.chdir("/")
    await put(backend, "f/k", b"v")
    assert (backend.path, backend.namespace) == (tmp_path / "a b?#é.db", "prod")
    assert backend.path.exists()


@pytest.mark.parametrize(
    "bad", ["sqlite://", "sqlite://a.db", "sqlite:///:memory:", "sqlite:///a%00", "sqlite:///a?x=1"]
)
def test_a_bad_url_is_refused(bad):
    with pytest.raises(ConfigError, match="bad store URL"):
        SqliteBackend(Address.parse(bad))


@pytest.mark.parametrize("content", [None, b"", b"not a database, but long enough" * 9, "foreign"])
@on_a_loop
async def test_looking_at_what_is_no_store_fails_and_changes_nothing(path, url, content):
    if content == "foreign":
        with closing(sqlite3.connect(path)) as db:
            db.execute("CREATE TABLE theirs (x)")
    elif content is not None:
        path.write_bytes(content)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(ConfigError, match=r"store\.db.*(no such file|not a coordinator store)"):
        await look(url)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@on_a_loop
async def test_a_missing_folder_or_a_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match="folder does not exist"):
        await connect(f"sqlite:///{tmp_path}/typo/store.db").grant(LONG)
    with pytest.raises(ConfigError, match="must be a file"):
        await connect(f"sqlite:///{tmp_path}").grant(LONG)


@on_a_loop
async def test_a_newer_format_is_refused(path, url):
    await put(connect(url), "f/k", b"v")
    assert await look(url) == []
    assert (await findings(url))["file"].level == "ok"
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE coordinator_store_format SET version = 2")
    with pytest.raises(ConfigError, match=r"format 2.*upgrade"):
        await connect(url).elections()


@on_a_loop
async def test_text_that_is_no_name_never_reaches_sql(url):
    with pytest.raises(ConfigError, match="cannot name"):
        await connect(url).queue("o'clock")


def test_many_processes_create_the_file_at_once(url):
    code = """
    async def main():
        backend = connect()
        print(flush=True)
        sys.stdin.read()
        print((await backend.join(await backend.grant(60), [Join("e", b"")]))[0].token)
    asyncio.run(main())
    """
    processes = [python(code, url) for _ in range(6)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert len({int(process.stdout.read()) for process in processes}) == 6
    assert [process.wait() for process in processes] == [0] * 6


@on_a_loop
async def test_a_wall_clock_step_ends_no_lease(url, monkeypatch):
    backend = connect(url)
    lease = await backend.grant(LONG)
    ticket = await join(backend, lease)
    later = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: later)
    monkeypatch.setattr(time, "time_ns", lambda: int(later * 1e9))
    assert await connect(url).queue("e") == [ticket]
    await backend.renew(lease)


@on_a_loop
async def test_a_lease_from_before_a_reboot_does_not_last_for_the_old_uptime(url, monkeypatch):
    clock = sqlite._clock
    with monkeypatch.context() as former_boot:
        former_boot.setattr(sqlite, "_clock", lambda: clock() + 86400 * 10**6)
        backend = connect(url)
        old = await join(backend, await backend.grant(LONG))
        await backend.close()
    backend = connect(url)
    new = await join(backend, await backend.grant(LONG))
    assert await backend.queue("e") == [new]
    assert new.token > old.token


@on_a_loop
async def test_a_held_write_lock_is_named_and_stops_no_reader(path, url, monkeypatch):
    monkeypatch.setattr(sqlite, "_LOCK_WAIT", 0.2)
    backend = connect(url)
    lease = await backend.grant(LONG)
    ticket = await join(backend, lease)
    with closing(sqlite3.connect(path)) as frozen:
        frozen.execute("BEGIN IMMEDIATE")
        with pytest.raises(Unavailable, match=r"store\.db' is locked"):
            await backend.renew(lease)
        newcomer = connect(url)
        await Watcher(newcomer, ticket).woken()
        assert await newcomer.queue("e") == [ticket]
    await backend.renew(lease)


@on_a_loop
async def test_a_deleted_file_ends_its_leases(path, url):
    backend = connect(url)
    lease = await backend.grant(LONG)
    await backend.renew(lease)
    for file in path.parent.iterdir():
        file.unlink()
    with pytest.raises(LeaseLost):
        await backend.renew(lease)
    ticket = await join(backend, await backend.grant(LONG))
    assert await connect(url).queue("e") == [ticket]


@on_a_loop
async def test_a_forked_child_still_shares_the_file_once_its_parent_has_closed_it(url):
    code = """
    parent = connect()
    asyncio.run(parent.commit([Write("f/parent", b"", None)], []))
    opened, closed = os.pipe(), os.pipe()
    if not os.fork():
        async def main():
            child = connect()
            await child.commit([Write("f/early", b"", None)], [])
            os.write(opened[1], b".")
            os.read(closed[0], 1)
            await child.commit([Write("f/late", b"", None)], [])
        asyncio.run(main())
        os._exit(0)
    os.read(opened[0], 1)
    asyncio.run(parent.close())
    os.write(closed[1], b".")
    os.wait()
    """
    assert await asyncio.to_thread(python(code, url).wait, 60) == 0
    assert [r.key for r in await connect(url).read("f")] == ["f/early", "f/late", "f/parent"]


@on_a_loop
async def test_the_log_is_bounded_and_a_watch_that_falls_off_it_wakes(path, url, monkeypatch):
    for module in (_backend, _changes):
        monkeypatch.setattr(module, "KEPT", 5)
    monkeypatch.setattr(sqlite, "_POLL", 3600)
    backend, writer = connect(url), connect(url)
    record = await put(writer, "f/busy", b"")
    watcher = Watcher(backend, "f/k")
    await watcher.woken()
    wanted = await put(writer, "f/k", b"v")
    for _ in range(20):
        record = await put(writer, "f/busy", b"", record)
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT count(*) FROM coordinator_store_changes").fetchall() == [(5,)]
    backend._follower.hurry()
    await watcher.sees(lambda: backend.get(["f/k"]), [wanted])
