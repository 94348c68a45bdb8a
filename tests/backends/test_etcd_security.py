"""TLS, logins and addresses, on real servers."""

import shutil
import socket
import subprocess
from types import SimpleNamespace

import pytest

from coordinator import ConfigError, Coordinator, Unavailable
from coordinator._servers import Etcd
from coordinator.backend import Leave, Write
from tests.support import wait_for
from tests.support.certs import Authority
from tests.support.etcd import Driver, etcdctl, etcdctl_command, eventually

PASSWORD = "p@ss/wörd"
QUOTED = "p%40ss%2Fw%C3%B6rd"


def enable_auth(server, *options):
    """The user `app` may touch the namespace `test`, and nothing else."""
    for command in (
        "user add root:root",
        "role add root",
        "user grant-role root root",
        f"user add app:{PASSWORD}",
        "role add app",
        "role grant-permission app --prefix readwrite /test/",
        "user grant-role app app",
        "auth enable",
    ):
        etcdctl(server, *options, *command.split())


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """It wants a client certificate, and its own names the address but not `localhost`."""
    authority = Authority(tmp_path_factory.mktemp("certs"))
    own, app = authority.issue(hosts=["127.0.0.1"]), authority.issue("app", hosts=[])
    flags = [f"--cert-file={own.cert}", f"--key-file={own.key}", "--bcrypt-cost=4"]
    with Etcd(flags=[*flags, "--client-cert-auth", f"--trusted-ca-file={authority.ca}"]) as server:
        enable_auth(server, f"--cacert={authority.ca}", f"--cert={app.cert}", f"--key={app.key}")
        stranger = Authority(tmp_path_factory.mktemp("certs"))
        yield SimpleNamespace(
            at=server.hosts(),
            port=server.members[0].port,
            ca=authority.ca,
            app=app,
            nobody=authority.issue("nobody", hosts=[]),
            other_ca=stranger.ca,
            stranger=stranger.issue("app", hosts=[]),
        )


@pytest.fixture
def guarded():
    with Etcd(flags=["--bcrypt-cost=4"]) as server:
        enable_auth(server)
        yield server


def change_password(server, password):
    etcdctl(
        server, "--user=root:root", "user", "passwd", "app", "--interactive=false", stdin=password
    )


@pytest.mark.parametrize(
    "url",
    [
        "etcd://{s.at}/test?ca={s.ca}&cert={s.app.cert}&key={s.app.key}",
        "etcd://localhost:{s.port}/test?ca={s.ca}&cert={s.app.both}&verify_hostname=false",
        "etcd://app:" + QUOTED + "@{s.at}/test?ca={s.ca}&cert={s.nobody.both}",
    ],
)
def test_a_user_of_one_prefix_leads_over_tls(secured, url, namespace):
    url = url.format(s=secured)
    with Coordinator(url, ttl=30) as first, Coordinator(url, ttl=30) as second:
        term = first.election(namespace).wait(30)
        term.state.put("k", 1)
        standby = second.election(namespace)
        first.stop()
        assert standby.wait(30).state.get("k") == 1
    with Driver(url) as backend:
        backend.renew(backend.grant(10))
        assert {"member", "compaction"} <= {finding.check for finding in backend.inspect()}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("{s.at}/test?ca={s.other_ca}&cert={s.app.both}", "certificate was not accepted"),
        ("{s.at}/test?tls=true", "certificate was not accepted"),
        ("localhost:{s.port}/test?ca={s.ca}&cert={s.app.both}", "not valid for 'localhost'"),
        ("{s.at}/test?ca={s.other_ca}&verify_hostname=false", "certificate was not accepted"),
        ("{s.at}/test?ca={s.ca}", "wants a client certificate"),
        ("{s.at}/test?ca={s.ca}&cert={s.stranger.both}", "wants a client certificate"),
        ("{s.at}/test?ca={s.ca}&cert={s.nobody.both}", "permission denied"),
        ("{s.at}/other?ca={s.ca}&cert={s.app.both}", "readwrite on the prefix /other/"),
        ("app:s3cret@{s.at}/test?ca={s.ca}&cert={s.app.both}", "user name and the password"),
        ("app@{s.at}/test?ca={s.ca}&cert={s.app.both}", "has no password"),
        ("{s.at}/test?ca={s.ca}.missing", "cannot read ca file"),
        ("{s.at}/test?ca={s.app.key}", "holds no certificate"),
        ("{s.at}/test?ca={s.ca}&cert={s.app.cert}&key={s.nobody.key}", "its own unencrypted key"),
    ],
)
def test_wrong_credentials_are_named(secured, url, message):
    co = Coordinator("etcd://" + url.format(s=secured), ttl=10)
    with co, pytest.raises(ConfigError, match=message) as caught:
        co.election("e").wait(30)
    assert "s3cret" not in str(caught.value)


def test_a_port_of_the_other_kind_is_named(secured, etcd):
    with Driver(f"etcd://{secured.at}") as backend, pytest.raises(Unavailable, match="TLS"):
        backend.elections()
    either = (ConfigError, Unavailable)
    with Driver(etcd.url() + "?tls=true") as backend, pytest.raises(either, match="TLS"):
        backend.elections()


def test_a_renewed_certificate_needs_no_restart(secured, tmp_path):
    shutil.copy(secured.stranger.both, tmp_path / "us.pem")
    with Driver(f"etcd://{secured.at}/test?ca={secured.ca}&cert={tmp_path}/us.pem") as backend:
        with pytest.raises((ConfigError, Unavailable)):
            backend.get(["f/k"])
        shutil.copy(secured.app.both, tmp_path / "us.pem")
        assert backend.get(["f/k"]) == [None]


def test_a_missing_login_is_named_and_may_come_from_the_environment(guarded, monkeypatch):
    with Driver(guarded.url("test")) as backend, pytest.raises(ConfigError, match="wants a login"):
        backend.grant(10)
    monkeypatch.setenv("COORDINATOR_PASSWORD", PASSWORD)
    with Driver(f"etcd://app@{guarded.hosts()}/test") as backend:
        assert backend.elections() == []


def test_a_rotated_password_needs_no_restart(guarded, tmp_path):
    file = tmp_path / "password"
    file.write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
    with Driver(f"etcd://app@{guarded.hosts()}/test?password_file={file}") as backend:
        lease, _ = backend.stand()
        change_password(guarded, "new")
        with pytest.raises(ConfigError, match="password"):
            backend.elections()
        file.write_text("new\n")
        backend.renew(lease)
        assert backend.elections() == ["e"]


def test_authentication_can_be_switched_on_under_a_client():
    with (
        Etcd(flags=["--bcrypt-cost=4"]) as server,
        Driver(f"etcd://app:{QUOTED}@{server.hosts()}/test") as backend,
    ):
        lease, ticket = backend.stand()
        enable_auth(server)
        backend.renew(lease)
        assert backend.commit([Leave(ticket)], []) == [None]


def test_a_standby_whose_token_has_expired_watches_and_leads(tmp_path):
    (tmp_path / "key").write_text("k" * 32)
    tokens = f"--auth-token=jwt,priv-key={tmp_path}/key,sign-method=HS256,ttl=3s"
    with Etcd(flags=["--bcrypt-cost=4", tokens]) as server:
        enable_auth(server)
        url = f"etcd://app:{QUOTED}@{server.hosts()}/test"
        with Coordinator(url, ttl=60) as leader, Driver(url) as standby:
            leader.election("e").wait(30)
            _, ticket = standby.stand()
            moved = standby.watching(standby.queue("e")[0])
            connection = standby.backend._cluster._current
            first = connection._metadata
            wait_for(lambda: eventually(standby.elections) and connection._metadata is not first)

            # The stream still carries the first token, so etcd refuses this watch at first.
            written = standby.watching("f/k")
            eventually(lambda: standby.commit([Write("f/k", b"", None)], [ticket]))
            assert written.wait(30)
            moved.clear()
            leader.stop()
            assert moved.wait(30)
            assert eventually(lambda: standby.places([ticket]))[0].behind is None


def test_a_login_outlives_a_wiped_store(guarded):
    with Driver(f"etcd://app:{QUOTED}@{guarded.hosts()}/test") as backend:
        backend.stand()
        guarded.wipe()
        guarded.start()
        enable_auth(guarded)
        assert eventually(backend.elections) == []


def test_ipv6_with_a_verified_address(sandbox):
    authority, port = Authority(sandbox.folder), sandbox.port()
    own = authority.issue(hosts=["::1"])
    flags = [f"--cert-file={own.cert}", f"--key-file={own.key}"]
    with (
        Etcd(flags=[*flags, f"--listen-client-urls=https://[::1]:{port}"]),
        Coordinator(f"etcd://[::1]:{port}?ca={authority.ca}") as co,
    ):
        assert co.election("e").wait(30).active


def test_a_host_name_is_resolved_again_on_reconnect(etcd, namespace, monkeypatch):
    resolve = socket.getaddrinfo
    with etcd.relay() as relay:
        directory = {"etcd.test": relay.port}

        def lookup(host, port, *args, **options):
            return resolve("127.0.0.1", directory.get(host, port), *args, **options)

        monkeypatch.setattr(socket, "getaddrinfo", lookup)
        with Driver(f"etcd://etcd.test/{namespace}") as backend:
            lease = backend.grant(60)
            directory["etcd.test"] = etcd.members[0].port
            relay.cut()
            backend.renew(lease)


def test_doctor_says_what_a_user_of_one_prefix_may_not_see(guarded):
    """Whether etcd keeps its status for root depends on its version, so etcdctl is asked too."""
    status = etcdctl_command(guarded, f"--user=app:{PASSWORD}", "endpoint", "status")
    hidden = b"permission denied" in subprocess.run(status, capture_output=True).stderr
    with Driver(f"etcd://app:{QUOTED}@{guarded.hosts()}/test") as backend:
        found = {finding.check: finding for finding in backend.inspect()}
    assert found["member"].level == "ok"
    assert {"quorum", "compaction"} <= found.keys()
    assert "readwrite" not in str(found)
    for check in ("version", "alarms", "quota"):
        assert ("not checked" in found[check].detail) == hidden
        assert ("root" in found[check].advice) == hidden
