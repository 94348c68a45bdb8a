"""What `run` and `once` share: one command that has our streams, and hears our signals."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from logging import ERROR, INFO

from coordinator._commands.tee import Tee
from coordinator._election.term import HeldLease
from coordinator._runtime.events import Events
from coordinator._runtime.runtime import Runtime
from coordinator._tasks.tail import STREAMS, Tail
from coordinator._watchdog import Command, CommandResult, Launch, Watchdog

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
"""These go to the whole group, as a terminal's would."""
PASSING = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
"""These go to the command alone: by default most would kill its children."""


def relay_signals(runtime: Runtime, hear: Callable[[int], None]) -> None:
    """From the main thread's loop: have `hear` called on the engine's."""
    for number in (*STOPPING, *PASSING):
        # What our own parent chose to ignore, as nohup does, stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            told = partial(hear, number)
            asyncio.get_running_loop().add_signal_handler(number, runtime.soon, told)


@dataclass(eq=False)
class Foreground:
    """Lives on the engine's loop."""

    events: Events
    watchdog: Watchdog
    drain: float
    argv: Sequence[str]
    command: Command | None = None
    _tees: list[Tee] = field(default_factory=list)

    def start(self, hold: HeldLease, told: dict[str, str], tail: Tail | None = None) -> Command:
        """With a `tail`, output goes by way of us, unless it goes to a terminal."""
        with ExitStack() as stack:
            # If we were started with a stream closed, its number now belongs to another file.
            stdio = [
                (stream or stack.enter_context(open(os.devnull, "r+"))).fileno()
                for stream in (sys.__stdin__, sys.__stdout__, sys.__stderr__)
            ]
            for number, name in enumerate(STREAMS, 1):
                if tail and not os.isatty(stdio[number]):
                    self._tees.append(Tee(os.dup(stdio[number]), partial(tail.add, name)))
                    stdio[number] = self._tees[-1].sink
            launch = Launch(self.argv, {**os.environ, **told})
            self.command = self.watchdog.launch(launch, stdio, hold)
        return self.command

    async def wait(self, command: Command) -> CommandResult:
        result = await command.wait()
        for tee in self._tees:
            tee.finish()
        if self.command is command:
            self.command = None
        fields = {"status": result.status, "cause": result.cause, "error": result.problem}
        known = {name: value for name, value in fields.items() if value is not None}
        level = ERROR if result.problem else INFO
        self.events.emit(level, "command ended", exc_info=None, **known)
        return result

    @property
    def copying(self) -> bool:
        """Whether some of the command's output has yet to reach our streams."""
        return not all(tee.copied.is_set() for tee in self._tees)

    def pass_on(self, number: int) -> None:
        if self.command and number in STOPPING:
            self.command.stop(number, self.drain, "stopped")
        elif self.command:
            self.command.signal(number)
