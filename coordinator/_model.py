"""Names, durations, values and stamps: what users hand us, checked in one place."""

import json
import math
import os
import re
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Protocol, TypeAlias, get_args, runtime_checkable

from coordinator._errors import ConfigError

Duration: TypeAlias = float | timedelta | str
CatchUp: TypeAlias = Literal["latest", "all", "none"]
KeepOutput: TypeAlias = Literal["failed", "always", "never"]

MAX_NAME = 128
MAX_NODE = 255
MAX_VALUE_BYTES = 256 * 1024
MIN_TTL, MAX_TTL = 0.2, 86_400.0
MAX_DURATION = 100 * 365 * 86400.0

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_SHARD = re.compile(r"(.*)@(?:0|[1-9][0-9]{0,5})")
_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER})\s*(ms|s|m|h|d)\s*")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DESCRIPTION = "_coordinator_description"


def check_name(name: str, what: str) -> str:
    """Names become store paths and metric labels, so they hold nothing that needs escaping."""
    if not isinstance(name, str) or len(name) > MAX_NAME or not _NAME.fullmatch(name):
        raise ConfigError(
            f"bad {what} name {name!r:.200}: use up to {MAX_NAME} letters, digits, '_', '.' "
            "and '-', starting with a letter or digit"
        )
    return name


def check_election(name: str) -> str:
    """Accept an election's name, or a shard's (`NAME@3`)."""
    shard = _SHARD.fullmatch(name) if isinstance(name, str) else None
    check_name(shard[1] if shard else name, "election")
    return name


def check_keep_output(value: KeepOutput) -> KeepOutput:
    if value not in get_args(KeepOutput):
        raise ConfigError(f"bad keep_output {value!r:.80}: use 'failed', 'always' or 'never'")
    return value


def check_flag(value: bool, what: str) -> bool:
    """Any text but the empty one would be true, even the "false" of an environment variable."""
    if isinstance(value, str | bytes):
        raise ConfigError(f"bad {what} {value!r:.40}: give True or False")
    return bool(value)


def check_node(node: str) -> str:
    if not (isinstance(node, str) and 0 < len(node) <= MAX_NODE and node.isprintable()):
        raise ConfigError(f"bad node {node!r:.300}: use 1 to {MAX_NODE} printable characters")
    return node


def seconds(value: Duration, what: str, *, zero: bool = False) -> float:
    """Read a duration, which must be positive unless `zero` allows that too."""
    result = math.nan
    if isinstance(value, timedelta):
        result = value.total_seconds()
    elif isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(_NUMBER, text):
            result = float(text)
        elif text and not _PART.sub("", text):
            result = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        result = value
    if not 0 <= result <= MAX_DURATION or (result == 0 and not zero):
        raise ConfigError(
            f"bad {what} {value!r:.200}: give a {'' if zero else 'positive '}duration of at most "
            "100 years, as seconds or as text such as '500ms', '10s' or '1h30m'"
        )
    return float(result)


def check_ttl(ttl: Duration) -> float:
    if not MIN_TTL <= (asked := seconds(ttl, "ttl")) <= MAX_TTL:
        raise ConfigError(
            f"impossible ttl {ttl!r}: use from {MIN_TTL * 1000:g}ms to 24h; 10s suits most"
        )
    return asked


def default_node() -> str:
    return f"{os.uname().nodename}-{os.getpid()}"


def to_json(value: Any, what: str) -> str:
    """Encode a user's value, or refuse it before anything is written."""
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"{what} is not JSON ({error}): use dicts, lists, text, finite numbers, "
            "booleans and None"
        ) from None
    if len(text) > MAX_VALUE_BYTES:
        raise ConfigError(
            f"{what} is too large: {len(text):,} bytes as JSON, and the limit is "
            f"{MAX_VALUE_BYTES:,}. Store it elsewhere and keep a reference to it here"
        )
    return text


def printable(text: str, limit: int = 500) -> str:
    """Make anybody's text safe for one line of a log or terminal."""
    if not (shown := text[:limit]).isprintable():
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in shown)
    return shown + ("..." if len(text) > limit else "")


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


def describe(error: BaseException) -> str:
    """One line for a log or a record. It never raises, though the error's own `__str__` may."""
    if _DESCRIPTION in vars(error):
        return str(vars(error)[_DESCRIPTION])
    try:
        text = f"{type(error).__name__}: {error}"
    except BaseException:
        text = f"{type(error).__name__}: (its message cannot be shown)"
    return printable(text.removesuffix(": "), 1000)


def described(error: BaseException) -> BaseException:
    """The error, with its description kept, so that the engine's loop need not ask for it.

    Call this where the host's code raised it: its `__str__` is the host's too, and may block.
    """
    vars(error).pop(_DESCRIPTION, None)  # The same object may be raised again, changed.
    vars(error)[_DESCRIPTION] = describe(error)
    return error


def to_datetime(ms: int) -> datetime:
    """Stored times and slots are whole milliseconds since the Unix epoch."""
    return _EPOCH + timedelta(milliseconds=ms)


def time_text(moment: datetime) -> str:
    """In UTC, as the commands print a time and as they take one."""
    exact = "milliseconds" if moment.microsecond else "seconds"
    return moment.astimezone(UTC).isoformat(timespec=exact).replace("+00:00", "Z")


def slot_text(slot: int) -> str:
    return time_text(to_datetime(slot))


def to_ms(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(milliseconds=1)


@dataclass(frozen=True, slots=True)
class Leader:
    """Who held the head of an election's queue when the store was asked."""

    node: str
    token: int


@dataclass(frozen=True, slots=True)
class Stamp:
    """One term as a fence knows it. A fence keeps one stamp for each namespace and election."""

    namespace: str
    election: str
    origin: str
    """A random id kept in the store. Tokens from different origins cannot be compared."""
    token: int
    term: str
    """A random id of the term, which tells apart equal tokens from a store that was rewound."""

    def may_replace(self, stored: "Stamp | None") -> bool:
        """The rule for raising: the same origin, and a higher token or the very same term."""
        if stored is None or stored == self:
            return True
        return stored.origin == self.origin and stored.token < self.token


@runtime_checkable
class Fence(Protocol):
    """A resource that refuses the writes of every term but the one whose stamp it holds.

    Either method may be a coroutine function. Each is one atomic step with respect to the
    resource's writes, is durable when it returns, and gives up after `timeout` seconds.
    """

    def raise_to(self, stamp: Stamp, timeout: float) -> Stamp | Awaitable[Stamp]:
        """Store `stamp` if `stamp.may_replace(stored)`. Return what is stored afterwards."""

    def adopt(self, stamp: Stamp, timeout: float) -> Stamp | Awaitable[Stamp]:
        """Store `stamp` whatever its origin, but keep the higher token. Return the result.

        Only `token-floor` calls this.
        """
