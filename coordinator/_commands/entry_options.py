"""The options of a crontab's entry, from the `# coordinator:` comments above it."""

import re
from contextlib import suppress
from typing import Any, get_args
from urllib.parse import urlsplit

from coordinator._errors import ConfigError
from coordinator._model import CatchUp, KeepOutput, check_name, seconds

MAX_URL = 1000
_LONGEST = {"backoff": ("24h", 86_400), "notify_timeout": ("10m", 600)}
_CHOICES = {"catch_up": get_args(CatchUp), "keep_output": get_args(KeepOutput)}
_KNOWN = ("attempts", "retries", "overlap", *_CHOICES)

# These two may hold what separates the others: commas, equals signs and, in quotes, spaces.
_FREE_TEXT = re.compile(
    r"""(?<![^\s,])(ping|on[_-]failure)\s*=\s*(?:(["'])(.*?)\2(?![^\s,])|(\S*))""", re.IGNORECASE
)
VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


def read(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, quote, quoted, bare in _FREE_TEXT.findall(text):
        key, value = key.lower().replace("-", "_"), (quoted if quote else bare.rstrip(",")).strip()
        if not value or bare.startswith(tuple("\"'\u201c\u2018")):
            raise ConfigError(f"{key} needs a value: one word, or text between two plain quotes")
        options[key] = (
            check_url(value) if key == "ping" and not VARIABLE.fullmatch(value) else value
        )
    for word in re.sub(r"\s*=\s*", "=", _FREE_TEXT.sub("", text)).replace(",", " ").split():
        key, _, value = word.partition("=")
        key, value = key.lower().replace("-", "_"), value.strip("\"'")
        if key == "name":
            options[key] = check_name(value, "task")
        elif key == "timeout":
            options[key] = seconds(value, key)
        elif key in _LONGEST:
            options[key] = seconds(value, key)
            if options[key] > _LONGEST[key][1]:
                raise ConfigError(f"{key}={value} is too long: use {_LONGEST[key][0]} at most")
        elif re.fullmatch("attempts=[1-9][0-9]?|retries=[1-9]?[0-9]", f"{key}={value}"):
            options[key] = int(value)
        elif value.lower() in _CHOICES.get(key, ()):
            options[key] = value.lower()
        elif key == "overlap" and value.lower() in ("true", "false"):
            options[key] = value.lower() == "true"
        else:
            # It may be a piece of a ping's URL or of a command, and those may be secret.
            shown = "" if _FREE_TEXT.search(text) and key not in _KNOWN else f" {word!r:.80}"
            raise ConfigError(
                f"bad option{shown}: use name=NAME, timeout=DURATION, attempts=1..99, "
                "retries=0..99, backoff=DURATION, catch_up=latest|all|none, overlap=true|false, "
                'keep_output=failed|always|never, ping=URL, on_failure="COMMAND" (in quotes, if it '
                "has spaces) or notify_timeout=DURATION"
            )
    return options


def check_url(url: str) -> str:
    """The message never shows it: whoever knows a ping's URL can silence its alarm."""
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = len(url) <= MAX_URL and re.fullmatch("[!-~]+", url) and "@" not in parts.netloc
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ConfigError(
        f"bad ping: give an http or https URL of up to {MAX_URL:,} ASCII characters, with no "
        "spaces and no login, or $NAME for a variable that holds one"
    )
