"""A throwaway Redis."""

import socket
from collections.abc import Callable, Sequence

from coordinator._servers.relay import Relay
from coordinator._servers.sandbox import HOST, find_program
from coordinator._servers.server import Member, Server


class Redis(Server):
    """It keeps every write across a kill. `flags` come last, and may depend on the member."""

    kind = "redis"

    def __init__(self, *, flags: Sequence[str] | Callable[[Member], Sequence[str]] = ()) -> None:
        super().__init__()
        self.flags = flags
        self.binary = find_program("redis-server", "redis-server")

    def url(self, namespace: str = "coordinator", *, via: Relay | None = None) -> str:
        return f"redis://{self.hosts(via)}/0?namespace={namespace}"

    def prepare(self, member: Member) -> Sequence[str]:
        member.data.mkdir(exist_ok=True)
        return [
            self.binary,
            *("--bind", HOST, "--port", str(member.port), "--dir", str(member.data)),
            *("--save", "", "--appendonly", "yes", "--appendfsync", "always"),
            *(self.flags(member) if callable(self.flags) else self.flags),
        ]

    def serves(self, member: Member) -> bool:
        with socket.create_connection((HOST, member.port), timeout=3) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith((b"+PONG", b"-NOAUTH"))
