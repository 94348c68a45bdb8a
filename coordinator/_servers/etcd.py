"""A throwaway etcd."""

import contextlib
import http.client
import os
from collections.abc import Sequence
from typing import Any

from coordinator._servers.relay import Relay
from coordinator._servers.sandbox import HOST, find_program
from coordinator._servers.server import Member, Server


class Etcd(Server):
    """`flags` come last, so they override ours. With `--cert-file`, clients must use TLS."""

    kind = "etcd"

    def __init__(self, size: int = 1, *, flags: Sequence[str] = ()) -> None:
        super().__init__(size)
        self.flags = list(flags)
        self.binary = find_program("etcd", "etcd-server")

    def url(self, namespace: str = "coordinator", *, via: Relay | None = None) -> str:
        return f"etcd://{self.hosts(via)}/{namespace}"

    def prepare(self, member: Member) -> Sequence[str]:
        tls = any(flag.startswith("--cert-file") for flag in self.flags)
        client = f"{'https' if tls else 'http'}://{member.endpoint}"
        peers = {m.name: f"http://{HOST}:{m.port_for('peer')}" for m in self.members}
        return [
            self.binary,
            f"--name={member.name}",
            f"--data-dir={member.data}",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peers[member.name]}",
            f"--initial-advertise-peer-urls={peers[member.name]}",
            f"--initial-cluster={','.join(f'{name}={url}' for name, url in peers.items())}",
            # A port of its own stays readable whatever `flags` demand of clients.
            f"--listen-metrics-urls=http://{HOST}:{member.port_for('metrics')}",
            *self.flags,
        ]

    def options(self) -> dict[str, Any]:
        # etcd reads settings from ETCD_* variables, which could point it at a real cluster.
        return {"env": {k: v for k, v in os.environ.items() if not k.startswith("ETCD_")}}

    def serves(self, member: Member) -> bool:
        return b'"health":"true"' in self._get(member, "/health?exclude=NOSPACE")

    def leads(self, member: Member) -> bool:
        return b"\netcd_server_is_leader 1" in self._get(member, "/metrics")

    def _get(self, member: Member, path: str) -> bytes:
        connection = http.client.HTTPConnection(HOST, member.port_for("metrics"), timeout=3)
        with contextlib.closing(connection), contextlib.suppress(http.client.HTTPException):
            connection.request("GET", path)
            return connection.getresponse().read()
        return b""
