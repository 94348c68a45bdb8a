"""Store URLs, parsed once for every back end."""

import errno
import os
import re
import select
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from coordinator._errors import ConfigError
from coordinator._model import check_name, printable

DEFAULT_NAMESPACE = "coordinator"
MAX_PASSWORD_BYTES, PASSWORD_PATIENCE = 64 * 1024, 5.0
EXAMPLES = (
    "use etcd://host:2379/namespace or zk://host:2181/namespace, "
    "or sqlite:///coordinator.db for a single host"
)

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(?:([^/?]*)@)?([^/?]*)([^?]*)(?:\?(.*))?")
_HOST = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%\w+)?)\]|([\w.-]+))(?::([0-9]{1,5}))?")


def redact(url: str) -> str:
    """A URL that is fit to show. It errs towards hiding, since it also meets malformed ones."""
    option = re.search(r"(?i)(?:password|passwd|pwd|secret)\s*=", url)
    if option:
        # An '@' after it may end a login or be part of the secret, so both readings are hidden.
        url = url[: option.end()] + ("@" if "@" in url[option.end() :] else "***")
    url = re.sub(r"(?s)^([A-Za-z][\w+.-]*:/+)?(?:([^:/@]*):)?.*@", _hide_password, url)
    if "@" not in url:  # With the host forgotten, a password stands where the port should.
        url = re.sub(r"(?s)^([^/]*//[\w.-]*:)(?![0-9]*(?:[,/?]|$)).*", r"\1***", url)
    return printable(url, 300)


def _hide_password(match: re.Match[str]) -> str:
    return f"{match[1] or ''}{'' if match[2] is None else match[2] + ':'}***@"


def _read_to_end(path: str) -> bytes:
    """A password file may be a pipe or a device, and those need not end."""
    data, deadline, poll = b"", time.monotonic() + PASSWORD_PATIENCE, select.poll()
    with open(path, "rb", 0, opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
        poll.register(file, select.POLLIN)
        while poll.poll(max(0, deadline - time.monotonic()) * 1000):
            if (chunk := file.read(MAX_PASSWORD_BYTES)) == b"":
                return data
            if len(data := data + (chunk or b"")) > MAX_PASSWORD_BYTES:
                raise OSError(errno.EFBIG, "it is over 64 KiB, and should hold only the password")
    raise OSError(errno.ETIMEDOUT, f"it did not end within {PASSWORD_PATIENCE:g}s")


@dataclass(frozen=True, slots=True)
class Endpoint:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True, repr=False)
class Address:
    """A parsed store URL. Its `str` and `repr` never show a password."""

    url: str
    scheme: str
    user: str | None
    hosts: tuple[tuple[str, int | None], ...]
    path: str
    """What follows the hosts and their slash, unquoted."""
    options: Mapping[str, str]
    create: bool = True
    """False for commands that only look: a missing embedded store is then an error."""
    _password: str | None = field(default=None)
    _from_file: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def parse(cls, url: str | None, *, create: bool = True) -> "Address":
        if not isinstance(url, str) or not url.strip():
            raise ConfigError(f"a store URL is required: {EXAMPLES}")
        url = url.strip()
        match = _URL.fullmatch(url)
        if not match:
            raise ConfigError(f"bad store URL '{redact(url)}': {EXAMPLES}")
        scheme, login, hosts, path, query = match.groups(default="")
        found = [_HOST.fullmatch(host.strip()) for host in hosts.split(",")] if hosts else []
        # An '@' past the hosts is nearly always the tail of a password that was not quoted.
        stray = hosts and "@" in path + query
        if stray or not all(host and 0 < int(host[3] or 1) < 65536 for host in found):
            raise ConfigError(
                f"bad host or port in store URL '{redact(url)}': write host:port or [IPv6]:port, "
                "with commas between, and percent-encode '@', '/' and '?' anywhere else"
            )
        user, colon, password = login.partition(":")
        options = dict(parse_qsl(query, keep_blank_values=True))
        return cls(
            url=url,
            scheme=scheme.lower(),
            user=unquote(user) or None,
            hosts=tuple((h[1] or h[2], int(h[3]) if h[3] else None) for h in found if h),
            path=unquote(path[1:]),
            options=options,
            create=create,
            _password=unquote(password) if colon else options.pop("password", None),
        )

    def __repr__(self) -> str:
        return redact(self.url)

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"bad store URL '{self}': {problem}")

    def allow(self, *names: str) -> None:
        """Refuse any other option: a misspelt `tls` must not mean plain text."""
        if unknown := sorted(self.options.keys() - names):
            known = f"the options are {', '.join(sorted(names))}" if names else "it takes none"
            raise self.error(f"unknown option {unknown[0]!r}; {known}")

    def flag(self, name: str, default: bool = False) -> bool:
        text = self.options.get(name, str(default)).lower()
        if text not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
            raise self.error(f"write {name}=true or {name}=false")
        return text in ("true", "on", "yes", "1")

    def endpoints(self, default_port: int) -> tuple[Endpoint, ...]:
        if not self.hosts:
            raise self.error(f"it names no host; write {self.scheme}://host:{default_port}")
        return tuple(Endpoint(host, port or default_port) for host, port in self.hosts)

    def namespace(self, *, in_path: bool) -> str:
        name = self.path.rstrip("/") if in_path else self.options.get("namespace")
        return check_name(name or DEFAULT_NAMESPACE, "namespace")

    def passwords(self) -> set[str]:
        """Every password that this process has been given for the store. It does no I/O."""
        known = {self._password or "", os.environ.get("COORDINATOR_PASSWORD", ""), *self._from_file}
        known |= {value for name, value in self.options.items() if name.endswith("password")}
        # As the URL spells it, too.
        known |= set(re.findall(r"^[^/]*//[^:/?]*:([^/?]*)@", self.url))
        return known - {""}

    def password(self) -> str | None:
        """From the URL, `?password_file=` or COORDINATOR_PASSWORD, in that order.

        Ask at every login, so that a rotated secret needs no restart.
        """
        if self._password is not None:
            return self._password
        if path := self.options.get("password_file"):
            try:
                password = _read_to_end(path).decode("utf-8-sig").rstrip("\r\n")
                self._from_file.add(password)
                return password
            except (OSError, UnicodeError) as error:
                reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
                raise ConfigError(f"cannot read password_file {path!r}: {reason}") from None
        try:
            return os.environb.get(b"COORDINATOR_PASSWORD", b"").decode() or None
        except UnicodeError:
            raise ConfigError("COORDINATOR_PASSWORD is not UTF-8: set it again as UTF-8") from None


@contextmanager
def listen_on(text: str) -> Iterator[tuple[socket.AddressFamily, tuple[str, int]]]:
    """Read HOST:PORT for a block that binds to it, and explain that block's failure."""
    parts = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):([0-9]{1,5})", str(text).strip())
    if not parts or int(parts[3]) > 65535:
        raise ConfigError(
            f"bad address to listen on {text!r:.200}: write HOST:PORT, such as "
            "127.0.0.1:9464, 0.0.0.0:9464 or [::1]:9464"
        )
    try:
        yield socket.AF_INET6 if parts[1] else socket.AF_INET, (parts[1] or parts[2], int(parts[3]))
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"cannot listen on {text!r} ({error}): choose another address or port"
        ) from None
