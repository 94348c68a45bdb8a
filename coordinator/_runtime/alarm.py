"""Waiting for a time of day."""

import asyncio
from collections.abc import Callable

from coordinator._runtime.runtime import Runtime

LONGEST_SLEEP = 5.0
"""Timers do not follow the wall clock when it is stepped, so look at it this often."""


class Alarm:
    """Calls back on the engine's loop once the wall clock has reached the moment last set."""

    __slots__ = ("_callback", "_runtime", "_timer")

    def __init__(self, runtime: Runtime, callback: Callable[[], object]) -> None:
        self._runtime, self._callback = runtime, callback
        self._timer: asyncio.TimerHandle | None = None

    def set(self, moment: int | None) -> None:
        """In ms since the epoch. None turns it off."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        now = self._runtime.wall()
        if moment is None or int(now * 1000) >= moment:
            self._runtime.note_alarm(self, None)
            if moment is not None:
                self._callback()
            return
        self._runtime.note_alarm(self, moment)
        delay = min(max(moment / 1000 - now, 0.0) + 0.00001, LONGEST_SLEEP)
        self._timer = asyncio.get_running_loop().call_later(delay, self.set, moment)
