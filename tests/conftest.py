"""Real servers, each started on first use and shared. A test that harms one starts its own."""

import contextlib
import os
import secrets
import signal

import pytest

from coordinator._servers import Etcd, MySql, Postgres, Redis, Sandbox, ZooKeeper

STORES = ["sqlite", "etcd", "zookeeper", "postgresql", "redis"]


@pytest.fixture(autouse=True, scope="session")
def _no_settings_from_the_shell():
    """A developer's COORDINATOR_URL must never aim a test at a real store."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("COORDINATOR_", "ETCDCTL_")):
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_ignored_signals_from_the_shell():
    """`nohup` and a script's `&` ignore signals that tests send to the processes they start.

    A new program inherits an ignored signal, but not a handler, so ours does the ignoring.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def _shared(name, make):
    @pytest.fixture(scope="session", name=name)
    def fixture():
        with make() as server:
            yield server

    return fixture


_etcd = _shared("etcd", Etcd)
_etcd_cluster = _shared("etcd_cluster", lambda: Etcd(3))
_zookeeper = _shared("zookeeper", ZooKeeper)
_zookeeper_cluster = _shared("zookeeper_cluster", lambda: ZooKeeper(3))
_postgresql = _shared("postgresql", Postgres)
_mysql = _shared("mysql", MySql)
_redis = _shared("redis", Redis)


@pytest.fixture
def namespace():
    return f"test-{secrets.token_hex(6)}"


@pytest.fixture
def cluster(coordinator_cluster):
    return coordinator_cluster


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def database(postgresql):
    """The URL of an empty PostgreSQL database."""
    import psycopg  # not installed in the environment that tests etcd3

    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(postgresql.database_url(), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        yield postgresql.database_url(name)
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def mysql_database(mysql):
    """The URL of an empty MySQL database."""
    import pymysql  # likewise

    name = f"test_{secrets.token_hex(6)}"
    login = {"user": mysql.user, "password": mysql.password, "port": mysql.members[0].port}
    with pymysql.connect(host="127.0.0.1", ssl_disabled=True, **login) as admin:
        cursor = admin.cursor()
        cursor.execute(f"CREATE DATABASE {name}")
        yield mysql.database_url(name)
        cursor.execute("SELECT id FROM information_schema.processlist WHERE db = %s", [name])
        for (session,) in cursor.fetchall():
            with contextlib.suppress(pymysql.OperationalError):  # It may have just ended.
                cursor.execute(f"KILL {session}")
        cursor.execute(f"DROP DATABASE {name}")


@pytest.fixture(params=STORES)
def store(request, namespace, tmp_path):
    """The URL of an empty namespace, on each store in turn."""
    if request.param == "memory":
        return f"memory://{namespace}"
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db?namespace={namespace}"
    return request.getfixturevalue(request.param).url(namespace)
