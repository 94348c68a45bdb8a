"""Due times, as a pure function of the schedule. All times are milliseconds since the epoch."""

import hashlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import lru_cache
from itertools import islice, takewhile
from typing import TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from coordinator._errors import ConfigError
from coordinator._model import Duration, seconds, to_datetime, to_ms

MIN_INTERVAL_MS = 10
MAX_EXPRESSION = 1000
MAX_COUNTED = 1000
FEW = 32

NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


def zone(name: str | tzinfo) -> tzinfo:
    if name in ("UTC", "utc", UTC):
        return UTC
    if isinstance(name, tzinfo):
        # Other nodes and `status` read the schedule from the store, where only a name can go.
        if not isinstance(name, ZoneInfo) or not name.key:
            raise ConfigError(
                f"bad time zone {name!r:.200}: give an IANA name such as 'Europe/Rome', or a "
                "ZoneInfo that was made from one"
            )
        return zone(name.key)
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError, TypeError):
        raise ConfigError(
            f"unknown time zone {name!r:.200}: use an IANA name such as 'Europe/Rome' or 'UTC', "
            "with its capitals (and install tzdata if the host has no zones)"
        ) from None


@dataclass(frozen=True, slots=True)
class Every:
    """Multiples of an interval since the epoch, so that nodes agree and restarts shift nothing."""

    interval: int

    @classmethod
    def parse(cls, every: Duration) -> "Every":
        interval = round(seconds(every, "interval") * 1000)
        if interval < MIN_INTERVAL_MS:
            raise ConfigError(f"interval {every!r} is too short: use {MIN_INTERVAL_MS}ms or more")
        return cls(interval)

    def __str__(self) -> str:
        whole, rest = divmod(self.interval, 1000)
        return f"every {self.interval}ms" if rest else f"every {whole}s"

    def after(self, moment: int) -> int | None:
        return (moment // self.interval + 1) * self.interval

    def latest(self, moment: int) -> int | None:
        """The newest slot at or before `moment`."""
        return moment // self.interval * self.interval

    def oldest_kept(self, first: int, moment: int, keep: int) -> int:
        """Where the newest `keep` of the slots from `first` to `moment` begin."""
        return max(first, (moment // self.interval - keep + 1) * self.interval)

    def count(self, first: int, last: int) -> int | None:
        return (last - first) // self.interval + 1


@dataclass(frozen=True, slots=True)
class Cron:
    """Five fields in a time zone, read as Debian's cron does, or those after one for seconds."""

    expression: str
    tz: tzinfo

    @classmethod
    def parse(cls, expression: str, tz: str | tzinfo = "UTC") -> "Cron":
        text = " ".join(str(expression).lower().split())
        text = NICKNAMES.get(text, text).replace("?", "*")
        try:
            if len(text) > MAX_EXPRESSION or len(text.split()) not in (5, 6):
                raise CronSimError(
                    f"expected 5 fields or 6, in {MAX_EXPRESSION} characters at most"
                )
            next(CronSim(text, to_datetime(0)))
        except (CronSimError, ValueError, StopIteration) as error:
            raise ConfigError(
                f"bad cron expression {expression!r:.200} ({str(error) or 'it never fires'}): "
                "write 'minute hour day month weekday', such as '*/5 * * * *', or '@daily'"
                + (". With six fields, the first is seconds" if len(text.split()) == 6 else "")
            ) from None
        return cls(text.removeprefix("0 ") if len(text.split()) == 6 else text, zone(tz))

    @property
    def has_seconds(self) -> bool:
        return self.expression.count(" ") == 5

    def __str__(self) -> str:
        # Release 0.1.0 passes over a kind that it does not know, but fails on a sixth field.
        return f"{'cron6' if self.has_seconds else 'cron'} {self.expression} {self.tz}"

    def slots(self, moment: int) -> Iterator[int]:
        """Every slot after `moment`, in order."""
        for found in CronSim(self.expression, to_datetime(moment).astimezone(self.tz)):
            # Started in the repeated autumn hour, cronsim returns times that have passed.
            if (slot := to_ms(found)) > moment:
                moment = slot
                yield slot

    def after(self, moment: int) -> int | None:
        return next(self.slots(moment), None)

    def latest(self, moment: int) -> int | None:
        """The newest slot at or before `moment`."""
        return _look_back(self, self._floor(moment), 1)

    def oldest_kept(self, first: int, moment: int, keep: int) -> int:
        """Where the newest `keep` of the slots from `first` to `moment` begin."""
        due = list(islice(takewhile(lambda slot: slot <= moment, self.slots(first - 1)), FEW + 1))
        if len(due) <= FEW:
            return due[-keep:][0]
        return max(first, _look_back(self, self._floor(moment), keep) or first)

    def count(self, first: int, last: int) -> int | None:
        """How many slots a range holds, or None if they are too many to count."""
        inside = takewhile(lambda slot: slot <= last, self.slots(first - 1))
        count = sum(1 for _ in islice(inside, MAX_COUNTED + 1))
        return count if count <= MAX_COUNTED else None

    def _floor(self, moment: int) -> int:
        return moment - moment % (1000 if self.has_seconds else 60_000)


# Cached, since a thousand slots take a tenth of a second, and a backlog asks at every claim.
@lru_cache(maxsize=256)
def _look_back(cron: Cron, moment: int, back: int) -> int | None:
    # Going backwards only finds a place to start. `slots` alone says what is a slot, so that
    # the two directions cannot disagree about a change of clocks.
    local = to_datetime(moment).astimezone(cron.tz)
    start = moment
    for found in islice(CronSim(cron.expression, local, reverse=True), back + 2):
        start = min(start, to_ms(found) - 1)
    newest = deque(takewhile(lambda slot: slot <= moment, cron.slots(start)), back)
    return newest[0] if newest else None


@dataclass(frozen=True, slots=True)
class EachTerm:
    """No due times: one run as each term begins, for a crontab's `@reboot`."""

    def __str__(self) -> str:
        return "each term"

    def after(self, moment: int) -> int | None:
        return None


@dataclass(frozen=True, slots=True)
class Manual:
    """No due times: it runs when it is triggered."""

    def __str__(self) -> str:
        return "manual"

    def after(self, moment: int) -> int | None:
        return None


Schedule: TypeAlias = Every | Cron | EachTerm | Manual


@dataclass(frozen=True, slots=True)
class Jitter:
    """Delays each slot by an amount that looks random, and that every leader agrees on."""

    limit: int
    seed: str
    """Differs between tasks, so that those with one schedule spread out."""

    def delay(self, slot: int, following: int | None) -> int:
        # A slot must start before the next comes due, or it could be taken for a missed one.
        limit = min(self.limit, (following - slot) * 9 // 10) if following else self.limit
        digest = hashlib.sha256(f"{self.seed}/{slot}".encode()).digest()
        return int.from_bytes(digest) % (limit + 1)


def from_text(text: str) -> Every | Cron | None:
    """The schedule that a ledger names, if it has due times that this host can work out."""
    kind, _, rest = text.partition(" ")
    with suppress(ConfigError):
        if kind == "every":
            return Every.parse(rest)
        if kind in ("cron", "cron6"):
            return Cron.parse(*rest.rsplit(" ", 1))
    return None


def parse_schedule(every: Duration | None, cron: str | None, tz: str | tzinfo) -> Every | Cron:
    if cron is not None and every is None:
        return Cron.parse(cron, tz)
    if every is not None and cron is None:
        zone(tz)
        return Every.parse(every)
    raise ConfigError("give one schedule: either every (such as '5m') or cron ('*/5 * * * *')")
