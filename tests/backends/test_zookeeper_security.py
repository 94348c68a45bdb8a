"""ZooKeeper with TLS, digest logins and ACLs, and reached by name or over IPv6."""

import socket
from pathlib import Path

import pytest
from kazoo.exceptions import NoAuthError
from kazoo.security import make_digest_acl

from coordinator import ConfigError, Coordinator, Unavailable
from coordinator._servers import Relay, ZooKeeper
from coordinator.backend import Place, Write
from tests.support.certs import Authority
from tests.support.stores import LONG, Watcher, connect, join, on_a_loop, put
from tests.support.zookeeper import kazoo

PASSWORD = "p@ss:wörd/?"
LOGIN = "app:p%40ss:w%C3%B6rd%2F%3F"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def secure(authority):
    """TLS with client certificates on 127.0.0.1, under the name localhost. Plain text on ::1."""
    identity = authority.issue(hosts=["localhost"])
    server = ZooKeeper(
        config=lambda member: {
            "clientPortAddress": "::1",
            "secureClientPort": member.port_for("tls"),
            "secureClientPortAddress": "127.0.0.1",
            "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
            "ssl.keyStore.location": identity.both,
            "ssl.trustStore.location": authority.ca,
            "ssl.trustStore.type": "PEM",
            "ssl.hostnameVerification": "false",
        }
    )
    server.classpath += map(str, Path("/usr/share/java").glob("netty-*[a-km-z].jar"))
    server.classpath.append("/usr/share/java/netty-transport-native-epoll.jar")

    def serves(member):
        socket.create_connection(("127.0.0.1", member.port_for("tls")), 3).close()
        with socket.create_connection(("::1", member.port), 3) as connection:
            connection.sendall(b"srvr")
            return b"Mode: " in connection.makefile("rb").read()

    server.serves = serves
    with server:
        yield server.members[0]


@pytest.fixture(scope="module")
def options(authority):
    client = authority.issue("client")
    return f"ca={authority.ca}&cert={client.cert}&key={client.key}"


async def works(url):
    backend = connect(url)
    ticket = await join(backend, await backend.grant(LONG), "works")
    assert await backend.places([ticket]) == [Place(None)]
    return backend


@on_a_loop
async def test_everything_goes_over_tls_with_a_login(secure, options, namespace):
    with Relay(secure.port_for("tls")) as relay:
        url = f"zk://{LOGIN}@localhost:{relay.port}/{namespace}?{options}"
        backend, other = await works(url), connect(url)
        watcher = Watcher(backend, "f/k")
        await watcher.woken()
        relay.reset()
        record = await put(other, "f/k", bytes(500_000))
        await watcher.sees(lambda: backend.get(["f/k"]), [record])
        lease = await other.grant(LONG)
        await join(other, lease)
        await backend.revoke(lease)
        assert await backend.queue("e") == []
        assert {f.check for f in await backend.inspect() if f.level != "ok"} == {"members"}


@on_a_loop
async def test_the_host_name_is_verified_unless_the_url_says_not(secure, options, namespace):
    url = f"zk://127.0.0.1:{secure.port_for('tls')}/{namespace}?{options}"
    with pytest.raises(ConfigError, match=r"certificate was not accepted.*mismatch"):
        await connect(url).grant(LONG)
    await works(f"{url}&verify_hostname=false")


@on_a_loop
async def test_wrong_certificates_are_config_errors(secure, authority, options, tmp_path):
    stranger = Authority(tmp_path)
    url = f"zk://localhost:{secure.port_for('tls')}/ns"
    for query, problem in [
        (f"{options}&ca={stranger.ca}", "certificate was not accepted"),
        ("tls=true", "certificate was not accepted"),
        (f"ca={authority.ca}", "wants a client certificate"),
        (f"ca={authority.ca}&cert={stranger.issue().both}", "wants a client certificate"),
        (f"ca={tmp_path}/missing.pem", "cannot read ca file"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            await connect(f"{url}?{query}").grant(LONG)


@on_a_loop
async def test_the_wrong_port_for_tls_is_hinted_at(secure, zookeeper, options):
    for url in (f"zk://127.0.0.1:{secure.port_for('tls')}", f"{zookeeper.url()}?{options}"):
        with pytest.raises((Unavailable, ConfigError), match="TLS"):
            await connect(url).grant(LONG)


@on_a_loop
async def test_an_ipv6_address_works(secure, namespace):
    await works(f"zk://[::1]:{secure.port}/{namespace}")


@on_a_loop
async def test_a_name_is_resolved_again_on_each_connection(zookeeper, namespace, monkeypatch):
    resolve, table = socket.getaddrinfo, {}

    def name_server(host, port, *rest, **more):
        if host == "zk.test":
            if host not in table:
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            host, port = table[host]
        return resolve(host, port, *rest, **more)

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    backend = connect(f"zk://zk.test/{namespace}")
    with pytest.raises(Unavailable, match=r"zk\.test:2181: the host name does not resolve"):
        await backend.grant(LONG)
    with zookeeper.relay() as old_address:
        table["zk.test"] = "127.0.0.1", old_address.port
        lease = await backend.grant(LONG)
    table["zk.test"] = "127.0.0.1", zookeeper.members[0].port
    await backend.renew(lease)


@on_a_loop
async def test_all_that_we_create_is_closed_to_strangers(zookeeper, namespace):
    backend = await works(f"zk://{LOGIN}@{zookeeper.hosts()}/{namespace}")
    await put(backend, "deep/folder/k", b"v")
    login = [("digest", f"app:{PASSWORD}")]
    with kazoo(zookeeper.hosts(), auth_data=login) as owner, kazoo(zookeeper.hosts()) as stranger:
        paths = [f"/{namespace}"]
        for path in paths:
            paths += [f"{path}/{name}" for name in owner.get_children(path)]
            assert owner.get_acls(path)[0] == [make_digest_acl("app", PASSWORD, all=True)]
        assert len(paths) == 9
        for path in paths[1:]:
            with pytest.raises(NoAuthError):
                stranger.get(path)
            with pytest.raises(NoAuthError):
                stranger.delete(path)


@on_a_loop
async def test_a_wrong_or_missing_password_is_a_config_error(zookeeper, namespace):
    await works(f"zk://{LOGIN}@{zookeeper.hosts()}/{namespace}")
    for login, problem in [
        ("app:hunter2@", "denied user 'app'"),
        ("", "denied a client with no login"),
        ("app@", "a user but no password"),
    ]:
        url = f"zk://{login}{zookeeper.hosts()}/{namespace}"
        for call in (connect(url).grant(LONG), connect(url).get(["missing/k"])):
            with pytest.raises(ConfigError, match=problem) as refusal:
                await call
            assert "hunter2" not in str(refusal.value)


@on_a_loop
async def test_a_password_that_is_not_utf8_is_refused_and_not_shown(zookeeper, monkeypatch):
    monkeypatch.setenv("COORDINATOR_PASSWORD", "hunter2\udce9")
    with pytest.raises(ConfigError, match="UTF-8") as refusal:
        await connect(f"zk://app@{zookeeper.hosts()}").grant(LONG)
    assert "hunter2" not in str(refusal.value)


def test_a_service_with_the_wrong_password_is_told_so(zookeeper, namespace):
    with Coordinator(f"zk://{LOGIN}@{zookeeper.hosts()}/{namespace}") as co:
        co.election("e").wait(30)
    with (
        Coordinator(f"zk://app:hunter2@{zookeeper.hosts()}/{namespace}") as co,
        pytest.raises(ConfigError, match="check the user and password"),
    ):
        co.election("e").wait(30)


@on_a_loop
async def test_the_password_may_come_from_a_file_or_the_environment(
    zookeeper, namespace, tmp_path, monkeypatch
):
    record = await put(connect(f"zk://{LOGIN}@{zookeeper.hosts()}/{namespace}"), "f/k", b"v")
    url, file = f"zk://app@{zookeeper.hosts()}/{namespace}", tmp_path / "password"
    file.write_bytes(f"{PASSWORD}\r\n".encode())
    assert await connect(f"{url}?password_file={file}").get(["f/k"]) == [record]
    monkeypatch.setenv("COORDINATOR_PASSWORD", PASSWORD)
    assert await connect(url).get(["f/k"]) == [record]


@on_a_loop
async def test_a_namespace_made_for_us_under_a_closed_root_is_enough(secure, namespace):
    hosts = f"[::1]:{secure.port}"
    with kazoo(hosts, auth_data=[("digest", "admin:admin")]) as admin:
        admin.create(f"/{namespace}", acl=[make_digest_acl("app", PASSWORD, all=True)])
        before, _ = admin.get_acls("/")
        admin.set_acls("/", [make_digest_acl("admin", "admin", all=True)])
        try:
            backend = await works(f"zk://{LOGIN}@{hosts}/{namespace}")
            await backend.renew(await backend.grant(LONG))
            await put(backend, "f/k", b"v")
            with pytest.raises(ConfigError, match="denied user 'app' access to /elsewhere"):
                await connect(f"zk://{LOGIN}@{hosts}/elsewhere").commit([Write("k", b"", None)], [])
        finally:
            admin.set_acls("/", before)


@on_a_loop
async def test_doctor_names_an_open_parent_and_a_password_in_the_clear(zookeeper, namespace):
    with kazoo(zookeeper.hosts()) as anybody:
        anybody.create(f"/{namespace}")
    backend = await works(f"zk://{LOGIN}@{zookeeper.hosts()}/{namespace}")
    warnings = {f.check: f.detail for f in await backend.inspect() if f.level == "warning"}
    assert f"anybody may change /{namespace}," in warnings["acl"]
    assert "plain text" in warnings["login"]
