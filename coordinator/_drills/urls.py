"""Store URLs as a drill needs them: in a namespace of its own, or by way of a relay."""

import re
from collections.abc import Sequence
from urllib.parse import urlencode

from coordinator._address import Address
from coordinator._errors import ConfigError
from coordinator._sentinels import Sentinels
from coordinator._servers.sandbox import HOST

_ALIASES = {"zk": "zookeeper", "rediss": "redis", "postgres": "postgresql", "mariadb": "mysql"}
PORTS = {"etcd": 2379, "zookeeper": 2181, "postgresql": 5432, "mysql": 3306, "redis": 6379}
_PARTS = re.compile(
    r"(?P<front>[^/]*//(?:[^/?]*@)?)(?P<hosts>[^/?]*)(?P<path>[^?]*)\??(?P<query>.*)"
)


def backend_of(url: str) -> str:
    scheme = Address.parse(url).scheme.partition("+")[0]
    if scheme == "memory":
        raise ConfigError("memory:// is private to one process, and a drill runs several")
    return _ALIASES.get(scheme, scheme)


def in_namespace(url: str, namespace: str) -> str:
    parts = _split(url)
    options = [o for o in parts["query"].split("&") if o and not o.startswith("namespace=")]
    if backend_of(url) in ("etcd", "zookeeper"):
        parents = parts["path"].rstrip("/").rpartition("/")[0]
        parts["path"] = f"{parents}/{namespace}"
    else:
        options.append(urlencode({"namespace": namespace}))
    return _join({**parts, "query": "&".join(options)})


def endpoints(url: str) -> list[tuple[str, int]]:
    address = Address.parse(url)
    port = Sentinels.PORT if Sentinels.of(address) else PORTS[backend_of(url)]
    return [(e.host, e.port) for e in address.endpoints(port)]


def via(url: str, ports: Sequence[int]) -> str:
    return _join({**_split(url), "hosts": ",".join(f"{HOST}:{port}" for port in ports)})


def _split(url: str) -> dict[str, str]:
    parts = _PARTS.fullmatch(Address.parse(url).url)
    assert parts
    return parts.groupdict()


def _join(parts: dict[str, str]) -> str:
    return "{front}{hosts}{path}".format_map(parts) + (parts["query"] and "?") + parts["query"]
