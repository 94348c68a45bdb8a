"""All that the engine takes from the world besides its store, so that a simulation can stand in.

The engine's timers are those of the running loop; it reads no other clock than these.
"""

import threading
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Runtime(Protocol):
    @property
    def now(self) -> Callable[[], float]:
        """Seconds on a clock that never steps and that counts suspended time. Any thread."""

    @property
    def keeps_threads(self) -> bool:
        """Whether async user code that names an executor gets that executor's threads."""

    def wall(self) -> float:
        """Seconds since the Unix epoch. It decides when slots are due, and never who leads."""

    def note_alarm(self, alarm: object, moment: int | None) -> None:
        """When an `Alarm` is due, if at all. A manual clock can skip the idle time before that."""

    def new_id(self) -> str:
        """Sixteen random hex digits."""

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """From the engine: run user code, sync or async, off its loop, in a copy of our context.

        Cancelling this cancels a coroutine. A thread cannot be cancelled, and in either case
        the call ends only when the code has really returned. Whatever the code raises that is
        not an `Exception` comes out wrapped in one.
        """

    def soon(self, function: Callable[[], object]) -> None:
        """From any thread: call `function` on the engine's loop, in order, without waiting."""

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """From sync user code: run `work` on the engine's loop, and block until it ends."""

    async def arun(self, work: Coroutine[Any, Any, T]) -> T:
        """From async user code: the same. Cancelling this cancels `work`."""

    def wait(self, event: threading.Event, seconds: float) -> None:
        """From sync user code: block until the event is set or the time has passed."""

    def close(self) -> None:
        """From user code, once the engine has stopped: end the loop and its thread."""
