"""After a store loses its data, the fence refuses it by name until `token-floor` has run."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from sqlalchemy import text

from coordinator import StaleToken
from coordinator._cli.fences import open_fence
from coordinator._servers import Etcd, Redis, ZooKeeper
from coordinator.fences import FileFence, RedisFence
from tests.support import wait_for


@pytest.fixture
def fences(database, redis, tmp_path):
    """One of each kind, by URL."""
    urls = [database, f"sqlite:///{tmp_path}/bank.db", f"redis://{redis.hosts()}/0"]
    opened = {url: open_fence(url) for url in (*urls, f"file://{tmp_path}")}
    yield opened
    for url in urls:
        opened[url].close()


def write(fence, term):
    if isinstance(fence, FileFence):
        with fence.publish(term, "document") as path:
            path.write_text("x")
    else:
        with fence.transaction(term) as tx:
            tx.ping() if isinstance(fence, RedisFence) else tx.execute(text("SELECT 1"))


@pytest.fixture
def lead(service, fences):
    """Lead for some terms, so that the token is well above a new store's."""

    def start(url):
        co, election = service(url, "old", fences=list(fences.values()), ttl=4)
        for _ in range(3):
            election.wait(60)
            election.resign()
        return co, election.wait(60)

    return start


@pytest.fixture
def recover(service, fences, ask, caplog):
    def run(url, old):
        _, election = service(url, "new", fences=list(fences.values()), ttl=4)
        # More than once, since tokens that rise with each try must not slip past in silence.
        wait_for(lambda: caplog.text.count("coordinator token-floor billing --fence") > 1, 60)
        assert "restor" in caplog.text and not election.is_leader

        options = [part for each in fences for part in ("--fence", each)]
        assert ask("token-floor", "billing", "--url", url, *options)["floor"] >= old.token
        term = election.wait(60)
        assert term.token > old.token
        assert ask("status", "--url", url)["elections"][0]["leader"]["token"] == term.token
        for fence in fences.values():
            write(fence, term)
            with pytest.raises(StaleToken):
                write(fence, old)

    return run


def test_a_restored_etcd_snapshot(lead, recover, service, fences, namespace, tmp_path):
    with Etcd() as etcd:
        url, (member,) = etcd.url(namespace), etcd.members
        first, election = service(url, "first", fences=list(fences.values()))
        election.wait(60)
        first.stop()
        etcdctl = ["etcdctl", "--endpoints", etcd.hosts(), "snapshot"]
        subprocess.run([*etcdctl, "save", tmp_path / "snapshot"], check=True, timeout=60)
        co, old = lead(url)
        co.stop()

        member.kill()
        member.wipe()
        peer = f"http://127.0.0.1:{member.port_for('peer')}"
        where = [f"--data-dir={member.data}", f"--name={member.name}"]
        where += [
            f"--initial-cluster={member.name}={peer}",
            f"--initial-advertise-peer-urls={peer}",
        ]
        subprocess.run([*etcdctl, "restore", tmp_path / "snapshot", *where], check=True, timeout=60)
        etcd.start()
        recover(url, old)


@pytest.mark.parametrize("kind", [Etcd, ZooKeeper])
def test_a_wiped_store(kind, lead, recover, namespace):
    with kind() as server:
        co, old = lead(server.url(namespace))
        co.stop()
        server.kill()
        server.wipe()
        server.start()
        recover(server.url(namespace), old)


def test_a_flushed_redis(lead, recover, namespace):
    with Redis() as server:
        co, old = lead(server.url(namespace))
        co.stop()
        port = str(server.members[0].port)
        subprocess.run(["redis-cli", "-p", port, "flushall"], check=True, timeout=60)
        recover(server.url(namespace), old)


def test_a_move_from_zookeeper_to_etcd_with_a_node_left_behind(
    lead, recover, fences, zookeeper, etcd, namespace, caplog
):
    co, old = lead(zookeeper.url(namespace))
    recover(etcd.url(namespace), old)

    def refusals():
        return [r for r in caplog.messages if r.startswith("cannot raise fences: node=old")]

    wait_for(refusals)
    assert not co.election("billing", fences=list(fences.values())).is_leader


@pytest.mark.parametrize("store", ["postgresql"], indirect=True)
def test_before_any_candidate_and_with_a_fence_of_the_users_own(
    url, service, ask, namespace, tmp_path, monkeypatch
):
    fence = FileFence(tmp_path)
    old = service(f"memory://{namespace}", "old", fences=[fence])[1].wait(30)
    monkeypatch.setitem(sys.modules, "myapp", SimpleNamespace(fence=fence))
    monkeypatch.setenv("COORDINATOR_FENCE", "python:myapp:fence")
    for _ in range(2):
        assert ask("token-floor", "billing")["floor"] == old.token
    assert service(url, "new", fences=[fence])[1].wait(30).token > old.token


@pytest.mark.parametrize("store", ["etcd"], indirect=True)
def test_a_typo_is_not_a_success(url, service, cli, tmp_path):
    fence = FileFence(tmp_path)
    term = service(url, "a", fences=[fence])[1].wait(30)
    result = cli("token-floor", "biling", "--fence", f"file://{tmp_path}")
    assert result.code == 1 and "no fence has ever seen" in result.err
    for missing in (f"sqlite:///{tmp_path}/typo.db", f"file://{tmp_path}/typo"):
        assert cli("token-floor", "billing", "--fence", missing).code == 2
    write(fence, term)
