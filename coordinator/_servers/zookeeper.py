"""A throwaway ZooKeeper."""

import os
import shutil
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from coordinator._servers.relay import Relay
from coordinator._servers.sandbox import HOST, find_program, missing
from coordinator._servers.server import Member, Server

_DEBIAN = Path("/usr/share/java")
_JVM = ("-Xmx256m", "-Xshare:auto", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
_SETTINGS = {
    "tickTime": 200,
    "initLimit": 50,
    "syncLimit": 10,
    "maxSessionTimeout": 3_600_000,
    "maxClientCnxns": 0,
    "preAllocSize": 1024,
    "forceSync": "no",
    "admin.enableServer": "false",
    "4lw.commands.whitelist": "*",
    "clientPortAddress": HOST,
}

Config = Mapping[str, object]


def _classpath() -> list[str]:
    if script := shutil.which("zkServer.sh"):
        # Sorted, zookeeper-jute.jar comes before Debian's zookeeper.jar, whose manifest would
        # otherwise bring in the system's copy.
        release = Path(script).resolve().parent.parent
        if jars := sorted(map(str, release.glob("lib/*.jar"))):
            return jars
    if (_DEBIAN / "zookeeper.jar").exists():
        return [str(_DEBIAN / "zookeeper.jar"), str(_DEBIAN / "slf4j-simple.jar")]
    raise missing("ZooKeeper (zkServer.sh on PATH, or Debian's zookeeper.jar)", "zookeeper")


class ZooKeeper(Server):
    """`config` overrides lines of zoo.cfg, and may be a function of the member."""

    kind = "zookeeper"

    def __init__(
        self,
        size: int = 1,
        *,
        config: Config | Callable[[Member], Config] | None = None,
        jvm: Sequence[str] = (),
    ) -> None:
        super().__init__(size)
        self.config = config or {}
        self.jvm = list(jvm)
        self.classpath = _classpath()
        self._java = find_program("java", "default-jre-headless")

    def url(self, namespace: str = "coordinator", *, via: Relay | None = None) -> str:
        return f"zk://{self.hosts(via)}/{namespace}"

    def prepare(self, member: Member) -> Sequence[str]:
        settings = {**_SETTINGS, "dataDir": member.data, "clientPort": member.port}
        if len(self.members) > 1:
            for peer in self.members:
                ports = f"{peer.port_for('peer')}:{peer.port_for('vote')}"
                settings[f"server.{peer.number}"] = f"{HOST}:{ports}"
        settings.update(self.config(member) if callable(self.config) else self.config)
        member.data.mkdir(exist_ok=True)
        (member.data / "myid").write_text(str(member.number))
        file = member.data / "zoo.cfg"
        file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        return [
            self._java,
            *_JVM,
            "-XX:-UsePerfData",  # or a killed JVM leaves a file in /tmp
            "-Dzookeeper.jmx.log4j.disable=true",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            *self.jvm,
            *("-cp", os.pathsep.join(self.classpath)),
            "org.apache.zookeeper.server.quorum.QuorumPeerMain",
            str(file),
        ]

    def ask(self, member: Member, word: str) -> str:
        """The answer to one of ZooKeeper's four-letter words."""
        with socket.create_connection((HOST, member.port), timeout=3) as connection:
            connection.sendall(word.encode())
            with connection.makefile() as answer:
                return answer.read()

    def serves(self, member: Member) -> bool:
        return "Mode: " in self.ask(member, "srvr")

    def leads(self, member: Member) -> bool:
        answer = self.ask(member, "srvr")
        return "Mode: leader" in answer or "Mode: standalone" in answer
