"""Running the user's own commands so that none outlives the drill, and quoting what they print."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from coordinator._drills.observations import CheckResult
from coordinator._drills.processes import supervised
from coordinator._errors import ConfigError
from coordinator._servers import Sandbox
from coordinator._tasks.masking import MASK, is_secret, mask, mask_command

MAX_OUTPUT = 4000
_PASSWORD_VARIABLES = ("COORDINATOR_PASSWORD", "PGPASSWORD", "MYSQL_PWD")
_FOLDERS = ("PWD", "OLDPWD")
_PASSWORD = re.compile(
    r"(?i)(?:://[^\s:/@]*:)([^\s/]+)(?=@)|(?:password|passwd|pwd|secret)\s*=\s*([^\s&]+)"
)


class Redactor:
    """Hides whatever stands where a password would, and known ones wherever they stand.

    It knows those in the texts `known`, and the values of variables that are named like secrets.
    """

    def __init__(self, known: Iterable[str]) -> None:
        found = {m[1] or m[2] for text in known for m in _PASSWORD.finditer(text)}
        found |= {os.environ.get(name, "") for name in _PASSWORD_VARIABLES}
        found |= {v for n, v in os.environ.items() if is_secret(n, v) and n not in _FOLDERS}
        self._passwords = {*found, *map(unquote, found)}

    def __call__(self, text: str) -> str:
        text = _PASSWORD.sub(lambda m: m[0].removesuffix(m[1] or m[2]) + MASK, text)
        return mask(text, self._passwords)

    def command(self, text: str) -> str:
        return mask_command(self(text), ())

    def tail(self, log: Path) -> str:
        with log.open("rb") as file:
            # More is read than is shown, so that no password is cut in two before it is hidden.
            file.seek(max(0, log.stat().st_size - 4 * MAX_OUTPUT))
            text = self(file.read(4 * MAX_OUTPUT).decode(errors="replace")).strip()
        return text if len(text) <= MAX_OUTPUT else "... " + text[-MAX_OUTPUT:]


def ending(output: str) -> str:
    """For a message of one line."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    return f"Its output ends: {' | '.join(lines[-8:])[-1500:]}" if lines else "It printed nothing"


def end_supervised(process: "subprocess.Popen[bytes]") -> None:
    """Kill a `supervised` command, and all that it started."""
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)


class UserCheck:
    """The user's own test of their data: a shell command, which passes by exiting 0."""

    def __init__(
        self,
        command: str,
        environment: Mapping[str, str],
        limit: float,
        sandbox: Sandbox,
        redact: Redactor,
    ) -> None:
        self._command, self._environment, self._limit = command, environment, limit
        self._sandbox, self._redact = sandbox, redact
        self.results: list[CheckResult] = []

    @property
    def broke(self) -> bool:
        return any(result.broke for result in self.results)

    def before_any_fault(self, idle: Callable[[], object]) -> None:
        if (result := self.run("before any fault", idle)).status != 0:
            raise ConfigError(
                f"--check {result.summary} before any fault, so it could tell nothing about one. "
                f"Make it pass on sound data first. {ending(result.output)}"
            )

    def run(self, when: str, idle: Callable[[], object]) -> CheckResult:
        """`idle` is called again and again while the check runs."""
        log, start = self._sandbox.folder / "check.log", time.monotonic()
        log.write_bytes(b"")
        command = supervised(["/bin/sh", "-c", self._command])
        process = self._sandbox.spawn(command, log, env=os.environ | self._environment, cwd=None)
        try:
            while (status := process.poll()) is None and time.monotonic() < start + self._limit:
                idle()
        finally:
            end_supervised(process)
        result = CheckResult(when, start, time.monotonic(), status, self._redact.tail(log))
        self.results.append(result)
        return result
