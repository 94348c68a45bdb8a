"""The containers and networks of one drill. Whatever lacks the drill's label is never touched."""

import os
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ipaddress import IPv4Network
from typing import Any

from coordinator._errors import ConfigError, Unavailable, how_to_install
from coordinator._model import printable
from coordinator._servers.sandbox import Errand

try:
    import docker
    from docker.errors import DockerException, ImageNotFound, NotFound
    from docker.types import IPAMConfig, IPAMPool
except ImportError as error:
    raise ConfigError(f"--docker needs a client: {how_to_install('docker')}") from error

LABEL = "coordinator.drill"
_TO_REMOVE = "COORDINATOR_DRILL_REMOVE"


@contextmanager
def explained() -> Iterator[None]:
    """As a decorator too. The client reports a broken connection as an `OSError`."""
    try:
        yield
    except (DockerException, OSError) as error:
        raise Unavailable(f"Docker failed: {printable(str(error))}") from None


class DockerNetwork:
    """It has no way out. Addresses are fixed, so that a container keeps its own across faults."""

    @explained()
    def __init__(self, engine: "DockerEngine", name: str) -> None:
        options = {"internal": True, "labels": engine.labels}
        # Docker allows fixed addresses only in a subnet that we name, so we ask it for a free one.
        probe = engine.client.networks.create(engine.name(name), **options)
        subnet = probe.attrs["IPAM"]["Config"][0]["Subnet"]
        probe.remove()
        ipam = IPAMConfig(pool_configs=[IPAMPool(subnet=subnet)])
        self._network = engine.client.networks.create(engine.name(name), ipam=ipam, **options)
        self._subnet = IPv4Network(subnet)
        self._addresses: dict[str, str] = {}
        self.id: str = self._network.id

    def address(self, name: str) -> str:
        return self._addresses.setdefault(name, str(self._subnet[len(self._addresses) + 2]))

    @explained()
    def connect(self, container: "Container") -> None:
        self._network.connect(container.id, ipv4_address=self.address(container.name))

    @explained()
    def disconnect(self, container: "Container") -> None:
        self._network.disconnect(container.id)


class Container:
    def __init__(self, name: str, container: Any) -> None:
        self.name = name
        self.id: str = container.id
        self._container = container

    @property
    def running(self) -> bool:
        return self.exit_status() is None

    @explained()
    def exit_status(self) -> int | None:
        self._container.reload()
        state = self._container.attrs["State"]
        return None if state["Running"] else int(state["ExitCode"])

    @explained()
    def start(self) -> None:
        self._container.start()

    @explained()
    def signal(self, name: str) -> None:
        try:
            self._container.kill(name)
        except DockerException:
            if self.running:
                raise

    @explained()
    def kill(self) -> None:
        self.signal("SIGKILL")
        self._container.wait(timeout=60)

    @explained()
    def pause(self) -> None:
        self._container.pause()

    @explained()
    def unpause(self) -> None:
        self._container.unpause()

    @explained()
    def succeeds(self, *command: str) -> bool:
        return self.running and self._container.exec_run(command).exit_code == 0

    @explained()
    def log(self) -> str:
        return str(self._container.logs(tail=200).decode(errors="replace"))

    @explained()
    def remove(self) -> None:
        self._container.remove(force=True, v=True)


class DockerEngine:
    """The engine that DOCKER_HOST names, as one drill sees it."""

    def __init__(self, drill: str | None = None) -> None:
        self._drill = drill or secrets.token_hex(6)
        self.labels = {LABEL: self._drill}
        try:
            self.client = docker.from_env(timeout=120)
        except DockerException as error:
            where = printable(os.environ.get("DOCKER_HOST", "its default socket"))
            raise Unavailable(
                f"cannot reach Docker at {where}: start it, set DOCKER_HOST, or drop --docker"
            ) from error

    def name(self, part: str) -> str:
        return f"coordinator-drill-{self._drill}-{part}"

    @explained()
    def image(self, target: str) -> str:
        """The name of one of our images. We pull none: anybody could publish under these names."""
        variable = f"COORDINATOR_{target.upper()}_IMAGE"
        name = os.environ.get(variable) or f"coordinator-{target}"
        try:
            self.client.images.get(name)
        except ImageNotFound:
            raise ConfigError(
                f"Docker has no image {name!r}: name another in {variable}, or build it in a "
                f"checkout: docker build -f compose/Dockerfile --target {target} -t {name} ."
            ) from None
        return name

    @explained()
    def create(
        self,
        name: str,
        image: str,
        command: Sequence[str],
        networks: Sequence[DockerNetwork],
        environment: Mapping[str, str],
        **options: Any,
    ) -> Container:
        first, *others = networks
        endpoint = self.client.api.create_endpoint_config(ipv4_address=first.address(name))
        made = self.client.containers.create(
            image,
            list(command),
            name=self.name(name),
            labels=self.labels,
            environment=dict(environment),
            network=first.id,
            networking_config={first.id: endpoint},
            cap_drop=["ALL"],
            **options,
        )
        container = Container(name, made)
        for network in others:
            network.connect(container)
        return container

    @explained()
    def remove_all(self) -> None:
        ours = {"label": f"{LABEL}={self._drill}"}
        for container in self.client.containers.list(all=True, filters=ours, sparse=True):
            with suppress(NotFound):
                container.remove(force=True, v=True)
        for network in self.client.networks.list(filters=ours):
            with suppress(NotFound):
                network.remove()

    def remover(self) -> Errand:
        """`remove_all`, for when the drill itself has been killed."""
        return Errand([sys.executable, "-P", "-m", __name__], {_TO_REMOVE: self._drill})


if __name__ == "__main__":
    DockerEngine(os.environ[_TO_REMOVE]).remove_all()
