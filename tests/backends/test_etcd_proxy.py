"""Everything through `etcd grpc-proxy`."""

import json
import time

import pytest

from coordinator import Coordinator, Unavailable
from coordinator._servers import Etcd
from coordinator.backend import Write
from coordinator.testing import conformance
from tests.backends.test_etcd_security import QUOTED, enable_auth
from tests.support import wait_for
from tests.support.etcd import Driver, etcdctl
from tests.support.servers import GrpcProxy


@pytest.fixture(scope="module")
def proxy(etcd):
    with GrpcProxy(etcd) as proxy:
        yield proxy


class TestProxy(conformance.Conformance):
    @pytest.fixture
    def store_at(self, proxy):
        return proxy.url


def test_a_leader_keeps_its_term_and_hands_it_over(proxy, namespace):
    url = proxy.url(namespace)
    with Coordinator(url, ttl=4) as first, Coordinator(url, ttl=4) as second:
        term = first.election("e").wait(30)
        standby = second.election("e")
        outlived = time.monotonic() + 6
        wait_for(lambda: time.monotonic() > outlived or not term.active)
        assert term.active
        first.stop()
        assert standby.wait(30).token > term.token


def test_each_watch_hears_of_its_own_key_after_others_ended_and_after_a_reconnect(proxy, namespace):
    with proxy.relay() as relay, Driver(proxy.url(namespace, via=relay)) as backend:
        stop = backend.watch("f/ended", lambda: None)
        woken = {key: backend.watching(key) for key in ("f/a", "f/b")}
        backend.begin(stop).result()
        woken["f/c"] = backend.watching("f/c")
        relay.refuse()
        relay.heal()
        wait_for(lambda: all(event.is_set() for event in woken.values()))
        for key, event in woken.items():
            for each in woken.values():
                each.clear()
            backend.commit([Write(key, b"", None)], [])
            assert event.wait(30)


def test_a_renewal_that_the_proxy_only_pretends_is_refused():
    """The proxy renews without our login. A newer etcd refuses that, and after some seconds the
    proxy answers us with the time that is left, as if it had succeeded."""
    with Etcd(flags=["--bcrypt-cost=4"]) as server, GrpcProxy(server) as proxy:
        enable_auth(server)
        with Driver(f"etcd://app:{QUOTED}@{proxy.hosts()}/test") as backend:
            lease, _ = backend.stand(ttl=60)
            try:
                backend.renew(lease)
            except Unavailable as error:
                assert "list the members themselves" in str(error)
            else:
                left = etcdctl(
                    server, "--user=root:root", "lease", "timetolive", lease.id, "-wjson"
                )
                assert json.loads(left)["ttl"] > 55


def test_doctor_does_not_take_the_proxy_for_the_only_member(etcd_cluster):
    with GrpcProxy(etcd_cluster) as proxy, Driver(proxy.url()) as backend:
        (quorum,) = (finding for finding in backend.inspect() if finding.check == "quorum")
    assert quorum.level == "ok"
    assert "proxy" in quorum.detail
