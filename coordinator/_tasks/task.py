"""A task's definition, checked as it is made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from coordinator._errors import ConfigError
from coordinator._model import CatchUp, KeepOutput, check_name
from coordinator._tasks.ledger import Policy
from coordinator._tasks.run_state import RunState

MAX_ATTEMPTS = 1000


class RunInterrupted(Exception):
    """Raised by a task that was cut short by no fault of its own, though its term lives on."""


class CommandFailed(Exception):
    """A command's own output says why, so no traceback is kept."""


@dataclass(frozen=True, slots=True)
class Task:
    policy: Policy
    function: Callable[[RunState], Any]
    timeout: float | None = None
    retry_on: tuple[type[BaseException], ...] = ()
    digest: str | None = None
    """Stands for what a crontab's entry runs. Not in `str`, which all releases compare."""
    command: str | None = None
    """What a crontab's entry runs, masked, for `status`."""
    keep_output: KeepOutput = "failed"
    retries: int = 0
    """This many attempts may fail in any way, a timeout included, and be followed by another."""

    def __post_init__(self) -> None:
        policy = self.policy
        name = check_name(policy.name, "task")
        if policy.catch_up not in get_args(CatchUp):
            raise ConfigError(
                f"bad catch_up {policy.catch_up!r} for task {name!r}: use 'latest', 'all' or 'none'"
            )
        if type(policy.attempts) is not int or not 1 <= policy.attempts <= MAX_ATTEMPTS:
            raise ConfigError(
                f"bad attempts {policy.attempts!r} for task {name!r}: use a whole number from 1 "
                f"to {MAX_ATTEMPTS}"
            )
        if not all(isinstance(k, type) and issubclass(k, BaseException) for k in self.retry_on):
            raise ConfigError(
                f"bad retry_on {self.retry_on!r} for task {name!r}: list exception classes"
            )

    def __str__(self) -> str:
        """All that candidates should agree on. `status` compares this text."""
        policy = self.policy
        options = f"catch_up={policy.catch_up} overlap={policy.overlap} attempts={policy.attempts}"
        jitter = f" jitter={policy.jitter.limit / 1000}" if policy.jitter else ""
        return f"{policy.schedule} {options} timeout={self.timeout}{jitter}"
