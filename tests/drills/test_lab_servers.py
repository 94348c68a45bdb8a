"""The throwaway servers start, fail on demand, and leave nothing behind."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from coordinator._errors import ConfigError, Unavailable
from coordinator._servers import Etcd, Postgres, Redis, ZooKeeper
from tests.support import wait_for


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("kind", [Etcd, ZooKeeper])
def test_a_cluster_outlives_its_leader(kind):
    with kind(3) as cluster:
        first = cluster.leader()
        first.kill()
        assert cluster.leader() is not first
        first.start()
        assert first.serving()
    assert not any(member.running for member in cluster.members)
    assert not cluster.sandbox.folder.exists()


def test_data_outlives_a_kill_but_not_a_wipe():
    def ask(command):
        with socket.create_connection(("127.0.0.1", server.members[0].port)) as connection:
            connection.sendall(command + b"\r\n")
            return connection.recv(64)

    with Redis() as server:
        assert ask(b"INCR n") == b":1\r\n"
        server.kill()
        server.start()
        assert ask(b"INCR n") == b":2\r\n"
        server.wipe()
        server.start()
        assert ask(b"INCR n") == b":1\r\n"


def test_postgresql_wants_its_password(postgresql, database):
    with psycopg.connect(database) as connection:
        assert connection.execute("SELECT 1").fetchone() == (1,)
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(database.replace(postgresql.password, "wrong"))


def test_postgresql_comes_back_from_a_kill():
    with Postgres() as server:
        with psycopg.connect(server.database_url()) as connection:
            connection.execute("CREATE TABLE kept AS SELECT 7")
        held = psycopg.connect(server.database_url())
        server.kill()
        server.start()
        held.close()
        with psycopg.connect(server.database_url()) as connection:
            assert connection.execute("TABLE kept").fetchone() == (7,)


def test_a_missing_server_names_its_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="apt-get install etcd-server"):
        Etcd()


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(Unavailable, match="no-such-flag"), Redis(flags=["--no-such-flag", "1"]):
        pass


def test_nothing_outlives_a_killed_owner():
    script = """
import json, sys
from coordinator._servers import Redis
with Redis() as server:
    server.members[0].freeze()
    print(json.dumps([server.members[0].pid, str(server.sandbox.folder)]), flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        pid, folder = json.loads(owner.stdout.readline())
        assert alive(pid)
        owner.kill()
    wait_for(lambda: not alive(pid) and not Path(folder).exists())
