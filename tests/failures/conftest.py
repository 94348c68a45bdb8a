import pytest

from coordinator._servers import Etcd, MySql, Postgres, Redis, ZooKeeper
from tests.failures.fleet import Fleet

SERVERS = {
    "etcd": Etcd,
    "zookeeper": ZooKeeper,
    "postgresql": Postgres,
    "mysql": MySql,
    "redis": Redis,
}


def _judged(server, namespace):
    with Fleet(server, namespace) as fleet:
        yield fleet
        fleet.judge()


@pytest.fixture(params=SERVERS)
def fleet(request, namespace):
    """Candidates on a shared store."""
    yield from _judged(request.getfixturevalue(request.param), namespace)


@pytest.fixture(scope="module", params=SERVERS)
def own_server(request):
    with SERVERS[request.param]() as server:
        yield server


@pytest.fixture
def exposed(own_server, namespace):
    """Candidates on a store that the test may harm."""
    own_server.start()
    yield from _judged(own_server, namespace)


@pytest.fixture(scope="module", params=["etcd", "zookeeper"])
def three_members(request):
    with SERVERS[request.param](3) as server:
        yield server


@pytest.fixture
def clustered(three_members, namespace):
    """Candidates on three members, which the test may harm."""
    three_members.start()
    yield from _judged(three_members, namespace)
