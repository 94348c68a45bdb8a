"""A crontab as the store is told of it: enough to compare hosts, and no secret."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any

from coordinator._commands.crontab import CrontabEntry
from coordinator._model import KeepOutput
from coordinator._tasks.ledger import Policy
from coordinator._tasks.masking import LONGEST_SECRET, mask_command
from coordinator._tasks.run_state import RunState
from coordinator._tasks.task import Task

LONGEST_COMMAND = 160


def task_of(
    entry: CrontabEntry,
    function: Callable[[RunState], Any],
    default: KeepOutput,
    passwords: Collection[str],
) -> Task:
    assert entry.schedule
    attempts = max(entry.attempts, entry.retries + 1)
    backoff = max(1, round(entry.backoff * 1000)) if entry.retries else 0
    policy = Policy(
        entry.name, entry.schedule, entry.catch_up, entry.overlap, attempts, backoff=backoff
    )
    keep = entry.keep_output or default
    command = None if keep == "never" else _shown(entry.command, [*passwords, *entry.secrets])
    # What is stored anyway, or is no secret, counts in full, so no change to it is ever missed.
    open_parts = ascii((command, keep, entry.retries, backoff, entry.notify_timeout)).encode()
    variables = (_check(*variable) for variable in sorted(entry.variables.items()))
    checks = [_check(entry.user, entry.command, entry.stdin), _check(entry.ping, entry.on_failure)]
    digest = hashlib.sha256(b"".join([open_parts, *checks, *variables])).hexdigest()[:12]
    return Task(
        policy,
        function,
        entry.timeout,
        digest=digest,
        command=command,
        keep_output=keep,
        retries=entry.retries,
    )


def version(tasks: Iterable[Task]) -> str:
    """Made of what is stored anyway. A hash of the file would give its secrets away to guessing."""
    parts = sorted((task.policy.name, str(task), task.digest) for task in tasks)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def _shown(command: str, secrets: Collection[str]) -> str:
    limit = LONGEST_COMMAND + LONGEST_SECRET
    text = mask_command(command[:limit], secrets).encode(errors="backslashreplace").decode()
    kept = text[:-LONGEST_SECRET] if len(command) > limit else text[:LONGEST_COMMAND]
    return text if kept == text else f"{kept[:LONGEST_COMMAND]}..."


@lru_cache(maxsize=1024)
def _check(*texts: str | None) -> bytes:
    # Any of them may hold a password, which a full hash would give away to guessing. One guess in
    # 65,536 fits these 16 bits, however many entries share the value.
    return hashlib.sha256(ascii(texts).encode()).digest()[:2]
