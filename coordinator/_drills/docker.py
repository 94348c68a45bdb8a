"""A deployment in containers: faults are Docker's own pause, kill and network disconnect.

The engine must run on this Linux host, whose clock, folders and bridges the drill shares with it.
"""

import os
import secrets
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.resources import files
from urllib.parse import quote

from coordinator._address import Address
from coordinator._drills.containers import Container, DockerEngine, DockerNetwork
from coordinator._drills.deployment import CANDIDATE, BankSettings, Deployment, Need
from coordinator._drills.local import LocalDeployment
from coordinator._drills.urls import PORTS
from coordinator._errors import ConfigError, Unavailable
from coordinator._model import printable
from coordinator._servers import Sandbox
from coordinator._servers.relay import Direction
from coordinator._servers.sandbox import until

_CODE = "/opt/drill"
_PROBE = "import socket, sys; socket.create_connection(sys.argv[1:], 3)"


class _Servers:
    """A store, or the bank, each member in a container that `serve` runs."""

    def __init__(self, engine: DockerEngine, kind: str, name: str, network: DockerNetwork) -> None:
        self._kind = kind
        password = secrets.token_hex(12)
        names = [f"{name}{n}" for n in ((1, 2, 3) if kind in ("etcd", "zookeeper") else (1,))]
        hosts = [network.address(name) for name in names]
        endpoints = ",".join(f"{host}:{PORTS[kind]}" for host in hosts)
        self.url = f"{kind}://{endpoints}"
        if kind == "postgresql":
            self.url = f"postgresql://postgres:{password}@{endpoints}/postgres"
        self.members: Sequence[Container] = [
            engine.create(
                name,
                engine.image("servers"),
                ["serve", kind, str(number), *hosts],
                [network],
                {"POSTGRES_PASSWORD": password},
            )
            for number, name in enumerate(names, 1)
        ]

    def start(self) -> None:
        for member in self.members:
            member.start()
        for member in self.members:
            until(partial(self._serves, member), f"{member.name} to serve", 180)

    def _serves(self, member: Container) -> bool:
        if not member.running:
            tail = printable(member.log()[-800:], 1000)
            raise Unavailable(f"the container {member.name} exited as it started: {tail}")
        return member.succeeds("serve", "healthy", self._kind)

    def leader(self) -> Container:
        def find() -> Container | None:
            return next(
                (m for m in self.members if m.succeeds("serve", "leading", self._kind)), None
            )

        return until(find, f"{self._kind} to elect a leader")


class DockerDeployment(Deployment):
    def __init__(self, backend: str, wants: Collection[Need]) -> None:
        if sys.platform != "linux":
            raise ConfigError("--docker needs Linux, and an engine on this very host")
        if backend == "mysql":
            raise ConfigError("the servers' image has no MySQL: drop --docker")
        self.backend = backend
        reason = "Docker can only disconnect a container altogether; drop --docker"
        anywhere = LocalDeployment(backend, None, ()).lacks
        self.lacks = {Need.ONE_WAY_CUT: reason, Need.DELAY: reason, **anywhere}
        self._wants = set(wants) - self.lacks.keys()
        self._candidates: dict[str, Container] = {}

    def _open(self, stack: ExitStack) -> None:
        self._engine = engine = DockerEngine()
        stack.callback(engine.client.close)
        self._image = engine.image("service")
        self.folder = stack.enter_context(Sandbox(if_orphaned=engine.remover())).folder
        stack.callback(engine.remove_all)
        # Two networks, so that a candidate cut from the store still reaches the bank.
        self._to_store, self._to_bank = (DockerNetwork(engine, n) for n in ("store", "bank"))
        self.url, self.bank = (
            f"sqlite:///{quote(str(self.folder))}/{name}.db" for name in ("store", "bank")
        )
        if self.backend != "sqlite":
            self.store = store = _Servers(engine, self.backend, "store", self._to_store)
            store.start()
            self.url = store.url
        if Need.POSTGRES_BANK in self._wants:
            bank = _Servers(engine, "postgresql", "bank", self._to_bank)
            bank.start()
            self.bank = bank.url

    def launch(self, node: str, ttl: float, fenced: bool) -> None:
        if old := self._candidates.pop(node, None):
            old.remove()
        settings = BankSettings(node, self.url, self.bank, str(self.folder), ttl, fenced)
        # The image lends Python and the libraries. The code under test is the drill's own.
        volumes = [f"{files(p)}:{_CODE}/{p}:ro" for p in ("coordinator", "coordinator_backends")]
        self._candidates[node] = container = self._engine.create(
            node,
            self._image,
            ["python", *CANDIDATE],
            [self._to_bank, self._to_store],
            {**settings.environment(), "PYTHONPATH": _CODE},
            volumes=[*volumes, f"{self.folder}:{self.folder}"],
            user=f"{os.getuid()}:{os.getgid()}",
        )
        container.start()

    def exit_status(self, node: str) -> int | None:
        return self._candidates[node].exit_status()

    def log(self, node: str) -> str:
        return self._candidates[node].log()

    def terminate(self, node: str) -> None:
        self._candidates[node].signal("SIGTERM")

    def kill(self, node: str) -> None:
        if container := self._candidates.get(node):
            container.kill()

    def freeze(self, node: str) -> None:
        with self.outside_transactions():
            self._candidates[node].pause()

    def thaw(self, node: str) -> None:
        self._candidates[node].unpause()

    def cut(self, node: str, direction: Direction) -> None:
        self._to_store.disconnect(self._candidates[node])

    def heal(self, node: str) -> bool:
        container = self._candidates[node]
        store = Address.parse(self.url).endpoints(0)[0]
        probe = "python", "-S", "-c", _PROBE, store.host, str(store.port)
        was_cut = not container.succeeds(*probe)
        self._to_store.connect(container)
        return was_cut and container.succeeds(*probe)
