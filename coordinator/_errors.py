"""Every error that leaves the library."""


def how_to_install(extra: str) -> str:
    """Never by name: the package is on no index, so that could fetch somebody else's."""
    return f'run pip install ".[{extra}]" in a checkout of coordinator'


class CoordinatorError(Exception):
    """The base of all of coordinator's errors."""


class ConfigError(CoordinatorError):
    """Something that the caller gave is wrong. The message says what to change."""


class Unavailable(CoordinatorError):
    """No answer came in time. A write that raises this may or may not have landed.

    `leader()`, `resign()`, `leave()` and state raise it after one TTL without the store.
    """


class Conflict(CoordinatorError):
    """Another writer got there first, and nothing was written."""


class NotLeader(CoordinatorError):
    """The right to work has ended: the term is over, or the run has timed out or been cancelled."""


class StaleToken(NotLeader):
    """The resource itself refused a write: a later holder has taken over. Nothing was written."""


class NotRun(ConfigError):
    """A function handed back its work undone, as a generator or a coroutine."""
