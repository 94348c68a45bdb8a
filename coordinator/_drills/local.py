"""A deployment on one host: candidates are child processes, and the network is a relay for each."""

import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from urllib.parse import quote

from sqlalchemy import URL

from coordinator._address import Address, redact
from coordinator._drills import access, urls
from coordinator._drills.deployment import CANDIDATE, NODES, BankSettings, Deployment, Need
from coordinator._errors import ConfigError, CoordinatorError
from coordinator._runtime.events import log
from coordinator._servers import Etcd, MySql, Postgres, Redis, Relay, Sandbox, Server, ZooKeeper
from coordinator._servers.relay import Direction
from coordinator._store.entry_points import open_backend

_SERVERS: dict[str, Callable[[], Server]] = {
    "etcd": lambda: Etcd(3),
    "zookeeper": lambda: ZooKeeper(3),
    "postgresql": Postgres,
    "mysql": MySql,
    "redis": Redis,
}
_NETWORK = (Need.CUT, Need.ONE_WAY_CUT, Need.DELAY)
_ELSEWHERE = "use --backend etcd or --backend zookeeper"


def _lacks(backend: str, borrowed: bool) -> dict[Need, str]:
    lacks = {}
    if backend == "sqlite":
        lacks = dict.fromkeys(Need, f"SQLite is a file, with no network or server; {_ELSEWHERE}")
        lacks[Need.POSTGRES_BANK] = (
            "SQLite has one writer at a time, so a process frozen inside a transaction blocks "
            f"all others; {_ELSEWHERE}"
        )
    elif backend not in _SERVERS:
        lacks = dict.fromkeys(_NETWORK, "the drill cannot relay this kind of store")
    elif backend in ("postgresql", "mysql", "redis"):
        lacks[Need.THREE_MEMBERS] = f"this store is one server, with no quorum; {_ELSEWHERE}"
    if borrowed:
        for need in (Need.OWN_STORE, Need.THREE_MEMBERS):
            lacks[need] = f"a drill never harms the store that --url names; {_ELSEWHERE}"
    return lacks


def _in_namespace(url: str, namespace: str) -> str:
    """The drill will erase it, so the back end must confirm that it reads the URL as we mean it."""
    address = Address.parse(urls.in_namespace(url, namespace))
    if open_backend(address).namespace != namespace:
        raise ConfigError(
            f"cannot drill on '{redact(url)}': a drill needs a namespace of its own, and the "
            f"back end for {address.scheme}:// does not take one from ?namespace="
        )
    return address.url


class LocalDeployment(Deployment):
    """On a throwaway store of the kind `backend`, or else on the one at `url`."""

    def __init__(self, backend: str, url: str | None, wants: Collection[Need]) -> None:
        self.borrowed = url is not None
        # New each time, since a fence remembers the store behind each namespace.
        self.namespace = f"drill-{secrets.token_hex(6)}"
        if url is not None:
            backend = urls.backend_of(url)
            self.url = _in_namespace(url, self.namespace)
        self.backend = backend
        self.lacks = _lacks(backend, self.borrowed)
        self._wants = set(wants) - self.lacks.keys()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._relays: dict[str, Relay] = {}

    def _open(self, stack: ExitStack) -> None:
        on_server = Need.POSTGRES_BANK in self._wants
        bank = stack.enter_context(Postgres()).database_url() if on_server else None
        errand = access.eraser(self.url) if self.borrowed else None
        self._sandbox = stack.enter_context(Sandbox(if_orphaned=errand))
        self.folder = self._sandbox.folder
        # Whether a path is percent-encoded depends on SQLAlchemy's version.
        self.bank = bank or str(URL.create("sqlite", database=f"{self.folder}/bank.db"))
        if self.borrowed:
            # Only a store that answers can come to hold anything of ours.
            access.queue(self.url)
            stack.callback(self._erase)
        elif self.backend == "sqlite":
            self.url = f"sqlite:///{quote(str(self.folder))}/store.db?namespace={self.namespace}"
        else:
            self.store = server = stack.enter_context(_SERVERS[self.backend]())
            self.url = server.url(self.namespace)
        if self._wants.intersection(_NETWORK):
            for node in NODES:
                self._relays[node] = stack.enter_context(Relay(*urls.endpoints(self.url)))
        for node in NODES:
            stack.callback(self.kill, node)
        if self.borrowed and self._relays:
            self._try_relay()

    def _erase(self) -> None:
        try:
            access.erase(self.url)
        except CoordinatorError as error:
            # Raising would cost the operator the verdict too.
            log.error("the drill's namespace is left in %s: %s", redact(self.url), error)

    def _try_relay(self) -> None:
        try:
            access.queue(self._url_for(NODES[0]))
        except ConfigError as error:
            raise ConfigError(
                "this scenario reaches the store through a relay on 127.0.0.1, so turn off the "
                f"URL's check of the TLS host name for it. Through the relay: {error}"
            ) from None

    def _url_for(self, node: str) -> str:
        return urls.via(self.url, self._relays[node].ports) if self._relays else self.url

    def launch(self, node: str, ttl: float, fenced: bool) -> None:
        settings = BankSettings(node, self._url_for(node), self.bank, str(self.folder), ttl, fenced)
        self._processes[node] = self._sandbox.spawn(
            [sys.executable, *CANDIDATE],
            self.folder / f"{node}.log",
            env=os.environ | settings.environment(),
            cwd=None,  # The URL may name files by relative paths.
        )

    def exit_status(self, node: str) -> int | None:
        return self._processes[node].poll()

    def log(self, node: str) -> str:
        return (self.folder / f"{node}.log").read_text(errors="replace")

    def terminate(self, node: str) -> None:
        self._processes[node].terminate()

    def kill(self, node: str) -> None:
        if process := self._processes.get(node):
            process.kill()
            process.wait()

    def freeze(self, node: str) -> None:
        process = self._processes[node]
        with self.outside_transactions():
            process.send_signal(signal.SIGSTOP)
            if process.returncode is None:
                _, status = os.waitpid(process.pid, os.WUNTRACED)
                if not os.WIFSTOPPED(status):
                    process.returncode = os.waitstatus_to_exitcode(status)

    def thaw(self, node: str) -> None:
        self._processes[node].send_signal(signal.SIGCONT)

    def cut(self, node: str, direction: Direction) -> None:
        self._relays[node].hindered = 0
        self._relays[node].cut(direction)

    def delay(self, node: str, seconds: float) -> None:
        self._relays[node].hindered = 0
        self._relays[node].delay(seconds)

    def heal(self, node: str) -> bool:
        self._relays[node].heal()
        return self._relays[node].hindered > 0
