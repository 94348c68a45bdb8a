"""Throwaway servers that only tests need."""

import socket
from pathlib import Path

from coordinator._servers import Etcd, Redis, Server
from coordinator._servers.sandbox import HOST, find_program


def _listens(member):
    socket.create_connection((HOST, member.port), timeout=3).close()
    return True


class GrpcProxy(Etcd):
    """`etcd grpc-proxy`, in front of a cluster or of a relay to one."""

    kind = "etcd-proxy"

    def __init__(self, cluster, via=None):
        super().__init__()
        self._endpoints = cluster.hosts(via)

    def prepare(self, member):
        return [
            *(self.binary, "grpc-proxy", "start", f"--endpoints={self._endpoints}"),
            *(f"--listen-addr={member.endpoint}", f"--advertise-client-url={member.endpoint}"),
            f"--data-dir={member.data}",
        ]

    def serves(self, member):
        return _listens(member)


class PgBouncer(Server):
    """A small pool in transaction mode, in front of every database of a `Postgres`."""

    kind = "pgbouncer"
    runs_as_root = False

    def __init__(self, postgresql):
        super().__init__()
        self._behind = postgresql

    def url(self, namespace="coordinator", *, via=None):
        return f"{self.database_url(via=via)}?namespace={namespace}"

    def database_url(self, database="postgres", *, via=None):
        return self._behind.database_url(database).replace(self._behind.hosts(), self.hosts(via))

    def prepare(self, member):
        users = self.write("users", f'"{self._behind.user}" "{self._behind.password}"\n')
        config = f"""[databases]
* = host={HOST} port={self._behind.members[0].port}
[pgbouncer]
listen_addr = {HOST}
listen_port = {member.port}
unix_socket_dir =
auth_type = md5
auth_file = {users}
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
max_client_conn = 500
"""
        program = find_program("pgbouncer", "pgbouncer", Path("/usr/sbin"))
        return [program, self.write("pgbouncer.ini", config)]

    def serves(self, member):
        return _listens(member)


class SentinelGroup(Server):
    """Three that monitor a primary under the name `main`. `lines` are added to their files."""

    kind = "sentinel"
    serves = Redis.serves

    def __init__(self, primary, *, lines=lambda _: ()):
        super().__init__(3)
        self._primary, self._lines = primary, lines

    def url(self, namespace="coordinator", *, via=None):
        return f"redis://{self.hosts(via)}/0?sentinel=main&namespace={namespace}"

    def prepare(self, member):
        member.data.mkdir(exist_ok=True)
        file = member.data / "sentinel.conf"
        if not file.exists():  # A Sentinel keeps its state there.
            lines = [
                *(f"bind {HOST}", f"port {member.port}", f"dir {member.data}"),
                f"sentinel monitor main {HOST} {self._primary.port} 2",
                *self._lines(member),
            ]
            file.write_text("".join(f"{line}\n" for line in lines))
        return [find_program("redis-server", "redis-server"), file, "--sentinel"]
