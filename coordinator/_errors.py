"""Every error that leaves the library."""


class CoordinatorError(Exception):
    """The base of all of coordinator's errors."""


class ConfigError(CoordinatorError):
    """Something that the caller gave is wrong, and trying again will not help."""


class Unavailable(CoordinatorError):
    """No answer came in time. A write that raises this may or may not have landed."""


class Conflict(CoordinatorError):
    """Another writer got there first, and nothing was written."""


class NotLeader(CoordinatorError):
    """The right to work has ended: the term is over, or the run is past its timeout."""


class StaleToken(NotLeader):
    """The resource itself refused a write, because a later holder has taken over."""
