"""The back end over a real etcd3 client. test_etcd3.py runs these where etcd3 can be imported."""

import etcd3
import pytest

from coordinator import ConfigError, Coordinator
from coordinator._servers import Etcd
from coordinator.backend import Write
from coordinator.testing import conformance
from coordinator_backends.etcd import Etcd3Backend
from tests.backends.test_etcd_security import PASSWORD, change_password, enable_auth
from tests.support.etcd import Driver, eventually


def connect(server, **options):
    return etcd3.client("127.0.0.1", server.members[0].port, **options)


@pytest.fixture
def client(etcd):
    with connect(etcd, grpc_options=[("grpc.max_receive_message_length", -1)]) as client:
        yield client


class TestEtcd3(conformance.Conformance):
    @pytest.fixture
    def store_at(self, client):
        return lambda namespace: Etcd3Backend(client, namespace)


def test_it_shares_an_election_with_a_url_and_leaves_the_client_open(etcd, client, namespace):
    with Coordinator(etcd.url(namespace), ttl=30) as other:
        with Coordinator(Etcd3Backend(client, namespace), node="ours", ttl=30) as co:
            first = co.election("e").wait(30)
            standby = other.election("e")
            assert standby.leader().node == "ours"
        assert standby.wait(30).token > first.token
        assert len(list(client.get_prefix(f"/{namespace}/elections/e/"))) == 1


def test_a_watch_and_a_lease_outlive_a_restart():
    with Etcd() as server, connect(server) as client, Driver(Etcd3Backend(client)) as backend:
        lease, ticket = backend.stand()
        woken = backend.watching(ticket)
        server.kill()
        server.start()
        assert woken.wait(30)
        eventually(lambda: backend.renew(lease))


def test_an_expired_token_is_replaced_only_if_the_password_was_given():
    login = {"user": "app", "password": PASSWORD}
    with Etcd(flags=["--bcrypt-cost=4"]) as server:
        enable_auth(server)
        with (
            connect(server, **login) as client,
            Driver(Etcd3Backend(client, "test")) as forgetful,
            Driver(Etcd3Backend(client, "test", **login)) as backend,
        ):
            assert forgetful.elections() == backend.elections() == []
            change_password(server, PASSWORD)
            assert backend.elections() == []
            with pytest.raises(ConfigError, match="login has expired"):
                forgetful.elections()


def test_the_limits_of_a_client_are_named(etcd, namespace):
    with connect(etcd) as client, Driver(Etcd3Backend(client, namespace)) as backend:
        for i in range(10):
            backend.commit([Write(f"f/{i}", bytes(500_000), None)], [])
        with pytest.raises(ConfigError, match="max_receive_message_length"):
            backend.read("f")
        client.close()
        with pytest.raises(ConfigError, match="has been closed"):
            backend.elections()
