"""Elect one leader, run its scheduled tasks, and fence its writes."""

from coordinator._errors import (
    ConfigError,
    Conflict,
    CoordinatorError,
    NotLeader,
    StaleToken,
    Unavailable,
)

__all__ = [
    "ConfigError",
    "Conflict",
    "Coordinator",
    "CoordinatorError",
    "Election",
    "Leader",
    "NotLeader",
    "Observer",
    "Run",
    "StaleToken",
    "State",
    "Term",
    "Unavailable",
]

# The rest loads on first use, so that `coordinator --help` and the watchdog never pay for it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from coordinator._api.sync import Coordinator, Election, Observer
    from coordinator._api.sync_handles import Run, State, Term
    from coordinator._model import Leader
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'coordinator' has no attribute {name!r}")
        from coordinator._api import sync, sync_handles

        return getattr(sync_handles if name in ("Run", "State", "Term") else sync, name)
