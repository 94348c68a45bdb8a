"""A primary, a replica and three Sentinels, as the store and as a fence."""

import asyncio
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import pytest
from redis import Redis as Client
from redis import ResponseError

from coordinator import ConfigError, Coordinator, Unavailable
from coordinator._servers import Redis
from coordinator.backend import LeaseLost, Place
from coordinator.fences import RedisFence, Stamp
from tests.support import wait_for
from tests.support.certs import Authority
from tests.support.servers import SentinelGroup
from tests.support.stores import LONG, connect, findings, join, on_a_loop, put

STAMP = Stamp("prod", "e", "origin", 1, "term")


def client(member):
    return Client("127.0.0.1", member.port, protocol=2, socket_timeout=30)


@dataclass
class Site:
    old: Redis
    new: Redis
    sentinels: SentinelGroup

    def __post_init__(self):
        self.primary, self.replica = client(self.old.members[0]), client(self.new.members[0])
        self.fence_url = f"redis://{self.sentinels.hosts()}/0?sentinel=main"

    def replicate(self):
        with self.primary.client() as one:
            one.incr("probe")
            assert one.wait(1, 20_000) == 1

    def stop_replicating(self):
        self.replicate()
        self.replica.config_set("masterauth", "wrong")
        self.replica.client_kill_filter(_type="master")

    def fail_over(self):
        """By order, so the old primary runs on, and takes writes for several seconds more."""

        def order():
            with suppress(ResponseError):  # until the Sentinel has examined the replica
                return client(self.sentinels.members[0]).sentinel_failover("main")

        wait_for(order)
        self.wait_for_failover()

    def wait_for_failover(self):
        def ports():
            return {client(m).sentinel_master("main")["port"] for m in self.sentinels.members}

        wait_for(lambda: ports() == {self.new.members[0].port}, 90)


@contextmanager
def running(*lines):
    with (
        Redis(flags=["--repl-diskless-sync-delay", "0"]) as old,
        Redis(flags=["--replicaof", "127.0.0.1", str(old.members[0].port)]) as new,
    ):
        wait_for(lambda: client(new.members[0]).info()["master_link_status"] == "up")
        with SentinelGroup(old.members[0], lines=lambda _: lines) as sentinels:
            yield Site(old, new, sentinels)


@pytest.fixture
def site():
    with running() as site:
        yield site


def test_a_restarted_old_primary_gives_no_second_leader():
    quick = "sentinel down-after-milliseconds main 1000", "sentinel failover-timeout main 5000"
    with running(*quick) as site, ExitStack() as stack:
        fence = RedisFence(site.fence_url)
        stack.callback(fence.close)

        def candidate():
            co = stack.enter_context(Coordinator(site.sentinels.url(), ttl=3))
            return co.election("e", fences=[fence])

        first = candidate()
        before = first.wait(30)
        site.replicate()
        site.old.kill()
        site.wait_for_failover()
        wait_for(lambda: not before.active)
        term = first.wait(30)
        site.old.start()

        second = candidate()
        with pytest.raises(TimeoutError):
            second.wait(1)
        queue = "coordinator:{coordinator}:queue:e"
        wait_for(lambda: site.replica.zcard(queue) == 2)
        with fence.transaction(term) as tx:
            tx.set("written", "yes")
        assert site.replica.get("written") == b"yes"
        assert term.active and term.token > before.token and not second.is_leader


@on_a_loop
async def test_a_deposed_primary_is_not_believed_while_it_still_answers(site):
    url = site.sentinels.url()
    leader, reader = connect(url), connect(url)
    lease = await leader.grant(LONG)
    await put(reader, "f/k", b"v")
    fence = RedisFence(site.fence_url)
    with Coordinator("memory://", ttl=60) as co:
        term = co.election("e", fences=[fence]).wait(30)
        with fence.transaction(term) as tx:
            tx.set("where", "old")
        site.stop_replicating()
        site.primary.config_set("requirepass", "nobody, not even a Sentinel, can demote it")
        site.replica.config_set("masterauth", "")
        site.primary.client_kill_filter(_type="slave")
        lost = await leader.grant(LONG)
        site.fail_over()
        with fence.transaction(term) as tx:
            tx.set("where", "new")
    fence.close()
    assert (site.primary.get("where"), site.replica.get("where")) == (b"old", b"new")
    with pytest.raises(Unavailable, match="failed over"):
        await reader.get(["f/k"])
    with pytest.raises(LeaseLost):
        await leader.renew(lost)
    await leader.renew(lease)


@on_a_loop
async def test_a_promoted_replica_makes_up_for_the_writes_that_it_lacks(site):
    url, ttl = site.sentinels.url(), 3
    leader, standby = connect(url), connect(url)
    first = await join(leader, short := await leader.grant(ttl))
    second = await join(standby, await standby.grant(10 * LONG))
    site.stop_replicating()
    stale = time.monotonic() + ttl
    lost = await join(leader, short, "other")
    await asyncio.to_thread(site.fail_over)
    await asyncio.sleep(stale + 0.1 - time.monotonic())  # The replica saw no renewal since.

    node, asked = connect(url), time.monotonic()
    assert await node.places([second]) == [Place(first)]
    lease = await node.grant(ttl)
    while True:
        await node.renew(lease)
        with suppress(Unavailable):
            ticket = await join(node, lease, "other")
            break
        await asyncio.sleep(0.1)
    assert time.monotonic() - asked >= ttl
    assert ticket.token > lost.token + 1000
    assert await node.places([second]) == [Place(None)]


@on_a_loop
async def test_it_takes_a_majority_of_the_sentinels(site):
    url, fence = site.sentinels.url(), RedisFence(site.fence_url)
    one, two, _ = site.sentinels.members
    assert "?sentinel=" in (await findings(site.old.url()))["sentinel"].advice
    found = await findings(url)
    assert "sentinel" not in found and found[f"sentinel {one.endpoint}"].level == "ok"
    wait_for(lambda: client(one).sentinel_master("main")["num-other-sentinels"])
    found = await findings(f"redis://{one.endpoint}?sentinel=main")
    assert "name each" in found[f"sentinel {one.endpoint}"].advice

    with Redis() as stranger:
        client(one).sentinel_remove("main")
        client(one).sentinel_monitor("main", "127.0.0.1", stranger.members[0].port, 2)
        backend = connect(url)
        lease = await backend.grant(LONG)
        assert fence.raise_to(STAMP, 10) == STAMP
        assert not client(stranger.members[0]).keys()
        assert (await findings(url))[f"sentinel {one.endpoint}"].level == "warning"
        two.kill()
        with pytest.raises(Unavailable, match="no majority"):
            await backend.renew(lease)
        with pytest.raises(Unavailable, match="no majority"):
            fence.raise_to(STAMP, 10)
    fence.close()


@on_a_loop
async def test_a_silent_sentinel_is_passed_over(site):
    backend, fence = connect(site.sentinels.url()), RedisFence(site.fence_url)
    lease = await backend.grant(LONG)
    site.sentinels.members[0].freeze()
    await backend.renew(lease)
    assert fence.raise_to(STAMP, 10) == STAMP
    fence.close()


@on_a_loop
async def test_of_two_listed_primaries_neither_is_used(redis, namespace):
    with Redis() as other, redis.relay() as alias:
        rivals = f"redis://{redis.hosts()},{other.hosts()}?namespace={namespace}"
        with pytest.raises(Unavailable, match="each claim to be the primary"):
            await connect(rivals).grant(LONG)
        assert await connect(rivals.replace(other.hosts(), redis.hosts(alias))).grant(LONG)


@on_a_loop
async def test_sentinels_have_a_login_of_their_own(redis, namespace, tmp_path):
    authority = Authority(tmp_path)
    issued = authority.issue("server", hosts=("127.0.0.1",))
    (tmp_path / "password").write_text("s3:cr@t\n")

    def lines(member):
        return [
            "requirepass root",
            "user app on >s3:cr@t +sentinel|master +sentinel|get-master-addr-by-name",
            *(f"tls-port {member.port_for('tls')}", "tls-auth-clients no"),
            *(f"tls-cert-file {issued.cert}", f"tls-key-file {issued.key}"),
        ]

    async def both(url):
        for attempt in (connect(url).elections, lambda: asyncio.to_thread(fenced, url)):
            try:
                await attempt()
                yield "fine"
            except (ConfigError, Unavailable) as error:
                assert "hunter2" not in str(error)
                yield f"{type(error).__name__}: {error}"

    def fenced(url):
        fence = RedisFence(url.replace("&ca=", "&ssl_ca_certs="))
        try:
            fence.raise_to(Stamp(namespace, "e", "origin", 1, "term"), 30)
        finally:
            fence.close()

    with Redis() as server, SentinelGroup(server.members[0], lines=lines) as sentinels:
        plain = f"redis://{sentinels.hosts()}?sentinel=main"
        secure = ",".join(f"127.0.0.1:{member.port_for('tls')}" for member in sentinels.members)
        for url, outcome in (
            (f"{plain}&sentinel_user=app&sentinel_password_file={tmp_path}/password", "fine"),
            (f"{plain}&sentinel_password=root", "fine"),
            (f"{plain}&sentinel_password=hunter2", "ConfigError: the Sentinel"),
            (plain, "ConfigError: the Sentinel"),
            (f"{plain}x&sentinel_password=root", "No such master"),
            (f"redis://{redis.hosts()}?sentinel=main", "hosts must be Sentinels"),
        ):
            assert [outcome in it async for it in both(url)] == [True, True], url
        # Over TLS they answer too, and name a primary that is then found not to be there.
        server.kill()
        url = f"rediss://{secure}?sentinel=main&sentinel_password=root&ca={authority.ca}"
        async for outcome in both(url):
            assert server.hosts() in outcome


@pytest.mark.parametrize("make", [Coordinator, RedisFence])
@pytest.mark.parametrize("options", ["sentinel=", "sentinel_password=hunter2"])
def test_the_sentinels_options_need_a_name(make, options):
    with pytest.raises(ConfigError, match="sentinel=NAME") as caught:
        make(f"redis://127.0.0.1:1?{options}")
    assert "hunter2" not in str(caught.value)
