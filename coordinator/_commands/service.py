"""`run`: a command that lasts for as long as each term."""

import signal
from collections.abc import Sequence
from functools import partial
from logging import INFO

from coordinator._commands import environment
from coordinator._commands.foreground import STOPPING, Foreground, relay_signals
from coordinator._engine.election import Candidate
from coordinator._engine.term import TermState
from coordinator._errors import Unavailable
from coordinator._watchdog import Command
from coordinator.aio import Coordinator, Election


async def keep_running(co: Coordinator, election: Election, argv: Sequence[str]) -> int:
    """Until the command exits by itself or we are told to stop. Returns its status."""
    engine = co._engine
    service = _Service(election._candidate, Foreground(engine, co._watchdog, argv))
    election._candidate.add_duty(service)
    engine.keeper.before_first.append(partial(co._watchdog.start, commands=True))
    relay_signals(engine, service.hear)
    engine.events.emit(INFO, "standing", election=election.name, store=engine.store.where)
    async with co:
        await engine.runtime.arun(engine.finished())
    return service.status


class _Service:
    """A duty, so the ticket stays in place until the command's whole group is gone."""

    def __init__(self, candidate: Candidate, foreground: Foreground) -> None:
        self.status = 0
        self._candidate, self._engine = candidate, candidate.engine
        self._foreground = foreground

    def hear(self, number: int) -> None:
        self._foreground.pass_on(number)
        if number in STOPPING:
            self._engine.begin_stop()

    def begin(self, term: TermState) -> None:
        command = self._foreground.start(term.hold, environment.of_term(term.stamp))
        self._engine.background.spawn(self._watch(term, command))

    async def drain(self, term: TermState) -> None:
        if command := self._foreground.command:
            if not self._engine.stopping:  # Or else it has had the signal that stopped us.
                command.stop(signal.SIGTERM, self._engine.drain, "handing over")
            await command.wait()

    async def end(self, term: TermState) -> None:
        # No grace is left to give: the drain is used up, or a successor may be starting.
        if command := self._foreground.command:
            command.kill(term.ended or "lease lapsed")
            await command.wait()

    async def _watch(self, term: TermState, command: Command) -> None:
        ending = await self._foreground.wait(command)
        if ending.cause is None or self._engine.stopping:
            self.status = ending.status or 0
            self._engine.begin_stop()
        elif term.active and not self._candidate.exit:
            # The watchdog acts ahead of the deadline, so the term can outlive its command.
            reason = f"command ended: {ending.cause}"
            self._candidate.fail(reason, Unavailable(reason))
