"""What `run` and `once` share: one command that has our streams, and hears our signals."""

import asyncio
import os
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from logging import ERROR, INFO

from coordinator._engine.engine import Engine
from coordinator._engine.term import Hold
from coordinator._watchdog import Command, Ending, Launch, Watchdog

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
"""These go to the whole group, as a terminal's would."""
PASSING = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
"""These go to the command alone: most would kill the children that it did not tell."""


def unrunnable(program: str) -> tuple[int, str] | None:
    """A shell's status and the reason. Asked first, so that a standby does not fail at night."""
    if shutil.which(program):
        return None
    if os.path.exists(program) if os.sep in program else shutil.which(program, os.F_OK):
        return 126, f"cannot run {program!r}: it is not an executable file; see chmod +x"
    return 127, f"cannot run {program!r}: there is no such program; check its name and PATH"


def relay_signals(engine: Engine, hear: Callable[[int], None]) -> None:
    """From the main thread's loop: have `hear` called on the engine's."""
    for number in (*STOPPING, *PASSING):
        # What our own parent chose to ignore, as nohup does, stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            told = partial(hear, number)
            asyncio.get_running_loop().add_signal_handler(number, engine.runtime.soon, told)


class Foreground:
    """Lives on the engine's loop."""

    def __init__(self, engine: Engine, watchdog: Watchdog, argv: Sequence[str]) -> None:
        self._engine, self._watchdog, self._argv = engine, watchdog, argv
        self.command: Command | None = None

    def start(self, hold: Hold, told: dict[str, str]) -> Command:
        with ExitStack() as stack:
            # A stream that we were started without has since lent its number to something else.
            stdio = [
                (stream or stack.enter_context(open(os.devnull, "r+"))).fileno()
                for stream in (sys.__stdin__, sys.__stdout__, sys.__stderr__)
            ]
            launch = Launch(self._argv, {**os.environ, **told})
            self.command = self._watchdog.launch(launch, stdio, hold)
        return self.command

    async def wait(self, command: Command) -> Ending:
        ending = await command.wait()
        if self.command is command:
            self.command = None
        fields = {"status": ending.status, "cause": ending.cause, "error": ending.problem}
        known = {name: value for name, value in fields.items() if value is not None}
        level = ERROR if ending.problem else INFO
        self._engine.events.emit(level, "command ended", exc_info=None, **known)
        return ending

    def pass_on(self, number: int) -> None:
        if self.command and number in STOPPING:
            self.command.stop(number, self._engine.drain, "stopped")
        elif self.command:
            self.command.signal(number)
