"""The five time fields as crontabs spell them, reduced to the form that a schedule reads."""

import re
import zlib
from functools import partial

from coordinator._errors import ConfigError

_RANGES = ((0, 59), (0, 23), (1, 28), (1, 12), (0, 6))
_FULL_NAME = re.compile(
    r"\b(?:(?:sun|mon|tues|wednes|thurs|fri|satur)day|january|february|march|april|june|july"
    r"|august|september|october|november|december)\b"
)
_UP_TO_SUNDAY = re.compile(r"\b([1-6]|mon|tue|wed|thu|fri|sat)-(?:sun|0)\b")
_RANDOM = re.compile(r"([0-9]{0,2})~([0-9]{0,2})(?:/([1-9][0-9]?))?")
_MISSING_DAY = re.compile(
    r"(?:3[01](?:,3[01])* (?:0?2|feb)|31 (?:(?:0?[2469]|11|feb|apr|jun|sep|nov),?)+) [*?]"
)


def plain(text: str, seed: str) -> str:
    """`text` is in lower case. `seed` settles cronie's random ranges, so that all hosts agree."""
    fields = _FULL_NAME.sub(lambda name: name[0][:3], text).split()
    fields[4] = _UP_TO_SUNDAY.sub(r"\1-7", fields[4])
    for index, field in enumerate(fields):
        if "~" in field:
            draw = zlib.crc32(f"{seed} {index}".encode())
            fields[index] = _RANDOM.sub(partial(_pick, _RANGES[index], draw), field)
    return " ".join(fields)


def never_fires(expression: str) -> bool:
    """Whether this is a date such as 31 February, the customary way to park an entry."""
    return bool(_MISSING_DAY.fullmatch(expression.split(maxsplit=2)[2]))


def _pick(limits: tuple[int, int], draw: int, found: re.Match[str]) -> str:
    low, high = int(found[1] or limits[0]), int(found[2] or limits[1])
    if low > high:
        raise ConfigError(f"bad random range {found[0]!r}: put the lower number first")
    if step := found[3]:
        return f"{low + draw % min(int(step), high - low + 1)}-{high}/{step}"
    return str(low + draw % (high - low + 1))
