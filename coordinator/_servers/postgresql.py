"""A throwaway PostgreSQL."""

import secrets
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from coordinator._servers.relay import Relay
from coordinator._servers.sandbox import HOST, find_program
from coordinator._servers.server import Member, Server

_SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "max_connections": 200,
    "shared_buffers": "32MB",
    "dynamic_shared_memory_type": "mmap",  # in the data folder, so it goes with it
    "fsync": "off",
}


class Postgres(Server):
    """The superuser has a random password. Roles that are made later need none, unless `hba`,
    whose lines come first in pg_hba.conf, says so.

    Each connection is a process of its own, which `freeze` does not reach: cut a relay instead.
    """

    kind = "postgresql"
    stop_signal = signal.SIGINT
    discard_signal = signal.SIGQUIT
    runs_as_root = False
    user = "postgres"

    def __init__(
        self, *, settings: Mapping[str, object] | None = None, hba: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.settings = dict(settings or {})
        self.hba = list(hba)
        self.password = secrets.token_hex(12)
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._programs = Path(find_program("postgres", "postgresql", *debian)).resolve().parent

    def url(
        self,
        namespace: str = "coordinator",
        *,
        via: Relay | None = None,
        database: str = "postgres",
    ) -> str:
        return f"{self.database_url(database, via=via)}?namespace={namespace}"

    def database_url(self, database: str = "postgres", *, via: Relay | None = None) -> str:
        """For a fence or a driver, which know no namespace."""
        return f"postgresql://{self.user}:{self.password}@{self.hosts(via)}/{database}"

    def prepare(self, member: Member) -> Sequence[str]:
        if not member.data.exists():
            self._create(member)
        rules = [*self.hba, f"host all {self.user} {HOST}/32 md5", f"host all all {HOST}/32 trust"]
        hba = self.write("pg_hba.conf", "\n".join(rules) + "\n")
        settings = {**_SETTINGS, "port": member.port, "hba_file": hba, **self.settings}
        return [
            str(self._programs / "postgres"),
            *("-D", str(member.data)),
            *(f"--{key}={value}" for key, value in settings.items()),
        ]

    def _create(self, member: Member) -> None:
        command = [
            str(self._programs / "initdb"),
            *("--no-sync", "--no-locale", "--encoding=UTF8", "--auth=md5"),
            f"--username={self.user}",
            f"--pwfile={self.write('password', self.password)}",
            str(member.data),
        ]
        self.initialize(member, command)

    def serves(self, member: Member) -> bool:
        command = [str(self._programs / "pg_isready"), "-q", "-h", HOST, "-p", str(member.port)]
        return subprocess.run([*command, "-U", self.user], check=False).returncode == 0
