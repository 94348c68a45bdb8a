"""A deployment of the user's own command: three copies, each with a relay to every resource."""

import json
import os
import re
import shutil
import socket
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from coordinator._drills import processes
from coordinator._drills.attach import VARIABLE, Attachment
from coordinator._drills.deployment import NODES, Need
from coordinator._drills.local import LocalDeployment
from coordinator._drills.traffic import ConnectionTap, Traffic
from coordinator._drills.user_commands import Redactor, UserCheck, end_supervised
from coordinator._errors import ConfigError, Unavailable
from coordinator._servers import Relay
from coordinator._servers.sandbox import HOST

MAX_RESOURCES = 20
_SET_BY_THE_DRILL = ("COORDINATOR_URL", "COORDINATOR_NODE", "COORDINATOR_TTL")
_PORTS = {
    **dict.fromkeys(("postgresql", "postgres", "postgis", "pgsql", "psql"), 5432),
    **dict.fromkeys(("mysql", "mariadb"), 3306),
    **dict.fromkeys(("redis", "rediss"), 6379),
    "http": 80,
    "https": 443,
}


@dataclass(frozen=True, slots=True)
class Resource:
    variable: str
    url: str = field(repr=False)
    scheme: str
    endpoint: tuple[str, int]

    @classmethod
    def parse(cls, text: str) -> "Resource":
        """No message repeats the URL, since a malformed one may hold its password anywhere."""
        variable, given, url = text.strip().partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise ConfigError("bad --resource: write VAR=URL, or VAR to take the URL from there")
        if variable in _SET_BY_THE_DRILL:
            raise ConfigError(f"bad --resource {variable}: the drill sets that variable itself")
        if not (url := (url if given else os.environ.get(variable, "")).strip()):
            raise ConfigError(f"--resource {variable} has no URL: set it, or write {variable}=URL")
        try:
            parts = urlsplit(url)
            scheme = parts.scheme.partition("+")[0]
            host, port = parts.hostname, parts.port or _PORTS.get(scheme)
        except ValueError:
            host = port = None
        if not (host and port and re.fullmatch(r"[\w.:-]+", host)) or "@" in parts.path:
            raise ConfigError(
                f"bad --resource {variable}: a relay needs a URL with one TCP host and its port, "
                "as in postgresql://HOST:5432/scratch. Percent-encode '/' and '#' in a password"
            )
        return cls(variable, url, scheme, (host, port))

    def via(self, port: int) -> str:
        return re.sub(r"(?<=//)([^/?#]*@)?[^/?#]*", rf"\g<1>{HOST}:{port}", self.url, count=1)

    def probe(self) -> None:
        try:
            socket.create_connection(self.endpoint, 10).close()
        except (OSError, UnicodeError) as error:
            raise Unavailable(
                f"cannot reach --resource {self.variable} on port {self.endpoint[1]} ({error}): "
                "start it, or correct its URL"
            ) from None


@dataclass(frozen=True, slots=True, repr=False)
class Service:
    """What the user asked to have drilled."""

    command: Sequence[str]
    election: str
    resources: Sequence[Resource]
    check: str | None
    task: str | None
    sweep: bool
    max_freezes: int
    timeout: float
    """Seconds for the command to join, and for each run and each check to end."""

    def __post_init__(self) -> None:
        names = [resource.variable for resource in self.resources]
        if len(set(names)) < len(names) or len(names) > MAX_RESOURCES:
            raise ConfigError(f"give each --resource once, and at most {MAX_RESOURCES} of them")
        if not shutil.which(self.command[0]):
            raise ConfigError(f"cannot run {self.command[0]!r}: there is no such program")


class ServiceDeployment(LocalDeployment):
    def __init__(
        self, backend: str, url: str | None, wants: Collection[Need], service: Service
    ) -> None:
        super().__init__(backend, url, set(wants) - {Need.POSTGRES_BANK})
        self.service, self.traffic = service, Traffic()
        self.redact = Redactor([url or "", *(each.url for each in service.resources)])
        self._skews = Need.CLOCK in wants
        self._variables: dict[str, dict[str, str]] = {node: {} for node in NODES}
        self.lacks = {need: why for need, why in self.lacks.items() if need != Need.POSTGRES_BANK}
        if not service.resources:
            self.lacks[Need.POSTGRES_BANK] = "name the database with --resource VAR=URL"

    def _open(self, stack: ExitStack) -> None:
        for resource in self.service.resources:
            resource.probe()
            for node in NODES:
                tap = partial(ConnectionTap, self.traffic, node, resource.variable, resource.scheme)
                relay = stack.enter_context(Relay(resource.endpoint, tap=tap))
                self._variables[node][resource.variable] = resource.via(relay.port)
        super()._open(stack)
        (self.folder / "python").mkdir()
        shutil.copy(Path(__file__).with_name("sitecustomize.py"), self.folder / "python")

    def new_check(self) -> UserCheck | None:
        command, limit = self.service.check, self.service.timeout
        real = {each.variable: each.url for each in self.service.resources}
        real["COORDINATOR_URL"] = self.url
        return UserCheck(command, real, limit, self._sandbox, self.redact) if command else None

    def launch(self, node: str, ttl: float, fenced: bool) -> None:
        told = Attachment(
            node, self.namespace, self.service.election, str(self.folder), self._skews
        )
        path = filter(None, [str(self.folder / "python"), os.environ.get("PYTHONPATH")])
        variables = {
            **dict(zip(_SET_BY_THE_DRILL, (self._url_for(node), node, f"{ttl:g}"), strict=True)),
            **self._variables[node],
            VARIABLE: json.dumps(asdict(told)),
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
        }
        command, log = processes.supervised(self.service.command), self.folder / f"{node}.log"
        self._processes[node] = self._sandbox.spawn(
            command, log, env=os.environ | variables, cwd=None
        )

    def copy_of(self, name: str) -> str | None:
        """The copy that a candidate belongs to, by its name, which by default is HOST-PID."""
        if name in NODES:
            return name
        for node, process in self._processes.items():
            if name.rpartition("-")[2] in map(str, processes.descendants(process.pid)):
                return node
        return None

    def is_coordinator_run(self) -> bool:
        """Whether the command is, or has started, `coordinator run`, which has no tasks."""
        lines = processes.command_lines(self._processes[NODES[0]].pid)
        pairs = (pair for line in lines for pair in pairwise(map(os.path.basename, line)))
        return ("coordinator", "run") in pairs

    def log(self, node: str) -> str:
        return self.redact.tail(self.folder / f"{node}.log")

    def kill(self, node: str) -> None:
        if process := self._processes.get(node):
            end_supervised(process)

    def freeze(self, node: str) -> None:
        with self.outside_transactions():
            processes.freeze(self._processes[node].pid)

    def thaw(self, node: str) -> None:
        processes.thaw(self._processes[node].pid)
