"""Which Redis server the Sentinels name. The store and the fence share this, and do the asking.

A server may not know its own role: a deposed primary takes writes until a Sentinel reaches it.
One Sentinel may be as stale. Any two majorities share a Sentinel, so once one node has seen a
majority name the new primary, no node that asks later finds a majority for the old.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from coordinator._address import Address, Endpoint
from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._model import printable

OPTIONS = ("sentinel", "sentinel_user", "sentinel_password", "sentinel_password_file")
ADVICE = (
    "the URL's hosts must be Sentinels, sentinel= the name that they monitor, and sentinel_user "
    "and sentinel_password a login that may run SENTINEL MASTER and GET-MASTER-ADDR-BY-NAME"
)


@dataclass(frozen=True, slots=True)
class Primary:
    endpoint: Endpoint
    failover: int
    """Sentinel's config-epoch, which rises with each failover."""

    @classmethod
    def of(cls, state: list[bytes], address: list[bytes] | None) -> "Primary":
        """From the raw replies to `Sentinels.questions`."""
        fields = dict(zip(state[::2], state[1::2], strict=True))
        host, port = address or (fields[b"ip"], fields[b"port"])
        return cls(Endpoint(printable(host.decode()), int(port)), int(fields[b"config-epoch"]))


class Sentinels:
    """Those that a URL with `?sentinel=NAME` lists."""

    PORT = 26379

    def __init__(self, address: Address) -> None:
        self.name = address.options.get("sentinel", "")
        if not self.name:
            raise address.error("write sentinel=NAME, with the name in `sentinel monitor NAME`")
        self.endpoints = list(dict.fromkeys(address.endpoints(self.PORT)))
        """Those that last agreed come first."""
        self.majority = len(self.endpoints) // 2 + 1
        # The first still shows the old address while a failover waits for the other replicas.
        self.questions = [
            ("SENTINEL", "MASTER", self.name),
            ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.name),
        ]
        self._address = address

    @classmethod
    def of(cls, address: Address) -> "Sentinels | None":
        return cls(address) if address.options.keys() & OPTIONS else None

    def login(self) -> tuple[str | None, str | None]:
        """The Sentinels' own user and password. This may read a file."""
        options = self._address.options
        password = options.get("sentinel_password")
        if password is None and (path := options.get("sentinel_password_file")):
            source = replace(self._address, options={"password_file": path}, _password=None)
            password = source.password()
        return options.get("sentinel_user"), password

    def verdict(self, answers: Mapping[Endpoint, Primary | CoordinatorError]) -> Primary | None:
        """What a majority names, or None if more must be asked. Raises once all have been."""
        votes = Counter(answer for answer in answers.values() if isinstance(answer, Primary))
        for primary, count in votes.items():
            if count >= self.majority:
                # A new list, since other threads may be going through this one.
                self.endpoints = sorted(self.endpoints, key=lambda e: answers.get(e) != primary)
                return primary
        refusals = [answer for answer in answers.values() if isinstance(answer, ConfigError)]
        if len(self.endpoints) - len(refusals) < self.majority:
            raise refusals[0]
        if len(answers) < len(self.endpoints):
            return None
        said = "; ".join(
            f"{endpoint} names {answer.endpoint}" if isinstance(answer, Primary) else str(answer)
            for endpoint, answer in sorted(answers.items(), key=lambda item: str(item[0]))
        )
        raise Unavailable(f"no majority of the Sentinels agrees on {self.name!r}: {said}")

    def confirm(self, used: Primary, named: Primary) -> None:
        """An answer counts only if the Sentinels, asked afterwards, still name its server."""
        if used != named:
            raise Unavailable(
                f"{self.name!r} failed over from {used.endpoint} to {named.endpoint} under a call"
            )
