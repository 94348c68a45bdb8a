"""Reading a crontab, as Debian's cron and cronie do."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC
from typing import Any, BinaryIO

from coordinator._commands import entry_options, fields
from coordinator._errors import ConfigError
from coordinator._model import CatchUp, KeepOutput, printable
from coordinator._tasks.masking import is_secret
from coordinator._tasks.schedule import NICKNAMES, Cron, EachTerm, Every, Schedule, zone

MAX_BYTES = 4 * 1024 * 1024
MAX_LINE = 32 * 1024
MAX_ENTRIES = 20_000
MAX_VARIABLES = 256

_VARIABLE = re.compile(r"""(["']?)([^\s="']+)\1\s*=\s*(.*)""")
_OPTIONS = re.compile(r"#+\s*coordinator\s*:\s*([\w-]+\s*=.*)", re.IGNORECASE)
_DISABLED = re.compile(r"#+\s*-?(?:@[A-Za-z]+|(?:[0-9*~,/-]+\s+){3}(?:[\w*~,/-]+\s+)\S+)\s+\S.*")
_TIME_FIELD = re.compile(
    r"(?:[0-9*?]|mon|tue|wed|thu|fri|sat|sun)(?:[0-9*?,/-]|mon|tue|wed|thu|fri|sat|sun)*",
    re.IGNORECASE,
)
_NICKNAMES = ("@reboot", *NICKNAMES)
_NO_BREAK_SPACE = "the command holds a no-break space, which a shell does not take for a space"
_ROOT_AS_COMMAND = "'root' is read as a command: is --user-column missing?"
_EVERY_IN_ZONE = "@every counts from 1970 in UTC, in any zone: for a local time, write five fields"
_IGNORED = {
    "MAILTO": "MAILTO has no effect: output goes to the log, and no mail is sent",
    "RANDOM_DELAY": "RANDOM_DELAY has no effect: to spread entries out, write ~ as the minute",
    "TZ": "TZ reaches the commands but does not move the schedule: CRON_TZ does",
}


@dataclass(frozen=True, slots=True)
class CrontabEntry:
    line: int = field(compare=False)
    name: str
    when: str
    """The schedule as written, in lower case."""
    schedule: Schedule | None
    """None for a date that does not exist."""
    tz: str
    user: str | None
    command: str
    stdin: str
    variables: Mapping[str, str] = field(repr=False)
    attempts: int = 1
    timeout: float | None = None
    catch_up: CatchUp = "latest"
    overlap: bool = False
    retries: int = 0
    backoff: float = 10.0
    keep_output: KeepOutput | None = None
    ping: str | None = field(default=None, repr=False)
    """A URL, or until the runner has looked it up, `$NAME`."""
    on_failure: str | None = field(default=None, repr=False)
    notify_timeout: float = 60.0

    @property
    def secrets(self) -> list[str]:
        values = [value for name, value in self.variables.items() if is_secret(name, value)]
        return (
            [*values, self.ping, self.ping.partition("?")[0].rstrip("/")] if self.ping else values
        )


@dataclass(frozen=True, slots=True)
class Crontab:
    source: str
    entries: tuple[CrontabEntry, ...]
    warnings: tuple[str, ...]


def load(path: str, *, tz: str | None = None, user_column: bool = False) -> Crontab:
    try:
        with open(path, "rb") as file:
            return read(file, path, tz=tz, user_column=user_column)
    except OSError as error:
        raise ConfigError(f"cannot read the crontab {path!r}: {error.strerror}") from None


def read(
    file: BinaryIO, source: str, *, tz: str | None = None, user_column: bool = False
) -> Crontab:
    zone(tz := tz or "UTC")
    try:
        data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the crontab {source!r}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{source} is larger than a crontab may be ({MAX_BYTES // 2**20} MiB): "
            "split it between elections"
        )
    # To cron a command is bytes, so those that are not UTF-8 reach the shell as they were.
    text = data.decode("utf-8-sig", "surrogateescape")
    reader = _Reader(source, tz, user_column)
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            reader.take(number, line)
        except ConfigError as error:
            # The message may quote a ping's URL, as when that is on a line of its own.
            cause = re.sub(r"(?i)(https?://)[^\s']*", r"\1***", str(error))
            raise ConfigError(f"{place(source, number)}: {cause}") from None
    return reader.finish()


def place(source: str, line: int) -> str:
    return f"{printable(source)}, line {line}"


class _Reader:
    def __init__(self, source: str, tz: str, user_column: bool) -> None:
        self._source = source
        self._default_tz = tz
        self._user_column = user_column
        self._variables: dict[str, str] = {}
        self._options: dict[str, Any] = {}
        self._options_line = 0
        self._named: dict[str, int] = {}
        self._entries: list[CrontabEntry] = []
        self._warnings: dict[str, int] = {}

    def take(self, number: int, line: str) -> None:
        if "\0" in line:
            raise ConfigError("it holds a NUL byte: save the file as UTF-8 text, not UTF-16")
        if len(line.encode(errors="surrogateescape")) > MAX_LINE:
            raise ConfigError(f"it is over {MAX_LINE:,} bytes long: move it to a script")
        line = line.strip()
        if options := _OPTIONS.fullmatch(line):
            self._options |= entry_options.read(options[1])
            self._options_line = number
        elif self._options and _DISABLED.fullmatch(line):
            self._options = {}  # They were this entry's, and must not pass to the next.
        elif not line or line.startswith("#"):
            pass
        elif variable := _VARIABLE.fullmatch(line):
            self._set(number, variable[2], variable[3])
        else:
            self._add(number, line.removeprefix("-"))  # cronie's "keep this out of syslog"

    def finish(self) -> Crontab:
        if self._options:
            self._warnings["no entry follows these options"] = self._options_line
        twins = defaultdict(list)
        for entry in self._entries:
            twins[entry.name].append(entry)
        entries = []
        for same in twins.values():
            # Lines that differ only in their variables keep their names when they change places.
            same.sort(key=lambda entry: sorted(entry.variables.items()))
            entries.append(same[0])
            entries += [replace(e, name=f"{e.name}-{n}") for n, e in enumerate(same[1:], 2)]
        lines: dict[str, int] = {}
        for entry in (entries := sorted(entries, key=lambda entry: entry.line)):
            if entry.name in lines or self._named.get(entry.name, entry.line) != entry.line:
                other = lines.get(entry.name) or self._named[entry.name]
                raise ConfigError(f"{place(self._source, entry.line)}: {_taken(entry.name, other)}")
            lines[entry.name] = entry.line
        warnings = (f"{place(self._source, n)}: {text}" for text, n in self._warnings.items())
        return Crontab(self._source, tuple(entries), tuple(warnings))

    def _set(self, number: int, name: str, value: str) -> None:
        if value.startswith(("'", '"')):
            if len(value) < 2 or value[-1] != value[0]:
                raise ConfigError(
                    f"the value of {printable(name)} must end with its closing quote: "
                    "a comment needs a line of its own"
                )
            value = value[1:-1]
        if name == "CRON_TZ" and value:
            zone(value)
        if name in _IGNORED:
            self._warnings.setdefault(_IGNORED[name], number)
        self._variables = {**self._variables, name: value}  # Earlier entries keep the old one.
        if len(self._variables) > MAX_VARIABLES:
            raise ConfigError(f"over {MAX_VARIABLES} variables are set: move some to a script")

    def _add(self, number: int, line: str) -> None:
        if len(self._entries) == MAX_ENTRIES:
            raise ConfigError(f"over {MAX_ENTRIES:,} entries: split them between elections")
        when, user, text = self._columns(line)
        command, stdin = _split_input(text)
        if not command:
            raise ConfigError("no command comes before the %: write \\% for a percent sign")
        if "\N{NO-BREAK SPACE}" in command:
            self._warnings.setdefault(_NO_BREAK_SPACE, number)
        if not self._user_column and command.split()[0] == "root":
            self._warnings.setdefault(_ROOT_AS_COMMAND, number)

        own_tz = self._variables.get("CRON_TZ", "")
        tz = own_tz or self._default_tz
        digest = hashlib.sha256(json.dumps([when, own_tz, user, command, stdin]).encode())
        options, self._options = self._options, {}
        if "backoff" in options and not options.get("retries"):
            self._warnings.setdefault("backoff has no effect without retries", number)
        if name := options.pop("name", None):
            if self._named.setdefault(name, number) != number:
                raise ConfigError(_taken(name, self._named[name]))
        else:
            name = f"{_program(command)}-{digest.hexdigest()[:10]}"
        # Only after the name is settled: names key histories, and go by the command as written.
        command = command.replace("\\\\", "\\")
        schedule = self._schedule(number, when, tz, name)
        if isinstance(schedule, Every) and schedule.interval > 3_600_000 and zone(tz) is not UTC:
            self._warnings.setdefault(_EVERY_IN_ZONE, number)
        self._entries.append(
            CrontabEntry(
                number, name, when, schedule, tz, user, command, stdin, self._variables, **options
            )
        )

    def _columns(self, line: str) -> tuple[str, str | None, str]:
        first = line.split(maxsplit=1)[0].lower() if line.strip() else ""
        if first == "export":
            raise ConfigError("a crontab is not a shell script: write NAME=value, without 'export'")
        count = 2 if first == "@every" else 1 if first.startswith("@") else 5
        if count == 1 and first not in _NICKNAMES:
            raise ConfigError(f"unknown schedule {first!r:.60}: use {', '.join(_NICKNAMES)}")
        *columns, text = line.split(maxsplit=count + self._user_column) or [""]
        if len(columns) < count + self._user_column:
            raise ConfigError(
                f"cannot read {line!r:.80}: an entry is five time fields (or @daily and its kin), "
                f"{'a user, ' if self._user_column else ''}then a command"
            )
        after = columns[count] if self._user_column else text.split()[0]
        if (
            count == 5
            and _TIME_FIELD.fullmatch(after)
            and not (self._user_column and after.isalpha())
        ):
            raise ConfigError(
                f"{after!r:.40} looks like a sixth time field, and a crontab has five: "
                "for seconds, write '@every 30s'"
            )
        text = re.sub(r"^-n\s+", "", text)  # cronie's "mail only on failure"
        return " ".join(columns[:count]).lower(), after if self._user_column else None, text

    def _schedule(self, number: int, when: str, tz: str, name: str) -> Schedule | None:
        if when == "@reboot":
            return EachTerm()
        if when.startswith("@every"):
            return Every.parse(when.split()[1])
        if when.startswith("@"):
            return Cron.parse(when, tz)
        expression = fields.plain(when, name)
        if fields.never_fires(expression):
            Cron.parse(" ".join([*expression.split()[:2], "* * *"]), tz)
            self._warnings.setdefault(f"'{when}' never fires: there is no such date", number)
            return None
        return Cron.parse(expression, tz)


def _split_input(text: str) -> tuple[str, str]:
    """The first bare % ends the command, and each later one ends a line of its input."""
    marked = re.sub(r"\\.|%", lambda found: {"%": "\n", "\\%": "%"}.get(found[0], found[0]), text)
    command, _, stdin = marked.partition("\n")
    return command.strip(), stdin if stdin.endswith("\n") or not stdin else stdin + "\n"


def _program(command: str) -> str:
    """Something of the command that a person would know it by, and that can start a name."""
    command = re.sub(r"^cd\s+\S+\s*(?:&&|;)\s*|^(?:\w+=\S*\s+)+", "", command)
    found = re.search(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}", command.split(" ")[0].split("/")[-1])
    return found[0] if found else "command"


def _taken(name: str, line: int) -> str:
    return f"the name {name!r} is that of line {line} too: give each entry its own"
