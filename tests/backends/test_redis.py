"""What is particular to Redis: owner tokens, eviction, replicas, ACLs and TLS."""

import asyncio
import os
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import replace

import pytest
from redis import Redis as Client

from coordinator import ConfigError, Coordinator, Unavailable
from coordinator._servers import Redis
from coordinator.backend import Join, LeaseLost, Queue
from coordinator.fences import RedisFence, Stamp
from coordinator_backends import redis as module
from tests.support import wait_for
from tests.support.certs import Authority
from tests.support.stores import LONG, SHORT, Watcher, connect, findings, gone, join, on_a_loop, put


def client(server, **options):
    return Client("127.0.0.1", server.members[0].port, **options)


@pytest.fixture
def own():
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def secured(tmp_path_factory):
    """TLS with client certificates, and the user that docs/redis.md describes."""
    authority = Authority(tmp_path_factory.mktemp("certs"))
    issued = authority.issue("server", hosts=("127.0.0.1",))

    def flags(member):
        return [
            *("--tls-port", str(member.port_for("tls")), "--tls-ca-cert-file", str(authority.ca)),
            *("--tls-cert-file", str(issued.cert), "--tls-key-file", str(issued.key)),
            *("--requirepass", "root"),
        ]

    with Redis(flags=flags) as server:
        rights = "~coordinator:{prod}* +@all -@dangerous"
        for user in (
            f"app on >s3cr:t &coordinator:{{prod}} {rights} +info",
            f"deaf on >s3cr:t resetchannels {rights}",
            f"reader on >s3cr:t {rights} -@write",
        ):
            client(server, password="root").execute_command("ACL", "SETUSER", *user.split())
        yield server, authority


@on_a_loop
async def test_only_the_owners_token_renews_joins_or_releases(redis, namespace):
    backend = connect(redis.url(namespace))
    lease = await backend.grant(LONG)
    ticket, forged = await join(backend, lease), replace(lease, secret="another")
    with pytest.raises(LeaseLost):
        await backend.renew(forged)
    with pytest.raises(LeaseLost):
        await backend.join(forged, [Join("other", b"")])
    await backend.revoke(forged)
    assert await backend.queue("e") == [ticket]
    assert client(redis).pttl(f"coordinator:{{{namespace}}}:lease:{lease.id}") > 0


@on_a_loop
async def test_an_evicted_lease_key_starts_no_successor_early(redis, namespace):
    backend, promised = connect(redis.url(namespace)), time.monotonic() + SHORT
    lease = await backend.grant(SHORT)
    ticket = await join(backend, lease)
    client(redis).delete(f"coordinator:{{{namespace}}}:lease:{lease.id}")
    with pytest.raises(LeaseLost):
        await backend.renew(lease)
    assert await gone(backend, ticket) >= promised


@on_a_loop
async def test_a_notification_wakes_a_watch_without_a_poll(redis, namespace, monkeypatch):
    monkeypatch.setattr(module, "_POLL", 3600)
    backend, writer = connect(redis.url(namespace)), connect(redis.url(namespace))
    watcher, record = Watcher(backend, "f/k"), None
    for _ in range(3):
        record = await put(writer, "f/k", b"v", record)
        await watcher.sees(lambda: backend.get(["f/k"]), [record])


@on_a_loop
async def test_a_flush_is_noticed_and_survived(own):
    backend = connect(own.url())
    lease = await backend.grant(LONG)
    await join(backend, lease)
    watcher = Watcher(backend, Queue("e"))
    await watcher.woken()
    client(own).flushall()
    client(own).script_flush()
    await watcher.sees(lambda: backend.queue("e"), [])
    with pytest.raises(LeaseLost):
        await backend.renew(lease)
    ticket = await join(backend, await backend.grant(LONG))
    await watcher.sees(lambda: backend.queue("e"), [ticket])


@on_a_loop
async def test_a_failover_that_reuses_revisions_wakes_every_watch(own, monkeypatch):
    """As behind a proxy: connections break, and the new primary has logged other changes."""
    monkeypatch.setattr(module, "_POLL", 3600)
    backend, admin = connect(own.url()), client(own)
    watcher = Watcher(backend, "f/k")
    record = await put(backend, "f/k", b"v")
    await watcher.sees(lambda: backend.get(["f/k"]), [record])
    await asyncio.to_thread(wait_for, admin.pubsub_channels)
    marker = Watcher(backend, "f/marker")
    last = await put(backend, "f/marker", b"v")
    await marker.sees(lambda: backend.get(["f/marker"]), [last])
    admin.hdel("coordinator:{coordinator}:records:f", "f/k")
    admin.client_kill_filter(_type="pubsub")
    await watcher.sees(lambda: backend.get(["f/k"]), [None])


@on_a_loop
async def test_a_full_server_refuses_writes_whole_but_keeps_the_leader(own):
    backend = connect(own.url())
    lease = await backend.grant(LONG)
    ticket = await join(backend, lease)
    client(own).config_set("maxmemory", 1)
    with pytest.raises(Unavailable, match="maxmemory"):
        await put(backend, "f/k", b"v")
    await backend.renew(lease)
    assert (await backend.queue("e"), await backend.read("f")) == ([ticket], [])


@on_a_loop
async def test_a_replica_is_never_believed(own):
    with Redis(flags=["--repl-diskless-sync-delay", "0"]) as primary:
        backend = connect(own.url())
        await put(backend, "f/k", b"stale")
        client(own).replicaof("127.0.0.1", primary.members[0].port)
        wait_for(lambda: client(own).info()["master_link_status"] == "up")
        with pytest.raises(Unavailable, match="is a replica"):
            await backend.get(["f/k"])
        both = f"redis://{own.hosts()},{primary.hosts()}"
        await put(connect(both), "f/k", b"v")
        assert "asynchronous" in (await findings(both))["replication"].detail


@on_a_loop
async def test_a_newer_format_is_refused(redis, namespace):
    client(redis).hset(f"coordinator:{{{namespace}}}", "format", 2)
    with pytest.raises(ConfigError, match=r"format 2.*upgrade"):
        await connect(redis.url(namespace)).elections()


@on_a_loop
async def test_doctor_names_unsafe_settings(own):
    assert {finding.level for finding in (await findings(own.url())).values()} == {"ok"}
    for settings, check, level, words in (
        ({"appendfsync": "everysec"}, "persistence", "warning", "a power cut"),
        ({"appendonly": "no"}, "persistence", "warning", "a restart"),
        ({"maxmemory-policy": "volatile-lru"}, "eviction", "warning", "evicted lease"),
        ({"maxmemory-policy": "allkeys-lru", "maxmemory": "1gb"}, "eviction", "error", "tokens"),
    ):
        for name, value in settings.items():
            client(own).config_set(name, value)
        finding = (await findings(own.url()))[check]
        assert (finding.level, words in finding.detail, bool(finding.advice)) == (level, True, True)


@on_a_loop
async def test_doctor_names_the_product(redis):
    banner = subprocess.check_output([redis.binary, "--version"], text=True)
    product, version = re.match(r"(\w+) server v=(\S+)", banner).groups()
    assert (await findings(redis.url()))["server"].detail == f"{product} {version}, a primary"


def test_a_fence_that_lacks_a_permission_says_so(own):
    stamp = Stamp("prod", "e", "origin", 1, "term")
    client(own).execute_command(*["ACL", "SETUSER", "app", "on", ">p", "~*", "+@all"])
    fence = RedisFence(f"redis://app:p@{own.hosts()}")
    with Coordinator("memory://", ttl=60) as co:
        term = co.election("e", fences=[fence]).wait(30)
        client(own).execute_command("ACL", "SETUSER", "app", "-set")
        with pytest.raises(ConfigError, match="SET"):
            fence.raise_to(stamp, 10)
        client(own).execute_command("ACL", "SETUSER", "app", "-get")
        with pytest.raises(ConfigError, match="the user needs"), fence.transaction(term) as tx:
            tx.incr("k")
    fence.close()


@on_a_loop
async def test_cluster_mode_is_refused():
    def flags(member):
        return ["--cluster-enabled", "yes", "--cluster-port", str(member.port_for("bus"))]

    with Redis(flags=flags) as server, pytest.raises(ConfigError, match="Cluster is not supported"):
        await connect(server.url()).elections()


@on_a_loop
async def test_tls_with_a_client_certificate(secured, monkeypatch):
    server, authority = secured
    mine, port = authority.issue("client"), server.members[0].port_for("tls")
    monkeypatch.setenv("COORDINATOR_PASSWORD", "s3cr:t")
    url = f"rediss://app@127.0.0.1:{port}/3?namespace=prod"
    files = f"&ca={authority.ca}&cert={mine.cert}&key={mine.key}"
    backend = connect(url + files)
    await backend.renew(await backend.grant(LONG))
    assert (await findings(url + files))["eviction"].level == "ok"
    assert client(server, password="root", db=3).keys()
    elsewhere = url.replace("127.0.0.1", "localhost") + files
    await connect(f"{elsewhere}&verify_hostname=false").elections()
    for bad in (elsewhere, url):
        with pytest.raises(ConfigError, match="certificate was not accepted"):
            await connect(bad).elections()


@on_a_loop
async def test_a_disabled_command_is_named_without_its_arguments():
    with (
        Redis(flags=lambda _: ["--rename-command", "AUTH", ""]) as server,
        pytest.raises(ConfigError, match="unknown command 'AUTH'") as caught,
    ):
        await connect(f"redis://:hunter2@{server.hosts()}").grant(LONG)
    assert "hunter2" not in str(caught.value)


@on_a_loop
async def test_a_user_without_channels_polls(secured):
    url = f"redis://deaf:s3cr%3At@{secured[0].hosts()}?namespace=prod"
    backend = connect(url)
    watcher = Watcher(backend, "f/k")
    await watcher.woken()
    record = await put(connect(url), "f/k", b"v")
    await watcher.sees(lambda: backend.get(["f/k"]), [record])
    assert "+info" in (await findings(url))["settings"].advice


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("{}", "the user and the password"),
        (":hunter2@{}", "the user and the password"),
        ("app:hunter2@{}", "the user and the password"),
        ("app:s3cr%3At@{}?namespace=theirs", "the user needs"),
        ("reader:s3cr%3At@{}?namespace=prod", "the user needs"),
        (":root@{}/99", "database's number"),
        (":hunter2@{}/prod", "database's number"),
    ],
)
@on_a_loop
async def test_what_a_person_must_mend_is_a_config_error(secured, url, advice):
    with pytest.raises(ConfigError, match=advice) as caught:
        await connect(f"redis://{url.format(secured[0].hosts())}").grant(LONG)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("option", ["password_file", "sentinel=main&sentinel_password_file"])
@on_a_loop
async def test_the_loop_runs_while_a_password_file_is_slow(redis, namespace, tmp_path, option):
    """This loop itself fills the pipe, so a read that blocked it would never get the password."""
    os.mkfifo(pipe := tmp_path / "password")
    asking = asyncio.ensure_future(connect(f"{redis.url(namespace)}&{option}={pipe}").elections())
    while not asking.done():
        with suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w") as writer:
            writer.write("unwanted")
        await asyncio.sleep(0.01)
    with pytest.raises(ConfigError, match="refused"):
        await asking
