"""The Redis and file fences, and the example of a user's own, held to the same rules."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from coordinator import (
    ConfigError,
    Coordinator,
    CoordinatorError,
    NotLeader,
    StaleToken,
    Unavailable,
    aio,
)
from coordinator._servers import Redis
from coordinator.fences import FileFence, RedisFence, Stamp
from tests.fences import other_resources
from tests.fences.other_resources import EXAMPLE, InFile, InRedis, InService
from tests.support import wait_for


@pytest.fixture
def files(tmp_path):
    (tmp_path / "out").mkdir()
    return InFile(str(tmp_path / "out"))


@pytest.fixture
def cache(redis):
    resource = InRedis(f"redis://{redis.hosts()}/0")
    yield resource
    resource.fence.close()
    resource.client.close()


@pytest.fixture
def service(tmp_path, sandbox):
    log = tmp_path / "service.log"
    sandbox.spawn([sys.executable, EXAMPLE / "service.py", tmp_path / "documents.db", "0"], log)
    return InService(wait_for(lambda: log.read_text().endswith("\n") and log.read_text().strip()))


@pytest.fixture(params=["files", "cache", "service"])
def resource(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def stamp(namespace):
    return Stamp(namespace, "reports", "origin", 2**62, "first")


@contextmanager
def leading(namespace, fence):
    with Coordinator(f"memory://{namespace}", ttl=60) as co:
        yield co.election("reports", fences=[fence]).wait(30)


def supersede(fence, term):
    """What a successor does, without the old leader hearing of it."""
    fence.raise_to(replace(term.stamp, token=term.token + 1, term="successor"), 10)


@pytest.mark.parametrize("moment", ["inside", "after the last check"])
def test_a_frozen_leader_neither_blocks_nor_overwrites(resource, moment, etcd, namespace, sandbox):
    url, log = etcd.url(namespace), sandbox.folder / "old.log"
    script = [other_resources.__file__, type(resource).__name__, resource.where, url, moment]
    old = sandbox.spawn([sys.executable, *script], log)
    wait_for(lambda: "freezing" in log.read_text(), 60)

    with Coordinator(url, ttl=30) as co:
        resource.write(co.election("reports", fences=[resource.fence]).wait(60), "fresh")
        old.send_signal(signal.SIGCONT)
        old.wait(60)

    assert resource.read() == "fresh"
    assert "StaleToken" in log.read_text().splitlines()


def test_only_a_higher_token_of_the_same_origin_raises(resource, stamp):
    fence = resource.fence
    assert fence.raise_to(stamp, 10) == stamp
    assert fence.raise_to(stamp, 10) == stamp
    for refused in (
        replace(stamp, token=stamp.token - 1, term="older"),
        replace(stamp, term="rewound"),
        replace(stamp, token=stamp.token + 9, origin="wiped"),
    ):
        assert fence.raise_to(refused, 10) == stamp
    later = replace(stamp, token=stamp.token + 1, term="second")
    assert fence.raise_to(later, 10) == later
    other = replace(stamp, election="other@3", token=1)
    assert fence.raise_to(other, 10) == other


def test_adopting_takes_the_origin_and_keeps_the_higher_token(resource, stamp):
    resource.fence.raise_to(stamp, 10)
    floor = replace(stamp, origin="new", token=0, term="floor")
    assert resource.fence.adopt(floor, 10) == replace(floor, token=stamp.token)
    left_behind = replace(stamp, token=stamp.token + 5, term="old store")
    assert resource.fence.raise_to(left_behind, 10).origin == "new"


def test_racing_raises_leave_the_highest(resource, stamp):
    stamps = [replace(stamp, token=token, term=f"t{token}") for token in range(1, 25)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda each: resource.fence.raise_to(each, 30), stamps))
    assert all(got.token >= asked.token for asked, got in zip(stamps, results, strict=True))
    assert resource.fence.raise_to(stamps[0], 10) == stamps[-1]


def test_the_resource_refuses_a_term_that_still_believes(resource, namespace):
    with leading(namespace, resource.fence) as term:
        resource.write(term, "first")
        with pytest.raises(StaleToken):
            resource.write(term, "stale", lambda: supersede(resource.fence, term))
    assert resource.read() == "first"


@pytest.mark.parametrize("resource", ["files", "cache"], indirect=True)
class TestOurs:
    def test_an_ended_term_without_successor_writes_nothing(self, resource, namespace):
        with leading(namespace, resource.fence) as term:
            resource.write(term, "first")
        with pytest.raises(NotLeader) as caught:
            resource.write(term, "late")
        assert not isinstance(caught.value, StaleToken)
        assert resource.read() == "first"

    def test_a_block_that_raises_writes_nothing(self, resource, namespace):
        with leading(namespace, resource.fence) as term:
            resource.write(term, "first")
            with pytest.raises(ZeroDivisionError):
                resource.write(term, "broken", lambda: 1 / 0)
        assert resource.read() == "first"

    def test_an_unregistered_fence_is_refused(self, resource, namespace):
        twin = type(resource)(resource.where)
        with leading(namespace, resource.fence) as term, pytest.raises(ConfigError):
            twin.write(term, "unguarded")


def test_asyncio(files, cache, namespace):
    async def write(term, text, inside):
        async with (
            files.fence.publish(term, "document") as path,
            cache.fence.transaction(term) as tx,
        ):
            path.write_text(text)
            tx.set(namespace, text)
            inside()

    async def main():
        async with aio.Coordinator(f"memory://{namespace}", ttl=60) as co:
            term = await co.election("reports", fences=[files.fence, cache.fence]).wait(30)
            await write(term, "first", lambda: None)
            with pytest.raises(StaleToken):
                await write(term, "stale", lambda: supersede(cache.fence, term))

    asyncio.run(main())
    assert (files.read(), cache.client.get(namespace)) == ("first", b"first")


class TestFiles:
    def test_subfolders_removal_and_no_leftovers(self, tmp_path, sandbox):
        fence = FileFence(tmp_path)
        with Coordinator(f"sqlite:///{sandbox.folder}/store.db", ttl=60) as co:
            term = co.election("reports", fences=[fence]).wait(30)
            for name in ("2026/rapport é.csv", "gone"):
                with fence.publish(term, name) as path:
                    path.write_text("x")
                    assert not (tmp_path / name).exists()
            fence.remove(term, "gone")
            fence.remove(term, "never there")
            with pytest.raises(ConfigError, match="is a folder"):
                fence.remove(term, "2026")
            with pytest.raises(ConfigError, match="nothing to publish"), fence.publish(term, "a"):
                pass
        left = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert left == [tmp_path / "2026/rapport é.csv"]

    def test_a_stale_removal_is_refused(self, files, namespace, monkeypatch):
        rename = os.rename

        def superseded_first(*paths):
            monkeypatch.undo()
            supersede(files.fence, term)
            rename(*paths)

        with leading(namespace, files.fence) as term:
            files.write(term, "kept")
            monkeypatch.setattr(os, "rename", superseded_first)
            with pytest.raises(StaleToken):
                files.fence.remove(term, "document")
        assert files.read() == "kept"

    def test_a_rename_that_has_already_resolved_its_folder_fails(self, tmp_path, namespace):
        fence = FileFence(tmp_path)
        with (
            leading(namespace, fence) as term,
            pytest.raises(StaleToken),
            fence.publish(term, "document") as path,
        ):
            path.write_text("stale")
            staging = os.open(path.parent, os.O_RDONLY)
            supersede(fence, term)
            with pytest.raises(FileNotFoundError):
                os.rename(path.name, tmp_path / "document", src_dir_fd=staging)
            os.close(staging)
        assert not (tmp_path / "document").exists()

    @pytest.mark.parametrize("name", ["", ".", "../up", "a/../../up", "/abs", ".coordinator/x"])
    def test_names_stay_inside_the_folder(self, files, name):
        with pytest.raises(ConfigError, match="bad file name"):
            files.fence.publish(None, name)

    def test_a_missing_folder_is_not_made(self, tmp_path, stamp):
        with pytest.raises(ConfigError, match="no such folder"):
            FileFence(tmp_path / "unmounted").raise_to(stamp, 10)

    def test_a_newer_format_is_refused(self, tmp_path, stamp):
        (tmp_path / ".coordinator" / stamp.namespace / "reports" / "2,o,1,t").mkdir(parents=True)
        with pytest.raises(ConfigError, match="newer"):
            FileFence(tmp_path).raise_to(stamp, 10)


class TestRedis:
    def test_replies_and_binary_values(self, cache, namespace):
        with leading(namespace, cache.fence) as term, cache.fence.transaction(term) as tx:
            tx.set(namespace, b"\xff\0")
            tx.get(namespace)
            tx.get(f"{namespace}:missing")
            tx.hset(f"{namespace}:hash", mapping={"a": 1, "b": 2.5})
        assert tx.replies == [b"OK", b"\xff\0", None, 2]
        with pytest.raises(ConfigError, match="has ended"):
            tx.set(namespace, "late")

    def test_a_failed_command_says_what_took_effect(self, cache, namespace):
        with (
            leading(namespace, cache.fence) as term,
            pytest.raises(CoordinatorError, match=r"command 2 \(LPUSH\).*the 1 before"),
            cache.fence.transaction(term) as tx,
        ):
            tx.set(namespace, "first").lpush(namespace, "wrong type").set(namespace, "third")
        assert cache.client.get(namespace) == b"first"

    @pytest.mark.parametrize("values", [range(7001), [None]], ids=["too many", "bad type"])
    def test_bad_commands_write_nothing(self, cache, namespace, values):
        with (
            leading(namespace, cache.fence) as term,
            pytest.raises(ConfigError),
            cache.fence.transaction(term) as tx,
        ):
            tx.set(namespace, "first").rpush(f"{namespace}:list", *values)
        assert not cache.client.exists(namespace)

    def test_a_lost_reply_is_not_sent_again(self, redis, cache, namespace):
        with redis.relay() as relay:
            fence = RedisFence(f"redis://127.0.0.1:{relay.port}/0")
            with leading(namespace, fence) as term:
                relay.drop_next_reply(to=b"INCRBY")
                with pytest.raises(Unavailable), fence.transaction(term) as tx:
                    tx.incrby(namespace, 1)
        assert cache.client.get(namespace) == b"1"

    def test_a_flushed_fence_refuses_until_it_is_raised_again(self, namespace):
        with Redis() as server, Coordinator(f"memory://{namespace}", ttl=60) as co:
            cache = InRedis(f"redis://{server.hosts()}/0")
            election = co.election("reports", fences=[cache.fence])
            term = election.wait(30)
            cache.client.flushall()
            with pytest.raises(StaleToken):
                cache.write(term, "unguarded")
            assert cache.client.get(f"{term.stamp.namespace}:document") is None
            cache.write(election.wait(30), "again")
            assert cache.read() == "again"

    def test_errors_hide_the_password(self, redis, stamp):
        with pytest.raises(ConfigError, match="login") as caught:
            RedisFence(f"redis://nobody:hunter2@{redis.hosts()}").raise_to(stamp, 10)
        assert "hunter2" not in str(caught.value)

    def test_a_password_that_redis_quotes_back_is_hidden(self, stamp):
        disabled = ["--rename-command", "AUTH", "", "--rename-command", "HELLO", ""]
        with Redis(flags=disabled) as server, pytest.raises(Unavailable) as caught:
            RedisFence(f"redis://:hunter2@{server.hosts()}").raise_to(stamp, 10)
        assert "unknown command" in str(caught.value)
        assert "hunter2" not in str(caught.value)

    @pytest.mark.parametrize("url", ["redis://", "etcd://h", "redis://h/x", "redis://h?nope=1", 3])
    def test_bad_urls(self, url):
        with pytest.raises(ConfigError):
            RedisFence(url)


def test_the_example_service_wants_a_token(service):
    with pytest.raises(HTTPError, match="428"):
        urlopen(Request(f"{service.where}/documents/a", b"x", method="PUT"), timeout=30)


def test_the_example_client_runs(service, sandbox, tmp_path):
    command = [sys.executable, EXAMPLE / "client.py", f"sqlite:///{tmp_path}/s.db", service.where]
    sandbox.spawn(command, tmp_path / "client.log", stdin=subprocess.DEVNULL)

    def latest():
        try:
            return urlopen(f"{service.where}/documents/latest", timeout=30).read()
        except HTTPError:
            return None

    assert wait_for(latest, 60).startswith(b"written under token")
