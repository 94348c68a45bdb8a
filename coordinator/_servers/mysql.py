"""A throwaway MySQL or MariaDB."""

import secrets
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from coordinator._servers.relay import Relay
from coordinator._servers.sandbox import HOST, find_program
from coordinator._servers.server import Member, Server

_SETTINGS = {
    "bind-address": HOST,
    "skip-name-resolve": "ON",
    "max-connections": 300,
    "performance-schema": "OFF",
    "innodb-buffer-pool-size": "32M",
    "innodb-use-native-aio": "OFF",
    "innodb-file-per-table": "OFF",  # A table is then made without a file to flush.
    "innodb-flush-log-at-trx-commit": 2,  # It survives a kill, though not a power cut.
}
_MARIADB = ("--innodb-log-file-size=16M", "--debug-no-sync")
_MYSQL = ("--mysqlx=OFF", "--skip-log-bin")


class MySql(Server):
    """Whichever of the two `mysqld` is. `user` has every right, and a random password."""

    kind = "mysql"
    runs_as_root = False
    user = "admin"

    def __init__(self, *, settings: Mapping[str, object] | None = None) -> None:
        super().__init__()
        self.settings = dict(settings or {})
        self.password = secrets.token_hex(12)
        self._program = Path(find_program("mysqld", "mariadb-server-core", Path("/usr/sbin")))
        self.is_mariadb = self._program.resolve().name == "mariadbd"

    def url(self, namespace: str = "coordinator", *, via: Relay | None = None) -> str:
        return f"{self.database_url(via=via)}?namespace={namespace}"

    def database_url(self, database: str = "coordinator", *, via: Relay | None = None) -> str:
        """For a fence or a driver, which know no namespace."""
        return f"mysql://{self.user}:{self.password}@{self.hosts(via)}/{database}"

    def prepare(self, member: Member) -> Sequence[str]:
        account = f"'{self.user}'@'{HOST}'"
        first = self.write(
            "first.sql",
            f"CREATE USER IF NOT EXISTS {account} IDENTIFIED BY '{self.password}';\n"
            f"GRANT ALL ON *.* TO {account} WITH GRANT OPTION;\n"
            "CREATE DATABASE IF NOT EXISTS coordinator;\n",
        )
        common = ["--no-defaults", f"--datadir={member.data}", f"--tmpdir={self.sandbox.folder}"]
        common += _MARIADB if self.is_mariadb else _MYSQL
        if not member.data.exists():
            self.initialize(member, self._installer(common))
        settings = {**_SETTINGS, "port": member.port, "init-file": first, **self.settings}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return [str(self._program), *common, f"--socket={member.data / 'socket'}", *flags]

    def _installer(self, flags: Sequence[str]) -> list[str]:
        if not self.is_mariadb:
            return [str(self._program), *flags, "--initialize"]
        find_program("my_print_defaults", "mariadb-client-core")  # The installer runs it.
        return [find_program("mariadb-install-db", "mariadb-server-core"), *flags, "--skip-test-db"]

    def serves(self, member: Member) -> bool:
        """The server speaks first, and only once it has run the init file."""
        with socket.create_connection((HOST, member.port), timeout=3) as connection:
            return bool(connection.recv(1))
